//! The local cache: file contents, trees and small records, stored by digest and shared between processes.
//!
//! A [`Store`] holds four kinds of thing:
//!
//! - A *blob* is the content of a file, named by its [`Digest`].
//! - A *record* is a small piece of data that is named by its digest too, but kept in the [`Index`].
//! - An *entry* is a value under a [`Key`], such as the result of an action, with [`References`] to all that it needs.
//! - A *list* is a few items under a key, latest first, that say which entries are worth looking for.
//!
//! What a store lacks may come from other machines, through a [`RemoteTier`].
//!
//! Format 1 is the folder `v1` of the cache directory, and `v1-sha256` for that digest function. A release that changes
//! the layout takes a new folder and migrates, so two releases can share one cache directory.
//!
//! | In `v1`        | Holds                                                                                |
//! |----------------|--------------------------------------------------------------------------------------|
//! | `blobs/`       | File contents ([`Store::add_file`])                                                  |
//! | `index.sqlite` | Entries, lists, trees, the stat cache ([`Index`])                                    |
//! | `roots/`       | Pinned toolchains as folders ([`Store::root_folder`])                                |
//! | `lasting/`     | Folders that actions keep between builds ([`Store::lasting_folder`])                 |
//! | `untrusted/`   | Those folders for all builds outside the trusted namespace                           |
//! | `snapshots/`   | For each command line, the engine's snapshot and the entries that it used            |
//! | `histories/`   | For each checkout, what ran and why ([`Store::history_path`])                        |
//! | `failures/`    | For each test, the cases that failed ([`Store::failures_folder`])                    |
//! | `scratch/`     | One folder for each running process ([`Store::scratch`])                             |
//! | `size`         | An estimate of the size, which says when to collect ([`Store::is_too_big`])          |
//! | `remotes/`     | The digest function of each remote cache                                             |
//! | `checkouts/`   | The digest function of each checkout that has used a farm ([`DigestFunction::kept`]) |

mod blobs;
pub mod checksummed;
mod collect;
mod digest;
mod entries;
mod error;
mod index;
mod inventory;
mod layout;
mod lazy_blobs;
mod mode;
mod namespace;
mod remember;
mod remote_tier;
mod root;
mod root_folder;
mod scratch;
mod signature;
mod size;
mod stat_cache;
mod store;
mod tree;
mod uses;
mod verify;
mod wire_entry;

pub use blobs::BLOCK;
pub use collect::Collected;
pub use digest::{Digest, DigestFunction, Hasher, Key, encode};
pub use entries::{EntryId, References, Tier, put_first};
pub use error::{Error, Result, SPACE_CURE, is_out_of_space};
pub use index::{Batch, Index, Table};
pub use inventory::{Amount, Stats};
pub use mode::Mode;
pub use namespace::Namespace;
pub use remember::Whole;
pub use remote_tier::RemoteTier;
pub use root::{FIXED_NANOS, FIXED_TIME, MOST_LINKS, Root, RootId};
pub use scratch::{remove_tree, remove_whatever};
pub use signature::{FileTime, NANOS, Signature};
pub use size::parse_size;
pub use stat_cache::open_unchanged;
pub use store::{Store, Verification};
pub use tree::{Entry, Tree};
pub use uses::remove_if_there;
pub use verify::Verified;
pub use wire_entry::WireEntry;
