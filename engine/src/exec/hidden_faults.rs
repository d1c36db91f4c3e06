//! Finds a fault of the machine inside a run that exited with 0.
//!
//! A configure takes a compiler that was killed, or that ran out of something, for a missing feature. If that result
//! were stored, the feature and its tests would be gone on every machine that shares the cache.

use std::io::{BufRead, BufReader};

use bstr::ByteSlice;
use forge_cache::{Entry, Store};
use forge_sandbox::{Error, Interference, Layer};

use super::Execution;
use super::memory_kills::KILLED_COMPILER;
use crate::model::{Action, ToolConventions};

/// How a tool's message ends when the disk or the machine's table of files is full. Within a line, these words may be
/// quoted source code.
const FULL: [&str; 3] = ["No space left on device", "Disk quota exceeded", "Too many open files in system"];

/// What compilers, linkers and shells say when they get no memory or no process. The bare error of the system would not
/// do: a check for huge pages prints `Cannot allocate memory` on most machines, every time.
const EXHAUSTED: [&str; 10] = [
    ": out of memory allocating ",
    "LLVM ERROR: out of memory",
    "virtual memory exhausted",
    "fork: Cannot allocate memory",
    "fork: Resource temporarily unavailable",
    "fork: retry: ",
    "posix_spawn: Cannot allocate memory",
    "posix_spawn: Resource temporarily unavailable",
    "posix_spawnp: Cannot allocate memory",
    "posix_spawnp: Resource temporarily unavailable",
];

pub(crate) struct HiddenFault {
    /// A whole clause, such as "a process was killed".
    pub what: String,
    /// If not, it is only something that the command printed, which it may print every time.
    pub is_certain: bool,
}

/// A test's verdict speaks for itself, and an action that is never cached may not be safe to run twice.
pub(crate) fn needs_watching(action: &Action) -> bool {
    action.may_hide_faults && action.cacheable && !action.has_test_runner()
}

pub(crate) fn find(
    execution: &Execution,
    conventions: &ToolConventions,
    store: &Store,
) -> Result<Option<HiddenFault>, Error> {
    let certain = |what: String| Ok(Some(HiddenFault { what, is_certain: true }));
    match execution.interference {
        Interference::Signal(signal) => {
            return certain(format!("something sent signal {signal} to one of its processes"));
        }
        Interference::NotWatched if execution.memory_ran_out => return certain("the kernel killed for memory".into()),
        Interference::NotWatched | Interference::None => {}
    }
    if let Some(sign) = sign_in_logs(&execution.layer, conventions, store)? {
        return certain(format!("one of its checks ended with `{sign}`"));
    }
    let sign = ByteSlice::lines(execution.output.as_slice()).find_map(sign_in_line);
    Ok(sign.map(|sign| HiddenFault { what: format!("it printed `{sign}`"), is_certain: false }))
}

fn sign_in_logs(layer: &Layer, conventions: &ToolConventions, store: &Store) -> Result<Option<&'static str>, Error> {
    for (path, entry) in layer.written.iter() {
        let name = path.rsplit_str("/").next().unwrap_or_default();
        if let Entry::File { digest, .. } = entry
            && conventions.logs_of_checks.iter().any(|log| log.as_bytes() == name)
        {
            for line in BufReader::new(store.open_blob(digest)?).split(b'\n') {
                if let Some(sign) = sign_in_line(&line?) {
                    return Ok(Some(sign));
                }
            }
        }
    }
    Ok(None)
}

fn sign_in_line(line: &[u8]) -> Option<&'static str> {
    let line = line.trim_end_with(|c| c.is_whitespace() || c == '\'' || c == '.');
    // A warning that quotes a program's own message shows it as a string.
    if line.contains_str("\"") && line.contains_str(" | ") {
        return None;
    }
    let at_the_end = FULL.into_iter().find(|sign| line.ends_with_str(sign));
    at_the_end.or_else(|| KILLED_COMPILER.into_iter().chain(EXHAUSTED).find(|sign| line.contains_str(sign)))
}
