//! `forge build` and `forge test`, which differ only in whether the tests run.

use crate::arguments::Selected;
use crate::report::Report;
use crate::session::{Goal, Session};
use crate::settings::Settings;

pub fn build(goal: Goal, selected: &Selected, settings: &Settings) -> u8 {
    let Selected { patterns, options } = selected;
    let mut report = Report::of_build(&settings.root, options);
    let outcome = Session::new(goal, patterns, options, settings).and_then(|session| session.run(&mut report));
    report.close(Some(&options.reports), outcome.map(drop))
}
