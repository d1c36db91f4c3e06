//! The client of one remote cache or farm: its connection, its retries and its one warning.
//!
//! A remote cache is only ever an optimisation, so whatever goes wrong there is a miss and not an error.
//!
//! In format 1 a remote cache holds blobs by digest, and values by address, in the checksummed encoding of
//! [`forge_cache::checksummed`]. An address is a hash of the digest function, the namespace, and the key of an entry or
//! of a list. An entry's value is a [`forge_cache::WireEntry`].

mod address;
pub(crate) mod backend;
mod connection;
pub(crate) mod grpc;
mod s3;
mod transport;

use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use forge_network::{BucketOptions, Credentials};
use parking_lot::Mutex;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};

pub use self::address::Address;
use self::backend::{Backend, Keyspace, RequestError, RequestResult};
use self::transport::Transport;
use forge_cache::{Digest, DigestFunction, Key};

/// How long to wait before each retry, in milliseconds.
const BACK_OFF: [u64; 3] = [100, 300, 900];
/// For how long a remote cache that has failed is left alone.
const PAUSE: Duration = Duration::from_secs(60);
/// How many batches of blobs one caller transfers at once.
const PARALLEL_TRANSFERS: usize = 8;
/// How many characters of a server's message are shown to the user.
const LONGEST_REASON: usize = 600;

/// How to reach one server, and how long to wait for it.
pub struct RemoteOptions {
    pub address: Address,
    /// The login for a gRPC server.
    pub credentials: Credentials,
    /// Tells the user where the login is set. It is shown when the server refuses it.
    pub login_hint: String,
    /// The certificate authority that signed a gRPC server's certificate, in PEM, if this machine does not trust it
    /// already.
    pub authority: Option<Vec<u8>>,
    pub bucket: BucketOptions,
    /// For how long the server may give no sign of life before a request fails.
    pub idle_timeout: Duration,
    /// Whether this build writes to the remote cache, as well as reading it.
    pub uploads: bool,
    /// For how long a failing request is retried if the server has answered before. It is zero for a remote cache,
    /// which is not worth waiting for.
    pub retry_window: Duration,
}

/// What has gone to and from a remote cache so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Traffic {
    pub entries_downloaded: u64,
    pub bytes_downloaded: u64,
    pub entries_uploaded: u64,
    pub bytes_uploaded: u64,
    /// The entries that still wait for their upload, and those whose upload failed.
    pub entries_not_uploaded: u64,
}

/// The running totals behind [`Traffic`].
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) entries_downloaded: AtomicU64,
    bytes_downloaded: AtomicU64,
    pub(crate) entries_uploaded: AtomicU64,
    bytes_uploaded: AtomicU64,
    pub(crate) entries_not_uploaded: AtomicU64,
}

/// Whether a request reads or writes. The two fail separately, since a token may allow only reading.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    Read,
    Write,
}

/// Whether requests in one [`Direction`] are sent to the server at all.
#[derive(Clone, Copy, Default)]
enum Availability {
    #[default]
    Available,
    /// The server failed at this time, and is left alone for [`PAUSE`].
    PausedSince(Instant),
    /// The server refused a request in a way that no retry would change.
    Refused,
}

/// One remote cache or farm. It connects at the first request, so a build with nothing to do pays nothing.
pub struct Remote {
    pub options: RemoteOptions,
    backend: OnceLock<Result<Box<dyn Backend>, String>>,
    pub(crate) counters: Arc<Counters>,
    /// Indexed by [`Direction`].
    availability: Mutex<[Availability; 2]>,
    has_warned: AtomicBool,
    has_answered: AtomicBool,
    warning: Mutex<Option<String>>,
    /// Why the latest failed request failed, in words that are safe to print.
    pub(crate) last_failure: Mutex<String>,
    /// The blobs for which the server has sent bytes that do not match the digest.
    pub(crate) corrupt_blobs: Mutex<FxHashSet<Digest>>,
}

impl Remote {
    pub fn new(options: RemoteOptions) -> Self {
        Self {
            options,
            backend: OnceLock::new(),
            counters: Arc::default(),
            availability: Mutex::default(),
            has_warned: AtomicBool::new(false),
            has_answered: AtomicBool::new(false),
            warning: Mutex::default(),
            last_failure: Mutex::default(),
            corrupt_blobs: Mutex::default(),
        }
    }

    pub fn traffic(&self) -> Traffic {
        Traffic {
            entries_downloaded: self.counters.entries_downloaded.load(Relaxed),
            bytes_downloaded: self.counters.bytes_downloaded.load(Relaxed),
            entries_uploaded: self.counters.entries_uploaded.load(Relaxed),
            bytes_uploaded: self.counters.bytes_uploaded.load(Relaxed),
            entries_not_uploaded: self.counters.entries_not_uploaded.load(Relaxed),
        }
    }

