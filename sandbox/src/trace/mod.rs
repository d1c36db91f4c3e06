//! The sandbox for machines without FUSE, which watches system calls.
//!
//! A seccomp filter stops each call that names a path. The tracer walks that path, notes each step, and copies what
//! the view has there to disk before the call goes on. So a run costs what it looks at, however large its view.

mod calls;
mod faults;
mod filter;
mod interpreter;
mod listing;
mod mirror;
pub(crate) mod session;
mod stage;
mod system_calls;
mod tracer;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use forge_cache::{Key, Store};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) use self::filter::install as install_filter;
use self::mirror::Mirror;
use self::session::Traced;
pub(crate) use self::session::Tracing;
use self::stage::Stage;
use crate::cell::{Cell, Idle};
use crate::helper::{Setup, Whereabouts};
use crate::recorder::Recorder;
use crate::{Command, Console, Error, Observer, Run, Sandbox, View, ViewPath, upper};

#[derive(Default)]
pub(crate) struct TraceSandbox {
    idle: Idle<Cell>,
    /// Commands share the copy of a toolchain, which they cannot write.
    toolchains: Mutex<FxHashMap<Key, Arc<Mutex<Mirror>>>>,
}

/// What a command did that a tracer would break, or could not follow.
pub(crate) type Obstacle = &'static str;

impl Sandbox for TraceSandbox {
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        if !cfg!(target_arch = "x86_64") {
            let cause = "the `trace` sandbox knows only x86-64".into();
            return Err(Error::Unavailable { cause, cure: "give forge /dev/fuse".into() });
        }
        // A person may start a debugger at any moment, and would not want their session to start over.
        let (mut is_traced, mut notes) = (command.console != Console::Attached, Vec::new());
        loop {
            match self.attempt(command, &Recorder::new(view.clone()), is_traced, store, stop)? {
                Ok(run) => return Ok(Run { notes, ..run }),
                Err(obstacle) => {
                    notes.push(format!("{obstacle}, so it ran again unobserved: its whole view counts as read"))
                }
            }
            is_traced = false;
        }
    }
}

impl TraceSandbox {
    fn attempt(
        &self,
        command: &Command,
        recorder: &Recorder,
        is_traced: bool,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Result<Run, Obstacle>, Error> {
        let setup = Setup::of(command, false);
        let cell = match self.idle.take(Key::of(&setup)) {
            Some(cell) => cell,
            None => Cell::start(&setup, store)?.0,
        };
        let toolchain = self.toolchain(&*recorder.view, store)?;
        let mut stage = Stage::new(command, recorder, &toolchain, cell.upper(command))?;
        let lent = if is_traced { stage.make_room_for_tools()? } else { stage.copy_everything(stop)? };
        let view = Whereabouts::Copied { toolchain: toolchain.lock().folder.as_path().into() };
        let tracing = Tracing { paths: is_traced, faults: is_traced && command.watches_faults };
        let floor = cell.floor(command, view, lent, tracing);
        let ended = match session::run(&cell, command, &floor, Some(&mut stage), recorder, stop)? {
            Traced::Ended(ended) => ended,
            Traced::Untraceable(obstacle) => return Ok(Err(obstacle)),
        };
        let may_serve_again = ended.leaves_no_trace();
        let run = ended.into_run(
            command,
            recorder,
            if is_traced { Observer::Trace } else { Observer::Unobserved },
            || {
                let mut layer = stage.project.collect(recorder, command, store)?;
                upper::collect_root(&cell.room(command), command, &mut layer, store).map(|()| layer)
            },
        )?;
        if may_serve_again && cell.clear(command).is_ok() {
            self.idle.put(Key::of(&setup), cell);
        }
        Ok(Ok(run))
    }

    fn toolchain(&self, view: &dyn View, store: &Store) -> Result<Arc<Mutex<Mirror>>, Error> {
        let mut toolchains = self.toolchains.lock();
        if let Some(toolchain) = toolchains.get(&view.toolchain_identity()) {
            return Ok(toolchain.clone());
        }
        let mirror = Arc::new(Mutex::new(Mirror::new(ViewPath::root(), store.scratch()?.keep().join("root"))?));
        Ok(toolchains.entry(view.toolchain_identity()).or_insert(mirror).clone())
    }
}
