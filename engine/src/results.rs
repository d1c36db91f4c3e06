//! Finds and stores the results of actions.
//!
//! In the index, a recipe key gives the footprints seen under it, as lists of chunk digests, latest first. A result
//! key gives a [`Stored`]. Both are postcard, in the cache's format 1. The hits of the previous build come from its
//! snapshot and are tried first; they pass the same test, so they save time and nothing else.

use std::sync::Arc;

use forge_cache::{Batch, Digest, Key, Store, Table, Tree};
use forge_sandbox::{Error, Layer, ViewPath};
use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::keys::{Chunk, result_key};
use crate::{ActionView, Case, Snapshot};

const MOST_FOOTPRINTS: usize = 32;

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
}

#[derive(Serialize, Deserialize)]
struct Stored {
    written: Digest,
    deleted: Vec<ViewPath>,
    details: Details,
}

/// What a run was asked and told: the address of its result.
pub(crate) struct Evidence {
    pub recipe: Key,
    pub footprint: Vec<Arc<Chunk>>,
    pub key: Key,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Hit {
    footprint: Vec<Digest>,
    key: Key,
    pub outcome: Arc<Outcome>,
}

/// The part of a snapshot that spares the next build its trips to the index.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Memory {
    chunks: FxHashMap<Digest, Arc<Chunk>>,
    hits: FxHashMap<Key, Vec<Hit>>,
}

pub struct Results {
    store: Arc<Store>,
    chunks: RwLock<FxHashMap<Digest, Arc<Chunk>>>,
    earlier: FxHashMap<Key, Vec<Hit>>,
    used: Mutex<FxHashMap<Key, Vec<Hit>>>,
}

impl Results {
    pub fn new(store: Arc<Store>, earlier: Option<&Snapshot>) -> Self {
        let Memory { chunks, hits } = earlier.and_then(Snapshot::memory).unwrap_or_default();
        Self { store, chunks: RwLock::new(chunks), earlier: hits, used: Mutex::default() }
    }

    pub(crate) fn find(&self, recipe: &Key, view: &ActionView) -> Result<Option<Hit>, Error> {
        for hit in self.earlier.get(recipe).into_iter().flatten() {
            if self.key_today(recipe, &hit.footprint, view)? == Some(hit.key) {
                return Ok(Some(self.note_use(recipe, hit.clone())));
            }
        }
        let (mut footprints, mut discovery) = (self.footprints(recipe)?, None);
        for position in 0..footprints.len() {
            let Some(key) = self.key_today(recipe, &footprints[position], view)? else { continue };
            let Some(outcome) = self.load(&key)? else { continue };
            let hit = Hit { footprint: footprints[position].clone(), key, outcome: Arc::new(outcome) };
            if !hit.outcome.details.needs.is_empty() {
                discovery.get_or_insert(hit);
                continue;
            }
            if position > 0 {
                footprints[..=position].rotate_right(1);
                self.store.index.put(Table::Footprints, *recipe, &footprints)?;
            }
            return Ok(Some(self.note_use(recipe, hit)));
        }
        Ok(discovery)
    }

    /// Writes `batch` with the result. The blobs are in the store already, so whoever finds the entry finds them.
    pub(crate) fn store(&self, evidence: &Evidence, outcome: &Arc<Outcome>, mut batch: Batch) -> Result<(), Error> {
        let Evidence { recipe, footprint: chunks, key } = evidence;
        let footprint: Vec<_> = chunks.iter().map(|chunk| chunk.digest).collect();
        let mut footprints = self.footprints(recipe)?;
        footprints.retain(|other| *other != footprint);
        footprints.insert(0, footprint.clone());
        footprints.truncate(MOST_FOOTPRINTS);
        batch.put(Table::Footprints, *recipe, &footprints);
        for chunk in chunks {
            batch.add_record(&chunk.to_bytes());
            self.chunks.write().entry(chunk.digest).or_insert_with(|| chunk.clone());
        }
        let Outcome { layer, details } = &**outcome;
        let written = layer.written.save(&mut batch);
        batch.put(Table::Results, *key, &Stored { written, deleted: layer.deleted.clone(), details: details.clone() });
        self.store.index.write(batch)?;
        if details.needs.is_empty() {
            self.note_use(recipe, Hit { footprint, key: *key, outcome: outcome.clone() });
        }
        Ok(())
    }

    /// The hits of this build. One that stopped early also keeps those it never came to.
    pub(crate) fn memory(&self, complete: bool) -> Memory {
        let mut hits = if complete { FxHashMap::default() } else { self.earlier.clone() };
        hits.extend(self.used.lock().drain());
        let known = self.chunks.read();
        let digests = hits.values().flatten().flat_map(|hit| &hit.footprint);
        Memory { chunks: digests.filter_map(|digest| Some((*digest, known.get(digest)?.clone()))).collect(), hits }
    }

    pub(crate) fn footprint_of(&self, hit: &Hit) -> Result<Vec<Arc<Chunk>>, Error> {
        hit.footprint.iter().map(|digest| self.chunk(digest)).collect()
    }

    fn note_use(&self, recipe: &Key, hit: Hit) -> Hit {
        let mut used = self.used.lock();
        let hits = used.entry(*recipe).or_default();
        hits.retain(|other| other.key != hit.key);
        hits.push(hit.clone());
        hit
    }

    fn footprints(&self, recipe: &Key) -> Result<Vec<Vec<Digest>>, Error> {
        Ok(self.store.index.get(Table::Footprints, recipe)?.unwrap_or_default())
    }

    /// `None` if the footprint cannot be answered, which only means that it is not today's.
    fn key_today(&self, recipe: &Key, footprint: &[Digest], view: &ActionView) -> Result<Option<Key>, Error> {
        let chunks = footprint.iter().map(|digest| self.chunk(digest)).collect::<Result<Vec<_>, _>>();
        match chunks.and_then(|chunks| result_key(recipe, &chunks, view)) {
            Err(Error::Ambiguous { .. } | Error::Cache(forge_cache::Error::Lost(_) | forge_cache::Error::Io(_))) => {
                Ok(None)
            }
            key => key.map(Some),
        }
    }

    fn chunk(&self, digest: &Digest) -> Result<Arc<Chunk>, Error> {
        if let Some(chunk) = self.chunks.read().get(digest) {
            return Ok(chunk.clone());
        }
        let questions = postcard::from_bytes(&self.store.index.record(digest)?);
        let questions = questions.map_err(|_| forge_cache::Error::Lost(*digest))?;
        Ok(self.chunks.write().entry(*digest).or_insert(Arc::new(Chunk { digest: *digest, questions })).clone())
    }

    fn load(&self, key: &Key) -> Result<Option<Outcome>, Error> {
        let Some(Stored { written, deleted, details }) = self.store.index.get(Table::Results, key)? else {
            return Ok(None);
        };
        let checked = Tree::load(&self.store.index, &written).and_then(|written| {
            if self.store.suspect {
                written.blobs().chain(&details.output).try_for_each(|blob| self.store.check_blob(blob))?;
            }
            Ok(written)
        });
        match checked {
            Err(forge_cache::Error::Lost(_)) => Ok(None),
            written => Ok(Some(Outcome { layer: Layer { written: written?, deleted }, details })),
        }
    }
}
