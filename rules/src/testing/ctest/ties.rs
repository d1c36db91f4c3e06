//! Finds the tests that share a file although the project does not say so.
//!
//! A plain CTest runs all tests in one folder, one after another, so each sees what those before it have left. forge runs
//! them side by side, and then compares what each has looked at with what the earlier ones wrote. Those that share a
//! file are *tied*: they run again in one sandbox, and in every later build too.

use std::ops::RangeInclusive;

use bstr::ByteSlice;
use forge_engine::{ActionView, GraphContext, Item, Knowledge, NodeId, SharedFiles, View, ViewPath, temporary};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::testing::TEST_FOLDER;

/// The ends of the names of caches and counters, which each test keeps up for itself.
const BOOKKEEPING: [&str; 7] =
    [".coverage", ".gcda", ".hypothesis", ".profraw", ".pytest_cache", "__pycache__", "gmon.out"];

/// A shard that has ended.
pub(super) struct Ended {
    pub node: NodeId,
    /// The first of its units, by which every partition knows it.
    pub first_unit: usize,
    /// From the first to the last turn that its tests have under a serial CTest.
    pub turns: RangeInclusive<usize>,
    /// The files that forge has built for its tests, which a plain CTest would have had them build.
    pub built: FxHashSet<ViewPath>,
    /// The steps of the build that those tests take as done.
    pub steps: Vec<NodeId>,
}

/// One shard has missed what another wrote. Both are positions among the shards.
pub(super) struct Miss {
    pub reader: usize,
    pub writer: usize,
    pub path: ViewPath,
}

/// What the shards of a target have changed.
pub(super) struct Changes<'a, 'b> {
    context: &'a GraphContext<'b>,
    shards: &'a [Ended],
    /// The shards that have changed each path.
    writers: FxHashMap<ViewPath, Vec<usize>>,
    /// For each folder: the entries that a shard has added or removed, each with that shard.
    new_entries: FxHashMap<ViewPath, Vec<(ViewPath, usize)>>,
    /// The shards that have written or removed each file of their view, even if it is now as it was.
    rewriters: FxHashMap<ViewPath, Vec<usize>>,
}

impl<'a, 'b> Changes<'a, 'b> {
    /// `view` is the one that all shards have started with.
    pub fn of(context: &'a GraphContext<'b>, view: &ActionView, shards: &'a [Ended]) -> Self {
        let mut changes = Self {
            context,
            shards,
            writers: FxHashMap::default(),
            new_entries: FxHashMap::default(),
            rewriters: FxHashMap::default(),
        };
        for (writer, shard) in shards.iter().enumerate() {
            for (path, change) in changes_of(context, view, shard) {
                if matches!(change, Change::Added | Change::Removed) {
                    changes.new_entries.entry(path.join("..")).or_default().push((path.clone(), writer));
                }
                if change != Change::Added {
                    changes.rewriters.entry(path.clone()).or_default().push(writer);
                }
                if change != Change::Touched {
                    changes.writers.entry(path).or_default().push(writer);
                }
            }
        }
        changes
    }

    fn may_run_before(&self, writer: usize, reader: usize) -> bool {
        self.shards[writer].turns.start() < self.shards[reader].turns.end()
    }

    /// Whether another shard's `path` can be of no use to `reader`.
    fn has_its_own(&self, reader: usize, path: &ViewPath) -> bool {
        let has_written_it = self.writers.get(path).is_some_and(|writers| writers.contains(&reader));
        self.shards[reader].built.contains(path) || (has_written_it && is_bookkeeping(path))
    }

    /// The changes that a shard has missed.
    pub fn missed_by_tests(&self) -> Vec<Miss> {
        let mut misses = Vec::new();
        for (reader, shard) in self.shards.iter().enumerate() {
            let mut check = |path: &ViewPath, writer: usize| {
                if writer != reader && self.may_run_before(writer, reader) && !self.has_its_own(reader, path) {
                    misses.push(Miss { reader, writer, path: path.clone() });
                }
            };
            for (path, knowledge) in self.context.questions_of(shard.node) {
                // A test that examines a file and does not read it may want its time.
                let touchers = self.rewriters.get(path).filter(|_| knowledge == Knowledge::Size);
                for &writer in self.writers.get(path).into_iter().chain(touchers).flatten() {
                    check(path, writer);
                }
                for (entry, writer) in self.new_entries.get(path).into_iter().flatten() {
                    if knowledge == Knowledge::Content {
                        check(entry, *writer);
                    }
                }
            }
        }
        misses
    }

