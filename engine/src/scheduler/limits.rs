//! How much of the machine a build may use.

use std::num::NonZero;

use forge_cache::Store;

/// A lookup in a remote cache spends its time waiting for three round trips, so far more can be under way than there
/// are cores.
const REMOTE_LOOKUP_THREADS: usize = 64;

#[derive(Clone)]
pub struct Limits {
    pub cores: usize,
    /// In bytes.
    pub memory: u64,
    pub lookup_threads: usize,
    /// How many actions may be on the farm, or in its queue.
    pub remote_jobs: usize,
    /// Whether work that does not depend on a failed action goes on.
    pub keep_going: bool,
}

impl Limits {
    pub fn of_this_machine(store: &Store, jobs: Option<NonZero<usize>>, keep_going: bool) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let memory = available_memory().into_iter().chain(container_memory()).min().unwrap_or(u64::MAX);
        // One core is left for the first miss.
        let lookup_threads = if store.has_remote_cache() { REMOTE_LOOKUP_THREADS } else { (cores - 1).clamp(1, 8) };
        Self { cores: jobs.map_or(cores, NonZero::get), memory, lookup_threads, remote_jobs: 1, keep_going }
    }
}

fn available_memory() -> Option<u64> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let value = text.lines().find_map(|line| line.strip_prefix("MemAvailable:"))?;
    let kibibytes: u64 = value.trim_end_matches("kB").trim().parse().ok()?;
    Some(kibibytes * 1024)
}

/// The memory limit of the cgroup, if it has one. In a container, /proc/meminfo describes the whole machine.
fn container_memory() -> Option<u64> {
    std::fs::read_to_string("/sys/fs/cgroup/memory.max").ok()?.trim().parse().ok()
}