    /// The warning about the first request that failed. Only one call gets it, so the user sees it once.
    pub fn take_warning(&self) -> Option<String> {
        self.warning.lock().take()
    }

    /// The best digest function that the server supports. The answer is saved in the cache directory, so that a build
    /// with nothing to do need not ask, and one with no network still finds its results.
    pub fn function(&self, cache_directory: &Path) -> DigestFunction {
        if let Some(known) = self.known_function(cache_directory) {
            return known;
        }
        let path = self.saved_function_path(cache_directory);
        let answer = self.ask(Direction::Read, "get_capabilities", |backend| backend.functions());
        let offered = answer.ok().flatten().unwrap_or_default();
        let Some(best) = DigestFunction::ALL.into_iter().find(|function| offered.contains(function)) else {
            return DigestFunction::Blake3;
        };
        // If the answer cannot be saved, the next build only has to ask again.
        std::fs::create_dir_all(path.with_file_name("")).and_then(|()| std::fs::write(&path, best.name())).ok();
        best
    }

    /// Looks up an entry that no cache has, which shows whether this one can be read.
    pub fn try_out(&self, function: DigestFunction, namespace: &forge_cache::Namespace) -> io::Result<()> {
        let keyspace = Keyspace { function, namespace };
        self.ask(Direction::Read, "get_value", |backend| backend.get(keyspace, &Key::of(&"absent")))?;
        Ok(())
    }

    /// The digest function that an earlier call to [`Self::function`] saved for this server.
    pub fn known_function(&self, cache_directory: &Path) -> Option<DigestFunction> {
        DigestFunction::named(&std::fs::read_to_string(self.saved_function_path(cache_directory)).ok()?)
    }

    /// Forgets the saved digest function if the remote cache refused this build: another server may be at its address
    /// now.
    pub fn review_function(&self, cache_directory: &Path) {
        if matches!(self.availability.lock()[Direction::Read as usize], Availability::Refused)
            && let Some(Ok(backend)) = self.backend.get()
            && self.logged("get_capabilities", || backend.functions()).is_ok()
        {
            std::fs::remove_file(self.saved_function_path(cache_directory)).ok();
        }
    }

    fn saved_function_path(&self, cache_directory: &Path) -> PathBuf {
        cache_directory.join("v1/remotes").join(Key::of(&self.options.address.to_string()).to_string())
    }

    fn connect(&self) -> Result<Box<dyn Backend>, String> {
        let transport =
            Transport::new(self.options.idle_timeout, self.counters.clone()).map_err(|error| error.to_string())?;
        if self.options.address.is_s3() {
            Ok(Box::new(s3::S3::new(&self.options, transport)?))
        } else {
            Ok(Box::new(grpc::Grpc::new(&self.options, transport)?))
        }
    }

    /// Sends `request` to the server, with retries. `operation` names it in the debug log.
    ///
    /// Returns `None` if the server fails, or is being left alone after a failure. Only a fault of this machine is an
    /// error.
    pub(crate) fn ask<T>(
        &self,
        direction: Direction,
        operation: &'static str,
        request: impl Fn(&dyn Backend) -> RequestResult<T>,
    ) -> io::Result<Option<T>> {
        let mut waits = BACK_OFF.into_iter();
        let mut first_failure = None;
        while self.is_available(direction) {
            let error = match self.logged(operation, || self.attempt(&request)) {
                Ok(answer) => return Ok(Some(answer)),
                Err(error) => error,
            };
            let is_in_retry_window = self.has_answered.load(Relaxed)
                && first_failure.get_or_insert_with(Instant::now).elapsed() < self.options.retry_window;
            let mut wait = waits.next();
            if wait.is_none() && is_in_retry_window {
                wait = BACK_OFF.last().copied();
            }
            let why = match (error, wait) {
                (RequestError::Local(error), _) => return Err(error),
                (RequestError::TimedOut(_), _) if is_in_retry_window => continue,
                (RequestError::Transient(_), Some(wait)) => {
                    sleep_with_jitter(wait);
                    continue;
                }
                (RequestError::Transient(why) | RequestError::TimedOut(why), _) => {
                    self.set_availability(direction, Availability::PausedSince(Instant::now()));
                    why
                }
                (RequestError::Refused(why) | RequestError::LoginRefused(why), _) => {
                    self.set_availability(direction, Availability::Refused);
                    why
                }
                (RequestError::Failed(why), _) => why,
            };
            *self.last_failure.lock() = self.printable(&why);
            self.warn(direction, &why);
            break;
        }
        Ok(None)
    }

