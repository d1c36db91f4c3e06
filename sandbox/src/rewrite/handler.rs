//! Passes each system call of a command to the part of the `rewrite` sandbox that knows it.

use nix::errno::Errno;

use super::identity::Identity;
use super::layout::Layout;
use super::paths::{self, Paths};
use super::programs::Programs;
use super::sockets::{PortsTurn, Sockets};
use crate::Command;
use crate::ptrace::calls::{self, Call, PathUse};
use crate::ptrace::edits::Reply;
use crate::ptrace::system_calls::Request;
use crate::ptrace::tracer::{CallError, CallHandler};
use crate::recorder::Recorder;
use crate::trace::interceptor::StoppedCall;
use crate::trace::listing::Listings;
use crate::trace::stage::Stage;
use crate::worker::FinishedCommand;

pub(super) struct Rewriter<'a, 'b> {
    stage: &'a mut Stage<'b>,
    listings: Listings,
    /// `None` shows the real one.
    pub identity: Option<Identity>,
    paths: Paths<'a>,
    programs: Programs<'a>,
    sockets: Sockets<'a>,
}

impl<'a, 'b> Rewriter<'a, 'b> {
    pub fn new(
        command: &'a Command,
        recorder: &'a Recorder,
        stage: &'a mut Stage<'b>,
        layout: &'a Layout,
        turn: Option<PortsTurn>,
    ) -> Self {
        Self {
            stage,
            listings: Listings::default(),
            identity: Some(Identity::of(command)),
            paths: Paths::new(command, recorder, layout),
            programs: Programs::new(layout),
            sockets: Sockets::new(command, layout, turn),
        }
    }

    /// Adds what the other sandboxes learn from their mounts.
    pub fn report(self, finished: &mut FinishedCommand) {
        finished.processor.add(self.paths.processor);
        finished.devices.has_opened_one = self.paths.has_opened_a_device;
    }
}

impl CallHandler for Rewriter<'_, '_> {
    fn before_call(&mut self, thread: i32, request: Request) -> Result<Reply, CallError> {
        if let Some(Call::List { is_modern }) = calls::describe(request.number) {
            return StoppedCall { thread, request, stage: self.stage }.list(is_modern, &mut self.listings);
        }
        match self.rewrite(thread, request) {
            // A call that could not be read must not go on, since its paths would be the machine's.
            Err(CallError::NothingToDo) => Err(CallError::Refused(Errno::EFAULT)),
            reply => reply,
        }
    }
}

impl Rewriter<'_, '_> {
    fn rewrite(&mut self, thread: i32, request: Request) -> Result<Reply, CallError> {
        let call = &mut StoppedCall { thread, request, stage: self.stage };
        let reply = match (request.number as i64, calls::describe(request.number)) {
            (_, Some(Call::Untraceable(_))) => Errno::EPERM.into(),
            (_, Some(Call::One(program))) if program.purpose == PathUse::Run => self.programs.start(call, program)?,
            (_, Some(Call::Socket))
            | (
                libc::SYS_sendto
                | libc::SYS_sendmsg
                | libc::SYS_sendmmsg
                | libc::SYS_getsockname
                | libc::SYS_getpeername,
                _,
            ) => self.sockets.handle(call)?,
            (_, Some(described)) => self.paths.rewrite(call, described)?,
            (libc::SYS_getcwd, _) => paths::working_folder(call)?,
            (libc::SYS_fchmod | libc::SYS_fchown | libc::SYS_fsetxattr | libc::SYS_fremovexattr, _) => {
                paths::change_through_descriptor(call)
            }
            // In a container, the tracer could no longer look into the process.
            (libc::SYS_prctl, _) if request.arguments[0] as i32 == libc::PR_SET_DUMPABLE => Reply::Answer(0),
            _ => Reply::Proceed,
        };
        match self.identity {
            Some(identity) => identity.adjust(thread, &request, reply),
            None => Ok(reply),
        }
    }
}
