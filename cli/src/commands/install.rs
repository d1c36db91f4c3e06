//! `forge install`. The real `cmake --install` runs outside the sandbox, since its scripts may depend on what the prefix holds.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::Store;
use forge_engine::{Event, GraphContext, OutputFolder, Problem, World};
use forge_rules::{Installer, Plan};

use super::run::{become_it, command_of};
use crate::arguments::Options;
use crate::report::Report;
use crate::session::{Goal, Session};
use crate::settings::Settings;

pub fn install(label: &str, prefix: Option<&Path>, options: &Options, settings: &Settings) -> u8 {
    let patterns = [label.to_owned()];
    let mut report = Report::of_build(&settings.root, options);
    let outcome = Session::new(Goal::Build, &patterns, options, settings).and_then(|session| {
        session.caches.with_store(&mut report, |store, report| build(&session, prefix, store, report))
    });
    let status = report.close(Some(&options.reports), outcome.as_ref().map(|_| ()).map_err(Problem::clone));
    match outcome {
        Ok(Some(mut command)) if status == 0 => Report::new(None).close(None, Err(become_it(&mut command))),
        _ => status,
    }
}

/// Gives the command that installs the target, unless its build has failed.
fn build(
    session: &Session<'_>,
    prefix: Option<&Path>,
    store: &Arc<Store>,
    report: &mut Report,
) -> Result<Option<Command>, Problem> {
    let world = &World::new(store.clone(), session.settings.workspace());
    let mut outputs = OutputFolder::create(world)?;
    let mut plan = Plan::new(world, &session.request()?)?;
    let [target] = &plan.targets[..] else {
        return Err(Problem::input("`forge install` needs exactly one target").hint("name it, as in `:install`"));
    };
    let Some(install) = &target.install else {
        return Err(Problem::input(format!("{} installs nothing", target.label)).hint("name a `cmake_install`"));
    };
    if !session.build_nodes(&mut plan.graph, world, &[install.node], report)? {
        return Ok(None);
    }
    let context = GraphContext { graph: &mut plan.graph, world, events: &mut |_| {} };
    let Installer { cmake, folder, files, own_prefix } = target.installer(install, &plan.projects, &context)?;
    outputs.publish(&[(folder, Some(files))])?;
    for warning in outputs.warnings {
        report.take(Event::Warning(warning));
    }

    let root = cmake.toolchain.root.map(|root| store.root_folder(root)).transpose()?;
    if root.is_some() {
        store.hold_roots_for_good()?;
    }
    let mut command = command_of(&cmake, root.as_deref(), Vec::new(), session.settings);
    command.args(["--install", "/forge/build"]);
    let of_the_target = (!install.prefix.is_empty()).then(|| Path::new(&install.prefix));
    let prefix = prefix.or(of_the_target).map(std::path::absolute).transpose()?;
    if let Some(prefix) = &prefix {
        command.arg("--prefix").arg(prefix);
    }
    // In its namespace CMake can add nothing right in `/` or `/opt`.
    let mut destination = std::env::var_os("DESTDIR").unwrap_or_default();
    destination.push(prefix.unwrap_or_else(|| PathBuf::from(own_prefix.to_path_lossy())));
    fs_err::create_dir_all(destination)?;
    Ok(Some(command))
}
