//! What forge sends to its own program on a worker, and what comes back. Both ends are the same binary, so the format
//! needs no version.
//!
//! | In the working folder | Holds                                                                     |
//! |-----------------------|---------------------------------------------------------------------------|
//! | `program/forge`       | The program                                                               |
//! | `request`             | A [`Request`]                                                             |
//! | `toolchain/`          | The toolchain's files under `files/`, and in `root` its links and times   |
//! | `view/`               | The files and folders under `/forge`                                      |
//! | `response`            | Afterwards, a [`Response`]                                                |
//! | `outputs/`            | Afterwards, the files that the command wrote, each named by its hash      |

use std::io::{self, Read};

use bstr::BString;
use forge_cache::{DigestFunction, Mode};
use forge_engine::Toolchain;
use forge_sandbox::{Command, Run, ViewPath};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// Started with this argument alone, forge's program is the worker's end.
pub const WORKER_ARGUMENT: &str = "--run-the-request";

pub(crate) const PROGRAM_FOLDER: &str = "program";
pub(crate) const PROGRAM: &str = "program/forge";
pub(crate) const REQUEST: &str = "request";
pub(crate) const TOOLCHAIN: &str = "toolchain";
pub(crate) const TOOLCHAIN_ROOT: &str = "root";
pub(crate) const TOOLCHAIN_FILES: &str = "files";
pub(crate) const VIEW: &str = "view";
pub(crate) const RESPONSE: &str = "response";
pub(crate) const OUTPUTS: &str = "outputs";

/// In bytes, once decompressed.
const LARGEST_MESSAGE: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(crate) struct Request {
    pub function: DigestFunction,
    /// The command without what its toolchain and its device add to it on the worker.
    pub command: Command,
    pub toolchain: Toolchain,
    /// The symbolic links under `/forge`, with their targets.
    pub links: Vec<(ViewPath, BString)>,
    /// The modes under `/forge` that do not follow from the executable bit.
    pub modes: Vec<(ViewPath, Mode)>,
    /// The times under `/forge` that are not [`forge_engine::time_from_path`], or for a folder the fixed time.
    pub times: Vec<(ViewPath, i64)>,
    /// See [`forge_engine::RemoteDeviceRequest::description`].
    pub device: Option<Vec<u8>>,
    pub wants_every_core: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Response {
    /// The worker's host name, for a farm that does not name its workers.
    pub host: String,
    pub result: Result<WorkerRun, WorkerError>,
}

/// A command that has run, whatever its exit status.
#[derive(Serialize, Deserialize)]
pub(crate) struct WorkerRun {
    pub run: Run,
    /// The identity of the device that the command really had.
    pub device: Option<String>,
}

/// Why the worker has no run to show.
#[derive(Serialize, Deserialize)]
pub(crate) enum WorkerError {
    CannotSandbox(String),
    /// `why` is the end of a sentence about the action.
    NoDevice {
        why: String,
        hint: String,
    },
    /// See [`forge_sandbox::Error::TooDeep`].
    TooDeep(String),
    /// The command failed, and then its device was found to be sick in this way.
    SickDevice(String),
    Other(String),
}

pub(crate) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    zstd::bulk::compress(&postcard::to_stdvec(message).map_err(io::Error::other)?, 1)
}

pub(crate) fn decode<T: DeserializeOwned>(compressed: &[u8]) -> io::Result<T> {
    let mut bytes = Vec::new();
    zstd::Decoder::with_buffer(compressed)?.take(LARGEST_MESSAGE).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
