//! Stores what a build has learnt about the order of its steps, so that later builds and other machines start with it.
//!
//! Format 1 is a sorted set in postcard. A list of the cache leads to the latest one.

use std::collections::BTreeSet;

use forge_cache::{Key, References, Store, Tier};
use forge_engine::Problem;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The lessons that are stored under `list`, here and in the remote cache.
pub(crate) fn load<T: Ord + DeserializeOwned>(store: &Store, list: &Key) -> Result<BTreeSet<T>, Problem> {
    let mut lessons = BTreeSet::new();
    for tier in store.tiers() {
        lessons.extend(latest::<BTreeSet<T>>(store, tier, list)?.unwrap_or_default());
    }
    Ok(lessons)
}

/// What was stored last under `list` in one tier of the cache.
pub(crate) fn latest<T: DeserializeOwned>(store: &Store, tier: Tier, list: &Key) -> Result<Option<T>, Problem> {
    let Some(key) = store.list::<Key>(tier, list)?.first().copied() else { return Ok(None) };
    let Some((entry, stored)) = store.find(tier, &key)? else { return Ok(None) };
    store.note_use(entry)?;
    Ok(Some(stored))
}

pub(crate) fn save<T: Serialize>(
    store: &Store,
    list: Key,
    lessons: &BTreeSet<T>,
    is_shareable: bool,
) -> Result<(), Problem> {
    let key = Key::of(&(list, lessons));
    let mut references = if is_shareable { References::default() } else { References::local() };
    references.list(list, &key);
    store.put(&key, lessons, references, store.index.batch())?;
    Ok(())
}
