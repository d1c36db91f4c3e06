//! Divides a project's tests into units: the sets that run in one sandbox because of what the project declares.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forge_cache::Key;
use forge_engine::ViewPath;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::unionfind::UnionFind;
use petgraph::visit::DfsPostOrder;

use super::Settings;
use super::listing::{Listing, Properties, Test};
use super::shared_process;
use crate::testing::selected_program::{Group, SelectedProgram};
use crate::testing::timings::TargetTimings;
use crate::testing::{Name, bucket, name_of_set, shard_name};

/// A program with fewer cases has an action for each.
const SMALLEST_BATCH: usize = 8;
const LARGEST_BATCH: usize = 250;
/// For `select = "functions"`. Each case has its own process, so a batch only shares the start of CTest.
const USUAL_GROUP_SIZE: usize = 16;

pub(super) struct Unit {
    pub name: String,
    /// Positions in [`Listing::tests`], in rising order.
    pub tests: Vec<usize>,
    /// Whether its tests are the discovered cases of one program, so that any of them can run without the others.
    pub is_a_batch: bool,
    /// For a batch whose functions are recorded.
    pub group: Option<Group>,
}

/// What the discovered cases of one batch have in common.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct BatchKind {
    pub program: ViewPath,
    /// A hash of the properties that must be the same too.
    properties: Key,
}

pub(super) type SelectedPrograms = BTreeMap<BatchKind, Arc<SelectedProgram>>;

impl Unit {
    /// It is named after its first test.
    fn of(tests: Vec<usize>, all: &[Test]) -> Self {
        Self { name: name_of_set(&all[tests[0]].name, tests.len()), tests, is_a_batch: false, group: None }
    }
}

/// Keeps the tests that are `wanted`, and those that set up and clean up their fixtures.
pub(super) fn select(tests: Vec<Test>, wanted: impl Fn(&Test) -> bool) -> Vec<Test> {
    let mut helpers: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for (number, test) in tests.iter().enumerate() {
        let Properties { fixtures_setup, fixtures_cleanup, .. } = &test.properties;
        for fixture in fixtures_setup.iter().chain(fixtures_cleanup) {
            helpers.entry(fixture).or_default().push(number);
        }
    }
    let mut kept = BTreeSet::new();
    let mut to_visit = Vec::from_iter((0..tests.len()).filter(|number| wanted(&tests[*number])));
    while let Some(number) = to_visit.pop() {
        if kept.insert(number) {
            let fixtures = tests[number].properties.fixtures_required.iter();
            to_visit.extend(fixtures.filter_map(|fixture| helpers.get(fixture.as_str())).flatten());
        }
    }
    tests.into_iter().enumerate().filter(|(number, _)| kept.contains(number)).map(|(_, test)| test).collect()
}

/// An edge leads from each test to one that it waits for.
pub(super) struct Dependencies(DiGraph<(), ()>);

impl Dependencies {
    /// The error is a test that waits for itself.
    pub fn of(tests: &[Test]) -> Result<Self, &Test> {
        let mut graph = DiGraph::new();
        let mut first_of_name = BTreeMap::new();
        for test in tests {
            let node = graph.add_node(());
            first_of_name.entry(&test.name).or_insert(node);
        }
        for (number, test) in tests.iter().enumerate() {
            let earlier =
                BTreeSet::from_iter(test.properties.depends.iter().filter_map(|name| first_of_name.get(name)));
            for &other in earlier {
                graph.add_edge(NodeIndex::new(number), other, ());
            }
        }
        petgraph::algo::toposort(&graph, None).map_err(|cycle| &tests[cycle.node_id().index()])?;
        Ok(Self(graph))
    }

    pub fn of_test(&self, test: usize) -> impl Iterator<Item = usize> {
        self.0.neighbors(NodeIndex::new(test)).map(NodeIndex::index)
    }

    /// Each test's turn under a serial CTest, which takes the costliest first, each after all that it waits for.
    pub fn turns(&self, tests: &[Test]) -> Vec<usize> {
        let mut by_cost = Vec::from_iter(0..tests.len());
        by_cost.sort_by(|a, b| tests[*b].properties.cost.total_cmp(&tests[*a].properties.cost));
        let mut turns = vec![0; tests.len()];
        let mut next_turn = 0;
        let mut walk = DfsPostOrder::empty(&self.0);
        for start in by_cost {
            walk.move_to(NodeIndex::new(start));
            while let Some(test) = walk.next(&self.0) {
                turns[test.index()] = next_turn;
                next_turn += 1;
            }
        }
        turns
    }
}

