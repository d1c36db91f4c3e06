//! Everything that an action wrote.

use std::collections::BTreeMap;

use forge_cache::Tree;
use serde::{Deserialize, Serialize};

use crate::ViewPath;

/// One action's changes to the files under `/forge`. Later actions see them laid over their own view.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Layer {
    /// Paths are relative to `/forge`.
    pub written: Tree,
    /// A deleted folder is listed with everything that was in it, so each path can be resolved on its own.
    pub deleted: Vec<ViewPath>,
    /// The time of each file, unless that is `Stamp::Written(0)`.
    pub times: BTreeMap<ViewPath, Stamp>,
    /// Each group of paths that are names of one file.
    pub hard_links: Vec<Vec<ViewPath>>,
}

/// The modification time of a file of a layer, in a form that holds in every checkout and on every day.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stamp {
    /// The action wrote the file, after it had written others at so many different times.
    Written(u32),
    /// The file has the time of this file of the action's view, as after `cp -p` or `mv`.
    CopiedFrom(ViewPath),
    /// The action set this time, in nanoseconds since 1970, as `tar` does.
    Set(i64),
}

impl Layer {
    /// A layer that puts the entries of `tree` in `folder`. Folders outside `/forge` give an empty layer.
    pub fn placing(tree: &Tree, folder: &ViewPath) -> Self {
        let mut layer = Self::default();
        layer.insert(folder, forge_cache::Entry::FOLDER);
        for (path, entry) in tree.iter() {
            layer.insert(&folder.join(path), entry.clone());
        }
        layer
    }

    /// Adds an entry and the folders above it, if `path` lies under `/forge`.
    pub fn insert(&mut self, path: &ViewPath, entry: forge_cache::Entry) {
        if let Some(relative) = path.under_forge().filter(|relative| !relative.is_empty()) {
            self.written.insert(relative, entry);
        }
    }

    pub fn get(&self, path: &ViewPath) -> Option<&forge_cache::Entry> {
        self.written.get(path.under_forge()?)
    }
}
