//! The last result of each compile and link, with what it takes to tell that it still holds without a lookup.
//!
//! A lookup makes the action, hashes it and answers each question of its footprint. A kept result needs none of that. It
//! holds if three things are as they were:
//!
//! 1. Its command. The rules promise that by giving it the same [`KeptName`].
//! 2. The layers in its view, which a [`Fingerprint`] stands for.
//! 3. The sources that it has read, of which it has each [`PathHash`]. The snapshot knows which were edited.
//!
//! The file is a log of [`Record`]s in postcard, to which each build appends what has changed. The snapshot holds its
//! digest, so a log that is damaged, half written or another build's is not used.

use std::hash::BuildHasher;
use std::path::Path;
use std::sync::Arc;

use bstr::BStr;
use forge_cache::{Digest, DigestFunction, EntryId, Hasher, Key, Store, encode};
use forge_sandbox::{Ask, Layer, ViewPath};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::{StateValue, load_state};
use crate::action_cache::{ActionResult, Chunk, short_hash};
use crate::model::{Action, Info, Problem, Show};

/// A hash of all that decides the commands of some actions, such as those of one Ninja file.
#[derive(Clone, Copy)]
pub struct KeptGroup(pub(crate) Key);

impl KeptGroup {
    /// The name of the group's action with that `number`.
    pub fn name(self, number: usize) -> KeptName {
        KeptName(short_hash(&self.0).wrapping_add(number as u64))
    }
}

/// The name of a kept result. It stands for the same command in every build.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct KeptName(u64);

/// A hash of some layers, and of which of them saw which.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Fingerprint(u64, u64);

impl Fingerprint {
    /// The fingerprint of two views together, in either order.
    pub fn plus(self, other: Self) -> Self {
        Self(self.0.wrapping_add(other.0), self.1.wrapping_add(other.1))
    }

    /// The fingerprint of this view once a node has ended in it.
    pub fn after(self, name: Option<KeptName>, layer: Option<&Layer>) -> Self {
        let hash = Key::of(&(self, name, layer));
        let (words, _) = hash.0.as_chunks();
        Self(u64::from_le_bytes(words[0]), u64::from_le_bytes(words[1]))
    }
}

/// A short hash of a path under `/forge`. Its lowest bit says whether more than the path's kind was asked. Two paths that
/// share one only cost a lookup.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PathHash([u8; 4]);

impl PathHash {
    pub fn of(path: &ViewPath, ask: Ask) -> Self {
        let hash = (FxBuildHasher.hash_one(path) as u32) & !1;
        Self((hash | u32::from(ask > Ask::Kind)).to_le_bytes())
    }

    fn all_in(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self)
    }
}

#[derive(Serialize, Deserialize)]
enum Record<'a> {
    /// A chunk of a footprint, and the hash of each path under `/forge` in it. Chunks are numbered in the log's order.
    Chunk(Digest, &'a BStr),
    /// It replaces an earlier result of that name.
    #[serde(borrow)]
    Result(KeptResult<'a>),
    Forget(KeptName),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct KeptResult<'a> {
    name: KeptName,
    /// The fingerprint of the view that the action had.
    view: Fingerprint,
    /// The fingerprint of that view with the action's layer.
    pub view_after: Fingerprint,
    pub entry: EntryId,
    /// The number of each chunk of its footprint, in four bytes.
    #[serde(borrow)]
    chunks: &'a BStr,
    /// The hash of each explicit input, and of each path that it wrote.
    own_paths: &'a BStr,
    /// [`Details`], which stay encoded until the result is used.
    details: &'a BStr,
}

/// What the scheduler needs in order to finish a node.
#[derive(Serialize, Deserialize)]
pub(crate) struct Details {
    pub info: Info,
    /// See [`Action::identity`].
    pub identity: Key,
    /// It has an `output` only if a hit shows that.
    pub result: ActionResult,
}

impl KeptResult<'_> {
    pub fn details(&self) -> Result<Details, Problem> {
        Ok(postcard::from_bytes(self.details).map_err(std::io::Error::other)?)
    }

    fn chunk_numbers(&self) -> impl Iterator<Item = usize> {
        self.chunks.as_chunks().0.iter().map(|number| u32::from_le_bytes(*number) as usize)
    }
}

/// A result that a lookup has found or a run has stored.
pub(crate) struct NewResult<'a> {
    pub name: KeptName,
    pub view: Fingerprint,
    pub view_after: Fingerprint,
    pub action: &'a Action,
    pub result: &'a ActionResult,
    pub footprint: &'a [Arc<Chunk>],
    pub entry: EntryId,
    /// Where the action's explicit inputs lead.
    pub inputs: &'a [ViewPath],
}

