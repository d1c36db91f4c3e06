//! From the patterns of a command line to a graph, and from the finished graph to each target's outputs.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use forge_cache::Tree;
use forge_engine::{Expansion, FutureToolchain, Gatherer, Graph, Item, NodeId, Problem, Program, View, World};
use forge_toolchains::gpu::GpuSettings;

use crate::analysis::{Analyser, Artifact, Command, gather};
use crate::label::Selection;
use crate::loading::{Loader, Target};
use crate::testing::coverage::{self, Reports};
use crate::{Configured, Coverage, FetchOptions, Label, Pattern, TagFilter, TestOptions};

pub struct Request {
    pub patterns: Vec<Pattern>,
    pub parameters: BTreeMap<String, String>,
    pub fetch: FetchOptions,
    pub gpu: GpuSettings,
    /// Of the workspace at that path.
    pub find_commit: fn(&std::path::Path) -> Option<String>,
    pub tags: TagFilter,
    pub tests: TestOptions,
}

pub struct Plan {
    pub graph: Graph,
    pub targets: Vec<Requested>,
    pub tests: Vec<Test>,
    pub coverage: CoverageReports,
    /// Each after those that it is built against.
    pub projects: Vec<Configured>,
}

pub struct CoverageReports(Reports);

impl CoverageReports {
    /// Of the shards that have passed.
    pub fn merge(&self, context: &Expansion<'_>) -> Result<Coverage, Problem> {
        coverage::merge(&self.0, context)
    }
}

pub struct Requested {
    pub label: Label,
    files: Vec<Artifact>,
    executable: Option<Artifact>,
    toolchain: FutureToolchain,
    command: Option<Command>,
    /// Its own, or those of a suite.
    pub tests: Vec<NodeId>,
}

pub struct Test {
    pub label: String,
    /// Done when the test has passed.
    pub node: NodeId,
}

impl Plan {
    pub fn new(world: &Arc<World>, request: &Request) -> Result<Self, Problem> {
        let loader = Loader::new(world.clone(), request.parameters.clone())?;
        let mut analyser = Analyser::new(&loader, request);
        let (mut labels, mut targets, mut tests) =
            (select(&loader, &request.patterns)?, Vec::new(), Vec::<Test>::new());
        labels = labels
            .into_iter()
            .filter_map(|label| has_tags(&loader, &label, &request.tags).map(|has| has.then_some(label)).transpose())
            .collect::<Result<_, _>>()?;
        while let Some(label) = labels.get(targets.len()).cloned() {
            let analysed = analyser.analyse(&label, false)?;
            let package = loader.package(label.package())?;
            if let Some(target) = package.as_ref().and_then(|package| package.targets.get(label.name())) {
                check_output_folder(&loader, target)?;
            } else {
                return Err(Problem::input(format!("{label} is a file, not a target"))
                    .hint("name the target that makes or uses it; `--file PATH` compiles one source"));
            }
            for (test, node) in &analysed.tests {
                // Asking for a suite is asking for its tests.
                let member = Label::parse(test, "")?;
                let is_wanted =
                    !is_subtracted(&member, &request.patterns) && has_tags(&loader, &member, &request.tags)?;
                if is_wanted && tests.iter().all(|known| known.node != *node) {
                    tests.push(Test { label: test.clone(), node: *node });
                    labels.extend((!labels.contains(&member)).then_some(member));
                }
            }
            let (files, executable) = (analysed.files.clone(), analysed.executable.clone());
            targets.push(Requested {
                tests: analysed.tests.iter().map(|(_, node)| *node).collect(),
                label,
                files,
                executable,
                toolchain: analysed.toolchain.clone(),
                command: analysed.command.clone(),
            });
        }
        check_parameters(&loader)?;
        let registry = analyser.registry.into_inner();
        let projects = registry.projects.into_iter().map(Configured).collect();
        Ok(Self { graph: registry.graph, targets, tests, projects, coverage: CoverageReports(registry.coverage) })
    }
}

