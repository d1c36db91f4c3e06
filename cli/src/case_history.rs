//! The slowest and the flakiest cases of one checkout's recent builds, for `forge report`.
//!
//! Format 1 is a [`CaseHistory`] in JSON, beside the checkout's history. One that cannot be read is started anew.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashSet, VecDeque};
use std::path::PathBuf;

use forge_cache::Store;
use forge_engine::{Case, Problem, Verdict};
use serde::{Deserialize, Serialize};

use crate::history;
use crate::report::{Report, Reuse};
use crate::settings::Settings;

/// So many builds are kept. One in which no case has run does not count.
const MOST_BUILDS: usize = 50;
/// So many of a build's slowest cases are kept, and as many of those that have failed.
const MOST_CASES: usize = 100;
const MOST_SHOWN: usize = 20;

#[derive(Default, Serialize, Deserialize)]
pub struct CaseHistory {
    /// The oldest first.
    builds: VecDeque<CasesOfABuild>,
    /// The [`history::Overview::time`] and the counts of the last build that had any case.
    last_reuse: Option<(u64, Reuse)>,
}

#[derive(Serialize, Deserialize)]
pub struct CasesOfABuild {
    time: u64,
    reuse: Reuse,
    /// Each comes with its target.
    notable: Vec<(String, Case)>,
}

/// One case, over all the builds that have kept it.
#[derive(Clone, Default, Serialize)]
pub struct Standing {
    target: String,
    name: String,
    /// Of its latest run.
    seconds: f64,
    /// In how many builds it was flaky, and in how many it failed.
    flaky: usize,
    failed: usize,
}

#[derive(Serialize)]
pub struct Shown {
    builds: usize,
    reuse: Option<Reuse>,
    slowest: Vec<Standing>,
    flakiest: Vec<Standing>,
}

impl CasesOfABuild {
    /// `None` for a build without cases.
    pub fn of(report: &Report, time: u64) -> Option<Self> {
        let reuse = report.tally.reuse;
        let mut cases = Vec::from_iter(report.tally.executed_cases());
        cases.sort_by(|(_, a), (_, b)| b.seconds.total_cmp(&a.seconds));
        let quicker = cases.split_off(cases.len().min(MOST_CASES));
        let mut troubled =
            Vec::from_iter(quicker.into_iter().filter(|(_, it)| it.verdict.is_worse_than(Verdict::Passed)));
        troubled.sort_by_key(|(_, case)| case.verdict != Verdict::Flaky);
        cases.extend(troubled.into_iter().take(MOST_CASES));
        // Several cases may have one name, and a build must count once for it.
        let mut names = HashSet::new();
        cases.retain(|(target, case)| names.insert((*target, &case.suite, &case.name, case.verdict as u8)));
        let notable = cases.into_iter().map(|(target, case)| (target.clone(), case.clone())).collect();
        (reuse.executed + reuse.reused > 0).then_some(Self { time, reuse, notable })
    }
}

fn path(store: &Store, settings: &Settings) -> Result<PathBuf, Problem> {
    Ok(history::path(store, settings)?.with_extension("cases"))
}

impl CaseHistory {
    pub fn load(store: &Store, settings: &Settings) -> Result<Self, Problem> {
        Ok(serde_json::from_slice(&std::fs::read(path(store, settings)?).unwrap_or_default()).unwrap_or_default())
    }

    pub fn add(build: CasesOfABuild, store: &Store, settings: &Settings) -> Result<(), Problem> {
        let mut history = Self::load(store, settings)?;
        history.last_reuse = Some((build.time, build.reuse));
        if !build.notable.is_empty() {
            history.builds.push_back(build);
            history.builds.drain(..history.builds.len().saturating_sub(MOST_BUILDS));
        }
        let bytes = serde_json::to_vec(&history).map_err(std::io::Error::other)?;
        Ok(store.write_atomically(&path(store, settings)?, &bytes)?)
    }

    /// What the page of the build that ended at `time` shows.
    pub fn shown(&self, time: u64) -> Shown {
        let mut standings = BTreeMap::new();
        for (target, case) in self.builds.iter().flat_map(|build| &build.notable) {
            let name = case.shown_name();
            let new = Standing { target: target.clone(), name: name.clone(), ..Standing::default() };
            let standing = standings.entry((target, name)).or_insert(new);
            standing.seconds = case.seconds;
            standing.flaky += usize::from(case.verdict == Verdict::Flaky);
            standing.failed += usize::from(case.verdict == Verdict::Failed);
        }
        let mut slowest = Vec::from_iter(standings.values().filter(|standing| standing.seconds > 0.0).cloned());
        slowest.sort_by(|a, b| b.seconds.total_cmp(&a.seconds));
        slowest.truncate(MOST_SHOWN);
        let mut flakiest =
            Vec::from_iter(standings.into_values().filter(|standing| standing.flaky + standing.failed > 0));
        flakiest.sort_by_key(|standing| Reverse((standing.flaky, standing.failed)));
        flakiest.truncate(MOST_SHOWN);
        let reuse = self.last_reuse.filter(|(ended, _)| *ended == time).map(|(_, reuse)| reuse);
        Shown { builds: self.builds.len(), reuse, slowest, flakiest }
    }
}
