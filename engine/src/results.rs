//! Finds and stores the results of actions.
//!
//! The list under a recipe key has the footprints seen there, each as its chunks' digests, latest first. The entry
//! under a result key is an [`Outcome`], or `None` for a result that a later run has belied. Both are postcard, in the
//! cache's format 1. The hits of the previous build come from its snapshot and are tried first; they pass the same
//! test, so they save time and nothing else.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bstr::BString;
use forge_cache::{Batch, Digest, EntryId, Key, Reach, References, Store};
use forge_sandbox::{Error, Layer, ViewPath};
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use crate::failures::FailureLog;
use crate::keys::{Chunk, result_key};
use crate::{ActionView, Case, Origin, Snapshot};

const MOST_HITS_FOR_A_NEW_ONE: usize = 32;

#[derive(Default, Serialize, Deserialize)]
pub struct Outcome {
    pub layer: Layer,
    pub(crate) details: Details,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Details {
    pub output: Option<Digest>,
    pub cases: Vec<Case>,
    pub seconds: f64,
    /// If any, this is no success but a discovery: the action fails without these outputs of other actions.
    pub needs: Vec<ViewPath>,
    pub origin: Origin,
    pub account: Option<Digest>,
}

/// What a run was asked and told: the address of its result.
pub(crate) struct Evidence {
    pub recipe: Key,
    pub footprint: Vec<Arc<Chunk>>,
    pub key: Key,
    /// What its entry refers to, apart from the result.
    pub references: References,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Hit {
    footprint: Vec<Digest>,
    key: Key,
    entry: EntryId,
    pub outcome: Arc<Outcome>,
}

/// The part of a snapshot that spares the next build its trips to the index. Each value is decoded when it is needed,
/// since an edited file's compile should start before that is done for all.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Memory {
    /// The questions of each.
    chunks: FxHashMap<Digest, BString>,
    /// The [`Hit`]s under each recipe key.
    hits: FxHashMap<Key, BString>,
}

pub struct Results {
    store: Arc<Store>,
    chunks: RwLock<FxHashMap<Digest, Arc<Chunk>>>,
    earlier: RwLock<Memory>,
    used: Mutex<FxHashMap<Key, Vec<Hit>>>,
    /// How many results were not among the earlier ones.
    news: AtomicUsize,
    /// The records of the entries that this build has stored, which no collector takes while it runs.
    pub(crate) stored: Mutex<FxHashSet<Digest>>,
    /// The record of each chunk's marks, by the chunk and its answers.
    pub(crate) marks: Mutex<FxHashMap<(Digest, Key), Digest>>,
    pub(crate) failures: FailureLog,
}

impl Results {
    pub fn new(store: Arc<Store>, earlier: Option<&Snapshot>) -> Self {
        Self {
            store,
            chunks: RwLock::default(),
            earlier: RwLock::new(earlier.and_then(Snapshot::memory).unwrap_or_default()),
            used: Mutex::default(),
            news: AtomicUsize::new(0),
            stored: Mutex::default(),
            marks: Mutex::default(),
            failures: FailureLog::default(),
        }
    }

    pub(crate) fn find(&self, reach: Reach<'_>, recipe: &Key, view: &ActionView) -> Result<Option<Hit>, Error> {
        let is_local = matches!(reach, Reach::Local);
        let decode = |hits: &BString| postcard::from_bytes::<Vec<Hit>>(hits).ok();
        let earlier = self.earlier.read().hits.get(recipe).filter(|_| is_local).and_then(decode);
        for hit in earlier.into_iter().flatten() {
            if self.key_today(recipe, &hit.footprint, view)? == Some(hit.key) {
                return self.note_use(recipe, hit).map(Some);
            }
        }
        let (footprints, mut discovery) = (self.store.list::<Vec<Digest>>(reach, recipe)?, None);
        for (position, footprint) in footprints.iter().enumerate() {
            // The first is most often the one, and if it is not, the others come in one trip.
            match position {
                0 if !is_local => self.fetch_chunks(&footprints[..1])?,
                1 if !is_local => self.fetch_chunks(&footprints[1..])?,
                _ => {}
            }
            let Some(key) = self.key_today(recipe, footprint, view)? else { continue };
            let Some((entry, Some(outcome))) = self.store.find(reach, &key)? else { continue };
            self.news.fetch_add(1, Ordering::Relaxed);
            let hit = Hit { footprint: footprint.clone(), key, entry, outcome: Arc::new(outcome) };
            if !hit.outcome.details.needs.is_empty() {
                discovery.get_or_insert(hit);
                continue;
            }
            if position > 0 && is_local {
                self.store.promote(recipe, footprint)?;
            }
            return self.note_use(recipe, hit).map(Some);
        }
        discovery.map(|hit| self.note_use(recipe, hit)).transpose()
    }

    /// Writes `batch` with the result. The blobs are in the store already, so whoever finds the entry finds them.
    pub(crate) fn store(&self, evidence: &Evidence, outcome: &Arc<Outcome>, mut batch: Batch) -> Result<(), Error> {
        let Evidence { recipe, footprint: chunks, key, references } = evidence;
        let (footprint, mut references) = (Vec::from_iter(chunks.iter().map(|it| it.digest)), references.clone());
        references.list(*recipe, &footprint);
        for chunk in chunks {
            references.common_records.push(chunk.digest);
            if !self.stored.lock().contains(&chunk.digest) {
                batch.add_record(&chunk.to_bytes());
            }
            self.chunks.write().entry(chunk.digest).or_insert_with(|| chunk.clone());
        }
        let records = references.common_records.clone();
        references.blobs.extend(outcome.layer.written.blobs().chain(&outcome.details.output));
        let entry = self.store.put(key, &Some(outcome), references, batch)?;
        self.stored.lock().extend(records);
        self.news.fetch_add(1, Ordering::Relaxed);
        self.note_use(recipe, Hit { footprint, key: *key, entry, outcome: outcome.clone() }).map(drop)
    }

