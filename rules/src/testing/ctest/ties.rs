//! Finds the tests that share a file although the project does not say so.
//!
//! A plain CTest runs all tests in one folder, one after another, so each sees what those before it have left. forge runs
//! them side by side, and then compares what each has looked at with what the earlier ones wrote. Those that share a
//! file are *tied*: they run again in one sandbox, and in every later build too.

use std::ops::RangeInclusive;

use bstr::ByteSlice;
use forge_engine::{ActionView, GraphContext, Item, Knowledge, NodeId, View, ViewPath, temporary};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::testing::TEST_FOLDER;

/// The ends of the names of caches and counters, which each test keeps up for itself.
const BOOKKEEPING: [&str; 7] =
    [".coverage", ".gcda", ".hypothesis", ".profraw", ".pytest_cache", "__pycache__", "gmon.out"];

/// A shard that has ended.
pub(super) struct Ended {
    pub node: NodeId,
    /// From the first to the last turn that its tests have under a serial CTest.
    pub turns: RangeInclusive<usize>,
    /// The files that forge has built for its tests, which a plain CTest would have had them build.
    pub built: FxHashSet<ViewPath>,
}

/// One shard has missed what another wrote. Both are positions among the shards.
pub(super) struct Miss {
    pub reader: usize,
    pub writer: usize,
    pub path: ViewPath,
}

/// `view` is the one that all shards have started with.
pub(super) fn find(context: &GraphContext<'_>, view: &ActionView, shards: &[Ended]) -> Vec<Miss> {
    let mut writers: FxHashMap<ViewPath, Vec<usize>> = FxHashMap::default();
    // For each folder: the entries that a shard has added or removed, each with that shard.
    let mut new_entries: FxHashMap<ViewPath, Vec<(ViewPath, usize)>> = FxHashMap::default();
    for (writer, shard) in shards.iter().enumerate() {
        for (path, changes_a_listing) in changes_of(context, view, shard) {
            if changes_a_listing {
                new_entries.entry(path.join("..")).or_default().push((path.clone(), writer));
            }
            writers.entry(path).or_default().push(writer);
        }
    }

    let mut misses = Vec::new();
    for (reader, shard) in shards.iter().enumerate() {
        let mut check = |path: &ViewPath, writer: usize| {
            let is_earlier = writer != reader && shards[writer].turns.start() < shard.turns.end();
            let has_its_own = || writers[path].contains(&reader) && is_each_tests_own(context, shard.node, path);
            if is_earlier && !shard.built.contains(path) && !has_its_own() {
                misses.push(Miss { reader, writer, path: path.clone() });
            }
        };
        for (path, knowledge) in context.questions_of(shard.node) {
            for &writer in writers.get(path).into_iter().flatten() {
                check(path, writer);
            }
            for (entry, writer) in new_entries.get(path).into_iter().flatten() {
                if knowledge == Knowledge::Content {
                    check(entry, *writer);
                }
            }
        }
    }
    misses
}

/// The paths that `shard` has made other than `view` has them. Each comes with whether it has come or gone.
fn changes_of(context: &GraphContext<'_>, view: &ActionView, shard: &Ended) -> Vec<(ViewPath, bool)> {
    let mut changes = Vec::from_iter(shard.built.iter().map(|path| (path.clone(), true)));
    let Some(layer) = context.written_by(shard.node) else { return changes };
    let home = temporary::in_view(&ViewPath::new(temporary::HOME));
    changes.extend(layer.deleted.iter().map(|path| (path.clone(), true)));
    for (path, entry) in layer.written.iter() {
        let path = ViewPath::forge().join(path);
        // Every shard has these for itself.
        if path.under(TEST_FOLDER).is_some() || home.under(&path).is_some() {
            continue;
        }
        match view.look_up(&path) {
            Ok(None) => changes.push((path, true)),
            Ok(Some(Item::Folder(_))) if entry.is_folder() => {}
            _ if view.entry(&path).is_ok_and(|before| before.as_ref() == Some(entry)) => {}
            _ => changes.push((path, false)),
        }
    }
    changes
}

/// Whether `path`, which the shard of `node` has written too, is something that it would make anew rather than miss. Tying
/// all the tests that keep a cache in their home would leave none to run side by side.
fn is_each_tests_own(context: &GraphContext<'_>, node: NodeId, path: &ViewPath) -> bool {
    let in_sandbox = temporary::in_sandbox(path);
    let is_a_folder = context.written_by(node).and_then(|layer| layer.get(path)).is_some_and(|entry| entry.is_folder());
    in_sandbox.under(temporary::HOME).is_some()
        || (in_sandbox.under(temporary::TMP).is_some() && is_a_folder)
        || path.as_bytes().split_str("/").any(|name| BOOKKEEPING.iter().any(|end| name.ends_with_str(end)))
}
