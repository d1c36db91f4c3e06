//! The action cache: finds and stores the results of actions.
//!
//! | Under        | The store has                                                                     |
//! |--------------|-----------------------------------------------------------------------------------|
//! | A recipe key | A list of the footprints seen there, latest first, each as its chunks' digests    |
//! | A result key | An [`ActionResult`], or `None` for one that was withdrawn by a later run          |
//!
//! Both are postcard, in the cache's format 1.

mod failures;
mod footprint;
mod keys;
mod lookup;

use std::sync::Arc;

use forge_cache::{Batch, Digest, EntryId, Key, References, Store, Tier};
use forge_sandbox::{Error, Layer, ViewPath};
use parking_lot::{Mutex, RwLock};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use self::failures::FailureLog;
pub(crate) use self::failures::Failures;
use self::footprint::result_key;
pub(crate) use self::footprint::{Chunk, ResultAddress};
pub(crate) use self::keys::{AnswerHash, LIMIT_PREFIX, Recipe, TRAIT_PREFIX};
pub use self::keys::{is_for_this_processor, short_hash};
pub(crate) use self::lookup::Search;
use crate::model::{Case, Origin};
use crate::view::ActionView;

#[derive(Default, Serialize, Deserialize)]
pub struct ActionResult {
    pub layer: Layer,
    /// The blob of what the action printed.
    pub output: Option<Digest>,
    pub cases: Vec<Case>,
    /// How long its longest command took.
    pub seconds: f64,
    /// If there are any, this is no success: it says that the action fails without these outputs of other actions.
    pub needs: Vec<ViewPath>,
    pub origin: Origin,
    /// See [`crate::ExecutionRecord`].
    pub record: Option<Digest>,
}

/// A result that holds for today's view, with where it was found.
pub(crate) struct Hit {
    footprint: Vec<Digest>,
    pub entry: EntryId,
    pub result: Arc<ActionResult>,
}

/// It serves one build.
pub struct ActionCache {
    store: Arc<Store>,
    /// Those that have been decoded so far.
    chunks: RwLock<FxHashMap<Digest, Arc<Chunk>>>,
    /// The records of the entries that this build has stored. No collector removes those while it runs.
    stored_records: Mutex<FxHashSet<Digest>>,
    failures: FailureLog,
}

impl ActionCache {
    pub fn new(store: Arc<Store>) -> Self {
        Self { store, chunks: RwLock::default(), stored_records: Mutex::default(), failures: FailureLog::default() }
    }

    /// Tries each footprint under a recipe key against `view`, until one leads to a result.
    fn find(&self, tier: Tier<'_>, recipe: &Key, view: &ActionView) -> Result<Option<Hit>, Error> {
        let is_local = matches!(tier, Tier::Local);
        let footprints = self.store.list::<Vec<Digest>>(tier, recipe)?;
        // A result that only names missing dependencies counts if there is no real one.
        let mut missing_dependencies = None;
        for (position, footprint) in footprints.iter().enumerate() {
            // The first footprint is most often the right one. If it is not, all the others come in one round trip.
            match position {
                0 if !is_local => self.fetch_chunks(&footprints[..1])?,
                1 if !is_local => self.fetch_chunks(&footprints[1..])?,
                _ => {}
            }
            let Some(result_key) = self.result_key_today(recipe, footprint, view)? else { continue };
            let Some((entry, Some(result))) = self.store.find(tier, &result_key)? else { continue };
            let hit = Hit { footprint: footprint.clone(), entry, result: Arc::new(result) };
            if !hit.result.needs.is_empty() {
                missing_dependencies.get_or_insert(hit);
                continue;
            }
            if position > 0 && is_local {
                self.store.promote(recipe, footprint)?;
            }
            return self.note_use(hit).map(Some);
        }
        missing_dependencies.map(|hit| self.note_use(hit)).transpose()
    }

    /// Stores a result, together with `batch`. Its blobs are in the store already, so whoever finds it finds them.
    pub(crate) fn store(
        &self,
        address: &ResultAddress,
        result: &Arc<ActionResult>,
        mut batch: Batch,
    ) -> Result<EntryId, Error> {
        let footprint = address.chunk_digests();
        let mut references = address.references.clone();
        references.list(address.recipe, &footprint);
        for chunk in &address.footprint {
            references.common_records.push(chunk.digest);
            if !self.has_stored_record(&chunk.digest) {
                batch.add_record(&chunk.to_bytes());
            }
            self.chunks.write().entry(chunk.digest).or_insert_with(|| chunk.clone());
        }
        let records = references.common_records.clone();
        references.blobs.extend(result.layer.written.blobs().chain(&result.output));
        let entry = self.store.put(&address.result_key, &Some(result), references, batch)?;
        self.stored_records.lock().extend(records);
        Ok(entry)
    }