struct Slot {
    /// Where its record starts in the log.
    start: usize,
    is_used: bool,
}

#[derive(Default)]
pub struct KeptResults {
    log: Vec<u8>,
    /// The hash of the part of the log that is in the file, and that part's length.
    saved: Option<(Hasher, usize)>,
    slots: FxHashMap<KeptName, Slot>,
    /// Where the record of each chunk starts.
    chunks: Vec<usize>,
    chunk_numbers: FxHashMap<Digest, u32>,
    /// How many results of the log have been replaced or forgotten.
    outdated: usize,
}

impl StateValue for KeptResults {
    fn read(path: &Path) -> Option<Self> {
        let log = std::fs::read(path).ok()?;
        let mut hasher = DigestFunction::Blake3.hasher();
        hasher.update(&log);
        let saved = Some((hasher, log.len()));
        Some(Self { saved, ..Self::parse(log)? })
    }
}

impl KeptResults {
    /// Reads the log at `path` if it has that `digest`, and forgets the results that have read an `edited` source.
    pub(super) fn load(path: &Path, digest: Digest, edited: &[ViewPath]) -> Option<Self> {
        let kept: Self = load_state(path)?;
        let (hasher, _) = kept.saved.as_ref()?;
        if hasher.finish() == digest.hash { kept.without_readers_of(edited) } else { None }
    }

    pub(super) fn parse(log: Vec<u8>) -> Option<Self> {
        let mut kept = Self::default();
        let mut rest = &log[..];
        while !rest.is_empty() {
            let start = log.len() - rest.len();
            let record;
            (record, rest) = postcard::take_from_bytes(rest).ok()?;
            kept.index(&record, start, false);
        }
        Some(Self { log, ..kept })
    }

    /// `None` if a result names a chunk that the log lacks.
    pub(super) fn without_readers_of(mut self, edited: &[ViewPath]) -> Option<Self> {
        let edited = FxHashSet::from_iter(edited.iter().map(|path| PathHash::of(path, Ask::Content)));
        let has_an_edit = |hashes: &[u8]| PathHash::all_in(hashes).any(|hash| edited.contains(&hash));
        let mut is_chunk_edited = Vec::with_capacity(self.chunks.len());
        for start in &self.chunks {
            let (_, hashes) = self.chunk_at(*start)?;
            is_chunk_edited.push(has_an_edit(hashes));
        }
        let mut affected = Vec::new();
        for slot in self.slots.values() {
            let result = self.result_at(slot.start)?;
            let mut is_affected = has_an_edit(result.own_paths);
            for number in result.chunk_numbers() {
                is_affected |= *is_chunk_edited.get(number)?;
            }
            if is_affected {
                affected.push(result.name);
            }
        }
        for name in affected {
            self.append(&Record::Forget(name));
        }
        Some(self)
    }

    /// Applies the record that is at `start` in the log.
    fn index(&mut self, record: &Record<'_>, start: usize, is_used: bool) {
        let replaced = match record {
            Record::Chunk(digest, _) => {
                self.chunk_numbers.insert(*digest, self.chunks.len() as u32);
                self.chunks.push(start);
                None
            }
            Record::Result(result) => self.slots.insert(result.name, Slot { start, is_used }),
            Record::Forget(name) => self.slots.remove(name),
        };
        self.outdated += usize::from(replaced.is_some());
    }

    fn append(&mut self, record: &Record<'_>) {
        self.index(record, self.log.len(), true);
        self.log.extend_from_slice(&encode(record));
    }

