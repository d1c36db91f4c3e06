//! A shard passes only if it exits with 0 and reports a good verdict for exactly the cases that it was dealt.

use forge_cache::{Key, Result, Store};
use forge_engine::{Case, Exit, Judge, Judgement, Run, Verdict};
use rustc_hash::FxHashMap;

use super::listing::{self, Name};
use super::report;
use crate::testing::{exited_early, whole_run};

/// Raise it when a run that passed might now fail.
const VERSION: u32 = 1;

pub(super) struct ListingJudge;

impl Judge for ListingJudge {
    fn gives_verdicts(&self) -> bool {
        false
    }

    fn key(&self) -> Key {
        Key::of(&("gtest listing", VERSION))
    }

    fn judge(&self, run: &Run, store: &Store) -> Result<Judgement> {
        let complaint = match run.exit {
            Exit::SUCCESS => listing::names(report::read(&run.layer, store)?.as_deref(), &run.output).err(),
            exit => Some(format!("{exit} while listing its cases")),
        };
        let cases = complaint.iter().map(|complaint| whole_run("listing", Verdict::Failed, complaint)).collect();
        Ok(Judgement { cases, complaint })
    }

    fn unrun(&self, _: &str) -> Vec<Case> {
        Vec::new()
    }
}

pub(super) struct ShardJudge {
    pub name: String,
    pub expected: Vec<Name>,
    /// Reported as skipped, so that they are not forgotten.
    pub disabled: Vec<Name>,
}

impl Judge for ShardJudge {
    fn key(&self) -> Key {
        Key::of(&("gtest shard", VERSION, &self.expected, &self.disabled))
    }

    fn judge(&self, run: &Run, store: &Store) -> Result<Judgement> {
        let report = report::read(&run.layer, store)?.ok_or_else(|| "wrote no report".to_owned());
        let (mut cases, complaint) = match report.and_then(|xml| report::parse(&xml)) {
            Ok(reported) => self.check(reported, run),
            Err(why) => {
                let complaint = format!("{} and {why}", run.exit);
                (self.salvage(&run.output, &complaint), Some(complaint))
            }
        };
        // A report in which every case is green must never come from a failed run.
        if let Some(complaint) = complaint.as_ref().filter(|_| cases.iter().all(|case| case.verdict != Verdict::Failed))
        {
            cases.push(whole_run(&self.name, Verdict::Failed, complaint));
        }
        cases.extend(self.disabled.iter().map(|name| name.with(Verdict::Skipped, "disabled")));
        Ok(Judgement { cases, complaint })
    }

    fn unrun(&self, why: &str) -> Vec<Case> {
        let disabled = self.disabled.iter().map(|name| name.with(Verdict::Skipped, "disabled"));
        self.expected.iter().map(|name| name.with(Verdict::NotRun, why)).chain(disabled).collect()
    }
}

impl ShardJudge {
    fn check(&self, reported: Vec<(Name, Case)>, run: &Run) -> (Vec<Case>, Option<String>) {
        let mut by_name: FxHashMap<Name, Vec<Case>> = FxHashMap::default();
        for (name, case) in reported.into_iter().filter(|(_, case)| case.verdict != Verdict::NotRun) {
            by_name.entry(name).or_default().push(case);
        }
        let verdict = |name: &Name| {
            by_name.get_mut(name).and_then(Vec::pop).unwrap_or_else(|| name.with(Verdict::NotRun, "it has no verdict"))
        };
        let cases: Vec<_> = self.expected.iter().map(verdict).collect();
        let unexpected = by_name.iter().filter(|(_, left)| !left.is_empty()).map(|(name, _)| name.to_string()).min();
        let those = |verdict| {
            let mut matching = cases.iter().filter(|case| case.verdict == verdict);
            let first = matching.next().map(|case| format!("{}.{}", case.suite, case.name))?;
            Some(match matching.count() {
                0 => first,
                more => format!("{first} and {more} more"),
            })
        };
        let complaint = (those(Verdict::Failed).map(|failed| format!("failed {failed}")))
            .or_else(|| {
                unexpected.map(|name| format!("ran {name}, which is not its case: does the binary ignore sharding?"))
            })
            .or_else(|| those(Verdict::NotRun).map(|missing| format!("gave no verdict for {missing}")))
            .or_else(|| (run.exit != Exit::SUCCESS).then(|| format!("{} although no case failed", run.exit)))
            .or_else(|| exited_early(run));
        (cases, complaint)
    }

    fn salvage(&self, output: &[u8], complaint: &str) -> Vec<Case> {
        let seen = report::from_console(output);
        let case = |name: &Name| match seen.get(&name.to_string()).copied().unwrap_or(Verdict::NotRun) {
            verdict @ (Verdict::Passed | Verdict::Skipped) => name.with(verdict, ""),
            verdict => name.with(verdict, &format!("its process {complaint}")),
        };
        self.expected.iter().map(case).collect()
    }
}
