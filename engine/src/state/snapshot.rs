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
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_cache::{DigestFunction, FileTime, Key, Signature, Store, Tree};
use forge_sandbox::Secrets;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::action_cache::{ActionCache, RecentHits};
use crate::model::{Event, Problem, Toolchain};
use crate::outputs::OutputFolder;
use crate::view::{KnownFiles, Observation, PreviousBuild, THIS_PROCESSOR, Workspace, World};

const MAGIC: &[u8; 17] = b"forge snapshot 1\n";
const HITS_EXTENSION: &str = "hits";
/// Checking fewer observations than this is not worth a thread.
const MIN_OBSERVATIONS_PER_THREAD: usize = 500;

/// All that a successful command would say and do again.
#[derive(Serialize, Deserialize)]
pub struct Replay {
    pub events: Vec<Event>,
    pub program: Option<Program>,
}

/// What `forge run` starts.
#[derive(Clone, Serialize, Deserialize)]
pub struct Program {
    /// The program's path, among the outputs or in the toolchain.
    pub path: BString,
    pub toolchain: Toolchain,
    /// The folder that the program is to see as `/forge`, if it was built to find its files there.
    pub forge_folder: Option<BString>,
    /// If this is set, the program is a shell, and this is the script that it runs.
    pub effect: Option<SideEffect>,
}

/// What `forge run` does in place of starting a program.
#[derive(Clone, Serialize, Deserialize)]
pub enum SideEffect {
    Script(Script),
    Push(Push),
}

/// A container image to publish.
#[derive(Clone, Serialize, Deserialize)]
pub struct Push {
    pub layout: Tree,
    pub repository: String,
    pub tags: Vec<String>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Script {
    pub script: String,
    pub environment: BTreeMap<String, String>,
    /// The names of the variables that hold secrets. Their values are never anywhere but in the environment.
    pub secrets: Vec<String>,
    pub timeout: Option<Duration>,
}

/// The content of a snapshot's first file. The order of the fields is part of the format.
#[derive(Serialize, Deserialize)]
struct MainFile {
    observations: Vec<Observation>,
    replay: Option<Replay>,
    /// A hash of the processor, if a key of the build depended on it.
    processor: Option<Key>,
    /// See [`World::notes`].
    notes: Vec<BString>,
}

/// What the last run of a command saw, together with the state of those paths now.
pub struct Snapshot {
    main_file: MainFile,
    /// What `stat` says of each observation's path, as of the loading.
    current_signatures: Vec<Option<Signature>>,
    loaded_at: FileTime,
    path: PathBuf,
}

impl Snapshot {
    /// `command` must cover all that decides the build and is not read through the [`crate::Disk`].
    pub fn load(store: &Store, command: &Key) -> Option<Self> {
        let path = store.snapshot_path(command);
        let main_file: MainFile = read(&path)?;
        let loaded_at = FileTime::now();
        let current_signatures = stat_all(&main_file.observations);
        Some(Self { main_file, current_signatures, loaded_at, path })
    }

    /// The last run's outcome, if nothing that it saw has changed.
    pub fn take_replay(&mut self) -> Option<Replay> {
        let is_same_processor = self.main_file.processor.is_none_or(|processor| processor == Key::of(&*THIS_PROCESSOR));
        let replay = self.main_file.replay.take()?;
        let all_hold = self.observations().all(|(observation, now)| observation.still_holds(now));
        if all_hold && is_same_processor { Some(replay) } else { None }
    }

    /// Each observation, with the current signature of its path.
    fn observations(&self) -> impl Iterator<Item = (&Observation, Option<Signature>)> {
        self.main_file.observations.iter().zip(self.current_signatures.iter().copied())
    }

