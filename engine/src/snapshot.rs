//! What one command line leaves for its next run, in place of a daemon.
//!
//! Format 1 is two files, each the line `forge snapshot 1`, a BLAKE3 hash, and postcard bytes.
//!
//! 1. Every observation of the disk, and what to say if they all still hold. A build with nothing to do reads no
//!    further, and opens neither Starlark nor SQLite.
//! 2. In `.hits`, each action's footprint and result, so that only the actions that an edit touches go to the index.
//!
//! A snapshot is never needed: a file that cannot be read is ignored, and replaced.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::Duration;

use bstr::BString;
use forge_cache::{FileTime, Function, Key, Signature, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::{Known, Observation};
use crate::keys::PROCESSOR;
use crate::results::Memory;
use crate::{Event, OutputFolder, Problem, RealPath, Results, Secrets, Toolchain, World};

const MAGIC: &[u8; 17] = b"forge snapshot 1\n";
const HITS: &str = "hits";
/// Fewer are not worth a thread.
const OBSERVATIONS_OF_A_THREAD: usize = 500;

/// All that a successful command would say and do again.
#[derive(Serialize, Deserialize)]
pub struct Replay {
    pub events: Vec<Event>,
    pub program: Option<Program>,
}

/// What `forge run` starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    /// Among the outputs, or in the toolchain.
    pub path: BString,
    pub toolchain: Toolchain,
    /// What the program, which is then a shell, is to do.
    pub effect: Option<SideEffect>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct SideEffect {
    pub script: String,
    pub environment: BTreeMap<String, String>,
    /// The names of variables. Their values are never anywhere but in the environment.
    pub secrets: Vec<String>,
    pub timeout: Option<Duration>,
}

#[derive(Serialize, Deserialize)]
struct Front {
    observations: Vec<Observation>,
    replay: Option<Replay>,
    /// If a key of the build held it.
    processor: Option<Key>,
    notes: Vec<BString>,
}

pub struct Snapshot {
    front: Front,
    /// What `stat` says of each observation's path, as of the loading.
    now: Vec<Option<Signature>>,
    loaded_at: FileTime,
    path: PathBuf,
}

impl Snapshot {
    /// `command` must cover all that decides the build and is not read through the [`crate::Disk`].
    pub fn load(store: &Store, command: &Key) -> Option<Self> {
        let path = store.snapshot_path(command);
        let front: Front = read(&path)?;
        let loaded_at = FileTime::now();
        let (all, mut now) = (&front.observations, vec![None; front.observations.len()]);
        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let share = if all.len() < 2 * OBSERVATIONS_OF_A_THREAD { all.len() } else { all.len().div_ceil(cores()) };
        let share = share.max(OBSERVATIONS_OF_A_THREAD);
        let look =
            |(some, now): (&[Observation], &mut [_])| some.iter().zip(now).for_each(|(it, now)| *now = it.look());
        std::thread::scope(|scope| {
            let mut shares = all.chunks(share).zip(now.chunks_mut(share));
            let own = shares.next();
            shares.for_each(|other| _ = scope.spawn(move || look(other)));
            own.into_iter().for_each(look);
        });
        Some(Self { front, now, loaded_at, path })
    }

    /// The last run's outcome, if nothing that it saw has changed.
    pub fn take_replay(&mut self) -> Option<Replay> {
        let all_hold = |_: &_| self.front.observations.iter().zip(&self.now).all(|(it, now)| it.still_holds(*now));
        let is_same_processor = self.front.processor.is_none_or(|processor| processor == *PROCESSOR);
        self.front.replay.take().filter(all_hold).filter(|_| is_same_processor)
    }

    pub fn save(
        command: &Key,
        world: &World,
        results: &Results,
        outputs: &OutputFolder,
        replay: Option<Replay>,
        secrets: &Secrets,
    ) -> Result<(), Problem> {
        let (store, path) = (&*world.store, world.store.snapshot_path(command));
        store.keep_uses(command)?;
        results.memory(replay.is_some()).map(|hits| write(store, &path.with_extension(HITS), &hits)).transpose()?;
        let mut observations = world.disk().observations();
        for observation in &mut observations {
            observation.hide_secret_names(secrets);
        }
        observations.extend(outputs.observations());
        let (replay, notes) = (replay.filter(|_| world.is_repeatable()), world.notes.lock().clone());
        write(store, &path, &Front { observations, replay, processor: world.processor_if_used(), notes })
    }

    pub(crate) fn loaded_at(&self) -> FileTime {
        self.loaded_at
    }

    pub(crate) fn known(&self) -> Known {
        self.front.observations.iter().zip(&self.now).filter_map(|(it, now)| Some(it.known((*now)?))).collect()
    }

    pub(crate) fn notes(&self) -> Vec<BString> {
        self.front.notes.clone()
    }

    pub(crate) fn changed_paths(&self) -> impl Iterator<Item = &RealPath> {
        self.front.observations.iter().zip(&self.now).filter_map(|(it, now)| it.path_if_changed(*now))
    }

    pub(crate) fn memory(&self) -> Option<Memory> {
        read(&self.path.with_extension(HITS))
    }
}

fn write(store: &Store, path: &Path, value: &impl Serialize) -> Result<(), Problem> {
    let body = postcard::to_stdvec(value).map_err(std::io::Error::other)?;
    Ok(store.write_atomically(path, &framed(&body))?)
}

fn framed(body: &[u8]) -> Vec<u8> {
    [MAGIC.as_slice(), &Function::Blake3.digest(body).hash.0, body].concat()
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = std::fs::read(path).ok()?;
    let (hash, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    (Function::Blake3.digest(body).hash.0 == *hash).then(|| postcard::from_bytes(body).ok())?
}

/// For `scripts/fuzz`. The bytes are a file of a snapshot, and its hash is not checked, or nothing would get past that.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let body = bytes.get(framed(b"").len()..).unwrap_or_default();
    drop((postcard::from_bytes::<Front>(body), postcard::from_bytes::<Memory>(body)));
}
