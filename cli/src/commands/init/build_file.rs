//! What the BUILD file says, and its text.

use std::collections::{BTreeMap, BTreeSet};

use forge_cache::Key;
use forge_engine::RealPath;
use serde_json::Value;

use super::choices::Choices;
use super::downloads::{Download, Downloads, Origin};
use super::mentions::paths_in;
use super::targets::Targets;

/// How many of CMake's targets get a line of their own.
const MOST_TARGETS: usize = 8;
const TOOLCHAIN: &str = "machine";
const OWN_NAMES: [&str; 6] = ["build", "install", "package", "test", "all", TOOLCHAIN];
/// A hash of the rest of the file follows, which tells whether the user has edited it.
const DRAFT_HEADING: &str = "# A draft: the project did not configure. `forge init` replaces it until you edit it. ";

#[derive(Default)]
pub struct BuildFile {
    pub build_type: String,
    /// A name may end with `:TYPE`.
    pub defines: BTreeMap<String, String>,
    pub variables: BTreeMap<String, String>,
    pub paths: BTreeSet<RealPath>,
    pub downloads: Vec<Download>,
    /// Whether the project gets the attribute `downloads`, even if that is empty.
    pub serves_downloads: bool,
    pub targets: Targets,
    pub is_a_draft: bool,
}

impl BuildFile {
    pub fn new(choices: &Choices, downloads: &Downloads) -> Self {
        let mut defines = choices.typed_defines();
        Self {
            build_type: defines.remove("CMAKE_BUILD_TYPE").unwrap_or_default(),
            defines,
            downloads: downloads.pinned.clone(),
            serves_downloads: downloads.are_wanted(),
            ..Self::default()
        }
    }

    /// The files and folders of this machine that the definitions and the variables name.
    pub fn named_paths(&self) -> Vec<RealPath> {
        self.defines.values().chain(self.variables.values()).flat_map(|value| paths_in(value)).collect()
    }

    pub fn text(&self) -> String {
        let mut parts = Vec::new();
        if self.has_a_toolchain() {
            parts.push(self.toolchain());
        }
        parts.extend(self.downloads.iter().map(source_rule));
        parts.push(self.project());
        parts.extend(self.single_targets());
        if self.targets.has_install_rules {
            parts.push("cmake_install(name = \"install\", project = \":build\", tags = [\"manual\"])\n".into());
        }
        if !self.targets.packages.is_empty() {
            let outs = Vec::from_iter(self.targets.packages.iter().map(|pattern| quote(pattern))).join(", ");
            parts.push(format!(
                "cmake_target(name = \"package\", project = \":build\", outs = [{outs}], tags = [\"manual\"])\n"
            ));
        }
        if self.targets.has_tests || self.is_a_draft {
            parts.push("ctest(name = \"test\", project = \":build\")\n".into());
        }
        let text = parts.join("\n");
        if self.is_a_draft { format!("{}\n{text}", draft_heading(&text)) } else { text }
    }

    fn has_a_toolchain(&self) -> bool {
        !self.paths.is_empty() || !self.variables.is_empty()
    }

    fn toolchain(&self) -> String {
        let paths = Vec::from_iter(self.paths.iter().map(|path| quote(&path.to_string())));
        format!(
            "# What the build takes from this machine and from your shell.\nhost_toolchain(\n    name = {},\n{}{})\n",
            quote(TOOLCHAIN),
            long_attribute("paths", '[', &paths, ']'),
            dict_attribute("env", &self.variables),
        )
    }

    fn project(&self) -> String {
        let mut text = String::from("cmake_project(\n    name = \"build\",\n");
        text += &format!("    build_type = param(\"build_type\", {}),\n", quote(&self.build_type));
        text += &dict_attribute("defines", &self.defines);
        let labels = self.downloads.iter().map(|download| (download.address.clone(), format!(":{}", download.name)));
        text += &dict_attribute("downloads", &labels.collect());
        if self.serves_downloads && self.downloads.is_empty() {
            text += "    downloads = {},\n";
        }
        if self.has_a_toolchain() {
            text += &format!("    toolchain = \":{TOOLCHAIN}\",\n");
        }
        text + ")\n"
    }

    fn single_targets(&self) -> Option<String> {
        let is_taken = |name: &str| OWN_NAMES.contains(&name) || self.downloads.iter().any(|other| other.name == name);
        let names = Vec::from_iter(self.targets.names.iter().filter(|name| !is_taken(name)));
        if names.is_empty() {
            return None;
        }
        let mut text = String::from(
            "# To build or run one alone. They are `manual`, since `:build` builds all that CMake's `all` does.\n",
        );
        for name in names.iter().take(MOST_TARGETS) {
            text += &format!("cmake_target(name = {}, project = \":build\", tags = [\"manual\"])\n", quote(name));
        }
        if names.len() > MOST_TARGETS {
            text += &format!("# Add any of its {} other targets in the same way.\n", names.len() - MOST_TARGETS);
        }
        Some(text)
    }
}

fn source_rule(download: &Download) -> String {
    let mut attributes = vec![format!("name = {}", quote(&download.name))];
    let rule = match &download.origin {
        Origin::File { urls, sha256 } => {
            attributes.push(format!("urls = [{}]", Vec::from_iter(urls.iter().map(|url| quote(url))).join(", ")));
            if let Some(sha256) = sha256 {
                attributes.push(format!("sha256 = {}", quote(sha256)));
            }
            "http_file"
        }
        Origin::Repository { remote, reference, submodules } => {
            attributes.push(format!("remote = {}", quote(remote)));
            attributes.push(format!("ref = {}", quote(reference)));
            if *submodules {
                attributes.push("submodules = True".into());
            }
            "git_repository"
        }
    };
    format!("{rule}(\n    {},\n    tags = [\"manual\"],\n)\n", attributes.join(",\n    "))
}

fn dict_attribute(name: &str, entries: &BTreeMap<String, String>) -> String {
    let items = Vec::from_iter(entries.iter().map(|(key, value)| format!("{}: {}", quote(key), quote(value))));
    long_attribute(name, '{', &items, '}')
}

/// An attribute with one item to a line, or nothing if there are no items.
fn long_attribute(name: &str, open: char, items: &[String], close: char) -> String {
    if items.is_empty() {
        return String::new();
    }
    format!("    {name} = {open}\n        {},\n    {close},\n", items.join(",\n        "))
}

/// A string of JSON is one of Starlark too.
fn quote(text: &str) -> String {
    Value::from(text).to_string()
}

fn draft_heading(rest: &str) -> String {
    format!("{DRAFT_HEADING}({:.8})", Key::of(&rest).to_string())
}

pub fn is_an_unedited_draft(text: &str) -> bool {
    text.split_once('\n').is_some_and(|(heading, rest)| heading == draft_heading(rest))
}
