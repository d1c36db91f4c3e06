//! What can go wrong with an outside source.

use std::io;
use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A BUILD file or a setting asks for what cannot be.
    Request,
    /// A server says that it has no such thing.
    Missing,
    /// The bytes are not the right ones.
    Content,
    Machine,
    Stopped,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{message}")]
    BadLock { message: String, span: Range<usize> },
    #[error("{message}")]
    Other { fault: Fault, message: String, hint: String },
    #[error(transparent)]
    Cache(#[from] forge_cache::Error),
}

impl Fault {
    pub(crate) fn error(self, message: impl Into<String>, hint: impl Into<String>) -> Error {
        Error::Other { fault: self, message: message.into(), hint: hint.into() }
    }
}

impl Error {
    pub(crate) fn is(&self, fault: Fault) -> bool {
        matches!(self, Self::Other { fault: own, .. } if *own == fault)
    }

    /// Puts a better explanation in the place of a server's "not found".
    pub(crate) fn if_missing(self, better: impl FnOnce() -> Self) -> Self {
        if self.is(Fault::Missing) { better() } else { self }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Cache(error.into())
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
