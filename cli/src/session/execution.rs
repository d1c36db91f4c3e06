//! Runs a plan's actions, and makes sure that a build which has left something undone does not end in success.

use forge_engine::{Blame, Debugging, Event, OutputFolder, Problem};
use forge_rules::Plan;

use super::test_logs::TestLogs;
use super::{Goal, Session};
use crate::driver::Driver;
use crate::history::BuildRecord;
use crate::report::Report;

const HOST_WARNING: &str = "the `host` toolchain seldom hits on another machine, whose tools differ: \
    pin one with `debian_toolchain` or `oci_toolchain` to share results";

impl Session<'_> {
    pub(super) fn execute(
        &self,
        plan: &mut Plan,
        driver: &Driver<'_>,
        outputs: &mut OutputFolder,
        record: &mut BuildRecord,
        report: &mut Report,
    ) -> Result<(), Problem> {
        let tests = if self.runs_tests() || self.goal == Goal::Export { plan.tests.as_slice() } else { &[] };
        let builds = Vec::from_iter(plan.targets.iter().flat_map(|target| target.nodes()));
        let mut roots = builds.clone();
        roots.extend(tests.iter().map(|test| test.node));

        let mut test_logs = TestLogs { outputs, settings: self.settings, options: self.options };
        let mut may_warn_of_the_host = self.caches.remote.is_some();
        let scheduled = driver.run(&mut plan.graph, &roots, &mut |event| {
            if may_warn_of_the_host && driver.world.uses_host_toolchain() {
                may_warn_of_the_host = false;
                report.take(Event::Warning(HOST_WARNING.into()));
            }
            self.caches.report_trouble(report);
            take_event(event, &mut test_logs, record, report);
        });
        for test in tests {
            if self.runs_tests() && !plan.graph.is_done(test.node) {
                report.take(Event::TestUnfinished { target: test.label.clone() });
            }
        }
        scheduled?;

        if report.tally.blames.is_empty() {
            self.check_that_flags_have_matched(driver, report)?;
        }
        if (matches!(self.goal, Goal::Test | Goal::Coverage) || (self.goal == Goal::Watch && !tests.is_empty()))
            && let Some(problem) = self.lack_of_tests(tests.is_empty(), report)
        {
            report.take(Event::Problem(problem));
        }
        // Whatever went wrong unreported, unfinished work must not end in success.
        let required = if self.runs_tests() { &roots } else { &builds };
        if report.tally.blames.is_empty() && !required.iter().all(|&root| plan.graph.is_done(root)) {
            return Err(Problem::new(Blame::Action, "the build stopped before it was complete"));
        }
        Ok(())
    }

    fn check_that_flags_have_matched(&self, driver: &Driver<'_>, report: &Report) -> Result<(), Problem> {
        if let Debugging::Determinism(check) = driver.debugging
            && !check.has_checked_any()
        {
            return Err(Problem::input("`--check-determinism` matches no action")
                .hint("it takes a part of a name, as in `=compile`"));
        }
        // A part of a build may rightly lack the action that the flag means.
        let is_whole_build = self.options.tests.partition.is_none() && self.options.affected_since.is_none();
        if let Some(part) = &self.options.rerun
            && is_whole_build
            && !report.tally.has_run(part)
        {
            return Err(
                Problem::input("`--rerun` matches no action").hint("it takes a part of a name, as in `=configure`")
            );
        }
        Ok(())
    }

    fn lack_of_tests(&self, has_no_target: bool, report: &Report) -> Option<Problem> {
        if has_no_target {
            return self.options.affected_since.is_none().then(|| self.no_test_matches());
        }
        let filter = self.options.tests.test_filter.as_ref()?;
        if self.options.tests.partition.is_some() || !report.tally.has_no_case() {
            return None;
        }
        let hint = "it is a filter for `gtest`, a regular expression for `ctest`, and a `-k` or a node for `pytest`";
        Some(Problem::new(Blame::NoTests, format!("no case matches `--test-filter {filter}`")).hint(hint))
    }
}

fn take_event(mut event: Event, test_logs: &mut TestLogs<'_>, record: &mut BuildRecord, report: &mut Report) {
    let about_the_logs = match &mut event {
        Event::Finished(finished) => test_logs.keep(finished).unwrap_or_else(|problem| Some(Event::Problem(problem))),
        _ => None,
    };
    record.take(&event);
    report.take(event);
    if let Some(event) = about_the_logs {
        report.take(event);
    }
}
