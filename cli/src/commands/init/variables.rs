//! Decides which variables of the user's shell the build gets.

use std::collections::{BTreeMap, BTreeSet};

use forge_engine::{RealPath, Toolchain};

use super::scripts::Script;
use super::trial::Trial;
use super::usage::Usage;
use super::{privacy, programs};
use crate::paths_in_text::as_actions_see;
use crate::shell_variables::changes_a_build;

/// These choose among the versions of a tool. They are always taken, but a later build does not compare them.
const VERSION_CHOICES: [&str; 2] = ["PYENV_VERSION", "RUSTUP_TOOLCHAIN"];
/// Lists of folders that shells fill for many purposes. The build gets only the folders that configure has used.
const SEARCH_PATHS: [&str; 3] = ["LD_LIBRARY_PATH", "PERL5LIB", "PYTHONPATH"];
/// A variable that ends so may say where a package is, as `ZLIB_ROOT` does. It is taken if that place is used.
const ENDINGS_OF_PLACES: [&str; 7] = ["_ROOT", "_DIR", "_HOME", "_PATH", "_PREFIX", "VIRTUAL_ENV", "PYTHONUSERBASE"];
/// Where tools look in the home folder, which no action has, unless a variable names the place.
const PLACES_IN_THE_HOME: [(&str, &str); 2] = [("PYTHONUSERBASE", ".local"), ("RUSTUP_HOME", ".rustup")];

/// These describe a session and not a build, and would keep machines from sharing results.
const OF_THE_SESSION: [&str; 19] = [
    "CARGO_HOME",
    "DESTDIR",
    "DISPLAY",
    "HOME",
    "HOSTNAME",
    "LANG",
    "LANGUAGE",
    "LOGNAME",
    "OLDPWD",
    "PATH",
    "PWD",
    "SHELL",
    "SHLVL",
    "TEMP",
    "TERM",
    "TMP",
    "TMPDIR",
    "USER",
    "_",
];
const STARTS_OF_THE_SESSION: [&str; 8] = ["CCACHE_", "FORGE_", "GIT_", "LC_", "SCCACHE_", "SSH_", "SSL_", "XDG_"];

pub struct Variables {
    root: RealPath,
    shell: BTreeMap<String, String>,
    /// The names that the build gets in any case.
    taken: BTreeSet<String>,
    /// The names that trials get, and the build only if configure has used a folder of theirs.
    on_trial: BTreeSet<String>,
    pub warnings: Vec<String>,
}

impl Variables {
    pub fn of_the_shell(root: &RealPath) -> Self {
        let mut shell = BTreeMap::new();
        if let Some(home) = privacy::home() {
            for (name, folder) in PLACES_IN_THE_HOME {
                shell.insert(name.to_owned(), home.join(folder).to_string());
            }
        }
        for (name, value) in std::env::vars_os() {
            shell.insert(name.to_string_lossy().into_owned(), value.to_string_lossy().into_owned());
        }
        let mut variables = Self {
            root: root.clone(),
            shell: shell.clone(),
            taken: BTreeSet::new(),
            on_trial: BTreeSet::new(),
            warnings: Vec::new(),
        };
        for (name, value) in shell {
            if value.is_empty() {
                continue;
            }
            let is_a_place = ENDINGS_OF_PLACES.iter().any(|ending| name.ends_with(ending))
                && !is_of_the_session(&name)
                && value.split(':').any(|folder| folder.starts_with('/') && std::path::Path::new(folder).is_dir());
            if changes_a_build(&name) || VERSION_CHOICES.contains(&name.as_str()) {
                variables.take(&name);
            } else if is_a_place || name == "PATH" || SEARCH_PATHS.contains(&name.as_str()) {
                variables.on_trial.insert(name);
            }
        }
        variables
    }

    /// Sets a variable that the build gets in any case, as a preset does.
    pub fn set(&mut self, name: &str, value: &str) {
        self.shell.insert(name.to_owned(), value.to_owned());
        // A preset's PATH ends with the shell's, of which the build needs little.
        if name == "PATH" {
            self.on_trial.insert(name.to_owned());
        } else {
            self.taken.remove(name);
            self.take(name);
        }
    }

