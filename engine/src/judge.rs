//! Tests: actions whose success is more than an exit status, and which may take several processes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use forge_cache::{Key, Store, Tree};
use forge_sandbox::{
    Ask, Command, Error, Exit, Interference, Layer, Observer, Output, Question, Run, Sandbox, ViewPath,
};
use serde::{Deserialize, Serialize};

use crate::{Action, ActionView, Event, Memory, Placement, memory_kills};

pub trait Judge: Send + Sync {
    /// All that the judgement depends on, apart from the action and what it reads. It is in the recipe key.
    fn key(&self) -> Key;

    /// Runs the action's command, as often as that takes.
    fn judge(&self, bench: &mut Bench<'_>) -> Result<Judgement, Error>;

    /// The same for every shard of one test, whatever `--test-filter` selects. `None` for one that only lists cases.
    fn test_identity(&self) -> Option<Key>;

    /// The cases of an action that this machine cannot run.
    fn unrun(&self, why: &str) -> Vec<Case>;
}

#[derive(Default)]
pub struct Judgement {
    pub cases: Vec<Case>,
    /// Why the action has failed, as the end of a sentence about it.
    pub complaint: Option<String>,
    /// What `--test-filter` takes to run the failed cases alone.
    pub filter: Option<String>,
    /// Whether a pass says too little to be stored.
    pub is_fleeting: bool,
    /// The files that a person may want to see, beside the log, if all did not go well.
    pub exhibits: Tree,
    /// Whether nothing reads the files that it wrote, so that those with a secret can be left out of its result.
    pub has_no_readers: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Case {
    pub suite: String,
    pub name: String,
    pub verdict: Verdict,
    pub seconds: f64,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Passed,
    Failed,
    Skipped,
    NotRun,
    /// It failed, and then passed.
    Flaky,
}

/// Runs one action's commands, each in a sandbox of its own on the same view, and adds up what they did.
pub struct Bench<'a> {
    pub action: &'a Action,
    /// The suite and the name of each case that failed when this action last ran here.
    pub failed_before: Vec<(String, String)>,
    pub(crate) events: &'a dyn Fn(Event),
    pub(crate) command: Command,
    pub(crate) view: &'a Arc<ActionView>,
    pub(crate) sandbox: &'a dyn Sandbox,
    pub(crate) stop: &'a AtomicBool,
    pub(crate) total: Total,
}

#[derive(Default)]
pub(crate) struct Total {
    pub asked: BTreeMap<ViewPath, Ask>,
    pub output: Output,
    /// That of the last command, with what the others wrote and it did not.
    pub layer: Layer,
    /// Of the longest command, within its limit: one that beat its timeout must count as having done so.
    pub longest: Duration,
    pub memory: Memory,
    pub last_exit: Option<Exit>,
    pub observer: Option<Observer>,
    pub was_killed: bool,
    pub memory_ran_out: bool,
    pub interference: Interference,
    /// See [`Run::lowered_limits`].
    pub lowered_limits: Vec<String>,
    /// Of the device that it had.
    pub card: Option<String>,
    pub placement: Option<Placement>,
}

impl Total {
    pub fn footprint(&self) -> impl Iterator<Item = Question> {
        self.asked.iter().map(|(path, ask)| Question { path: path.clone(), ask: *ask })
    }
}

impl<'a> Bench<'a> {
    pub fn store(&self) -> &'a Store {
        &self.view.world.store
    }

    pub fn written(&self) -> &Layer {
        &self.total.layer
    }

    /// Adds a line of forge's own to the log.
    pub fn log(&mut self, line: &str) {
        self.total.output.push(&self.action.secrets.mask(format!("\n[forge: {line}]\n").as_bytes()));
    }

    /// Tells the user something at once. `text` is the end of a sentence about the action.
    pub fn note(&self, text: &str) {
        (self.events)(Event::Note(format!("{} {}", self.action.info, self.action.secrets.mask_text(text))));
    }

    /// Runs the command as `change` leaves it. What `change` depends on must be in [`Judge::key`].
    pub fn run(&mut self, change: impl FnOnce(&mut Command)) -> Result<Run, Error> {
        let mut command = self.command.clone();
        change(&mut command);
        self.view.start_counting_fetches(&self.action.inputs);
        let run = self.sandbox.run(&command, self.view.clone(), self.store(), self.stop)?;
        for note in &run.notes {
            self.note(note);
        }
        let Total { asked, output, layer, longest, memory, last_exit, observer, was_killed, .. } = &mut self.total;
        *observer = observer.filter(|it| *it == Observer::Unobserved).or(Some(run.observer));
        for Question { path, ask } in &run.footprint {
            asked.entry(path.clone()).and_modify(|known| *known = (*known).max(*ask)).or_insert(*ask);
        }
        output.push(&self.action.secrets.mask(&run.output));
        run.layer.deleted.iter().filter_map(ViewPath::under_forge).for_each(|path| layer.written.remove(path));
        run.layer.written.iter().for_each(|(path, entry)| layer.written.insert(path, entry.clone()));
        layer.deleted.clone_from(&run.layer.deleted);
        *longest = run.time.min(command.timeout.unwrap_or(Duration::MAX)).max(*longest);
        memory.peak = run.memory.iter().map(|(_, bytes)| *bytes).fold(run.peak_memory.max(memory.peak), u64::max);
        let start = memory.samples.last().map_or(0.0, |(seconds, _)| *seconds);
        memory.samples.extend(run.memory.iter().map(|(seconds, bytes)| (start + seconds, *bytes)));
        *was_killed |= memory_kills::shows_in(&run) || matches!(run.interference, Interference::Signal(_));
        *last_exit = Some(run.exit);
        self.total.memory_ran_out |= run.memory_ran_out;
        self.total.interference = run.interference;
        self.total.lowered_limits.clone_from(&run.lowered_limits);
        Ok(run)
    }
}
