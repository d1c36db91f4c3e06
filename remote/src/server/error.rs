//! Why a request is not served, and the status that gRPC and HTTP each give for it.

use std::io;

use axum::http::StatusCode;
use tonic::{Code, Status};

use crate::sink::SinkError;

#[derive(Debug, thiserror::Error)]
pub(super) enum ServeError {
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
    /// Holds only the kind of error, since a client must not learn the server's paths.
    #[error("the server's disk failed: {0}")]
    Disk(io::ErrorKind),
}

pub(super) type ServeResult<T> = Result<T, ServeError>;

impl ServeError {
    /// The error for an upload that failed. `largest` is the size limit that applied to it.
    pub fn of_sink(error: SinkError, largest: u64) -> Self {
        match error {
            SinkError::Wrong => Self::WrongDigest,
            SinkError::TooLarge => Self::TooLarge(largest),
            SinkError::Disk(error) => error.into(),
        }
    }

    pub fn grpc_code(&self) -> Code {
        self.statuses().0
    }

    pub fn http_status(&self) -> StatusCode {
        self.statuses().1
    }

    /// The value of the `outcome` label in the metrics.
    pub fn metric_label(&self) -> &'static str {
        self.statuses().2
    }

    fn statuses(&self) -> (Code, StatusCode, &'static str) {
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

impl From<io::Error> for ServeError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::NotFound => Self::Absent,
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded | io::ErrorKind::FileTooLarge => Self::Full,
            kind => Self::Disk(kind),
        }
    }
}

impl From<ServeError> for Status {
    fn from(error: ServeError) -> Self {
        Self::new(error.grpc_code(), error.to_string())
    }
}
