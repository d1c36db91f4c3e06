//! The worker's end: forge's program, started by the farm, runs one command in a sandbox as it would on the client.

use std::collections::BTreeMap;
use std::io::ErrorKind::{InvalidFilename, NotADirectory, NotFound};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{io, thread};

use bstr::BString;
use forge_cache::{Entry, FIXED_NANOS, Key, Mode, NANOS, Root, Store};
use forge_engine::{
    DeviceRequest, JOBS_VARIABLE, Lease, count_memory_kills, grant_in_pinned_toolchain, time_from_path,
};
use forge_remote::{escape_name, unescape_name};
use forge_sandbox::{Choice, Content, Error, Exit, Item, Kind, Run, View, ViewPath};

use crate::protocol::{
    OUTPUTS, REQUEST, RESPONSE, Request, Response, TOOLCHAIN, TOOLCHAIN_FILES, TOOLCHAIN_ROOT, VIEW, WorkerError,
    WorkerRun, decode, encode,
};

const LEASE_INTERVAL: Duration = Duration::from_millis(100);

type DecodeDevice<'a> = dyn Fn(&[u8]) -> Option<Arc<dyn DeviceRequest>> + 'a;

pub struct Worker<'a> {
    pub host: String,
    pub sandbox: Choice,
    /// Where workers keep what they need while they run. Each clears away what killed ones have left.
    pub scratch: PathBuf,
    /// Makes a request for this machine's devices from a [`forge_engine::RemoteDeviceRequest::description`].
    pub decode_device: &'a DecodeDevice<'a>,
    pub stop: &'a AtomicBool,
}

impl From<Error> for WorkerError {
    fn from(error: Error) -> Self {
        match error {
            Error::Unavailable { cause, .. } => Self::CannotSandbox(cause),
            Error::TooDeep(path) => Self::TooDeep(path),
            other => Self::Other(other.to_string()),
        }
    }
}

fn other(error: impl ToString) -> WorkerError {
    WorkerError::Other(error.to_string())
}

impl Worker<'_> {
    /// Runs the request in the working folder, and writes the response. A command that fails is no error here.
    pub fn serve(&self) -> io::Result<()> {
        fs_err::create_dir_all(OUTPUTS)?;
        let result = self.run(decode(&fs_err::read(REQUEST)?)?);
        fs_err::write(RESPONSE, encode(&Response { host: self.host.clone(), result })?)
    }

    fn run(&self, request: Request) -> Result<WorkerRun, WorkerError> {
        let Request { function, mut command, toolchain, links, modes, times, device, wants_every_core } = request;
        // A store of this run's own, in a scratch folder that goes away with it.
        let shared_store = Store::open(&self.scratch, function).map_err(other)?;
        let scratch = shared_store.scratch().map_err(other)?;
        let store = Store::open(scratch.path(), function).map_err(other)?;
        let root = fs_err::read(Path::new(TOOLCHAIN).join(TOOLCHAIN_ROOT)).map_err(other)?;
        let view = Arc::new(StagedView {
            root: decode(&root).map_err(other)?,
            links: links.into_iter().collect(),
            modes: modes.into_iter().collect(),
            times: times.into_iter().collect(),
        });

        toolchain.add_mounts(&mut command, &store).map_err(other)?;
        let lease = device.map(|description| self.wait_for_device(&description)).transpose()?;
        let mut asked_for_the_device = Vec::new();
        if let Some(lease) = &lease {
            asked_for_the_device = grant_in_pinned_toolchain(&**lease, &mut command, &*view)?;
        }
        if wants_every_core {
            let cores = thread::available_parallelism().map_err(other)?;
            command.environment.insert(JOBS_VARIABLE.into(), cores.to_string());
        }

        let kills_before = count_memory_kills();
        let mut run = self.sandbox.sandbox().run(&command, view, &store, self.stop)?;
        // A dying card gives wrong numbers as often as it gives a crash or a hang.
        if let Some(lease) = &lease
            && run.exit != Exit::SUCCESS
        {
            lease.check_health(true).map_err(WorkerError::SickDevice)?;
        }
        run.memory_ran_out = count_memory_kills() != kills_before;
        run.processor.remote_model = Some(*forge_sandbox::PROCESSOR_MODEL);
        run.footprint.extend(asked_for_the_device);
        write_outputs(&run, &store)?;
        Ok(WorkerRun { run, device: lease.map(|lease| lease.identity()) })
    }

    /// Other runs on this worker may hold its devices.
    fn wait_for_device(&self, description: &[u8]) -> Result<Box<dyn Lease>, WorkerError> {
        let device = (self.decode_device)(description).ok_or_else(|| other("the request names no device"))?;
        while !self.stop.load(Ordering::Relaxed) {
            match device.try_lease() {
                Ok(Some(lease)) if lease.check_health(false).is_ok() => return Ok(lease),
                Ok(_) => thread::sleep(LEASE_INTERVAL),
                Err(problem) => {
                    return Err(WorkerError::NoDevice { why: problem.message, hint: problem.hints.join("; ") });
                }
            }
        }
        Err(Error::Stopped.into())
    }
}

