//! The files that an action can see, and the questions it can put to them.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_cache::{FIXED_NANOS, Key, Mode};
use serde::{Deserialize, Serialize};

use crate::{Error, ViewPath};

/// The files that one action can see. For as long as it lives, a view gives the same answer to a question, or an error.
pub trait View: Send + Sync {
    /// What is at `path`, without following a link. The caller has looked up the folder above `path` before.
    fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error>;

    /// The modification time of a file that has been looked up, in nanoseconds since 1970.
    fn modified(&self, file: &ViewPath) -> Result<i64, Error>;

    /// The same for a folder.
    fn folder_modified(&self, _: &ViewPath) -> i64 {
        FIXED_NANOS
    }

    fn open(&self, file: &ViewPath) -> Result<Content, Error>;

    /// The entries of `folder`, sorted by name.
    fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error>;

    /// A key for all that is outside `/forge`: views with the same key give the same answers there.
    fn toolchain_identity(&self) -> Key;

    /// Whether all at and under `path` is just what the machine has there, so that the machine's own may be mounted in
    /// place of a copy. If so, the answer to [`Ask::Everything`] about `path` dates from before this call returned.
    fn may_mount_from_host(&self, path: &ViewPath) -> Result<bool, Error>;

    /// A folder of this machine that holds exactly what the view has outside `/forge`, if there can be one. A sandbox that
    /// would have to copy each file uses that.
    fn root_folder(&self) -> Result<Option<PathBuf>, Error> {
        Ok(None)
    }

    /// For how long [`Self::open`] has waited for downloads so far. That time does not count against a timeout.
    fn time_spent_fetching(&self) -> Duration {
        Duration::ZERO
    }
}

/// What a view has at one path.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Folder(Mode),
    File { mode: Mode, size: u64 },
    Link(BString),
}

impl Item {
    /// The time of this item, which `view` has at `path`.
    pub(crate) fn modified(&self, view: &dyn View, path: &ViewPath) -> Result<i64, Error> {
        match self {
            Self::Folder(_) => Ok(view.folder_modified(path)),
            Self::File { .. } => view.modified(path),
            Self::Link(_) => Ok(FIXED_NANOS),
        }
    }

    pub fn kind(&self) -> Kind {
        match self {
            Self::Folder(_) => Kind::Folder,
            Self::File { .. } => Kind::File,
            Self::Link(_) => Kind::Link,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    Folder,
    File,
    Link,
}

/// The bytes of a file of a view, on disk or in memory.
pub enum Content {
    File(File),
    Bytes(Arc<[u8]>),
}

/// How much an action learnt about a path. Each step includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Ask {
    /// Whether it exists, its kind, its mode and a link's target.
    Kind,
    /// All that `stat` says of a file: its size and its time.
    Size,
    /// A file's bytes, or a folder's names and kinds.
    Content,
    /// Anything at all, at or under a path that is mounted from the machine: see [`View::may_mount_from_host`].
    Everything,
}

/// One entry of a footprint: a path, and how much the action learnt about it.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Question {
    pub path: ViewPath,
    pub ask: Ask,
}
