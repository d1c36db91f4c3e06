//! `forge run`.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Command;

use forge_engine::{Blame, Problem, Program};
use forge_sandbox::command_in_root;

use crate::arguments::Options;
use crate::report::Report;
use crate::session::{Goal, Session};
use crate::settings::Settings;

/// The program takes forge's place, and so has its terminal, its signals and its exit status.
pub fn run(label: &str, options: &Options, arguments: &[OsString], settings: &Settings) -> u8 {
    let mut report = Report::of_build(&settings.root, options);
    let outcome = Session { goal: Goal::Run, patterns: &[label.to_owned()], options, settings }.run(&mut report);
    let program = outcome.as_ref().ok().and_then(|product| Some((product.program.clone()?, product.root.clone())));
    match (report.close(Some(&options.reports), outcome.map(drop)), program) {
        (0, Some((Program { path, toolchain }, root))) => {
            let program = settings.root.join(&path);
            let mut command =
                root.map_or_else(|| Command::new(program.as_path()), |root| command_in_root(&root, program.as_path()));
            // What lies under /forge exists only in a sandbox.
            let variables = toolchain.environment.iter().filter(|(_, value)| !value.contains("/forge/"));
            let error = command.envs(variables).args(arguments).exec();
            Report::new(None).close(None, Err(Problem::new(Blame::Action, format!("cannot start {path}: {error}"))))
        }
        (status, _) => status,
    }
}
