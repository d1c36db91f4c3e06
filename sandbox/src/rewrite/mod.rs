//! The sandbox for machines that allow no namespace, as a default container does not.
//!
//! It stages files as the `trace` sandbox does. Nothing can be mounted at `/forge` or `/tmp`, so the tracer also puts the
//! real place of each path into the call, and the command's own path into what comes back. A command thus sees what it
//! would in the other sandboxes, and all three share their results.
//!
//! | File              | Job                                                                       |
//! |-------------------|---------------------------------------------------------------------------|
//! | `layout.rs`       | Makes a command's folders, and the table that stands in for mounts        |
//! | `handler.rs`      | Passes each system call to one of the next four                           |
//! | `paths.rs`        | Calls that name a path or give one, with the errors that mounts would add |
//! | `programs.rs`     | Starts scripts, and programs whose loader is not the machine's            |
//! | `identity.rs`     | Shows the fixed user and host name                                        |
//! | `sockets.rs`      | Keeps a command to its own servers                                        |
//! | `changed_root.rs` | Stands in for the overlay on a root that the command may change           |
//! | `enter.rs`        | Lends all that to `forge run`, for a program of a pinned toolchain        |

mod changed_root;
pub(crate) mod enter;
mod handler;
mod identity;
mod layout;
mod paths;
mod programs;
mod sockets;

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use forge_cache::{Key, Store};
use parking_lot::Mutex;

use self::changed_root::ChangedRoot;
use self::handler::Rewriter;
use self::layout::Layout;
use self::sockets::{NEEDS_FIXED_PORTS, PortsTurn};
use crate::initial::WithInitialFolders;
use crate::protocol::{Method, ROOT_UPPER, Setup, Tracing, ViewLocation};
use crate::ptrace::calls::UntraceableReason;
use crate::ptrace::session::{Outcome, run_with_tracer};
use crate::recorder::Recorder;
use crate::trace::stage::Stage;
use crate::trace::{self, ToolchainMirrors};
use crate::worker::{Worker, WorkerPool};
use crate::{Command, Error, Observer, Run, Sandbox, View, temporary};

#[derive(Default)]
pub(crate) struct RewriteSandbox {
    idle: WorkerPool<Worker>,
    toolchains: ToolchainMirrors,
    /// Where commands share the changed copies of their toolchains' programs.
    shared_programs: Mutex<Option<PathBuf>>,
}

impl Sandbox for RewriteSandbox {
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        trace::check_architecture()?;
        // Both shortcuts need a mount.
        let command =
            &Command { writes_little: false, large_tools: Default::default(), ..command.with_root_of(&*view)? };
        let view = WithInitialFolders::around(view, command);
        let mut turn = None;
        let mut notes = Vec::new();
        loop {
            match self.attempt(command, &Recorder::for_command(view.clone(), command), turn.take(), store, stop)? {
                Ok(run) => return Ok(Run { notes, ..run }),
                // It waits before it starts, so that no timeout counts the wait.
                Err(NEEDS_FIXED_PORTS) => {
                    notes.push(format!("{NEEDS_FIXED_PORTS}, so it waited and started again"));
                    turn = Some(PortsTurn::wait(stop)?);
                }
                Err(reason) => return Err(cannot_run(reason)),
            }
        }
    }
}

impl RewriteSandbox {
    /// Runs `command` once. The inner error says why the tracer has ended it.
    fn attempt(
        &self,
        command: &Command,
        recorder: &Recorder,
        turn: Option<PortsTurn>,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Result<Run, UntraceableReason>, Error> {
        let setup = Setup::of(command, Method::Rewrite);
        let worker = self.idle.take_or_start(&setup, store)?;
        let toolchain = self.toolchains.of(&*recorder.view, store)?;
        let mut stage = Stage::new(command, recorder, &toolchain, worker.upper(command))?;
        let mut changed_root = None;
        if let Some(root) = command.root.as_ref().filter(|root| root.writable) {
            changed_root = Some(ChangedRoot::copy(root, worker.write_folder(command).join(ROOT_UPPER), stop)?);
        }
        let mirror = toolchain.lock().folder.clone();
        let layout = Layout::make(command, &worker, &mirror, &self.shared_programs(store)?)?;
        stage.places = layout.places.clone();

        let view = ViewLocation::Rewritten { writable: layout.writable() };
        let tracing = Tracing { paths: true, rewrites: true, faults: command.watches_faults };
        let plan = worker.launch_plan(command, view, Vec::new(), tracing);
        let mut rewriter = Rewriter::new(command, recorder, &mut stage, &layout, turn);
        let mut finished =
            match run_with_tracer(&worker, command, &plan, Some(&mut rewriter), &layout.places, recorder, stop)? {
                Outcome::Finished(finished) => finished,
                Outcome::Untraceable(reason) => return Ok(Err(reason)),
            };
        rewriter.report(&mut finished);

        let is_reusable = finished.is_worker_reusable();
        let run = finished.into_run(command, recorder, Observer::Rewrite, || {
            let mut layer = stage.project.collect(recorder, command, store)?;
            if let Some(root) = changed_root {
                root.collect(command, &mut layer, store)?;
            }
            temporary::collect(&worker.fresh_folders(command), command, &mut layer, store)?;
            Ok(layer)
        })?;
        if is_reusable && worker.clear(command).and_then(|()| layout.clear()).is_ok() {
            self.idle.put(Key::of(&setup), worker);
        }
        Ok(Ok(run))
    }

    fn shared_programs(&self, store: &Store) -> Result<PathBuf, Error> {
        let mut folder = self.shared_programs.lock();
        match &*folder {
            Some(folder) => Ok(folder.clone()),
            None => Ok(folder.insert(store.scratch()?.keep()).clone()),
        }
    }
}

/// Without its tracer a command would find none of its files, so it cannot run again unobserved.
fn cannot_run(reason: UntraceableReason) -> Error {
    let hint = "add `tags = [\"no-sandbox\"]` to a test, or allow user namespaces (docs/agents.md)".into();
    Error::Unanswerable { why: format!("it {reason}, which the `rewrite` sandbox cannot follow"), hint }
}
