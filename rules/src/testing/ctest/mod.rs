//! Runs a project's CTest tests. forge decides which tests share an action, and the real CTest gives each verdict.
//!
//! | File                      | Job                                                                    |
//! |---------------------------|------------------------------------------------------------------------|
//! | `arguments.rs`            | Sorts the target's `args`, and refuses those that cannot be honoured   |
//! | `lister.rs`, `listing.rs` | Ask CTest for the tests, and read its answer                           |
//! | `units.rs`                | Groups the tests that fixtures, `DEPENDS` or a batch put together      |
//! | `builds.rs`               | Builds through the cache what a test would build with `cmake --build`  |
//! | `shards.rs`, `judge.rs`   | Make the action for some units, and have CTest run it                  |
//! | `shared_process.rs`       | Runs a batch in one process, for `batch = True`                        |
//! | `selected.rs`             | Gets programs ready for `select = "functions"`                         |
//! | `ties.rs`                 | Finds the units that share a file, so that they run again as one shard |

mod arguments;
mod builds;
mod judge;
mod lister;
mod listing;
mod pattern;
mod selected;
mod shards;
mod shared_process;
mod ties;
mod units;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use forge_cache::Key;
use forge_engine::{Blame, Dependency, Event, Expanded, GraphContext, NodeId, Problem, Sources, Work, temporary};
use petgraph::unionfind::UnionFind;
use rustc_hash::FxHashMap;

pub(crate) use self::arguments::Arguments;
use self::lister::Tools;
use self::listing::{Listing, Test};
use self::ties::{Changes, Ended, Miss};
use self::units::{Dependencies, SelectedPrograms, Unit};
use super::{Name, Select, Tester};
use crate::lessons;
use crate::ninja::{BuildInTest, Project, Unbuilt};

/// What a `ctest` target says, beside what every test target does.
pub(crate) struct Settings {
    pub project: Rc<Project>,
    pub arguments: Arguments,
    /// The number of batches for each program of discovered cases, or 0 to let forge choose.
    pub batches: usize,
    pub shares_processes: bool,
    /// The CMake targets that have not been built, since the tests of a filter may need only a part of them.
    pub unbuilt_targets: Vec<String>,
    pub select: Option<Select>,
}

/// What a filtered target has yet to build, if its tests need it.
struct OnDemand {
    unbuilt: Unbuilt,
    /// The node whose view has all that is built so far.
    built: NodeId,
}

/// A `ctest` target whose tests are known.
struct Target {
    tester: Tester,
    settings: Settings,
    tools: Tools,
    listing: Listing,
    /// See [`Dependencies::turns`].
    turns: Vec<usize>,
    builds: FxHashMap<usize, BuildInTest>,
    units: Vec<Unit>,
    /// The units that this machine's partition reports, in rising order.
    own_units: Vec<usize>,
    /// The names of the pairs of units that are known to share a file.
    ties: BTreeSet<(String, String)>,
    /// The units of each shard that has been started and not discarded, with its node.
    runs: Vec<(Vec<usize>, NodeId)>,
    on_demand: Option<OnDemand>,
}

/// Expands `node` into the listing of the tests, and then their shards.
pub(crate) fn run(
    mut tester: Tester,
    context: &mut GraphContext<'_>,
    node: NodeId,
    settings: Settings,
) -> Result<Expanded, Problem> {
    // These name files for one process, and CTest starts many.
    for name in ["XML_OUTPUT_FILE", "TEST_PREMATURE_EXIT_FILE"] {
        Arc::make_mut(&mut tester.template.environment).remove(name);
    }
    if settings.unbuilt_targets.is_empty() {
        return list_and_run(tester, settings, None, context, node);
    }
    let (unbuilt, nodes) = Unbuilt::start(&settings.project, &settings.unbuilt_targets, context)?;
    let on_demand = OnDemand { unbuilt, built: tester.ready };
    Ok(start_after(nodes, tester, settings, on_demand, context, node))
}

/// Expands `node` as [`run`] does, once `nodes` have built more of the project.
fn start_after(
    nodes: Vec<NodeId>,
    mut tester: Tester,
    settings: Settings,
    mut on_demand: OnDemand,
    context: &mut GraphContext<'_>,
    node: NodeId,
) -> Expanded {
    on_demand.built = context.graph.add_with(Work::Join, Dependency::Input, nodes.into_iter().chain([on_demand.built]));
    tester.ready = on_demand.built;
    context.graph.depend(node, Dependency::OrderOnly, on_demand.built);
    Expanded::Then(Work::expand(move |context, node| {
        settings.project.check_order(context)?;
        list_and_run(tester, settings, Some(on_demand), context, node)
    }))
}

