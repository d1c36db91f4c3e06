//! `forge watch`, which builds and tests again after each save.
//!
//! The events only say when to start. Each build finds out for itself what has changed, as any other does.

mod events;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::os::unix::process::CommandExt;
use std::sync::atomic::Ordering;
use std::sync::{Arc, mpsc};

use forge_cache::Signature;
use forge_engine::{Blame, Problem, RealPath, Workspace, World};
use parking_lot::Mutex;
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::Signals;

use self::events::FileEvents;
use crate::arguments::{Reports, Selected};
use crate::exit_status::exit_status;
use crate::interrupt::INTERRUPTED;
use crate::report::Report;
use crate::session::{Goal, Session, Watcher};
use crate::settings::Settings;

/// It is locked while `forge watch` has nothing to do, so that the main thread's watchdog sleeps too.
pub(super) static IDLE: Mutex<()> = Mutex::new(());

/// The world of the latest build.
type LatestWorld = Arc<Mutex<Option<Arc<World>>>>;

enum Message {
    Changed(Vec<RealPath>),
    Failed(Problem),
    Signal,
}

pub fn watch(selected: &Selected, settings: &Settings) -> u8 {
    match keep_building(selected, settings) {
        Ok(()) => exit_status(&[Blame::Interrupt]),
        Err(problem) => super::close(Err(problem)),
    }
}

/// Returns at Ctrl-C.
fn keep_building(selected: &Selected, settings: &Settings) -> Result<(), Problem> {
    let latest = LatestWorld::default();
    let messages = start_watching(sources(selected, settings)?, latest.clone())?;
    let settings_file = settings.root.join("forge.toml");
    let mut has_broken_settings = false;
    loop {
        let mut is_due = !build(selected, settings, &latest);
        let _idle = IDLE.lock();
        let mut saved = BTreeSet::new();
        loop {
            let message = if is_due { messages.try_recv().ok() } else { messages.recv().ok() };
            match message {
                Some(Message::Changed(paths)) if paths.contains(&settings_file) => {
                    let Err(problem) = Settings::load(true) else { return Err(start_again()) };
                    super::close(Err(problem));
                    Report::new(None).show_watching(false);
                    has_broken_settings = true;
                    is_due = false;
                }
                Some(Message::Changed(_)) if has_broken_settings => {}
                Some(Message::Changed(paths)) => {
                    let world = latest.lock().clone();
                    for path in paths {
                        if world.as_ref().is_none_or(|world| world.disk().has_asked_about(&path)) {
                            is_due = true;
                            saved.insert(path);
                        }
                    }
                }
                Some(Message::Failed(problem)) => return Err(problem),
                Some(Message::Signal) => return Ok(()),
                None => break,
            }
        }
        INTERRUPTED.store(false, Ordering::Relaxed);
        for path in &saved {
            wait_for_the_tick_after(path);
        }
    }
}

/// The clock of files ticks every few milliseconds. A build that starts in the tick of a save cannot tell that the save came
/// first, and so has to check every file once more at its end.
fn wait_for_the_tick_after(saved: &RealPath) {
    if let Ok(metadata) = saved.as_path().symlink_metadata() {
        Signature::of(&metadata).settle();
    }
}

/// The workspace without what each build writes there, which must not start the next one.
fn sources(selected: &Selected, settings: &Settings) -> Result<Workspace, Problem> {
    let cache = settings.cache_directory(&selected.options.common.cache_folder)?;
    let mut excluded = settings.excluded.clone();
    for path in selected.options.reports.paths().into_iter().chain([cache]) {
        // Events name real paths. What does not exist yet may still be in a folder that is reached through a link.
        let path = std::path::absolute(path)?;
        let real =
            path.ancestors().find_map(|known| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?)));
        excluded.extend(real.as_deref().map(RealPath::from));
    }
    Ok(Workspace::new(settings.root.clone(), excluded))
}

/// Starts the threads that wait for changes and for Ctrl-C. A change to a file that the build has read cancels it.
fn start_watching(workspace: Workspace, latest: LatestWorld) -> Result<mpsc::Receiver<Message>, Problem> {
    let (sender, messages) = mpsc::channel();
    let mut signals = Signals::new([SIGINT, SIGTERM])?;
    let for_signals = sender.clone();
    std::thread::spawn(move || {
        signals.forever().next();
        for_signals.send(Message::Signal).ok();
    });
    let mut events = FileEvents::start(workspace)?;
    std::thread::spawn(move || {
        loop {
            let paths = match events.next_burst() {
                Ok(paths) => paths,
                Err(problem) => return drop(sender.send(Message::Failed(problem))),
            };
            let world = latest.lock().clone();
            if world.is_some_and(|world| paths.iter().any(|path| world.disk().has_read_an_older(path))) {
                INTERRUPTED.store(true, Ordering::Relaxed);
            }
            sender.send(Message::Changed(paths)).ok();
        }
    });
    Ok(messages)
}

/// Builds once, and says whether that has run to its end.
fn build(selected: &Selected, settings: &Settings, latest: &LatestWorld) -> bool {
    let Selected { patterns, options } = selected;
    let mut report = Report::of_build(&settings.root, options);
    report.clear_the_screen();
    // The last world is kept until the result is shown, since freeing it would delay the build.
    let earlier = latest.lock().take();
    let watched = WatchedBuild { latest, reports: &options.reports, is_shown: Cell::new(false) };
    let session = Session::new(Goal::Watch, patterns, options, settings);
    match session.and_then(|session| Session { watcher: Some(&watched), ..session }.run(&mut report)) {
        Err(problem) if problem.blame == Blame::Interrupt => return false,
        Ok(_) if watched.is_shown.get() => {}
        outcome => watched.show(report, outcome.map(drop)),
    }
    drop(earlier);
    forge_engine::preload_state();
    true
}

struct WatchedBuild<'a> {
    latest: &'a LatestWorld,
    reports: &'a Reports,
    is_shown: Cell<bool>,
}

impl WatchedBuild<'_> {
    fn show(&self, report: Report, outcome: Result<(), Problem>) {
        // A fault after the result must not replace the files that hold that result.
        let status = report.close((!self.is_shown.get()).then_some(self.reports), outcome);
        Report::new(None).show_watching(status == 0);
        self.is_shown.set(true);
    }
}

impl Watcher for WatchedBuild<'_> {
    fn take_world(&self, world: Arc<World>) {
        *self.latest.lock() = Some(world);
        self.is_shown.set(false);
    }

    fn show_result(&self, report: &mut Report) {
        self.show(std::mem::replace(report, Report::new(None)), Ok(()));
    }
}

/// Starts this command anew, since settings are read only once. Returns only if that fails.
fn start_again() -> Problem {
    let mut words = std::env::args_os();
    let name = words.next().unwrap_or_default();
    Problem::from(std::process::Command::new("/proc/self/exe").arg0(name).args(words).exec())
}