    /// Sends `request` once, after connecting if it is the first.
    fn attempt<T>(&self, request: impl Fn(&dyn Backend) -> RequestResult<T>) -> RequestResult<T> {
        let backend = match self.backend.get_or_init(|| self.connect()) {
            Ok(backend) => backend.as_ref(),
            Err(why) => return Err(RequestError::Refused(why.clone())),
        };
        let result = request(backend);
        if matches!(result, Err(RequestError::TimedOut(_)))
            && let Some(server) = backend.grpc()
        {
            server.reconnect();
        }
        self.has_answered.fetch_or(result.is_ok(), Relaxed);
        match result {
            Err(RequestError::LoginRefused(why)) => {
                Err(RequestError::Refused(format!("{why} ({})", backend.login_hint())))
            }
            other => other,
        }
    }

    /// Makes one call to the server, and writes it to the debug log.
    ///
    /// Users paste the log into bug reports, so it must hold no secret. An [`Address`] cannot hold one, and the
    /// server's words go through [`Self::printable`].
    fn logged<T>(&self, operation: &'static str, call: impl FnOnce() -> RequestResult<T>) -> RequestResult<T> {
        let started = Instant::now();
        let result = call();
        tracing::debug!(
            server = %self.options.address,
            operation,
            elapsed = ?started.elapsed(),
            outcome = match &result {
                Ok(_) => "answered".to_owned(),
                Err(error) => self.printable(&error.to_string()),
            },
            "remote call"
        );
        result
    }

    fn is_available(&self, direction: Direction) -> bool {
        match self.availability.lock()[direction as usize] {
            Availability::Available => true,
            Availability::PausedSince(start) => start.elapsed() >= PAUSE,
            Availability::Refused => false,
        }
    }

    fn set_availability(&self, direction: Direction, availability: Availability) {
        let mut by_direction = self.availability.lock();
        by_direction[direction as usize] = availability;
        // A server that cannot be read is of no use to write to either.
        by_direction[Direction::Write as usize] = availability;
    }

    /// Makes a server's message safe to print: it may repeat one of our secrets, or hold a terminal's escape sequences.
    pub fn printable(&self, words: &str) -> String {
        let mut secrets = self.options.credentials.secrets();
        if let Some(Ok(backend)) = self.backend.get() {
            secrets.extend(backend.secrets());
        }
        let mut words = words.to_owned();
        for secret in secrets {
            words = words.replace(&secret, "(secret)");
        }
        words.chars().map(|c| if c.is_control() { ' ' } else { c }).take(LONGEST_REASON).collect()
    }

    /// Leaves a warning for [`Self::take_warning`], unless there has been one already.
    pub(crate) fn warn(&self, direction: Direction, why: &str) {
        if self.has_warned.swap(true, Relaxed) {
            return;
        }
        let why = self.printable(why);
        let address = &self.options.address;
        let failure = match direction {
            Direction::Read => "cannot read",
            Direction::Write => "cannot upload to",
        };
        *self.warning.lock() = Some(format!("{failure} the remote cache {address}: {why}; the build goes on"));
    }
}

/// What a value in the remote cache is. The order of the variants goes into addresses.
#[derive(Clone, Copy, Serialize)]
pub(crate) enum Kind {
    Entry,
    List,
}

impl Keyspace<'_> {
    /// Where the remote cache keeps the value for `key`. The hash covers the namespace, since some servers do not keep
    /// their instances apart.
    pub(crate) fn address(&self, kind: Kind, key: &Key) -> Key {
        Key::of(&("forge remote 1", self.function, self.namespace, kind, key))
    }
}

/// Calls `work` on each item, on a few threads. A thread stops at its first error, and the others go on.
/// Returns whether every call returned `true`.
pub(crate) fn in_parallel<T: Sync, E: Send>(
    items: &[T],
    work: impl Fn(&T) -> Result<bool, E> + Sync,
) -> Result<bool, E> {
    let remaining = Mutex::new(items.iter());
    let next_item = || remaining.lock().next();
    let worker = || -> Result<bool, E> {
        let mut all_succeeded = true;
        while let Some(item) = next_item() {
            all_succeeded &= work(item)?;
        }
        Ok(all_succeeded)
    };
    std::thread::scope(|scope| {
        // The calling thread is one of the workers.
        let threads: Vec<_> = (1..items.len().min(PARALLEL_TRANSFERS)).map(|_| scope.spawn(worker)).collect();
        let own_result = worker();
        let mut all_succeeded = true;
        for thread in threads {
            all_succeeded &= thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
        }
        Ok(own_result? && all_succeeded)
    })
}

/// Sleeps for about `milliseconds`. The jitter keeps clients that failed together from coming back together.
fn sleep_with_jitter(milliseconds: u64) {
    let jitter = uuid::Uuid::new_v4().as_u64_pair().1 % milliseconds;
    std::thread::sleep(Duration::from_millis(milliseconds / 2 + jitter));
}
