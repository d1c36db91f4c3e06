//! What forge and a helper process agree on: the messages between them, and the layout of the scratch folder.
//!
//! Both ends are the same program, so nothing here is a stored format. [`crate::channel`] carries the messages:
//! 1. forge sends a [`Setup`]. The helper answers with [`Ready`], and then with the FUSE device if it has mounted one.
//! 2. For each command, forge sends the [`Command`] with its [`LaunchPlan`], and then its output and input descriptors.
//! 3. If the command is traced, the helper sends the id of its first process, and forge sends `()` once it is attached.
//! 4. The helper sends a [`Report`] when the command has ended. To end the command sooner, forge sends `()`.
//!
//! Each answer of the helper is a `Result`, whose error is a [`SetupError`].

use serde::{Deserialize, Serialize};

use crate::{Command, Error, Exit, ProcessorUse, USER_ID, ViewPath};

/// The `argv[0]` that makes the program a helper: the process that builds a sandbox around each command.
pub const HELPER_NAME: &str = "forge-sandbox";

/// The write folder on disk. A command's *write folder* is this or [`MEMORY_FOLDER`], and holds all that it writes.
pub(crate) const DISK_FOLDER: &str = "disk";
/// The write folder on a tmpfs, which is mounted only in the helper's mount namespace. A helper without namespaces
/// makes it a link to a folder in the machine's `/dev/shm`, which is small and so is no write folder.
pub(crate) const MEMORY_FOLDER: &str = "memory";
/// In the write folder: what the command writes under `/forge`.
pub(crate) const UPPER: &str = "upper";
/// In the write folder: the command's changes to a writable root.
pub(crate) const ROOT_UPPER: &str = "root-upper";
/// A `/tmp` that starts empty. It is in [`MEMORY_FOLDER`] if the command writes little, and else in the scratch folder.
pub(crate) const TMP: &str = "tmp";
/// In [`MEMORY_FOLDER`]: a `/dev/shm` that is [watched](Command::watches_shared_memory).
pub(crate) const SHM: &str = "shm";
/// The folders in the scratch folder that last as long as the helper does.
pub(crate) const PERMANENT_FOLDERS: [&str; 4] = ["root", "view", DISK_FOLDER, MEMORY_FOLDER];

/// What all the commands of one helper have in common, since it is fixed when the helper enters its namespaces.
#[derive(Serialize, Deserialize)]
pub(crate) struct Setup {
    pub user: u32,
    pub network: bool,
    pub method: Method,
    pub changes_root: bool,
}

/// Which sandbox a helper is for.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Method {
    Fuse,
    Trace,
    /// The only one without namespaces.
    Rewrite,
}

impl Setup {
    pub fn of(command: &Command, method: Method) -> Self {
        Self { user: command.user(), network: command.network, method, changes_root: command.changes_root() }
    }

    /// The setup that most commands need, for starting a helper before any command is known.
    pub fn usual(method: Method) -> Self {
        Self { user: USER_ID, network: false, method, changes_root: false }
    }
}

/// The helper's answer to a [`Setup`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Ready {
    /// Whether [`DISK_FOLDER`] can be a write folder. Not every filesystem can hold the upper folder of an overlay.
    pub may_use_the_disk: bool,
}

/// What the helper needs to start one command, besides the [`Command`] itself.
#[derive(Serialize, Deserialize)]
pub(crate) struct LaunchPlan {
    pub view: ViewLocation,
    /// [`DISK_FOLDER`] or [`MEMORY_FOLDER`].
    pub write_folder: String,
    /// The machine's files and folders that are mounted over the same paths of the view, to save serving or copying.
    pub host_mounts: Vec<ViewPath>,
    /// The folders of the view that are empty on disk. The report says if the command has gone into one.
    pub left_out: Vec<ViewPath>,
    /// The core that the command starts on. See [`crate::cores`].
    pub core: Option<usize>,
    pub tracing: Tracing,
}

/// Where the helper finds the files of one command's view.
#[derive(Serialize, Deserialize)]
pub(crate) enum ViewLocation {
    /// The view is served in this folder of the FUSE mount.
    Served(String),
    /// The view is copied to disk: `/forge` into [`UPPER`], and the rest into `toolchain`.
    Copied { toolchain: ViewPath },
    /// The tracer leads each path to its place, so nothing is mounted. The command may write only to these.
    Rewritten { writable: Vec<ViewPath> },
}

/// What a tracer watches in a command. With neither, the command is not traced.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Tracing {
    /// Whether the tracer sees each path that the command names in a system call.
    pub paths: bool,
    /// Whether it also changes the calls, for the `rewrite` sandbox.
    pub rewrites: bool,
    /// See [`Command::watches_faults`].
    pub faults: bool,
}

impl Tracing {
    pub fn is_on(self) -> bool {
        self.paths || self.faults
    }
}

/// How a command has ended.
#[derive(Serialize, Deserialize)]
pub(crate) struct Report {
    pub exit: Exit,
    pub peak_memory: u64,
    /// As far as the files that the command has read show it.
    pub processor: ProcessorUse,
    pub has_opened_a_device: bool,
    pub has_used_shared_memory: bool,
    /// Those of [`LaunchPlan::left_out`] that the command may have gone into.
    pub missed: Vec<ViewPath>,
    /// Whether the helper may run another command: this one has left nothing behind that the next could notice.
    pub is_reusable: bool,
}

/// A step in building the sandbox has failed. The user sees it as [`Error::Unavailable`].
#[derive(Serialize, Deserialize)]
pub(crate) struct SetupError {
    pub cause: String,
    /// The hint that tells the user what to do about it.
    pub cure: String,
}

impl From<SetupError> for Error {
    fn from(error: SetupError) -> Self {
        Self::Unavailable { cause: error.cause, cure: error.cure }
    }
}
