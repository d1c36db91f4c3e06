//! Which tests must run after which, by `DEPENDS` and fixtures.

use std::collections::{BTreeMap, BTreeSet};

use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::unionfind::UnionFind;

use super::listing::{Properties, Test};

pub(super) struct Order {
    /// Each test's index, after those of its predecessors.
    pub sorted: Vec<usize>,
    /// By test: its predecessors, each with whether it has to pass.
    pub after: Vec<BTreeMap<usize, bool>>,
    /// By test: a number that it shares with exactly those tests to which any order ties it.
    pub group: Vec<usize>,
}

fn index<'a>(tests: &'a [Test], keys: impl Fn(&'a Properties) -> &'a [String]) -> BTreeMap<&'a str, Vec<usize>> {
    let mut by_key: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (number, test) in tests.iter().enumerate() {
        keys(&test.properties).iter().for_each(|key| by_key.entry(key.as_str()).or_default().push(number));
    }
    by_key
}

/// Keeps the tests that are `wanted`, and those that set up and clean up their fixtures.
pub(super) fn select(tests: Vec<Test>, wanted: impl Fn(&Test) -> bool) -> Vec<Test> {
    let (setups, cleanups) = (index(&tests, |it| &it.fixtures_setup), index(&tests, |it| &it.fixtures_cleanup));
    let (mut kept, mut to_visit) = (BTreeSet::new(), Vec::from_iter((0..tests.len()).filter(|it| wanted(&tests[*it]))));
    while let Some(test) = to_visit.pop() {
        let fixtures = if kept.insert(test) { tests[test].properties.fixtures_required.as_slice() } else { &[] };
        to_visit
            .extend(fixtures.iter().flat_map(|it| setups.get(&**it).into_iter().chain(cleanups.get(&**it)).flatten()));
    }
    tests.into_iter().enumerate().filter(|(number, _)| kept.contains(number)).map(|(_, test)| test).collect()
}

/// The error is a test in a cycle.
pub(super) fn of(tests: &[Test]) -> Result<Order, &Test> {
    let (setups, users) = (index(tests, |it| &it.fixtures_setup), index(tests, |it| &it.fixtures_required));
    let mut named: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    tests.iter().enumerate().for_each(|(number, test)| named.entry(&test.name).or_default().push(number));
    let (mut graph, mut groups, mut after) = (DiGraph::<(), ()>::new(), UnionFind::new(tests.len()), Vec::new());
    tests.iter().for_each(|_| _ = graph.add_node(()));
    for (number, Test { properties, .. }) in tests.iter().enumerate() {
        let mut earlier = BTreeMap::new();
        for (keys, tests, has_to_pass) in [
            (&properties.depends, &named, false),
            (&properties.fixtures_cleanup, &users, false),
            (&properties.fixtures_cleanup, &setups, false),
            (&properties.fixtures_required, &setups, true),
        ] {
            let others = keys.iter().filter_map(|key| tests.get(&**key)).flatten().filter(|other| **other != number);
            earlier.extend(others.map(|other| (*other, has_to_pass)));
        }
        for &other in earlier.keys() {
            graph.add_edge(NodeIndex::new(other), NodeIndex::new(number), ());
            groups.union(other, number);
        }
        after.push(earlier);
    }
    let sorted = petgraph::algo::toposort(&graph, None).map_err(|cycle| &tests[cycle.node_id().index()])?;
    let is_tied = |node: &NodeIndex| graph.neighbors_undirected(*node).next().is_some();
    // The others keep the order of the listing.
    let sorted = sorted.into_iter().filter(is_tied).chain(graph.node_indices().filter(|node| !is_tied(node)));
    Ok(Order { sorted: sorted.map(NodeIndex::index).collect(), after, group: groups.into_labeling() })
}