    /// The changes that would have made a test's `cmake --build` repeat a step. The writer may be the reader itself.
    pub fn missed_by_builds(&self) -> Vec<Miss> {
        let mut misses = Vec::new();
        // Many tests have the same steps.
        let mut changed_inputs = FxHashMap::<NodeId, Vec<&ViewPath>>::default();
        for (reader, shard) in self.shards.iter().enumerate().filter(|_| !self.rewriters.is_empty()) {
            for &step in &shard.steps {
                let asked = self.context.questions_of(step).map(|(path, _)| path);
                let changed = changed_inputs
                    .entry(step)
                    .or_insert_with(|| asked.filter(|path| self.rewriters.contains_key(*path)).collect());
                for &path in changed.iter() {
                    let earlier = self.rewriters[path].iter().filter(|writer| self.may_run_before(**writer, reader));
                    misses.extend(earlier.map(|&writer| Miss { reader, writer, path: path.clone() }));
                }
            }
        }
        misses
    }

    /// What the merge of a target's partitions needs in order to find a miss between two of them.
    pub fn for_other_partitions(&self) -> SharedFiles {
        let mut files = SharedFiles::default();
        for (path, writers) in &self.writers {
            for shard in writers.iter().map(|writer| &self.shards[*writer]) {
                files.note_change(&temporary::in_sandbox(path), false, shard.first_unit, *shard.turns.start());
            }
        }
        for (folder, entries) in &self.new_entries {
            for shard in entries.iter().map(|(_, writer)| &self.shards[*writer]) {
                files.note_change(&temporary::in_sandbox(folder), true, shard.first_unit, *shard.turns.start());
            }
        }
        for (reader, shard) in self.shards.iter().enumerate() {
            let questions = self.context.questions_of(shard.node);
            for (path, knowledge) in questions.filter(|(path, _)| !self.has_its_own(reader, path)) {
                let path = temporary::in_sandbox(path);
                files.note_use(&path, false, shard.first_unit, *shard.turns.end());
                if knowledge == Knowledge::Content {
                    files.note_use(&path, true, shard.first_unit, *shard.turns.end());
                }
            }
        }
        files
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Change {
    Added,
    Removed,
    Modified,
    /// The file was written, and is as it was.
    Touched,
}

/// What `shard` has done to the paths of `view`.
fn changes_of(context: &GraphContext<'_>, view: &ActionView, shard: &Ended) -> Vec<(ViewPath, Change)> {
    let mut changes = Vec::from_iter(shard.built.iter().map(|path| (path.clone(), Change::Added)));
    let Some(layer) = context.written_by(shard.node) else { return changes };
    let made_beforehand = [temporary::HOME, temporary::SHARED_MEMORY].map(|it| temporary::in_view(&ViewPath::new(it)));
    changes.extend(layer.deleted.iter().map(|path| (path.clone(), Change::Removed)));
    for (path, entry) in layer.written.iter() {
        let path = ViewPath::forge().join(path);
        // Every shard has these for itself.
        if path.under(TEST_FOLDER).is_some() || made_beforehand.iter().any(|folder| folder.under(&path).is_some()) {
            continue;
        }
        match view.look_up(&path) {
            Ok(None) => changes.push((path, Change::Added)),
            Ok(Some(Item::Folder(_))) if entry.is_folder() => {}
            _ if view.entry(&path).is_ok_and(|before| before.as_ref() == Some(entry)) => {
                changes.push((path, Change::Touched))
            }
            _ => changes.push((path, Change::Modified)),
        }
    }
    changes
}

fn is_bookkeeping(path: &ViewPath) -> bool {
    path.as_bytes().split_str("/").any(|name| BOOKKEEPING.iter().any(|end| name.ends_with_str(end)))
}
