//! The part of a view outside `/forge`, for a pinned toolchain.
//!
//! Every answer comes from the root's tree, so a lookup needs none of its files.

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
        for (name, entry) in root.tree().children(&folder.as_bytes()[1..]) {
            listing.push((name.into(), to_view_entry(entry).kind()));
        }
        Ok(listing)
    }

    /// Brings all the files of a pinned toolchain to this machine, since one at a time each would take a round trip.
    pub(super) fn fetch_root(&self) -> Result<()> {
        let Some(root) = self.toolchain.root else { return Ok(()) };
        self.world.store.fetch_blobs(&Vec::from_iter(self.world.root(root)?.tree().blobs().copied()))
    }
}
