//! The memory of a sandbox's processes over time.

use std::time::{Duration, Instant};

const FIRST_INTERVAL: Duration = Duration::from_millis(40);
/// At this many samples, each two are merged into one and the interval doubles.
const MOST_SAMPLES: usize = 2000;

/// Samples the memory of the command that one helper runs.
pub(crate) struct MemoryWatch {
    helper: u32,
    started: Instant,
    interval: Duration,
    next: Duration,
    /// The seconds since the start, each with the bytes in use then.
    pub samples: Vec<(f64, u64)>,
}

pub(crate) fn children_of(process: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let lists =
        Vec::from_iter(threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()));
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|child| child.parse().ok()).collect()
}

/// A process's proportional share of memory (PSS), so that a page which forked processes have in common counts once.
fn bytes_of(process: u32) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).ok()?;
    let kilobytes = text.lines().find_map(|line| line.strip_prefix("Pss:"))?.trim_end_matches("kB").trim();
    Some(kilobytes.parse::<u64>().ok()? * 1024)
}

impl MemoryWatch {
    pub fn new(helper: u32) -> Self {
        Self { helper, started: Instant::now(), interval: FIRST_INTERVAL, next: Duration::ZERO, samples: Vec::new() }
    }

    pub fn sample_if_due(&mut self) {
        let now = self.started.elapsed();
        if now < self.next {
            return;
        }
        // The helper and the sandbox's first process are forge's own, so counting starts below them.
        let mut processes = Vec::from_iter(children_of(self.helper).into_iter().flat_map(children_of));
        let mut bytes = 0;
        while let Some(process) = processes.pop() {
            bytes += bytes_of(process).unwrap_or(0);
            processes.extend(children_of(process));
        }
        self.samples.push((now.as_secs_f64(), bytes));
        if self.samples.len() == MOST_SAMPLES {
            let higher = |pair: &[(f64, u64)]| pair.iter().copied().max_by_key(|(_, bytes)| *bytes);
            self.samples = self.samples.chunks(2).filter_map(higher).collect();
            self.interval *= 2;
        }
        // Sampling a large process takes long and slows it down, so sampling gets at most a tenth of the time.
        self.next = now + self.interval.max((self.started.elapsed() - now) * 10);
    }
}
