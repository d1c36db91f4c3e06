//! Runs one command in a cell, with a tracer's thread beside it if its floor asks for one.

use std::sync::atomic::AtomicBool;
use std::sync::mpsc;

use serde::{Deserialize, Serialize};

use super::faults::FaultWatch;
use super::stage::Stage;
use super::{Obstacle, system_calls, tracer};
use crate::cell::{Cell, Ended};
use crate::helper::Floor;
use crate::recorder::Recorder;
use crate::{Command, Error, Interference};

const PTRACE_CURE: &str = "the `trace` sandbox needs ptrace. In Docker, add `--cap-add SYS_PTRACE`; the sysctl \
    `kernel.yama.ptrace_scope` must be below 3; and forge cannot itself be under `strace -f`";

/// What a tracer follows in a command. With neither, the command is not traced.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct Tracing {
    /// Each path that it names.
    pub paths: bool,
    /// See [`Command::watches_faults`].
    pub faults: bool,
}

impl Tracing {
    pub fn is_on(self) -> bool {
        self.paths || self.faults
    }
}

pub(crate) enum Traced {
    Ended(Ended),
    /// The tracer has killed the command, which has to run without one.
    Untraceable(Obstacle),
}

/// For a command whose view is served to it, so that no path has to be staged.
pub(crate) fn run_without_a_stage(
    cell: &Cell,
    command: &Command,
    floor: &Floor,
    recorder: &Recorder,
    stop: &AtomicBool,
) -> Result<Traced, Error> {
    run(cell, command, floor, None, recorder, stop)
}

/// A floor that traces paths needs a `stage`.
pub(super) fn run(
    cell: &Cell,
    command: &Command,
    floor: &Floor,
    stage: Option<&mut Stage<'_>>,
    recorder: &Recorder,
    stop: &AtomicBool,
) -> Result<Traced, Error> {
    let space = cell.space_gauge(command);
    let mut watch = floor.tracing.faults.then(|| FaultWatch::new(&space));
    let (ended, obstacle) = std::thread::scope(|scope| {
        let mut tracer = None;
        let watch = watch.as_mut();
        let ended = cell.run(command, floor, &space, &*recorder.view, stop, |first| {
            // Only the thread that has attached may trace.
            let (tell, told) = mpsc::channel();
            tracer = Some(scope.spawn(move || {
                let attached = system_calls::attach(first);
                tell.send(attached).ok();
                attached.ok().and_then(|()| tracer::follow(first, stage, watch, recorder))
            }));
            told.recv().unwrap_or(Ok(())).map_err(|errno| Error::Unavailable {
                cause: format!("cannot trace a process: {}", std::io::Error::from(errno)),
                cure: PTRACE_CURE.into(),
            })
        });
        if ended.is_err() {
            cell.close();
        }
        let resume = |panic| std::panic::resume_unwind(panic);
        (ended, tracer.and_then(|tracer| tracer.join().unwrap_or_else(resume)))
    });
    let mut ended = ended?;
    if let Some(obstacle) = obstacle {
        return Ok(Traced::Untraceable(obstacle));
    }
    if let Some(watch) = watch {
        ended.interference = watch.outside_signal.map_or(Interference::None, Interference::Signal);
    }
    Ok(Traced::Ended(ended))
}
