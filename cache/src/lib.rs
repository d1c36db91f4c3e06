//! The local cache: file contents, trees and small records, stored by digest and shared between processes.
//!
//! Format 1 is the folder `v1` of the cache directory. A release that changes its layout takes a new folder and
//! migrates, so two releases can share one cache directory.
//!
//! | In `v1`        | Holds                                                     |
//! |----------------|-----------------------------------------------------------|
//! | `blobs/`       | File contents ([`Store::add_file`])                       |
//! | `index.sqlite` | Trees, footprints, results, the stat cache ([`Index`])    |
//! | `roots/`       | Pinned toolchains as folders ([`Store::root_folder`])     |
//! | `lasting/`     | What actions keep for each other ([`Store::lasting_folder`]) |
//! | `snapshots/`   | One file for each command line, written by the engine     |
//! | `scratch/`     | One folder for each running process ([`Store::scratch`])  |

mod blobs;
mod digest;
mod error;
mod index;
mod remember;
mod root;
mod root_folder;
mod scratch;
mod signature;
mod stat_cache;
mod store;
mod tree;

pub use digest::{Digest, Key};
pub use error::{Error, Result};
pub use index::{Batch, Index, Table};
pub use remember::Whole;
pub use root::{FIXED_TIME, MOST_LINKS, Root, RootId};
pub use scratch::{make_accessible, remove_tree};
pub use signature::Signature;
pub use stat_cache::open_unchanged;
pub use store::Store;
pub use tree::{Entry, Tree};
