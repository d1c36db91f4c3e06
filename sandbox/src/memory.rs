//! The memory of a sandbox's processes over time.

use std::time::{Duration, Instant};

const FIRST_INTERVAL: Duration = Duration::from_millis(40);
const MOST_SAMPLES: usize = 2000;

pub(crate) struct Watch {
    helper: u32,
    started: Instant,
    interval: Duration,
    next: Duration,
    /// Seconds, and bytes.
    pub samples: Vec<(f64, u64)>,
}

pub(crate) fn children_of(process: u32) -> Vec<u32> {
    let threads = std::fs::read_dir(format!("/proc/{process}/task")).into_iter().flatten().flatten();
    let lists =
        Vec::from_iter(threads.filter_map(|thread| std::fs::read_to_string(thread.path().join("children")).ok()));
    lists.iter().flat_map(|list| list.split_whitespace()).filter_map(|child| child.parse().ok()).collect()
}

/// Its proportional share, so that a page which forked workers have in common counts once.
fn bytes_of(process: u32) -> Option<u64> {
    let text = std::fs::read_to_string(format!("/proc/{process}/smaps_rollup")).ok()?;
    let kilobytes = text.lines().find_map(|line| line.strip_prefix("Pss:"))?.trim_end_matches("kB").trim();
    Some(kilobytes.parse::<u64>().ok()? * 1024)
}

impl Watch {
    pub fn new(helper: u32) -> Self {
        Self { helper, started: Instant::now(), interval: FIRST_INTERVAL, next: Duration::ZERO, samples: Vec::new() }
    }

    pub fn sample_if_due(&mut self) {
        let now = self.started.elapsed();
        if now < self.next {
            return;
        }
        // The helper and its process 1 are forge's own.
        let (mut processes, mut bytes) =
            (Vec::from_iter(children_of(self.helper).into_iter().flat_map(children_of)), 0);
        while let Some(process) = processes.pop() {
            bytes += bytes_of(process).unwrap_or(0);
            processes.extend(children_of(process));
        }
        self.samples.push((now.as_secs_f64(), bytes));
        if self.samples.len() == MOST_SAMPLES {
            let higher = |pair: &[(f64, u64)]| pair.iter().copied().max_by_key(|(_, bytes)| *bytes);
            (self.samples, self.interval) = (self.samples.chunks(2).filter_map(higher).collect(), self.interval * 2);
        }
        // Reading a large process takes long, and must not slow it much.
        self.next = now + self.interval.max((self.started.elapsed() - now) * 10);
    }
}
