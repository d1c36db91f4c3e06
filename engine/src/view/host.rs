//! The `host` toolchain: the machine's system folders, observed like sources.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use forge_cache::{FIXED_TIME, Key, Result, Signature};
use forge_sandbox::{Kind, USER_ID, ViewPath};

use super::{ActionView, Found};
use crate::disk::Seen;
use crate::libraries;
use crate::toolchain::is_fresh;

const SYSTEM_FOLDERS: [&str; 8] = ["bin", "lib", "lib32", "lib64", "libx32", "opt", "sbin", "usr"];
const MADE_UP_FOLDERS: [&str; 7] = ["dev", "etc", "forge", "proc", "run", "sys", "tmp"];
const MADE_UP_IN_ETC: [&str; 5] = ["group", "hostname", "hosts", "nsswitch.conf", "passwd"];

/// The starts of the names in `/etc` that belong to the toolchain. The rest describes the machine or its users.
const TOOLCHAIN_IN_ETC: [&str; 13] = [
    "OpenCL",
    "alternatives",
    "clang",
    "debian_version",
    "fonts",
    "java",
    "ld.so.",
    "mime.types",
    "openmpi",
    "perl",
    "protocols",
    "python",
    "services",
];
const NETWORK_IN_ETC: [&str; 3] = ["ca-certificates", "pki", "ssl"];

/// Serving less takes no longer than mounting it.
const SMALLEST_LARGE_TOOL: u64 = 256 << 10;

fn is_among(names: &[&str], name: &[u8]) -> bool {
    names.iter().any(|known| known.as_bytes() == name)
}

impl ActionView {
    pub(super) fn find_on_host(&self, path: &ViewPath) -> Result<Option<Found>> {
        if let Some(target) = self.toolchain.links.get(path) {
            return Ok(Some(Found::Link(target.as_bytes().into())));
        }
        let found = if self.is_asked_for(path) && !self.is_private(path) {
            self.machine.disk.stat(path)?.map(Found::from)
        } else {
            self.find_in_system(path)?
        };
        Ok(found.or_else(|| self.names_added_to(path).next().map(|_| Found::Folder)))
    }

    fn is_asked_for(&self, path: &ViewPath) -> bool {
        self.toolchain.host_paths.iter().any(|shown| path.under(shown).is_some())
    }

    /// The names in `folder` that lead to the toolchain's extra paths and links.
    fn names_added_to(&self, folder: &ViewPath) -> impl Iterator<Item = BString> {
        let added = self.toolchain.host_paths.iter().chain(self.toolchain.links.keys());
        added
            .filter_map(move |path| path.under(folder)?.split_str("/").find(|name| !name.is_empty()).map(BString::from))
    }

    fn find_in_system(&self, path: &ViewPath) -> Result<Option<Found>> {
        let disk = &self.machine.disk;
        let mut names = path.as_bytes()[1..].split_str("/");
        let shown = match (names.next().unwrap_or_default(), names.next()) {
            (top, None) if top.is_empty() || is_among(&MADE_UP_FOLDERS, top) => return Ok(Some(Found::Folder)),
            (b"etc", Some(name)) if is_among(&MADE_UP_IN_ETC, name) => {
                return Ok(names.next().is_none().then(|| Found::MadeUp(made_up(name))));
            }
            // Usually a link into /run, which is not in the view.
            (b"etc", Some(b"resolv.conf")) if self.network => return Ok(disk.resolve(path)?.map(Found::from)),
            (b"etc", Some(name)) => {
                // CMake's GNUInstallDirs tells distributions apart by their `-release` files.
                name.ends_with(b"-release")
                    || TOOLCHAIN_IN_ETC.iter().any(|start| name.starts_with_str(start))
                    || (self.network && is_among(&NETWORK_IN_ETC, name))
            }
            (top, _) => is_among(&SYSTEM_FOLDERS, top),
        };
        if !shown || self.is_private(path) {
            return Ok(None);
        }
        Ok(disk.stat(path)?.map(Found::from))
    }

