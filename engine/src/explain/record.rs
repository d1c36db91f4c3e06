//! All that one run was given and told, kept so that two runs can be compared long after.
//!
//! Format 1 is an [`ExecutionRecord`] in postcard, as a record of the cache's index. The answers to each chunk of its
//! footprint are a record of their own, since many runs have those in common.

use bstr::ByteSlice;
use forge_cache::{Batch, Digest, Key, Store, Tier, encode};
use forge_sandbox::{Ask, Error, Layer, Question, ViewPath};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::action_cache::{ActionCache, AnswerHash, Chunk, Recipe, ResultAddress, short_hash};
use crate::model::{Action, ToolConventions};
use crate::view::{ActionView, SelectionQuestion, interface};

/// A configure or an unpacked source writes more files, and is then known by its target.
const MOST_FILES_WITH_CLUES: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct ExecutionRecord<'a> {
    pub(super) recipe: Recipe<'a>,
    pub(super) device: Option<String>,
    /// Each chunk of the run's footprint, with the record of its answers.
    pub(super) chunks: Vec<(Digest, Digest)>,
}

/// An [`AnswerHash`] with only a part of the hash. That is enough to tell answers apart, and keeps the record small.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct ShortAnswer {
    pub exists: bool,
    pub hash: u32,
    pub content: Option<u64>,
}

impl From<AnswerHash> for ShortAnswer {
    fn from(answer: AnswerHash) -> Self {
        Self { exists: answer.exists, hash: short_hash(&answer.hash) as u32, content: answer.content }
    }
}

/// How much a run has learnt about a path.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Knowledge {
    Existence,
    Size,
    Content,
}

impl From<Ask> for Knowledge {
    fn from(ask: Ask) -> Self {
        match ask {
            Ask::Kind => Self::Existence,
            Ask::Size => Self::Size,
            Ask::Content | Ask::Everything => Self::Content,
        }
    }
}

/// The key of the list of one action's records.
fn list_of(identity: &Key) -> Key {
    Key::of(&("accounts", identity))
}

/// `None` if neither this machine nor the remote cache has it.
pub(super) fn load<T: DeserializeOwned>(store: &Store, record: &Digest) -> Option<T> {
    store.fetch_records(&[*record]).ok()?;
    postcard::from_bytes(&store.index.record(record).ok()?).ok()
}

impl ExecutionRecord<'_> {
    /// `None` if the cache no longer has it.
    pub fn load(store: &Store, digest: &Digest) -> Option<Self> {
        load(store, digest)
    }

    /// The records of the successful runs of one action, latest first.
    pub fn all_of(store: &Store, tier: Tier<'_>, identity: &Key) -> Vec<Digest> {
        store.list(tier, &list_of(identity)).unwrap_or_default()
    }

    /// All that the run looked at. `None` if the cache no longer has all of that.
    pub fn questions(&self, store: &Store) -> Option<Vec<(ViewPath, Knowledge)>> {
        store.fetch_records(&Vec::from_iter(self.chunks.iter().map(|(chunk, _)| *chunk))).ok()?;
        let mut questions = Vec::new();
        for (chunk, _) in &self.chunks {
            for Question { path, ask } in load::<Vec<Question>>(store, chunk)? {
                match SelectionQuestion::at(&path) {
                    Some(SelectionQuestion::Module(module)) => questions.push((module, Knowledge::Content)),
                    Some(_) => {}
                    None => questions.push((interface::library_asked_at(&path).unwrap_or(path), ask.into())),
                }
            }
        }
        for (input, _) in &self.recipe.inputs {
            questions.push((input.clone().into_owned(), Knowledge::Content));
        }
        Some(questions)
    }
}

/// Makes the records of one build's runs.
#[derive(Default)]
pub(crate) struct Recorder {
    /// The record of each chunk's answers, by the chunk and the hash of those answers.
    answer_records: Mutex<FxHashMap<(Digest, Key), Digest>>,
}

impl Recorder {
    /// Adds the record of a run to `batch`, and makes the entry at `address` refer to it.
    pub fn record(
        &self,
        action: &Action,
        view: &ActionView,
        device: Option<&str>,
        address: &mut ResultAddress,
        cache: &ActionCache,
        batch: &mut Batch,
    ) -> Result<Digest, Error> {
        let mut chunks = Vec::new();
        for chunk in &address.footprint {
            let name = (chunk.digest, chunk.answers(view)?);
            let known = self.answer_records.lock().get(&name).copied();
            let answers = match known {
                Some(answers) if cache.has_stored_record(&answers) => answers,
                _ => batch.add_record(&encode(&short_answers(chunk, view)?)),
            };
            self.answer_records.lock().insert(name, answers);
            address.references.common_records.push(answers);
            chunks.push((chunk.digest, answers));
        }
        let mut recipe = Recipe::of(action, view)?;
        recipe.arguments = action.masked_arguments();
        let record = batch.add_record(&encode(&ExecutionRecord { recipe, device: device.map(Into::into), chunks }));
        address.references.common_records.push(record);
        address.references.list(list_of(&action.identity()), &record);
        Ok(record)
    }
}

fn short_answers(chunk: &Chunk, view: &ActionView) -> Result<Vec<ShortAnswer>, Error> {
    chunk.questions.iter().map(|question| Ok(AnswerHash::of(&view.answer(question)?).into())).collect()
}

/// The value of [`crate::ActionMetadata::wrote`] for a run that wrote `layer`.
pub(crate) fn clues_in(layer: &Layer, conventions: &ToolConventions) -> Vec<u64> {
    let files = layer.written.iter().filter_map(|(path, entry)| Some((ViewPath::forge().join(path), entry.blob()?)));
    let is_private = |path: &ViewPath| conventions.private_folders.iter().any(|it| path.as_bytes().contains_str(it));
    let (private, public): (Vec<_>, Vec<_>) = files.partition(|(path, _)| is_private(path));
    let mut clues = Vec::new();
    for (path, blob) in public.into_iter().chain(private).take(MOST_FILES_WITH_CLUES) {
        clues.extend([short_hash(&Key::of(&path)), short_hash(&blob.hash)]);
    }
    clues
}