    fn result_at(&self, start: usize) -> Option<KeptResult<'_>> {
        if let Ok(Record::Result(result)) = postcard::from_bytes(&self.log[start..]) { Some(result) } else { None }
    }

    fn chunk_at(&self, start: usize) -> Option<(Digest, &BStr)> {
        match postcard::from_bytes(&self.log[start..]) {
            Ok(Record::Chunk(digest, hashes)) => Some((digest, hashes)),
            _ => None,
        }
    }

    /// The digest and the path hashes of each chunk of a result's footprint.
    fn chunks_of<'a>(&'a self, result: &'a KeptResult<'_>) -> impl Iterator<Item = (Digest, &'a BStr)> {
        result.chunk_numbers().filter_map(|number| self.chunk_at(self.chunks[number]))
    }

    pub(crate) fn count(&self) -> usize {
        self.slots.len()
    }

    /// Whether there is a result of that name, none of whose sources has been edited.
    pub fn has(&self, name: KeptName) -> bool {
        self.slots.contains_key(&name)
    }

    pub(crate) fn get(&self, name: KeptName) -> Option<KeptResult<'_>> {
        self.result_at(self.slots.get(&name)?.start)
    }

    /// The result of that name, if it holds for a view with that fingerprint. It then counts as used.
    pub(crate) fn find(&mut self, name: KeptName, view: Fingerprint) -> Option<KeptResult<'_>> {
        let slot = self.slots.get_mut(&name)?;
        let Ok(Record::Result(result)) = postcard::from_bytes(&self.log[slot.start..]) else { return None };
        slot.is_used = result.view == view;
        if slot.is_used { Some(result) } else { None }
    }

    pub(crate) fn footprint_of(&self, result: &KeptResult<'_>) -> Vec<Digest> {
        self.chunks_of(result).map(|(digest, _)| digest).collect()
    }

    /// Each path under `/forge` that the action has asked about or written.
    pub(crate) fn paths_of<'a>(&'a self, result: &'a KeptResult<'_>) -> impl Iterator<Item = PathHash> {
        let asked = self.chunks_of(result).flat_map(|(_, hashes)| PathHash::all_in(hashes));
        asked.chain(PathHash::all_in(result.own_paths))
    }

    pub(crate) fn add(&mut self, new: NewResult<'_>) {
        let NewResult { name, view, view_after, action, result, footprint, entry, inputs } = new;
        let mut chunks = Vec::new();
        for chunk in footprint {
            let questions = if chunk.is_about_the_project() { &chunk.questions[..] } else { &[] };
            let hashes =
                || questions.iter().flat_map(|question| PathHash::of(&question.path, question.ask).0).collect();
            chunks.extend(self.number_of_chunk(chunk.digest, hashes).to_le_bytes());
        }
        let mut own_paths = Vec::new();
        for input in inputs {
            own_paths.extend(PathHash::of(input, Ask::Content).0);
        }
        for (path, _) in result.layer.written.iter() {
            own_paths.extend(PathHash::of(&ViewPath::forge().join(path), Ask::Kind).0);
        }
        let result = ActionResult {
            layer: result.layer.clone(),
            output: result.output.filter(|_| action.show == Show::Always),
            seconds: result.seconds,
            record: result.record,
            ..ActionResult::default()
        };
        let details = encode(&Details { info: action.info.clone(), identity: action.identity(), result });
        let [chunks, own_paths, details] = [&chunks, &own_paths, &details].map(BStr::new);
        self.append(&Record::Result(KeptResult { name, view, view_after, entry, chunks, own_paths, details }));
    }

    /// Adds the chunk, unless the log has it.
    fn number_of_chunk(&mut self, digest: Digest, hashes: impl FnOnce() -> Vec<u8>) -> u32 {
        if !self.chunk_numbers.contains_key(&digest) {
            self.append(&Record::Chunk(digest, BStr::new(&hashes())));
        }
        self.chunk_numbers[&digest]
    }

    pub(super) fn forget_the_unused(&mut self) {
        let unused = Vec::from_iter(self.slots.iter().filter(|(_, slot)| !slot.is_used).map(|(name, _)| *name));
        for name in unused {
            self.append(&Record::Forget(name));
        }
    }

    /// Appends to the file at `path`, or writes it anew once most of it is out of date. Gives its digest, or `None` if
    /// there is nothing to keep.
    pub(super) fn save(&self, store: &Store, path: &Path) -> Result<Option<Digest>, Problem> {
        if self.slots.is_empty() {
            return Ok(None);
        }
        if self.outdated > self.slots.len() {
            return self.compacted().save(store, path);
        }
        if let Some((hasher, length)) = &self.saved
            && store.write_at(path, *length as u64, &self.log[*length..]).is_ok()
        {
            let mut hasher = hasher.clone();
            hasher.update(&self.log[*length..]);
            return Ok(Some(Digest { hash: hasher.finish(), size: self.log.len() as u64 }));
        }
        store.write_atomically(path, &self.log)?;
        Ok(Some(DigestFunction::Blake3.digest(&self.log)))
    }

    /// A log with only the current results, and their chunks.
    fn compacted(&self) -> Self {
        let mut compacted = Self::default();
        for result in self.slots.values().filter_map(|slot| self.result_at(slot.start)) {
            let mut chunks = Vec::new();
            for (digest, hashes) in self.chunks_of(&result) {
                chunks.extend(compacted.number_of_chunk(digest, || hashes.to_vec()).to_le_bytes());
            }
            compacted.append(&Record::Result(KeptResult { chunks: BStr::new(&chunks), ..result }));
        }
        compacted
    }
}
