//! Probes a card, and quarantines one that fails: for good in this process, and for a while in all others.
//!
//! Other processes learn of it from the file `NAME.1.sick` in the folder of the leases, which holds the reason.

use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::card::{Card, Vendor};
use super::lease::Ledger;
use super::{amd, nvidia};

/// How long a probe may take. A call into a hung driver may never return.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// For how long other processes avoid a card that has failed. It ends by itself, since a card may reset itself and come
/// back without anyone's help.
const QUARANTINE: Duration = Duration::from_secs(600);

/// What this process knows about the health of one card.
#[derive(Default)]
pub(super) struct Health {
    is_probed: Mutex<bool>,
    /// Why the card is quarantined, if it is.
    failure: OnceLock<String>,
}

/// The name of the file that tells other processes that `card` is quarantined.
fn mark_of(card: &Card) -> String {
    format!("{}.1.sick", card.name)
}

impl Health {
    /// Why the card is quarantined, by this process or another. It does not probe the card.
    pub fn known_failure(&self, card: &Card, ledger: &Ledger) -> Option<String> {
        if let Some(failure) = self.failure.get() {
            return Some(failure.clone());
        }
        let mark = ledger.0.join(mark_of(card));
        let metadata = mark.symlink_metadata().ok()?;
        let age = metadata.modified().ok()?.elapsed().unwrap_or_default();
        if !metadata.is_file() || age >= QUARANTINE {
            return None;
        }
        Some(std::fs::read_to_string(&mark).unwrap_or_default())
    }

    /// Fails if the card is quarantined, or fails a probe now. It is probed at the first call, and again
    /// `after_trouble`.
    pub fn check(
        &self,
        card: &Card,
        ledger: &Ledger,
        user_probe: &[String],
        after_trouble: bool,
    ) -> Result<(), String> {
        let mut is_probed = self.is_probed.lock();
        if let Some(failure) = self.known_failure(card, ledger) {
            return Err(self.failure.get_or_init(|| failure).clone());
        }
        if *is_probed && !after_trouble {
            return Ok(());
        }
        *is_probed = true;
        let Err(why) = probe(card).and_then(|()| run_user_probe(card, user_probe)) else { return Ok(()) };
        let failure =
            self.failure.get_or_init(|| format!("the GPU {} ({}) is set aside: {why}", card.name, card.architecture));
        // Without the mark, other processes only have to find out for themselves.
        write_mark(card, ledger, failure).ok();
        Err(failure.clone())
    }
}

fn write_mark(card: &Card, ledger: &Ledger, failure: &str) -> io::Result<()> {
    let mut mark = ledger.open(&mark_of(card))?;
    mark.set_len(0)?;
    mark.write_all(failure.as_bytes())
}

/// The built-in health check: the card's device files open, and its driver still reaches it.
fn probe(card: &Card) -> Result<(), String> {
    open_with_timeout(card.devices.clone())?;
    match &card.vendor {
        Vendor::Nvidia { bus, .. } => nvidia::query(bus, "memory.used,temperature.gpu,utilization.gpu").map(drop),
        Vendor::Amd { node, pci_config, .. } => {
            amd::properties(node).ok_or("the driver no longer lists it")?;
            let mut vendor = [0; 2];
            match std::fs::File::open(pci_config).and_then(|mut config| config.read_exact(&mut vendor)) {
                Ok(()) if vendor == [0xff; 2] => Err("it does not answer on the PCI bus".into()),
                // An unreadable file is no failure, since a partition of a card is no PCI device.
                _ => Ok(()),
            }
        }
    }
}

/// Runs the user's `probe` command, if there is one, with only this card visible.
fn run_user_probe(card: &Card, words: &[String]) -> Result<(), String> {
    let [program, arguments @ ..] = words else { return Ok(()) };
    let mut command = Command::new(program);
    match &card.vendor {
        Vendor::Amd { position, .. } => command.env("ROCR_VISIBLE_DEVICES", position.to_string()),
        Vendor::Nvidia { uuid, .. } => command.env("CUDA_VISIBLE_DEVICES", uuid),
    };
    run_with_timeout(command.args(arguments).env("FORGE_GPU", &card.name)).map(drop)
}

/// Opens each device file on another thread, which is left behind if the driver hangs.
fn open_with_timeout(devices: Vec<PathBuf>) -> Result<(), String> {
    let (answer, answered) = mpsc::channel();
    let open = |device: &PathBuf| fs_err::OpenOptions::new().read(true).write(true).open(device).map(drop);
    std::thread::spawn(move || answer.send(devices.iter().try_for_each(open).map_err(|error| error.to_string())));
    answered.recv_timeout(PROBE_TIMEOUT).map_err(|_| "opening its device file hangs".to_owned())?
}

/// Runs a command for at most [`PROBE_TIMEOUT`]. Returns what it printed, or why it failed.
pub(super) fn run_with_timeout(command: &mut Command) -> Result<String, String> {
    let name = command.get_program().to_string_lossy().into_owned();
    match capture_output(command) {
        Err(error) => Err(format!("cannot run {name}: {error}")),
        Ok(None) => Err(format!("{name} gave no answer in {} s", PROBE_TIMEOUT.as_secs())),
        Ok(Some((status, printed))) if status.success() => Ok(printed),
        Ok(Some((status, printed))) => {
            let last_line = printed.lines().last().map_or_else(|| status.to_string(), str::to_owned);
            Err(format!("{name} failed: {last_line}"))
        }
    }
}

/// The exit status of a command, and its stdout and stderr together. `None` if it timed out.
fn capture_output(command: &mut Command) -> io::Result<Option<(ExitStatus, String)>> {
    let mut log = tempfile::tempfile()?;
    let started = Instant::now();
    let mut child =
        command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0).spawn()?;
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if started.elapsed() < PROBE_TIMEOUT => std::thread::sleep(Duration::from_millis(5)),
            None => {
                // The child is not waited for: not even this signal ends a process that is stuck in a driver.
                killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL).ok();
                return Ok(None);
            }
        }
    };
    let mut printed = Vec::new();
    log.rewind()?;
    log.take(1 << 20).read_to_end(&mut printed)?;
    Ok(Some((status, String::from_utf8_lossy(&printed).trim().to_owned())))
}
