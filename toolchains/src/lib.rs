//! What a build takes from outside the workspace: sources, root filesystems and container images.
//!
//! A [`Source`] is first *pinned*, which names its files and their SHA-256 for the [`Lock`]. From then on only the pin
//! counts, and any mirror may supply the bytes. `fetch.rs` is the place to start reading: it hands each kind of source
//! to the module that knows it.

mod archive;
mod context;
mod data_remote;
mod debian;
mod download;
mod error;
mod fetch;
mod git;
mod http;
mod layers;
mod lock;
mod logins;
mod merge;
mod mirror_check;
mod oci;
mod pack;
pub mod pointer;
mod pypi;
mod request_log;
mod settings;
mod source;
mod source_tree;

pub use archive::VERSION as UNPACKING_VERSION;
pub use context::{Client, FetchContext, Observer};
pub use error::{Error, Fault, Result};
pub use layers::add_layer;
pub use lock::{LOCK_FILE, Lock, Pin};
pub use oci::{
    Build, Composition, ContextFilter, IGNORE_FILES, Image, PackedImage, Settings as ImageSettings, Wish,
    check_destination, local_image,
};
pub use pack::{Packing, pack};
pub use pypi::wheels_in_report;
pub use settings::{Mirrors, Site};
pub use source::{File, Source};
pub use source_tree::Trim;
