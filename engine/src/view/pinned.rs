//! The part of a view outside `/forge`, for a pinned toolchain.
//!
//! Only forge itself looks into a root in this way. An action has the root mounted, and never asks the view about it.

use bstr::BString;
use forge_cache::{Entry, Mode, Result, RootId};
use forge_sandbox::{Kind, ViewPath};

use super::{ActionView, ViewEntry};

fn to_view_entry(entry: &Entry) -> ViewEntry {
    match entry.clone() {
        Entry::Folder(_) => ViewEntry::FOLDER,
        Entry::Link(target) => ViewEntry::Link(target),
        Entry::File { digest, mode } => {
            ViewEntry::Blob { digest, mode: Mode::usual(mode.is_executable()), rivals: None }
        }
    }
}

impl ActionView {
    pub(super) fn find_in_root(&self, root: RootId, path: &ViewPath) -> Result<Option<ViewEntry>> {
        if path.is_root() {
            return Ok(Some(ViewEntry::FOLDER));
        }
        Ok(self.world.root(root)?.tree().get(&path.as_bytes()[1..]).map(to_view_entry))
    }

    pub(super) fn list_in_root(&self, root: RootId, folder: &ViewPath) -> Result<Vec<(BString, Kind)>> {
        let root = self.world.root(root)?;
        let mut listing = Vec::new();
        for (path, entry) in root.tree().inside(&folder.as_bytes()[1..]) {
            let path = ViewPath::new(path);
            if path.parent().as_ref() == Some(folder) {
                listing.push((path.name().into(), to_view_entry(entry).kind()));
            }
        }
        Ok(listing)
    }
}