fn list_and_run(
    mut tester: Tester,
    settings: Settings,
    on_demand: Option<OnDemand>,
    context: &mut GraphContext<'_>,
    node: NodeId,
) -> Result<Expanded, Problem> {
    let view = tester.view(context);
    let tools = Tools::of(&view).map_err(|problem| problem.about(tester.label()))?;
    let list = Work::Run(Arc::new(lister::action(&tester.template, &settings, &tools, &view)));
    let list = context.graph.add_with(list, Dependency::Input, [tester.ready]);
    context.graph.depend(node, Dependency::OrderOnly, list);

    Ok(Expanded::Then(Work::expand(move |context, node| {
        let mut listing = Listing::read(&context.view_after(Some(list), Sources::Workspace))
            .map_err(|problem| Problem { blame: Blame::Test, ..problem.about(tester.label()) })?;
        let has_tests = listing.tests.iter().any(|test| !test.properties.disabled);
        if let Some(filter) = &tester.options.filter {
            // It may have been meant for a test of another kind.
            let filter = pattern::compile(filter);
            let matches = |name: &str| filter.as_ref().is_some_and(|filter| filter.is_match(name.as_bytes()));
            listing.tests = units::select(listing.tests, |test| matches(&test.name));
        }
        let on_demand = match on_demand {
            Some(mut on_demand) => {
                let mut needed = on_demand.unbuilt.missed_by(list, context);
                needed.extend(on_demand.unbuilt.named_in(listing.tests.iter().flat_map(Test::words)));
                if !needed.is_empty() {
                    let nodes = on_demand.unbuilt.build(needed, context);
                    return Ok(start_after(nodes, tester, settings, on_demand, context, node));
                }
                Some(on_demand)
            }
            None => None,
        };
        if !has_tests {
            let hint = "check its `filter` and `labels`, and that the project calls `enable_testing()`";
            return Err(tester.no_cases_problem(hint));
        }
        // The project's scripts may have written files for its tests. Its commands will run again with the tests.
        if !listing.has_commands {
            tester.ready = list;
        }
        let pending = selected::prepare(&tester, &settings, &listing, context);
        for program in pending.values() {
            context.graph.depend(node, Dependency::OrderOnly, program.node);
        }
        Ok(Expanded::Then(Work::expand(move |context, node| {
            let selected = pending.into_iter().filter_map(|(kind, pending)| Some((kind, pending.program()?))).collect();
            let target = Target { on_demand, ..Target::plan(tester, settings, tools, listing, &selected, context)? };
            Ok(target.start_shards(context, node))
        })))
    })))
}

impl Target {
    fn plan(
        tester: Tester,
        settings: Settings,
        tools: Tools,
        listing: Listing,
        selected: &SelectedPrograms,
        context: &mut GraphContext<'_>,
    ) -> Result<Self, Problem> {
        let dependencies = Dependencies::of(&listing.tests).map_err(|test| {
            let message = format!("the test {} waits for itself, through DEPENDS or fixtures", test.name);
            Problem::new(Blame::Test, message).about(tester.label())
        })?;
        // The project's commands may start a server for all tests, or check what all have left. Outside the sandbox nothing
        // shows which tests share a file.
        let is_one_unit = listing.has_commands || tester.is_unconfined;
        let view = tester.view(context);
        let timings = tester.options.timings.of(tester.label()).zip(tester.options.partition.map(|it| it.count));
        let mut target = Self {
            turns: dependencies.turns(&listing.tests),
            builds: builds::plan(&settings.project, context, &view, &listing.tests)?,
            units: units::split(&listing, &dependencies, &settings, is_one_unit, selected, timings),
            own_units: Vec::new(),
            ties: lessons::load(&context.world.store, &key_of_ties(&tester))?,
            runs: Vec::new(),
            on_demand: None,
            tester,
            settings,
            tools,
            listing,
        };
        // The plan leaves out the ties, since two partitions may know of different ones.
        let shards = Vec::from_iter((0..target.units.len()).map(|unit| target.shard_of(&[unit], |_| true, false)));
        target.own_units = target.tester.announce(context, &shards);
        Ok(target)
    }

    fn is_own(&self, unit: usize) -> bool {
        self.own_units.binary_search(&unit).is_ok()
    }

    /// The sets of units that the known ties make, if they have any of this partition's.
    fn tied_units(&self) -> Vec<Vec<usize>> {
        let by_name = FxHashMap::from_iter(self.units.iter().enumerate().map(|(number, unit)| (&unit.name, number)));
        let mut tied = UnionFind::new(self.units.len());
        for (first, second) in &self.ties {
            if let (Some(first), Some(second)) = (by_name.get(first), by_name.get(second)) {
                tied.union(*first, *second);
            }
        }
        let mut sets = units::sets_of(tied);
        sets.retain(|units| units.iter().any(|unit| self.is_own(*unit)));
        sets
    }

    /// Starts a shard for each set of tied units that has none yet, and discards the shards that it replaces.
    fn start_shards(mut self, context: &mut GraphContext<'_>, node: NodeId) -> Expanded {
        let earlier_runs = std::mem::take(&mut self.runs);
        let by_units = FxHashMap::from_iter(earlier_runs.iter().map(|(units, run)| (units, *run)));
        let mut runs = Vec::new();
        for units in self.tied_units() {
            let run = by_units.get(&units).copied().unwrap_or_else(|| {
                let mut shard = self.shard_of(&units, |unit| self.is_own(unit), self.builds_in_full(&units));
                if units[0] == 0 && self.is_own(0) {
                    shard.disabled = self.tests_in_no_unit();
                }
                self.tester.start(context, node, shard)
            });
            runs.push((units, run));
        }
        let kept = BTreeSet::from_iter(runs.iter().map(|(_, run)| *run));
        for (_, run) in earlier_runs.iter().filter(|(_, run)| !kept.contains(run)) {
            context.discard(*run);
        }
        self.runs = runs;
        Expanded::Then(Work::expand(move |context, node| self.check_ties(context, node)))
    }

