//! The interface of a sandbox: a [`Command`] goes in, and a [`Run`] or an [`Error`] comes out.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{fmt, io};

use bstr::BString;
use forge_cache::Store;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::devices::DeviceUse;
use crate::temporary::SHARED_MEMORY;
use crate::{Layer, ProcessorUse, Question, ResourceLimits, Secrets, View, ViewPath};

/// The user id and the group id of every action. It is fixed, so that no result depends on who runs forge.
pub const USER_ID: u32 = 1000;

pub(crate) const HOST_NAME: &str = "forge";

pub trait Sandbox: Send + Sync {
    /// Runs `command` on the files of `view`, and ends it early if `stop` is set.
    ///
    /// When this returns, every process of the command has ended, and the layer's blobs are in `store`.
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error>;

    /// Does ahead of time the setup that would delay the first command. An error is left for that command to meet.
    fn get_ready(&self, _: &Store) {}
}

/// A program to run, and all that it needs besides its view.
#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub arguments: Vec<BString>,
    /// The whole environment. Nothing is inherited from forge.
    pub environment: BTreeMap<String, String>,
    pub working_folder: ViewPath,
    /// Folders under `/forge` that exist before the command starts.
    pub folders: Vec<ViewPath>,
    /// Files under `/forge` that are written before the command starts.
    pub files: Vec<(ViewPath, BString)>,
    /// Files that are left out of the layer.
    pub discard: Vec<ViewPath>,
    /// The [temporary folders](crate::temporary) that come from the view, and are observed like the rest of it. The
    /// others start empty, and are quicker.
    pub temporary_from_view: Vec<ViewPath>,
    /// Whether its layer has what it leaves in the temporary folders.
    pub leaves_temporary_files: bool,
    /// Whether its layer and its footprint serve to find what it shares with other commands, as those of CTest's tests
    /// do. The layer then has an empty file for each socket and FIFO. If `/dev/shm` starts empty, any use of it counts as
    /// a listing, and the layer has what is left there.
    pub is_compared_with_others: bool,
    /// Whether a file's size enters the footprint only after a real `stat`, and not at each lookup. That costs a FUSE
    /// request for each `stat`.
    pub exact_sizes: bool,
    pub network: bool,
    pub timeout: Option<Duration>,
    /// A folder to use as the root. Without one, the view is the root.
    pub root: Option<PinnedRoot>,
    /// What is mounted where before the command starts, in order.
    pub mounts: Vec<(ViewPath, Mount)>,
    /// Whether drivers may show themselves in `/proc`.
    pub sees_device_drivers: bool,
    /// The device files among `mounts` whose opening is noted in [`Run::devices`].
    pub device_files: Vec<ViewPath>,
    pub console: Console,
    /// Whether all that the command writes may be held in memory until it ends.
    pub writes_little: bool,
    /// Whether the command does one thing at a time, so that it may start on the same core as its server.
    pub is_serial: bool,
    /// Large files of the toolchain that the command is likely to run, each with a file of this machine that has the same
    /// content, mode and time as in the view. Mounting that is quicker than serving the file.
    pub large_tools: BTreeMap<ViewPath, ViewPath>,
    /// Whether to fill [`Run::memory`].
    pub watches_memory: bool,
    /// Whether to trace its processes for a signal from outside, and for a disk that is full only for a moment. It is
    /// for commands that may carry on after such a fault and exit with 0. See [`Run::interference`].
    pub watches_faults: bool,
    /// Whether to show it a `/proc/cpuinfo` without clock rates, and to note in [`Run::processor`] if it reads that, or
    /// the kernel's lists of cores.
    pub watches_processor_files: bool,
    /// Whether it is over only once all its processes have closed their output, and not as soon as the first has ended.
    pub waits_for_output: bool,
    pub limits: ResourceLimits,
    /// Values that must not leak. They are masked in output that is shown as it comes, and a file that holds one
    /// becomes a [private blob](Store::add_private_file). [`Run::output`] is not masked, since verdicts are read from
    /// it.
    pub secrets: Secrets,
}

impl Command {
    /// A command with no variables, no network and nothing to watch for, whose root is its view.
    pub fn new(arguments: Vec<BString>, working_folder: ViewPath) -> Self {
        Self {
            arguments,
            environment: BTreeMap::new(),
            working_folder,
            folders: Vec::new(),
            files: Vec::new(),
            discard: Vec::new(),
            temporary_from_view: Vec::new(),
            leaves_temporary_files: false,
            is_compared_with_others: false,
            exact_sizes: false,
            network: false,
            timeout: None,
            root: None,
            mounts: Vec::new(),
            sees_device_drivers: false,
            device_files: Vec::new(),
            console: Console::Silent,
            writes_little: false,
            is_serial: false,
            large_tools: BTreeMap::new(),
            watches_memory: false,
            watches_faults: false,
            watches_processor_files: false,
            waits_for_output: false,
            limits: ResourceLimits::new(),
            secrets: Secrets::default(),
        }
    }

    /// Whether `path` is in one of [`Self::temporary_from_view`].
    pub(crate) fn has_temporary_from_view(&self, path: &ViewPath) -> bool {
        self.temporary_from_view.iter().any(|folder| path.under(folder).is_some())
    }

    /// Whether its `/dev/shm` starts empty, and forge looks at what it has done there.
    pub(crate) fn watches_shared_memory(&self) -> bool {
        self.is_compared_with_others && !self.has_temporary_from_view(&ViewPath::new(SHARED_MEMORY))
    }

