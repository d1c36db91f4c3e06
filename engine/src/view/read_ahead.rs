//! Fetches an action's inputs together once it is seen to open them, since one at a time each takes a round trip.

use std::fs::File;
use std::time::{Duration, Instant};

use forge_cache::Digest;
use forge_sandbox::{Error, ViewPath};

use super::{ActionView, Found};

/// An action that opens fewer may be one that looks at a few of many.
const FETCHES_BEFORE_READING_AHEAD: usize = 4;

#[derive(Default)]
pub(super) struct Fetches {
    count: usize,
    inputs: Vec<ViewPath>,
}

/// For how long an action has waited for downloads.
#[derive(Default)]
pub(super) struct FetchTime {
    ended: Duration,
    /// The start of the download that it waits for now.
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
        *self.fetches.lock() = Fetches { count: 0, inputs };
    }

    /// Brings the files at `paths` to this machine, in few round trips.
    pub(crate) fn fetch<'a>(&self, paths: impl IntoIterator<Item = &'a ViewPath>) -> Result<(), Error> {
        if !self.world.store.may_lack_blobs() {
            return Ok(());
        }
        let found = paths.into_iter().filter_map(|path| self.find(&self.resolve(path).ok()??).ok()?);
        let blobs = found.filter_map(|found| if let Found::Blob { digest, .. } = found { Some(digest) } else { None });
        Ok(self.world.store.fetch_blobs(&Vec::from_iter(blobs))?)
    }

    pub(super) fn open_blob(&self, blob: &Digest) -> Result<File, Error> {
        if !self.world.store.is_remote(blob) && !self.world.store.is_only_promised(blob) {
            return Ok(self.world.store.open_blob(blob)?);
        }
        let mut fetches = self.fetches.lock();
        fetches.count += 1;
        let read_ahead = if fetches.count == FETCHES_BEFORE_READING_AHEAD { fetches.inputs.as_slice() } else { &[] };
        self.fetch_time.lock().since = Some(Instant::now());
        let opened = self.fetch(read_ahead).and_then(|()| Ok(self.world.store.open_blob(blob)?));
        let mut time = self.fetch_time.lock();
        *time = FetchTime { ended: time.total(), since: None };
        opened
    }
}
