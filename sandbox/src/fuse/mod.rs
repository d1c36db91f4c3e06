//! The sandbox that serves the view through FUSE, under an overlay that catches what is written.

mod server;
mod visit;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use forge_cache::{Key, Store};

use self::server::Server;
use crate::cell::{Cell, Idle};
use crate::cores::Core;
use crate::helper::{Floor, Setup};
use crate::recorder::Recorder;
use crate::trace::Tracing;
use crate::trace::session::{self, Traced};
use crate::{Command, Error, Item, Layer, Observer, Run, Sandbox, View, ViewPath, upper};

#[derive(Default)]
pub(crate) struct FuseSandbox {
    idle: Idle<Mount>,
    lacks_ptrace: AtomicBool,
}

pub(crate) struct Mount {
    cell: Cell,
    server: Server,
    key: Key,
}

impl Sandbox for FuseSandbox {
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        self.run_on(self.mount_for(&Setup::of(command, true), store)?, command, view, store, stop)
    }

    fn get_ready(&self, store: &Store) {
        self.mount_for(&Setup::usual(true), store).into_iter().for_each(|mount| self.idle.put(mount.key, mount));
    }
}

impl FuseSandbox {
    pub fn mount_for(&self, setup: &Setup, store: &Store) -> Result<Mount, Error> {
        let key = Key::of(setup);
        if let Some(mount) = self.idle.take(key) {
            return Ok(mount);
        }
        let (cell, device) = Cell::start(setup, store)?;
        let device = device.ok_or_else(|| io::Error::other("forge has too many open files to take /dev/fuse"))?;
        Ok(Mount { cell, server: Server::start(device, setup.user)?, key })
    }

    pub fn run_on(
        &self,
        mut mount: Mount,
        command: &Command,
        view: Arc<dyn View>,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Run, Error> {
        let may_trace = cfg!(target_arch = "x86_64") && !self.lacks_ptrace.load(Ordering::Relaxed);
        let mut tracing = Tracing { paths: false, faults: command.watches_faults && may_trace };
        loop {
            match self.attempt(mount, command, view.clone(), tracing, store, stop) {
                Ok(Some(run)) => return Ok(run),
                Ok(None) => {}
                // This sandbox works without ptrace. If something else is lacking, the next attempt says so.
                Err(Error::Unavailable { .. }) if tracing.faults => self.lacks_ptrace.store(true, Ordering::Relaxed),
                Err(error) => return Err(error),
            }
            tracing.faults = false;
            mount = self.mount_for(&Setup::of(command, true), store)?;
        }
    }

    /// Gives `None` for a command that cannot run under a tracer.
    fn attempt(
        &self,
        mut mount: Mount,
        command: &Command,
        view: Arc<dyn View>,
        tracing: Tracing,
        store: &Store,
        stop: &AtomicBool,
    ) -> Result<Option<Run>, Error> {
        let (Mount { cell, server, .. }, recorder) = (&mut mount, Arc::new(Recorder::new(view)));
        let core = command.is_serial.then(Core::take).flatten();
        let number = core.as_ref().map(|core| core.0);
        upper::prepare(&cell.upper(command), command)?;
        let (view, lent) = server.begin_visit(recorder.clone(), command, number);
        let floor = Floor { core: number, ..cell.floor(command, view, lent, tracing) };
        let Traced::Ended(ended) = session::run_without_a_stage(cell, command, &floor, &recorder, stop)? else {
            return Ok(None);
        };
        server.end_visit();
        let may_serve_again = ended.leaves_no_trace();
        let run = ended.into_run(command, &recorder, Observer::Fuse, || collect(cell, command, &recorder, store))?;
        if may_serve_again && cell.clear(command).is_ok() {
            self.idle.put(mount.key, mount);
        }
        Ok(Some(run))
    }
}

fn collect(cell: &Cell, command: &Command, below: &Recorder, store: &Store) -> Result<Layer, Error> {
    let mut layer = Layer::default();
    let mut covered = upper::take_from_overlay(&cell.upper(command), &ViewPath::forge(), command, &mut layer, store)?;
    // The overlay looks below a name before it lets anything take that name's place. Where it did not, the view has
    // no such folder, and asking now would only put random temporary names in the footprint.
    covered.retain(|path| below.has_asked_about(path));
    layer.deleted = deletions(covered, &layer, below)?;
    upper::collect_root(&cell.room(command), command, &mut layer, store).map(|()| layer)
}

/// What the view has at or under the `covered` paths, and the layer has not.
fn deletions(mut covered: Vec<ViewPath>, layer: &Layer, below: &Recorder) -> Result<Vec<ViewPath>, Error> {
    let mut deleted = Vec::new();
    while let Some(path) = covered.pop() {
        let Some(item) = below.look_up(&path)? else { continue };
        if item == Item::Folder {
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
