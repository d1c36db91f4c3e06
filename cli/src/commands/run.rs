//! `forge run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use forge_engine::{Blame, Problem};

use crate::arguments::Options;
use crate::report::Report;
use crate::session::{Goal, Session};
use crate::settings::Settings;

/// The program takes forge's place, and so has its terminal, its signals and its exit status.
pub fn run(label: &str, options: &Options, arguments: &[OsString], settings: &Settings) -> u8 {
    let mut report = Report::new(Some(&settings.root));
    let outcome = Session { goal: Goal::Run, patterns: &[label.to_owned()], options, settings }.run(&mut report);
    let program = outcome.as_ref().ok().cloned().flatten();
    match (report.close(Some(options), outcome.map(drop)), program) {
        (0, Some(program)) => {
            let error = Command::new(settings.root.join(&program).as_path()).args(arguments).exec();
            Report::new(None).close(None, Err(Problem::new(Blame::Action, format!("cannot start {program}: {error}"))))
        }
        (status, _) => status,
    }
}
