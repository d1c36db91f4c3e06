//! The part of a view at `/forge/src`.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use forge_cache::{Mode, Result};
use forge_sandbox::{Kind, ViewPath};

use super::{ActionView, Seen, ViewEntry};
use crate::model::{RealPath, Sources};

const SOURCES: &str = "/forge/src";
const READ: u32 = 0o444;
const READ_AND_WRITE: u32 = 0o666;

impl ActionView {
    pub(super) fn find_source(&self, path: &ViewPath) -> Result<Option<ViewEntry>> {
        let Some(real) = self.real_path(path) else {
            let is_folder = self.is_above_a_declared_source(path) || path.as_bytes() == SOURCES.as_bytes();
            return Ok(is_folder.then_some(ViewEntry::FOLDER));
        };
        let Some(seen) = self.generation.disk.stat(&real)? else { return Ok(None) };
        if seen.signature.is_folder() && real != self.world.workspace.root {
            return Ok(Some(ViewEntry::Folder(self.mode_of(&seen))));
        }
        match ViewEntry::from(seen) {
            ViewEntry::Link(target) => Ok(Some(ViewEntry::Link(self.link_target_in_view(&real, target)?))),
            found => Ok(Some(found)),
        }
    }

    /// The mode that the view gives a file or a folder of the disk.
    ///
    /// The umask of whoever made the checkout must not show, or two clones would share nothing. `forge.toml` tells what
    /// that umask gave. A source with other bits, such as a private key, has been given them on purpose.
    pub fn mode_of(&self, seen: &Seen) -> Mode {
        let root = &self.world.workspace.root;
        // A folder inherits its setgid bit from the one that the checkout was made in.
        let real = seen.signature.mode & if seen.signature.is_folder() { 0o777 } else { 0o7777 };
        let usual = Mode::usual(seen.signature.is_executable());
        if real == usual.bits() || seen.path.under(root).is_none() {
            return usual;
        }
        let of_a_plain_file = *self.generation.usual_mode.get_or_init(|| {
            let marker = self.generation.disk.resolve(&root.join("forge.toml")).ok().flatten();
            marker.map_or(Mode::FILE.bits(), |marker| marker.signature.mode & READ_AND_WRITE)
        });
        // A umask gives the bit for executing to those to whom it gives the bit for reading.
        let for_executing = if seen.signature.is_executable() { (of_a_plain_file & READ) >> 2 } else { 0 };
        // In a checkout that a team shares, some members' files can be written by the group.
        let is_from_a_umask = real == of_a_plain_file | for_executing || real & !0o020 == usual.bits();
        // Under a umask of 077 a key looks like any other file. That Git does not track it is the only sign.
        let may_be_private =
            real & READ != READ && seen.signature.is_file() && self.generation.checkouts.is_untracked(&seen.path, root);
        if is_from_a_umask && !may_be_private { usual } else { Mode::new(real) }
    }

    fn is_above_a_declared_source(&self, path: &ViewPath) -> bool {
        match &self.sources {
            Sources::Only(declared) => declared_under(declared, path).next().is_some(),
            Sources::Workspace => false,
        }
    }

    /// Lists `folder` without any layer. A name may come more than once.
    pub(super) fn list_sources(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>> {
        if *folder == ViewPath::forge() {
            let mut listing = vec![("src".into(), Kind::Folder)];
            if self.has_git_wrapper() {
                listing.push(("git".into(), Kind::Folder));
            }
            return Ok(listing);
        }
        if let Some(real) = self.real_path(folder) {
            return self.list_real_folder(&real);
        }
        match &self.sources {
            Sources::Only(declared) => self.list_above_declared_sources(declared, folder),
            Sources::Workspace => Ok(Vec::new()),
        }
    }

    fn list_real_folder(&self, folder: &RealPath) -> Result<Vec<(BString, Kind)>> {
        let disk = &self.generation.disk;
        let mut listing = Vec::new();
        if let Some(seen) = disk.stat(folder)?
            && seen.signature.is_folder()
        {
            for (name, kind) in disk.list(&seen)? {
                if !self.world.workspace.excludes(&folder.join(name)) {
                    listing.push((name.clone(), *kind));
                }
            }
        }
        Ok(listing)
    }

    /// Lists a folder that is in the view only because declared sources are below it.
    fn list_above_declared_sources(
        &self,
        declared: &BTreeMap<ViewPath, RealPath>,
        folder: &ViewPath,
    ) -> Result<Vec<(BString, Kind)>> {
        let mut listing = Vec::new();
        for (relative, real) in declared_under(declared, folder) {
            if let Some((subfolder, _)) = relative.split_once_str("/") {
                listing.push((subfolder.into(), Kind::Folder));
            } else if self.generation.disk.stat(real)?.is_some_and(|seen| seen.signature.is_file()) {
                listing.push((relative.into(), Kind::File));
            } else {
                listing.push((relative.into(), Kind::Folder));
            }
        }
        Ok(listing)
    }

    /// Where the source at `path` is on the disk, or `None` if the view can have no source there.
    pub(super) fn real_path(&self, path: &ViewPath) -> Option<RealPath> {
        let real = match &self.sources {
            Sources::Workspace => self.world.workspace.root.join(path.under(SOURCES)?),
            Sources::Only(declared) => {
                // A declared folder brings all that is in it. The nearest declared path at or above `path` decides.
                let mut ancestors = std::iter::successors(Some(path.clone()), ViewPath::parent);
                ancestors.find_map(|ancestor| {
                    let real_ancestor = declared.get(&ancestor)?;
                    Some(real_ancestor.join(path.under(&ancestor)?))
                })?
            }
        };
        if self.world.workspace.excludes(&real) { None } else { Some(real) }
    }
}

/// The declared sources below `folder`, by their paths from there.
fn declared_under<'a>(
    declared: &'a BTreeMap<ViewPath, RealPath>,
    folder: &'a ViewPath,
) -> impl Iterator<Item = (&'a [u8], &'a RealPath)> {
    declared
        .range::<ViewPath, _>(folder..)
        .take_while(|(path, _)| path.as_bytes().starts_with(folder.as_bytes()))
        .filter_map(move |(path, real)| Some((path.under(folder)?.as_bytes(), real)))
}
