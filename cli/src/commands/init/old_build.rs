//! `--from`: finds what the user has chosen for an existing build folder.
//!
//! CMake's cache does not say which entries were chosen and which were worked out. So an entry counts as chosen if a
//! trial without it comes out differently. Causes are taken before their effects, such as a compiler before the `ar`
//! that goes with it, so that the effects then come out the same by themselves.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use forge_engine::{Problem, RealPath};
use forge_rules::cmake_cache::{CMakeCache, CacheEntry};

use super::choices::Choices;
use super::mentions::paths_in;
use crate::paths_in_text::{as_actions_see, replace_folder};
use crate::settings::Settings;

/// These belong to the folder's generator, or are forge's to choose.
const NEVER_TAKEN: [&str; 3] = ["CMAKE_MAKE_PROGRAM", "CMAKE_CONFIGURATION_TYPES", "GIT_EXECUTABLE"];

pub struct OldBuild {
    /// Without its internal entries, and with the paths that an action has.
    cache: CMakeCache,
    /// The entries that the last trial was the first to be given, each with the value that it had without that.
    just_taken: BTreeMap<String, String>,
    tried: BTreeSet<String>,
}

/// The order in which entries are taken.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Stage {
    Compiler,
    Option,
    Package,
    OtherPath,
}

impl OldBuild {
    /// Gives `choices` the entries that are surely the user's.
    pub fn read(folder: &Path, settings: &Settings, choices: &mut Choices) -> Result<Self, Problem> {
        let bytes = fs_err::read(folder.join("CMakeCache.txt")).map_err(|error| {
            Problem::input(format!("{} is no build folder: {error}", folder.display()))
                .hint("`--from` takes a folder that CMake has configured")
        })?;
        let mut cache = CMakeCache::parse(&String::from_utf8_lossy(&bytes));
        let project = settings.root.join(&settings.folder);
        let old_project = cache.value("CMAKE_HOME_DIRECTORY").unwrap_or_default().to_owned();
        if Path::new(&old_project).canonicalize().ok().as_deref() != Some(project.as_path()) {
            return Err(Problem::input(format!(
                "{} is a build of `{old_project}`, not of {project}",
                folder.display()
            ))
            .hint("run `forge init` in the folder that it was configured from"));
        }
        let old_folder = cache.value("CMAKE_CACHEFILE_DIR").unwrap_or(&old_project).to_owned();

        cache.entries.retain(|name, entry| {
            let is_internal = entry.kind == "INTERNAL" || entry.kind == "STATIC";
            !is_internal && !entry.value.ends_with("NOTFOUND") && !NEVER_TAKEN.contains(&name.as_str())
        });
        for (name, entry) in &mut cache.entries {
            let is_chosen = entry.is_from_the_command_line || name == "CMAKE_TOOLCHAIN_FILE";
            // A file that the user has named in the build folder, such as Conan's toolchain, is only there.
            if !is_chosen && old_folder != old_project {
                entry.value = replace_folder(&entry.value, &old_folder, "/forge/build");
            }
            entry.value = replace_folder(&entry.value, &old_project, &project.to_string());
            entry.value = as_actions_see(&entry.value, &settings.root);
            if is_chosen {
                choices.define(name, if entry.kind == "UNINITIALIZED" { "" } else { &entry.kind }, &entry.value);
            }
        }
        Ok(Self { cache, just_taken: BTreeMap::new(), tried: BTreeSet::new() })
    }

    pub fn named_paths(&self) -> Vec<RealPath> {
        self.cache.entries.values().flat_map(|entry| paths_in(&entry.value)).collect()
    }

    /// Gives `choices` the next entries in which a trial's cache differs. Says whether there were any.
    pub fn take_what_differs(&mut self, trial: &CMakeCache, choices: &mut Choices) -> bool {
        // The project overwrites an entry that has not taken the value, so that one is no choice.
        for (name, without) in std::mem::take(&mut self.just_taken) {
            if trial.value(&name) == Some(&without) || self.is_new_in_each_run(&name, trial) {
                choices.remove(&name);
            }
        }
        let mut differing = Vec::new();
        for (name, entry) in &self.cache.entries {
            if let Some(value) = trial.value(name)
                && value != entry.value
                && !choices.has(name)
                && !self.tried.contains(name)
            {
                differing.push((stage_of(name, entry), name, entry, value));
            }
        }
        let Some(first_stage) = differing.iter().map(|(stage, ..)| *stage).min() else { return false };
        for (stage, name, entry, without) in differing {
            if stage == first_stage {
                choices.define(name, &entry.kind, &entry.value);
                self.tried.insert(name.clone());
                self.just_taken.insert(name.clone(), without.to_owned());
            }
        }
        true
    }

    /// Whether nothing is left of the value that a trial was given, as with the time of the configure.
    fn is_new_in_each_run(&self, name: &str, trial: &CMakeCache) -> bool {
        let given = self.cache.value(name).unwrap_or_default();
        trial.value(name).is_some_and(|value| !value.contains(given))
    }
}

fn stage_of(name: &str, entry: &CacheEntry) -> Stage {
    if name.starts_with("CMAKE_") && name.ends_with("_COMPILER") {
        Stage::Compiler
    } else if !entry.is_a_path() || name == "CMAKE_INSTALL_PREFIX" {
        Stage::Option
    } else if name.ends_with("_DIR") || name.ends_with("_ROOT") {
        Stage::Package
    } else {
        Stage::OtherPath
    }
}
