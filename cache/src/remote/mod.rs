//! A cache that machines share. It is only ever an optimisation: whatever goes wrong there is a miss, and one warning.
//!
//! In format 1 it holds blobs by digest, and sealed values by address. An address is a hash of the digest function,
//! the namespace, and the key of an entry or of a list. An entry's value is a [`crate::parcel::Parcel`].

mod address;
mod backend;
mod download;
mod farm;
mod grpc;
mod line;
mod s3;
mod upload;

use std::io;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

pub use self::address::Address;
use self::backend::{Backend, Fault, Place, Tried};
pub use self::farm::{
    Commission, Delivery, Farm, FarmError, FarmOptions, Folder, NewFolder, Progress, Properties, Source, Stage,
    escape_name, unescape_name,
};
use self::line::Line;
pub use self::s3::S3Access;
pub(crate) use self::upload::Outbox;
use crate::{Digest, Function, Key, Store};

/// In milliseconds, before each further try.
const BACK_OFF: [u64; 3] = [100, 300, 900];
/// For how long a remote cache that has failed is left alone.
const PAUSE: Duration = Duration::from_secs(60);
/// How many groups of blobs one caller moves at once.
const LANES: usize = 8;
const LONGEST_REASON: usize = 400;

pub struct RemoteOptions {
    pub address: Address,
    pub token: Option<String>,
    /// What would let it have a token, if it has none.
    pub token_hint: String,
    /// In PEM: who signed its certificate, if the machine does not know them.
    pub authority: Option<Vec<u8>>,
    pub s3: S3Access,
    /// For how long it may give no sign of life.
    pub patience: Duration,
    pub uploads: bool,
    /// For how long a server that has answered before is tried again. A cache is not worth waiting for.
    pub persistence: Duration,
}

/// What has gone to and from a remote cache so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub entries_downloaded: u64,
    pub bytes_downloaded: u64,
    pub entries_uploaded: u64,
    pub bytes_uploaded: u64,
    /// Those that wait, and those that failed.
    pub entries_not_uploaded: u64,
}

#[derive(Default)]
struct Counters {
    found: AtomicU64,
    downloaded: AtomicU64,
    stored: AtomicU64,
    uploaded: AtomicU64,
    owed: AtomicU64,
}

#[derive(Clone, Copy)]
enum Direction {
    Read,
    Write,
}

#[derive(Clone, Copy, Default)]
enum Standing {
    #[default]
    Good,
    PausedSince(Instant),
    Refused,
}

/// Nothing is connected until it is needed, so a build with nothing to do pays nothing.
pub struct Remote {
    pub options: RemoteOptions,
    backend: OnceLock<Result<Box<dyn Backend>, String>>,
    counters: Arc<Counters>,
    /// By [`Direction`].
    standing: Mutex<[Standing; 2]>,
    has_warned: AtomicBool,
    has_answered: AtomicBool,
    warning: Mutex<Option<String>>,
    last_failure: Mutex<String>,
    /// The blobs for which it has given other bytes.
    wrong: Mutex<FxHashSet<Digest>>,
}

impl Remote {
    pub fn new(options: RemoteOptions) -> Self {
        let (backend, counters, standing, has_warned, has_answered, warning, last_failure, wrong) = Default::default();
        Self { options, backend, counters, standing, has_warned, has_answered, warning, last_failure, wrong }
    }

    pub fn traffic(&self) -> Traffic {
        let Counters { found, downloaded, stored, uploaded, owed } = &*self.counters;
        let [entries_downloaded, bytes_downloaded, entries_uploaded, bytes_uploaded, entries_not_uploaded] =
            [found, downloaded, stored, uploaded, owed].map(|counter| counter.load(Relaxed));
        Traffic { entries_downloaded, bytes_downloaded, entries_uploaded, bytes_uploaded, entries_not_uploaded }
    }

    /// The first thing that went wrong, once.
    pub fn take_warning(&self) -> Option<String> {
        self.warning.lock().take()
    }

    /// The best digest function that it takes. The answer is kept, so that a build with nothing to do need not ask,
    /// and one with no network still finds its results.
    pub fn function(&self, cache_directory: &Path) -> Function {
        if let Some(known) = self.known_function(cache_directory) {
            return known;
        }
        let path = self.note_of_function(cache_directory);
        let offered = self.ask(Direction::Read, |backend| backend.functions()).ok().flatten().unwrap_or_default();
        let Some(best) = Function::ALL.into_iter().find(|function| offered.contains(function)) else {
            return Function::Blake3;
        };
        // Without the note, the next build asks again.
        std::fs::create_dir_all(path.with_file_name("")).and_then(|()| std::fs::write(&path, best.name())).ok();
        best
    }

    /// Looks up an entry that no cache has, which shows whether this one can be read.
    pub fn try_out(&self, function: Function, namespace: &crate::Namespace) -> io::Result<()> {
        self.ask(Direction::Read, |backend| backend.get(Place { function, namespace }, &Key::of(&"absent"))).map(drop)
    }

    pub fn known_function(&self, cache_directory: &Path) -> Option<Function> {
        Function::named(&std::fs::read_to_string(self.note_of_function(cache_directory)).ok()?)
    }

    /// Drops what [`Self::function`] has kept if the remote cache refused this build: it may be another server now.
    pub fn review_function(&self, cache_directory: &Path) {
        if matches!(self.standing.lock()[Direction::Read as usize], Standing::Refused)
            && let Some(Ok(backend)) = self.backend.get()
            && backend.functions().is_ok()
        {
            std::fs::remove_file(self.note_of_function(cache_directory)).ok();
        }
    }

