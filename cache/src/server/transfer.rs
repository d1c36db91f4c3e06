//! Bytes on their way to and from the shelf, checked in both directions and never whole in memory.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use futures::{Stream, StreamExt};
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::refusal::{Refusal, Served};
use super::shelf::Name;
use super::{PATIENCE, Shared};
use crate::sink::{Check, Sink};
use crate::wire::PIECE;
use crate::{Digest, Function, Key};

pub(super) struct Upload<'a> {
    shared: &'a Shared,
    name: Name,
    sink: Sink<NamedTempFile>,
}

impl Upload<'_> {
    pub fn take(&mut self, piece: &[u8]) -> Served<()> {
        self.shared.metrics.received.inc_by(piece.len() as u64);
        block_in_place(|| self.sink.take(piece)).map_err(|error| Refusal::of_sink(error, self.shared.shelf.largest()))
    }

    pub fn finish(self) -> Served<()> {
        let Self { shared: Shared { shelf, .. }, name, sink } = self;
        let file = sink.finish().map_err(|error| Refusal::of_sink(error, shelf.largest()))?;
        Ok(block_in_place(|| shelf.keep(name, file))?)
    }
}

/// The next piece of an upload.
pub(super) async fn next_of<T, E>(pieces: &mut (impl Stream<Item = Result<T, E>> + Unpin)) -> Served<Option<T>> {
    let next = tokio::time::timeout(PATIENCE, pieces.next()).await.map_err(|_| Refusal::Unfinished)?;
    next.transpose().map_err(|_| Refusal::Unfinished)
}

/// A file of the shelf. If it is a damaged blob, reading it fails before its last bytes, and it is removed.
pub(super) struct Download {
    shared: Arc<Shared>,
    file: File,
    pub size: u64,
    left: u64,
    check: Option<(Key, Check)>,
}

impl Download {
    /// Only the whole of a blob can be checked.
    pub fn skip(&mut self, offset: u64) -> io::Result<()> {
        if offset > 0 {
            (self.check, self.left) = (None, self.size - offset);
        }
        self.file.seek(SeekFrom::Start(offset)).map(drop)
    }

    pub fn whole(mut self) -> Served<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.size as usize);
        Ok(self.read_to_end(&mut bytes).map(|_| bytes)?)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.left = self.left.saturating_sub(length as u64);
        self.shared.metrics.read.inc_by(length as u64);
        self.check.iter_mut().for_each(|(_, check)| check.update(&buffer[..length]));
        match self.check.take_if(|_| self.left == 0 || (length == 0 && !buffer.is_empty())) {
            Some((hash, check)) if !check.holds() => {
                // The client may have named the wrong function, which must not cost a sound blob its place.
                self.shared.shelf.remove_if_damaged(hash).and(Err(io::ErrorKind::NotFound.into()))
            }
            _ => Ok(length),
        }
    }
}

pub(super) fn pieces_of(mut content: impl Read + Send) -> impl Stream<Item = Served<Vec<u8>>> + Send {
    futures::stream::iter(std::iter::from_fn(move || {
        let mut piece = Vec::with_capacity(PIECE);
        let length = block_in_place(|| content.by_ref().take(PIECE as u64).read_to_end(&mut piece));
        length.map(|length| (length > 0).then_some(piece)).map_err(Refusal::from).transpose()
    }))
}

impl Shared {
    /// `size` is what the client has announced, if anything.
    pub(super) fn upload(&self, name: Name, check: Check, size: u64, is_compressed: bool) -> Served<Upload<'_>> {
        let largest = self.shelf.largest();
        if size > largest {
            return Err(Refusal::TooLarge(largest));
        }
        let sink = Sink::new(self.shelf.incoming()?, check, largest, is_compressed);
        Ok(Upload { shared: self, name, sink: sink.map_err(|error| Refusal::of_sink(error, largest))? })
    }

    pub(super) fn download(self: &Arc<Self>, name: &Name, function: Option<Function>) -> Served<Download> {
        self.shelf.touch(name).ok_or(Refusal::Absent)?;
        let file = self.shelf.open_file(name)?;
        let size = file.metadata()?.len();
        let check = match (*name, function) {
            (Name::Blob(hash), Some(function)) => Some((hash, Check::digest(function, &Digest { hash, size }))),
            (Name::Blob(hash), None) => Some((hash, Check::hash(hash))),
            (Name::Entry(_), _) => None,
        };
        Ok(Download { shared: self.clone(), file, size, left: size, check })
    }

    pub(super) fn download_blob(self: &Arc<Self>, blob: &Digest, function: Option<Function>) -> Served<Download> {
        Some(self.download(&Name::Blob(blob.hash), function)?).filter(|it| it.size == blob.size).ok_or(Refusal::Absent)
    }

    /// The caller has bounded its size.
    pub(super) fn read_blob(self: &Arc<Self>, blob: &Digest, function: Option<Function>) -> Served<Vec<u8>> {
        if blob.size == 0 { Ok(Vec::new()) } else { self.download_blob(blob, function)?.whole() }
    }
}
