//! Reads CMake's trace of a trial, for what no file shows: the variables that it read, and its own downloads.

use std::collections::BTreeSet;

use serde::Deserialize;

/// One line of `--trace-format=json-v1`. The arguments are as they are written, with no variable expanded.
#[derive(Deserialize)]
struct Call {
    file: String,
    line: u64,
    cmd: String,
    args: Vec<String>,
}

#[derive(Default)]
pub struct Trace {
    /// The variables of the environment that were read.
    pub variables: BTreeSet<String>,
    /// The first name after each `$ENV{HOME}/` in the project's own code.
    pub names_in_the_home: BTreeSet<String>,
    /// The file and the line of each `file(DOWNLOAD)` that ran.
    pub downloads: BTreeSet<String>,
}

impl Trace {
    pub fn parse(text: &str) -> Self {
        let mut trace = Self::default();
        for line in text.lines() {
            if let Ok(call) = serde_json::from_str(line) {
                trace.add(&call);
            }
        }
        trace
    }

    fn add(&mut self, call: &Call) {
        let command = call.cmd.to_lowercase();
        if command == "file" && call.args.first().is_some_and(|first| first == "DOWNLOAD") {
            let file = call.file.strip_prefix("/forge/src/").unwrap_or(&call.file);
            self.downloads.insert(format!("{file}:{}", call.line));
        }
        // `find_path` and its like take `ENV NAME`, and their arguments are often gathered in a list first.
        for pair in call.args.windows(2) {
            if pair[0] == "ENV" {
                self.variables.insert(pair[1].clone());
            }
        }
        // The first argument of `set(ENV{NAME} ...)` is written, and not read.
        let is_an_assignment = command == "set" || command == "unset";
        for argument in call.args.iter().skip(usize::from(is_an_assignment)) {
            for after in argument.split("ENV{").skip(1) {
                let Some((name, rest)) = after.split_once('}') else { continue };
                self.variables.insert(name.to_owned());
                if name == "HOME"
                    && call.file.starts_with("/forge/")
                    && let Some(first) = rest.strip_prefix('/').and_then(|path| path.split(['/', ';']).next())
                {
                    self.names_in_the_home.insert(first.to_owned());
                }
            }
        }
    }
}
