//! `--summary-json`, version 1. Scripts read it, so fields may be added but never changed.

use forge_cache::Traffic;
use forge_engine::{Info, Origin, Verdict};
use serde::Serialize;

use super::exit_status;
use super::tally::Tally;

#[derive(Serialize)]
struct Summary<'a> {
    version: u32,
    exit: u8,
    cached: usize,
    ran: Vec<Ran<'a>>,
    tests: Tests,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    cached_tests: Vec<CachedTest<'a>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    remote_cache: Option<Traffic>,
}

#[derive(Serialize)]
struct CachedTest<'a> {
    target: &'a str,
    #[serde(flatten)]
    origin: &'a Origin,
}

#[derive(Serialize)]
struct Ran<'a> {
    target: &'a str,
    kind: &'a str,
    name: &'a str,
    seconds: f64,
    r#where: &'a str,
}

#[derive(Serialize)]
struct Tests {
    passed: usize,
    failed: usize,
    skipped: usize,
    /// A failed case is never run again, so none passes on a second try.
    flaky: usize,
    not_run: usize,
}

pub(super) fn to_json(tally: &Tally) -> std::io::Result<String> {
    let ran = tally.ran.iter().map(|(Info { target, kind, name }, seconds)| Ran {
        target,
        kind,
        name,
        seconds: (seconds * 1000.0).round() / 1000.0,
        r#where: "local",
    });
    let [passed, failed, skipped, not_run] =
        [Verdict::Passed, Verdict::Failed, Verdict::Skipped, Verdict::NotRun].map(|verdict| tally.cases(verdict));
    let tests = Tests { passed, failed, skipped, flaky: 0, not_run };
    let origins =
        tally.tests.iter().flat_map(|(target, test)| test.origins.iter().map(|origin| CachedTest { target, origin }));
    let summary = Summary {
        version: 1,
        exit: exit_status(&tally.blames),
        cached: tally.cached(),
        ran: ran.collect(),
        tests,
        cached_tests: origins.collect(),
        remote_cache: tally.traffic,
    };
    Ok(serde_json::to_string_pretty(&summary)? + "\n")
}
