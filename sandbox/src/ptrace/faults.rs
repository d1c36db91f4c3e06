//! Watches a command for faults of the machine that its exit status may hide.
//!
//! A configure takes a compiler that was killed, or that met a full disk, for a missing feature, and succeeds. Only a
//! tracer sees how the processes inside a command end.

use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::system_calls::{self, Request, Stop};
use crate::disk_space::SpaceGauge;

/// The signals with which a person, a scheduler or a guard against memory shortage ends a process.
const ENDING_SIGNALS: [i32; 4] = [libc::SIGHUP, libc::SIGINT, libc::SIGKILL, libc::SIGTERM];

/// For how long after the command sends a signal any arrival of it counts as the command's own. A signal to a whole
/// group also reaches a process that was started while it was on its way.
const TIME_IN_FLIGHT: Duration = Duration::from_millis(100);

const PRCTL: u32 = 157;
const SETRLIMIT: u32 = 160;
const UNSHARE: u32 = 272;
const PRLIMIT: u32 = 302;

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
    SIGNALLING_CALLS.into_iter().map(|(number, _)| number).chain(REMOVING_CALLS).chain([SETRLIMIT, UNSHARE, PRLIMIT])
}

pub(super) struct FaultWatch<'a> {
    space: &'a SpaceGauge,
    /// Every thread of the command.
    threads: FxHashSet<i32>,
    /// Pairs of a thread and a signal that the command itself may have sent to it.
    ///
    /// The command may end its own processes, as `timeout` does, and SIGKILL does not tell its sender. So each signal
    /// that the command sends is expected by all the threads that it has then.
    expected: FxHashSet<(i32, i32)>,
    /// When the command last sent each signal.
    last_sent: FxHashMap<i32, Instant>,
    /// Whether the command has asked the kernel for something that may end in SIGKILL at any later time.
    expects_kills_of_the_kernel: bool,
    /// The first of [`ENDING_SIGNALS`] that came from outside the command.
    pub outside_signal: Option<i32>,
}

impl<'a> FaultWatch<'a> {
    pub fn new(space: &'a SpaceGauge) -> Self {
        Self {
            space,
            threads: FxHashSet::default(),
            expected: FxHashSet::default(),
            last_sent: FxHashMap::default(),
            expects_kills_of_the_kernel: false,
            outside_signal: None,
        }
    }

    pub fn note_call(&mut self, request: &Request) {
        let arguments = request.arguments;
        let cpu_time = u64::from(libc::RLIMIT_CPU);
        match request.number as u32 {
            number if REMOVING_CALLS.contains(&number) => self.space.sample(),
            // A PID namespace ends with its first process, and a process with its time on the processor.
            UNSHARE => self.expects_kills_of_the_kernel |= arguments[0] & libc::CLONE_NEWPID as u64 != 0,
            SETRLIMIT => self.expects_kills_of_the_kernel |= arguments[0] == cpu_time,
            PRLIMIT => self.expects_kills_of_the_kernel |= arguments[1] == cpu_time && arguments[2] != 0,
            PRCTL if arguments[0] != libc::PR_SET_PDEATHSIG as u64 => {}
            number => {
                if let Some((_, argument)) = SIGNALLING_CALLS.iter().find(|(call, _)| *call == number) {
                    self.note_sent(arguments[*argument] as i32);
                }
            }
        }
    }

    fn note_sent(&mut self, signal: i32) {
        if ENDING_SIGNALS.contains(&signal) {
            self.expected.extend(self.threads.iter().map(|thread| (*thread, signal)));
            self.last_sent.insert(signal, Instant::now());
        }
    }

    pub fn note_stop(&mut self, thread: i32, stop: &Stop) {
        self.threads.insert(thread);
        match *stop {
            Stop::Forked => {
                if let Some(child) = system_calls::thread_of_event(thread) {
                    self.threads.insert(child);
                }
            }
            // A process may catch such a signal and exit with a plain error, so its arrival is what counts.
            Stop::Signal(signal) if ENDING_SIGNALS.contains(&signal) && system_calls::was_sent_by_a_process(thread) => {
                self.note_arrival(thread, signal);
            }
            Stop::Ended { signal } => {
                // SIGKILL does not stop a process for its tracer.
                if signal == Some(libc::SIGKILL) && !self.expects_kills_of_the_kernel {
                    self.note_arrival(thread, libc::SIGKILL);
                }
                self.threads.remove(&thread);
                self.space.sample();
            }
            _ => {}
        }
    }

    fn note_arrival(&mut self, thread: i32, signal: i32) {
        let was_just_sent = self.last_sent.get(&signal).is_some_and(|sent| sent.elapsed() < TIME_IN_FLIGHT);
        if !was_just_sent && !self.expected.contains(&(thread, signal)) {
            self.outside_signal.get_or_insert(signal);
        }
    }
}
