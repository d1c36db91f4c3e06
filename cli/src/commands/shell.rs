//! `forge shell`.

use std::sync::Arc;

use forge_cache::Store;
use forge_engine::{Debugging, Exit, Info, Problem, Shell, World};
use forge_rules::{Catalogue, Declared, Plan};

use crate::arguments::Options;
use crate::report::Report;
use crate::session::{Goal, Session};
use crate::settings::Settings;

/// The start of every script. Its arguments are the action's command.
const SAVE_THE_COMMAND: &str =
    r#"{ echo '#!/bin/bash'; printf '%q ' "$@"; echo; } > /tmp/command; chmod +x /tmp/command"#;
const INTERACTIVE: &str = r#"
echo "This is the action's sandbox, and nothing written here is kept. /tmp/command runs its command." >&2
TERM=xterm PS1='forge \w\$ ' exec bash --norc"#;

pub fn shell(label: &str, action: Option<&str>, command: &[String], options: &Options, settings: &Settings) -> u8 {
    let mut report = Report::new(Some(&settings.root));
    report.leave_the_terminal_alone();
    let script = match command {
        [] => INTERACTIVE.to_owned(),
        words => format!("exec {}", shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()),
    };
    let script = format!("{SAVE_THE_COMMAND}\n{script}");
    let patterns = [label.to_owned()];
    let exit = Session::new(Goal::Test, &patterns, options, settings).and_then(|session| {
        session.caches.with_store(&mut report, |store, report| open_shell(&session, action, &script, store, report))
    });
    match (report.close(None, exit.clone().map(drop)), exit) {
        (0, Ok(Exit::Status(status))) => status as u8,
        (0, _) => 1,
        (status, _) => status,
    }
}

/// Builds until the action is ready, runs `script` in its place, and gives how that has ended.
fn open_shell(
    session: &Session<'_>,
    action: Option<&str>,
    script: &str,
    store: &Arc<Store>,
    report: &mut Report,
) -> Result<Exit, Problem> {
    let world = &World::new(store.clone(), session.settings.workspace());
    let request = session.request()?;
    let mut plan = Plan::new(world, &request)?;
    let mut catalogue = Catalogue::new(world, &request)?;
    let [target] = &plan.targets[..] else {
        return Err(Problem::input("`forge shell` needs exactly one target").hint("name it"));
    };
    let declared = catalogue.get(&target.label.to_string())?.clone();
    let action = action.map(str::to_owned);
    let command = ["/bin/bash", "-c", script, "forge"].map(Into::into).into();
    let shell = Shell::new(command, move |info| is_meant(info, action.as_deref(), &declared));

    let mut driver = session.driver(world);
    driver.debugging = Debugging::Shell(&shell);
    let roots = Vec::from_iter(target.nodes().chain(target.tests.iter().copied()));
    let outcome = driver.run(&mut plan.graph, &roots, &mut |event| {
        if !shell.has_opened() {
            report.take(event);
        }
    });
    if let Some(exit) = shell.exit() {
        return exit;
    }
    outcome?;
    if !report.tally.blames.is_empty() {
        return Ok(Exit::Status(1));
    }
    Err(Problem::input(format!("{} has no such action", session.patterns[0]))
        .hint("after the label, give a part of the name that a build shows for it"))
}

/// Whether the user means this action, by a part of its name or else as the main action of the target.
fn is_meant(info: &Info, part: Option<&str>, target: &Declared) -> bool {
    match part {
        Some(part) => format!("{} {}", info.kind, info.name).contains(part),
        // The actions of a `cmake_target` are its project's, and the last is the one with its name.
        None if target.kind == "cmake_target" => {
            ["link", "custom"].contains(&&*info.kind) && info.name.contains(&target.own_name)
        }
        None => info.target == target.label && info.kind != "list",
    }
}
