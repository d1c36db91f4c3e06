//! Ctrl-C, and the signals with which CI servers cancel a job.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use crate::exit_status::exit_status;

pub static INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// For how long forge may take to stop in good order. A download or a BUILD file may not notice in time, and leaving
/// at once is safe: each sandbox ends when forge does.
const GRACE: Duration = Duration::from_millis(1500);

pub fn watch() -> io::Result<()> {
    // Not SIGHUP: a handler for it would undo `nohup`.
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    std::thread::spawn(move || {
        signals.forever().next();
        INTERRUPTED.store(true, Ordering::Relaxed);
        std::thread::sleep(GRACE);
        std::process::exit(exit_status(&[forge_engine::Blame::Interrupt]).into());
    });
    Ok(())
}
