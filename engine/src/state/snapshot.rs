//! What one command line leaves for its next run, in place of a daemon.
//!
//! A snapshot is a [state file](super::file) with every observation of the disk, and what to say if they all still hold.
//! A build with nothing to do reads no further, and opens neither Starlark nor SQLite. Otherwise the observations show
//! which sources have changed, and so which of the [kept results](super::kept) still hold.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_cache::{Digest, FileTime, Key, Signature, Store, Tree};
use forge_sandbox::{Secrets, ViewPath};
use serde::{Deserialize, Serialize};

use super::file::HEADER_LENGTH;
use super::{KeptResults, StateValue, load_state, read_state, write_state};
use crate::model::{Event, Problem, RealPath, Toolchain};
use crate::outputs::OutputFolder;
use crate::view::{KnownFiles, Observation, PathChange, PreviousBuild, THIS_PROCESSOR, Workspace, World};

const RESULTS_EXTENSION: &str = "results";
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

/// The content of a snapshot. The order of the fields is part of the format.
#[derive(Serialize, Deserialize)]
struct Saved {
    /// Those of the sources and the toolchain, and then those of `forge-out`.
    observations: Vec<Observation>,
    /// Where those of `forge-out` start.
    first_output: usize,
    replay: Option<Replay>,
    /// A hash of the processor, if a key of the build depended on it.
    processor: Option<Key>,
    /// The digest of the log of kept results that rests on these observations.
    results: Option<Digest>,
}

impl StateValue for Saved {
    fn read(path: &Path) -> Option<Self> {
        read_state(path)
    }
}

/// What the last run of a command saw, together with the state of those paths now.
pub struct Snapshot {
    saved: Saved,
    /// What `stat` says of each observation's path, as of the loading.
    current_signatures: Vec<Option<Signature>>,
    loaded_at: FileTime,
    path: PathBuf,
}

impl Snapshot {
    /// `command` must cover all that decides the build and is not read through the [`crate::Disk`].
    pub fn load(store: &Store, command: &Key) -> Option<Self> {
        let path = store.snapshot_path(command);
        let saved: Saved = load_state(&path)?;
        let loaded_at = FileTime::now();
        let current_signatures = stat_all(&saved.observations);
        Some(Self { saved, current_signatures, loaded_at, path })
    }

    /// The last run's outcome, if nothing that it saw has changed.
    pub fn take_replay(&mut self) -> Option<Replay> {
        let is_same_processor = self.saved.processor.is_none_or(|processor| processor == Key::of(&*THIS_PROCESSOR));
        let replay = self.saved.replay.take()?;
        let mut observations = self.saved.observations.iter().zip(&self.current_signatures);
        let all_hold = observations.all(|(observation, now)| observation.still_holds(*now));
        if all_hold && is_same_processor { Some(replay) } else { None }
    }

    /// Writes the snapshot of `command`. `replay` is left out if the build has called [`World::forbid_replay`].
    pub fn save(
        command: &Key,
        world: &World,
        kept: &mut KeptResults,
        outputs: &OutputFolder,
        replay: Option<Replay>,
        secrets: &Secrets,
    ) -> Result<(), Problem> {
        let store = &*world.store;
        let path = store.snapshot_path(command);
        store.keep_uses(command)?;
        // A build that has failed may not have come to every result that the next one needs.
        if replay.is_some() {
            kept.forget_the_unused();
        }
        // Each result rests on what one disk has seen, and only the last disk's observations are saved.
        let mut may_keep = world.generation().number == 0;
        let mut observations = world.disk().observations();
        for observation in &mut observations {
            may_keep &= !observation.hide_secret_names(secrets);
        }
        let results = if may_keep { kept.save(store, &path.with_extension(RESULTS_EXTENSION))? } else { None };

        let first_output = observations.len();
        observations.extend(outputs.observations());
        let replay = if world.can_replay() { replay } else { None };
        let saved = Saved { observations, first_output, replay, processor: world.processor_if_used(), results };
        write_state(store, &path, &saved)
    }

