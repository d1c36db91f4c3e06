//! Runs the requests to a remote cache, and gives up on one that is dead or hopelessly slow.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::runtime::Runtime;

use super::Counters;
use super::backend::{Fault, Tried};

const CHECK_INTERVAL: Duration = Duration::from_millis(100);
/// Bytes in a second: of one message on a poor network, of a server's disk, and of what is no longer worth waiting for.
const POOR_NETWORK: f64 = 256e3;
const POOR_DISK: f64 = 50e6;
const TRICKLE: f64 = 32e3;
/// While other requests are answered, one may wait this many times longer: they share the network.
const CROWDING: u32 = 6;

pub(super) struct Line {
    pub runtime: Runtime,
    patience: Duration,
    last_sign_of_life: Mutex<Instant>,
    counters: Arc<Counters>,
}

/// How far one request has come.
pub(super) struct Meter<'a> {
    line: &'a Line,
    /// The most that it sends or waits for with no sign of life.
    message: u64,
    moved: AtomicU64,
}

impl Line {
    pub fn new(patience: Duration, counters: Arc<Counters>) -> io::Result<Self> {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build()?;
        Ok(Self { runtime, patience, last_sign_of_life: Mutex::new(Instant::now()), counters })
    }

    pub fn meter(&self, message: u64) -> Meter<'_> {
        Meter { line: self, message, moved: AtomicU64::new(0) }
    }
}

impl Meter<'_> {
    pub fn received(&self, bytes: usize) {
        self.count(&self.line.counters.downloaded, bytes);
    }

    pub fn sent(&self, bytes: usize) {
        self.count(&self.line.counters.uploaded, bytes);
    }

    fn count(&self, total: &AtomicU64, bytes: usize) {
        total.fetch_add(bytes as u64, Relaxed);
        self.moved.fetch_add(bytes as u64, Relaxed);
        *self.line.last_sign_of_life.lock() = Instant::now();
    }

    pub fn wait_for<T>(&self, request: impl Future<Output = Tried<T>>) -> Tried<T> {
        self.line.runtime.block_on(self.watch(request))
    }

    pub async fn watch<T>(&self, request: impl Future<Output = Tried<T>>) -> Tried<T> {
        let (Line { patience, last_sign_of_life, .. }, started) = (self.line, Instant::now());
        let time = |bytes: u64, rate: f64| Duration::from_secs_f64(bytes as f64 / rate);
        let mut request = std::pin::pin!(request);
        loop {
            if let Ok(answer) = tokio::time::timeout(CHECK_INTERVAL, &mut request).await {
                return answer.inspect(|_| *last_sign_of_life.lock() = Instant::now());
            }
            let (moved, silence) = (self.moved.load(Relaxed), started.max(*last_sign_of_life.lock()).elapsed());
            if silence > *patience + time(self.message, POOR_NETWORK) + time(moved, POOR_DISK) {
                return Err(Fault::Silent(format!("it did not answer for {} s", silence.as_secs())));
            } else if started.elapsed() > *patience * CROWDING + time(self.message + moved, TRICKLE) {
                return Err(Fault::Silent("it is too slow".into()));
            }
        }
    }
}