fn write_outputs(run: &Run, store: &Store) -> Result<(), WorkerError> {
    for blob in run.layer.written.blobs() {
        let mut output = fs_err::File::create(Path::new(OUTPUTS).join(blob.hash.to_string())).map_err(other)?;
        io::copy(&mut store.open_blob(blob).map_err(other)?, output.file_mut()).map_err(other)?;
    }
    Ok(())
}

/// The view that was sent. Its files lie as the worker has staged them, with any times and modes.
struct StagedView {
    root: Root,
    links: BTreeMap<ViewPath, BString>,
    modes: BTreeMap<ViewPath, Mode>,
    times: BTreeMap<ViewPath, i64>,
}

/// Where in the working folder the farm has put a path of the view.
fn staged(path: &ViewPath) -> PathBuf {
    match path.under_forge() {
        Some(relative) => Path::new(VIEW).join(escape_name(relative)),
        None => Path::new(TOOLCHAIN).join(TOOLCHAIN_FILES).join(escape_name(&path.as_bytes()[1..])),
    }
}

impl View for StagedView {
    fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error> {
        if path.is_root() {
            return Ok(Some(Item::Folder(Mode::FOLDER)));
        } else if path.under_forge().is_none() {
            let relative = &path.as_bytes()[1..];
            return Ok(self.root.tree().get(relative).cloned().map(|entry| match entry {
                Entry::Folder(_) => Item::Folder(Mode::FOLDER),
                Entry::Link(target) => Item::Link(target),
                Entry::File { digest, mode } => {
                    Item::File { mode: Mode::usual(mode.is_executable()), size: digest.size }
                }
            }));
        } else if let Some(target) = self.links.get(path) {
            return Ok(Some(Item::Link(target.clone())));
        }
        let mode = |usual| self.modes.get(path).copied().unwrap_or(usual);
        match fs_err::metadata(staged(path)) {
            Err(error) if matches!(error.kind(), NotFound | NotADirectory | InvalidFilename) => Ok(None),
            Err(error) => Err(error.into()),
            Ok(found) if found.is_dir() => Ok(Some(Item::Folder(mode(Mode::FOLDER)))),
            Ok(found) => {
                let executable = found.permissions().mode() & 0o111 != 0;
                Ok(Some(Item::File { mode: mode(Mode::usual(executable)), size: found.len() }))
            }
        }
    }

    fn modified(&self, file: &ViewPath) -> Result<i64, Error> {
        if file.under_forge().is_none() {
            return Ok(self.root.time_of(&file.as_bytes()[1..]).cast_signed().saturating_mul(NANOS));
        }
        Ok(self.times.get(file).copied().unwrap_or_else(|| time_from_path(file)))
    }

    fn folder_modified(&self, folder: &ViewPath) -> i64 {
        self.times.get(folder).copied().unwrap_or(FIXED_NANOS)
    }

    fn open(&self, file: &ViewPath) -> Result<Content, Error> {
        Ok(Content::File(fs_err::File::open(staged(file))?.into()))
    }

    fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        let is_directly_inside = |path: &ViewPath| path.parent().as_ref() == Some(folder);
        let mut paths = Vec::from_iter(self.links.keys().filter(|path| is_directly_inside(path)).cloned());
        if folder.under_forge().is_none() {
            paths.extend(self.root.tree().children(&folder.as_bytes()[1..]).iter().map(|(name, _)| folder.join(name)));
        } else {
            for entry in fs_err::read_dir(staged(folder))? {
                paths.push(folder.join(unescape_name(&entry?.file_name().to_string_lossy())));
            }
        }
        paths.sort_unstable();
        let mut entries = Vec::new();
        for path in paths {
            if let Some(item) = self.look_up(&path)? {
                entries.push((path.name().into(), item.kind()));
            }
        }
        Ok(entries)
    }

    fn toolchain_identity(&self) -> Key {
        Key::of(&())
    }

    fn may_mount_from_host(&self, _: &ViewPath) -> Result<bool, Error> {
        Ok(false)
    }
}