impl Requested {
    /// Its outputs exist once these are done.
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let needs = self.command.iter().flat_map(|command| command.needs.iter().copied());
        self.files.iter().chain(&self.executable).filter_map(Artifact::node).chain(self.toolchain.node).chain(needs)
    }

    /// What must pass before it runs.
    pub fn gates(&self) -> Vec<Test> {
        let tests = self.command.iter().flat_map(|command| &command.tests);
        tests.map(|(label, node)| Test { label: label.clone(), node: *node }).collect()
    }

    pub fn secrets(&self) -> &[String] {
        self.command.as_ref().map_or(&[], |command| &command.effect.secrets)
    }

    /// What belongs in its folder of `forge-out`.
    pub fn outputs(&self, context: &Expansion<'_>) -> Result<Tree, Problem> {
        let tree = gather(self.files.iter().chain(&self.executable), context);
        let kept = tree.and_then(|mut tree| Ok(context.world.store.keep_promises(&mut tree).map(|()| tree)?));
        kept.map_err(|problem| problem.about(&self.label))
    }

    pub fn program(&self, context: &Expansion<'_>) -> Result<Program, Problem> {
        let toolchain = (*self.toolchain.get()).clone();
        if let Some(command) = &self.command {
            let folder = context.world.workspace.outputs.join(self.label.path());
            return Ok(Program {
                path: "/bin/bash".into(),
                toolchain,
                effect: Some(command.ready_to_run(context, &folder)?),
            });
        }
        let only_file = self.files.first().filter(|_| self.files.len() == 1);
        if let Some(artifact) = self.executable.as_ref().or(only_file) {
            let view = artifact.view(context).in_toolchain(&self.toolchain);
            if let Some(path) = view.resolve(&artifact.path)?
                && let Some(Item::File { executable: true, .. }) = view.look_up(&path)?
            {
                let place = Gatherer::new(&view, artifact.root.clone()).place_of(&path);
                let published = context.world.workspace.outputs.join(self.label.path()).join(place);
                let path = if path.under_forge().is_some() { &published } else { &artifact.path };
                return Ok(Program { path: path.as_bytes().into(), toolchain, effect: None });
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

pub(crate) fn covers(selection: &Selection, label: &Label) -> bool {
    match selection {
        Selection::One(one) => one == label,
        Selection::Package(package) => package == label.package(),
        Selection::Beneath(top) => std::path::Path::new(label.package()).starts_with(top),
    }
}

/// A suite passes, since it is its tests that are filtered.
fn has_tags(loader: &Loader, label: &Label, filter: &TagFilter) -> Result<bool, Problem> {
    let package = loader.package(label.package())?;
    let target = package.as_ref().and_then(|package| package.targets.get(label.name()));
    Ok(target.is_none_or(|target| target.is_a_suite() || filter.admits(|tag| target.has_tag(tag))))
}

pub(crate) fn is_subtracted(label: &Label, patterns: &[Pattern]) -> bool {
    patterns.iter().rfind(|pattern| covers(&pattern.selects, label)).is_some_and(|last| last.subtracts)
}

fn select(loader: &Loader, patterns: &[Pattern]) -> Result<Vec<Label>, Problem> {
    let mut labels = Vec::new();
    for pattern in patterns.iter().filter(|pattern| !pattern.subtracts) {
        let packages = match &pattern.selects {
            Selection::One(label) => {
                labels.push(label.clone());
                continue;
            }
            Selection::Package(name) => vec![name.clone()],
            Selection::Beneath(top) => {
                Some(loader.packages_beneath(top)?).filter(|found| !found.is_empty()).unwrap_or(vec![top.clone()])
            }
        };
        for name in packages {
            // A package that is taken away whole is not loaded, so that a broken one can be left out.
            if is_subtracted(&Label::parse(":*", &name)?, patterns) {
                continue;
            }
            let package = loader.package(&name)?.ok_or_else(|| loader.no_such_package(&name))?;
            labels.extend(
                package.targets.values().filter(|target| !target.has_tag("manual")).map(|target| target.label.clone()),
            );
        }
    }
    let mut seen = rustc_hash::FxHashSet::default();
    labels.retain(|label| !is_subtracted(label, patterns) && seen.insert(label.clone()));
    Ok(labels)
}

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

/// A name that the loaded packages do not know may belong to another, so that one set of flags serves every target.
pub(crate) fn check_parameters(loader: &Loader) -> Result<(), Problem> {
    if loader.parameters.check_all_known().is_err() {
        for name in loader.packages_beneath("")? {
            // A mistake in a package that is not being built must not stop this build.
            loader.package(&name).ok();
        }
    }
    loader.parameters.check_all_known()
}
