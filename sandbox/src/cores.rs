//! Starts a command on the core of the threads that serve it, and keeps those there for its first moments.
//!
//! A compiler and its FUSE server take turns a hundred times in a few milliseconds. The kernel's balancer cannot follow
//! that: each waits behind another command while its own core idles, which costs a small compile a fifth more.

use std::sync::LazyLock;
use std::time::Duration;

use nix::sched::{CpuSet, sched_getaffinity, sched_getcpu, sched_setaffinity};
use nix::unistd::{Pid, getpid};
use parking_lot::Mutex;

/// For how long a command's server is pinned. After that the kernel may move it, since another program may want the same core.
pub(crate) const PIN_DURATION: Duration = Duration::from_secs(1);

/// The cores that this process may run on.
static ALL: LazyLock<Option<CpuSet>> = LazyLock::new(|| sched_getaffinity(getpid()).ok());
/// The cores to which a command is pinned at present.
static TAKEN: Mutex<Vec<usize>> = Mutex::new(Vec::new());

/// How many cores a command may run on, which is what `nproc` tells it.
pub fn allowed_cores() -> usize {
    ALL.map_or(0, |all| (0..CpuSet::count()).filter(|core| all.is_set(*core) == Ok(true)).count())
}

/// A core that is reserved for one command of this process. The thread that takes it is pinned to it until the drop.
pub(crate) struct Core(pub usize);

impl Core {
    /// Reserves a free core. The current one is tried first, since the kernel has put this thread where the load is
    /// low.
    pub fn take() -> Option<Self> {
        let all = (*ALL)?;
        let here = sched_getcpu().ok()?;
        let mut taken = TAKEN.lock();
        let mut candidates = (here..CpuSet::count()).chain(0..here);
        let core = candidates.find(|core| all.is_set(*core) == Ok(true) && !taken.contains(core))?;
        taken.push(core);
        drop(taken);
        pin_this_thread(Some(core));
        Some(Self(core))
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        pin_this_thread(None);
        TAKEN.lock().retain(|core| *core != self.0);
    }
}

/// Moves this thread off a core to which a command is pinned, if another is free. The kernel's balancer would take too
/// long to do that.
pub fn step_aside() {
    let Some(all) = *ALL else { return };
    let Ok(here) = sched_getcpu() else { return };
    let taken = TAKEN.lock();
    if !taken.contains(&here) {
        return;
    }
    if let Some(free) = (0..CpuSet::count()).find(|core| all.is_set(*core) == Ok(true) && !taken.contains(core)) {
        drop(taken);
        pin_this_thread(Some(free));
        pin_this_thread(None);
    }
}

/// Pins this thread to `core`, or unpins it for `None`. Pinning only saves time, so a failure is ignored.
pub(crate) fn pin_this_thread(core: Option<usize>) {
    let Some(all) = *ALL else { return };
    let mut one = CpuSet::new();
    let allowed = if core.is_some_and(|core| one.set(core).is_ok()) { &one } else { &all };
    sched_setaffinity(Pid::from_raw(0), allowed).ok();
}
