//! The differences between two runs of one action, in words.

use std::collections::{BTreeMap, BTreeSet};

use bstr::{BString, ByteSlice};
use forge_cache::{Key, Store};
use forge_sandbox::{Ask, Question, ViewPath};

use super::ExecutionRecord;
use super::record::{ShortAnswer, load};
use crate::action_cache::{LIMIT_PREFIX, Recipe, TRAIT_PREFIX, short_hash};
use crate::view::{Fact, GitQuestion, SelectionQuestion, interface, loader_cache};

/// One difference between two runs.
#[derive(Clone)]
pub struct Change {
    pub subject: Subject,
    /// The end of a sentence about the subject. For [`Subject::Action`] it is a whole one.
    pub what: String,
    /// If another action caused the change, one of these is in its [`crate::ActionMetadata::wrote`].
    pub clues: Vec<u64>,
}

#[derive(Clone)]
pub enum Subject {
    Action,
    Device,
    /// A file or a folder.
    Path(ViewPath),
}

impl ExecutionRecord<'_> {
    /// What this run had that the `earlier` one did not. A question that only one of them asked is a consequence of
    /// another difference, and is left out.
    pub fn changes_since(&self, earlier: &Self, store: &Store) -> Vec<Change> {
        let mut changes = Vec::new();
        for what in recipe_changes(&earlier.recipe, &self.recipe) {
            changes.push(Change { subject: Subject::Action, what, clues: Vec::new() });
        }
        if earlier.device != self.device {
            let before = earlier.device.as_deref().unwrap_or("none");
            let now = self.device.as_deref().unwrap_or("none");
            changes.push(Change {
                subject: Subject::Device,
                what: format!("is {now}, not {before}"),
                clues: Vec::new(),
            });
        }
        // Another version hashes the same answers differently.
        if earlier.recipe.version != self.recipe.version {
            return changes;
        }
        let earlier_answers = earlier.answers_apart_from(self, store);
        let mut named = BTreeSet::new();
        for ((path, ask), now) in self.answers_apart_from(earlier, store) {
            let Some(before) = earlier_answers.get(&(path.clone(), ask)) else { continue };
            if before.hash == now.hash || !named.insert(path.clone()) {
                continue;
            }
            if let Some(what) = describe_made_up(&path) {
                changes.push(Change { subject: Subject::Action, what, clues: Vec::new() });
                continue;
            }
            if let Some(library) = interface::library_asked_at(&path) {
                let clues = vec![short_hash(&Key::of(&library))];
                changes.push(Change { subject: Subject::Path(library), what: "has another interface".into(), clues });
                continue;
            }
            let what = if !before.exists {
                "appeared"
            } else if !now.exists {
                "is gone"
            } else if now.content.is_none() && ask == Ask::Content {
                "has other entries"
            } else {
                "changed"
            };
            let mut clues = Vec::from_iter(now.content);
            clues.push(short_hash(&Key::of(&path)));
            changes.push(Change { subject: Subject::Path(path), what: what.into(), clues });
        }
        changes
    }

    /// This run's answers, but for the chunks that `other` has with the same answers.
    fn answers_apart_from(&self, other: &Self, store: &Store) -> BTreeMap<(ViewPath, Ask), ShortAnswer> {
        let own = Vec::from_iter(self.chunks.iter().filter(|chunk| !other.chunks.contains(chunk)));
        store.fetch_records(&Vec::from_iter(own.iter().flat_map(|(chunk, answers)| [*chunk, *answers]))).ok();
        let mut found = BTreeMap::new();
        for (chunk, answers) in own {
            let questions = load::<Vec<Question>>(store, chunk).unwrap_or_default();
            let answers = load::<Vec<ShortAnswer>>(store, answers).unwrap_or_default();
            for (question, answer) in questions.into_iter().zip(answers) {
                found.insert((question.path, question.ask), answer);
            }
        }
        for (input, answer) in &self.recipe.inputs {
            found.insert((input.clone().into_owned(), Ask::Content), (*answer).into());
        }
        found
    }
}

/// The change to the answer at `path`, if that stands for a question and is no real file.
fn describe_made_up(path: &ViewPath) -> Option<String> {
    if let Some(fact) = Fact::at(path) {
        return Some(format!("{} changed", fact.name()));
    }
    if let Some(name) = loader_cache::library_asked_at(path) {
        return Some(format!("the entry for {name} in /etc/ld.so.cache changed"));
    }
    match SelectionQuestion::at(path) {
        Some(SelectionQuestion::CodeRun(_)) => return Some("code that it runs changed".into()),
        Some(SelectionQuestion::Module(module)) => return Some(format!("the functions of {module} are not recorded")),
        Some(SelectionQuestion::Bindings(library)) => {
            return Some(format!("what {library} uses of the program changed"));
        }
        None => {}
    }
    let question = GitQuestion::at(path)?;
    Some(format!("`{question}` has another answer (`git = False` on a `cmake_project` hides Git)"))
}

/// Names the words that only one of two commands has.
fn command_change(before: &[BString], now: &[BString]) -> String {
    let before = bstr::join(" ", before).to_str_lossy().into_owned();
    let now = bstr::join(" ", now).to_str_lossy().into_owned();
    match (&*words_only_in(&before, &now), &*words_only_in(&now, &before)) {
        ("", "") => "its command has its words in another order".into(),
        ("", new) => format!("its command gained `{new}`"),
        (old, "") => format!("its command lost `{old}`"),
        (old, new) => format!("its command has `{new}` for `{old}`"),
    }
}

fn words_only_in(command: &str, other: &str) -> String {
    let others = BTreeSet::from_iter(other.split_whitespace());
    let own = Vec::from_iter(command.split_whitespace().filter(|word| !others.contains(word)));
    format!("{:.200}", own.join(" "))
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
        test_runner,
        processor,
    } = now;
    let mut changes = Vec::new();
    if *arguments != before.arguments {
        changes.push(command_change(&before.arguments, arguments));
    }
    let names = BTreeSet::from_iter(environment.keys().chain(before.environment.keys()));
    let variables = names.into_iter().filter(|name| environment.get(*name) != before.environment.get(*name));
    for name in variables {
        if let Some(limit) = name.strip_prefix(LIMIT_PREFIX) {
            changes.push(format!("its limit on `{limit}` changed"));
        } else if let Some(sentence) = name.strip_prefix(TRAIT_PREFIX) {
            changes.push(format!("whether {sentence} changed"));
        } else {
            changes.push(format!("its variable {name} changed"));
        }
    }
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
        (*test_runner != before.test_runner, "its cases, or how they are run, changed"),
    ];
    changes.extend(parts.into_iter().filter(|(has_changed, _)| *has_changed).map(|(_, what)| what.to_owned()));
    changes
}
