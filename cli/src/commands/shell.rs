//! `forge shell`.

use std::sync::atomic::Ordering;

use forge_engine::{Chosen, Exit, Expansion, Info, Problem, Results, World};
use forge_rules::{Catalogue, Plan};

use crate::arguments::Options;
use crate::report::Report;
use crate::session::{Goal, Session, bring_up_to_date};
use crate::settings::Settings;

/// Its arguments are the action's command.
const INTERACTIVE: &str = r#"
printf '%q ' "$@" > /tmp/command; echo >> /tmp/command; chmod +x /tmp/command
echo "This is the action's sandbox, and nothing written here is kept. /tmp/command runs its command." >&2
TERM=xterm PS1='forge \w\$ ' exec bash --norc"#;

pub fn shell(label: &str, action: Option<&str>, command: &[String], options: &Options, settings: &Settings) -> u8 {
    let (session, mut report) = (
        Session { goal: Goal::Test, patterns: &[label.to_owned()], options, settings },
        Report::new(Some(&settings.root)),
    );
    report.leave_the_terminal_alone();
    let script = match command {
        [] => INTERACTIVE.to_owned(),
        words => format!("exec {}", shlex::try_join(words.iter().map(String::as_str)).unwrap_or_default()),
    };
    let exit = session.caches().and_then(|caches| {
        caches.with_store(&mut report, |store, report| {
            let (world, request) = (&World::new(store.clone(), settings.workspace(), None), session.request()?);
            let (mut plan, mut catalogue) = (Plan::new(world, &request)?, Catalogue::new(world, &request)?);
            let [target] = &plan.targets[..] else {
                return Err(Problem::input("`forge shell` needs exactly one target").hint("name it"));
            };
            let declared = catalogue.get(&target.label.to_string())?.clone();
            let matches = &|info: &Info| match action {
                Some(part) => format!("{} {}", info.kind, info.name).contains(part),
                // Its steps are its project's, and the last is the one with its name.
                None if declared.kind == "cmake_target" => {
                    ["link", "custom"].contains(&&*info.kind) && info.name.contains(&declared.own_name)
                }
                None => info.target == declared.label && info.kind != "list",
            };
            let shell = Some(["/bin/bash", "-c", &script, "forge"].map(Into::into).into());
            let chosen = Chosen { matches, shell, has_begun: false.into(), shell_exit: Default::default() };
            let roots = Vec::from_iter(target.nodes().chain(target.tests.iter().copied()));
            let events = &mut |event| {
                Some(event)
                    .filter(|_| !chosen.has_begun.load(Ordering::Relaxed))
                    .into_iter()
                    .for_each(|it| report.take(it))
            };
            let context = Expansion { graph: &mut plan.graph, world, events };
            let outcome = bring_up_to_date(
                context,
                &roots,
                &Results::new(store.clone(), None),
                session.policy(),
                Some(&chosen),
                &session.limits(store),
            );
            match chosen.shell_exit.get() {
                Some(exit) => Ok(*exit),
                None if !report.tally.blames.is_empty() => outcome.map(|()| Exit::Status(1)),
                None => outcome.and(Err(Problem::input(format!("{label} has no such action"))
                    .hint("after the label, give a part of the name that a build shows for it"))),
            }
        })
    });
    match (report.close(None, exit.clone().map(drop)), exit) {
        (0, Ok(Exit::Status(status))) => status as u8,
        (0, _) => 1,
        (status, _) => status,
    }
}
