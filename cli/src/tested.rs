//! What one partition has tested beyond its commit, so that a merge can refuse partitions of different sources.
//!
//! The partitions of a test read different files, and their machines hold different litter, such as each other's
//! reports. So a file counts if Git tracks it and it was changed, or if any partition has read it.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use forge_cache::{DigestFunction, Key};
use forge_engine::{RealPath, Workspace, World};
use serde::{Deserialize, Serialize};

use crate::git::list_paths;

/// A short hash under each name. It is all that a summary shows of a parameter's value or of a file.
type Hashes = BTreeMap<String, String>;

#[derive(Serialize, Deserialize)]
pub struct Tested {
    parameters: Hashes,
    /// The files that the build has read.
    read: Hashes,
    /// The tracked files that differ from the commit. `None` outside a Git repository.
    modified: Option<Hashes>,
    /// The files that Git does not track. A folder that it ignores whole stands for all its files, which may be many.
    /// Outside a repository this is every file.
    untracked: Hashes,
}

fn short_hash(value: &impl Serialize) -> String {
    format!("{:.16}", Key::of(value).to_string())
}

/// It does not depend on the machine's digest function, nor on where the checkout is.
fn hash_of_file(path: &Path) -> String {
    let Ok(metadata) = path.symlink_metadata() else { return "absent".into() };
    if let Ok(target) = path.read_link() {
        return short_hash(&target.as_os_str().as_bytes());
    }
    let file = if metadata.is_file() { std::fs::File::open(path).ok() } else { None };
    let content = file.and_then(|file| DigestFunction::Blake3.digest_of_reader(file).ok());
    short_hash(&(content, metadata.permissions().mode() & 0o100))
}

fn hashes_of(files: impl IntoIterator<Item = RealPath>, workspace: &Workspace) -> Hashes {
    let mut hashes = Hashes::new();
    for file in files {
        if let Some(name) = file.under(&workspace.root).filter(|_| !workspace.excludes(&file)) {
            hashes.insert(name.to_string(), hash_of_file(file.as_path()));
        }
    }
    hashes
}

fn listed_by_git(arguments: &[&str], workspace: &Workspace) -> Option<Hashes> {
    let names = list_paths(workspace, arguments).ok()?;
    Some(hashes_of(names.iter().map(|name| workspace.root.join(name)), workspace))
}

fn untracked_files(workspace: &Workspace) -> Option<Hashes> {
    let mut files = listed_by_git(&["ls-files", "-z", "--others", "--exclude-standard"], workspace)?;
    let ignored = ["ls-files", "-z", "--others", "--exclude-standard", "--ignored", "--directory"];
    files.extend(listed_by_git(&ignored, workspace)?);
    Some(files)
}

fn every_file(workspace: &Workspace) -> Hashes {
    let walk = walkdir::WalkDir::new(workspace.root.as_path()).into_iter();
    let found = walk.filter_entry(|found| !workspace.excludes(&found.path().into())).flatten();
    hashes_of(found.filter(|found| !found.file_type().is_dir()).map(|file| file.path().into()), workspace)
}

/// A name that only one of them has, or under which they have different hashes.
fn first_difference<'a>(one: &'a Hashes, other: &'a Hashes) -> Option<&'a String> {
    one.keys().chain(other.keys()).find(|name| one.get(*name) != other.get(*name))
}

impl Tested {
    /// Of a build that has ended.
    pub fn of(world: &World, parameters: &BTreeMap<String, String>) -> Self {
        let workspace = &world.workspace;
        let changes =
            ["diff", "-z", "--name-only", "--relative", "--no-renames", "--ignore-submodules=untracked", "HEAD"];
        let modified = listed_by_git(&changes, workspace);
        let untracked = modified.as_ref().and_then(|_| untracked_files(workspace));
        Self {
            parameters: parameters.iter().map(|(name, value)| (name.clone(), short_hash(value))).collect(),
            read: hashes_of(world.disk().files_read(), workspace),
            modified,
            untracked: untracked.unwrap_or_else(|| every_file(workspace)),
        }
    }

    /// One thing in which two partitions of the same commit differ, as a noun.
    pub fn difference(&self, other: &Self) -> Option<String> {
        if let Some(name) = first_difference(&self.parameters, &other.parameters) {
            return Some(format!("`--param {}`", name.escape_debug()));
        }
        let both_modified = self.modified.as_ref().zip(other.modified.as_ref());
        let file = both_modified.and_then(|(own, others)| first_difference(own, others));
        let file =
            file.or_else(|| self.file_read_that_differs_in(other)).or_else(|| other.file_read_that_differs_in(self));
        file.map(|file| format!("the file {}", file.escape_debug()))
    }

    fn may_have_untracked(&self, name: &str) -> bool {
        Path::new(name).ancestors().any(|path| self.untracked.contains_key(&*path.to_string_lossy()))
    }

    fn file_read_that_differs_in(&self, other: &Self) -> Option<&String> {
        let lists_the_same_files = self.modified.is_some() == other.modified.is_some();
        let differs = |(name, hash): &(&String, &String)| match other.read.get(*name).or(other.untracked.get(*name)) {
            Some(others) => others != *hash,
            None => lists_the_same_files && self.may_have_untracked(name) && !other.may_have_untracked(name),
        };
        self.read.iter().find(differs).map(|(name, _)| name)
    }
}
