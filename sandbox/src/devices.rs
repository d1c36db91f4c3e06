//! Notices that a command has opened a GPU that it was lent, or has looked for one that it was not.

use std::io;

use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify};
use serde::{Deserialize, Serialize};

use crate::ViewPath;
use crate::mount_watch::MountWatch;

/// The programs that a compiler runs to learn which GPU to compile for.
pub const COMPILERS_FINDERS: [&str; 5] =
    ["__nvcc_device_query", "amdgpu-arch", "nvptx-arch", "offload-arch", "rocm_agent_enumerator"];
/// The other programs that a configure runs to learn which GPUs there are.
const OTHER_FINDERS: [&str; 4] = ["amd-smi", "nvidia-smi", "rocm-smi", "rocminfo"];
/// The starts of the paths that exist only on a machine with a GPU.
const SIGNS: [&str; 7] = [
    "/dev/dri",
    "/dev/kfd",
    "/dev/nvidia",
    "/proc/driver/nvidia",
    "/sys/class/kfd",
    "/sys/module/amdgpu",
    "/sys/module/nvidia",
];

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct DeviceUse {
    /// Whether a process has opened one of [`crate::Command::device_files`].
    pub has_opened_one: bool,
    /// As far as a tracer has seen.
    pub has_looked_for_one: bool,
    /// Whether a tracer has seen it run one of [`COMPILERS_FINDERS`].
    pub has_run_a_compilers_finder: bool,
}

/// Whether a command that runs `path`, or asks if it exists, is looking for a GPU.
pub(crate) fn is_a_search(path: &ViewPath) -> bool {
    COMPILERS_FINDERS.iter().chain(&OTHER_FINDERS).any(|name| path.name() == name)
        || SIGNS.iter().any(|start| path.as_bytes().starts_with(start.as_bytes()))
}

/// Watches one device file from inside the sandbox, with no tracer.
///
/// It takes two signs together. inotify tells that the file was opened, but by any process of the machine. The
/// [`MountWatch`] tells that this sandbox has used the file, but a `stat` counts for that too.
pub(crate) struct DeviceWatch<'a> {
    mount: MountWatch<'a>,
    /// `None` if the user has no inotify instance left.
    openings: Option<Inotify>,
}

impl<'a> DeviceWatch<'a> {
    pub fn start(file: &'a ViewPath) -> io::Result<Self> {
        let openings = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        let flags = AddWatchFlags::IN_OPEN | AddWatchFlags::IN_ONESHOT;
        let openings = openings.filter(|openings| openings.add_watch(file.as_path(), flags).is_ok());
        Ok(Self { mount: MountWatch::start(file.as_path())?, openings })
    }

    /// Call it once the command has ended.
    pub fn was_opened(&self) -> bool {
        let was_opened_by_anyone = self.openings.as_ref().is_none_or(|openings| openings.read_events().is_ok());
        was_opened_by_anyone && self.mount.was_used()
    }
}
