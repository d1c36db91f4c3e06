//! What forge sends to its runner on a worker, and what comes back. Both ends are one program, so it has no version.
//!
//! | In the working folder | Holds                                                                |
//! |-----------------------|----------------------------------------------------------------------|
//! | `runner/forge`        | The program                                                          |
//! | `order`               | An [`Order`]                                                         |
//! | `toolchain/`          | The root's files under `files/`, and in `root` its links and times   |
//! | `view/`               | The files and folders under `/forge`                                 |
//! | `report`              | Afterwards, a [`Report`]                                             |
//! | `outputs/`            | Afterwards, the layer's files by their hashes                        |

use std::io::{self, Read};

use bstr::BString;
use forge_cache::Function;
use forge_sandbox::{Command, Run, ViewPath};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Toolchain;

/// The only argument with which the program is the runner.
pub const RUNNER_ARGUMENT: &str = "--run-the-order";

pub(super) const PROGRAM: &str = "runner/forge";
pub(super) const ORDER: &str = "order";
pub(super) const TOOLCHAIN: &str = "toolchain";
pub(super) const ROOT: &str = "root";
pub(super) const FILES: &str = "files";
pub(super) const VIEW: &str = "view";
pub(super) const REPORT: &str = "report";
pub(super) const OUTPUTS: &str = "outputs";

const LARGEST_MESSAGE: u64 = 1 << 30;

#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub function: Function,
    /// Without what its toolchain and its device add.
    pub command: Command,
    pub toolchain: Toolchain,
    /// Those under `/forge`.
    pub links: Vec<(ViewPath, BString)>,
    /// See [`crate::DeviceOrder::description`].
    pub device: Option<Vec<u8>>,
    pub wants_every_core: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Report {
    pub host: String,
    pub result: Result<Ran, Setback>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Ran {
    pub run: Run,
    /// The identity of the device that it really had.
    pub card: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Setback {
    CannotSandbox(String),
    /// The end of a sentence about the action, and a hint.
    NoDevice(String, String),
    /// See [`forge_sandbox::Error::TooDeep`].
    TooDeep(String),
    /// The command failed, and then its device was found to be sick in this way.
    SickDevice(String),
    Fault(String),
}

pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    zstd::bulk::compress(&postcard::to_stdvec(message).map_err(io::Error::other)?, 1)
}

pub(super) fn decode<T: DeserializeOwned>(compressed: &[u8]) -> io::Result<T> {
    let mut bytes = Vec::new();
    zstd::Decoder::with_buffer(compressed)?.take(LARGEST_MESSAGE).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
