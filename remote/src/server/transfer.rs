//! Streams uploads into the disk store and downloads out of it. Blobs are checked against their hash both ways.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::sync::Arc;

use futures::{Stream, StreamExt};
use tempfile::NamedTempFile;
use tokio::task::block_in_place;

use super::disk_store::Name;
use super::error::{ServeError, ServeResult};
use super::{IDLE_TIMEOUT, Shared};
use crate::sink::{Check, Sink};
use crate::wire::PIECE;
use forge_cache::{Digest, DigestFunction, Key};

/// An upload in progress. Nothing is stored unless [`Self::finish`] succeeds.
pub(super) struct Upload<'a> {
    shared: &'a Shared,
    name: Name,
    sink: Sink<NamedTempFile>,
}

impl Upload<'_> {
    pub fn write_piece(&mut self, piece: &[u8]) -> ServeResult<()> {
        self.shared.metrics.received.inc_by(piece.len() as u64);
        block_in_place(|| self.sink.write_piece(piece))
            .map_err(|error| ServeError::of_sink(error, self.shared.disk_store.largest()))
    }

    pub fn finish(self) -> ServeResult<()> {
        let Self { shared: Shared { disk_store, .. }, name, sink } = self;
        let file = sink.finish().map_err(|error| ServeError::of_sink(error, disk_store.largest()))?;
        Ok(block_in_place(|| disk_store.keep(name, file))?)
    }
}

/// Waits for the next piece of an upload. `None` at its end.
pub(super) async fn next_piece<T, E>(
    pieces: &mut (impl Stream<Item = Result<T, E>> + Unpin),
) -> ServeResult<Option<T>> {
    let next = tokio::time::timeout(IDLE_TIMEOUT, pieces.next()).await.map_err(|_| ServeError::Unfinished)?;
    next.transpose().map_err(|_| ServeError::Unfinished)
}

/// A reader of one file of the disk store. If the file is a damaged blob, reading fails before the last bytes are
/// returned, and the blob is removed.
pub(super) struct Download {
    shared: Arc<Shared>,
    file: File,
    pub size: u64,
    /// How many bytes are still to be read.
    left: u64,
    check: Option<(Key, Check)>,
}

impl Download {
    /// Starts reading at `offset`. That turns the check off, since only a whole blob can be checked.
    pub fn skip(&mut self, offset: u64) -> io::Result<()> {
        if offset > 0 {
            self.check = None;
            self.left = self.size - offset;
        }
        self.file.seek(SeekFrom::Start(offset)).map(drop)
    }

    pub fn whole(mut self) -> ServeResult<Vec<u8>> {
        let mut bytes = Vec::with_capacity(self.size as usize);
        self.read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}

impl Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let length = self.file.read(buffer)?;
        self.left = self.left.saturating_sub(length as u64);
        self.shared.metrics.read.inc_by(length as u64);
        if let Some((_, check)) = &mut self.check {
            check.update(&buffer[..length]);
        }
        let is_at_end = self.left == 0 || (length == 0 && !buffer.is_empty());
        if is_at_end
            && let Some((hash, check)) = self.check.take()
            && !check.holds()
        {
            // The blob is hashed again before its removal, since the client may only have named the wrong function.
            self.shared.disk_store.remove_if_damaged(hash)?;
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(length)
    }
}

/// `content` as a stream of pieces, so that it is never whole in memory.
pub(super) fn pieces_of(mut content: impl Read + Send) -> impl Stream<Item = ServeResult<Vec<u8>>> + Send {
    futures::stream::iter(std::iter::from_fn(move || {
        let mut piece = Vec::with_capacity(PIECE);
        match block_in_place(|| content.by_ref().take(PIECE as u64).read_to_end(&mut piece)) {
            Ok(0) => None,
            Ok(_) => Some(Ok(piece)),
            Err(error) => Some(Err(error.into())),
        }
    }))
}

impl Shared {
    /// Starts an upload. `size` is what the client has announced, or 0.
    pub(super) fn upload(&self, name: Name, check: Check, size: u64, is_compressed: bool) -> ServeResult<Upload<'_>> {
        let largest = self.disk_store.largest();
        if size > largest {
            return Err(ServeError::TooLarge(largest));
        }
        let sink = Sink::new(self.disk_store.incoming()?, check, largest, is_compressed);
        Ok(Upload { shared: self, name, sink: sink.map_err(|error| ServeError::of_sink(error, largest))? })
    }

    /// Opens a file and marks it as used. A blob is checked with `function`, or without one with every digest function.
    pub(super) fn download(self: &Arc<Self>, name: &Name, function: Option<DigestFunction>) -> ServeResult<Download> {
        self.disk_store.touch(name).ok_or(ServeError::Absent)?;
        let file = self.disk_store.open_file(name)?;
        let size = file.metadata()?.len();
        let check = match (*name, function) {
            (Name::Blob(hash), Some(function)) => Some((hash, Check::digest(function, &Digest { hash, size }))),
            (Name::Blob(hash), None) => Some((hash, Check::hash(hash))),
            (Name::Entry(_), _) => None,
        };
        Ok(Download { shared: self.clone(), file, size, left: size, check })
    }

    pub(super) fn download_blob(
        self: &Arc<Self>,
        blob: &Digest,
        function: Option<DigestFunction>,
    ) -> ServeResult<Download> {
        let download = self.download(&Name::Blob(blob.hash), function)?;
        if download.size == blob.size { Ok(download) } else { Err(ServeError::Absent) }
    }

    /// Reads a blob into memory. The caller must have checked that it is small enough.
    pub(super) fn read_blob(self: &Arc<Self>, blob: &Digest, function: Option<DigestFunction>) -> ServeResult<Vec<u8>> {
        if blob.size == 0 { Ok(Vec::new()) } else { self.download_blob(blob, function)?.whole() }
    }
}
