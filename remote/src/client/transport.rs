//! Runs the requests to a remote cache, and gives up on one that is dead or hopelessly slow.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::Counters;
use super::backend::{RequestError, RequestResult};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// The speed of a poor network, in bytes a second. A request gets time to send one message at this speed.
const POOR_NETWORK: f64 = 256e3;
/// The speed of a poor disk, in bytes a second. A server gets time to store what it has received at this speed.
const POOR_DISK: f64 = 50e6;
/// A transfer slower than this, in bytes a second, is not worth waiting for.
const SLOWEST_TRANSFER: f64 = 32e3;
/// While other requests are answered, one may wait this many idle timeouts, since they all share the network.
const IDLE_TIMEOUTS_WHEN_BUSY: u32 = 6;

/// The async runtime for the requests to one server, and the time when that server last answered any of them.
pub(crate) struct Transport {
    pub runtime: Runtime,
    idle_timeout: Duration,
    last_sign_of_life: Mutex<Instant>,
    counters: Arc<Counters>,
}

/// Counts the bytes of one request, and times the request out by them.
pub(crate) struct Meter<'a> {
    transport: &'a Transport,
    /// The most bytes that the request sends or waits for between two signs of life.
    message_bytes: u64,
    bytes_moved: AtomicU64,
}

impl Transport {
    pub fn new(idle_timeout: Duration, counters: Arc<Counters>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        Ok(Self { runtime, idle_timeout, last_sign_of_life: Mutex::new(Instant::now()), counters })
    }

    pub fn meter(&self, message_bytes: u64) -> Meter<'_> {
        Meter { transport: self, message_bytes, bytes_moved: AtomicU64::new(0) }
    }
}

impl Meter<'_> {
    pub fn received(&self, bytes: usize) {
        self.count(&self.transport.counters.bytes_downloaded, bytes);
    }

    pub fn sent(&self, bytes: usize) {
        self.count(&self.transport.counters.bytes_uploaded, bytes);
    }

    fn count(&self, total: &AtomicU64, bytes: usize) {
        total.fetch_add(bytes as u64, Relaxed);
        self.bytes_moved.fetch_add(bytes as u64, Relaxed);
        *self.transport.last_sign_of_life.lock() = Instant::now();
    }

    /// The blocking form of [`Self::watch`].
    pub fn wait_for<T>(&self, request: impl Future<Output = RequestResult<T>>) -> RequestResult<T> {
        self.transport.runtime.block_on(self.watch(request))
    }

    /// Awaits `request`, unless the server goes silent or the transfer is too slow.
    pub async fn watch<T>(&self, request: impl Future<Output = RequestResult<T>>) -> RequestResult<T> {
        let started = Instant::now();
        let mut request = std::pin::pin!(request);
        loop {
            if let Ok(answer) = tokio::time::timeout(CHECK_INTERVAL, &mut request).await {
                if answer.is_ok() {
                    *self.transport.last_sign_of_life.lock() = Instant::now();
                }
                return answer;
            }
            self.check_deadlines(started)?;
        }
    }

    fn check_deadlines(&self, started: Instant) -> RequestResult<()> {
        let time_for = |bytes: u64, rate: f64| Duration::from_secs_f64(bytes as f64 / rate);
        let idle_timeout = self.transport.idle_timeout;
        let moved = self.bytes_moved.load(Relaxed);
        let silence = started.max(*self.transport.last_sign_of_life.lock()).elapsed();
        if silence > idle_timeout + time_for(self.message_bytes, POOR_NETWORK) + time_for(moved, POOR_DISK) {
            return Err(RequestError::TimedOut(format!("it did not answer for {} s", silence.as_secs())));
        }
        let longest = idle_timeout * IDLE_TIMEOUTS_WHEN_BUSY + time_for(self.message_bytes + moved, SLOWEST_TRANSFER);
        if started.elapsed() > longest {
            return Err(RequestError::TimedOut("it is too slow".into()));
        }
        Ok(())
    }
}
