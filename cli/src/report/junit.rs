//! `--junit`: one suite for each test target.

use std::time::Duration;

use bstr::ByteSlice;
use forge_engine::{Case, Verdict};
use quick_junit::{NonSuccessKind, Report, TestCase, TestCaseStatus, TestSuite};

use super::Checkout;
use super::tally::Tally;

pub(super) fn to_xml(tally: &Tally, checkout: &Checkout) -> std::io::Result<String> {
    // XML cannot hold these two characters, and the writer removes only the control characters.
    let text = |bytes: &[u8]| checkout.show(bytes).to_str_lossy().replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}");
    let mut report = Report::new("forge");
    for (label, test) in &tally.tests {
        let mut suite = TestSuite::new(label);
        suite.add_properties(test.origins.iter().map(|origin| ("cached".to_owned(), super::message::origin(origin))));
        let mut cases: Vec<_> = test.cases.iter().collect();
        // Shards finish in any order.
        cases.sort_by_key(|case| (&case.suite, &case.name));
        for Case { suite: class, name, verdict, seconds, message } in cases {
            let mut status = match verdict {
                Verdict::Passed => TestCaseStatus::success(),
                Verdict::Skipped => TestCaseStatus::skipped(),
                Verdict::Failed => TestCaseStatus::non_success(NonSuccessKind::Failure),
                // Not `skipped`, which CI servers show as fine.
                Verdict::NotRun => TestCaseStatus::non_success(NonSuccessKind::Error),
            };
            status.set_message(text(message.as_bytes()));
            let mut case = TestCase::new(text(name.as_bytes()), status);
            case.set_classname(text(if class.is_empty() { label } else { class }.as_bytes()));
            case.set_time(Duration::try_from_secs_f64(*seconds).unwrap_or_default());
            suite.add_test_case(case);
        }
        if !test.output.is_empty() {
            suite.set_system_out(text(&test.output));
        }
        report.add_test_suite(suite);
    }
    report.to_string().map_err(std::io::Error::other)
}
