//! From the patterns of a command line to a graph, and from the finished graph to each target's outputs.

use std::rc::Rc;
use std::sync::Arc;

use bstr::BString;
use forge_cache::Tree;
use forge_engine::{
    FutureToolchain, Gatherer, Graph, GraphContext, Item, NodeId, Problem, Program, SideEffect, View, World,
};

use crate::analysis::{self, Analyser, Artifact, Command, InPlace, Install, gather};
use crate::in_place::{self, Installer};
use crate::label::{Selection, covers};
use crate::loading::{Loader, Target};
use crate::testing::coverage::{self, Reports};
use crate::{Configured, Coverage, Label, Pattern, Request, TagFilter, for_the_desk};

/// The graph that a request needs, and the nodes in it that stand for what was asked for.
pub struct Plan {
    pub graph: Graph,
    pub targets: Vec<Requested>,
    pub tests: Vec<Test>,
    pub coverage: CoverageReports,
    /// The configured projects, each after those that it is built against.
    pub projects: Vec<Configured>,
}

pub struct CoverageReports(Reports);

impl CoverageReports {
    /// Adds up the coverage of the shards that have passed.
    pub fn merge(&self, context: &GraphContext<'_>) -> Result<Coverage, Problem> {
        coverage::merge(&self.0, context)
    }
}

/// A target that the command line selects, directly or as a member of a test suite.
pub struct Requested {
    pub label: Label,
    files: Vec<Artifact>,
    executable: Option<Artifact>,
    toolchain: FutureToolchain,
    command: Option<Command>,
    /// Where a CMake program was built, if it is going to be run.
    place: Option<InPlace>,
    /// The nodes of the target's own tests, or of its members if it is a suite.
    pub tests: Vec<NodeId>,
    pub install: Option<Install>,
}

pub struct Test {
    pub label: String,
    /// Done when the test has passed.
    pub node: NodeId,
}

impl Plan {
    /// Loads and analyses the targets that `request` selects. No action runs yet.
    pub fn new(world: &Arc<World>, request: &Request) -> Result<Self, Problem> {
        let loader = analysis::new_loader(world, request);
        let mut analyser = Analyser::new(&loader, request);
        let (targets, tests) = select(&loader, &mut analyser, request)?;
        let registry = analyser.registry.into_inner();
        let projects = registry.projects.into_iter().map(Configured).collect();
        Ok(Self { graph: registry.graph, targets, tests, projects, coverage: CoverageReports(registry.coverage) })
    }
}

/// Analyses the targets that `request` selects. Gives them, and the tests among them.
pub(crate) fn select(
    loader: &Loader,
    analyser: &mut Analyser<'_>,
    request: &Request,
) -> Result<(Vec<Requested>, Vec<Test>), Problem> {
    let mut labels = Vec::new();
    for label in expand_patterns(loader, &request.patterns)? {
        if passes_tag_filter(loader, &label, &request.tags)? {
            labels.push(label);
        }
    }

    let mut targets = Vec::new();
    let mut tests: Vec<Test> = Vec::new();
    // `labels` grows during the loop, since asking for a suite is asking for its tests.
    while let Some(label) = labels.get(targets.len()).cloned() {
        let analysed = analyser.analyse(&label, false)?;
        check_requested_target(loader, &label)?;
        for (test, node) in &analysed.tests {
            let member = Label::parse(test, "")?;
            let is_wanted =
                !is_subtracted(&member, &request.patterns) && passes_tag_filter(loader, &member, &request.tags)?;
            if is_wanted && tests.iter().all(|known| known.node != *node) {
                tests.push(Test { label: test.clone(), node: *node });
                if !labels.contains(&member) {
                    labels.push(member);
                }
            }
        }
        targets.push(Requested {
            install: analyser.registry.borrow().installs.get(&label).cloned(),
            label,
            files: analysed.files.clone(),
            executable: analysed.executable.clone(),
            toolchain: analysed.toolchain.clone(),
            command: analysed.command.clone(),
            place: None,
            tests: analysed.tests.iter().map(|(_, node)| *node).collect(),
        });
    }
    check_parameters(loader)?;
    Ok((targets, tests))
}

