//! Writes the files that a user asks for by name. Each replaces only an empty file, or an earlier one of its format.
//!
//! So a slip such as `--junit CMakeLists.txt`, or a link that a checkout has put at a report's usual name, loses nothing.

use std::io::{Read, Write};
use std::path::Path;

use bstr::ByteSlice;
use forge_engine::{Manifest, Problem, RealPath};

/// Every format shows what it is within so many bytes.
const HEAD_LENGTH: u64 = 4096;

#[derive(Clone, Copy)]
pub enum Format {
    Bundle,
    Coverage,
    JUnit,
    MemoryChart,
    Page,
    Summary,
    Trace,
}

impl Format {
    fn name(self) -> &'static str {
        match self {
            Self::Bundle => "bundle",
            Self::Coverage => "lcov file",
            Self::JUnit => "JUnit report",
            Self::MemoryChart => "chart of memory",
            Self::Page => "page about a build",
            Self::Summary => "summary",
            Self::Trace => "trace",
        }
    }

    fn is_that_of(self, head: &[u8], rest: impl Read) -> bool {
        let holds = |text: &str| head.contains_str(text);
        match self {
            Self::Bundle => forge_remote::bundle::is_a_bundle(head.chain(rest)),
            Self::Coverage => head.starts_with(b"TN:") || head.starts_with(b"SF:"),
            Self::JUnit => head.starts_with(b"<") && holds("<testsuite"),
            Self::MemoryChart => head.starts_with(b"<svg") && (holds("Memory over time") || holds("no memory to show")),
            Self::Page => holds("<title>forge"),
            Self::Summary => head.starts_with(b"{") && holds("\"version\"") && holds("\"exit\""),
            Self::Trace => head.starts_with(b"{\"traceEvents\""),
        }
    }
}

/// Whether `path` is a stream such as `/dev/stdout`. That may lead to a log, which must not be cut short.
fn is_a_stream(path: &Path) -> bool {
    ["/dev/stdout", "/dev/stderr", "/dev/fd", "/proc/self/fd"].iter().any(|stream| path.starts_with(stream))
        || path.metadata().is_ok_and(|found| !found.is_file() && !found.is_dir())
}

pub fn check_replaceable(path: &Path, format: Format) -> Result<(), Problem> {
    if is_a_stream(path) || !path.is_file() {
        return Ok(());
    }
    let mut file = fs_err::File::open(path)?;
    let mut head = Vec::new();
    (&mut file).take(HEAD_LENGTH).read_to_end(&mut head)?;
    if head.trim().is_empty() || format.is_that_of(&head, file) {
        return Ok(());
    }
    Err(Problem::input(format!("{} exists, and is no {}, so forge does not replace it", path.display(), format.name()))
        .hint("name another file, or remove that one"))
}

/// Removes an earlier file, so that it is not taken for the result of a run that fails.
pub fn remove_earlier(path: &Path, format: Format) -> Result<(), Problem> {
    check_replaceable(path, format)?;
    if !is_a_stream(path) && path.is_file() {
        fs_err::remove_file(path)?;
    }
    Ok(())
}

/// A file that lands in `forge_out` is listed there as forge's own.
pub fn write(path: &Path, format: Format, content: &[u8], forge_out: Option<&RealPath>) -> Result<(), Problem> {
    if is_a_stream(path) {
        return Ok(fs_err::OpenOptions::new().append(true).open(path)?.write_all(content)?);
    }
    check_replaceable(path, format)?;
    fs_err::create_dir_all(std::path::absolute(path)?.with_file_name(""))?;
    fs_err::write(path, content)?;
    forge_out.map_or(Ok(()), |forge_out| Manifest::add_report(forge_out, path))
}
