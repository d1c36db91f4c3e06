//! Finds a fault of the machine inside a run that exited with 0.
//!
//! A configure takes a compiler that was killed, or that ran out of something, for a missing feature. If that result
//! were stored, the feature and its tests would be gone on every machine that shares the cache.

use std::io::{BufRead, BufReader};

use bstr::ByteSlice;
use forge_cache::{Entry, Store};
use forge_sandbox::{Error, Interference, Layer};

use crate::judge::Total;
use crate::{Action, memory_kills};

/// Where CMake, Autoconf and Meson put the output of the checks that they run.
const LOGS_OF_CHECKS: [&str; 4] = ["CMakeConfigureLog.yaml", "CMakeError.log", "config.log", "meson-log.txt"];

/// How a tool's message ends when the machine is short of something. Within a line they may be quoted source code.
const SHORTAGES: [&str; 6] = [
    "No space left on device",
    "Disk quota exceeded",
    "Cannot allocate memory",
    "Resource temporarily unavailable",
    "Too many open files in system",
    "LLVM ERROR: out of memory",
];

/// GCC's message goes on with the size that it wanted.
const GCC_OUT_OF_MEMORY: &str = ": out of memory allocating ";

pub(crate) struct HiddenFault {
    /// A whole clause, such as "a process was killed".
    pub what: String,
    /// If not, it is only something that the command printed, which it may print every time.
    pub is_certain: bool,
}

/// A test's verdict speaks for itself, and an action that is never cached may not be safe to run twice.
pub(crate) fn needs_watching(action: &Action) -> bool {
    action.may_hide_faults && action.cacheable && action.judge.is_none()
}

pub(crate) fn find(total: &Total, output: &[u8], store: &Store) -> Result<Option<HiddenFault>, Error> {
    let certain = |what: String| Ok(Some(HiddenFault { what, is_certain: true }));
    match total.interference {
        Interference::Signal(signal) => {
            return certain(format!("something sent signal {signal} to one of its processes"));
        }
        Interference::NotWatched if total.memory_ran_out => return certain("the kernel killed for memory".into()),
        Interference::NotWatched | Interference::None => {}
    }
    if let Some(sign) = sign_in_logs(&total.layer, store)? {
        return certain(format!("one of its checks ended with `{sign}`"));
    }
    let sign = ByteSlice::lines(output).find_map(sign_in_line);
    Ok(sign.map(|sign| HiddenFault { what: format!("it printed `{sign}`"), is_certain: false }))
}

fn sign_in_logs(layer: &Layer, store: &Store) -> Result<Option<&'static str>, Error> {
    for (path, entry) in layer.written.iter() {
        let name = path.rsplit_str("/").next().unwrap_or_default();
        if let Entry::File { digest, .. } = entry
            && LOGS_OF_CHECKS.iter().any(|log| log.as_bytes() == name)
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
    let shortage = SHORTAGES.into_iter().find(|sign| line.ends_with_str(sign));
    let mut anywhere = memory_kills::KILLED_COMPILER.into_iter().chain([GCC_OUT_OF_MEMORY]);
    shortage.or_else(|| anywhere.find(|sign| line.contains_str(sign)))
}