impl Requested {
    /// The nodes that must be done for the target's outputs to exist.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let needs = self.command.iter().flat_map(|command| command.needs.iter().copied());
        let needs = needs.chain(self.place.as_ref().map(|place| place.node));
        self.files.iter().chain(&self.executable).filter_map(Artifact::node).chain(self.toolchain.node).chain(needs)
    }

    /// Adds what [`Self::run_in_place`] needs to the target's nodes.
    pub fn prepare_to_run(&mut self) {
        if self.command.is_none() {
            self.place = self.executable.as_ref().or(self.files.first()).and_then(|program| program.in_place.clone());
        }
    }

    /// The tests that must pass before `forge run` runs the target's command.
    pub fn gates(&self) -> Vec<Test> {
        let tests = self.command.iter().flat_map(|command| &command.tests);
        tests.map(|(label, node)| Test { label: label.clone(), node: *node }).collect()
    }

    pub fn secrets(&self) -> &[String] {
        match self.command.as_ref().map(|command| &command.effect) {
            Some(SideEffect::Script(script)) => &script.secrets,
            _ => &[],
        }
    }

    /// The files that belong in the target's folder of `forge-out`.
    pub fn outputs(&self, projects: &[Configured], context: &GraphContext<'_>) -> Result<Tree, Problem> {
        let about_target = |problem: Problem| problem.about(&self.label);
        let mut tree = gather(self.files.iter().chain(&self.executable), context).map_err(about_target)?;
        context.world.store.fetch_lazy_blobs(&mut tree).map_err(|error| about_target(error.into()))?;
        if let Some(place) = self.executable.iter().chain(&self.files).find_map(|file| file.in_place.as_ref()) {
            let view = projects[place.project as usize].0.view_after(context, place.built);
            for_the_desk::complete(&mut tree, &view).map_err(about_target)?;
        }
        Ok(tree)
    }

    /// Makes the target's `program` run where it was built, if it is a CMake project's. Gives the folder of `forge-out` that
    /// it then needs, with its files.
    pub fn run_in_place(
        &self,
        program: &mut Program,
        projects: &[Configured],
        context: &GraphContext<'_>,
    ) -> Result<Option<(BString, Option<Tree>)>, Problem> {
        let Some(place) = &self.place else { return Ok(None) };
        let folder = in_place::folder_of(&self.label);
        let tree = in_place::move_to_its_place(program, place, &projects[place.project as usize].0, &folder, context)?;
        Ok(Some((folder, tree)))
    }

    /// What `forge install` starts, once the node of the target's `install` is done.
    pub fn installer(
        &self,
        install: &Install,
        projects: &[Configured],
        context: &GraphContext<'_>,
    ) -> Result<Installer, Problem> {
        Installer::new(install, &projects[install.project as usize].0, in_place::folder_of(&self.label), context)
            .map_err(|problem| problem.about(&self.label))
    }

    /// What `forge run` starts for the target: its command, its executable, or its only file if that is executable.
    pub fn program(&self, context: &GraphContext<'_>) -> Result<Program, Problem> {
        let toolchain = (*self.toolchain.get()).clone();
        if let Some(command) = &self.command {
            let folder = context.world.workspace.outputs.join(self.label.path());
            return Ok(Program {
                path: "/bin/bash".into(),
                toolchain,
                forge_folder: None,
                effect: Some(command.ready_to_run(context, &folder)?),
            });
        }
        let only_file = if self.files.len() == 1 { self.files.first() } else { None };
        if let Some(artifact) = self.executable.as_ref().or(only_file) {
            let view = artifact.view(context).in_toolchain(&self.toolchain);
            if let Some(path) = view.resolve(&artifact.path)?
                && let Some(Item::File { mode, .. }) = view.look_up(&path)?
                && mode.is_executable()
            {
                let relative = Gatherer::new(&view, artifact.root.clone()).place_of(&path);
                let published = context.world.workspace.outputs.join(self.label.path()).join(relative);
                let path = if path.under_forge().is_some() { &published } else { &artifact.path };
                return Ok(Program { path: path.as_bytes().into(), toolchain, forge_folder: None, effect: None });
            }
        }
        Err(Problem::input(format!("{} has no program to run", self.label))
            .hint("`forge run` needs a target whose output is one executable file"))
    }
}

