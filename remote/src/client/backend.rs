//! The requests that each protocol (gRPC, S3) implements. Each is one attempt: [`super::Remote`] does the retries.

use std::fs::File;
use std::io;

use super::grpc::Grpc;
use crate::sink::SinkError;
use forge_cache::{Digest, DigestFunction, Key, Namespace};

/// The most bytes of blobs in one batch. A blob larger than this is streamed on its own.
pub(crate) const BATCH_BYTES: u64 = 256 << 10;
/// The most blobs in one batch. With their names, this many stay far below the size limit of a gRPC message.
const BATCH_LENGTH: usize = 500;

/// Why one attempt at a request failed, which decides whether it is retried. `Display` is for the debug log.
#[derive(Debug, thiserror::Error)]
pub(crate) enum RequestError {
    /// A retry may succeed.
    #[error("transient failure: {0}")]
    Transient(String),
    /// The server did not answer in time.
    #[error("timed out: {0}")]
    TimedOut(String),
    /// The server has not accepted the login, or wants one.
    #[error("login refused: {0}")]
    LoginRefused(String),
    /// The server will accept no request of this kind.
    #[error("refused: {0}")]
    Refused(String),
    /// This request failed for good, but other requests may succeed.
    #[error("failed: {0}")]
    Failed(String),
    /// This machine failed, and not the server.
    #[error("local failure: {0}")]
    Local(io::Error),
}

pub(crate) type RequestResult<T> = Result<T, RequestError>;

/// The part of a remote cache that a request is about.
#[derive(Clone, Copy)]
pub(crate) struct Keyspace<'a> {
    pub function: DigestFunction,
    pub namespace: &'a Namespace,
}

/// What the server gave when it was asked for a blob or a value.
pub(crate) enum Fetched<T> {
    /// The content. That of a blob has been checked against its digest.
    Found(T),
    Absent,
    /// The server sent bytes that do not match the digest, or too many.
    Corrupt,
}

impl<T> Fetched<T> {
    /// Interprets the result of receiving into a [`crate::sink::Sink`].
    pub fn of(received: Result<T, SinkError>) -> RequestResult<Self> {
        match received {
            Ok(content) => Ok(Self::Found(content)),
            Err(SinkError::Wrong | SinkError::TooLarge) => Ok(Self::Corrupt),
            Err(SinkError::Disk(error)) => Err(RequestError::Local(error)),
        }
    }

    pub fn without_content(self) -> Fetched<()> {
        match self {
            Self::Found(_) => Fetched::Found(()),
            Self::Absent => Fetched::Absent,
            Self::Corrupt => Fetched::Corrupt,
        }
    }
}

/// One protocol for storing blobs by digest, and values by address.
pub(crate) trait Backend: Send + Sync {
    /// The digest functions that the server supports.
    fn functions(&self) -> RequestResult<Vec<DigestFunction>>;

    /// Reads the value at `address`.
    fn get(&self, keyspace: Keyspace<'_>, address: &Key) -> RequestResult<Fetched<Vec<u8>>>;

    /// Writes the value at `address`. `blobs` are those that it refers to: they are on the server already, and the
    /// value is worth nothing without them.
    fn put(&self, keyspace: Keyspace<'_>, address: &Key, value: &[u8], blobs: &[Digest]) -> RequestResult<()>;

    /// Those of `blobs` that the server lacks.
    fn missing(&self, keyspace: Keyspace<'_>, blobs: &[Digest]) -> RequestResult<Vec<Digest>>;

    /// Reads small blobs. The answers are in the order of `batch`.
    fn read_batch(&self, keyspace: Keyspace<'_>, batch: &[Digest]) -> RequestResult<Vec<Fetched<Vec<u8>>>>;

    fn read_large(&self, keyspace: Keyspace<'_>, blob: &Digest, out: &File) -> RequestResult<Fetched<()>>;

    fn write_batch(&self, keyspace: Keyspace<'_>, batch: &[(Digest, Vec<u8>)]) -> RequestResult<()>;

    fn write_large(&self, keyspace: Keyspace<'_>, blob: &Digest, content: &File) -> RequestResult<()>;

    /// Says how it has logged in, and what to change if that was refused.
    fn login_hint(&self) -> String;

    /// The secrets that it has found for itself, and that the server may repeat.
    fn secrets(&self) -> Vec<String> {
        Vec::new()
    }

    /// This backend as a client of the Remote Execution API, if it is one.
    fn grpc(&self) -> Option<&Grpc> {
        None
    }
}

/// Groups blobs into batches that each fit in one request. A large blob is alone in its batch.
pub(crate) fn batches(blobs: impl IntoIterator<Item = Digest>) -> Vec<Vec<Digest>> {
    let mut batches = Vec::new();
    let mut open = Vec::new();
    let mut bytes = 0;
    for blob in blobs {
        if blob.size > BATCH_BYTES {
            batches.push(vec![blob]);
            continue;
        }
        if bytes + blob.size > BATCH_BYTES || open.len() == BATCH_LENGTH {
            batches.push(std::mem::take(&mut open));
            bytes = 0;
        }
        bytes += blob.size;
        open.push(blob);
    }
    if !open.is_empty() {
        batches.push(open);
    }
    batches
}
