//! Reads what `gcov` prints: a line of JSON for each object from GCC's, and annotated sources from LLVM's.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Read};

use bstr::ByteSlice;
use forge_engine::ViewPath;
use serde::Deserialize;

/// By each file's path in the sandbox.
pub type Coverage = BTreeMap<ViewPath, FileCoverage>;

#[derive(Default)]
pub struct FileCoverage {
    /// How often each line ran.
    pub lines: BTreeMap<u32, u64>,
    /// By mangled name: its first line, and how often it was called.
    pub functions: BTreeMap<String, (u32, u64)>,
}

impl FileCoverage {
    fn add_line(&mut self, line: u32, count: u64) {
        let sum = self.lines.entry(line).or_default();
        *sum = sum.saturating_add(count);
    }

    fn add_function(&mut self, name: String, line: u32, count: u64) {
        let (_, sum) = self.functions.entry(name).or_insert((line, 0));
        *sum = sum.saturating_add(count);
    }
}

#[derive(Deserialize)]
struct Object {
    files: Vec<File>,
}

#[derive(Deserialize)]
struct File {
    file: String,
    lines: Vec<Line>,
    functions: Vec<Function>,
}

#[derive(Deserialize)]
struct Line {
    line_number: u32,
    /// Below 0 if threads have raced for it.
    count: i64,
}

#[derive(Deserialize)]
struct Function {
    name: String,
    start_line: u32,
    execution_count: i64,
}

/// A name is absolute, or from the build folder, or from /forge if `gcov` has cut that off.
fn path_of(name: &str) -> ViewPath {
    let was_cut = ["src/", "build/", "out/", "deps/"].iter().any(|start| name.starts_with(start));
    if was_cut { ViewPath::forge() } else { ViewPath::build() }.join(name)
}

pub(super) fn add(coverage: &mut Coverage, printed: impl Read) -> io::Result<()> {
    let (mut source, mut called) = (None, Vec::new());
    for line in BufReader::new(printed).split(b'\n') {
        let line = line?;
        let line = line.to_str_lossy();
        if line.starts_with('{') {
            add_object(coverage, serde_json::from_str(&line)?);
        } else if let ["function", name, "called", count, ..] = Vec::from_iter(line.splitn(5, ' '))[..] {
            called.push((name.to_owned(), count.parse().unwrap_or(0)));
        } else if let [count, number, text] = Vec::from_iter(line.splitn(3, ':'))[..]
            && let Ok(number) = number.trim().parse()
        {
            if number == 0 {
                source = text.strip_prefix("Source:").map(path_of).or(source);
                continue;
            }
            let file =
                coverage.entry(source.clone().ok_or_else(|| io::Error::other("it names no source"))?).or_default();
            called.drain(..).for_each(|(name, count)| file.add_function(name, number, count));
            // `-` is a line with no code, and `#####` one that never ran.
            if count.trim() != "-" {
                file.add_line(number, count.trim().trim_end_matches('*').parse().unwrap_or(0));
            }
        }
    }
    Ok(())
}

fn add_object(coverage: &mut Coverage, object: Object) {
    for File { file, lines, functions } in object.files {
        let file = coverage.entry(path_of(&file)).or_default();
        lines.iter().for_each(|line| file.add_line(line.line_number, line.count.try_into().unwrap_or(0)));
        for Function { name, start_line, execution_count } in functions {
            file.add_function(name, start_line, execution_count.try_into().unwrap_or(0));
        }
    }
}