    /// Writes the snapshot of `command`. `replay` is left out if the build has called [`World::forbid_replay`].
    pub fn save(
        command: &Key,
        world: &World,
        cache: &ActionCache,
        outputs: &OutputFolder,
        replay: Option<Replay>,
        secrets: &Secrets,
    ) -> Result<(), Problem> {
        let store = &*world.store;
        let path = store.snapshot_path(command);
        store.keep_uses(command)?;
        if let Some(hits) = cache.hits_to_save(replay.is_some()) {
            write(store, &path.with_extension(HITS_EXTENSION), &hits)?;
        }
        let mut observations = world.disk().observations();
        for observation in &mut observations {
            observation.hide_secret_names(secrets);
        }
        observations.extend(outputs.observations());
        let replay = if world.can_replay() { replay } else { None };
        let notes = world.notes.lock().clone();
        write(store, &path, &MainFile { observations, replay, processor: world.processor_if_used(), notes })
    }

    /// A world that starts from what this snapshot knows, so that it need not `stat` or hash those files again.
    pub fn world(&self, store: Arc<Store>, workspace: Workspace) -> Arc<World> {
        let mut known = KnownFiles::default();
        known.reserve(self.current_signatures.len());
        let mut changed = Vec::new();
        for (observation, now) in self.observations() {
            if let Some(now) = now {
                let (path, file) = observation.known_file(now);
                known.insert(path, file);
            }
            if let Some(path) = observation.path_if_changed(now) {
                changed.push(path.clone());
            }
        }
        let previous =
            PreviousBuild { known, changed, notes: self.main_file.notes.clone(), checked_at: self.loaded_at };
        World::after(previous, store, workspace)
    }

    pub fn recent_hits(&self) -> RecentHits {
        read(&self.path.with_extension(HITS_EXTENSION)).unwrap_or_default()
    }
}

/// The current signature of each observation's path. A long list is shared among the cores.
fn stat_all(observations: &[Observation]) -> Vec<Option<Signature>> {
    let chunk_size = observations_per_thread(observations.len());
    let mut signatures = vec![None; observations.len()];
    std::thread::scope(|scope| {
        let mut chunks = observations.chunks(chunk_size).zip(signatures.chunks_mut(chunk_size));
        // This thread takes the first chunk, so that a small snapshot starts no thread.
        let first = chunks.next();
        for (observations, signatures) in chunks {
            scope.spawn(move || stat_chunk(observations, signatures));
        }
        if let Some((observations, signatures)) = first {
            stat_chunk(observations, signatures);
        }
    });
    signatures
}

fn observations_per_thread(total: usize) -> usize {
    let threads = if total < 2 * MIN_OBSERVATIONS_PER_THREAD {
        1
    } else {
        std::thread::available_parallelism().map_or(1, usize::from)
    };
    total.div_ceil(threads).max(MIN_OBSERVATIONS_PER_THREAD)
}

fn stat_chunk(observations: &[Observation], signatures: &mut [Option<Signature>]) {
    for (observation, signature) in observations.iter().zip(signatures) {
        *signature = observation.current_signature();
    }
}

fn write(store: &Store, path: &Path, value: &impl Serialize) -> Result<(), Problem> {
    let body = postcard::to_stdvec(value).map_err(std::io::Error::other)?;
    Ok(store.write_atomically(path, &with_header(&body))?)
}

fn with_header(body: &[u8]) -> Vec<u8> {
    [MAGIC.as_slice(), &DigestFunction::Blake3.digest(body).hash.0, body].concat()
}

fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    let bytes = std::fs::read(path).ok()?;
    let (hash, body) = bytes.strip_prefix(MAGIC)?.split_first_chunk()?;
    if DigestFunction::Blake3.digest(body).hash.0 != *hash {
        return None;
    }
    postcard::from_bytes(body).ok()
}

/// For `scripts/fuzz`. Parses `bytes` as each file of a snapshot. The hash is not checked, since no generated input
/// would get past that check.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    let body = bytes.get(with_header(b"").len()..).unwrap_or_default();
    drop(postcard::from_bytes::<MainFile>(body));
    drop(postcard::from_bytes::<RecentHits>(body));
}
