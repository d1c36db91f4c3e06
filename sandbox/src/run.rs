//! What every sandbox takes and gives.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;
use std::{fmt, io};

use bstr::BString;
use forge_cache::Store;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};

use crate::{Console, Layer, Observer, Question, ResourceLimits, Secrets, USER_ID, View, ViewPath};

pub trait Sandbox: Send + Sync {
    /// When this returns, every process of the command has ended. The layer's blobs are in `store`.
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error>;

    /// Does now what would delay the first command. What goes wrong is for that command to find.
    fn get_ready(&self, _: &Store) {}
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Command {
    pub arguments: Vec<BString>,
    /// All of it: nothing is inherited.
    pub environment: BTreeMap<String, String>,
    pub working_folder: ViewPath,
    /// Folders under `/forge` that exist before the command starts.
    pub folders: Vec<ViewPath>,
    /// Files under `/forge` that are written before the command starts.
    pub files: Vec<(ViewPath, BString)>,
    /// Files that are left out of the layer.
    pub discard: Vec<ViewPath>,
    /// Counts a file's size as seen only after a real `stat`. It costs a request for each one.
    pub exact_sizes: bool,
    pub network: bool,
    pub timeout: Option<Duration>,
    /// Without one, the view is the root.
    pub root: Option<PinnedRoot>,
    /// Put in place before the command starts, in order.
    pub furnishings: Vec<(ViewPath, Furnishing)>,
    /// Whether drivers may show themselves in `/proc`.
    pub sees_drivers: bool,
    pub console: Console,
    /// Whether all that it writes may be held in memory until it ends.
    pub writes_little: bool,
    /// Whether it does one thing at a time, so that it may start with a single core to see.
    pub is_serial: bool,
    /// Large files of the machine that it is likely to run, and that the view has at the same paths. Mounting one is
    /// quicker than serving it, but shows its real time.
    pub large_tools: Vec<ViewPath>,
    /// Whether to fill [`Run::memory`].
    pub watches_memory: bool,
    /// Whether to trace its processes for a signal from outside, and for a disk that is full only for a moment. It is
    /// for commands that may carry on after such a fault and exit with 0. See [`Run::interference`].
    pub watches_faults: bool,
    pub limits: ResourceLimits,
    /// They are masked in output that is shown as it comes, and a file that holds one becomes a
    /// [private blob](Store::add_private_file). [`Run::output`] is not masked, since verdicts are read from it.
    pub secrets: Secrets,
}

impl Command {
    pub(crate) fn changes_root(&self) -> bool {
        self.root.as_ref().is_some_and(|root| root.writable)
    }

    /// Installers refuse to run as anyone but root.
    pub(crate) fn user(&self) -> u32 {
        if self.changes_root() { 0 } else { USER_ID }
    }
}

/// Where a layer holds the changes to a writable root. There a deletion comes before what was written.
pub const CHANGED_ROOT: &str = "/forge/changed root";

/// A folder of the machine that is mounted as the root, and not observed.
#[derive(Clone, Serialize, Deserialize)]
pub struct PinnedRoot {
    pub folder: ViewPath,
    /// The folder never changes: see [`CHANGED_ROOT`].
    pub writable: bool,
}

/// Something under `/tmp`, `/run`, `/dev` or `/forge`, or on top of what exists elsewhere.
#[derive(Clone, Serialize, Deserialize)]
pub enum Furnishing {
    /// A file, a folder or a device of the machine, not observed. A device can be written even if not `writable`.
    Bind {
        real: ViewPath,
        writable: bool,
    },
    /// What the view has there, which the fresh folder would hide.
    FromView,
    Link(ViewPath),
}

/// With the cache's own path before it, it must still fit in `PATH_MAX`.
pub(crate) const LONGEST_PATH: usize = 3072;

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub exit: Exit,
    /// Standard output and standard error, interleaved.
    pub output: Vec<u8>,
    /// Whether nothing was left out of its middle.
    pub is_output_whole: bool,
    /// Sorted, with one question for each path.
    pub footprint: Vec<Question>,
    pub layer: Layer,
    /// Without any wait for its turn, or for a download.
    pub time: Duration,
    /// Of its largest process, in bytes.
    pub peak_memory: u64,
    /// Seconds from its start, and the bytes of all its processes.
    pub memory: Vec<(f64, u64)>,
    pub observer: Observer,
    /// Whether another machine that ran it has killed anything for memory meanwhile.
    pub memory_ran_out: bool,
    pub interference: Interference,
    /// Describes each resource limit that was lower than the command should have had it.
    pub lowered_limits: Vec<String>,
    /// What its user should know of how it was run.
    pub notes: Vec<String>,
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

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("stopped")]
    Stopped,
    #[error("this machine cannot sandbox: {cause}")]
    Unavailable { cause: String, cure: String },
    /// The view has no single answer for a file.
    #[error("{path} was written differently by {first} and by {second}, and neither depends on the other")]
    Ambiguous { path: ViewPath, first: String, second: String },
    #[error("it wrote a path of more than {LONGEST_PATH} bytes, under {0}")]
    TooDeep(String),
    /// The farm did not run it, and that says nothing about the command. Each is the end of a sentence about it.
    #[error("{why}")]
    Unserved { why: String, hint: String },
    /// The same, where this machine may still run it.
    #[error("{0}")]
    Returned(String),
    #[error(transparent)]
    Cache(#[from] forge_cache::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.into())
    }
}
