//! What a build takes from outside the workspace: sources, root filesystems, and the machine's GPUs.
//!
//! A [`Source`] is first *pinned*, which names its files and their SHA-256 for the [`Lock`]. From then on only the
//! pin counts, and any mirror may supply the bytes.

mod archive;
mod debian;
mod download;
mod error;
mod git;
pub mod gpu;
mod layers;
mod lock;
mod logins;
mod oci;
mod outside;
mod pack;
pub mod pointer;
mod pypi;
mod settings;
mod source;
mod source_tree;
mod survey;

pub use archive::VERSION as UNPACKING_VERSION;
pub use error::{Error, Fault, Result};
pub use layers::add_layer;
pub use lock::{File, LOCK_FILE, Lock, Pin};
pub use oci::{Image, local_image};
pub use outside::{Client, Observer, Outside};
pub use pack::{Packing, pack};
pub use pypi::wheels_in_report;
pub use settings::{Credentials, Mirrors};
pub use source::Source;
pub use source_tree::Trim;