    pub(super) fn list_on_host(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>> {
        let (disk, mut listing) = (&self.machine.disk, BTreeMap::new());
        let is_made_up = folder.is_root() || is_among(&MADE_UP_FOLDERS, &folder.as_bytes()[1..]);
        let is_real = match self.is_asked_for(folder) {
            true => !self.is_private(folder),
            false => !is_made_up && self.find_in_system(folder)?.is_some(),
        };
        let on_disk = || -> Result<Vec<(BString, Kind)>> {
            Ok(disk.stat(folder)?.map(|seen| disk.list(&seen).map(<[_]>::to_vec)).transpose()?.unwrap_or_default())
        };
        let mut names: Vec<BString> = self.names_added_to(folder).collect();
        if is_real {
            listing.extend(on_disk()?.into_iter().filter(|(name, _)| !self.is_private(&folder.join(name))));
        } else if folder.is_root() {
            names.extend(SYSTEM_FOLDERS.into_iter().chain(MADE_UP_FOLDERS).map(BString::from));
        } else if folder.as_bytes() == b"/etc" {
            names.extend(on_disk()?.into_iter().map(|(name, _)| name).chain(MADE_UP_IN_ETC.map(BString::from)));
        }
        for name in names {
            listing.extend(self.find_on_host(&folder.join(&name))?.map(|found| (name, found.kind())));
        }
        Ok(listing.into_iter().collect())
    }

    /// See [`forge_sandbox::Command::large_tools`].
    pub(crate) fn is_large_tool(&self, path: &ViewPath) -> bool {
        let is_one = |file: &Seen| {
            file.path == *path
                && file.signature.size >= SMALLEST_LARGE_TOOL
                && (file.signature.is_executable() || libraries::is_named_like_one(path.name()))
        };
        self.toolchain.root.is_none()
            && !is_fresh(path)
            && matches!(self.find_on_host(path), Ok(Some(Found::Disk(file))) if is_one(&file))
            && self.resolve(path).is_ok_and(|resolved| resolved.as_ref() == Some(path))
    }

    /// A hash of what `stat` says of all at and under `path`, if the view has just what the machine has there.
    /// Reading it all would take minutes.
    pub(super) fn state_of_lent(&self, path: &ViewPath) -> Result<Option<Key>> {
        let hidden = [&self.world.workspace.root, &self.world.cache_directory];
        let is_changed = hidden.into_iter().chain(self.toolchain.links.keys()).any(|it| it.under(path).is_some());
        let is_shown = match self.is_asked_for(path) {
            true => !self.is_private(path),
            false => {
                let is_made_up = is_among(&MADE_UP_FOLDERS, &path.as_bytes()[1..]) || path.is_root();
                let is_own = |found| match found {
                    Found::Disk(seen) => seen.path == *path,
                    other => matches!(other, Found::Folder),
                };
                !is_made_up && self.find_in_system(path)?.is_some_and(is_own)
            }
        };
        if is_changed || !is_shown || self.machine.disk.stat(path)?.is_none_or(|seen| seen.link.is_some()) {
            return Ok(None);
        }
        // A snapshot does not hold all those files.
        self.world.forbid_replay();
        let state = self.machine.lent.lock().entry(path.clone()).or_default().clone();
        Ok(Some(*state.get_or_init(|| {
            let found = walkdir::WalkDir::new(path.as_path()).into_iter().flatten();
            Key::of(&Vec::from_iter(found.filter_map(|entry| entry.metadata().ok()).map(|it| Signature::of(&it))))
        })))
    }

    /// A checkout or a cache under `/opt` or `/usr` is no part of the toolchain.
    fn is_private(&self, path: &ViewPath) -> bool {
        path.under(&self.world.workspace.root).is_some() || path.under(&self.world.cache_directory).is_some()
    }
}

pub(crate) fn made_up(name: &[u8]) -> String {
    match name {
        b"group" => format!("root:x:0:\nforge:x:{USER_ID}:\n"),
        b"hostname" => "forge\n".into(),
        b"hosts" => "127.0.0.1 localhost forge\n::1 localhost\n".into(),
        b"nsswitch.conf" => "passwd: files\ngroup: files\nhosts: files dns\n".into(),
        _ => format!("root:x:0:0::/:/bin/sh\nforge:x:{USER_ID}:{USER_ID}::/tmp/home:/bin/sh\n"),
    }
}

/// Python trusts a `.pyc` file only if it names the time of its source. With the fixed time, it would compile the
/// standard library again in every action.
pub(super) fn modified_time(path: &ViewPath, file: &Seen) -> u64 {
    if path.under_forge().is_none() && path.name().ends_with(b".py") {
        (file.signature.modified / 1_000_000_000).try_into().unwrap_or(0)
    } else {
        FIXED_TIME
    }
}
