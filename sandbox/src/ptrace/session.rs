//! Runs one command in a sandbox worker, with a tracer's thread beside it if its launch plan asks for one.

use std::sync::atomic::AtomicBool;
use std::sync::mpsc;

use super::calls::UntraceableReason;
use super::faults::FaultWatch;
use super::programs::ProgramWatch;
use super::system_calls;
use super::tracer::{CallHandler, Tracer};
use crate::places::Places;
use crate::protocol::LaunchPlan;
use crate::recorder::Recorder;
use crate::worker::{FinishedCommand, Worker};
use crate::{Command, Error, Interference};

const PTRACE_CURE: &str = "without /dev/fuse and user namespaces, forge needs ptrace. Where Docker's profile denies that, add `--cap-add SYS_PTRACE`; the sysctl \
    `kernel.yama.ptrace_scope` must be below 3; and forge cannot itself be under `strace -f`";

/// How a command has ended, as far as tracing goes.
pub(crate) enum Outcome {
    Finished(Box<FinishedCommand>),
    /// The tracer has killed the command: see [`super::tracer::CallError::Untraceable`].
    Untraceable(UntraceableReason),
}

/// Runs `command` to its end, traced as far as `plan` asks. A plan that traces paths needs a `handler` for them.
pub(crate) fn run_with_tracer(
    worker: &Worker,
    command: &Command,
    plan: &LaunchPlan,
    handler: Option<&mut dyn CallHandler>,
    places: &Places,
    recorder: &Recorder,
    stop: &AtomicBool,
) -> Result<Outcome, Error> {
    let space = worker.space_gauge(command);
    let mut watch = if plan.tracing.faults { Some(FaultWatch::new(&space)) } else { None };
    let mut programs = ProgramWatch::new(&*recorder.view, places, !plan.tracing.paths);
    let (finished, untraceable) = std::thread::scope(|scope| {
        let mut tracer = None;
        let watch = watch.as_mut();
        let programs = &mut programs;
        let finished = worker.run(command, plan, &space, &*recorder.view, stop, |first| {
            // Only the thread that has attached may trace, so the new thread attaches, and sends back how that went.
            let (sender, receiver) = mpsc::channel();
            tracer = Some(scope.spawn(move || {
                let attached = system_calls::attach(first, plan.tracing.rewrites);
                sender.send(attached).ok();
                let tracer = Tracer::new(handler.map(|handler| handler as _), watch, programs);
                if attached.is_ok() { tracer.follow(first, recorder) } else { None }
            }));
            receiver.recv().unwrap_or(Ok(())).map_err(|errno| Error::Unavailable {
                cause: format!("cannot trace a process: {}", std::io::Error::from(errno)),
                cure: PTRACE_CURE.into(),
            })
        });
        if finished.is_err() {
            // The tracer returns only when the processes have ended.
            worker.close();
        }
        let resume = |panic| std::panic::resume_unwind(panic);
        (finished, tracer.and_then(|tracer| tracer.join().unwrap_or_else(resume)))
    });
    let mut finished = finished?;
    if let Some(reason) = untraceable {
        return Ok(Outcome::Untraceable(reason));
    }
    finished.processor = programs.processor;
    finished.devices.has_looked_for_one = programs.has_looked_for_a_device;
    finished.devices.has_run_a_compilers_finder = programs.has_run_a_compilers_finder;
    if let Some(watch) = watch {
        finished.interference = watch.outside_signal.map_or(Interference::None, Interference::Signal);
    }
    Ok(Outcome::Finished(Box::new(finished)))
}

/// Traces a `process` that no worker has started, until all that it starts have ended. `attached` is called once it may
/// install its filter.
pub(crate) fn follow_alone(
    process: i32,
    attached: impl FnOnce(),
    handler: &mut dyn CallHandler,
    places: &Places,
    recorder: &Recorder,
) -> nix::Result<Option<UntraceableReason>> {
    system_calls::attach(process, true)?;
    attached();
    let programs = &mut ProgramWatch::new(&*recorder.view, places, false);
    Ok(Tracer::new(Some(handler), None, programs).follow(process, recorder))
}
