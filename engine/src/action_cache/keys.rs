//! The recipe key of an action: a hash of all that is known about it before it runs.
//!
//! It holds no checkout's path, user, time, job count or target's name, so that machines and variants share results.
//! The second key of an action, its result key, is made in `footprint.rs`.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::LazyLock;

use bstr::{BString, Finder};
use forge_cache::Key;
use forge_sandbox::{Ask, Error, Question, ViewPath};
use serde::{Deserialize, Serialize};

use crate::model::{Action, Toolchain};
use crate::view::{ActionView, Answer};

/// Raise it whenever an action could behave differently under the same recipe and answers: a change to the sandbox,
/// to the fixed environment, or to what a stored result means.
const BEHAVIOUR_VERSION: u32 = 10;

/// Marks a resource limit among the variables of a [`Recipe`]. No variable's name holds a `=`.
pub(crate) const LIMIT_PREFIX: &str = "limit=";
/// Marks a yes-or-no setting of the action among those variables. As a field it would change the format of stored records.
pub(crate) const TRAIT_PREFIX: &str = "trait=";

/// What the recipe key is a hash of. An execution record stores it too, so `forge explain` cannot disagree with the key.
#[derive(Serialize, Deserialize)]
pub(crate) struct Recipe<'a> {
    pub version: u32,
    pub architecture: Cow<'a, str>,
    pub arguments: Cow<'a, [BString]>,
    pub toolchain: Key,
    pub changes_root: bool,
    /// The action's variables, resource limits and traits. A value may be a secret, so only its hash is here.
    pub environment: BTreeMap<Cow<'a, str>, Key>,
    pub working_folder: Cow<'a, ViewPath>,
    pub inputs: Vec<(Cow<'a, ViewPath>, AnswerHash)>,
    pub outputs: Cow<'a, [ViewPath]>,
    pub outputs_required: bool,
    pub folders: Cow<'a, [ViewPath]>,
    pub files: Vec<(Cow<'a, ViewPath>, Key)>,
    pub discard: Cow<'a, [ViewPath]>,
    pub network: bool,
    pub test_runner: Option<Key>,
    /// The processor's model, if the action [depends on it](is_for_this_processor).
    pub processor: Option<Key>,
}

impl<'a> Recipe<'a> {
    pub fn of(action: &'a Action, view: &ActionView) -> Result<Self, Error> {
        let mut inputs = Vec::with_capacity(action.inputs.len());
        for input in &action.inputs {
            let answer = match view.resolve(input)? {
                Some(path) => view.answer(&Question { path, ask: Ask::Content })?,
                None => Answer::Absent,
            };
            inputs.push((Cow::Borrowed(input), AnswerHash::of(&answer)));
        }
        let unobserved_root = if action.changes_root { view.toolchain.root } else { None };
        Ok(Self {
            version: BEHAVIOUR_VERSION,
            architecture: std::env::consts::ARCH.into(),
            arguments: Cow::Borrowed(&action.arguments),
            toolchain: Key::of(&(view.toolchain.key(), unobserved_root)),
            changes_root: action.changes_root,
            environment: hashed_environment(action),
            working_folder: Cow::Borrowed(&action.working_folder),
            inputs,
            outputs: Cow::Borrowed(&action.outputs),
            outputs_required: action.outputs_required,
            folders: Cow::Borrowed(&action.folders),
            files: action.files.iter().map(|(path, content)| (Cow::Borrowed(path), Key::of(content))).collect(),
            discard: Cow::Borrowed(&action.discard),
            network: action.network,
            test_runner: action.test_runner.as_ref().map(|test_runner| test_runner.key()),
            processor: is_for_this_processor(action, &view.toolchain).then(|| view.processor().features),
        })
    }

    pub fn key(&self) -> Key {
        Key::of(self)
    }
}

fn hashed_environment(action: &Action) -> BTreeMap<Cow<'_, str>, Key> {
    let mut hashes = BTreeMap::new();
    for (name, value) in action.environment.iter() {
        // A run that did not take the value for a secret has it unmasked in its log, and must not be found.
        let hash = if action.secrets.occur_in(value) { Key::of(&("secret", value)) } else { Key::of(value) };
        hashes.insert(name.into(), hash);
    }
    for (name, value) in &action.limits {
        hashes.insert(format!("{LIMIT_PREFIX}{name}").into(), Key::of(value));
    }
    for (holds, name) in [
        (action.leaves_temporary_files, "later actions see its temporary files"),
        (action.holds_for_any_core_count && action.runs_any_tool, "it holds for any number of cores"),
        (action.holds_for_any_level && action.has_test_runner(), "it holds for any level of processor"),
    ] {
        if holds {
            hashes.insert(format!("{TRAIT_PREFIX}{name}").into(), Key::of(&holds));
        }
    }
    if let Some(edit) = action.output_edit {
        hashes.insert(format!("{TRAIT_PREFIX}{}", edit.name).into(), Key::of(&edit.version));
    }
    hashes
}

/// The view's answer about one path, as far as telling it from another answer goes.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct AnswerHash {
    pub exists: bool,
    pub hash: Key,
    /// The [`short_hash`] of a file's content.
    pub content: Option<u64>,
}

impl AnswerHash {
    pub fn of(answer: &Answer) -> Self {
        let file = if let Answer::FileWithTime(file, _) = answer { file } else { answer };
        let content = match file {
            Answer::File { content: Some(digest), .. } => Some(short_hash(&digest.hash)),
            _ => None,
        };
        Self { exists: !matches!(answer, Answer::Absent), hash: Key::of(answer), content }
    }
}

/// The start of a hash, for uses in which a collision does little harm.
pub fn short_hash(key: &Key) -> u64 {
    key.0.first_chunk().copied().map_or(0, u64::from_le_bytes)
}

/// The recipe key under which the results of an action on one kind of device are stored.
pub(super) fn recipe_on_device(recipe: &Key, identity: &str) -> Key {
    Key::of(&(recipe, identity))
}

/// The key of the list of the devices that an action has run on.
pub(super) fn device_list_of(recipe: &Key) -> Key {
    Key::of(&("devices", recipe))
}

/// The key of the list of the processors on which an action has run, if its result depended on that.
pub(super) fn processor_list_of(action: &Action, view: &ActionView) -> Result<Key, Error> {
    Ok(Key::of(&("processors", Recipe { processor: None, ..Recipe::of(action, view)? })))
}

/// Whether the action says `=native` anywhere. A compiler then asks the processor what it is, which no sandbox can see.
pub fn is_for_this_processor(action: &Action, toolchain: &Toolchain) -> bool {
    static NATIVE: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("=native"));
    let arguments = action.arguments.iter().map(|argument| argument.as_slice());
    let files = action.files.iter().map(|(_, content)| content.as_slice());
    let variables = action.environment.values().chain(toolchain.environment.values()).map(String::as_bytes);
    arguments.chain(files).chain(variables).any(|text| NATIVE.find(text).is_some())
}
