//! The sandbox that serves the view through FUSE, under an overlay that catches what is written.

mod server;
mod session;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bstr::ByteSlice;
use forge_cache::{Key, Store};

use self::server::Server;
use crate::cores::Core;
use crate::initial::{self, WithInitialFolders};
use crate::places::Places;
use crate::protocol::{Method, Setup, Tracing};
use crate::ptrace::calls::{RENAMES_A_FOLDER, UntraceableReason};
use crate::ptrace::session::{Outcome, run_with_tracer};
use crate::recorder::Recorder;
use crate::trace::TraceSandbox;
use crate::upper::Taken;
use crate::worker::{Worker, WorkerPool};
use crate::{
    Command, Console, Error, Exit, Item, Layer, Observer, Run, Sandbox, View, ViewPath, stamps, temporary, upper,
};

#[derive(Default)]
pub(crate) struct FuseSandbox {
    idle: WorkerPool<FuseWorker>,
    /// Set once attaching a tracer has failed, so that later commands do not try again.
    lacks_ptrace: AtomicBool,
    /// Runs the commands that rename a folder of their view, which an overlay in a user namespace refuses.
    for_renames: TraceSandbox,
}

/// A sandbox worker, with the server of its FUSE mount.
pub(crate) struct FuseWorker {
    worker: Worker,
    server: Server,
    /// The key of the worker's [`Setup`].
    key: Key,
}

impl Sandbox for FuseSandbox {
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        self.run_on(self.worker_for(&Setup::of(command, Method::Fuse), store)?, command, view, store, stop)
    }

    fn get_ready(&self, store: &Store) {
        if let Ok(fuse_worker) = self.worker_for(&Setup::usual(Method::Fuse), store) {
            self.idle.put(fuse_worker.key, fuse_worker);
        }
    }
}

impl FuseSandbox {
    /// Takes an idle worker that was started for `setup`, or starts one.
    pub fn worker_for(&self, setup: &Setup, store: &Store) -> Result<FuseWorker, Error> {
        let key = Key::of(setup);
        if let Some(fuse_worker) = self.idle.take(key) {
            return Ok(fuse_worker);
        }
        let (worker, device) = Worker::start(setup, store)?;
        let device = device.ok_or_else(|| io::Error::other("forge has too many open files to take /dev/fuse"))?;
        Ok(FuseWorker { worker, server: Server::start(device, setup.user)?, key })
    }

    /// Runs `command` on the given worker. If the watch for faults cannot trace it, it runs again on another, without
    /// that watch.
    pub fn run_on(
        &self,
        mut fuse_worker: FuseWorker,
        command: &Command,
        view: Arc<dyn View>,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Run, Error> {
        let may_trace = cfg!(target_arch = "x86_64") && !self.lacks_ptrace.load(Ordering::Relaxed);
        let mut tracing = Tracing { faults: command.watches_faults && may_trace, ..Tracing::default() };
        loop {
            match self.attempt(fuse_worker, command, view.clone(), tracing, store, stop) {
                Ok(Ok(run)) if may_trace && has_failed_to_rename(&run, command) => {
                    return self.for_renames.run(command, view, store, stop);
                }
                Ok(Ok(run)) => return Ok(run),
                Ok(Err(RENAMES_A_FOLDER)) => return self.for_renames.run(command, view, store, stop),
                Ok(Err(_)) => {}
                // This sandbox works without ptrace. If something else is lacking, the next attempt says so.
                Err(Error::Unavailable { .. }) if tracing.faults => self.lacks_ptrace.store(true, Ordering::Relaxed),
                Err(error) => return Err(error),
            }
            tracing.faults = false;
            fuse_worker = self.worker_for(&Setup::of(command, Method::Fuse), store)?;
        }
    }

    /// Runs `command` once. The inner error says why the tracer has ended it.
    fn attempt(
        &self,
        mut fuse_worker: FuseWorker,
        command: &Command,
        view: Arc<dyn View>,
        tracing: Tracing,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Result<Run, UntraceableReason>, Error> {
        let FuseWorker { worker, server, .. } = &mut fuse_worker;
        let recorder = Arc::new(Recorder::for_command(WithInitialFolders::around(view, command), command));
        let core = if command.is_serial { Core::take() } else { None };
        let core_number = core.as_ref().map(|core| core.0);
        initial::create(&worker.upper(command), command, &*recorder.view)?;
        let (location, host_mounts) = server.begin_session(recorder.clone(), command, core_number);
        let mut plan = worker.launch_plan(command, location, host_mounts, tracing);
        plan.core = core_number;
        let finished = match run_with_tracer(worker, command, &plan, None, &Places::default(), &recorder, stop)? {
            Outcome::Finished(finished) => finished,
            Outcome::Untraceable(reason) => return Ok(Err(reason)),
        };
        server.end_session();
        let is_reusable = finished.is_worker_reusable();
        let run =
            finished.into_run(command, &recorder, Observer::Fuse, || collect(worker, command, &recorder, store))?;
        if is_reusable && worker.clear(command).is_ok() {
            self.idle.put(fuse_worker.key, fuse_worker);
        }
        Ok(Ok(run))
    }
}

/// Without a tracer, only the command's own message shows that the overlay has refused to rename a folder.
fn has_failed_to_rename(run: &Run, command: &Command) -> bool {
    let says_so = || run.output.contains_str("Invalid cross-device link");
    run.exit != Exit::SUCCESS && command.console != Console::Attached && says_so()
}

/// Turns what `command` wrote and deleted into a layer. `below` has the view that lay under the overlay.
fn collect(worker: &Worker, command: &Command, below: &Recorder, store: &Store) -> Result<Layer, Error> {
    let mut layer = Layer::default();
    let Taken { entries, mut covered } =
        upper::take_from_overlay(&worker.upper(command), &ViewPath::forge(), command, &mut layer, store)?;
    stamps::add_to(&mut layer, &entries, below)?;
    // The overlay looks a name up in the view before it lets anything take that name. Where it did not, the view has
    // no such folder, and asking now would only put random temporary names in the footprint.
    covered.retain(|path| below.has_asked_about(path));
    layer.deleted = deletions(covered, &layer, below)?;
    upper::collect_root(&worker.write_folder(command), command, &mut layer, store)?;
    temporary::collect(&worker.fresh_folders(command), command, &mut layer, store)?;
    Ok(layer)
}

/// The deleted paths: those at or under the `covered` paths that the view has and the layer has not.
fn deletions(mut covered: Vec<ViewPath>, layer: &Layer, below: &Recorder) -> Result<Vec<ViewPath>, Error> {
    let mut deleted = Vec::new();
    while let Some(path) = covered.pop() {
        let Some(item) = below.look_up(&path)? else { continue };
        if matches!(item, Item::Folder(_)) {
            covered.extend(below.list(&path)?.iter().map(|(name, _)| path.join(name)));
        }
        if layer.get(&path).is_none() {
            deleted.push(path);
        }
    }
    deleted.sort_unstable();
    deleted.dedup();
    Ok(deleted)
}
