//! The two keys of an action.
//!
//! The recipe key is all that is known before the action runs. The result key adds a footprint and today's answers
//! to it. Neither holds a checkout's path, a user, a time, a job count or a target's name.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use bstr::{BString, ByteSlice, Finder};
use forge_cache::{Digest, Function, Key};
use forge_sandbox::{Ask, Error, Question, ViewPath};
use serde::{Deserialize, Serialize};

use crate::view::Answer;
use crate::{Action, ActionView, Toolchain};

/// Raise it whenever an action could behave differently under the same recipe and answers: a change to the sandbox,
/// to the fixed environment, or to what a stored result means.
const BEHAVIOUR_VERSION: u32 = 4;

/// No variable's name holds a `=`.
pub(crate) const LIMIT_PREFIX: &str = "limit=";

/// About this many questions go into one chunk.
const CHUNK_LENGTH: u8 = 128;

/// It is stored too, so that what `forge explain` says comes from what the key holds.
#[derive(Serialize, Deserialize)]
pub(crate) struct Recipe<'a> {
    pub version: u32,
    pub architecture: Cow<'a, str>,
    pub arguments: Cow<'a, [BString]>,
    pub toolchain: Key,
    pub changes_root: bool,
    /// Its variables, and after [`LIMIT_PREFIX`] its resource limits. A value may be a secret, so only its hash is here.
    pub environment: BTreeMap<Cow<'a, str>, Key>,
    pub working_folder: Cow<'a, ViewPath>,
    pub inputs: Vec<(Cow<'a, ViewPath>, Mark)>,
    pub outputs: Cow<'a, [ViewPath]>,
    pub outputs_required: bool,
    pub folders: Cow<'a, [ViewPath]>,
    pub files: Vec<(Cow<'a, ViewPath>, Key)>,
    pub discard: Cow<'a, [ViewPath]>,
    pub network: bool,
    pub judge: Option<Key>,
    pub processor: Option<Key>,
}

/// An answer, as far as telling it from another goes.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Mark {
    pub exists: bool,
    pub hash: Key,
    /// See [`short`].
    pub content: Option<u64>,
}

impl Mark {
    pub fn of(answer: &Answer) -> Self {
        let content = if let Answer::File { content, .. } = answer { content.map(|it| short(&it.hash)) } else { None };
        Self { exists: !matches!(answer, Answer::Absent), hash: Key::of(answer), content }
    }
}

/// Enough of a hash to tell a person which action wrote a file.
pub(crate) fn short(key: &Key) -> u64 {
    key.0.first_chunk().copied().map_or(0, u64::from_le_bytes)
}

