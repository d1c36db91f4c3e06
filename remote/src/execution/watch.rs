//! Decides for how long to wait for a command on the farm.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::operation::OperationObserver;
use super::{FarmError, Progress, Properties, Stage};

/// How long a command is queued before the user is told that no worker has taken one with its properties so far.
const QUIET_WAIT: Duration = Duration::from_secs(10);
/// How long to wait for a command with no timeout, on a server that does not say whether it has started.
const LONGEST_UNTOLD: Duration = Duration::from_secs(2 * 3600);

/// What the farm is doing for this build, over all of its commands.
#[derive(Default)]
pub(super) struct Activity {
    running: usize,
    last_start_or_end: Option<Instant>,
    worker_matches: BTreeMap<Properties, WorkerMatch>,
}

/// Whether the farm has a worker for the commands with one set of properties.
#[derive(Clone, Copy, PartialEq, Eq)]
enum WorkerMatch {
    /// A worker has taken such a command.
    Matched,
    /// None has yet, and the user has been told.
    Overdue,
    /// None did in time, so later commands with these properties fail at once.
    Unmatched,
}

impl Activity {
    pub fn has_given_up_on(&self, properties: &Properties) -> bool {
        self.worker_matches.get(properties) == Some(&WorkerMatch::Unmatched)
    }

    fn note_start_or_end(&mut self, properties: &Properties) {
        self.last_start_or_end = Some(Instant::now());
        self.worker_matches.insert(properties.clone(), WorkerMatch::Matched);
    }
}

/// Tracks one command from its upload to its end, and keeps the build's [`Activity`] up to date.
pub(super) struct Watch<'a> {
    activity: &'a Mutex<Activity>,
    /// See [`super::FarmOptions::wait`].
    wait: Duration,
    properties: &'a Properties,
    timeout: Option<Duration>,
    stop: &'a AtomicBool,
    tell: &'a dyn Fn(Progress),
    state: RefCell<State>,
}

struct State {
    operation_name: Option<String>,
    stage: Stage,
    /// When the command entered `stage`.
    since: Instant,
}

impl<'a> Watch<'a> {
    pub fn new(
        activity: &'a Mutex<Activity>,
        wait: Duration,
        properties: &'a Properties,
        timeout: Option<Duration>,
        stop: &'a AtomicBool,
        tell: &'a dyn Fn(Progress),
    ) -> Self {
        let state = RefCell::new(State { operation_name: None, stage: Stage::Queued, since: Instant::now() });
        Self { activity, wait, properties, timeout, stop, tell, state }
    }

    fn enter(&self, stage: Stage) {
        let mut state = self.state.borrow_mut();
        let mut activity = self.activity.lock();
        let was_running = matches!(state.stage, Stage::Running(_));
        let is_running = matches!(stage, Stage::Running(_));
        if was_running != is_running {
            activity.running = if is_running { activity.running + 1 } else { activity.running - 1 };
            activity.note_start_or_end(self.properties);
        }
        state.stage = stage;
        state.since = Instant::now();
    }

    /// Notes that the command has run, whether or not the server said when it began.
    pub fn end(self) {
        self.activity.lock().note_start_or_end(self.properties);
    }

    fn longest_untold(&self) -> Duration {
        self.timeout.unwrap_or(LONGEST_UNTOLD).saturating_add(self.wait)
    }

    /// The error for a command that is no longer waited for. If it never left the queue, its properties are given up
    /// on.
    pub fn why_it_was_abandoned(&self) -> FarmError {
        if self.stop.load(Relaxed) {
            return FarmError::Stopped;
        }
        match self.state.borrow().stage {
            Stage::Queued => {
                self.activity.lock().worker_matches.insert(self.properties.clone(), WorkerMatch::Unmatched);
                FarmError::Unmatched
            }
            Stage::Running(_) => FarmError::Failed("a worker kept it long past its timeout".into()),
            Stage::Untold => FarmError::Hopeless(format!(
                "it has ended no action for {} s, and does not say whether a worker has this one",
                self.longest_untold().as_secs()
            )),
        }
    }
}

impl OperationObserver for Watch<'_> {
    fn operation_name(&self) -> Option<String> {
        self.state.borrow().operation_name.clone()
    }

    fn on_update(&self, name: String, stage: Option<Stage>) {
        self.state.borrow_mut().operation_name = Some(name);
        if let Some(stage) = stage
            && stage != self.state.borrow().stage
        {
            self.enter(stage.clone());
            (self.tell)(Progress::Stage(stage));
        }
    }

    /// A long queue is no fault while this build's other commands run: they may be what it waits for.
    fn keeps_waiting(&self) -> bool {
        let State { stage, since, .. } = &*self.state.borrow();
        let mut activity = self.activity.lock();
        let idle = activity.last_start_or_end.map_or(*since, |last| last.max(*since)).elapsed();
        let is_in_time = match stage {
            Stage::Untold => idle < self.longest_untold(),
            Stage::Running(_) => self.timeout.is_none_or(|limit| since.elapsed() < limit.saturating_add(self.wait)),
            Stage::Queued => {
                if since.elapsed() > QUIET_WAIT.min(self.wait / 2)
                    && !activity.worker_matches.contains_key(self.properties)
                {
                    activity.worker_matches.insert(self.properties.clone(), WorkerMatch::Overdue);
                    (self.tell)(Progress::Overdue);
                }
                activity.running > 0 || idle < self.wait
            }
        };
        is_in_time && !self.stop.load(Relaxed)
    }
}

impl Drop for Watch<'_> {
    fn drop(&mut self) {
        // This takes the command out of the count of running ones.
        self.enter(Stage::Queued);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A watch with a wait of zero, so that it keeps waiting only where no deadline applies.
    fn watch<'a>(activity: &'a Mutex<Activity>, timeout: Option<Duration>, stage: Stage) -> Watch<'a> {
        static NONE: Properties = Properties::new();
        static STOP: AtomicBool = AtomicBool::new(false);
        let watch = Watch::new(activity, Duration::ZERO, &NONE, timeout, &STOP, &|_| {});
        watch.on_update("name".into(), Some(stage));
        watch
    }

    #[test]
    fn a_queue_is_waited_for_only_while_another_command_is_known_to_run() {
        for (stage, keeps_waiting) in [(Stage::Running("worker".into()), true), (Stage::Untold, false)] {
            let activity = Mutex::default();
            let other = watch(&activity, None, stage);
            let queued = watch(&activity, None, Stage::Queued);
            assert_eq!((other.keeps_waiting(), queued.keeps_waiting()), (true, keeps_waiting));
            drop(other);
            assert!(!queued.keeps_waiting() && matches!(queued.why_it_was_abandoned(), FarmError::Unmatched));
        }
    }

    #[test]
    fn a_server_that_tells_no_stage_is_not_waited_for_past_the_timeout() {
        let activity = Mutex::default();
        let untold = watch(&activity, Some(Duration::ZERO), Stage::Untold);
        assert!(!untold.keeps_waiting() && matches!(untold.why_it_was_abandoned(), FarmError::Hopeless(_)));
    }
}
