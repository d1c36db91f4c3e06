//! `--summary-json`, version 1. Scripts read it, so fields may be added but never changed.

use std::path::Path;

use forge_engine::{Case, Observer, Origin, Problem, SharedFiles, Verdict};
use forge_remote::Traffic;
use forge_rules::Partition;
use serde::{Deserialize, Serialize};

use super::exit_status;
use super::tally::{Tally, TestTarget};
use crate::tested::Tested;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Summary {
    pub version: u32,
    pub exit: u8,
    cached: usize,
    /// All that were found to be needed, which after a failure is more than ran or were cached.
    #[serde(default)]
    needed: usize,
    ran: Vec<Ran>,
    tests: Tests,
    /// How many cases have run in this build, how many passes came from a cache, and how long those once took.
    #[serde(default)]
    pub cases_executed: usize,
    #[serde(default)]
    pub cases_reused: usize,
    #[serde(default)]
    pub test_seconds_saved: f64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    cached_tests: Vec<CachedTest>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_cache: Option<Traffic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_executor: Option<FarmTraffic>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub partition: Option<Partition>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tested: Option<Tested>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub test_targets: Vec<Part>,
}

impl Summary {
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let hint = "it takes the files that `forge test --summary-json FILE` writes";
        let bytes = fs_err::read(path).map_err(|error| Problem::input(error.to_string()).hint(hint))?;
        let why = match serde_json::from_slice::<Self>(&bytes) {
            Ok(summary) if summary.version == VERSION => return Ok(summary),
            Ok(summary) => format!("it has version {}", summary.version),
            Err(error) => error.to_string(),
        };
        Err(Problem::input(format!("{} is no summary that this forge reads: {why}", path.display())).hint(hint))
    }
}

#[derive(Serialize, Deserialize)]
struct FarmTraffic {
    bytes_uploaded: u64,
    bytes_downloaded: u64,
}

#[derive(Serialize, Deserialize)]
struct CachedTest {
    target: String,
    host: String,
    commit: Option<String>,
    link: Option<String>,
    card: Option<String>,
}

impl CachedTest {
    fn new(target: &str, origin: &Origin) -> Self {
        let Origin { host, commit, link, device } = origin.clone();
        Self { target: target.to_owned(), host, commit, link, card: device }
    }
}

#[derive(Serialize, Deserialize)]
struct Ran {
    target: String,
    kind: String,
    name: String,
    seconds: f64,
    r#where: String,
    #[serde(default)]
    peak_memory: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    sandbox: Option<Observer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    worker: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    queued_seconds: Option<f64>,
}

#[derive(Serialize, Deserialize)]
struct Tests {
    passed: usize,
    failed: usize,
    skipped: usize,
    flaky: usize,
    not_run: usize,
}

/// One machine's part in a test target.
#[derive(Serialize, Deserialize)]
pub struct Part {
    pub target: String,
    /// `None` if it never came that far.
    pub split: Option<Split>,
    pub cases: Vec<Case>,
}

#[derive(Serialize, Deserialize)]
pub struct Split {
    pub fingerprint: String,
    pub shards: usize,
    pub own_shards: Vec<usize>,
    pub needs_gpu: bool,
    pub is_filtered: bool,
    /// Whether a process of this machine's shards has opened its GPU. The first release does not say.
    #[serde(default)]
    pub opened_gpu: Option<bool>,
    #[serde(default)]
    pub may_repeat_cases: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub files: Option<SharedFiles>,
}

fn part((target, test): (&String, &TestTarget)) -> Part {
    let split = test.plan.as_ref().map(|plan| Split {
        fingerprint: plan.fingerprint.to_string(),
        shards: plan.shards,
        own_shards: plan.own.clone(),
        needs_gpu: plan.needs_device,
        is_filtered: plan.is_filtered,
        opened_gpu: Some(test.has_opened_its_device),
        may_repeat_cases: plan.may_repeat_cases,
        files: test.files.clone(),
    });
    Part { target: target.clone(), split, cases: test.sorted_cases().into_iter().cloned().collect() }
}

pub(super) fn to_json(
    tally: &Tally,
    commit: Option<String>,
    partition: Option<Partition>,
    tested: Option<Tested>,
) -> std::io::Result<Vec<u8>> {
    let rounded = |seconds: f64| (seconds * 1000.0).round() / 1000.0;
    let ran = tally.ran.iter().cloned().map(|ran| Ran {
        target: ran.info.target,
        kind: ran.info.kind,
        name: ran.info.name,
        seconds: rounded(ran.seconds),
        r#where: if ran.placement.is_some() { "remote" } else { "local" }.into(),
        peak_memory: ran.memory.peak,
        sandbox: ran.observer,
        queued_seconds: ran.placement.as_ref().map(|it| rounded(it.queued_seconds)),
        worker: ran.placement.map(|it| it.worker),
    });
    let [passed, failed, skipped, flaky, not_run] =
        [Verdict::Passed, Verdict::Failed, Verdict::Skipped, Verdict::Flaky, Verdict::NotRun].map(|it| tally.cases(it));
    let origins = tally.tests.iter().flat_map(|(target, test)| test.origins.iter().map(move |origin| (target, origin)));
    let summary = Summary {
        version: VERSION,
        exit: exit_status(&tally.blames),
        cached: tally.cached(),
        needed: tally.needed.max(tally.finished),
        ran: ran.collect(),
        tests: Tests { passed, failed, skipped, flaky, not_run },
        cases_executed: tally.reuse.executed,
        cases_reused: tally.reuse.reused,
        test_seconds_saved: rounded(tally.reuse.seconds_saved),
        cached_tests: origins.map(|(target, origin)| CachedTest::new(target, origin)).collect(),
        remote_cache: tally.traffic,
        remote_executor: tally
            .farm_traffic
            .map(|Traffic { bytes_uploaded, bytes_downloaded, .. }| FarmTraffic { bytes_uploaded, bytes_downloaded }),
        commit,
        partition,
        tested,
        test_targets: tally.tests.iter().map(part).collect(),
    };
    Ok([serde_json::to_vec_pretty(&summary)?, b"\n".into()].concat())
}