/// The units of all tests but the disabled ones that nothing is tied to. `timings` come with the number of partitions.
pub(super) fn split(
    listing: &Listing,
    dependencies: &Dependencies,
    settings: &Settings,
    is_one_unit: bool,
    selected: &SelectedPrograms,
    timings: Option<(TargetTimings<'_>, usize)>,
) -> Vec<Unit> {
    let tests = &listing.tests;
    let mut tied = UnionFind::new(tests.len());
    for test in 0..tests.len() {
        for other in dependencies.of_test(test) {
            tied.union(test, other);
        }
        if is_one_unit {
            tied.union(test, 0);
        }
    }

    let mut units = Vec::new();
    let mut programs = BTreeMap::<_, Vec<usize>>::new();
    for members in sets_of(tied) {
        let first = &tests[members[0]];
        if members.iter().all(|test| tests[*test].properties.disabled) {
            continue;
        }
        match batch_kind(first, settings).filter(|_| members.len() == 1 && !is_one_unit) {
            Some(kind) => programs.entry(kind).or_default().extend(members),
            None => units.push(Unit::of(members, tests)),
        }
    }
    for (kind, cases) in programs {
        if let Some(program) = selected.get(&kind) {
            let size = settings.select.and_then(|select| select.group_size).unwrap_or(USUAL_GROUP_SIZE);
            let name_of = |test: usize| shared_process::case_and_command(&tests[test]).map(|(name, _)| name);
            for suite in cases.chunk_by(|a, b| name_of(*a).map(|it| it.suite) == name_of(*b).map(|it| it.suite)) {
                let group = name_of(suite[0]).map(|name| Group { program: program.clone(), suite: name.suite });
                for members in suite.chunks(size) {
                    units.push(Unit { is_a_batch: true, group: group.clone(), ..Unit::of(members.to_vec(), tests) });
                }
            }
        } else if cases.len() >= SMALLEST_BATCH {
            add_batches(&kind.program, cases, tests, settings.batches, &mut units);
        } else {
            units.extend(cases.into_iter().map(|case| Unit::of(vec![case], tests)));
        }
    }
    if let Some((timings, partitions)) = timings {
        units = units.into_iter().flat_map(|unit| split_if_slow(unit, tests, &timings, partitions)).collect();
    }
    units.sort_by_key(|unit| unit.tests[0]);

    // Logs and lessons know a unit by its name.
    let mut names = BTreeSet::new();
    for unit in &mut units {
        while !names.insert(unit.name.clone()) {
            unit.name.push('\'');
        }
    }
    units
}

/// The members of each set, in the order of the sets' first members.
pub(super) fn sets_of(sets: UnionFind<usize>) -> Vec<Vec<usize>> {
    let mut members = BTreeMap::<_, Vec<_>>::new();
    for (member, set) in sets.into_labeling().into_iter().enumerate() {
        members.entry(set).or_default().push(member);
    }
    let mut sets = Vec::from_iter(members.into_values());
    sets.sort_unstable();
    sets
}

fn split_if_slow(unit: Unit, tests: &[Test], timings: &TargetTimings<'_>, partitions: usize) -> Vec<Unit> {
    let parts = timings.split(&unit.tests, &|test| Name::alone(&tests[*test].name), partitions);
    if !unit.is_a_batch || parts.len() == 1 {
        return vec![unit];
    }
    parts
        .into_iter()
        .map(|part| Unit { is_a_batch: true, group: unit.group.clone(), ..Unit::of(part, tests) })
        .collect()
}

/// `None` unless `test` is a discovered case.
pub(super) fn batch_kind(test: &Test, settings: &Settings) -> Option<BatchKind> {
    let (_, command) = shared_process::case_and_command(test)?;
    let Properties { processors, run_serial, resource_lock, .. } = &test.properties;
    let common = if settings.shares_processes || settings.select.is_some() {
        // Recent versions of CMake give each case the place of its definition.
        let properties = Vec::from_iter(test.definition.iter().filter(|[name, _]| name != "DEF_SOURCE_LINE"));
        Key::of(&(&command, properties, test.working_folder()))
    } else {
        Key::of(&(processors, run_serial, resource_lock))
    };
    Some(BatchKind { program: test.working_folder().join(command.first()?), properties: common })
}

/// A hash of its name chooses each case's batch, so that a new case changes only one.
fn add_batches(program: &ViewPath, cases: Vec<usize>, tests: &[Test], wanted: usize, units: &mut Vec<Unit>) {
    let total = if wanted > 0 { wanted } else { cases.len().div_ceil(LARGEST_BATCH).next_power_of_two() };
    let mut batches = BTreeMap::<_, Vec<_>>::new();
    for case in cases {
        batches.entry(bucket(tests[case].name.as_bytes(), total)).or_default().push(case);
    }
    for (index, tests) in batches {
        let name = format!("{}, {}", program.name(), shard_name(index, total));
        units.push(Unit { name, tests, is_a_batch: true, group: None });
    }
}
