//! The runners, which get the result of one action for the scheduler.
//!
//! A [`Runner`] is all that the scheduler knows. Runners wrap each other, and `build.rs` puts them together:
//!
//! ```text
//! DeviceCheckingRunner                  probes a device before a run, and after a failure
//!   ShellRunner | DeterminismRunner     only for `forge shell` and `--check-determinism`
//!     CachedRunner                      looks the action up; on a miss executes it, and stores its result
//!       LocalOrRemote                   an [`Executor`], which only runs commands and knows no cache
//!         LocalExecutor | a farm's      both through `commands.rs`, the one place that calls a sandbox
//! ```

mod cached;
mod checking_ahead;
mod commands;
mod conclusion;
mod debug;
mod device_checks;
mod device_query;
mod executor;
mod hidden_faults;
mod hints;
mod idle_stats;
mod keeping;
mod memory_kills;
mod plain_link;
mod probe;
mod processor;
mod second_run;
mod secrets;
mod selection;
mod steady_view;
pub(crate) mod temporary_files;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bstr::BString;
use forge_cache::{Key, Tree};
use forge_sandbox::{Layer, ViewPath};

pub(crate) use self::cached::CachedRunner;
pub use self::cached::{BuildPolicy, Policy, TestPolicy};
pub use self::commands::{Execution, command_for, run_commands};
pub use self::debug::{DeterminismCheck, Shell};
pub(crate) use self::debug::{DeterminismRunner, ShellRunner};
pub(crate) use self::device_checks::DeviceCheckingRunner;
pub(crate) use self::executor::LocalOrRemote;
pub use self::executor::{Executor, LocalExecutor};
pub(crate) use self::keeping::Keepable;
pub use self::memory_kills::count_memory_kills;
pub(crate) use self::probe::which_are_cached;
use crate::action_cache::{ActionResult, Chunk, ResultAddress};
use crate::model::{Action, ActionMetadata, Case, Event, Lease, MemoryUse, Problem};
use crate::state::Usage;
use crate::view::Visible;

/// All that the scheduler asks of the outside.
pub(crate) trait Runner: Sync {
    /// Finds the action's result without running it. It holds no core, and many lookups are under way at once.
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem>;

    /// Runs an action that has missed, now that it has its cores and its device.
    fn run(&self, job: &Job, context: &RunContext<'_>) -> Result<RunOutcome, Problem>;

    /// Where the action would run.
    fn destination(&self, action: &Action) -> Destination;

    /// What the action took when it last ran.
    fn usage(&self, action: &Action) -> Option<Usage>;

    /// Makes the next lookup in the view of a failed run answer [`Lookup::Needs`].
    fn remember_needs(&self, failed: &Failed, needs: Vec<ViewPath>) -> Result<(), Problem>;
}

/// An action whose dependencies are done.
pub(crate) struct Job {
    pub action: Arc<Action>,
    /// The nodes whose layers are in its view.
    pub visible: Visible,
}

pub(crate) enum Lookup {
    Hit(Success),
    /// An earlier run in the same view failed for want of these outputs of other actions.
    Needs {
        recipe_key: Key,
        paths: Vec<ViewPath>,
    },
    /// Actions with the same `recipe_key` run one after another, since the result of one is likely to serve the next.
    Miss {
        recipe_key: Key,
    },
    /// A miss that is neither run nor reported.
    Skipped,
}

/// How a call of [`Runner::run`] has ended.
pub(crate) enum RunOutcome {
    Succeeded(Success),
    Failed(Box<Failed>),
    /// The action's device is broken in this way, so the run says nothing about the action. It is to run on another.
    DeviceBroke(String),
    /// It met a shortage that other actions may have caused. The text is the end of a sentence about it.
    RunAgainAlone(String),
    /// The farm cannot take it after all. The text is the end of a sentence about its target.
    RunLocally(String),
    /// Neither the farm nor this machine can give its result. The problem is the end of a sentence about its target.
    CannotRun(Problem),
    /// The build has served its purpose, and ends here.
    EndBuild,
}

pub(crate) struct Success {
    pub result: Arc<ActionResult>,
    /// How long it ran, or `None` for a hit.
    pub seconds: Option<f64>,
    /// The part of its output to show.
    pub output: BString,
    /// Those of [`Action::regenerated`] that it read.
    pub regenerated: Vec<ViewPath>,
    pub footprint: Vec<Arc<Chunk>>,
    /// See [`crate::Finished::test_outputs`].
    pub test_outputs: Option<Tree>,
    pub memory: MemoryUse,
    pub metadata: Box<ActionMetadata>,
    pub keepable: Option<Keepable>,
}

pub(crate) struct Failed {
    pub layer: Layer,
    pub problem: Problem,
    pub seconds: f64,
    /// The part of its output to show.
    pub output: BString,
    pub cases: Vec<Case>,
    /// The paths under `/forge` that it looked for in vain. One may be the output of a missing dependency.
    pub absent: Vec<ViewPath>,
    pub footprint: Vec<Arc<Chunk>>,
    /// Where [`Runner::remember_needs`] may store what it lacked.
    pub address: Option<ResultAddress>,
    /// See [`crate::Finished::test_outputs`].
    pub test_outputs: Option<Tree>,
    /// See [`crate::TestOutcome::filter`].
    pub filter: Option<String>,
    pub memory: MemoryUse,
    pub metadata: ActionMetadata,
}

#[derive(PartialEq)]
pub(crate) enum Destination {
    Farm,
    /// If there is a farm, with the reason for not using it, as the end of a sentence about the action's target.
    ThisMachine(Option<&'static str>),
}

/// What the scheduler has set aside for one run.
pub struct Grant {
    pub cores: usize,
    /// Whether nothing else runs, because an earlier run of the action met a shortage.
    pub is_alone: bool,
    /// Whether it goes to the farm, and so holds nothing of this machine.
    pub is_remote: bool,
    pub lease: Option<Box<dyn Lease>>,
}

/// The scheduler's side of one run.
pub struct RunContext<'a> {
    /// The action's id in events.
    pub id: usize,
    pub grant: Grant,
    /// Set when the build no longer waits for the run.
    pub stop: &'a AtomicBool,
    pub events: &'a (dyn Fn(Event) + Sync),
}
