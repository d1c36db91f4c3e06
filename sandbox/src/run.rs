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

use crate::{Layer, Question, View, ViewPath};

pub trait Sandbox: Send + Sync {
    /// When this returns, every process of the command has ended. The layer's blobs are in `store`.
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error>;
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
}

pub struct Run {
    pub exit: Exit,
    /// Standard output and standard error, interleaved.
    pub output: Vec<u8>,
    /// Sorted, with one question for each path.
    pub footprint: Vec<Question>,
    pub layer: Layer,
    /// Of its largest process, in bytes.
    pub peak_memory: u64,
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
    #[error(transparent)]
    Cache(#[from] forge_cache::Error),
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.into())
    }
}
