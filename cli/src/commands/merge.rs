//! `forge report --merge`: the summaries of several machines as one, if together they ran every shard once.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use forge_engine::{Blame, Case, Event, Problem, Verdict};

use crate::arguments::Reports;
use crate::exit_status::blame_of;
use crate::report::Report;
use crate::report::summary::{Part, Split, Summary};

pub fn merge(paths: &[PathBuf], reports: &Reports) -> u8 {
    let (mut report, mut summaries, mut gaps) = (Report::new(None), Vec::new(), Vec::new());
    for path in paths {
        match Summary::read(path) {
            Ok(summary) => summaries.push((path.display().to_string(), summary)),
            Err(problem) => {
                gaps.push(problem.message.clone());
                report.take(Event::Problem(problem));
            }
        }
    }
    let mismatches = mismatches(&summaries);
    let mut targets = BTreeMap::<_, Vec<_>>::new();
    for (name, summary) in summaries {
        if summary.exit != 0 {
            let problem =
                Problem::new(blame_of(summary.exit), format!("{name} is of a run that exited with {}", summary.exit));
            report.take(Event::Problem(problem));
        }
        report.tally.reuse.executed += summary.cases_executed;
        report.tally.reuse.reused += summary.cases_reused;
        report.tally.reuse.seconds_saved += summary.test_seconds_saved;
        summary.test_targets.into_iter().for_each(|part| targets.entry(part.target.clone()).or_default().push(part));
    }
    // A missing machine leaves a gap in every target, and is enough to name.
    let of_targets = targets.values().filter(|_| mismatches.is_empty()).filter_map(|parts| gap_in(parts));
    for problem in mismatches.iter().map(|text| Problem::new(Blame::Test, text)).chain(of_targets) {
        gaps.push(problem.message.clone());
        report.take(Event::Problem(problem));
    }
    // CI servers read the file, and not the exit status.
    let unrun = |message| Case {
        suite: String::new(),
        name: "all cases".into(),
        verdict: Verdict::NotRun,
        seconds: 0.0,
        message,
    };
    report.tally.add_cases("the merge", Vec::from_iter((!gaps.is_empty()).then(|| unrun(gaps.join("\n")))), false);
    for part in targets.into_values().flatten() {
        let may_repeat = part.split.is_some_and(|split| split.may_repeat_cases);
        report.tally.add_cases(&part.target, part.cases, may_repeat);
    }
    if report.tally.has_no_case() {
        report.take(Event::Problem(Problem::new(Blame::NoTests, "the summaries hold no case")));
    }
    report.close_merge(reports)
}

fn mismatches(summaries: &[(String, Summary)]) -> Vec<String> {
    let Some((first_name, first)) = summaries.first() else { return Vec::new() };
    let commit = |summary: &Summary| {
        summary.commit.as_ref().map_or("no commit".into(), |it| format!("commit {:.12}", it.escape_debug().to_string()))
    };
    let count = |summary: &Summary| summary.partition.map(|partition| partition.count);
    let (mut found, mut holders) = (Vec::new(), BTreeMap::new());
    for (name, summary) in summaries {
        if summary.commit != first.commit {
            found.push(format!("{name} is from {}, and {first_name} from {}", commit(summary), commit(first)));
        }
        if count(summary) != count(first) {
            found.push(format!("{name} and {first_name} are not of the same number of partitions"));
        } else if let Some(partition) = summary.partition {
            let other = holders.insert(partition.index, name);
            found.extend(other.map(|other| format!("{other} and {name} are both of partition {partition}")));
            let targets =
                |summary: &Summary| BTreeSet::from_iter(summary.test_targets.iter().map(|it| it.target.clone()));
            let odd = targets(summary).symmetric_difference(&targets(first)).next().cloned();
            found.extend(odd.map(|odd| format!("only one of {first_name} and {name} has tested {odd}")));
        }
    }
    found.extend(difference_in_sources(summaries));
    let total = count(first).unwrap_or(0).min(u16::MAX.into());
    let missing = Vec::from_iter(
        (1..=total).filter(|index| !holders.contains_key(index)).map(|index| format!("{index}/{total}")),
    );
    found.extend(
        (!missing.is_empty()).then(|| format!("the summary of partition {:.200} is missing", missing.join(", "))),
    );
    found
}

/// Each pair is compared, since two partitions may have read a file that no other has.
fn difference_in_sources(summaries: &[(String, Summary)]) -> Option<String> {
    let partitions = Vec::from_iter(summaries.iter().filter(|(_, summary)| summary.partition.is_some()));
    for (index, (name, summary)) in partitions.iter().enumerate() {
        for (other_name, other) in &partitions[..index] {
            let difference = match (&summary.tested, &other.tested) {
                (Some(tested), Some(other)) => tested.difference(other),
                // The first release did not record it, and nor does a run that stops before it builds.
                (None, None) => None,
                _ => (summary.exit == 0 && other.exit == 0).then(|| "their release of forge".into()),
            };
            if let Some(difference) = difference {
                return Some(format!("{other_name} and {name} have not tested the same: they differ in {difference}"));
            }
        }
    }
    None
}

fn gap_in(parts: &[Part]) -> Option<Problem> {
    let problem = |blame, what: &str| Some(Problem::new(blame, format!("{} {what}", parts[0].target)));
    let mut verdicts = parts.iter().flat_map(|part| &part.cases).map(|case| case.verdict).peekable();
    let Some(splits) = parts.iter().map(|part| part.split.as_ref()).collect::<Option<Vec<_>>>() else {
        return problem(Blame::Test, "did not come as far as its cases on every machine");
    };
    let mut shards = Vec::from_iter(splits.iter().flat_map(|split| split.own_shards.iter().copied()));
    shards.sort_unstable();
    if splits.iter().any(|split| split.fingerprint != splits[0].fingerprint) {
        problem(Blame::Test, "has other cases, flags or variables on one machine than on another")
    } else if !shards.iter().copied().eq(0..splits[0].shards) {
        problem(Blame::Test, &format!("has {} shards, and they did not each run once", splits[0].shards))
    } else if let Some(path) = file_missed_between(&splits) {
        let problem = problem(
            Blame::Test,
            &format!("has a test that uses {path}, which one of another partition writes before it"),
        );
        problem.map(|problem| {
            problem.hint("tie the two with DEPENDS, or run the target once without `--partition` on a shared cache")
        })
    } else if verdicts.peek().is_none() {
        problem(Blame::NoTests, "holds no case to run").filter(|_| !splits[0].is_filtered)
    } else if splits[0].needs_gpu && verdicts.all(|verdict| verdict == Verdict::Skipped) {
        problem(Blame::Machine, "needs a GPU, and every case of it was skipped")
    } else if splits.iter().all(|split| split.needs_gpu && !split.is_filtered && split.opened_gpu == Some(false)) {
        Some(forge_rules::unused_card_problem(&parts[0].target))
    } else {
        None
    }
}

fn file_missed_between<'a>(splits: &[&'a Split]) -> Option<&'a str> {
    let partitions = Vec::from_iter(splits.iter().filter_map(|split| split.files.as_ref()).enumerate());
    for &(number, writer) in &partitions {
        for &(_, reader) in partitions.iter().filter(|(other, _)| *other != number) {
            if let Some(path) = writer.missed_by(reader) {
                return Some(path);
            }
        }
    }
    None
}
