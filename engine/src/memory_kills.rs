//! Whether the kernel has killed for memory. It tells nobody but by a count.

use std::path::PathBuf;
use std::sync::LazyLock;

use bstr::ByteSlice;
use forge_sandbox::{Exit, Run};

/// What GCC and Clang say of a child that SIGKILL has ended.
pub(crate) const KILLED_COMPILER: [&str; 3] =
    ["Killed signal terminated", "terminated with signal 9", "command: Killed"];
/// What CMake says of one.
const KILLED_SUBPROCESS: &str = "Subprocess killed";
const SIGKILL: i32 = 9;

/// That of forge's control group, in its second or first version, or else that of the machine.
static COUNTER: LazyLock<PathBuf> = LazyLock::new(|| {
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let files = groups.lines().filter_map(|line| match line.split_once(':')?.1.split_once(':')? {
        ("", group) => Some(format!("/sys/fs/cgroup{group}/memory.events")),
        ("memory", group) => Some(format!("/sys/fs/cgroup/memory{group}/memory.oom_control")),
        _ => None,
    });
    files.map(PathBuf::from).find(|file| file.exists()).unwrap_or_else(|| "/proc/vmstat".into())
});

pub(crate) fn count() -> Option<u64> {
    std::fs::read_to_string(&*COUNTER).ok()?.lines().find_map(|line| line.strip_prefix("oom_kill ")?.parse().ok())
}

/// A killer in user space, such as `earlyoom`, is in no count.
pub(crate) fn shows_in(run: &Run) -> bool {
    match run.exit {
        Exit::Signal(signal) => signal == SIGKILL,
        Exit::Status(0) | Exit::TimedOut(_) => false,
        Exit::Status(status) => {
            let mut signs = KILLED_COMPILER.into_iter().chain([KILLED_SUBPROCESS]);
            status == 128 + SIGKILL || signs.any(|sign| run.output.contains_str(sign))
        }
    }
}
