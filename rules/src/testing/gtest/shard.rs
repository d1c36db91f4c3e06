//! Runs one process of a GoogleTest binary and reads its verdicts.
//!
//! The process passes only if it exits with 0 and reports exactly the cases that it was given.

use bstr::ByteSlice;
use forge_cache::Key;
use forge_engine::{Case, Command, Exit, Run, RunError, Verdict, ViewPath};
use rustc_hash::FxHashMap;

use super::filter;
use crate::testing::junit::{self, Reported};
use crate::testing::script::output_tail;
use crate::testing::{CaseSelection, Framework, Name, ProcessEnd, ProcessSpawner, Round, exited_early};

/// A filter goes to the binary in this file, since a variable or an argument holds only 128 KiB.
const FLAG_FILE: &str = "/forge/test/flags";
/// How many failed cases the suggested `--test-filter` names.
const MOST_IN_A_FILTER: usize = 5;

/// What GoogleTest prints before a case's name. A case that has only started has no verdict yet.
const CONSOLE_MARKS: [(&str, Verdict); 4] = [
    ("[ RUN      ] ", Verdict::NotRun),
    ("[       OK ] ", Verdict::Passed),
    ("[  SKIPPED ] ", Verdict::Skipped),
    ("[  FAILED  ] ", Verdict::Failed),
];

pub(super) struct GtestShard {
    /// The cases that the shard must report.
    pub expected: Vec<Name>,
    /// Whether the action's own command runs just `expected`, by GoogleTest's sharding. If not, a filter selects them.
    pub uses_native_sharding: bool,
}

impl Framework for GtestShard {
    fn key(&self) -> Key {
        Key::of(&("gtest", &self.expected, self.uses_native_sharding))
    }

    fn known_cases(&self) -> &[Name] {
        &self.expected
    }

    fn can_select(&self) -> bool {
        true
    }

    fn run(&self, spawner: &mut ProcessSpawner<'_>, selection: &CaseSelection) -> Result<Round, RunError> {
        let names = Vec::from_iter(self.expected.iter().filter(|name| selection.covers(name)));
        run_cases(spawner, &names, self.uses_native_sharding && matches!(selection, CaseSelection::All), |_| {})
    }

    fn filter_for(&self, failed: &[Name]) -> Option<String> {
        Some(filter::of(failed.iter().take(MOST_IN_A_FILTER)))
    }
}

/// Runs the cases `names` in one process, whose command is the action's as `change` leaves it.
pub(in crate::testing) fn run_cases(
    spawner: &mut ProcessSpawner<'_>,
    names: &[&Name],
    uses_native_sharding: bool,
    change: impl FnOnce(&mut Command),
) -> Result<Round, RunError> {
    if names.is_empty() && !uses_native_sharding {
        return Ok(Round::default());
    }
    let run = spawner.run(|command| {
        change(command);
        if !uses_native_sharding {
            select_by_filter(command, names);
        }
    })?;
    let report = junit::read(&run.layer, spawner.store())?.unwrap_or_else(|| Err("wrote no report".into()));
    let mut round = match report {
        Ok(reported) => round_from_report(reported, names, uses_native_sharding, &run),
        Err(why) => round_from_console(&run, names, format!("{} and {why}", run.exit)),
    };
    if run.exit != Exit::SUCCESS || round.end != ProcessEnd::Normal {
        round.unconfirmed = round.names_with(&[Verdict::Passed, Verdict::Skipped]).collect();
    }
    Ok(round)
}

/// Makes `command` run just `names`. The sharding variables go, or GoogleTest would run only a part of those.
fn select_by_filter(command: &mut Command, names: &[&Name]) {
    let is_for_sharding = |name: &str| name.trim_start_matches('G').starts_with("TEST_") && name.contains("_SHARD");
    command.environment.retain(|name, _| !is_for_sharding(name));
    let flag = format!("--gtest_filter={}\n", filter::of(names.iter().copied()));
    command.files.push((ViewPath::new(FLAG_FILE), flag.into()));
    command.discard.push(ViewPath::new(FLAG_FILE));
    command.arguments.push(format!("--gtest_flagfile={FLAG_FILE}").into());
}

fn verdict_of(case: &Reported) -> Verdict {
    match case.verdict {
        Some(Verdict::Failed) => Verdict::Failed,
        _ if case.status != "run" => Verdict::NotRun,
        None if !case.never_started() => Verdict::Passed,
        _ => Verdict::Skipped,
    }
}

