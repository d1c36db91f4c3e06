//! The part of a view at `/forge/src`.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use bstr::{BString, ByteSlice};
use forge_cache::Result;
use forge_sandbox::{Kind, ViewPath};

use super::{ActionView, Found};
use crate::{RealPath, Sources};

const SOURCES: &str = "/forge/src";

impl ActionView {
    pub(super) fn find_source(&self, path: &ViewPath) -> Result<Option<Found>> {
        let Some(real) = self.real_path(path) else {
            let leads_to_a_source =
                matches!(&self.sources, Sources::Only(declared) if inside(declared, path).next().is_some());
            return Ok((leads_to_a_source || path.as_bytes() == SOURCES.as_bytes()).then_some(Found::Folder));
        };
        Ok(self.machine.disk.stat(&real)?.map(|seen| match Found::from(seen) {
            Found::Link(target) => Found::Link(self.without_the_checkout(target)),
            found => found,
        }))
    }

    pub(super) fn list_sources(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>> {
        let (disk, mut listing) = (&self.machine.disk, Vec::new());
        if *folder == ViewPath::forge() {
            listing.push(("src".into(), Kind::Folder));
        } else if let Some(real) = self.real_path(folder) {
            if let Some(seen) = disk.stat(&real)?.filter(|seen| seen.signature.is_folder()) {
                let shown = |(name, _): &&(BString, Kind)| !self.world.workspace.excludes(&real.join(name));
                listing.extend(disk.list(&seen)?.iter().filter(shown).cloned());
            }
        } else if let Sources::Only(declared) = &self.sources {
            for (rest, real) in inside(declared, folder) {
                listing.push(match rest.split_once_str("/") {
                    Some((name, _)) => (name.into(), Kind::Folder),
                    None if disk.stat(real)?.is_some_and(|seen| seen.signature.is_file()) => (rest.into(), Kind::File),
                    None => (rest.into(), Kind::Folder),
                });
            }
        }
        Ok(listing)
    }

    fn real_path(&self, path: &ViewPath) -> Option<RealPath> {
        let real = match &self.sources {
            Sources::Workspace => self.world.workspace.root.join(path.under(SOURCES)?),
            Sources::Only(declared) => std::iter::successors(Some(path.clone()), ViewPath::parent)
                .find_map(|above| Some(declared.get(&above)?.join(path.under(&above)?)))?,
        };
        (!self.world.workspace.excludes(&real)).then_some(real)
    }

    /// An absolute link into the checkout must lead to the same file in every checkout.
    fn without_the_checkout(&self, target: BString) -> BString {
        match Path::new(std::ffi::OsStr::from_bytes(&target)).strip_prefix(self.world.workspace.root.as_path()) {
            Ok(rest) => Path::new(SOURCES).join(rest).as_os_str().as_bytes().into(),
            Err(_) => target,
        }
    }
}

/// The declared sources below `folder`, by their paths from there.
fn inside<'a>(
    declared: &'a BTreeMap<ViewPath, RealPath>,
    folder: &'a ViewPath,
) -> impl Iterator<Item = (&'a [u8], &'a RealPath)> {
    declared
        .range(folder..)
        .take_while(|(path, _)| path.as_bytes().starts_with(folder.as_bytes()))
        .filter_map(move |(path, real)| Some((path.under(folder)?.as_bytes(), real)))
}
