//! Which changes to its functions have made a test run again.
//!
//! Only the build that runs the test has the program's symbols at hand. So it stores the sentences, as a list in postcard, in
//! a local entry whose key comes from the run's execution record.

use forge_cache::{Digest, Key, References, Store, Tier};
use forge_sandbox::Error;

use super::{Change, Subject};
use crate::action_cache::{ActionCache, ResultAddress};
use crate::view::{ActionView, SelectionQuestion};

/// A change to a header may touch thousands of functions.
const MOST_CHANGES: usize = 20;

fn key_of(record: &Digest) -> Key {
    Key::of(&("changed functions", record))
}

/// Call it before the run's own result is stored at `address`.
pub(crate) fn note_changed_functions(
    record: &Digest,
    address: &ResultAddress,
    view: &ActionView,
    cache: &ActionCache,
) -> Result<(), Error> {
    let Some(selection) = &view.selection else { return Ok(()) };
    let mut changes = Vec::new();
    for chunk in cache.latest_footprint(address)? {
        for question in &chunk.questions {
            if let Some(SelectionQuestion::CodeRun(code_run)) = SelectionQuestion::at(&question.path) {
                changes = selection.changes_since(code_run);
            }
        }
    }
    changes.truncate(MOST_CHANGES);
    let store = &view.world.store;
    store.put(&key_of(record), &changes, References::local(), store.index.batch())?;
    Ok(())
}

/// The changes that have made the run with that execution `record` necessary.
pub fn changed_functions(record: &Digest, store: &Store) -> Vec<Change> {
    let found = store.find::<Vec<String>>(Tier::Local, &key_of(record)).ok().flatten();
    let sentences = found.into_iter().flat_map(|(_, sentences)| sentences);
    sentences.map(|what| Change { subject: Subject::Action, what, clues: Vec::new() }).collect()
}
