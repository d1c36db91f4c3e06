//! Compares two sets of files: their names, kinds, link targets and modes. `contents.rs` compares what is in them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::Metadata;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use chrono::{DateTime, Utc};
use forge_engine::Problem;
use walkdir::WalkDir;

use super::clock::Clock;
use super::contents;
use super::difference::{Differences, Topic};
use super::forge_side::ForgeResult;
use super::places::Places;
use super::plain_side::PlainBuild;

/// The umask of every action.
const FORGES_UMASK: u32 = 0o022;

/// A file, folder or link on this machine.
pub struct File {
    pub path: PathBuf,
    metadata: Metadata,
    pub mode: u32,
}

impl File {
    /// `None` if nothing is at `path`.
    pub fn at(path: PathBuf) -> Option<Self> {
        let metadata = path.symlink_metadata().ok()?;
        Some(Self { path, mode: metadata.permissions().mode() & 0o7777, metadata })
    }

    pub fn is_folder(&self) -> bool {
        self.metadata.is_dir()
    }

    fn kind(&self) -> &'static str {
        match self.metadata.file_type() {
            kind if kind.is_dir() => "a folder",
            kind if kind.is_symlink() => "a link",
            kind if kind.is_file() => "a file",
            _ => "a special file",
        }
    }
}

/// Files by the relative names under which they are compared.
#[derive(Default)]
pub struct Listing(pub BTreeMap<BString, File>);

impl Listing {
    /// All that is under `folder`, which need not exist.
    pub fn of(folder: &Path) -> io::Result<Self> {
        let mut listing = Self::default();
        if !folder.exists() {
            return Ok(listing);
        }
        for entry in WalkDir::new(folder).min_depth(1) {
            let path = entry?.into_path();
            let name = BString::from(path.strip_prefix(folder).unwrap_or(&path).as_os_str().as_bytes());
            listing.0.extend(File::at(path).map(|file| (name, file)));
        }
        Ok(listing)
    }

    /// A listing of the plain side, under forge's names. A name can hold a whole path, as that of an object file does.
    pub fn normalised(self, places: &Places) -> Self {
        let mut listing = Self::default();
        for (name, file) in self.0 {
            let absolute = [b"/", name.as_slice()].concat();
            if !(file.is_folder() && places.leads_to_a_place(&absolute)) {
                listing.0.insert(places.normalise_plain(&absolute)[1..].into(), file);
            }
        }
        listing
    }

    fn has_something_in(&self, folder: &[u8]) -> bool {
        let start = BString::from([folder, b"/"].concat());
        self.0.range(start.clone()..).next().is_some_and(|(name, _)| name.starts_with(&start))
    }
}

/// All that is needed to compare one project.
pub struct Comparer<'a> {
    pub plain: &'a PlainBuild<'a>,
    pub result: &'a ForgeResult,
    pub differences: &'a mut Differences,
    start: DateTime<Utc>,
    /// The bits of a mode on which the user's umask and forge's disagree.
    umask_difference: u32,
}

impl<'a> Comparer<'a> {
    pub fn new(
        plain: &'a PlainBuild<'a>,
        result: &'a ForgeResult,
        start: DateTime<Utc>,
        differences: &'a mut Differences,
    ) -> Self {
        Self { plain, result, differences, start, umask_difference: umask().unwrap_or(FORGES_UMASK) ^ FORGES_UMASK }
    }

    pub fn clock(&self) -> Clock {
        Clock { start: self.start, end: Utc::now() }
    }

    /// `prefix` goes before each name in what is shown.
    pub fn compare(&mut self, topic: Topic, prefix: &str, plain: &Listing, forge: &Listing) -> Result<(), Problem> {
        let mut only_plain = Vec::new();
        let mut only_forge = Vec::new();
        for name in BTreeSet::from_iter(plain.0.keys().chain(forge.0.keys())) {
            match (plain.0.get(name), forge.0.get(name)) {
                (Some(plain), Some(forge)) => self.compare_one(topic, &format!("{prefix}{name}"), plain, forge)?,
                // What is in a folder says more than the folder does.
                _ if plain.has_something_in(name) || forge.has_something_in(name) => {}
                (Some(file), None) => only_plain.push((name, file)),
                (None, Some(file)) => only_forge.push((name, file)),
                (None, None) => {}
            }
        }
        let clock = self.clock();
        for (name, file) in only_plain {
            let subject = format!("{prefix}{name}");
            // A package's name may hold the time at which it was made.
            match only_forge.iter().position(|(other, _)| clock.same_but_for_the_time(name, other)) {
                Some(index) => self.compare_one(topic, &subject, file, only_forge.remove(index).1)?,
                None => self.differences.add(topic, &subject, "on one side only", file.kind(), "absent"),
            }
        }
        for (name, file) in only_forge {
            self.differences.add(topic, &format!("{prefix}{name}"), "on one side only", "absent", file.kind());
        }
        Ok(())
    }

    fn compare_one(&mut self, topic: Topic, subject: &str, plain: &File, forge: &File) -> Result<(), Problem> {
        if plain.kind() != forge.kind() {
            self.differences.add(topic, subject, "kind", plain.kind(), forge.kind());
            return Ok(());
        }
        if !plain.is_folder() {
            self.differences.count(topic);
        }
        if plain.metadata.is_symlink() {
            let places = &self.plain.places;
            let plain = places.normalise_plain(fs_err::read_link(&plain.path)?.as_os_str().as_bytes());
            let forge = places.normalise_forge(fs_err::read_link(&forge.path)?.as_os_str().as_bytes());
            if plain != forge {
                self.differences.add(topic, subject, "link target", &plain.to_str_lossy(), &forge.to_str_lossy());
            }
            return Ok(());
        }
        self.compare_modes(topic, subject, plain.mode, forge.mode);
        if plain.metadata.is_file() {
            contents::compare(self, topic, subject, &plain.path, &forge.path)?;
        }
        Ok(())
    }

    fn compare_modes(&mut self, topic: Topic, subject: &str, plain: u32, forge: u32) {
        if plain == forge {
            return;
        }
        if (plain ^ forge) & !self.umask_difference == 0 {
            // The umask reaches every file of a build folder, and matters only in those that are shipped.
            if topic == Topic::Generated {
                return;
            }
            let hint = "forge builds with the umask 022, and yours is another: run `umask 022` first".to_owned();
            if !self.differences.hints.contains(&hint) {
                self.differences.hints.push(hint);
            }
        }
        self.differences.add(topic, subject, "mode", &format!("{plain:o}"), &format!("{forge:o}"));
    }
}

/// The system call for this would have to change the umask, under the feet of other threads.
fn umask() -> Option<u32> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let octal = status.lines().find_map(|line| line.strip_prefix("Umask:"))?;
    u32::from_str_radix(octal.trim(), 8).ok()
}
