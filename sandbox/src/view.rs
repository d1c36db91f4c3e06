//! The files that an action can see, and the questions it can put to them.

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_cache::Key;
use serde::{Deserialize, Serialize};

use crate::{Error, ViewPath};

/// A view gives one answer to one question for as long as it lives, or an error.
pub trait View: Send + Sync {
    /// Follows no link. The folder above `path` has been looked up before.
    fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error>;

    fn open(&self, file: &ViewPath) -> Result<Content, Error>;

    /// Sorted by name.
    fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error>;

    /// Views that agree on this give the same answers outside `/forge`.
    fn toolchain_identity(&self) -> Key;

    /// Whether all at and under `path` is just what the machine has there. If so, the answer to [`Ask::Everything`]
    /// about it is from before this call returned.
    fn lends(&self, path: &ViewPath) -> Result<bool, Error>;

    /// For how long [`Self::open`] has waited for downloads so far. That time does not count against a timeout.
    fn time_spent_fetching(&self) -> Duration {
        Duration::ZERO
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Folder,
    /// `modified` is in seconds since 1970, and in no key.
    File {
        executable: bool,
        size: u64,
        modified: u64,
    },
    Link(BString),
}

impl Item {
    pub fn kind(&self) -> Kind {
        match self {
            Self::Folder => Kind::Folder,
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

pub enum Content {
    File(File),
    Bytes(Arc<[u8]>),
}

/// How much an action learnt about a path. Each step includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Ask {
    /// Whether it exists, its kind, a file's executable bit and a link's target.
    Kind,
    Size,
    /// A file's bytes, or a folder's names and kinds.
    Content,
    /// Anything at all, at or under a path that the view [lends](View::lends).
    Everything,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Question {
    pub path: ViewPath,
    pub ask: Ask,
}
