//! Adds the shards of one test target to the graph, and decides whether the target has passed.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use forge_cache::Key;
use forge_engine::{
    Action, ActionView, Blame, Console, Event, Expanded, Expansion, JOBS_VARIABLE, Judge, Link, NodeId, Problem,
    Rescue, Resources, Show, Sources, TestPlan, Verdict, ViewPath, Work,
};

use super::coverage::Counting;
use super::series::Series;
use super::{
    Framework, Name, PREMATURE_EXIT, REPORT, TEST_FOLDER, TestOptions, TestOutput, UNDECLARED_OUTPUTS, bucket,
    set_variable,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Clone)]
pub(crate) struct Tester {
    /// What each shard starts from.
    pub template: Action,
    /// Sees all that the tests need.
    pub ready: NodeId,
    pub retries: u32,
    pub options: Arc<TestOptions>,
    pub counting: Counting,
    /// See [`Judge::test_identity`].
    pub identity: Key,
}

pub(super) struct Shard {
    pub action: Action,
    pub framework: Box<dyn Framework>,
    /// Shards with the same number run on the same machine. Consecutive numbers are dealt out in turn.
    pub share: usize,
    pub disabled: Vec<Name>,
    /// Beside [`Tester::ready`].
    pub sees: Vec<NodeId>,
    pub rescue: Option<Rescue>,
    /// Earlier shards of the same share, whose files it sees. The flag says that it cannot run if that one fails.
    pub after: Vec<(usize, bool)>,
}

impl Shard {
    pub fn new(action: Action, share: usize, framework: impl Framework + 'static) -> Self {
        let (disabled, sees, rescue, after) = Default::default();
        Self { action, framework: Box::new(framework), share, disabled, sees, rescue, after }
    }
}

/// The nodes that run shards, as they are added.
type Runs = Rc<RefCell<Vec<NodeId>>>;

impl Tester {
    pub fn prepare(action: &mut Action, options: &TestOptions) {
        for (name, value) in [
            ("TEST_SRCDIR", "/forge"),
            ("TEST_WORKSPACE", "src"),
            ("TEST_TARGET", &action.info.target.clone()),
            ("TEST_TMPDIR", "/tmp"),
            ("TEST_UNDECLARED_OUTPUTS_DIR", UNDECLARED_OUTPUTS),
            ("TEST_PREMATURE_EXIT_FILE", PREMATURE_EXIT),
            ("XML_OUTPUT_FILE", REPORT),
        ] {
            set_variable(action, name, value);
        }
        options.environment.iter().for_each(|(name, value)| set_variable(action, name, value));
        action.secrets = options.secrets.clone();
        if options.stays_local {
            // A farm keeps each command, with its environment, in its cache.
            action.stays_here = Some("gets a value from your environment or your settings, by `--test-env`");
        }
        action.info.kind = "test".into();
        action.working_folder = ViewPath::sources();
        action.folders.push(ViewPath::new(UNDECLARED_OUTPUTS));
        action.timeout.get_or_insert(DEFAULT_TIMEOUT);
        action.show = Show::Never;
    }

    /// Of a template that has been prepared, and that neither a filter nor a shard has changed yet.
    pub fn identity_of(template: &Action) -> Key {
        let Action { info, arguments, environment, limits, resources, timeout, .. } = template;
        Key::of(&(&info.target, arguments, &**environment, limits, resources.cores, timeout))
    }

    pub fn label(&self) -> &str {
        &self.template.info.target
    }

    pub fn view(&self, context: &Expansion<'_>) -> ActionView {
        context.view_after(Some(self.ready), Sources::Workspace).in_toolchain(&self.template.toolchain)
    }

    /// Nobody wants a debugger for each shard.
    pub(super) fn shard_count(&self, wanted: usize) -> usize {
        if self.options.run_under.is_some() { 1 } else { wanted.max(1) }
    }

    pub(super) fn holds_no_case(&self, hint: &str) -> Problem {
        Problem::new(Blame::NoTests, format!("{} holds no case to run", self.label())).hint(hint)
    }