    /// Writes `batch` for a run whose result is not stored. Its execution record needs its footprint all the same.
    pub(crate) fn store_footprint_only(&self, address: &ResultAddress, mut batch: Batch) -> Result<(), Error> {
        for chunk in &address.footprint {
            batch.add_record(&chunk.to_bytes());
        }
        Ok(self.store.index.write(batch)?)
    }

    /// Whether an entry that this build has stored refers to that record, so that it need not be written again.
    pub(crate) fn has_stored_record(&self, record: &Digest) -> bool {
        self.stored_records.lock().contains(record)
    }

    /// The footprint of the result that was last used or stored under the recipe key of `address`, in the nearest tier.
    pub(crate) fn latest_footprint(&self, address: &ResultAddress) -> Result<Vec<Arc<Chunk>>, Error> {
        for tier in self.store.tiers().take(if address.references.is_local { 1 } else { usize::MAX }) {
            if let Some(footprint) = self.store.list::<Vec<Digest>>(tier, &address.recipe)?.first() {
                return Ok(footprint.iter().filter_map(|digest| self.chunk(digest).ok()).collect());
            }
        }
        Ok(Vec::new())
    }

    /// Withdraws every result of an action that holds for `view`, because a forced run has just failed there. Says whether
    /// there was any.
    pub(crate) fn withdraw_all(&self, address: &ResultAddress, view: &ActionView) -> Result<bool, Error> {
        self.withdraw(address, None, view)
    }

    /// Withdraws those with other footprints, because a forced run is about to be stored at `address`.
    pub(crate) fn withdraw_others(&self, address: &ResultAddress, view: &ActionView) -> Result<(), Error> {
        self.withdraw(address, Some(address.result_key), view).map(drop)
    }

    /// A build that uploads withdraws them in the remote cache too.
    fn withdraw(&self, address: &ResultAddress, spared: Option<Key>, view: &ActionView) -> Result<bool, Error> {
        let mut has_withdrawn_any = false;
        let recipe = &address.recipe;
        let is_local = address.references.is_local;
        let mut settled = FxHashSet::from_iter(spared);
        for tier in self.store.tiers().take(if is_local { 1 } else { usize::MAX }) {
            let footprints = self.store.list::<Vec<Digest>>(tier, recipe)?;
            self.fetch_chunks(&footprints)?;
            for footprint in footprints {
                let Some(key) = self.result_key_today(recipe, &footprint, view)? else { continue };
                if settled.contains(&key) {
                    continue;
                }
                let Some((_, result)) = self.store.find::<Option<ActionResult>>(tier, &key)? else { continue };
                has_withdrawn_any |= result.is_some();
                // It is listed, so that the readers of a namespace meet it before a trusted result that it withdraws.
                let mut references = if is_local { References::local() } else { References::default() };
                references.list(*recipe, &footprint);
                references.common_records = footprint;
                self.store.put(&key, &None::<ActionResult>, references, self.store.index.batch())?;
                settled.insert(key);
            }
        }
        // The snapshots of other commands hold their own copies of results.
        self.store.forget_snapshots()?;
        Ok(has_withdrawn_any)
    }

    pub(crate) fn footprint_of(&self, hit: &Hit) -> Result<Vec<Arc<Chunk>>, Error> {
        hit.footprint.iter().map(|digest| self.chunk(digest)).collect()
    }

    fn note_use(&self, hit: Hit) -> Result<Hit, Error> {
        self.store.note_use(hit.entry)?;
        Ok(hit)
    }

    /// The result key that a footprint has in `view`. `None` if it cannot be answered, which only means that a run
    /// today would have another footprint.
    fn result_key_today(&self, recipe: &Key, footprint: &[Digest], view: &ActionView) -> Result<Option<Key>, Error> {
        let chunks = footprint.iter().map(|digest| self.chunk(digest)).collect::<Result<Vec<_>, _>>();
        match chunks.and_then(|chunks| result_key(recipe, &chunks, view)) {
            Err(
                Error::Ambiguous { .. }
                | Error::Unanswerable { .. }
                | Error::Cache(forge_cache::Error::Lost(_) | forge_cache::Error::Io(_)),
            ) => Ok(None),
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
        let chunk = Chunk::load(&self.store, digest)?;
        Ok(self.chunks.write().entry(*digest).or_insert(chunk).clone())
    }
}