    /// This command with [`View::root_folder`] as its root, unless it has one.
    pub(crate) fn with_root_of(&self, view: &dyn View) -> Result<Self, Error> {
        let mut command = self.clone();
        if command.root.is_none()
            && let Some(folder) = view.root_folder()?
        {
            command.root = Some(PinnedRoot { folder: folder.as_path().into(), writable: false });
        }
        Ok(command)
    }

    pub(crate) fn changes_root(&self) -> bool {
        self.root.as_ref().is_some_and(|root| root.writable)
    }

    /// The user id inside the sandbox. A command that changes the root is an installer, and those refuse to run as
    /// anyone but root.
    pub(crate) fn user(&self) -> u32 {
        if self.changes_root() { 0 } else { USER_ID }
    }
}

/// Where a command's output is shown while it runs. In every case it is also kept in [`Run::output`].
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Console {
    #[default]
    Silent,
    /// The output goes to forge's standard error as it comes.
    Streamed,
    /// The command has forge's standard input and output, through a terminal of its own if those are one.
    Attached,
}

/// The folder in which a layer holds the changes to a writable root. For these, deletions apply before what was
/// written.
pub const CHANGED_ROOT: &str = "/forge/changed root";

/// A folder of the machine that is mounted as the root. A tracer observes it, unless it is writable.
#[derive(Clone, Serialize, Deserialize)]
pub struct PinnedRoot {
    pub folder: ViewPath,
    /// Whether the command may write to the root. `folder` itself never changes: the writes go to [`CHANGED_ROOT`].
    pub writable: bool,
}

/// What is put at one path of the sandbox: under `/tmp`, `/run`, `/dev` or `/forge`, or on top of what exists
/// elsewhere.
#[derive(Clone, Serialize, Deserialize)]
pub enum Mount {
    /// A file, a folder or a device of the machine, not observed. A device can be written even if not `writable`.
    Bind { real: ViewPath, writable: bool },
    /// What the view has at that path, which the sandbox's own empty `/tmp` or the like would otherwise hide.
    FromView,
    /// A symbolic link to this path.
    Link(ViewPath),
    /// A read-only file with this content.
    Text(BString),
}

/// The longest path that a command may write. With the cache's own path before it, it must still fit in `PATH_MAX`.
pub(crate) const LONGEST_PATH: usize = 3072;

/// The result of a command that has run, whether or not it succeeded.
#[derive(Serialize, Deserialize)]
pub struct Run {
    pub exit: Exit,
    /// Standard output and standard error, interleaved.
    pub output: Vec<u8>,
    /// Whether `output` is complete. The middle of a very long output is dropped.
    pub is_output_whole: bool,
    /// What the command asked about its view: sorted, with one question for each path.
    pub footprint: Vec<Question>,
    /// With [`Command::exact_sizes`]: the unread files under `/forge` whose size only the command's own program has asked for,
    /// and none that it started.
    pub own_stats: Vec<ViewPath>,
    pub layer: Layer,
    /// How long the command ran, without any wait for its turn or for a download.
    pub time: Duration,
    /// The peak memory of the command's largest process, in bytes.
    pub peak_memory: u64,
    /// Samples of memory: the seconds since the command's start, and the bytes of all its processes.
    pub memory: Vec<(f64, u64)>,
    pub observer: Observer,
    pub processor: ProcessorUse,
    pub devices: DeviceUse,
    /// For a command that ran on another machine: whether that machine killed any process for lack of memory meanwhile.
    pub memory_ran_out: bool,
    pub interference: Interference,
    /// Describes each resource limit that was lower than the command should have had it.
    pub lowered_limits: Vec<String>,
    /// What the user should know of how the command was run.
    pub notes: Vec<String>,
}

/// What recorded a run's footprint.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Observer {
    Fuse,
    Trace,
    /// Nothing watched the command, so its whole view counts as read.
    Unobserved,
    Rewrite,
}

/// Whether something outside a command has tried to end one of its processes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interference {
    /// The command did not ask for a watch, or could not be traced.
    #[default]
    NotWatched,
    None,
    Signal(i32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Exit {
    Status(i32),
    Signal(i32),
    TimedOut(Duration),
}

impl Exit {
    pub const SUCCESS: Self = Self::Status(0);
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Status(status) => write!(f, "exited with status {status}"),
            Self::Signal(number) => match Signal::try_from(number) {
                Ok(signal) => write!(f, "was killed by {signal}"),
                Err(_) => write!(f, "was killed by signal {number}"),
            },
            Self::TimedOut(limit) => write!(f, "timed out after {} s", limit.as_secs()),
        }
    }
}

/// Why a command has no result. A command that merely fails has a [`Run`].
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("stopped")]
    Stopped,
    /// The machine lacks something that the sandbox needs. `cure` is the hint for the user.
    #[error("this machine cannot sandbox: {cause}")]
    Unavailable { cause: String, cure: String },
    /// The view has no single answer for a file.
    #[error("{path} was written differently by {first} and by {second}, and neither depends on the other")]
    Ambiguous { path: ViewPath, first: String, second: String },
    /// The view cannot tell the action the truth about something that it has asked.
    #[error("{why}")]
    Unanswerable { why: String, hint: String },
    #[error("it wrote a path of more than {LONGEST_PATH} bytes, under {0}")]
    TooDeep(String),
    /// Remote execution did not run the command, which says nothing about the command itself. `why` and `hint` each
    /// complete a sentence about it.
    #[error("{why}")]
    FarmFailed { why: String, hint: String },
    /// As [`Self::FarmFailed`], but this machine may still run the command.
    #[error("{0}")]
    RunLocallyInstead(String),
    #[error(transparent)]
    Cache(#[from] forge_cache::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.into())
    }
}