/// Checks a process's XML report against `names`, the cases that it had to run, and against its exit status.
fn round_from_report(reported: Vec<Reported>, names: &[&Name], uses_native_sharding: bool, run: &Run) -> Round {
    let mut by_name: FxHashMap<Name, Vec<Case>> = FxHashMap::default();
    let mut has_failed_outside_cases = false;
    for case in reported {
        let verdict = verdict_of(&case);
        if case.name.is_empty() {
            // GoogleTest reports a failure outside any case under an empty name.
            has_failed_outside_cases |= verdict == Verdict::Failed;
        } else if verdict != Verdict::NotRun {
            let name = Name { suite: case.suite.clone(), case: case.name.clone() };
            let case = case.into_case(&name, verdict);
            by_name.entry(name).or_default().push(case);
        }
    }

    let mut round = Round { cases: Vec::with_capacity(names.len()), ..Round::default() };
    for &name in names {
        let case = by_name.get_mut(name).and_then(Vec::pop);
        round.cases.push(case.unwrap_or_else(|| name.with(Verdict::NotRun, "it has no verdict")));
    }

    let left_over = by_name.iter().filter(|(_, cases)| !cases.is_empty());
    let unexpected = if uses_native_sharding { left_over.map(|(name, _)| name.to_string()).min() } else { None };
    round.failure_reason = if let Some(name) = unexpected {
        Some(format!("ran {name}, which is not its case: does the binary ignore sharding?"))
    } else if run.exit != Exit::SUCCESS && !round.has(Verdict::Failed) {
        Some(format!("{} although no case failed", run.exit))
    } else if has_failed_outside_cases {
        Some("failed outside any case".to_owned())
    } else {
        exited_early(run)
    };
    round
}

/// Takes the verdicts from the console of a process that left no usable report. The last case to start has failed,
/// unless it ended. In that event no case explains the missing report, and the round gets `failure_reason`.
fn round_from_console(run: &Run, names: &[&Name], failure_reason: String) -> Round {
    let console = Console::parse(&run.output, names);
    let process_failure = format!("its process {failure_reason}");
    let mut cases = Vec::with_capacity(names.len());
    for name in names {
        let full_name = name.to_string();
        let (verdict, output) = console.verdicts[&full_name];
        let case = if console.running.as_ref() == Some(&full_name) {
            name.with(Verdict::Failed, &format!("{process_failure}\n{}", output_tail(console.after_last_mark)))
        } else if verdict == Verdict::NotRun {
            name.with(Verdict::NotRun, &process_failure)
        } else {
            name.with(verdict, &output.to_str_lossy())
        };
        cases.push(case);
    }
    let failure_reason = if console.running.is_none() { Some(failure_reason) } else { None };
    Round { cases, failure_reason, end: ProcessEnd::cut_short_by(run.exit), ..Round::default() }
}

/// What a process's output says about the cases that it had to run.
struct Console<'a> {
    /// By a case's full name: its verdict, and what it printed if it failed.
    verdicts: FxHashMap<String, (Verdict, &'a [u8])>,
    /// The case that had started and not ended when the output stopped.
    running: Option<String>,
    /// The output since a case last started or ended.
    after_last_mark: &'a [u8],
}

impl<'a> Console<'a> {
    fn parse(output: &'a [u8], names: &[&Name]) -> Self {
        let mut verdicts: FxHashMap<_, _> =
            names.iter().map(|name| (name.to_string(), (Verdict::NotRun, &b""[..]))).collect();
        let mut running = None;
        let mut last_mark_end = 0;
        let mut line_end = 0;
        for line in output.lines_with_terminator() {
            let line_start = line_end;
            line_end += line.len();
            let Some((name, verdict)) = parse_mark(line) else { continue };
            let name = name.to_str_lossy();
            let Some((known_verdict, case_output)) = verdicts.get_mut(&*name) else { continue };
            // The first verdict counts, since GoogleTest's summary names failed and skipped cases again.
            if *known_verdict != Verdict::NotRun {
                continue;
            }
            *known_verdict = verdict;
            if verdict == Verdict::Failed {
                *case_output = &output[last_mark_end..line_start];
            }
            running = if verdict == Verdict::NotRun { Some(name.into_owned()) } else { None };
            last_mark_end = line_end;
        }
        Self { verdicts, running, after_last_mark: &output[last_mark_end..] }
    }
}

/// The case and the verdict that `line` names, if it holds one of [`CONSOLE_MARKS`].
fn parse_mark(line: &[u8]) -> Option<(&[u8], Verdict)> {
    for (mark, verdict) in CONSOLE_MARKS {
        if let Some((_, rest)) = line.split_once_str(mark) {
            let name = rest.fields_with(|c| c.is_whitespace() || c == ',').next().unwrap_or_default();
            return Some((name, verdict));
        }
    }
    None
}
