//! Probes a card, and sets a sick one aside: for good in this process, and for a while in all others.

use std::io::{Read, Seek, Write};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::{OnceLock, mpsc};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use parking_lot::Mutex;

use super::card::{Card, Vendor};
use super::lease::Ledger;
use super::{amd, nvidia};

/// A call into a hung driver may never return.
const PATIENCE: Duration = Duration::from_secs(60);
/// A card that has reset itself comes back without anyone's help.
const QUARANTINE: Duration = Duration::from_secs(600);

#[derive(Default)]
pub(super) struct Health {
    is_probed: Mutex<bool>,
    sickness: OnceLock<String>,
}

fn mark_of(card: &Card) -> String {
    format!("{}.1.sick", card.name)
}

impl Health {
    /// What this process or another has found, without probing.
    pub fn known_sickness(&self, card: &Card, ledger: &Ledger) -> Option<String> {
        let mark = ledger.0.join(mark_of(card));
        let age = || {
            mark.symlink_metadata()
                .ok()
                .filter(std::fs::Metadata::is_file)?
                .modified()
                .ok()
                .map(|time| time.elapsed().unwrap_or_default())
        };
        let marked =
            || age().filter(|age| *age < QUARANTINE).map(|_| std::fs::read_to_string(&mark).unwrap_or_default());
        self.sickness.get().cloned().or_else(marked)
    }

    pub fn check(&self, card: &Card, ledger: &Ledger, own_probe: &[String], after_trouble: bool) -> Result<(), String> {
        let mut is_probed = self.is_probed.lock();
        if let Some(sickness) = self.known_sickness(card, ledger) {
            return Err(self.sickness.get_or_init(|| sickness).clone());
        } else if std::mem::replace(&mut *is_probed, true) && !after_trouble {
            return Ok(());
        }
        let Err(why) = probe(card).and_then(|()| run_own_probe(card, own_probe)) else { return Ok(()) };
        let sickness =
            self.sickness.get_or_init(|| format!("the GPU {} ({}) is set aside: {why}", card.name, card.architecture));
        // Without the mark, other processes only have to find out for themselves.
        ledger
            .open(&mark_of(card))
            .and_then(|mut mark| mark.set_len(0).and_then(|()| mark.write_all(sickness.as_bytes())))
            .ok();
        Err(sickness.clone())
    }
}

fn probe(card: &Card) -> Result<(), String> {
    open_briefly(card.devices.clone())?;
    match &card.vendor {
        Vendor::Nvidia { bus, .. } => nvidia::query(bus, "memory.used,temperature.gpu,utilization.gpu").map(drop),
        Vendor::Amd { node, pci_config, .. } => {
            amd::properties(node).ok_or("the driver no longer lists it")?;
            let mut vendor = [0; 2];
            match std::fs::File::open(pci_config).and_then(|mut config| config.read_exact(&mut vendor)) {
                Ok(()) if vendor == [0xff; 2] => Err("it does not answer on the PCI bus".into()),
                // A partition of a card is no PCI device.
                _ => Ok(()),
            }
        }
    }
}

fn run_own_probe(card: &Card, words: &[String]) -> Result<(), String> {
    let [program, arguments @ ..] = words else { return Ok(()) };
    let mut command = Command::new(program);
    match &card.vendor {
        Vendor::Amd { position, .. } => command.env("ROCR_VISIBLE_DEVICES", position.to_string()),
        Vendor::Nvidia { uuid, .. } => command.env("CUDA_VISIBLE_DEVICES", uuid),
    };
    run_briefly(command.args(arguments).env("FORGE_GPU", &card.name)).map(drop)
}

fn open_briefly(devices: Vec<PathBuf>) -> Result<(), String> {
    let (answer, answered) = mpsc::channel();
    let open = |device: &PathBuf| fs_err::OpenOptions::new().read(true).write(true).open(device).map(drop);
    std::thread::spawn(move || answer.send(devices.iter().try_for_each(open).map_err(|error| error.to_string())));
    answered.recv_timeout(PATIENCE).map_err(|_| "opening its device file hangs".to_owned())?
}

/// What the command printed, or why it failed.
pub(super) fn run_briefly(command: &mut Command) -> Result<String, String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let mut run = || -> std::io::Result<Result<String, String>> {
        let (mut log, mut printed, started) = (tempfile::tempfile()?, Vec::new(), Instant::now());
        let mut child =
            command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?).process_group(0).spawn()?;
        let status = loop {
            match child.try_wait()? {
                Some(status) => break status,
                None if started.elapsed() < PATIENCE => std::thread::sleep(Duration::from_millis(5)),
                None => {
                    // It is not waited for: not even this signal ends a process that is stuck in a driver.
                    killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL).ok();
                    return Ok(Err(format!("{name} gave no answer in {} s", PATIENCE.as_secs())));
                }
            }
        };
        log.rewind().and_then(|()| log.take(1 << 20).read_to_end(&mut printed))?;
        let printed = String::from_utf8_lossy(&printed).trim().to_owned();
        let last_words = printed.lines().last().map_or_else(|| status.to_string(), str::to_owned);
        Ok(if status.success() { Ok(printed) } else { Err(format!("{name} failed: {last_words}")) })
    };
    run().unwrap_or_else(|error| Err(format!("cannot run {name}: {error}")))
}
