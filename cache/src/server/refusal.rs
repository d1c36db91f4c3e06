//! Why a request is not served, in the words of either protocol.

use std::io;

use axum::http::StatusCode;
use tonic::{Code, Status};

use crate::sink::SinkError;

#[derive(Debug, thiserror::Error)]
pub(super) enum Refusal {
    #[error("not found")]
    Absent,
    #[error("{0}")]
    Malformed(String),
    #[error("the bytes are not those that the digest names")]
    WrongDigest,
    #[error("it is larger than the {0} bytes that the server takes")]
    TooLarge(u64),
    #[error("{0}")]
    Unauthenticated(&'static str),
    #[error("{0}")]
    Denied(String),
    #[error("the offset is outside the blob")]
    OutOfRange,
    #[error("the server does not do that")]
    Unsupported,
    #[error("the upload stopped before its end")]
    Unfinished,
    #[error("the server's disk is full")]
    Full,
    /// Without the path, which is no client's business.
    #[error("the server's disk failed: {0}")]
    Disk(io::ErrorKind),
}

pub(super) type Served<T> = Result<T, Refusal>;

impl Refusal {
    pub fn of_sink(error: SinkError, largest: u64) -> Self {
        match error {
            SinkError::Wrong => Self::WrongDigest,
            SinkError::TooLarge => Self::TooLarge(largest),
            SinkError::Disk(error) => error.into(),
        }
    }

    /// For gRPC, for HTTP, and for the metrics.
    pub fn names(&self) -> (Code, StatusCode, &'static str) {
        match self {
            Self::Absent => (Code::NotFound, StatusCode::NOT_FOUND, "absent"),
            Self::Malformed(_) | Self::WrongDigest => (Code::InvalidArgument, StatusCode::BAD_REQUEST, "malformed"),
            Self::TooLarge(_) => (Code::InvalidArgument, StatusCode::PAYLOAD_TOO_LARGE, "too_large"),
            Self::Unauthenticated(_) => (Code::Unauthenticated, StatusCode::UNAUTHORIZED, "denied"),
            Self::Denied(_) => (Code::PermissionDenied, StatusCode::FORBIDDEN, "denied"),
            Self::OutOfRange => (Code::OutOfRange, StatusCode::RANGE_NOT_SATISFIABLE, "malformed"),
            Self::Unsupported => (Code::Unimplemented, StatusCode::METHOD_NOT_ALLOWED, "malformed"),
            Self::Unfinished => (Code::Aborted, StatusCode::BAD_REQUEST, "unfinished"),
            Self::Full => (Code::ResourceExhausted, StatusCode::INSUFFICIENT_STORAGE, "full"),
            Self::Disk(_) => (Code::Internal, StatusCode::INTERNAL_SERVER_ERROR, "failed"),
        }
    }
}

impl From<io::Error> for Refusal {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Absent,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => Self::Full,
            kind => Self::Disk(kind),
        }
    }
}

impl From<Refusal> for Status {
    fn from(refusal: Refusal) -> Self {
        Self::new(refusal.names().0, refusal.to_string())
    }
}
