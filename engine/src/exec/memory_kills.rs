//! Notices that a process was killed for memory. The kernel tells nobody of that, but keeps a count.

use std::path::PathBuf;
use std::sync::LazyLock;

use bstr::ByteSlice;
use forge_sandbox::{Exit, Run};

use crate::model::ToolConventions;

/// What GCC and Clang say of a child that SIGKILL has ended.
pub(crate) const KILLED_COMPILER: [&str; 3] =
    ["Killed signal terminated", "terminated with signal 9", "command: Killed"];
const SIGKILL: i32 = 9;

/// The file with the count of forge's control group, in its second or first version, or else that of the machine.
static COUNTER: LazyLock<PathBuf> = LazyLock::new(|| {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", group) => Some(format!("/sys/fs/cgroup{group}/memory.events")),
        ("memory", group) => Some(format!("/sys/fs/cgroup/memory{group}/memory.oom_control")),
        _ => None,
    });
    files.map(PathBuf::from).find(|file| file.exists()).unwrap_or_else(|| "/proc/vmstat".into())
});

/// How many processes the kernel has killed for memory so far. `None` where it does not say.
pub fn count_memory_kills() -> Option<u64> {
    std::fs::read_to_string(&*COUNTER).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// Whether a command has failed because SIGKILL ended it or a child of it. A killer in user space, such as `earlyoom`,
/// shows only in this way.
pub(super) fn shows_a_kill(run: &Run, conventions: &ToolConventions) -> bool {
    match run.exit {
        Exit::Signal(signal) => signal == SIGKILL,
        Exit::Status(0) | Exit::TimedOut(_) => false,
        Exit::Status(status) => {
            let mut signs = KILLED_COMPILER.iter().chain(conventions.signs_of_a_kill);
            status == 128 + SIGKILL || signs.any(|sign| run.output.contains_str(sign))
        }
    }
}