    fn note_of_function(&self, cache_directory: &Path) -> std::path::PathBuf {
        cache_directory.join("v1/remotes").join(Key::of(&self.options.address.to_string()).to_string())
    }

    fn connect(&self) -> Result<Box<dyn Backend>, String> {
        let line = Line::new(self.options.patience, self.counters.clone()).map_err(|error| error.to_string())?;
        Ok(match self.options.address.is_s3() {
            true => Box::new(s3::S3::new(&self.options, line)?),
            false => Box::new(grpc::Grpc::new(&self.options, line)?),
        })
    }

    /// `None` if the remote cache fails. Only a fault of this machine is an error.
    fn ask<T>(&self, direction: Direction, request: impl Fn(&dyn Backend) -> Tried<T>) -> io::Result<Option<T>> {
        let (mut waits, mut first_failure) = (BACK_OFF.into_iter(), None);
        loop {
            match self.standing.lock()[direction as usize] {
                Standing::Refused => return Ok(None),
                Standing::PausedSince(start) if start.elapsed() < PAUSE => return Ok(None),
                _ => {}
            }
            let backend = self.backend.get_or_init(|| self.connect()).as_ref();
            let tried = backend.map_err(|why| Fault::Refused(why.clone())).and_then(|backend| request(&**backend));
            if let (Err(Fault::Silent(_)), Ok(Some(server))) = (&tried, backend.map(|it| it.grpc())) {
                server.connect_anew();
            }
            self.has_answered.fetch_or(tried.is_ok(), Relaxed);
            let persists = self.has_answered.load(Relaxed)
                && first_failure.get_or_insert_with(Instant::now).elapsed() < self.options.persistence;
            let (why, standing) = match (tried, waits.next().or(BACK_OFF.last().copied().filter(|_| persists))) {
                (Ok(answer), _) => return Ok(Some(answer)),
                (Err(Fault::Local(error)), _) => return Err(error),
                (Err(Fault::Silent(_)), _) if persists => continue,
                (Err(Fault::Passing(_)), Some(wait)) => {
                    // Spread out, so that all who failed together do not come back together.
                    let jitter = uuid::Uuid::new_v4().as_u64_pair().1 % wait;
                    std::thread::sleep(Duration::from_millis(wait / 2 + jitter));
                    continue;
                }
                (Err(Fault::Passing(why) | Fault::Silent(why)), _) => {
                    (why, Some(Standing::PausedSince(Instant::now())))
                }
                (Err(Fault::Refused(why)), _) => (why, Some(Standing::Refused)),
                (Err(Fault::Single(why)), _) => (why, None),
            };
            // One that cannot be read is of no use to write to either.
            standing.into_iter().for_each(|standing| self.standing.lock()[direction as usize..].fill(standing));
            *self.last_failure.lock() = self.printable(&why);
            self.warn(direction, &why);
            return Ok(None);
        }
    }

    /// A stranger's words may repeat a secret, or hold a terminal's commands.
    pub fn printable(&self, words: &str) -> String {
        let RemoteOptions { token, s3, .. } = &self.options;
        let secrets = [token, &s3.key_id, &s3.secret_key, &s3.session_token].into_iter().flatten();
        let words = secrets.fold(words.to_owned(), |text, secret| text.replace(secret, "(secret)"));
        words.chars().map(|c| if c.is_control() { ' ' } else { c }).take(LONGEST_REASON).collect()
    }

    fn warn(&self, direction: Direction, why: &str) {
        if self.has_warned.swap(true, Relaxed) {
            return;
        }
        let (why, address) = (self.printable(why), &self.options.address);
        let failure = match direction {
            Direction::Read => "cannot read",
            Direction::Write => "cannot upload to",
        };
        *self.warning.lock() = Some(format!("{failure} the remote cache {address}: {why}; the build goes on"));
    }
}

#[derive(Clone, Copy, Serialize)]
enum Kind {
    Entry,
    List,
}

impl Place<'_> {
    /// It holds the namespace, since some servers keep all instances in one heap.
    fn address(&self, kind: Kind, key: &Key) -> Key {
        Key::of(&("forge remote 1", self.function, self.namespace, kind, key))
    }
}

impl Store {
    /// Where blobs may be that are not here.
    fn sources(&self) -> impl Iterator<Item = &Remote> {
        let farm = self.farm.as_ref().map(|farm| &farm.remote);
        let is_another = move |cache: &&Remote| farm.is_none_or(|farm| farm.options.address != cache.options.address);
        farm.into_iter().chain(self.remote.as_deref().filter(is_another))
    }

    pub fn may_lack_blobs(&self) -> bool {
        self.remote.is_some() || self.farm.is_some()
    }

    /// In the order in which they are read.
    fn places(&self) -> impl DoubleEndedIterator<Item = Place<'_>> {
        self.namespaces.iter().map(|namespace| Place { function: self.function, namespace })
    }
}

/// Does `work` on a few items at a time, and says whether all of it went well.
fn in_lanes<T: Sync, E: Send>(items: &[T], work: impl Fn(&T) -> Result<bool, E> + Sync) -> Result<bool, E> {
    let rest = Mutex::new(items.iter());
    let lane = || std::iter::from_fn(|| rest.lock().next()).try_fold(true, |so_far, item| Ok(work(item)? && so_far));
    std::thread::scope(|scope| {
        let others: Vec<_> = (1..items.len().min(LANES)).map(|_| scope.spawn(lane)).collect();
        let own = lane();
        let others = others.into_iter().map(|other| other.join().unwrap_or_else(|it| std::panic::resume_unwind(it)));
        others.chain([own]).try_fold(true, |so_far, lane: Result<bool, E>| Ok(lane? && so_far))
    })
}
