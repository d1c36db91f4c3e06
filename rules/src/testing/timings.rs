//! How long cases take, and how to share them out evenly by that.

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_engine::{Case, Verdict};
use serde::Serialize;

use super::Name;

/// In seconds. GoogleTest reports whole milliseconds, so most cases seem to take no time.
pub(super) const LEAST_TIME: f64 = 0.0002;
/// With `--timings`, a partition gets at least about this many parts of a target whose parts forge chooses.
const PARTS_OF_A_PARTITION: usize = 16;

/// The seconds of each case in the summary of `--timings`, by its target and its full name.
#[derive(Clone, Default, Serialize)]
pub struct Timings(BTreeMap<String, Arc<BTreeMap<String, f64>>>);

/// The times of one target's cases.
pub(super) struct TargetTimings<'a> {
    known: &'a BTreeMap<String, f64>,
    /// The mean of the `known` times, which stands in for the time of a new case.
    mean: f64,
}

impl Timings {
    pub fn add(&mut self, target: &str, cases: &[Case]) {
        for case in cases.iter().filter(|case| case.verdict != Verdict::NotRun) {
            let times = Arc::make_mut(self.0.entry(target.to_owned()).or_default());
            times.insert(Name::of(case).to_string(), case.seconds.max(LEAST_TIME));
        }
    }

    pub(super) fn of(&self, target: &str) -> Option<TargetTimings<'_>> {
        let known = self.0.get(target)?;
        Some(TargetTimings { known, mean: known.values().sum::<f64>() / known.len() as f64 })
    }
}

impl TargetTimings<'_> {
    pub fn of(&self, name: &Name) -> f64 {
        self.known.get(&name.to_string()).copied().unwrap_or(self.mean)
    }

    /// Halves `cases` until each part is a small share of one of the `partitions`, or a single case.
    pub fn split<T: Clone>(&self, cases: &[T], name_of: &impl Fn(&T) -> Name, partitions: usize) -> Vec<Vec<T>> {
        // A power of two stays the same from one summary to the next, and so do most parts.
        let share = self.mean * self.known.len() as f64 / (partitions * PARTS_OF_A_PARTITION) as f64;
        let longest = share.log2().floor().exp2();
        if cases.len() == 1 || cases.iter().map(|case| self.of(&name_of(case))).sum::<f64>() <= longest {
            return vec![cases.to_vec()];
        }
        let (first, second) = cases.split_at(cases.len() / 2);
        [self.split(first, name_of, partitions), self.split(second, name_of, partitions)].concat()
    }
}

/// Gives each of `times` to one of `bins`: the longest first, each to the emptiest. Gives the positions in each bin, in
/// rising order. Every machine gets the same answer.
pub(super) fn pack(times: &[f64], bins: usize) -> Vec<Vec<usize>> {
    let mut longest_first = Vec::from_iter(0..times.len());
    longest_first.sort_by(|a, b| times[*b].total_cmp(&times[*a]));
    let mut packed = vec![(0.0, Vec::new()); bins];
    for position in longest_first {
        if let Some((total, members)) = packed.iter_mut().min_by(|a, b| f64::total_cmp(&a.0, &b.0)) {
            *total += times[position];
            members.push(position);
        }
    }
    let mut bins = Vec::from_iter(packed.into_iter().map(|(_, members)| members));
    for members in &mut bins {
        members.sort_unstable();
    }
    bins
}
