//! All that one run was given and told, kept so that two runs can be compared long after.
//!
//! An [`Account`] is a record, in postcard. So is each list of marks, which many accounts have in common.

use std::collections::{BTreeMap, BTreeSet};

use bstr::BString;
use forge_cache::{Batch, Digest, Key, Reach, References, Store};
use forge_sandbox::{Ask, Error, Layer, Observer, Question, ViewPath};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::keys::{Chunk, LIMIT_PREFIX, Mark, Recipe, short};
use crate::runner::usage_key;
use crate::{Action, ActionView, Placement, Results, secrets};

/// A configure or an unpacked source writes more, and is then known by its target.
const MOST_WRITES: usize = 64;

#[derive(Serialize, Deserialize)]
pub struct Account<'a> {
    recipe: Recipe<'a>,
    card: Option<String>,
    /// Each chunk of its footprint, with the record of its marks.
    chunks: Vec<(Digest, Digest)>,
}

/// What ties a finished action to other actions and to its earlier runs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Trace {
    /// The same for each run of what people would call one action.
    pub identity: Key,
    /// Of the run that gave the result, here or elsewhere.
    pub account: Option<Digest>,
    /// If it ran: a number for each path that it wrote, and for each content. See [`Change::clues`].
    pub wrote: Vec<u64>,
    pub card: Option<String>,
    /// If it ran.
    pub observer: Option<Observer>,
    /// If it ran on a farm.
    pub placement: Option<Placement>,
    pub is_cacheable: bool,
    /// For a hit.
    pub seconds_saved: f64,
    /// The id of the last action to run that it had to wait for.
    pub after: Option<usize>,
}

impl Trace {
    pub(crate) fn of(action: &Action) -> Self {
        Self { is_cacheable: action.cacheable, ..Self::named(usage_key(action)) }
    }

    pub(crate) fn named(identity: Key) -> Self {
        Self {
            identity,
            account: None,
            wrote: Vec::new(),
            card: None,
            observer: None,
            placement: None,
            is_cacheable: true,
            seconds_saved: 0.0,
            after: None,
        }
    }

    pub(crate) fn writes_in(layer: &Layer) -> Vec<u64> {
        let files =
            layer.written.iter().filter_map(|(path, entry)| Some((ViewPath::forge().join(path), entry.blob()?)));
        // Logs and the insides of CMake's folder are seldom what another action reads.
        let (inner, outer): (Vec<_>, Vec<_>) = files.partition(|(path, _)| path.to_string().contains("/CMakeFiles/"));
        let files = outer.into_iter().chain(inner).take(MOST_WRITES);
        files.flat_map(|(path, blob)| [short(&Key::of(&path)), short(&blob.hash)]).collect()
    }
}

/// One difference between two runs.
#[derive(Clone, Serialize)]
pub struct Change {
    /// The file or folder, if it is about one.
    #[serde(skip)]
    pub path: Option<ViewPath>,
    /// The end of a sentence about that path, or else a whole one.
    pub what: String,
    /// One of these is in [`Trace::wrote`] of the action that caused it, if an action did.
    #[serde(skip)]
    pub clues: Vec<u64>,
}

fn list_of(identity: &Key) -> Key {
    Key::of(&("accounts", identity))
}

fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("every sequence in it knows its length")
}

fn load<T: DeserializeOwned>(store: &Store, record: &Digest) -> Option<T> {
    store.fetch_records(&[*record]).ok()?;
    postcard::from_bytes(&store.index.record(record).ok()?).ok()
}

