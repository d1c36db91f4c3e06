//! forge's runner: on a farm's worker it sandboxes one command, as forge would at home.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use bstr::BString;
use forge_cache::{Entry, FIXED_TIME, Key, Root, Store, escape_name, unescape_name};
use forge_sandbox::{Choice, Content, Error, Exit, Item, Kind, View, ViewPath};

use super::order::{FILES, ORDER, OUTPUTS, Order, REPORT, ROOT, Ran, Report, Setback, TOOLCHAIN, VIEW, decode, encode};
use crate::{DeviceRequest, JOBS_VARIABLE, Lease, memory_kills};

const LEASE_INTERVAL: Duration = Duration::from_millis(100);

type DeviceOf<'a> = dyn Fn(&[u8]) -> Option<Arc<dyn DeviceRequest>> + 'a;

pub struct Worker<'a> {
    pub host: String,
    pub sandbox: Choice,
    /// Where runners keep what they need while they run. Each clears away what killed ones have left.
    pub scratch: PathBuf,
    /// From [`crate::DeviceOrder::description`].
    pub device_of: &'a DeviceOf<'a>,
    pub stop: &'a AtomicBool,
}

impl From<Error> for Setback {
    fn from(error: Error) -> Self {
        match error {
            Error::Unavailable { cause, .. } => Self::CannotSandbox(cause),
            Error::TooDeep(path) => Self::TooDeep(path),
            other => Self::Fault(other.to_string()),
        }
    }
}

fn fault(error: impl ToString) -> Setback {
    Setback::Fault(error.to_string())
}

impl Worker<'_> {
    /// Carries out the order in the working folder. Whatever the command does, that is no error.
    pub fn serve(&self) -> io::Result<()> {
        fs_err::create_dir_all(OUTPUTS)?;
        let result = self.carry_out(decode(&fs_err::read(ORDER)?)?);
        fs_err::write(REPORT, encode(&Report { host: self.host.clone(), result })?)
    }

    fn carry_out(&self, order: Order) -> Result<Ran, Setback> {
        let Order { function, mut command, toolchain, links, device, wants_every_core } = order;
        let shared = Store::open(&self.scratch, function).map_err(fault)?;
        let folder = shared.scratch().map_err(fault)?;
        let store = Store::open(folder.path(), function).map_err(fault)?;
        let root = fs_err::read(Path::new(TOOLCHAIN).join(ROOT)).and_then(|bytes| decode(&bytes)).map_err(fault)?;
        let view = Arc::new(Delivered { root, links: links.into_iter().collect() });

        toolchain.furnish(&mut command, &store).map_err(fault)?;
        let lease = device.map(|description| self.lease(&description)).transpose()?;
        lease.iter().for_each(|lease| lease.equip(&mut command));
        if wants_every_core {
            command
                .environment
                .insert(JOBS_VARIABLE.into(), thread::available_parallelism().map_err(fault)?.to_string());
        }
        let kills_before = memory_kills::count();
        let mut run = self.sandbox.sandbox().run(&command, view, &store, self.stop)?;
        // A dying card gives wrong numbers as often as it gives a crash or a hang.
        if let Some(lease) = lease.as_ref().filter(|_| run.exit != Exit::SUCCESS) {
            lease.check_health(true).map_err(Setback::SickDevice)?;
        }
        run.memory_ran_out = memory_kills::count() != kills_before;
        // The toolchain is pinned, and is observed only because it is served like the rest.
        run.footprint.retain(|question| question.path.under_forge().is_some());
        for blob in run.layer.written.blobs() {
            let mut output = fs_err::File::create(Path::new(OUTPUTS).join(blob.hash.to_string())).map_err(fault)?;
            io::copy(&mut store.open_blob(blob).map_err(fault)?, output.file_mut()).map_err(fault)?;
        }
        Ok(Ran { run, card: lease.map(|lease| lease.identity()) })
    }

    /// Other runners on this machine may hold its cards.
    fn lease(&self, description: &[u8]) -> Result<Box<dyn Lease>, Setback> {
        let device = (self.device_of)(description).ok_or_else(|| fault("the order names no device"))?;
        while !self.stop.load(Ordering::Relaxed) {
            match device.try_lease().map_err(|it| Setback::NoDevice(it.message, it.hints.join("; ")))? {
                Some(lease) if lease.check_health(false).is_ok() => return Ok(lease),
                _ => thread::sleep(LEASE_INTERVAL),
            }
        }
        Err(Error::Stopped.into())
    }
}

/// The view that was sent. Its files lie as the worker has staged them, with any times and modes.
struct Delivered {
    root: Root,
    links: BTreeMap<ViewPath, BString>,
}

fn staged(path: &ViewPath) -> PathBuf {
    match path.under_forge() {
        Some(relative) => Path::new(VIEW).join(escape_name(relative)),
        None => Path::new(TOOLCHAIN).join(FILES).join(escape_name(&path.as_bytes()[1..])),
    }
}

impl View for Delivered {
    fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error> {
        if path.is_root() {
            return Ok(Some(Item::Folder));
        } else if path.under_forge().is_none() {
            let relative = &path.as_bytes()[1..];
            return Ok(self.root.tree().get(relative).cloned().map(|entry| match entry {
                Entry::Folder => Item::Folder,
                Entry::Link(target) => Item::Link(target),
                Entry::File { digest, executable } => {
                    Item::File { executable, size: digest.size, modified: self.root.time_of(relative) }
                }
            }));
        } else if let Some(target) = self.links.get(path) {
            return Ok(Some(Item::Link(target.clone())));
        }
        use io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
        match fs_err::metadata(staged(path)) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename) => Ok(None),
            Err(error) => Err(error.into()),
            Ok(found) if found.is_dir() => Ok(Some(Item::Folder)),
            Ok(found) => {
                let executable = found.permissions().mode() & 0o111 != 0;
                Ok(Some(Item::File { executable, size: found.len(), modified: FIXED_TIME }))
            }
        }
    }

    fn open(&self, file: &ViewPath) -> Result<Content, Error> {
        Ok(Content::File(fs_err::File::open(staged(file))?.into()))
    }

    fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        let is_directly_inside = |path: &ViewPath| path.parent().as_ref() == Some(folder);
        let mut paths = Vec::from_iter(self.links.keys().filter(|path| is_directly_inside(path)).cloned());
        if folder.under_forge().is_none() {
            let inside = self.root.tree().inside(&folder.as_bytes()[1..]);
            paths.extend(inside.map(|(path, _)| ViewPath::new(path)).filter(is_directly_inside));
        } else {
            for entry in fs_err::read_dir(staged(folder))? {
                paths.push(folder.join(unescape_name(&entry?.file_name().to_string_lossy())));
            }
        }
        paths.sort_unstable();
        let entry = |path: &ViewPath| Ok(self.look_up(path)?.map(|item| (path.name().into(), item.kind())));
        paths.iter().filter_map(|path| entry(path).transpose()).collect()
    }

    fn toolchain_identity(&self) -> Key {
        Key::of(&())
    }

    fn lends(&self, _: &ViewPath) -> Result<bool, Error> {
        Ok(false)
    }
}
