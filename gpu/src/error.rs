//! Why an action cannot have the GPUs that it asks for.

/// What is to blame for an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// A BUILD file has an invalid `gpu` attribute.
    Request,
    /// This machine cannot supply the cards.
    Machine,
}

#[derive(Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub fault: Fault,
    pub message: String,
    pub hint: String,
}

impl Fault {
    pub(crate) fn error(self, message: impl Into<String>, hint: impl Into<String>) -> Error {
        Error { fault: self, message: message.into(), hint: hint.into() }
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;
