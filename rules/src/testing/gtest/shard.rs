//! One process of a GoogleTest binary. It is good only if it exits with 0 and reports exactly the cases that it was dealt.

use bstr::ByteSlice;
use forge_cache::Key;
use forge_engine::{Case, Command, Exit, Run, RunError, Verdict, ViewPath};
use rustc_hash::FxHashMap;

use super::filter;
use crate::testing::junit::{self, Reported};
use crate::testing::{Ending, Framework, Name, Round, Selection, Starter, exited_early};

/// A variable or an argument holds only 128 KiB.
const FLAG_FILE: &str = "/forge/test/flags";
const MOST_IN_A_FILTER: usize = 5;

pub(super) struct Cases {
    pub expected: Vec<Name>,
    /// Whether the action's own command runs just these.
    pub is_dealt: bool,
}

impl Framework for Cases {
    fn key(&self) -> Key {
        Key::of(&("gtest", &self.expected, self.is_dealt))
    }

    fn known(&self) -> &[Name] {
        &self.expected
    }

    fn can_select(&self) -> bool {
        true
    }

    fn run(&self, starter: &mut Starter<'_, '_>, selection: &Selection) -> Result<Round, RunError> {
        let names = Vec::from_iter(self.expected.iter().filter(|name| selection.covers(name)));
        run_cases(starter, &names, self.is_dealt && matches!(selection, Selection::All), |_| {})
    }

    fn filter_for(&self, failed: &[Name]) -> Option<String> {
        Some(filter::of(failed.iter().take(MOST_IN_A_FILTER)))
    }
}

pub(in crate::testing) fn run_cases(
    starter: &mut Starter<'_, '_>,
    names: &[&Name],
    is_dealt: bool,
    change: impl FnOnce(&mut Command),
) -> Result<Round, RunError> {
    if names.is_empty() && !is_dealt {
        return Ok(Round::default());
    }
    let run = starter.run(|command| {
        change(command);
        if !is_dealt {
            command
                .environment
                .retain(|name, _| !(name.trim_start_matches('G').starts_with("TEST_") && name.contains("_SHARD")));
            let flag = format!("--gtest_filter={}\n", filter::of(names.iter().copied()));
            command.files.push((ViewPath::new(FLAG_FILE), flag.into()));
            command.discard.push(ViewPath::new(FLAG_FILE));
            command.arguments.push(format!("--gtest_flagfile={FLAG_FILE}").into());
        }
    })?;
    let mut round = match junit::read(&run.layer, starter.store())?.unwrap_or_else(|| Err("wrote no report".into())) {
        Ok(reported) => check(reported, names, is_dealt, &run),
        Err(why) => salvage(&run, names, format!("{} and {why}", run.exit)),
    };
    if run.exit != Exit::SUCCESS || round.ending != Ending::Orderly {
        round.in_doubt = round.with(&[Verdict::Passed, Verdict::Skipped]).collect();
    }
    Ok(round)
}

fn verdict(case: &Reported) -> Verdict {
    match case.verdict {
        Some(Verdict::Failed) => Verdict::Failed,
        _ if case.status != "run" => Verdict::NotRun,
        None if !case.never_started() => Verdict::Passed,
        _ => Verdict::Skipped,
    }
}

fn check(reported: Vec<Reported>, names: &[&Name], is_dealt: bool, run: &Run) -> Round {
    let mut by_name: FxHashMap<Name, Vec<Case>> = FxHashMap::default();
    // A failure outside any case is reported under an empty name.
    let has_failed_outside = reported.iter().any(|case| case.name.is_empty() && verdict(case) == Verdict::Failed);
    for case in reported.into_iter().filter(|case| !case.name.is_empty() && verdict(case) != Verdict::NotRun) {
        let (name, verdict) = (Name { suite: case.suite.clone(), case: case.name.clone() }, verdict(&case));
        let case = case.into_case(&name, verdict);
        by_name.entry(name).or_default().push(case);
    }
    let own = |name: &&Name| {
        by_name.get_mut(name).and_then(Vec::pop).unwrap_or_else(|| name.with(Verdict::NotRun, "it has no verdict"))
    };
    let mut round = Round { cases: names.iter().map(own).collect(), ..Round::default() };
    let unexpected =
        by_name.iter().filter(|(_, left)| is_dealt && !left.is_empty()).map(|(name, _)| name.to_string()).min();
    let unexplained = (run.exit != Exit::SUCCESS && !round.has(Verdict::Failed)).then_some(run.exit);
    round.complaint = (unexpected
        .map(|name| format!("ran {name}, which is not its case: does the binary ignore sharding?")))
    .or_else(|| unexplained.map(|exit| format!("{exit} although no case failed")))
    .or_else(|| has_failed_outside.then(|| "failed outside any case".to_owned()))
    .or_else(|| exited_early(run));
    round
}

/// The verdicts on the console of a process that left no report. The last case to start has failed, unless it ended.
fn salvage(run: &Run, names: &[&Name], complaint: String) -> Round {
    let marks = [
        ("[ RUN      ] ", Verdict::NotRun),
        ("[       OK ] ", Verdict::Passed),
        ("[  SKIPPED ] ", Verdict::Skipped),
        ("[  FAILED  ] ", Verdict::Failed),
    ];
    let mut seen: FxHashMap<_, _> = names.iter().map(|name| (name.to_string(), (Verdict::NotRun, &b""[..]))).collect();
    let (mut running, mut since, mut offset) = (None, 0, 0);
    for line in run.output.lines_with_terminator() {
        offset += line.len();
        let marked = marks.iter().find_map(|(mark, verdict)| Some((line.split_once_str(mark)?.1, *verdict)));
        let Some((rest, verdict)) = marked else { continue };
        let name = rest.fields_with(|c| c.is_whitespace() || c == ',').next().unwrap_or_default().to_str_lossy();
        let Some(known) = seen.get_mut(&*name).filter(|(known, _)| *known == Verdict::NotRun) else { continue };
        *known = (verdict, if verdict == Verdict::Failed { &run.output[since..offset - line.len()] } else { b"" });
        (running, since) = ((verdict == Verdict::NotRun).then(|| name.into_owned()), offset);
    }
    let death = format!("its process {complaint}");
    let case = |name: &&Name| match seen[&name.to_string()] {
        _ if running == Some(name.to_string()) => name
            .with(Verdict::Failed, &format!("{death}\n{}", crate::testing::script::last_words(&run.output[since..]))),
        (Verdict::NotRun, _) => name.with(Verdict::NotRun, &death),
        (verdict, said) => name.with(verdict, &said.to_str_lossy()),
    };
    let cases = names.iter().map(case).collect();
    let complaint = running.is_none().then_some(complaint);
    Round { cases, complaint, ending: Ending::cut_short_by(run.exit), ..Round::default() }
}