    /// Writes `batch` for a run whose result is not kept. Its account needs its footprint all the same.
    pub(crate) fn keep_questions(&self, evidence: &Evidence, mut batch: Batch) -> Result<(), Error> {
        evidence.footprint.iter().for_each(|chunk| _ = batch.add_record(&chunk.to_bytes()));
        Ok(self.store.index.write(batch)?)
    }

    /// Withdraws each result under a recipe key that holds for `view`, since a run that was forced has belied it. The
    /// one at `replaced` is left, for the caller to overwrite. A build that uploads does so in the remote cache too.
    pub(crate) fn revoke(&self, evidence: &Evidence, replaced: Option<Key>, view: &ActionView) -> Result<(), Error> {
        let recipe = &evidence.recipe;
        self.earlier.write().hits.remove(recipe);
        self.used.lock().remove(recipe);
        let is_local = evidence.references.is_local;
        let mut revoked = FxHashSet::from_iter(replaced);
        for reach in self.store.reaches().take(if is_local { 1 } else { usize::MAX }) {
            let footprints = self.store.list::<Vec<Digest>>(reach, recipe)?;
            self.fetch_chunks(&footprints)?;
            for footprint in footprints {
                let Some(key) = self.key_today(recipe, &footprint, view)? else { continue };
                if revoked.contains(&key) || self.store.find::<Option<Outcome>>(reach, &key)?.is_none() {
                    continue;
                }
                // It is listed, so that the readers of a namespace meet it before a trusted result that it withdraws.
                let mut references = if is_local { References::local() } else { References::default() };
                references.list(*recipe, &footprint);
                references.common_records = footprint;
                self.store.put(&key, &None::<Outcome>, references, self.store.index.batch())?;
                revoked.insert(key);
            }
        }
        Ok(self.store.forget_snapshots()?)
    }

    /// The hits of this build. One that stopped early also keeps those it never came to.
    /// `None` if so few are new that looking those up again is quicker than writing them all.
    pub(crate) fn memory(&self, complete: bool) -> Option<Memory> {
        if self.news.load(Ordering::Relaxed) <= self.earlier.read().hits.len() / MOST_HITS_FOR_A_NEW_ONE {
            return None;
        }
        let mut memory = if complete { Memory::default() } else { std::mem::take(&mut *self.earlier.write()) };
        let known = self.chunks.read();
        for (recipe, hits) in self.used.lock().iter() {
            for chunk in hits.iter().flat_map(|hit| &hit.footprint).filter_map(|digest| known.get(digest)) {
                memory.chunks.entry(chunk.digest).or_insert_with(|| chunk.to_bytes().into());
            }
            memory.hits.insert(*recipe, postcard::to_stdvec(hits).ok()?.into());
        }
        Some(memory)
    }

    pub(crate) fn footprint_of(&self, hit: &Hit) -> Result<Vec<Arc<Chunk>>, Error> {
        hit.footprint.iter().map(|digest| self.chunk(digest)).collect()
    }

    fn note_use(&self, recipe: &Key, hit: Hit) -> Result<Hit, Error> {
        self.store.note_use(hit.entry)?;
        if hit.outcome.details.needs.is_empty() {
            let mut used = self.used.lock();
            let hits = used.entry(*recipe).or_default();
            hits.retain(|other| other.key != hit.key);
            hits.push(hit.clone());
        }
        Ok(hit)
    }

    /// `None` if the footprint cannot be answered, which only means that it is not today's.
    pub(crate) fn key_today(
        &self,
        recipe: &Key,
        footprint: &[Digest],
        view: &ActionView,
    ) -> Result<Option<Key>, Error> {
        let chunks = footprint.iter().map(|digest| self.chunk(digest)).collect::<Result<Vec<_>, _>>();
        match chunks.and_then(|chunks| result_key(recipe, &chunks, view)) {
            Err(Error::Ambiguous { .. } | Error::Cache(forge_cache::Error::Lost(_) | forge_cache::Error::Io(_))) => {
                Ok(None)
            }
            key => key.map(Some),
        }
    }

    fn fetch_chunks(&self, footprints: &[Vec<Digest>]) -> Result<(), Error> {
        let is_new = |digest: &Digest| !self.chunks.read().contains_key(digest);
        Ok(self.store.fetch_records(&Vec::from_iter(footprints.iter().flatten().copied().filter(is_new)))?)
    }

    fn chunk(&self, digest: &Digest) -> Result<Arc<Chunk>, Error> {
        if let Some(chunk) = self.chunks.read().get(digest) {
            return Ok(chunk.clone());
        }
        let earlier = self.earlier.read().chunks.get(digest).map(|bytes| postcard::from_bytes(bytes));
        let questions =
            earlier.map_or_else(|| self.store.index.record(digest).map(|it| postcard::from_bytes(&it)), Ok)?;
        let questions = questions.map_err(|_| forge_cache::Error::Lost(*digest))?;
        Ok(self.chunks.write().entry(*digest).or_insert(Arc::new(Chunk { digest: *digest, questions })).clone())
    }
}