    /// Expands `node`, which is done once this machine's share of the shards has passed.
    pub(super) fn run(self, context: &mut Expansion<'_>, node: NodeId, shards: Vec<Shard>) -> Expanded {
        let (runs, start) = (Runs::default(), bucket(self.label().as_bytes(), 1 << 16));
        let is_own = |share| self.options.partition.is_none_or(|part| (start + share) % part.count + 1 == part.index);
        let mut is_followed = vec![false; shards.len()];
        shards.iter().flat_map(|shard| &shard.after).for_each(|(earlier, _)| is_followed[*earlier] = true);
        let (mut nodes, mut prints) = (Vec::<Option<NodeId>>::new(), Vec::new());
        for (index, shard) in shards.into_iter().enumerate() {
            let Shard { mut action, framework, share, disabled, mut sees, rescue, after } = shard;
            tell_cores(&mut action);
            let series = Series {
                framework,
                name: action.info.name.clone(),
                disabled,
                retries: self.retries,
                options: self.options.clone(),
                identity: self.identity,
                has_readers: is_followed[index] || self.options.coverage,
            };
            action.info.name = action.secrets.mask_name(&action.info.name);
            prints.push(Key::of(&(series.key(), share, &action.arguments, &*action.environment)));
            sees.push(self.ready);
            let pending = Pending { action: self.finish(action, series), sees, rescue, runs: runs.clone() };
            let after = Vec::from_iter(after.into_iter().filter_map(|(earlier, needs)| Some((nodes[earlier]?, needs))));
            nodes.push(is_own(share).then(|| match after.is_empty() && !is_followed[index] {
                true => pending.add(context),
                false => pending.add_after(context, after),
            }));
        }
        (context.events)(Event::TestPlanned(TestPlan {
            target: self.label().to_owned(),
            fingerprint: Key::of(&prints),
            shards: nodes.len(),
            own: (0..nodes.len()).filter(|index| nodes[*index].is_some()).collect(),
            needs_device: self.template.resources.device.is_some(),
            is_filtered: self.options.filter.is_some(),
        }));
        let own = Vec::from_iter(nodes.into_iter().flatten());
        own.iter().for_each(|shard| context.graph.depend(node, Link::Outlasts, *shard));
        Expanded::Then(Work::expand(move |context, node| {
            let passed = Vec::from_iter(runs.take().into_iter().filter(|run| context.graph.is_done(*run)));
            for report in self.counting.add_reports(context, self.label(), &passed)? {
                context.graph.depend(node, Link::After, report);
            }
            Ok(Expanded::Then(Work::expand(move |context, _| self.conclude(context, &own, &passed))))
        }))
    }

    fn finish(&self, mut action: Action, series: Series) -> Action {
        action.judge = Some(Arc::new(series));
        if self.options.output != TestOutput::Errors {
            action.show = Show::Always;
        }
        if self.options.run_under.is_some() {
            (action.console, action.timeout, action.cacheable) = (Console::Attached, None, false);
        } else if self.options.output == TestOutput::Streamed {
            action.console = Console::Streamed;
        }
        if action.console != Console::Silent {
            action.resources.is_exclusive = true;
        }
        action
    }

    /// A part of a target says nothing about the whole, so with a partition the merge has to ask these questions.
    fn conclude(&self, context: &Expansion<'_>, own: &[NodeId], runs: &[NodeId]) -> Result<Expanded, Problem> {
        if !own.iter().all(|shard| context.graph.is_done(*shard)) {
            return Ok(Expanded::Failed);
        }
        let mut cases = runs.iter().flat_map(|run| context.cases(*run)).peekable();
        let (is_whole, needs_device) = (self.options.partition.is_none(), self.template.resources.device.is_some());
        match cases.peek().copied() {
            None if is_whole && self.options.filter.is_none() => Err(self.holds_no_case("check what it selects")),
            Some(_) if is_whole && needs_device && cases.all(|case| case.verdict == Verdict::Skipped) => Err(
                Problem::new(Blame::Machine, format!("{} needs a GPU, and every case of it was skipped", self.label()))
                    .hint("its tests may not have found the card: `--test-output all` shows what they said"),
            ),
            _ => Ok(Expanded::Then(Work::Join)),
        }
    }
}

/// A test may take another path when it has more cores. So it is told the number that it has asked for, whatever
/// `--jobs` allows, and that number is in its key. One that runs alone and has asked for none is told the machine's.
fn tell_cores(shard: &mut Action) {
    let Resources { cores, is_exclusive, .. } = shard.resources;
    if (cores.is_some() || !is_exclusive) && !shard.environment.contains_key(JOBS_VARIABLE) {
        set_variable(shard, JOBS_VARIABLE, cores.unwrap_or(1));
    }
}

struct Pending {
    action: Action,
    sees: Vec<NodeId>,
    rescue: Option<Rescue>,
    runs: Runs,
}

impl Pending {
    fn add(self, context: &mut Expansion<'_>) -> NodeId {
        let run = context.graph.add_with(Work::Run(Arc::new(self.action)), Link::Sees, self.sees);
        self.rescue.into_iter().for_each(|rescue| context.graph.set_rescue(run, rescue));
        self.runs.borrow_mut().push(run);
        run
    }

    /// Gives a node that holds the files which this shard and those before it leave.
    fn add_after(mut self, context: &mut Expansion<'_>, after: Vec<(NodeId, bool)>) -> NodeId {
        let earlier = Vec::from_iter(after.iter().map(|(earlier, _)| *earlier));
        let gate = Work::expand(move |context, node| {
            if after.iter().any(|(earlier, is_needed)| *is_needed && !context.graph.is_done(*earlier)) {
                let cases = self.action.cases_not_run("a fixture that it needs has failed");
                (context.events)(Event::Blocked { target: self.action.info.target.clone(), cases });
                return Ok(Expanded::Failed);
            }
            let passed =
                Vec::from_iter(after.iter().map(|(earlier, _)| *earlier).filter(|it| context.graph.is_done(*it)));
            passed.iter().for_each(|earlier| context.graph.depend(node, Link::Sees, *earlier));
            self.sees.extend(passed);
            let name = self.action.info.to_string();
            let run = self.add(context);
            context.graph.depend(node, Link::After, run);
            Ok(Expanded::Then(Work::expand(move |context, _| {
                let mut layer = context.layer(run).cloned().unwrap_or_default();
                layer.written.remove(ViewPath::new(TEST_FOLDER).under_forge().unwrap_or_default());
                Ok(Expanded::Layer { name, layer })
            })))
        });
        context.graph.add_with(gate, Link::Outlasts, earlier)
    }
}
