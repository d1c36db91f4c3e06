//! For how long a command on the farm is waited for.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::operation::Follower;
use super::{FarmError, Progress, Properties, Stage};

/// Before the user is told that no worker has such properties so far.
const QUIET_WAIT: Duration = Duration::from_secs(10);
/// For a command with no timeout, on a server that does not say whether it has started.
const LONGEST_UNTOLD: Duration = Duration::from_secs(2 * 3600);

/// What all the commands of a build have come to.
#[derive(Default)]
pub(super) struct Activity {
    running: usize,
    last_start_or_end: Option<Instant>,
    standing: BTreeMap<Properties, Standing>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Standing {
    Served,
    Overdue,
    Unmatched,
}

impl Activity {
    pub fn has_given_up_on(&self, properties: &Properties) -> bool {
        self.standing.get(properties) == Some(&Standing::Unmatched)
    }

    fn note_start_or_end(&mut self, properties: &Properties) {
        self.last_start_or_end = Some(Instant::now());
        self.standing.insert(properties.clone(), Standing::Served);
    }
}

/// One command, from its sending to its end.
pub(super) struct Watch<'a> {
    activity: &'a Mutex<Activity>,
    /// See [`super::FarmOptions::wait`].
    wait: Duration,
    properties: &'a Properties,
    timeout: Option<Duration>,
    stop: &'a AtomicBool,
    tell: &'a dyn Fn(Progress),
    /// The name of its operation, its stage, and since when.
    state: RefCell<(Option<String>, Stage, Instant)>,
}

impl<'a> Watch<'a> {
    pub fn new(
        (activity, wait): (&'a Mutex<Activity>, Duration),
        (properties, timeout): (&'a Properties, Option<Duration>),
        stop: &'a AtomicBool,
        tell: &'a dyn Fn(Progress),
    ) -> Self {
        let state = RefCell::new((None, Stage::Queued, Instant::now()));
        Self { activity, wait, properties, timeout, stop, tell, state }
    }

    fn enter(&self, new: Stage) {
        let ((_, stage, since), mut activity) = (&mut *self.state.borrow_mut(), self.activity.lock());
        let [ran, runs] = [&*stage, &new].map(|stage| matches!(stage, Stage::Running(_)));
        if ran != runs {
            activity.running = if runs { activity.running + 1 } else { activity.running - 1 };
            activity.note_start_or_end(self.properties);
        }
        (*stage, *since) = (new, Instant::now());
    }

    /// It has run, whether or not the server said when it began.
    pub fn end(self) {
        self.activity.lock().note_start_or_end(self.properties);
    }

    fn longest_untold(&self) -> Duration {
        self.timeout.unwrap_or(LONGEST_UNTOLD).saturating_add(self.wait)
    }

    pub fn why_it_was_abandoned(&self) -> FarmError {
        match self.state.borrow().1 {
            _ if self.stop.load(Relaxed) => FarmError::Stopped,
            Stage::Queued => {
                self.activity.lock().standing.insert(self.properties.clone(), Standing::Unmatched);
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

impl Follower for Watch<'_> {
    fn name(&self) -> Option<String> {
        self.state.borrow().0.clone()
    }

    fn hear(&self, name: String, stage: Option<Stage>) {
        self.state.borrow_mut().0 = Some(name);
        if let Some(stage) = stage.filter(|stage| *stage != self.state.borrow().1) {
            self.enter(stage.clone());
            (self.tell)(Progress::Stage(stage));
        }
    }

    /// A long queue is no fault while this build's other commands run: they may be what it waits for.
    fn goes_on(&self) -> bool {
        let ((_, stage, since), mut activity) = (&*self.state.borrow(), self.activity.lock());
        let idle = activity.last_start_or_end.map_or(*since, |last| last.max(*since)).elapsed();
        let is_in_time = match stage {
            Stage::Untold => idle < self.longest_untold(),
            Stage::Running(_) => self.timeout.is_none_or(|limit| since.elapsed() < limit.saturating_add(self.wait)),
            Stage::Queued => {
                if since.elapsed() > QUIET_WAIT.min(self.wait / 2) && !activity.standing.contains_key(self.properties) {
                    activity.standing.insert(self.properties.clone(), Standing::Overdue);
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
        self.enter(Stage::Queued);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// With no wait at all, so that only what has no end goes on.
    fn watch<'a>(activity: &'a Mutex<Activity>, timeout: Option<Duration>, stage: Stage) -> Watch<'a> {
        static NONE: Properties = Properties::new();
        static STOP: AtomicBool = AtomicBool::new(false);
        let watch = Watch::new((activity, Duration::ZERO), (&NONE, timeout), &STOP, &|_| {});
        watch.hear("name".into(), Some(stage));
        watch
    }

    #[test]
    fn a_queue_is_waited_for_only_while_another_command_is_known_to_run() {
        for (stage, goes_on) in [(Stage::Running("worker".into()), true), (Stage::Untold, false)] {
            let activity = Mutex::default();
            let (other, queued) = (watch(&activity, None, stage), watch(&activity, None, Stage::Queued));
            assert_eq!((other.goes_on(), queued.goes_on()), (true, goes_on));
            drop(other);
            assert!(!queued.goes_on() && matches!(queued.why_it_was_abandoned(), FarmError::Unmatched));
        }
    }

    #[test]
    fn a_server_that_tells_no_stage_is_not_waited_for_past_the_timeout() {
        let activity = Mutex::default();
        let untold = watch(&activity, Some(Duration::ZERO), Stage::Untold);
        assert!(!untold.goes_on() && matches!(untold.why_it_was_abandoned(), FarmError::Hopeless(_)));
    }
}
