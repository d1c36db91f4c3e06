//! Probes a card, and quarantines one that fails: for good in this process, and for a while in all others.
//!
//! Other processes learn of it from the file `NAME.1.sick` in the folder of the leases, which holds the reason.

use std::io::{self, Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::card::{Card, Vendor};
use super::lease::Ledger;
use super::{amd, nvidia, visible};

/// How long a probe may take. A call into a hung driver may never return.
const PROBE_TIMEOUT: Duration = Duration::from_secs(60);
/// For how long other processes avoid a card that has failed. It ends by itself, since a card may reset itself and come
/// back without anyone's help.
const QUARANTINE: Duration = Duration::from_secs(600);

/// How often a device file that all cards share is tried while it refuses.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// What this process knows about the health of one card.
#[derive(Default)]
pub(super) struct Health {
    is_probed: Mutex<bool>,
    /// Why the card is quarantined, if it is.
    failure: OnceLock<String>,
    /// Why this process cannot open the card, which says nothing against the card.
    obstacle: OnceLock<String>,
}

/// Why a probe has failed.
enum Trouble {
    Sick(String),
    /// See [`Health::obstacle`].
    Obstacle(String),
}

/// The name of the file that tells other processes that `card` is quarantined.
fn mark_of(card: &Card) -> String {
    format!("{}.1.sick", card.name)
}

impl Health {
    /// Why the card is quarantined, by this process or another. It does not probe the card.
    pub fn known_failure(&self, card: &Card, ledger: &Ledger) -> Option<String> {
        if let Some(failure) = self.failure.get().or(self.obstacle.get()) {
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

    pub fn is_out_of_reach(&self) -> bool {
        self.obstacle.get().is_some()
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
            return Err(if self.is_out_of_reach() { failure } else { self.failure.get_or_init(|| failure).clone() });
        }
        if *is_probed && !after_trouble {
            return Ok(());
        }
        *is_probed = true;
        let why = match examine(card, user_probe) {
            Ok(true) if after_trouble => return Err("the GPU's driver was resetting a card".into()),
            Ok(_) => return Ok(()),
            Err(Trouble::Obstacle(why)) => return Err(self.obstacle.get_or_init(|| why).clone()),
            Err(Trouble::Sick(why)) => why,
        };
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

/// Runs all probes. Says whether the driver has kept it waiting, as it does all its users while one card resets.
fn examine(card: &Card, user_probe: &[String]) -> Result<bool, Trouble> {
    let mut has_waited = wait_for_shared_devices(card)?;
    if let Err(error) = open_with_timeout(&card.devices[0]) {
        let is_denied = error.kind() == io::ErrorKind::PermissionDenied;
        return Err(if is_denied { Trouble::Obstacle } else { Trouble::Sick }(error.to_string()));
    }
    let probes = || probe(card).and_then(|()| run_user_probe(card, user_probe));
    let mut outcome = probes();
    // Another card's reset may have begun meanwhile.
    if outcome.is_err() && wait_for_shared_devices(card)? {
        has_waited = true;
        outcome = probes();
    }
    outcome.map(|()| has_waited).map_err(Trouble::Sick)
}

/// Opens the device files that `card` shares with the others, and says whether it had to wait for that.
fn wait_for_shared_devices(card: &Card) -> Result<bool, Trouble> {
    let started = Instant::now();
    let mut has_waited = false;
    while let Err(error) = card.devices[1..].iter().try_for_each(|device| open_with_timeout(device)) {
        if error.kind() == io::ErrorKind::PermissionDenied || started.elapsed() >= PROBE_TIMEOUT {
            return Err(Trouble::Obstacle(error.to_string()));
        }
        has_waited = true;
        std::thread::sleep(RETRY_INTERVAL);
    }
    Ok(has_waited)
}

/// The built-in health check: the card's driver still reaches it.
fn probe(card: &Card) -> Result<(), String> {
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
    for name in visible::VARIABLES {
        command.env_remove(name);
    }
    match &card.vendor {
        Vendor::Amd { position, .. } => command.env("ROCR_VISIBLE_DEVICES", position.to_string()),
        Vendor::Nvidia { uuid, .. } => command.env("CUDA_VISIBLE_DEVICES", uuid),
    };
    run_with_timeout(command.args(arguments).env("FORGE_GPU", &card.name)).map(drop)
}

/// Opens a device file on another thread, which is left behind if the driver hangs.
fn open_with_timeout(device: &Path) -> io::Result<()> {
    let (answer, answered) = mpsc::channel();
    let path = device.to_owned();
    std::thread::spawn(move || answer.send(fs_err::OpenOptions::new().read(true).write(true).open(path).map(drop)));
    answered.recv_timeout(PROBE_TIMEOUT).map_err(|_| io::Error::other(format!("opening {} hangs", device.display())))?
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