pub(crate) fn targets_beneath(loader: &Loader, top: &str) -> Result<Vec<Rc<Target>>, Problem> {
    let mut targets = Vec::new();
    for name in loader.packages_beneath(top)? {
        targets.extend(loader.package(&name)?.iter().flat_map(|package| package.targets.values().cloned()));
    }
    Ok(targets)
}

/// Whether `filter` admits the target. It admits any suite, since the tests of a suite are filtered one by one.
fn passes_tag_filter(loader: &Loader, label: &Label, filter: &TagFilter) -> Result<bool, Problem> {
    let package = loader.package(label.package())?;
    let target = package.as_ref().and_then(|package| package.targets.get(label.name()));
    Ok(target.is_none_or(|target| target.is_a_suite() || filter.admits(|tag| target.has_tag(tag))))
}

/// Whether the last of `patterns` to cover `label` is a negative one.
pub(crate) fn is_subtracted(label: &Label, patterns: &[Pattern]) -> bool {
    patterns.iter().rfind(|pattern| covers(&pattern.selects, label)).is_some_and(|last| last.subtracts)
}

/// The labels that `patterns` select, in order and each once. A wildcard leaves out targets tagged `manual`.
fn expand_patterns(loader: &Loader, patterns: &[Pattern]) -> Result<Vec<Label>, Problem> {
    let mut labels = Vec::new();
    for pattern in patterns.iter().filter(|pattern| !pattern.subtracts) {
        let packages = match &pattern.selects {
            Selection::One(label) => {
                labels.push(label.clone());
                continue;
            }
            Selection::Package(name) => vec![name.clone()],
            Selection::Beneath(top) => {
                let found = loader.packages_beneath(top)?;
                // With no package beneath it, `top` is reported below as a missing package.
                if found.is_empty() { vec![top.clone()] } else { found }
            }
        };
        for name in packages {
            // A package that is taken away whole is not loaded, so that a broken one can be left out.
            if is_subtracted(&Label::parse(":*", &name)?, patterns) {
                continue;
            }
            let package = loader.package(&name)?.ok_or_else(|| loader.no_such_package(&name))?;
            for target in package.targets.values() {
                if !target.has_tag("manual") {
                    labels.push(target.label.clone());
                }
            }
        }
    }
    let mut seen = rustc_hash::FxHashSet::default();
    labels.retain(|label| !is_subtracted(label, patterns) && seen.insert(label.clone()));
    Ok(labels)
}

/// Checks that `label` names a target and not a file, and that the target can have a folder in `forge-out`.
fn check_requested_target(loader: &Loader, label: &Label) -> Result<(), Problem> {
    let package = loader.package(label.package())?;
    let Some(target) = package.as_ref().and_then(|package| package.targets.get(label.name())) else {
        return Err(Problem::input(format!("{label} is a file, not a target"))
            .hint("name the target that makes or uses it; `--file PATH` compiles one source"));
    };
    check_output_folder(loader, target)
}

/// The outputs of `//a:b` go to `forge-out/a/b`, and so would those of the targets beneath `//a/b`.
fn check_output_folder(loader: &Loader, target: &Target) -> Result<(), Problem> {
    let Some(inner) = targets_beneath(loader, &target.label.path())?.into_iter().next() else { return Ok(()) };
    Err(Problem::input(format!(
        "{} and {} would share the folder forge-out/{}",
        target.label,
        inner.label,
        target.label.path()
    ))
    .at(&target.location_of("name"))
    .hint("rename the target, or the package"))
}

/// Checks that some package declares each `--param`. It need not be a package of this build, so that one set of flags
/// serves every target.
pub(crate) fn check_parameters(loader: &Loader) -> Result<(), Problem> {
    if loader.parameters.check_all_known().is_err() {
        for name in loader.packages_beneath("")? {
            // A mistake in a package that is not being built must not stop this build.
            loader.package(&name).ok();
        }
    }
    loader.parameters.check_all_known()
}