impl<'a> Recipe<'a> {
    pub fn of(action: &'a Action, view: &ActionView) -> Result<Self, Error> {
        let answer = |input| {
            let asked = view.resolve(input)?.map(|path| view.answer(&Question { path, ask: Ask::Content }));
            Ok((Cow::Borrowed(input), Mark::of(&asked.unwrap_or(Ok(Answer::Absent))?)))
        };
        Ok(Self {
            version: BEHAVIOUR_VERSION,
            architecture: std::env::consts::ARCH.into(),
            arguments: Cow::Borrowed(&action.arguments),
            toolchain: view.toolchain.key(),
            changes_root: action.changes_root,
            environment: hashed_environment(action),
            working_folder: Cow::Borrowed(&action.working_folder),
            inputs: action.inputs.iter().map(answer).collect::<Result<_, Error>>()?,
            outputs: Cow::Borrowed(&action.outputs),
            outputs_required: action.outputs_required,
            folders: Cow::Borrowed(&action.folders),
            files: action.files.iter().map(|(path, content)| (Cow::Borrowed(path), Key::of(content))).collect(),
            discard: Cow::Borrowed(&action.discard),
            network: action.network,
            judge: action.judge.as_ref().map(|judge| judge.key()),
            processor: is_for_this_processor(action, &view.toolchain).then(|| view.world.processor()),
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
    hashes
}

/// The recipe key of an action that runs on one device.
pub(crate) fn on_device(recipe: &Key, identity: &str) -> Key {
    Key::of(&(recipe, identity))
}

/// The key of the list of the devices that an action has run on.
pub(crate) fn devices_of(recipe: &Key) -> Key {
    Key::of(&("devices", recipe))
}

/// Whether Clang, lld or llvm-ar would write one of `outputs` at `path` first. They make such a name up, and take
/// another if it is there. So that it was absent decides nothing, and would only give each run a key of its own.
pub(crate) fn is_random_draft(path: &ViewPath, outputs: &[ViewPath]) -> bool {
    let is_draft_of = |output: &ViewPath| {
        let extension: &[u8] = &output.name()[output.name().rfind_byte(b'.').unwrap_or(output.name().len())..];
        let (output, stem) = (output.as_bytes(), &output.as_bytes()[..output.as_bytes().len() - extension.len()]);
        let forms = [
            ([stem, b"-"].concat(), 8, [extension, b".tmp"].concat()),
            ([output, b".tmp"].concat(), 7, Vec::new()),
            ([output, b".temp-archive-"].concat(), 7, b".a".into()),
        ];
        forms.into_iter().any(|(start, length, end)| {
            let middle = path.as_bytes().strip_prefix(&*start).and_then(|rest| rest.strip_suffix(&*end));
            middle.is_some_and(|digits| digits.len() == length && digits.iter().all(u8::is_ascii_hexdigit))
        })
    };
    (path.name().contains_str(".tmp") || path.name().contains_str(".temp-")) && outputs.iter().any(is_draft_of)
}

pub(crate) fn is_for_this_processor(action: &Action, toolchain: &Toolchain) -> bool {
    static NATIVE: LazyLock<Finder<'static>> = LazyLock::new(|| Finder::new("=native"));
    (action.arguments.iter().map(|argument| argument.as_slice()))
        .chain(action.files.iter().map(|(_, content)| content.as_slice()))
        .chain(action.environment.values().chain(toolchain.environment.values()).map(String::as_bytes))
        .any(|text| NATIVE.find(text).is_some())
}

/// What `-march=native` depends on, and learns from an instruction that no sandbox can observe.
pub(crate) static PROCESSOR: LazyLock<Key> = LazyLock::new(|| {
    let fields = ["vendor_id", "cpu family", "model", "cache size", "flags", "Features", "CPU implementer", "CPU part"];
    let all = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
    let first_core = all.lines().take_while(|line| !line.is_empty());
    Key::of(&String::from_iter(first_core.filter(|line| fields.iter().any(|field| line.starts_with(field)))))
});

/// A run of sorted questions, either all about the toolchain or all about `/forge`.
///
/// Chunks end where the hash of a path says so. Footprints that differ in a few paths thus share most of their
/// chunks, which are stored once and, for the toolchain, answered once in a build.
pub(crate) struct Chunk {
    pub digest: Digest,
    pub questions: Vec<Question>,
}

impl Chunk {
    pub fn split(footprint: &[Question], function: Function) -> Vec<Arc<Self>> {
        let (project, toolchain): (Vec<_>, Vec<_>) =
            footprint.iter().cloned().partition(|question| question.path.under_forge().is_some());
        let ends_a_chunk = |question: &Question| Key::of(&question.path).0[0].is_multiple_of(CHUNK_LENGTH);
        let chunks = toolchain.split_inclusive(ends_a_chunk).chain(project.split_inclusive(ends_a_chunk));
        chunks.map(|run| Arc::new(Self { digest: function.digest(&encode(run)), questions: run.to_vec() })).collect()
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        encode(&self.questions)
    }

    pub fn answers(&self, view: &ActionView) -> Result<Key, Error> {
        let ask = || self.questions.iter().map(|question| view.answer(question)).collect::<Result<Vec<_>, _>>();
        if self.questions.first().is_some_and(|question| question.path.under_forge().is_some()) {
            return Ok(Key::of(&ask()?));
        }
        let (memory, name) = (&view.machine.toolchain_answers, (self.digest, view.surroundings()));
        if let Some(key) = memory.read().get(&name) {
            return Ok(*key);
        }
        let key = Key::of(&ask()?);
        memory.write().insert(name, key);
        Ok(key)
    }
}

fn encode(questions: &[Question]) -> Vec<u8> {
    postcard::to_stdvec(questions).expect("a slice knows its length")
}

pub(crate) fn result_key(recipe: &Key, footprint: &[Arc<Chunk>], view: &ActionView) -> Result<Key, Error> {
    let answered = footprint.iter().map(|chunk| Ok((chunk.digest, chunk.answers(view)?)));
    Ok(Key::of(&(recipe, answered.collect::<Result<Vec<_>, Error>>()?)))
}
