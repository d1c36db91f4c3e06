//! Configures a BUILD file that is not on the disk yet, and keeps all that the run has shown, even if it fails.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::{BString, ByteSlice};
use forge_cache::Store;
use forge_engine::{
    Action, ActionView, Blame, BuildPolicy, GraphContext, Item, Knowledge, Policy, Problem, Show, Sources, View,
    ViewPath, World, is_about_git,
};
use forge_rules::Plan;
use forge_rules::cmake_cache::CMakeCache;

use super::build_file::BuildFile;
use super::targets;
use super::trace::Trace;
use crate::driver::Driver;
use crate::report::Report;
use crate::request::request_without_flags;
use crate::settings::Settings;

const SCRIPT: &str = include_str!("trial.sh");
/// Where [`SCRIPT`] leaves what it has to say.
const RESULTS: &str = "/forge/build/CMakeFiles/forge-init";

/// The files in which CMake says what the build, its tests and its installation will run.
const BUILD_FILES: [&str; 5] =
    ["build.ninja", "rules.ninja", "CTestTestfile.cmake", "cmake_install.cmake", "-urlinfo.txt"];

/// What every trial of one project needs.
pub struct TrialRunner {
    pub store: Arc<Store>,
    pub settings: Settings,
}

/// What a command has done in place of configure.
pub struct Run {
    /// The files as it has left them.
    pub view: ActionView,
    /// What an action would see without the BUILD file's toolchain.
    pub plain_view: ActionView,
    pub footprint: BTreeMap<ViewPath, Knowledge>,
    written: Vec<ViewPath>,
    output: Vec<u8>,
}

pub struct Trial {
    pub has_succeeded: bool,
    pub output: String,
    pub cache: CMakeCache,
    pub trace: Trace,
    /// The configure step of each external project that was not run, one to a line.
    pub unconfigured_steps: String,
    /// The name and the text of each of [`BUILD_FILES`].
    pub build_files: Vec<(String, String)>,
    pub view: ActionView,
    pub plain_view: ActionView,
    pub footprint: BTreeMap<ViewPath, Knowledge>,
    /// The files that it wrote.
    pub written: Vec<ViewPath>,
}

impl TrialRunner {
    /// `None` if configure could not start, for a reason that has been reported.
    pub fn try_to_configure(&self, file: &BuildFile, report: &mut Report) -> Result<Option<Trial>, Problem> {
        let run = self.run(Some(file), report, |action| {
            let shell = ["/bin/sh", "-c", SCRIPT, "sh", RESULTS].map(BString::from);
            action.arguments.splice(0..0, shell);
            action.files.push((targets::query_file(), BString::default()));
        })?;
        let Some(Run { view, plain_view, footprint, written, output }) = run else { return Ok(None) };
        let results = ViewPath::new(RESULTS);
        let mut build_files = Vec::new();
        for path in &written {
            if BUILD_FILES.iter().any(|ending| path.name().ends_with_str(ending)) {
                build_files.push((path.name().to_string(), read_text(&view, path)?));
            }
        }
        Ok(Some(Trial {
            has_succeeded: read_text(&view, &results.join("status"))?.trim() == "0",
            output: output.to_str_lossy().into_owned(),
            cache: cache_in(&view)?,
            trace: Trace::parse(&read_text(&view, &results.join("trace"))?),
            unconfigured_steps: read_text(&view, &results.join("not-configured"))?,
            build_files,
            view,
            plain_view,
            footprint,
            written,
        }))
    }

    /// Configures the BUILD file on the disk, just as a build does. `None` after a failure, which has been reported.
    pub fn configure(&self, report: &mut Report) -> Result<Option<CMakeCache>, Problem> {
        match self.run(None, report, |_| {})? {
            Some(run) => Ok(Some(cache_in(&run.view)?)),
            None => Ok(None),
        }
    }

    /// Runs the configure action of `draft`, or of the file on the disk, after `change` has had its say.
    pub fn run(
        &self,
        draft: Option<&BuildFile>,
        report: &mut Report,
        change: impl FnOnce(&mut Action),
    ) -> Result<Option<Run>, Problem> {
        let settings = &self.settings;
        let world = &World::new(self.store.clone(), settings.workspace());
        let mut request = request_without_flags(settings, &[":build".to_owned()])?;
        if let Some(draft) = draft {
            request.drafts.insert(settings.folder.clone(), draft.text());
        }
        let mut graph = Plan::new(world, &request)?.graph;
        let configure = graph.actions_mut().find(|(_, action)| action.info.kind == "configure");
        let (node, action) = configure.ok_or_else(|| Problem::input("`:build` is no `cmake_project`"))?;
        let action = Arc::make_mut(action);
        change(action);
        if draft.is_some() {
            // A trial sees the whole machine, so what it writes must never reach another.
            action.shareable = false;
            action.show = Show::Never;
        }
        let toolchain = action.toolchain.clone();

        let events = &mut |event| report.take(event);
        Driver::new(world, settings, Policy::without_tests(BuildPolicy::Run)).run(&mut graph, &[node], events)?;
        if !graph.is_done(node) {
            return Ok(None);
        }
        let context = GraphContext { graph: &mut graph, world, events };
        let lost = || Problem::new(Blame::Machine, "the cache has lost a record of configure").hint("try again");
        let mut written = Vec::new();
        if let Some(layer) = context.layer(node) {
            let files = layer.written.iter().filter(|(_, entry)| entry.blob().is_some());
            written.extend(files.map(|(path, _)| ViewPath::forge().join(path)));
        }
        let mut footprint = BTreeMap::from_iter(context.footprint(node).ok_or_else(lost)?);
        // To look up one of Git's answers would run Git again, and none is a file of the machine.
        footprint.retain(|path, _| !is_about_git(path));
        Ok(Some(Run {
            view: context.view_after(Some(node), Sources::Workspace).in_toolchain(&toolchain),
            plain_view: context.view_after(None, Sources::Workspace),
            footprint,
            written,
            output: context.output(node)?,
        }))
    }
}

impl Trial {
    pub fn has_a_file_at(&self, path: &ViewPath) -> bool {
        matches!(self.view.look_up(path), Ok(Some(Item::File { .. })))
    }
}

/// An absent file has no text.
pub fn read_text(view: &ActionView, path: &ViewPath) -> Result<String, Problem> {
    Ok(view.read(path)?.unwrap_or_default().to_str_lossy().into_owned())
}

fn cache_in(view: &ActionView) -> Result<CMakeCache, Problem> {
    Ok(CMakeCache::parse(&read_text(view, &ViewPath::build().join("CMakeCache.txt"))?))
}