    /// Says whether `name` is new to the trials.
    fn take(&mut self, name: &str) -> bool {
        let Some(value) = self.shell.get(name) else { return false };
        if privacy::is_a_secret(name, value) {
            self.warnings.push(format!(
                "the build reads {name}, which looks like a secret, so BUILD.forge lacks it: if the build needs it, \
                 add it to `env` with `param()`"
            ));
            return false;
        }
        let was_on_trial = self.on_trial.remove(name);
        self.taken.insert(name.to_owned()) && !was_on_trial
    }

    /// Takes the variables that CMake code has read, and those that `scripts` will. Says whether the trial lacked any of them.
    pub fn take_those_read(&mut self, trial: &Trial, scripts: &[Script]) -> bool {
        let mut has_new = false;
        for name in Vec::from_iter(self.shell.keys().cloned()) {
            let is_read = || trial.trace.variables.contains(&name) || scripts.iter().any(|script| script.reads(&name));
            if !is_of_the_session(&name) && !SEARCH_PATHS.contains(&name.as_str()) && is_read() {
                has_new |= self.take(&name);
            }
        }
        // Actions then see only the declared parts of the home folder, and cannot write there.
        if self.needs_the_users_home(trial) {
            has_new |= self.take("HOME");
        }
        has_new
    }

    /// Whether the project's own code looks for something in the home folder, or builds or installs with its path.
    fn needs_the_users_home(&self, trial: &Trial) -> bool {
        let Some(home) = privacy::home() else { return false };
        let plain_toolchain = Toolchain::default();
        let home_of_actions = plain_toolchain.variable("HOME").unwrap_or_default();
        for name in &trial.trace.names_in_the_home {
            let path = home.join(name);
            let may_be_declared = name == ".local" || privacy::objection_to(&path, &self.root).is_none();
            let in_an_action = format!("{home_of_actions}/{name}");
            if (path.as_path().exists() && may_be_declared)
                || trial.build_files.iter().any(|(_, text)| text.contains(&in_an_action))
            {
                return true;
            }
        }
        false
    }

    pub fn for_a_trial(&self) -> BTreeMap<String, String> {
        self.values_of(self.taken.iter().chain(&self.on_trial))
    }

    /// The values that name folders on purpose, and not by a guess from their variable's name.
    pub fn deliberate_values(&self) -> Vec<String> {
        let search_paths = self.on_trial.iter().filter(|name| SEARCH_PATHS.contains(&name.as_str()));
        self.values_of(self.taken.iter().chain(search_paths)).into_values().collect()
    }

    pub fn for_the_build(&self, usage: &Usage) -> BTreeMap<String, String> {
        let mut variables = self.values_of(self.taken.iter());
        for (name, value) in self.values_of(self.on_trial.iter()) {
            let folders = Vec::from_iter(value.split(':').filter(|folder| folder.starts_with('/')));
            let kept = if name == "PATH" {
                programs::path_for_the_build(&folders, usage)
            } else if name == "PYTHONPATH" && usage.has_python() {
                // What a script imports shows only once the build runs it.
                folders
            } else if SEARCH_PATHS.contains(&name.as_str()) {
                folders.into_iter().filter(|folder| usage.has_searched(folder)).collect()
            } else if folders.iter().any(|folder| is_used_through(&name, folder, usage)) {
                folders
            } else {
                Vec::new()
            };
            if !kept.is_empty() {
                variables.insert(name, kept.join(":"));
            }
        }
        variables
    }

    fn values_of<'a>(&self, names: impl Iterator<Item = &'a String>) -> BTreeMap<String, String> {
        names.map(|name| (name.clone(), as_actions_see(&self.shell[name], &self.root))).collect()
    }
}

fn is_used_through(name: &str, folder: &str, usage: &Usage) -> bool {
    // Python looks only in `lib`, and the rest of `~/.local` is for other programs.
    if name == "PYTHONUSERBASE" {
        return usage.has_python() && usage.has_a_file_in(&format!("{folder}/lib"));
    }
    usage.has_a_file_in(folder)
}

fn is_of_the_session(name: &str) -> bool {
    OF_THE_SESSION.contains(&name) || STARTS_OF_THE_SESSION.iter().any(|start| name.starts_with(start))
}
