//! `forge run`.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use forge_engine::{Blame, Problem, Program, SideEffect, variables};
use forge_sandbox::command_in_root;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::arguments::Options;
use crate::interrupt::INTERRUPTED;
use crate::report::Report;
use crate::secrets;
use crate::session::{Goal, Session};
use crate::settings::Settings;

const CHECK_INTERVAL: Duration = Duration::from_millis(10);
/// For how long a command's last words are waited for, since what it left running may hold its output open.
const LAST_WORDS: Duration = Duration::from_secs(2);

/// The program takes forge's place, and so has its terminal, its signals and its exit status.
pub fn run(label: &str, options: &Options, arguments: &[OsString], settings: &Settings) -> u8 {
    let mut report = Report::of_build(&settings.root, options);
    let patterns = [label.to_owned()];
    let outcome = Session::new(Goal::Run, &patterns, options, settings).and_then(|session| session.run(&mut report));
    let program =
        outcome.as_ref().ok().and_then(|product| Some((product.program.clone()?, product.toolchain_folder.clone())));
    match (report.close(Some(&options.reports), outcome.map(drop)), program) {
        (0, Some((Program { path, toolchain, effect }, root))) => {
            let program = settings.root.join(&path);
            let mut command =
                root.map_or_else(|| Command::new(program.as_path()), |root| command_in_root(&root, program.as_path()));
            // What lies under /forge exists only in a sandbox.
            let variables = toolchain.environment.iter().filter(|(_, value)| !value.contains("/forge/"));
            change_variables(&mut command, variables);
            let problem = match effect {
                Some(effect) => match cause(command.current_dir(settings.root.as_path()), &effect, label, arguments) {
                    Ok(status) => return status,
                    Err(problem) => problem,
                },
                None => Problem::new(Blame::Action, format!("cannot start {path}: {}", command.args(arguments).exec())),
            };
            Report::new(None).close(None, Err(problem))
        }
        (status, _) => status,
    }
}

/// Applies `changes` on top of the variables that `command` has so far, or inherits.
fn change_variables<'a>(command: &mut Command, changes: impl IntoIterator<Item = (&'a String, &'a String)>) {
    for (name, value) in changes {
        let earlier = match command.get_envs().find(|(set, _)| *set == name.as_str()) {
            Some((_, own)) => own.map(|own| own.to_string_lossy().into_owned()),
            None => std::env::var(name).ok(),
        };
        match variables::resolve(value, earlier.as_deref()) {
            Some(value) => command.env(name, value),
            None => command.env_remove(name),
        };
    }
}

/// forge stays, to mask the secrets. Gives the script's exit status.
fn cause(shell: &mut Command, effect: &SideEffect, label: &str, arguments: &[OsString]) -> Result<u8, Problem> {
    let secrets = secrets::of_command(&effect.secrets)?;
    shell.args(["-euo", "pipefail", "-c", &effect.script, label]).args(arguments);
    change_variables(shell, &effect.environment);
    if !secrets.is_empty() {
        shell.stdout(Stdio::piped()).stderr(Stdio::piped());
    }
    let (mut child, started, also) = (shell.spawn()?, Instant::now(), secrets.clone());
    let copiers = [
        child.stdout.take().map(|from| std::thread::spawn(move || secrets.copy_masked(from, io::stdout()))),
        child.stderr.take().map(|from| std::thread::spawn(move || also.copy_masked(from, io::stderr()))),
    ];
    let status = loop {
        let limit = effect.timeout.filter(|limit| started.elapsed() > *limit);
        let problem = match (child.try_wait()?, limit) {
            _ if INTERRUPTED.load(Ordering::Relaxed) => Problem::new(Blame::Interrupt, "interrupted"),
            (Some(status), _) => break status,
            (None, Some(limit)) => {
                Problem::new(Blame::Action, format!("{label} timed out after {} s", limit.as_secs()))
            }
            (None, None) => {
                std::thread::sleep(CHECK_INTERVAL);
                continue;
            }
        };
        if child.try_wait()?.is_none() {
            kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM).ok();
        }
        return Err(problem);
    };
    let ended = Instant::now();
    while !copiers.iter().flatten().all(|copier| copier.is_finished()) && ended.elapsed() < LAST_WORDS {
        std::thread::sleep(CHECK_INTERVAL);
    }
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8)
}