impl Results {
    /// Adds the account of a run to `batch` and to `references`.
    pub(crate) fn account_for(
        &self,
        (action, view, card): (&Action, &ActionView, Option<&str>),
        footprint: &[std::sync::Arc<Chunk>],
        batch: &mut Batch,
        references: &mut References,
    ) -> Result<Digest, Error> {
        let mut chunks = Vec::new();
        for chunk in footprint {
            let name = (chunk.digest, chunk.answers(view)?);
            let known = self.marks.lock().get(&name).copied().filter(|marks| self.stored.lock().contains(marks));
            let add = || {
                let marks = chunk.questions.iter().map(|question| view.answer(question).map(|it| Mark::of(&it)));
                // A part of each hash tells answers apart, and keeps the record small.
                let marks = marks.map(|mark| mark.map(|it| (it.exists, short(&it.hash) as u32, it.content)));
                marks.collect::<Result<Marks, _>>().map(|marks| batch.add_record(&encode(&marks)))
            };
            let marks = known.map_or_else(add, Ok)?;
            chunks.push((chunk.digest, marks));
            self.marks.lock().insert(name, marks);
        }
        references.common_records.extend(chunks.iter().map(|(_, marks)| *marks));
        let mut recipe = Recipe::of(action, view)?;
        recipe.arguments = secrets::masked_arguments(action);
        let account = Account { recipe, card: card.map(Into::into), chunks };
        let account = batch.add_record(&encode(&account));
        references.common_records.push(account);
        references.list(list_of(&usage_key(action)), &account);
        Ok(account)
    }
}

type Marks = Vec<(bool, u32, Option<u64>)>;

impl Account<'_> {
    /// `None` if the cache no longer has it.
    pub fn load(store: &Store, digest: &Digest) -> Option<Self> {
        load(store, digest)
    }

    /// Of the runs of one action that passed, latest first.
    pub fn all_of(store: &Store, reach: Reach<'_>, identity: &Key) -> Vec<Digest> {
        store.list(reach, &list_of(identity)).unwrap_or_default()
    }

    /// All that it looked at. `None` if the cache no longer has all of that.
    pub fn questions(&self, store: &Store) -> Option<Vec<(ViewPath, Learnt)>> {
        store.fetch_records(&Vec::from_iter(self.chunks.iter().map(|(chunk, _)| *chunk))).ok()?;
        let chunks =
            self.chunks.iter().map(|(chunk, _)| load::<Vec<Question>>(store, chunk)).collect::<Option<Vec<_>>>()?;
        let asked = chunks.into_iter().flatten().map(|Question { path, ask }| (path, ask));
        let asked = asked.chain(self.recipe.inputs.iter().map(|(path, _)| (path.clone().into_owned(), Ask::Content)));
        Some(asked.map(|(path, ask)| (path, Learnt::from(ask))).collect())
    }

    /// What this run had that the `earlier` one did not. A question that only one of them asked is a consequence.
    pub fn changes_since(&self, earlier: &Self, store: &Store) -> Vec<Change> {
        let mut changes = Vec::from_iter(recipe_changes(&earlier.recipe, &self.recipe).into_iter().map(plain));
        if earlier.card != self.card {
            let [before, now] = [&earlier.card, &self.card].map(|card| card.as_deref().unwrap_or("none"));
            changes.push(plain(format!("its card is {now}, not {before}")));
        }
        let [before, now] = [(earlier, self), (self, earlier)].map(|(own, other)| own.answers_apart_from(other, store));
        let mut named = BTreeSet::new();
        for ((path, ask), (exists, hash, content)) in now {
            let Some((existed, ..)) = before.get(&(path.clone(), ask)).filter(|(_, other, _)| *other != hash) else {
                continue;
            };
            let what = match (existed, exists, content, ask) {
                (false, ..) => "appeared",
                (_, false, ..) => "is gone",
                (.., None, Ask::Content) => "has other entries",
                _ => "changed",
            };
            let clues = content.into_iter().chain([short(&Key::of(&path))]).collect();
            changes.extend(named.insert(path.clone()).then(|| Change { path: Some(path), what: what.into(), clues }));
        }
        changes
    }

    /// But for the chunks that both have with the same answers.
    fn answers_apart_from(&self, other: &Self, store: &Store) -> BTreeMap<(ViewPath, Ask), (bool, u32, Option<u64>)> {
        let own = Vec::from_iter(self.chunks.iter().filter(|chunk| !other.chunks.contains(chunk)));
        store.fetch_records(&Vec::from_iter(own.iter().flat_map(|(chunk, marks)| [*chunk, *marks]))).ok();
        let pairs = own
            .into_iter()
            .filter_map(|(chunk, marks)| load::<Vec<Question>>(store, chunk).zip(load::<Marks>(store, marks)));
        let asked = pairs.flat_map(|(questions, marks)| questions.into_iter().map(|it| (it.path, it.ask)).zip(marks));
        let given = self.recipe.inputs.iter().map(|(path, mark)| {
            ((path.clone().into_owned(), Ask::Content), (mark.exists, short(&mark.hash) as u32, mark.content))
        });
        asked.chain(given).collect()
    }
}