    /// Gives a world that starts from what this snapshot knows, so that it need not `stat` or hash those files again.
    ///
    /// The kept results come with it only if the build `may_use` them, and all that has changed is the content of some
    /// sources. The answers to other questions can depend on paths that no footprint names, such as the target of a link.
    pub fn resume(
        self,
        store: Arc<Store>,
        workspace: Workspace,
        may_use: bool,
    ) -> Result<(Arc<World>, KeptResults), Problem> {
        let Saved { observations, first_output, results, .. } = self.saved;
        // The loop ignores changes under a `.git`, which would be all of them if the workspace were under one.
        let mut results = results.filter(|_| may_use && !is_in_a_repository(&workspace.root));
        let mut known = KnownFiles::default();
        let mut inherited = Vec::with_capacity(observations.len());
        let mut edited = Vec::new();
        for (position, (mut observation, now)) in observations.into_iter().zip(self.current_signatures).enumerate() {
            let change = now.map_or(PathChange::Other, |now| observation.bring_up_to_date(now));
            let path = observation.path();
            let is_an_output = position >= first_output;
            if !is_an_output && change != PathChange::None && !is_in_a_repository(path) {
                match path.under(&workspace.root) {
                    Some(source) if change == PathChange::Content => edited.push(ViewPath::sources().join(source)),
                    _ => {
                        tracing::debug!(%path, "no kept result is used, since this has changed");
                        results = None;
                    }
                }
            }
            if !is_an_output && change != PathChange::Other && !is_in_a_repository(path) {
                inherited.push(observation);
            } else if now.is_some() {
                known.extend([observation.into_known_file()]);
            }
        }
        if results.is_none() {
            known.extend(inherited.drain(..).map(Observation::into_known_file));
        }
        let world = World::after(PreviousBuild { known, checked_at: self.loaded_at }, store, workspace);
        let path = self.path.with_extension(RESULTS_EXTENSION);
        std::thread::scope(|scope| {
            let kept = scope.spawn(|| KeptResults::load(&path, results?, &edited));
            world.disk().inherit(inherited)?;
            let kept = kept.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
            Ok((world, kept.unwrap_or_default()))
        })
    }

    /// The world that the last run has ended with, for a build that has been replayed.
    pub fn into_world(mut self, store: Arc<Store>, workspace: Workspace) -> Result<Arc<World>, Problem> {
        let world = World::new(store, workspace);
        self.saved.observations.truncate(self.saved.first_output);
        world.disk().inherit(self.saved.observations)?;
        Ok(world)
    }
}

/// No kept result has asked Git, so a commit leaves them all valid.
fn is_in_a_repository(path: &ViewPath) -> bool {
    path.as_bytes().split(|byte| *byte == b'/').any(|name| name == b".git")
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

/// `None` if its path leads elsewhere, as when something has been mounted over it.
fn working_folder() -> Option<RealPath> {
    let path = std::env::current_dir().ok()?;
    let identity = |path: &Path| path.metadata().ok().map(|folder| (folder.dev(), folder.ino()));
    (identity(&path)? == identity(Path::new("."))?).then(|| RealPath::from(path.as_path()))
}

fn stat_chunk(observations: &[Observation], signatures: &mut [Option<Signature>]) {
    let working_folder = working_folder();
    for (observation, signature) in observations.iter().zip(signatures) {
        *signature = observation.current_signature(working_folder.as_ref());
    }
}

/// For `scripts/fuzz`. Parses `bytes` as a snapshot, and as a log of results. The hash is not checked, since no generated
/// input would get past that check.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8]) {
    drop(postcard::from_bytes::<Saved>(bytes.get(HEADER_LENGTH..).unwrap_or_default()));
    drop(KeptResults::parse(bytes.to_vec()).and_then(|kept| kept.without_readers_of(&[])));
}
