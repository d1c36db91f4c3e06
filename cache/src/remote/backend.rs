//! What each kind of remote cache does, in one try. Retries and all that forge stores there are the same for all.

use std::fs::File;
use std::io;

use super::grpc::Grpc;
use crate::sink::SinkError;
use crate::{Digest, Function, Key, Namespace};

/// A blob up to this size travels with others, and so many bytes of them travel together.
pub(super) const BATCH_BYTES: u64 = 256 << 10;
/// With their names, this many stay far below the limit of a message.
const BATCH_LENGTH: usize = 500;

pub(super) enum Fault {
    /// Another try may go well.
    Passing(String),
    /// It was waited for in vain.
    Silent(String),
    /// No request of this kind will be accepted.
    Refused(String),
    /// This request failed, and others may not.
    Single(String),
    /// The fault is this machine's.
    Local(io::Error),
}

pub(super) type Tried<T> = Result<T, Fault>;

#[derive(Clone, Copy)]
pub(super) struct Place<'a> {
    pub function: Function,
    pub namespace: &'a Namespace,
}

pub(super) enum Fetched<T> {
    /// And checked against its digest.
    Found(T),
    Absent,
    Wrong,
}

impl<T> Fetched<T> {
    pub fn of(received: Result<T, SinkError>) -> Tried<Self> {
        match received {
            Ok(content) => Ok(Self::Found(content)),
            Err(SinkError::Wrong | SinkError::TooLarge) => Ok(Self::Wrong),
            Err(SinkError::Disk(error)) => Err(Fault::Local(error)),
        }
    }

    pub fn without_content(self) -> Fetched<()> {
        match self {
            Self::Found(_) => Fetched::Found(()),
            Self::Absent => Fetched::Absent,
            Self::Wrong => Fetched::Wrong,
        }
    }
}

pub(super) trait Backend: Send + Sync {
    fn functions(&self) -> Tried<Vec<Function>>;

    fn get(&self, place: Place<'_>, address: &Key) -> Tried<Fetched<Vec<u8>>>;

    /// The `blobs` are there already, and the value is worth nothing without them.
    fn put(&self, place: Place<'_>, address: &Key, value: &[u8], blobs: &[Digest]) -> Tried<()>;

    fn missing(&self, place: Place<'_>, blobs: &[Digest]) -> Tried<Vec<Digest>>;

    /// Answers in the order of the batch.
    fn read_batch(&self, place: Place<'_>, batch: &[Digest]) -> Tried<Vec<Fetched<Vec<u8>>>>;

    fn read_large(&self, place: Place<'_>, blob: &Digest, out: &File) -> Tried<Fetched<()>>;

    fn write_batch(&self, place: Place<'_>, batch: &[(Digest, Vec<u8>)]) -> Tried<()>;

    fn write_large(&self, place: Place<'_>, blob: &Digest, content: &File) -> Tried<()>;

    /// If it speaks the Remote Execution API.
    fn grpc(&self) -> Option<&Grpc> {
        None
    }
}

/// Groups that each travel at once. A large blob is alone in its group.
pub(super) fn batches(blobs: impl IntoIterator<Item = Digest>) -> Vec<Vec<Digest>> {
    let (mut batches, mut open, mut bytes) = (Vec::new(), Vec::new(), 0);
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
    batches.extend((!open.is_empty()).then_some(open));
    batches
}

/// The innermost cause is the one that says what happened: the others only say that a request failed.
pub(super) fn root_cause(error: &(dyn std::error::Error + 'static)) -> String {
    std::iter::successors(Some(error), |error| error.source()).last().unwrap_or(error).to_string()
}
