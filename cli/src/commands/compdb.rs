//! `forge compdb`: the compiles' commands, with paths that an editor on this machine can open.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forge_cache::{Store, Tree};
use forge_engine::{
    ActionView, Gatherer, GraphContext, OUTPUT_FOLDER, OutputFolder, Problem, RealPath, ViewPath, World,
};
use forge_rules::{CompileCommand, Plan};
use serde_json::{Value, json};

use super::answer;
use super::includes::Includes;
use crate::arguments::Selected;
use crate::report::Report;
use crate::session::objects::folder_in;
use crate::session::{Goal, Session};
use crate::settings::Settings;

pub const DATABASE: &str = "compile_commands.json";
const IN_FORGE_OUT: &str = ".compdb/compile_commands.json";
/// These may have their path in the same word.
const PATH_FLAGS: [&str; 6] = ["-I", "-isystem", "-iquote", "-idirafter", "-include", "--sysroot="];

pub fn compdb(selected: &Selected, settings: &Settings) -> u8 {
    let Selected { patterns, options } = selected;
    let mut report = Report::of_build(&settings.root, options);
    let outcome = Session::new(Goal::Build, patterns, options, settings)
        .and_then(|session| session.caches.with_store(&mut report, |store, report| write(&session, store, report)));
    report.close(Some(&options.reports), outcome)
}

fn write(session: &Session<'_>, store: &Arc<Store>, report: &mut Report) -> Result<(), Problem> {
    let (root, world) = (&session.settings.root, &World::new(store.clone(), session.settings.workspace()));
    let (mut outputs, mut plan) = (OutputFolder::create(world)?, Plan::new(world, &session.request()?)?);
    if plan.projects.is_empty() {
        return Err(Problem::input(format!("{} has no CMake project", session.patterns.join(" ")))
            .hint("name a `cmake_project`, or a target of one"));
    }
    let all = Vec::from_iter(plan.projects.iter().map(|project| project.compiles(&mut plan.graph, None)));
    if !session.build_nodes(&mut plan.graph, world, &Vec::from_iter(all.iter().map(|it| it.node)), report)? {
        return Ok(());
    }
    let (context, mut entries) = (GraphContext { graph: &mut plan.graph, world, events: &mut |_| {} }, BTreeMap::new());
    for (project, compiles) in plan.projects.iter().zip(&all) {
        let (view, folder) = (project.view_after(&context, compiles.node), folder_in(".compdb", project.label()));
        let toolchain = project
            .toolchain()
            .root
            .map(|it| store.root_folder(it))
            .transpose()?
            .map(|it| RealPath::from(it.as_path()));
        let copy = world.workspace.outputs.join(&folder);
        let gatherer = Gatherer::new(&view, ViewPath::forge());
        let mut places =
            Places { root, copy, toolchain, gatherer, view: &view, paths: BTreeSet::new(), names: BTreeSet::new() };
        for command in compiles.commands.borrow().iter() {
            let entry = places.entry(command)?;
            // An editor takes one command for a file, and the first variant is as good as any.
            entries.entry(entry["file"].to_string()).or_insert(entry);
        }
        let (mut tree, all) = (Tree::default(), places.gatherer.finish());
        let includes = Includes::find(&view, &places.paths, &places.names)?;
        for (path, entry) in all.iter() {
            if entry.blob().is_none() || includes.may_have(&ViewPath::forge().join(path)) {
                tree.insert(path, entry.clone());
            }
        }
        store.fetch_lazy_blobs(&mut tree)?;
        outputs.publish(&[(folder.into(), Some(tree))])?;
    }
    // In `forge-out` it is in no action's view, and the link is the same whatever it holds.
    let link = root.join(DATABASE);
    let file = world.workspace.outputs.join(IN_FORGE_OUT);
    outputs.publish_file(IN_FORGE_OUT, format!("{:#}\n", Value::from_iter(entries.into_values())).as_bytes())?;
    for warning in outputs.warnings {
        report.take(forge_engine::Event::Warning(warning));
    }
    if is_forges_link(&link) || link.as_path().symlink_metadata().is_err() {
        std::os::unix::fs::symlink(link_target(), link.as_path()).ok();
        answer(if link.as_path().exists() { link } else { file });
    } else {
        report.take(forge_engine::Event::Warning(format!(
            "{link} is not forge's, and stays: remove it, and run this again"
        )));
        answer(file);
    }
    Ok(())
}

fn link_target() -> PathBuf {
    Path::new(OUTPUT_FOLDER).join(IN_FORGE_OUT)
}

pub fn is_forges_link(path: &RealPath) -> bool {
    path.as_path().read_link().is_ok_and(|target| target == link_target())
}

struct Places<'a> {
    root: &'a RealPath,
    /// Of what is under /forge and is no source.
    copy: RealPath,
    toolchain: Option<RealPath>,
    view: &'a ActionView,
    gatherer: Gatherer<'a>,
    /// What the commands so far name: see [`Includes::find`].
    paths: BTreeSet<ViewPath>,
    names: BTreeSet<String>,
}

impl Places<'_> {
    fn entry(&mut self, command: &CompileCommand) -> Result<Value, Problem> {
        let (directory, file, mut arguments) =
            (self.real(&ViewPath::build())?, self.real(&command.source)?, Vec::new());
        for word in &command.arguments {
            let flag = PATH_FLAGS.into_iter().find(|flag| word.starts_with(flag)).unwrap_or_default();
            arguments.push(match &word[flag.len()..] {
                path if path.starts_with('/') => format!("{flag}{}", self.real(&ViewPath::new(path))?),
                relative => {
                    if let Some(name) = relative.split(['"', '<', '>']).nth(1) {
                        // A definition may name a header, as `-DCONFIG="config.h"` does.
                        self.names.insert(name.to_owned());
                    } else if !relative.starts_with('-') {
                        // The word may be a folder to search, a response file, or the file after `-include`.
                        self.paths.insert(ViewPath::build().join(relative.trim_start_matches('@')));
                        self.names.insert(relative.to_owned());
                    }
                    word.clone()
                }
            });
        }
        arguments.extend(self.toolchain.iter().map(|toolchain| format!("--sysroot={toolchain}")));
        arguments.extend(["-c".into(), file.clone()]);
        Ok(json!({"directory": directory, "file": file, "arguments": arguments}))
    }

    fn real(&mut self, path: &ViewPath) -> Result<String, Problem> {
        self.paths.insert(path.clone());
        let path = &path.clone().without_checkout_name();
        let in_checkout = path.under(ViewPath::sources()).map(|relative| self.root.join(relative));
        let real = match (in_checkout.filter(|real| real.as_path().exists()), path.under_forge(), &self.toolchain) {
            (Some(real), ..) => real,
            (None, Some(relative), _) => {
                // All of a fetched source is gathered, since it may include from beside itself.
                let is_absent = |it: &ViewPath| {
                    it.under(ViewPath::sources()).is_some_and(|it| !self.root.join(it).as_path().exists())
                };
                let top = std::iter::successors(Some(path.clone()), ViewPath::parent).take_while(is_absent).last();
                self.gatherer.add(top.as_ref().unwrap_or(path))?;
                self.copy.join(relative)
            }
            (None, None, Some(toolchain)) => toolchain.join(&self.view.place_of(path)?.as_bytes()[1..]),
            (None, None, None) => path.clone(),
        };
        Ok(real.to_string())
    }
}