    /// The disabled tests that nothing is tied to.
    fn tests_in_no_unit(&self) -> Vec<Name> {
        let in_units = BTreeSet::from_iter(self.units.iter().flat_map(|unit| &unit.tests));
        let others = self.listing.tests.iter().enumerate().filter(|(number, _)| !in_units.contains(number));
        others.map(|(_, test)| Name::alone(&test.name)).collect()
    }

    /// Whether the tests of these units that build a target must leave all of that to Ninja, since a test before them
    /// changes what it is built from. Such a unit is tied to itself.
    fn builds_in_full(&self, units: &[usize]) -> bool {
        units.iter().map(|unit| &self.units[*unit].name).any(|name| self.ties.contains(&(name.clone(), name.clone())))
    }

    /// Expands `node` now that the shards have ended: into more shards if some have missed a file, or else into the verdict.
    fn check_ties(mut self, context: &mut GraphContext<'_>, node: NodeId) -> Result<Expanded, Problem> {
        if let Some(mut on_demand) = self.on_demand.take() {
            let missed =
                BTreeSet::from_iter(self.runs.iter().flat_map(|(_, run)| on_demand.unbuilt.missed_by(*run, context)));
            if !missed.is_empty() {
                let label = self.tester.label();
                (context.events)(Event::Note(format!(
                    "{label}: a test needs more of the build, and runs again with that"
                )));
                for (_, run) in &self.runs {
                    context.discard(*run);
                }
                let nodes = on_demand.unbuilt.build(missed, context);
                return Ok(start_after(nodes, self.tester, self.settings, on_demand, context, node));
            }
            self.on_demand = Some(on_demand);
        }
        let ended = Vec::from_iter(self.runs.iter().map(|(units, run)| self.ended(units, *run)));
        for &step in ended.iter().flat_map(|shard| &shard.steps) {
            context.load_footprint(step)?;
        }
        let changes = Changes::of(context, &self.tester.view(context), &ended);
        let missed_by_builds = changes.missed_by_builds();
        let missed_by_tests = changes.missed_by_tests();
        let Some(first_miss) = missed_by_builds.first().or(missed_by_tests.first()) else {
            if self.tester.options.partition.is_some() {
                let files = changes.for_other_partitions();
                (context.events)(Event::FilesOfPartition { target: self.tester.label().to_owned(), files });
            }
            return Ok(Expanded::Then(self.tester.conclusion(self.runs.into_iter().map(|(_, run)| run).collect())));
        };
        let name_of = |shard: usize| self.units[ended[shard].first_unit].name.clone();
        (context.events)(Event::Note(self.tester.template.secrets.mask_text(&format!(
            "{}: {} uses {}, which {} writes before it under CTest; running them again together",
            self.tester.label(),
            name_of(first_miss.reader),
            temporary::in_sandbox(&first_miss.path),
            name_of(first_miss.writer),
        ))));
        let mut tied = UnionFind::new(ended.len());
        for Miss { reader, writer, .. } in missed_by_builds.iter().chain(&missed_by_tests) {
            if tied.union(*reader, *writer) {
                self.ties.insert((name_of(*writer), name_of(*reader)));
            }
        }
        for Miss { reader, .. } in &missed_by_builds {
            self.ties.insert((name_of(*reader), name_of(*reader)));
            // No set of units is empty, so this run is discarded even if its units stay the same.
            self.runs[*reader].0.clear();
        }
        // The name of a test may hold a secret.
        let is_shareable = self.tester.template.shareable && self.tester.template.secrets.is_empty();
        lessons::save(&context.world.store, key_of_ties(&self.tester), &self.ties, is_shareable)?;
        Ok(self.start_shards(context, node))
    }

    fn ended(&self, units: &[usize], node: NodeId) -> Ended {
        let tests = units.iter().flat_map(|unit| &self.units[*unit].tests);
        let turns = tests.clone().map(|test| self.turns[*test]);
        let builds = tests.filter_map(|test| self.builds.get(test)).filter(|_| !self.builds_in_full(units));
        Ended {
            node,
            first_unit: units[0],
            turns: turns.clone().min().unwrap_or(0)..=turns.max().unwrap_or(0),
            built: builds.clone().flat_map(|build| build.outputs.clone()).collect(),
            steps: builds.flat_map(|build| build.steps.clone()).collect(),
        }
    }
}

/// The key of the list that leads to the ties of a target's tests.
fn key_of_ties(tester: &Tester) -> Key {
    Key::of(&("tied tests", tester.label()))
}
