//! The definitions that the project is configured with: from `-D`, a preset or an old build folder.

use std::collections::BTreeMap;

use forge_engine::RealPath;

use super::privacy;
use crate::paths_in_text::as_actions_see;
use crate::settings::Settings;

/// `cmake_project` knows these by their plain names. CMake gives each its type itself.
const ALWAYS_UNTYPED: [&str; 2] = ["CMAKE_BUILD_TYPE", "CMAKE_INSTALL_PREFIX"];

pub struct Choices {
    root: RealPath,
    working_folder: RealPath,
    /// The type, which may be empty, and the value, by name.
    defines: BTreeMap<String, (String, String)>,
    pub warnings: Vec<String>,
}

impl Choices {
    pub fn new(settings: &Settings) -> Self {
        Self {
            root: settings.root.clone(),
            working_folder: settings.root.join(&settings.folder),
            defines: BTreeMap::new(),
            warnings: Vec::new(),
        }
    }

    /// Takes a `-D` of the command line, whose name may end with `:TYPE`.
    pub fn define_as_typed(&mut self, name: &str, value: &str) {
        let (name, kind) = name.split_once(':').unwrap_or((name, ""));
        // CMake makes a path absolute from the working folder, and an action's is another than the user's.
        let mut items = Vec::new();
        for item in value.split(';') {
            let path = self.working_folder.join(item);
            let is_a_relative_path = (item.starts_with("./") || item.starts_with("../")) && path.as_path().exists();
            let is_a_prefix = name == "CMAKE_INSTALL_PREFIX" && kind.is_empty() && !item.is_empty();
            items.push(if is_a_relative_path || is_a_prefix { path.to_string() } else { item.to_owned() });
        }
        self.define(name, kind, &items.join(";"));
    }

    pub fn define(&mut self, name: &str, kind: &str, value: &str) {
        if privacy::is_a_secret(name, value) {
            self.warnings.push(format!(
                "the definition {name} looks like a secret, so BUILD.forge lacks it: if the build needs it, add it to \
                 `defines` with `param()`"
            ));
            return;
        }
        let kind = if ALWAYS_UNTYPED.contains(&name) { "" } else { kind };
        self.defines.insert(name.to_owned(), (kind.to_owned(), as_actions_see(value, &self.root)));
    }

    pub fn has(&self, name: &str) -> bool {
        self.defines.contains_key(name)
    }

    pub fn remove(&mut self, name: &str) {
        self.defines.remove(name);
    }

    /// A type stays with its name, since CMake treats a definition without one differently: it makes a relative path
    /// absolute, and lets the project choose the type.
    pub fn typed_defines(&self) -> BTreeMap<String, String> {
        let mut typed = BTreeMap::new();
        for (name, (kind, value)) in &self.defines {
            let name = if kind.is_empty() { name.clone() } else { format!("{name}:{kind}") };
            typed.insert(name, value.clone());
        }
        typed
    }
}
