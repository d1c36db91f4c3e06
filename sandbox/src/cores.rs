//! Keeps a command, and the threads that serve it, on one core for its first moments.
//!
//! A compiler and its FUSE server take turns a hundred times in a few milliseconds. The kernel's balancer cannot follow
//! that: each waits behind another command while its own core idles, which costs a small compile a fifth more.

use std::sync::LazyLock;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::{Pid, getpid};
use parking_lot::Mutex;

use crate::memory::children_of;

/// After this a command goes where the kernel likes, since another program may want the same core.
pub(crate) const STAY: Duration = Duration::from_secs(1);

/// Those that this process was given.
static ALL: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(getpid()).ok());
static TAKEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// No other command of this process has it. The thread that takes it stays there until it is dropped.
pub(crate) struct Core(pub usize);

impl Core {
    /// The kernel has put this thread where there is room, so that core is tried first.
    pub fn take() -> Option<Self> {
        let (all, here, mut taken) = ((*ALL)?, sched_getcpu().ok()?, TAKEN.lock());
        let core =
            (here..CpuSet::count()).chain(0..here).find(|it| all.is_set(*it) == Ok(true) && !taken.contains(it))?;
        taken.push(core);
        drop(taken);
        stay_on(Some(core));
        Some(Self(core))
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        stay_on(None);
        TAKEN.lock().retain(|core| *core != self.0);
    }
}

/// Moves this thread off a core on which a command stays, if another is free. The balancer takes too long over that.
pub fn step_aside() {
    let (Some(all), Ok(here)) = (*ALL, sched_getcpu()) else { return };
    let taken = TAKEN.lock();
    let mut cores = (0..CpuSet::count()).take_while(|_| taken.contains(&here));
    if let Some(free) = cores.find(|core| all.is_set(*core) == Ok(true) && !taken.contains(core)) {
        drop(taken);
        stay_on(Some(free));
        stay_on(None);
    }
}

/// Of this thread. It only saves time, so a refusal is no error.
pub(crate) fn stay_on(core: Option<usize>) {
    let Some(all) = *ALL else { return };
    let mut one = CpuSet::new();
    sched_setaffinity(Pid::from_raw(0), if core.is_some_and(|it| one.set(it).is_ok()) { &one } else { &all }).ok();
}

/// Frees every thread of a process and of its descendants.
pub(crate) fn release_all_under(process: u32) {
    let (Some(all), mut processes) = (*ALL, vec![process]) else { return };
    while let Some(process) = processes.pop() {
        let threads = std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
        for thread in threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok()) {
            sched_setaffinity(Pid::from_raw(thread), &all).ok();
        }
        processes.extend(children_of(process));
    }
}
