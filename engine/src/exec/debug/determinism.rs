//! Runs actions a second time, and reports those whose outputs then differ.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forge_cache::Entry;
use forge_sandbox::{Layer, ViewPath, temporary};

use crate::exec::steady_view::in_steady_view;
use crate::exec::{Destination, Executor, Failed, Job, Lookup, RunContext, RunOutcome, Runner};
use crate::model::{Action, Blame, Event, Problem};
use crate::state::Usage;
use crate::view::World;

const MOST_FILES_NAMED: usize = 10;

/// A wish to check some actions, and whether any was found.
pub struct DeterminismCheck {
    /// The actions that [match](crate::Info::matches) this are checked.
    part: String,
    has_checked_any: AtomicBool,
}

impl DeterminismCheck {
    pub fn new(part: String) -> Self {
        Self { part, has_checked_any: false.into() }
    }

    pub fn has_checked_any(&self) -> bool {
        self.has_checked_any.load(Ordering::Relaxed)
    }

    /// A test is never checked: it writes its times, and nothing reads what it leaves.
    fn covers(&self, action: &Action) -> bool {
        !action.has_test_runner() && action.cacheable && action.info.matches(&self.part)
    }
}

pub(crate) struct DeterminismRunner<'a> {
    pub inner: &'a dyn Runner,
    pub executor: &'a dyn Executor,
    pub world: &'a Arc<World>,
    pub check: &'a DeterminismCheck,
}

impl Runner for DeterminismRunner<'_> {
    fn look_up(&self, job: &Job) -> Result<Lookup, Problem> {
        match self.inner.look_up(job)? {
            // The second run needs a core, as a miss does.
            Lookup::Hit(_) if self.check.covers(&job.action) => Ok(Lookup::Miss { recipe_key: job.action.identity() }),
            lookup => Ok(lookup),
        }
    }

    /// The first result stands, whatever the second run gives.
    fn run(&self, job: &Job, context: &RunContext<'_>) -> Result<RunOutcome, Problem> {
        let action = &job.action;
        let mut outcome = self.inner.run(job, context)?;
        if let RunOutcome::Succeeded(success) = &mut outcome
            && self.check.covers(action)
        {
            self.check.has_checked_any.store(true, Ordering::Relaxed);
            let again = in_steady_view(self.world, job, |view| self.executor.execute(action, view, context))?;
            success.seconds = Some(again.seconds);
            let problem = match again.failure_reason {
                Some(reason) => {
                    Some(Problem::new(Blame::Action, format!("{} {reason} when it ran again", action.info)))
                }
                None => compare(action, &success.result.layer, &again.layer),
            };
            if let Some(problem) = problem {
                (context.events)(Event::Problem(problem));
            }
        }
        Ok(outcome)
    }

    fn destination(&self, action: &Action) -> Destination {
        self.inner.destination(action)
    }

    fn usage(&self, action: &Action) -> Option<Usage> {
        self.inner.usage(action)
    }

    fn remember_needs(&self, failed: &Failed, needs: Vec<ViewPath>) -> Result<(), Problem> {
        self.inner.remember_needs(failed, needs)
    }
}

/// Names what differs among the declared outputs, or among all that was written if the action declares none.
fn compare(action: &Action, first: &Layer, again: &Layer) -> Option<Problem> {
    let counts = |path: &ViewPath| {
        if action.outputs.is_empty() {
            path.under(temporary::IN_VIEW).is_none()
                && !action.conventions.unstable_files.iter().any(|name| path.name() == *name)
        } else {
            action.outputs.iter().any(|output| path.under(output).is_some())
        }
    };
    let written = first.written.iter().chain(again.written.iter()).map(|(path, _)| ViewPath::forge().join(path));
    let differing = BTreeSet::from_iter(written.filter(|path| counts(path) && first.get(path) != again.get(path)));
    if differing.is_empty() {
        return None;
    }
    let mut message = format!("{} is not deterministic:", action.info);
    for path in differing.iter().take(MOST_FILES_NAMED) {
        message += &format!("\n  {path} was {}, and is {}", describe(first.get(path)), describe(again.get(path)));
    }
    if differing.len() > MOST_FILES_NAMED {
        message += &format!("\n  and {} more", differing.len() - MOST_FILES_NAMED);
    }
    Some(Problem::new(Blame::Action, message).hint("look for a time, a random name or an unsorted list"))
}

fn describe(entry: Option<&Entry>) -> String {
    match entry {
        Some(Entry::File { digest, .. }) => format!("{:.12} ({} bytes)", digest.hash.to_string(), digest.size),
        Some(Entry::Link(target)) => format!("a link to {target}"),
        Some(Entry::Folder(_)) => "a folder".into(),
        None => "absent".into(),
    }
}
