//! Runs pytest on shards of whole files, through `driver.py`.

mod files;

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::sync::Arc;

use forge_cache::{Entry, Key};
use forge_engine::{
    Case, Dependency, Exit, Expanded, GraphContext, Item, NodeId, Problem, Run, RunError, Sources, Verdict, View,
    ViewPath, Work,
};
use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::json;

pub(crate) use self::files::Files;
use self::files::{Found, TestFile};
use super::script::output_tail;
use super::{CaseSelection, Framework, Name, ProcessEnd, ProcessSpawner, Round, Shard, Tester, bucket, shard_name};

const DRIVER: &str = "/forge/test/forge_pytest.py";
const ORDERS: &str = "/forge/test/orders";
const EVENTS: &str = "/forge/test/events";
const LARGEST_EVENTS: u64 = 256 << 20;
const NOTHING_COLLECTED: Exit = Exit::Status(5);

/// The arguments of the tester's template are pytest's.
pub(crate) fn run(
    mut tester: Tester,
    context: &mut GraphContext<'_>,
    node: NodeId,
    files: Files,
    shards: usize,
) -> Result<Expanded, Problem> {
    let view = tester.view(context);
    let template = &mut tester.template;
    // A fetched project has its own settings, and the names of its cases start there.
    if let [only] = &files.sources[..]
        && only.under(ViewPath::sources()).is_none()
        && matches!(view.look_up(only)?, Some(Item::Folder(_)))
    {
        template.working_folder = only.clone();
    }
    template.arguments.splice(..0, ["python3", DRIVER].map(Into::into));
    template.files.push((ViewPath::new(DRIVER), include_str!("driver.py").into()));
    template.discard.extend([DRIVER, ORDERS].map(ViewPath::new));
    template.exact_sizes = true;

    let Some(listing) = files.listing_action(template, &view)? else {
        let found = files.find(&view)?;
        return start_shards(tester, context, node, found, shards);
    };
    let listing = context.graph.add_with(Work::Run(Arc::new(listing)), Dependency::Input, [tester.ready]);
    context.graph.depend(node, Dependency::OrderOnly, listing);
    Ok(Expanded::Then(Work::expand(move |context, node| {
        let found = Files::read_listing(&context.view_after(Some(listing), Sources::Workspace))?;
        start_shards(tester, context, node, found, shards)
    })))
}

fn start_shards(
    mut tester: Tester,
    context: &mut GraphContext<'_>,
    node: NodeId,
    found: Found,
    shards: usize,
) -> Result<Expanded, Problem> {
    let total = tester.shard_count(shards);
    let mut buckets = BTreeMap::<_, Vec<_>>::new();
    for (file, collectors) in found.files {
        buckets.entry(bucket(file.as_bytes(), total)).or_default().push((file, collectors));
    }
    if buckets.is_empty() {
        return Err(tester.no_cases_problem("its `srcs` hold no test file"));
    }
    let (id, keywords) = match tester.options.filter.clone() {
        Some(id) if id.contains("::") || id.ends_with(".py") => (Some(id), None),
        keywords => (None, keywords),
    };
    let arguments = &mut tester.template.arguments;
    arguments.extend(found.options.into_iter().map(Into::into));
    arguments.extend(keywords.map(|keywords| format!("-k{keywords}").into()));
    let mut shards = Vec::new();
    for (index, files) in buckets {
        let mut action = tester.template.clone();
        action.info.name = if total > 1 { shard_name(index, total) } else { "pytest".into() };
        shards.push(Shard::new(action, index, Pytest { files, id: id.clone() }));
    }
    Ok(tester.run(context, node, shards))
}

struct Pytest {
    files: Vec<TestFile>,
    /// Of the one file, class or case to run.
    id: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum DriverEvent {
    Collected(Vec<[String; 2]>),
    Started([String; 2]),
    Ended(Case),
    Finished(i32),
}

impl Framework for Pytest {
    fn key(&self) -> Key {
        Key::of(&("pytest", &self.files, &self.id))
    }

    fn can_select(&self) -> bool {
        true
    }

    fn run(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError> {
        let (only, names) = match selection {
            CaseSelection::All => (false, None),
            CaseSelection::Only(names) => (true, Some(names)),
            CaseSelection::Except(names) => (false, Some(names)),
        };
        let names = Vec::from_iter(names.into_iter().flatten().map(|name| [&name.suite, &name.case]));
        let selection_json = json!({"files": self.files, "id": self.id, "only": only, "names": names}).to_string();
        let run = spawner.run(|command| command.files.push((ViewPath::new(ORDERS), selection_json.into())))?;
        let events = match run.layer.get(&ViewPath::new(EVENTS)) {
            Some(Entry::File { digest, .. }) if digest.size <= LARGEST_EVENTS => {
                Some(spawner.store().open_blob(digest)?)
            }
            _ => None,
        };
        let lines = events.into_iter().flat_map(|file| BufReader::new(file).split(b'\n').map_while(Result::ok));
        let mut round = round_from_events(lines.map_while(|line| serde_json::from_slice(&line).ok()), &run);
        round.cases.retain(|case| selection.covers(&Name::of(case)));
        Ok(round)
    }

    fn filter_for(&self, failed: &[Name]) -> Option<String> {
        failed.iter().find(|name| name.case != "collection").map(|name| format!("{}::{}", name.suite, name.case))
    }
}

fn round_from_events(events: impl Iterator<Item = DriverEvent>, run: &Run) -> Round {
    let named = |[suite, case]: [String; 2]| Name { suite, case };
    let (mut round, mut waiting) = (Round::default(), FxHashMap::<Name, Vec<usize>>::default());
    let (mut running, mut status) = (None, None);
    let mut settle = |round: &mut Round, case: Case, is_final: bool| {
        let indices = waiting.entry(Name::of(&case)).or_default();
        match indices.pop_if(|_| is_final) {
            Some(index) => round.cases[index] = case,
            None => {
                indices.extend((!is_final).then_some(round.cases.len()));
                round.cases.push(case);
            }
        }
    };
    for event in events {
        match event {
            DriverEvent::Collected(names) => {
                let unrun = names.into_iter().map(|name| named(name).with(Verdict::NotRun, "pytest ended before it"));
                unrun.for_each(|case| settle(&mut round, case, false));
            }
            DriverEvent::Started(name) => running = Some(named(name)),
            DriverEvent::Ended(case) => {
                running = None;
                settle(
                    &mut round,
                    Case { seconds: case.seconds, ..Name::of(&case).with(case.verdict, &case.message) },
                    true,
                );
            }
            DriverEvent::Finished(reported) => status = Some(Exit::Status(reported)),
        }
    }
    match (status, running) {
        (None, Some(name)) => {
            let message = format!("its process {}\n{}", run.exit, output_tail(&run.output));
            settle(&mut round, name.with(Verdict::Failed, &message), true);
        }
        (None, None) => round.failure_reason = Some(format!("{} before pytest had finished", run.exit)),
        (Some(reported), _) if reported == run.exit && [Exit::SUCCESS, NOTHING_COLLECTED].contains(&reported) => {}
        (Some(reported), _) if reported == run.exit && round.has(Verdict::Failed) => {}
        (Some(reported), _) => {
            round.failure_reason = Some(format!(
                "{} although no case explains it",
                if run.exit == Exit::SUCCESS { reported } else { run.exit }
            ))
        }
    }
    round.end = if status.is_some() { ProcessEnd::Normal } else { ProcessEnd::cut_short_by(run.exit) };
    round
}