/// How much of a path a run has learnt.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Learnt {
    Existence,
    Size,
    Content,
}

impl From<Ask> for Learnt {
    fn from(ask: Ask) -> Self {
        match ask {
            Ask::Kind => Self::Existence,
            Ask::Size => Self::Size,
            Ask::Content | Ask::Everything => Self::Content,
        }
    }
}

fn plain(what: String) -> Change {
    Change { path: None, what, clues: Vec::new() }
}

/// The words that only one of two commands has.
fn command_change(before: &[BString], now: &[BString]) -> String {
    let words = |command: &[BString]| {
        Vec::from_iter(
            command.iter().flat_map(|it| Vec::from_iter(it.to_string().split_whitespace().map(String::from))),
        )
    };
    let (before, now) = (words(before), words(now));
    let only = |own: &[String], other: &[String]| {
        let other = BTreeSet::from_iter(other);
        format!(
            "{:.200}",
            Vec::from_iter(own.iter().filter(|word| !other.contains(word)).map(String::as_str)).join(" ")
        )
    };
    match (&*only(&before, &now), &*only(&now, &before)) {
        ("", "") => "its command has its words in another order".into(),
        ("", new) => format!("its command gained `{new}`"),
        (old, "") => format!("its command lost `{old}`"),
        (old, new) => format!("its command has `{new}` for `{old}`"),
    }
}

fn recipe_changes(before: &Recipe<'_>, now: &Recipe<'_>) -> Vec<String> {
    // No `..`, so that a new field cannot be forgotten here.
    let Recipe {
        version,
        architecture,
        arguments,
        toolchain,
        changes_root,
        environment,
        working_folder,
        inputs,
        outputs,
        outputs_required,
        folders,
        files,
        discard,
        network,
        judge,
        processor,
    } = now;
    let mut changes =
        Vec::from_iter((*arguments != before.arguments).then(|| command_change(&before.arguments, arguments)));
    let names = BTreeSet::from_iter(environment.keys().chain(before.environment.keys()));
    let variables = names.into_iter().filter(|name| environment.get(*name) != before.environment.get(*name));
    changes.extend(variables.map(|name| match name.strip_prefix(LIMIT_PREFIX) {
        Some(limit) => format!("its limit on `{limit}` changed"),
        None => format!("its variable {name} changed"),
    }));
    let has_other_inputs = !inputs.iter().map(|(path, _)| path).eq(before.inputs.iter().map(|(path, _)| path));
    let has_other_outputs = (outputs, outputs_required, folders, discard)
        != (&before.outputs, &before.outputs_required, &before.folders, &before.discard);
    let parts = [
        (*version != before.version, "forge's sandbox changed"),
        (*architecture != before.architecture || *processor != before.processor, "the processor is another"),
        ((toolchain, changes_root) != (&before.toolchain, &before.changes_root), "its toolchain changed"),
        (*working_folder != before.working_folder, "its working folder changed"),
        (has_other_inputs, "it has other inputs"),
        (has_other_outputs, "it has other outputs"),
        (*files != before.files, "its response file or script changed"),
        (*network != before.network, "its use of the network changed"),
        (*judge != before.judge, "its cases, or how they are run, changed"),
    ];
    changes.extend(parts.into_iter().filter(|(has_changed, _)| *has_changed).map(|(_, what)| what.to_owned()));
    changes
}
