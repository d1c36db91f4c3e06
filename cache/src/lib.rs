//! The cache: file contents, trees and small records, stored by digest and shared between processes and machines.
//!
//! Format 1 is the folder `v1` of the cache directory, and `v1-sha256` for that digest function. A release that changes
//! the layout takes a new folder and migrates, so two releases can share one cache directory.
//!
//! | In `v1`        | Holds                                                           |
//! |----------------|-----------------------------------------------------------------|
//! | `blobs/`       | File contents ([`Store::add_file`])                             |
//! | `index.sqlite` | Entries, lists, trees, the stat cache ([`Index`])               |
//! | `roots/`       | Pinned toolchains as folders ([`Store::root_folder`])           |
//! | `lasting/`     | What actions keep for each other ([`Store::lasting_folder`])    |
//! | `untrusted/`   | The same for all builds outside the trusted namespace           |
//! | `snapshots/`   | For each command line, the engine's snapshot and what it used   |
//! | `histories/`   | For each checkout, what ran and why ([`Store::history_path`])    |
//! | `failures/`    | For each test, cases that failed ([`Store::failures_folder`])   |
//! | `scratch/`     | One folder for each running process ([`Store::scratch`])        |
//! | `size`         | An estimate, which says when to collect ([`Store::is_too_big`]) |
//! | `remotes/`     | The digest function of each remote cache ([`Remote::function`]) |
//! | `checkouts/`   | That of each checkout that has used a farm ([`Function::kept`]) |

mod blobs;
mod bundle;
mod collect;
mod digest;
mod entries;
mod error;
mod index;
mod inventory;
mod layout;
mod namespace;
mod parcel;
mod promise;
mod remember;
mod remote;
mod root;
mod root_folder;
mod scratch;
mod seal;
pub mod server;
mod signature;
mod sink;
mod size;
mod stat_cache;
mod store;
mod tree;
mod uses;
mod verify;
mod wire;

pub use bundle::{BundleError, Contents, fuzz as fuzz_bundle, is_a_bundle};
pub use collect::Collected;
pub use digest::{Digest, Function, Key};
pub use entries::{EntryId, Reach, References};
pub use error::{Error, Result, SPACE_CURE, is_out_of_space};
pub use index::{Batch, Index, Table};
pub use inventory::{Amount, Stats};
pub use namespace::Namespace;
pub use remember::Whole;
pub use remote::{
    Address, Commission, Delivery, Farm, FarmError, FarmOptions, Folder, NewFolder, Progress, Properties, Remote,
    RemoteOptions, S3Access, Source, Stage, Traffic, escape_name, unescape_name,
};
pub use root::{FIXED_TIME, MOST_LINKS, Root, RootId};
pub use scratch::{make_accessible, remove_tree, remove_whatever};
pub use signature::{FileTime, Signature};
pub use size::parse_size;
pub use stat_cache::open_unchanged;
pub use store::{Doubt, Store};
pub use tree::{Entry, Tree};
pub use verify::Verified;
