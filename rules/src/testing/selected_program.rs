//! A program whose functions are recorded, as the engine and the shards see it.

use std::collections::BTreeSet;
use std::fs::File;
use std::sync::Arc;

use forge_cache::Key;
use forge_engine::{Selection, ViewPath};
use forge_selection::Selector;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(super) struct SelectedProgram {
    pub selector: Selector,
    modules: Vec<ViewPath>,
    /// The answer of [`Selection::bindings_of`] for each file. It holds for all shards, since they see the same files.
    bindings: Mutex<FxHashMap<ViewPath, Option<Key>>>,
    /// The reasons for which a note has said that a group counts whole files.
    pub noted: Mutex<BTreeSet<String>>,
}

/// What makes a shard a group whose functions are recorded.
#[derive(Clone)]
pub(super) struct Group {
    pub program: Arc<SelectedProgram>,
    pub suite: String,
}

impl SelectedProgram {
    pub fn new(selector: Selector, modules: Vec<ViewPath>) -> Self {
        Self { selector, modules, bindings: Mutex::default(), noted: Mutex::default() }
    }
}

impl Selection for SelectedProgram {
    fn modules(&self) -> &[ViewPath] {
        &self.modules
    }

    fn answer(&self, code_run: &[u8]) -> Option<Key> {
        self.selector.answer(code_run).map(|hash| Key::of(&hash))
    }

    fn bindings_of(&self, path: &ViewPath, file: File) -> Option<Key> {
        // A toolchain's libraries search only for each other's symbols.
        let may_search = path.under_forge().is_some();
        let hash = || self.selector.hash_of_bindings(file, may_search).map(|hash| Key::of(&hash));
        *self.bindings.lock().entry(path.clone()).or_insert_with(hash)
    }

    fn changes_since(&self, code_run: &[u8]) -> Vec<String> {
        self.selector.changes_since(code_run)
    }
}
