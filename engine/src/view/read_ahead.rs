//! Fetches an action's inputs together once it is seen to open them, since one at a time each takes a round trip.

use std::fs::File;
use std::time::{Duration, Instant};

use forge_cache::Digest;
use forge_sandbox::{Error, ViewPath};

use super::{ActionView, ViewEntry};

/// An action that has fetched fewer files than this may need only a few of its many inputs.
const FETCHES_BEFORE_READING_AHEAD: usize = 4;

#[derive(Default)]
pub(super) struct ReadAhead {
    /// How many of the files that the action has opened had to be fetched.
    fetch_count: usize,
    /// The files to fetch together.
    inputs: Vec<ViewPath>,
}

/// For how long an action has waited for downloads.
#[derive(Default)]
pub(super) struct FetchTime {
    /// The time of the downloads that have ended.
    ended: Duration,
    /// The start of the download that the action waits for now.
    since: Option<Instant>,
}

impl FetchTime {
    pub fn total(&self) -> Duration {
        self.ended + self.since.map_or(Duration::ZERO, |since| since.elapsed())
    }
}

impl ActionView {
    pub(crate) fn start_counting_fetches(&self, inputs: &[ViewPath]) {
        let inputs = if self.world.store.may_lack_blobs() { inputs.to_vec() } else { Vec::new() };
        *self.read_ahead.lock() = ReadAhead { fetch_count: 0, inputs };
    }

    /// Brings the files at `paths` to this machine, in few round trips.
    pub fn fetch<'a>(&self, paths: impl IntoIterator<Item = &'a ViewPath>) -> Result<(), Error> {
        if !self.world.store.may_lack_blobs() {
            return Ok(());
        }
        let mut blobs = Vec::new();
        for path in paths {
            if let Ok(Some(resolved)) = self.resolve(path)
                && let Ok(Some(ViewEntry::Blob { digest, .. })) = self.find(&resolved)
            {
                blobs.push(digest);
            }
        }
        Ok(self.world.store.fetch_blobs(&blobs)?)
    }

    /// Opens the `blob` that is at `path`. The time that it takes to fetch one is added to the view's [`FetchTime`].
    pub(super) fn open_blob(&self, path: &ViewPath, blob: &Digest) -> Result<File, Error> {
        let store = &self.world.store;
        if !store.is_remote(blob) && !store.is_unfetched_lazy_blob(blob) {
            return Ok(store.open_blob(blob)?);
        }
        let mut read_ahead = self.read_ahead.lock();
        read_ahead.fetch_count += 1;
        let should_read_ahead = read_ahead.fetch_count == FETCHES_BEFORE_READING_AHEAD;
        let inputs = if should_read_ahead { read_ahead.inputs.as_slice() } else { &[] };
        self.fetch_time.lock().since = Some(Instant::now());
        let fetched =
            if path.under_forge().is_some() { self.fetch(inputs) } else { self.fetch_root().map_err(Error::from) };
        let opened = fetched.and_then(|()| Ok(store.open_blob(blob)?));
        let mut time = self.fetch_time.lock();
        *time = FetchTime { ended: time.total(), since: None };
        opened
    }
}
