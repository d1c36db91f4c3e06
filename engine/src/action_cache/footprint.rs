//! A footprint, which is all that a run asked about its files, and the result key that comes from it.
//!
//! The result key is a hash of the recipe key, the footprint, the answers that the view gives to it, and the order of
//! its files' times. So a stored result is found only by a view that would have told the run the very same things.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::{Digest, DigestFunction, Key, References, Store, encode};
use forge_sandbox::{Ask, Error, Question, View, ViewPath};

use super::keys::{device_list_of, is_for_this_processor, processor_list_of, recipe_on_device};
use crate::model::Action;
use crate::view::{ActionView, Fact};

/// About this many questions go into one chunk.
const CHUNK_LENGTH: u8 = 128;
/// A large project's configure has this many chunks, and the whole build waits for its lookup.
const CHUNKS_WORTH_A_THREAD: usize = 64;

/// A part of a footprint: sorted questions, either all about the toolchain or all about `/forge`.
///
/// A chunk ends where the hash of a path says so. Footprints that differ in a few paths thus share most of their chunks.
/// Those are stored once, and the ones about the toolchain are answered once in a build.
pub(crate) struct Chunk {
    pub digest: Digest,
    pub questions: Vec<Question>,
}

impl Chunk {
    fn split(footprint: Vec<Question>, function: DigestFunction) -> Vec<Arc<Self>> {
        let (project, toolchain): (Vec<_>, Vec<_>) =
            footprint.into_iter().partition(|question| question.path.under_forge().is_some());
        let ends_a_chunk = |question: &Question| Key::of(&question.path).0[0].is_multiple_of(CHUNK_LENGTH);
        let mut chunks = Vec::new();
        for questions in toolchain.split_inclusive(ends_a_chunk).chain(project.split_inclusive(ends_a_chunk)) {
            chunks.push(Arc::new(Self { digest: function.digest(&encode(&questions)), questions: questions.to_vec() }));
        }
        chunks
    }

    pub fn load(store: &Store, digest: &Digest) -> forge_cache::Result<Arc<Self>> {
        let bytes = store.index.record(digest)?;
        let questions = postcard::from_bytes(&bytes).map_err(|_| forge_cache::Error::Lost(*digest))?;
        Ok(Arc::new(Self { digest: *digest, questions }))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        encode(&self.questions)
    }

    pub fn is_about_the_project(&self) -> bool {
        self.questions.first().is_some_and(|first| first.path.under_forge().is_some())
    }

    /// A hash of the answers that `view` gives to these questions.
    pub fn answers(&self, view: &ActionView) -> Result<Key, Error> {
        let ask = || self.questions.iter().map(|question| view.answer(question)).collect::<Result<Vec<_>, _>>();
        if self.is_about_the_project() {
            return Ok(Key::of(&ask()?));
        }
        let known = &view.generation.toolchain_answers;
        let name = (self.digest, view.toolchain_settings());
        if let Some(key) = known.read().get(&name) {
            return Ok(*key);
        }
        let key = Key::of(&ask()?);
        known.write().insert(name, key);
        Ok(key)
    }
}

pub(super) fn result_key(recipe: &Key, footprint: &[Arc<Chunk>], view: &ActionView) -> Result<Key, Error> {
    let answered = answer_all(footprint, view)?;
    let questions = footprint.iter().flat_map(|chunk| &chunk.questions);
    let saw_real_times = || questions.clone().any(|question| Fact::at(&question.path) == Some(Fact::RealTimes));
    let times = view.order_of_times(questions.clone(), view.compares_times && saw_real_times())?;
    Ok(Key::of(&(recipe, answered, times)))
}

/// Each chunk's digest, with the hash of its answers.
fn answer_all(chunks: &[Arc<Chunk>], view: &ActionView) -> Result<Vec<(Digest, Key)>, Error> {
    let answer = |chunks: &[Arc<Chunk>]| -> Result<Vec<_>, Error> {
        chunks.iter().map(|chunk| Ok((chunk.digest, chunk.answers(view)?))).collect()
    };
    if chunks.len() < CHUNKS_WORTH_A_THREAD {
        return answer(chunks);
    }
    let (first, second) = chunks.split_at(chunks.len() / 2);
    std::thread::scope(|scope| {
        let second = scope.spawn(|| answer(second));
        let first = answer(first);
        let second = second.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok([first?, second?].concat())
    })
}

/// Where the result of a run belongs in the cache.
pub struct ResultAddress {
    /// For a run on a device, it holds that device's identity.
    pub(super) recipe: Key,
    pub(crate) footprint: Vec<Arc<Chunk>>,
    pub(super) result_key: Key,
    /// What the entry refers to, apart from the result's own files.
    pub(crate) references: References,
}

impl ResultAddress {
    /// Of a run that has `asked` those questions of `view`.
    pub(crate) fn of(
        action: &Action,
        view: &ActionView,
        mut recipe: Key,
        device: Option<&str>,
        asked: &BTreeMap<ViewPath, Ask>,
    ) -> Result<Self, Error> {
        let mut references = if action.shareable { References::default() } else { References::local() };
        if let Some(device) = device {
            references.list(device_list_of(&recipe), &device);
            recipe = recipe_on_device(&recipe, device);
        }
        if asked
            .keys()
            .any(|path| matches!(Fact::at(path), Some(Fact::Cpuinfo | Fact::Cores | Fact::Features | Fact::Devices)))
            || is_for_this_processor(action, &view.toolchain)
        {
            references.list(processor_list_of(action, view)?, &view.processor());
        }
        let mut questions = Vec::with_capacity(asked.len());
        for (path, &ask) in asked {
            if !(is_temporary_name_of_output(path, &action.outputs) && matches!(view.look_up(path), Ok(None))) {
                questions.push(Question { path: path.clone(), ask });
            }
        }
        let footprint = Chunk::split(questions, view.world.store.function);
        Ok(Self { recipe, result_key: result_key(&recipe, &footprint, view)?, footprint, references })
    }

    pub(super) fn chunk_digests(&self) -> Vec<Digest> {
        self.footprint.iter().map(|chunk| chunk.digest).collect()
    }
}

/// Whether Clang, lld or llvm-ar would write one of `outputs` at `path` first. They make such a name up, and take
/// another if it is there. So that it was absent decides nothing, and would only give each run a key of its own.
fn is_temporary_name_of_output(path: &ViewPath, outputs: &[ViewPath]) -> bool {
    if !path.name().contains_str(".tmp") && !path.name().contains_str(".temp-") {
        return false;
    }
    let has_random_digits_between = |start: &[u8], count: usize, end: &[u8]| {
        let middle = path.as_bytes().strip_prefix(start).and_then(|rest| rest.strip_suffix(end));
        middle.is_some_and(|digits| digits.len() == count && digits.iter().all(u8::is_ascii_hexdigit))
    };
    outputs.iter().any(|output| {
        let name = output.name();
        let extension: &[u8] = &name[name.rfind_byte(b'.').unwrap_or(name.len())..];
        let output = output.as_bytes();
        let stem = &output[..output.len() - extension.len()];
        has_random_digits_between(&[stem, b"-"].concat(), 8, &[extension, b".tmp"].concat())
            || has_random_digits_between(&[output, b".tmp"].concat(), 7, b"")
            || has_random_digits_between(&[output, b".temp-archive-"].concat(), 7, b".a")
    })
}
