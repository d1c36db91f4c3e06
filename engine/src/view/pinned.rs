//! A pinned toolchain as forge itself looks into it. Actions have it mounted, and never ask.

use bstr::BString;
use forge_cache::{Entry, Result, RootId};
use forge_sandbox::{Kind, ViewPath};

use super::{ActionView, Found};

fn found(entry: &Entry) -> Found {
    match entry.clone() {
        Entry::Folder => Found::Folder,
        Entry::Link(target) => Found::Link(target),
        Entry::File { digest, executable } => Found::Blob { digest, executable, rivals: None },
    }
}

impl ActionView {
    pub(super) fn find_in_root(&self, root: RootId, path: &ViewPath) -> Result<Option<Found>> {
        if path.is_root() {
            return Ok(Some(Found::Folder));
        }
        Ok(self.world.root(root)?.tree().get(&path.as_bytes()[1..]).map(found))
    }

    pub(super) fn list_in_root(&self, root: RootId, folder: &ViewPath) -> Result<Vec<(BString, Kind)>> {
        let root = self.world.root(root)?;
        let inside = root.tree().inside(&folder.as_bytes()[1..]).map(|(path, entry)| (ViewPath::new(path), entry));
        let entries = inside.filter(|(path, _)| path.parent().as_ref() == Some(folder));
        Ok(entries.map(|(path, entry)| (path.name().into(), found(entry).kind())).collect())
    }
}
