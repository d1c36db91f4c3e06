//! Runs Starlark within limits.
//!
//! Starlark counts steps, but one step can take any time, memory or stack. Those are for a [`Watchdog`] to see, from
//! another thread.

use std::cell::Cell;
use std::sync::Once;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use forge_engine::Problem;
use nix::sys::resource::{UsageWho, getrusage};
use parking_lot::Mutex;
use starlark::environment::Module;
use starlark::eval::Evaluator;

const MOST_STEPS: u64 = 200_000_000;
const LONGEST_TIME: Duration = Duration::from_secs(20);
const MOST_MEMORY: u64 = 512 << 20;
/// Of the thread that evaluates. It is so far above the limit on memory that the watchdog comes first. Only the pages
/// used are paid for.
pub const STACK_SIZE: usize = 900 << 20;

const HINT: &str = "look for a loop that never ends, or a value that keeps growing";

/// Each evaluation under way, by a number and what it is of, innermost last.
static UNDER_WAY: Mutex<Vec<(u64, String)>> = Mutex::new(Vec::new());

pub(crate) fn evaluator<'v, 'a, 'e>(module: &'a Module<'v>) -> Result<Evaluator<'v, 'a, 'e>, Problem> {
    let mut evaluator = Evaluator::new(module);
    evaluator.set_max_tick_count(MOST_STEPS).map_err(|error| Problem::input(error.to_string())).map(|()| evaluator)
}

pub(crate) fn watched<T>(subject: &str, work: impl FnOnce() -> Result<T, Problem>) -> Result<T, Problem> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    UNDER_WAY.lock().push((COUNT.fetch_add(1, Ordering::Relaxed), subject.to_owned()));
    // Starlark panics at a value of more than 4 GiB.
    let outcome = catch_quietly(work);
    UNDER_WAY.lock().pop();
    outcome.unwrap_or_else(|_| {
        Err(Problem::input(format!("{subject} makes a value that Starlark cannot hold")).hint(HINT))
    })
}

/// As `catch_unwind`, without the message and the backtrace that a panic would print.
fn catch_quietly<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    thread_local! {
        static IS_QUIET: Cell<bool> = const { Cell::new(false) };
    }
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            if !IS_QUIET.get() {
                print(panic);
            }
        }));
    });
    let was_quiet = IS_QUIET.replace(true);
    let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
    IS_QUIET.set(was_quiet);
    outcome
}

#[derive(Default)]
pub struct Watchdog {
    /// The evaluation seen last, with the process's time and peak memory when it was first seen.
    seen: Option<(u64, Duration, u64)>,
}

impl Watchdog {
    /// To be called every few milliseconds. Nothing can stop the evaluation but the end of the process.
    pub fn check(&mut self) -> Result<(), Problem> {
        let innermost = UNDER_WAY.lock().last().cloned();
        let Some((number, subject)) = innermost else { return Ok(()) };
        let usage = getrusage(UsageWho::RUSAGE_SELF).map_err(std::io::Error::from)?;
        let time = Duration::from_secs(usage.user_time().tv_sec().cast_unsigned());
        let memory = usage.max_rss().cast_unsigned() * 1024;
        self.seen = self.seen.filter(|(seen, ..)| *seen == number);
        let (_, time_before, memory_before) = *self.seen.get_or_insert((number, time, memory));
        let excess = if time - time_before > LONGEST_TIME {
            format!("{} s", LONGEST_TIME.as_secs())
        } else if memory - memory_before > MOST_MEMORY {
            format!("{} MiB of memory", MOST_MEMORY >> 20)
        } else {
            return Ok(());
        };
        Err(Problem::input(format!("{subject} takes more than {excess}")).hint(HINT))
    }
}
