//! Walks the checkout, for its old build folders and for the links that lead out of it.

use std::path::Path;
use std::time::SystemTime;

use forge_cache::Store;
use forge_engine::{Knowledge, Problem, RealPath, ViewPath};
use walkdir::WalkDir;

use super::trial::Trial;
use crate::git::git;
use crate::settings::Settings;

/// Editors and package managers put these in a build folder before CMake runs.
const MADE_BEFORE_CMAKE: [&str; 2] = [".cmake", ".gitignore"];

pub struct Checkout {
    /// From the top of the workspace.
    build_folders: Vec<String>,
    pub links: Vec<Link>,
}

/// A link that leaves the workspace.
pub struct Link {
    /// Where it is in a view.
    pub path: ViewPath,
    pub target: RealPath,
    /// In a repository of many projects, most links are those of the others.
    pub is_in_the_project: bool,
}

impl Checkout {
    pub fn scan(settings: &Settings, store: &Store) -> Result<Self, Problem> {
        let root = &settings.root;
        let project = root.join(&settings.folder);
        let workspace = settings.workspace();
        let mut checkout = Self { build_folders: Vec::new(), links: Vec::new() };
        let mut walk = WalkDir::new(root.as_path()).min_depth(1).sort_by_file_name().into_iter();
        while let Some(entry) = walk.next() {
            // A folder that cannot be read is an error only for a build that needs it.
            let Ok(entry) = entry else { continue };
            let path = RealPath::from(entry.path());
            let relative = path.relative_to(root).to_string();
            let is_folder = entry.file_type().is_dir();
            if workspace.excludes(&path) || entry.path() == store.directory() {
                if is_folder {
                    walk.skip_current_dir();
                }
            } else if is_folder && project.under(&path).is_none() && is_only_a_build_folder(&path) {
                checkout.build_folders.push(relative);
                walk.skip_current_dir();
            } else if entry.path_is_symlink() && entry.path().exists() {
                let target = entry.path().with_file_name(fs_err::read_link(entry.path())?);
                let target = RealPath::from(target.as_path());
                if target.under(root).is_none() {
                    let is_in_the_project = path.under(&project).is_some();
                    checkout.links.push(Link { path: ViewPath::sources().join(relative), target, is_in_the_project });
                }
            }
        }
        Ok(checkout)
    }

    pub fn link_targets(&self) -> impl Iterator<Item = RealPath> {
        self.links.iter().map(|link| link.target.clone())
    }

    /// The build folders from which `trial` has read no file, and in which its build will use none.
    pub fn unused_build_folders(&self, trial: &Trial) -> Vec<String> {
        let mut unused = Vec::new();
        for folder in &self.build_folders {
            let in_view = ViewPath::sources().join(folder);
            let mut read = trial.footprint.iter().filter(|(_, knowledge)| **knowledge == Knowledge::Content);
            let is_read = read.any(|(path, _)| path.under(&in_view).is_some() && trial.has_a_file_at(path));
            let start = format!("{in_view}/");
            // That the project is installed there does not make it a source.
            let mut texts = trial.build_files.iter().filter(|(name, _)| name != "cmake_install.cmake");
            if !is_read && !texts.any(|(_, text)| text.contains(&start)) {
                unused.push(folder.clone());
            }
        }
        unused
    }
}

/// Whether CMake has been run in `folder`, and nothing shows that people keep files there too.
fn is_only_a_build_folder(folder: &RealPath) -> bool {
    if !folder.join("CMakeCache.txt").as_path().is_file() || folder.join("CMakeLists.txt").as_path().exists() {
        return false;
    }
    if git(folder, &["ls-files"]).is_ok_and(|tracked| !tracked.is_empty()) {
        return false;
    }
    let is_ignored = git(folder, &["check-ignore", "--quiet", "."]).is_ok();
    is_ignored || !has_anything_from_before_cmake(folder.as_path())
}

fn has_anything_from_before_cmake(folder: &Path) -> bool {
    // `CMakeFiles` is the first thing that CMake makes. Where a folder has no time of birth, its files tell.
    let made_by_cmake = WalkDir::new(folder.join("CMakeFiles")).max_depth(2).into_iter().flatten();
    let first_run = made_by_cmake.filter_map(|entry| earliest_time(entry.path())).min();
    let Ok(entries) = fs_err::read_dir(folder) else { return true };
    for entry in entries.flatten() {
        let name = entry.file_name();
        if name == "CMakeCache.txt" || MADE_BEFORE_CMAKE.iter().any(|known| name == *known) {
            continue;
        }
        match (earliest_time(&entry.path()), first_run) {
            (Some(time), Some(first_run)) if time >= first_run => {}
            _ => return true,
        }
    }
    false
}

/// A copy keeps the time at which a file was written, and an edit keeps the time of its birth.
fn earliest_time(path: &Path) -> Option<SystemTime> {
    let metadata = path.symlink_metadata().ok()?;
    let modified = metadata.modified().ok()?;
    Some(metadata.created().map_or(modified, |created| created.min(modified)))
}
