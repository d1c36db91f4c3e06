//! `forge run`.

use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use forge_engine::{Blame, Problem, Program, RealPath, Script, SideEffect, variables};
use forge_sandbox::{ForgeFolders, command_in};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::push::push;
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
    let patterns = [label.to_owned()];
    let mut session = match Session::new(Goal::Run, &patterns, options, settings) {
        Ok(session) => session,
        Err(problem) => return Report::of_build(&settings.root, options).close(Some(&options.reports), Err(problem)),
    };
    let mut outcome = build_and_start(label, arguments, &session);
    // A push has found that a file of its image is lost, which a build that checks the cache makes again.
    if outcome.as_ref().is_err_and(|problem| problem.blame == Blame::Transient) {
        session.caches.check_every_hit();
        outcome = build_and_start(label, arguments, &session);
    }
    outcome.unwrap_or_else(|problem| Report::new(None).close(None, Err(problem)))
}

/// Gives the exit status, or a problem that has come up after the build and is yet to be shown.
fn build_and_start(label: &str, arguments: &[OsString], session: &Session<'_>) -> Result<u8, Problem> {
    let Session { options, settings, .. } = session;
    let wrapper = wrapper_of(options)?;
    let mut report = Report::of_build(&settings.root, options);
    let outcome = session.run(&mut report);
    let program =
        outcome.as_ref().ok().and_then(|product| Some((product.program.clone()?, product.toolchain_folder.clone())));
    let status = report.close(Some(&options.reports), outcome.map(drop));
    let Some((program, root)) = program.filter(|_| status == 0) else { return Ok(status) };
    if program.effect.is_some() && !wrapper.is_empty() {
        let message = format!("{label} is a side effect, and only a program can run under a command");
        return Err(Problem::input(message).hint("leave out `--run-under`"));
    }
    let mut command = command_of(&program, root.as_deref(), wrapper, settings);
    match program.effect {
        Some(SideEffect::Script(script)) => {
            cause(command.current_dir(settings.root.as_path()), &script, label, arguments)
        }
        Some(SideEffect::Push(_)) if !arguments.is_empty() => {
            Err(Problem::input(format!("{label} takes no arguments")).hint("choose its tags with a `--param`"))
        }
        Some(SideEffect::Push(image)) => push(&image, label, session).map(|()| 0),
        None => Err(become_it(command.args(arguments))),
    }
}

/// The command that starts `program` after the words of `wrapper`. `root` is the folder of its toolchain, if that is pinned.
pub(super) fn command_of(
    program: &Program,
    root: Option<&Path>,
    wrapper: Vec<OsString>,
    settings: &Settings,
) -> Command {
    let mut words = wrapper;
    words.push(settings.root.join(&program.path).as_path().into());
    let top = program.forge_folder.as_ref().map(RealPath::new);
    let forge = top.as_ref().map(|top| ForgeFolders { top: top.as_path(), checkout: settings.root.as_path() });
    let mut command = command_in(root, forge, words[0].as_ref());
    command.args(&words[1..]);
    // What lies under /forge exists only in a sandbox, apart from a CMake program's own surroundings.
    let missing = if forge.is_some() { "/forge/out/" } else { "/forge/" };
    change_variables(&mut command, program.toolchain.environment.iter().filter(|(_, value)| !value.contains(missing)));
    command
}

/// Puts `command` in forge's place. It returns only if that fails.
pub(super) fn become_it(command: &mut Command) -> Problem {
    let error = command.exec();
    Problem::new(Blame::Action, format!("cannot start {}: {error}", command.get_program().display()))
}

/// The words of `--run-under`.
fn wrapper_of(options: &Options) -> Result<Vec<OsString>, Problem> {
    let words = shlex::split(options.tests.run_under.as_deref().unwrap_or_default());
    let words =
        words.ok_or_else(|| Problem::input("`--run-under` has an open quote").hint("quote it as for a shell"))?;
    Ok(words.into_iter().map(OsString::from).collect())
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
fn cause(shell: &mut Command, effect: &Script, label: &str, arguments: &[OsString]) -> Result<u8, Problem> {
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
