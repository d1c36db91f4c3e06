//! What one command line leaves for its next run, in place of a daemon.
//!
//! Format 1 is the line `forge snapshot 1` and two sections, each a length, a BLAKE3 hash and postcard bytes.
//!
//! 1. Every observation of the disk, and what to say if they all still hold. A build with nothing to do reads no
//!    further, and opens neither Starlark nor SQLite.
//! 2. Each action's footprint and result, so that only the actions that an edit touches go to the index.
//!
//! A snapshot is never needed: one that cannot be read is ignored, and replaced.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use bstr::BString;
use forge_cache::{Function, Key, Store};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::disk::{KnownDigests, Observation};
use crate::results::Memory;
use crate::{Event, OutputFolder, Problem, Results, Toolchain, World};

const MAGIC: &[u8; 17] = b"forge snapshot 1\n";
const SECTION_HEADER: usize = 8 + 32;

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
}

pub struct Snapshot {
    front: Front,
    file: File,
    memory_offset: u64,
}

impl Snapshot {
    /// `command` must cover all that decides the build and is not read through the [`crate::Disk`].
    pub fn load(store: &Store, command: &Key) -> Option<Self> {
        let (file, mut magic) = (File::open(store.snapshot_path(command)).ok()?, [0; MAGIC.len()]);
        file.read_exact_at(&mut magic, 0).ok().filter(|()| magic == *MAGIC)?;
        let (front, memory_offset) = read_section(&file, MAGIC.len() as u64)?;
        Some(Self { front, file, memory_offset })
    }

    /// The last run's outcome, if nothing that it saw has changed.
    pub fn take_replay(&mut self) -> Option<Replay> {
        self.front.replay.take().filter(|_| self.front.observations.iter().all(Observation::still_holds))
    }

    pub fn save(
        command: &Key,
        world: &World,
        results: &Results,
        outputs: &OutputFolder,
        replay: Option<Replay>,
    ) -> Result<(), Problem> {
        let (mut bytes, mut second, is_complete) = (MAGIC.to_vec(), Vec::new(), replay.is_some());
        std::thread::scope(|scope| {
            let memory = scope.spawn(|| write_section(&mut second, &results.memory(is_complete)));
            let mut observations = world.disk().observations();
            observations.extend(outputs.observations());
            write_section(&mut bytes, &Front { observations, replay: replay.filter(|_| world.is_repeatable()) })?;
            world.store.keep_uses(command)?;
            Ok::<_, Problem>(memory.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?)
        })?;
        bytes.extend(second);
        Ok(world.store.write_atomically(&world.store.snapshot_path(command), &bytes)?)
    }

    pub(crate) fn known_digests(&self) -> KnownDigests {
        self.front.observations.iter().filter_map(Observation::known_digest).collect()
    }

    pub(crate) fn memory(&self) -> Option<Memory> {
        Some(read_section(&self.file, self.memory_offset)?.0)
    }
}

fn write_section(bytes: &mut Vec<u8>, value: &impl Serialize) -> std::io::Result<()> {
    let body = postcard::to_stdvec(value).map_err(std::io::Error::other)?;
    let digest = Function::Blake3.digest(&body);
    bytes.extend(digest.size.to_le_bytes());
    bytes.extend(digest.hash.0);
    bytes.extend(body);
    Ok(())
}

/// Also gives the offset of the next section.
fn read_section<T: DeserializeOwned>(file: &File, offset: u64) -> Option<(T, u64)> {
    let mut header = [0; SECTION_HEADER];
    file.read_exact_at(&mut header, offset).ok()?;
    let (length, hash) = header.split_first_chunk()?;
    let (start, length) = (offset + SECTION_HEADER as u64, u64::from_le_bytes(*length));
    if length > file.metadata().ok()?.len() {
        return None;
    }
    let mut body = vec![0; length as usize];
    file.read_exact_at(&mut body, start).ok().filter(|()| Function::Blake3.digest(&body).hash.0 == hash)?;
    Some((postcard::from_bytes(&body).ok()?, start + length))
}

/// For `scripts/fuzz`. The bytes are a snapshot whose hashes are put right, or nothing would get past those.
#[doc(hidden)]
pub fn fuzz(bytes: &[u8], store: &Store) -> Result<(), Problem> {
    let (mut mended, mut start, key) = (bytes.to_vec(), MAGIC.len(), Key::of(&"fuzz"));
    while let Some(length) = bytes.get(start..).and_then(<[u8]>::first_chunk).map(|it| u64::from_le_bytes(*it)) {
        let Some(body) = bytes.get(start + SECTION_HEADER..).and_then(|rest| rest.get(..length as usize)) else {
            break;
        };
        mended[start + 8..start + SECTION_HEADER].copy_from_slice(&Function::Blake3.digest(body).hash.0);
        start += SECTION_HEADER + body.len();
    }
    fs_err::write(store.snapshot_path(&key), mended)?;
    Snapshot::load(store, &key).iter().for_each(|snapshot| _ = (snapshot.known_digests(), snapshot.memory()));
    Ok(())
}
