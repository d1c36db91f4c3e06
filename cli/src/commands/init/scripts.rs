//! Reads the project's scripts and templates, for what they will take from the shell where no trial can see it.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use forge_engine::{ActionView, Item, Knowledge, Problem, View, ViewPath};

use super::trial::{Trial, read_text};

/// In bytes. A larger file is data.
const LARGEST_SCRIPT: u64 = 1 << 20;
/// A line of Python, Perl or C with one of these takes a variable by its name in quotes.
const WAYS_TO_READ_A_VARIABLE: [&str; 3] = ["environ", "getenv", "$ENV"];

/// A text that may be run or expanded.
pub struct Script {
    text: String,
    is_cmake: bool,
    is_shell: bool,
}

/// The commands of the build and its tests, the sources that those name, and the sources that configure has read.
pub fn of(trial: &Trial) -> Result<Vec<Script>, Problem> {
    let mut scripts = Vec::new();
    let mut paths = BTreeSet::new();
    for line in trial.build_files.iter().flat_map(|(_, text)| text.lines().map(str::trim)) {
        if line.starts_with("COMMAND = ") || line.starts_with("add_test(") {
            scripts.push(Script { text: line.to_owned(), is_cmake: false, is_shell: false });
            let words = line.split([' ', '"', '\'', '=', ')']);
            paths.extend(words.filter(|word| word.starts_with("/forge/src/")).map(ViewPath::new));
        }
    }
    for (path, knowledge) in &trial.footprint {
        if *knowledge == Knowledge::Content && path.under(ViewPath::sources()).is_some() {
            paths.insert(path.clone());
        }
    }
    for path in paths {
        scripts.extend(Script::at(&path, &trial.view)?);
    }
    Ok(scripts)
}

impl Script {
    fn at(path: &ViewPath, view: &ActionView) -> Result<Option<Self>, Problem> {
        if !matches!(view.look_up(path)?, Some(Item::File { size, .. }) if size <= LARGEST_SCRIPT) {
            return Ok(None);
        }
        let text = read_text(view, path)?;
        let name = path.name();
        let is_cmake = name == "CMakeLists.txt" || name.contains_str(".cmake");
        let first_line = text.lines().next().unwrap_or_default();
        let is_shell = name.ends_with(b".sh") || (first_line.starts_with("#!") && first_line.contains("sh"));
        Ok(Some(Self { text, is_cmake, is_shell }))
    }

    fn lines(&self) -> impl Iterator<Item = &str> {
        self.text.lines().filter(|line| !line.trim_start().starts_with("# "))
    }

    /// Whether it seems to read the variable `name`.
    pub fn reads(&self, name: &str) -> bool {
        // With `$ENV{${name}}` any name in the file may be meant.
        let reads_any = self.is_cmake && self.text.contains("ENV{${");
        // `$ENV{CUDA_${part}}` may mean any name with that start.
        let mut starts =
            self.text.split("$ENV{").skip(1).filter_map(|rest| rest.split_once("${")).map(|(start, _)| start);
        if starts.any(|start| !start.is_empty() && name.starts_with(start)) {
            return true;
        }
        let is_in_a_name = |character: char| character.is_alphanumeric() || character == '_';
        for line in self.lines() {
            for (offset, _) in line.match_indices(name) {
                let before = &line[..offset];
                if before.ends_with(is_in_a_name) || line[offset + name.len()..].starts_with(is_in_a_name) {
                    continue;
                }
                // In CMake's own language `${NAME}` is not of the environment.
                let is_expanded = before.ends_with('$') || (before.ends_with("${") && !self.is_cmake);
                let is_quoted =
                    before.ends_with(['"', '\'']) && WAYS_TO_READ_A_VARIABLE.iter().any(|way| before.contains(way));
                if reads_any || is_expanded || is_quoted || before.ends_with("ENV{") {
                    return true;
                }
            }
        }
        false
    }

    /// The words of a shell script, any of which may name a program.
    pub fn shell_words(&self) -> impl Iterator<Item = &str> {
        let is_a_separator = |character: char| character.is_whitespace() || "\"'`;|&()".contains(character);
        self.lines().filter(|_| self.is_shell).flat_map(move |line| line.split(is_a_separator))
    }
}
