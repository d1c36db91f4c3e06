//! The sandbox for machines without FUSE, which watches system calls.
//!
//! A seccomp filter stops each call that names a path. The tracer walks that path, notes each step, and copies what
//! the view has there to disk before the call goes on. So a run costs what it looks at, however large its view.

pub(crate) mod interceptor;
pub(crate) mod interpreter;
pub(crate) mod listing;
pub(crate) mod mirror;
pub(crate) mod stage;
mod unobserved;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use forge_cache::{Key, Store};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use self::interceptor::Interceptor;
pub(crate) use self::mirror::Mirror;
use self::stage::{NotCopied, Stage};
use self::unobserved::Wanted;
use crate::initial::WithInitialFolders;
use crate::protocol::{LaunchPlan, Method, Setup, Tracing, ViewLocation};
use crate::ptrace::calls::UntraceableReason;
use crate::ptrace::session::{Outcome, run_with_tracer};
use crate::recorder::Recorder;
use crate::worker::{Worker, WorkerPool};
use crate::{Command, Console, Error, Observer, Run, Sandbox, View, ViewPath, temporary, upper};

#[derive(Default)]
pub(crate) struct TraceSandbox {
    pub idle: WorkerPool<Worker>,
    toolchains: ToolchainMirrors,
}

/// The copy on disk of each toolchain, by its identity. Commands share it, since they cannot write to it.
#[derive(Default)]
pub(crate) struct ToolchainMirrors(Mutex<FxHashMap<Key, Arc<Mutex<Mirror>>>>);

/// Fails on a processor whose system calls the tracer does not know.
pub(crate) fn check_architecture() -> Result<(), Error> {
    if cfg!(target_arch = "x86_64") {
        return Ok(());
    }
    let cause = "the `trace` and `rewrite` sandboxes know only x86-64".into();
    Err(Error::Unavailable { cause, cure: "give forge /dev/fuse and user namespaces".into() })
}

impl Sandbox for TraceSandbox {
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        check_architecture()?;
        let command = &command.with_root_of(&*view)?;
        // A command with the console is never traced: a person may start a debugger at any moment, and would not want
        // their shell to start over.
        let mut unobserved = if command.console == Console::Attached { Some(Wanted::default()) } else { None };
        let view = WithInitialFolders::around(view, command);
        let mut notes = Vec::new();
        loop {
            let recorder = Recorder::for_command(view.clone(), command);
            match self.attempt(command, &recorder, unobserved.as_ref(), store, stop)? {
                Attempt::Done(run) => return Ok(Run { notes, ..*run }),
                Attempt::Untraceable(reason) => {
                    notes.push(format!("{reason}, so it ran again unobserved: all that it could see counts as read"));
                    unobserved = Some(Wanted::after_tracing(recorder.footprint()));
                }
                Attempt::Missed(folders) => unobserved.get_or_insert_default().add(folders),
            }
        }
    }
}

/// How one run of a command has ended.
enum Attempt {
    Done(Box<Run>),
    /// It has to run again without a tracer.
    Untraceable(UntraceableReason),
    /// It has to run again with these folders, which were left out.
    Missed(Vec<ViewPath>),
}

impl TraceSandbox {
    /// Runs `command` once: traced, or else with the copy that `unobserved` asks for.
    fn attempt(
        &self,
        command: &Command,
        recorder: &Recorder,
        unobserved: Option<&Wanted>,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Attempt, Error> {
        let is_traced = unobserved.is_none();
        let setup = Setup::of(command, Method::Trace);
        let worker = self.idle.take_or_start(&setup, store)?;
        let toolchain = self.toolchains.of(&*recorder.view, store)?;
        let mut stage = Stage::new(command, recorder, &toolchain, worker.upper(command))?;
        let NotCopied { host_mounts, left_out } = match unobserved {
            Some(wanted) => stage.copy_everything(wanted, stop)?,
            None => NotCopied { host_mounts: stage.stage_large_tools()?, left_out: Vec::new() },
        };
        let view = ViewLocation::Copied { toolchain: toolchain.lock().folder.as_path().into() };
        let tracing = Tracing { paths: is_traced, rewrites: false, faults: is_traced && command.watches_faults };
        let plan = LaunchPlan { left_out, ..worker.launch_plan(command, view, host_mounts, tracing) };
        let places = stage.places.clone();
        let outcome =
            run_with_tracer(&worker, command, &plan, Some(&mut Interceptor::new(&mut stage)), &places, recorder, stop)?;
        let finished = match outcome {
            Outcome::Finished(finished) => finished,
            Outcome::Untraceable(reason) => return Ok(Attempt::Untraceable(reason)),
        };
        let missed = finished.missed();
        if !missed.is_empty() {
            return Ok(Attempt::Missed(missed));
        }
        let is_reusable = finished.is_worker_reusable();
        let observer = if is_traced { Observer::Trace } else { Observer::Unobserved };
        let run = finished.into_run(command, recorder, observer, || {
            let mut layer = stage.project.collect(recorder, command, store)?;
            upper::collect_root(&worker.write_folder(command), command, &mut layer, store)?;
            temporary::collect(&worker.fresh_folders(command), command, &mut layer, store)?;
            Ok(layer)
        })?;
        if is_reusable && worker.clear(command).is_ok() {
            self.idle.put(Key::of(&setup), worker);
        }
        Ok(Attempt::Done(Box::new(run)))
    }
}

impl ToolchainMirrors {
    /// The shared copy of the view's toolchain, which starts empty.
    pub fn of(&self, view: &dyn View, store: &Store) -> Result<Arc<Mutex<Mirror>>, Error> {
        let mut toolchains = self.0.lock();
        if let Some(toolchain) = toolchains.get(&view.toolchain_identity()) {
            return Ok(toolchain.clone());
        }
        let mirror = Arc::new(Mutex::new(Mirror::new(ViewPath::root(), store.scratch()?.keep().join("root"))?));
        Ok(toolchains.entry(view.toolchain_identity()).or_insert(mirror).clone())
    }
}
