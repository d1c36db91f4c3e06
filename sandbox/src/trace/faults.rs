//! Watches a command for faults of the machine that its exit status may hide.
//!
//! A configure takes a compiler that was killed, or that met a full disk, for a missing feature, and succeeds. Only a
//! tracer sees how the processes inside a command end.

use super::system_calls::{self, Request, Stop};
use crate::disk_space::SpaceGauge;

/// What a person, a scheduler or a guard against memory shortage ends a process with.
const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGTERM];

const PRCTL: u32 = 157;

/// The calls of x86-64 that send a signal, each with the number of the argument that names it.
const SIGNALLING_CALLS: [(u32, usize); 7] = [
    (62, 1),  // kill
    (129, 1), // rt_sigqueueinfo
    (200, 1), // tkill
    (234, 2), // tgkill
    (297, 2), // rt_tgsigqueueinfo
    (424, 1), // pidfd_send_signal
    (PRCTL, 1),
];

/// `unlink` and `unlinkat`. A tool removes the file that it could not finish, and just before that the disk is full.
const REMOVING_CALLS: [u32; 2] = [87, 263];

/// The calls at which a process must stop for a [`FaultWatch`].
pub(super) fn watched_calls() -> impl Iterator<Item = u32> {
    SIGNALLING_CALLS.into_iter().map(|(number, _)| number).chain(REMOVING_CALLS)
}

pub(super) struct FaultWatch<'a> {
    space: &'a SpaceGauge,
    /// The command may end its own processes, as `timeout` does. SIGKILL does not tell its sender, so a signal that
    /// the command has ever sent counts as its own from then on.
    own_signals: Vec<i32>,
    /// The first of [`ENDING_SIGNALS`] that came from outside the command.
    pub outside_signal: Option<i32>,
}

impl<'a> FaultWatch<'a> {
    pub fn new(space: &'a SpaceGauge) -> Self {
        Self { space, own_signals: Vec::new(), outside_signal: None }
    }

    pub fn note_call(&mut self, request: &Request) {
        let number = request.number as u32;
        if REMOVING_CALLS.contains(&number) {
            self.space.sample();
        }
        if number == PRCTL && request.arguments[0] != libc::PR_SET_PDEATHSIG as u64 {
            return;
        }
        if let Some((_, argument)) = SIGNALLING_CALLS.iter().find(|(call, _)| *call == number) {
            let signal = request.arguments[*argument] as i32;
            if !self.own_signals.contains(&signal) {
                self.own_signals.push(signal);
            }
        }
    }

    pub fn note_stop(&mut self, thread: i32, stop: &Stop) {
        match *stop {
            // A process may catch such a signal and exit with a plain error, so its arrival is what counts.
            Stop::Signal(signal) if ENDING_SIGNALS.contains(&signal) && system_calls::was_sent_by_a_process(thread) => {
                self.note_signal(signal);
            }
            // SIGKILL does not stop a process for its tracer.
            Stop::Ended { signal: Some(libc::SIGKILL) } => self.note_signal(libc::SIGKILL),
            Stop::Ended { .. } => self.space.sample(),
            _ => {}
        }
    }

    fn note_signal(&mut self, signal: i32) {
        if !self.own_signals.contains(&signal) {
            self.outside_signal.get_or_insert(signal);
        }
    }
}
