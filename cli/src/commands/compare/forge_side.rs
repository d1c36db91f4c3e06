//! Builds with forge, and writes the result to folders, where it can be compared with the plain build's.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bstr::BString;
use forge_cache::{RootId, Store, Tree};
use forge_engine::{ActionView, Case, GraphContext, Kind, OutputFolder, Problem, RealPath, View, ViewPath, World};
use forge_rules::{ComparedProject, ComparisonPlan, STAGE};

use crate::report::Report;
use crate::session::Session;
use crate::session::objects::folder_in;

pub struct Built {
    pub projects: Vec<ForgeResult>,
    /// See [`ComparisonPlan::left_out`].
    pub left_out: Vec<String>,
}

/// What forge has made of one project.
pub struct ForgeResult {
    pub project: ComparedProject,
    /// The project's folder, which `places.rs` describes.
    pub folder: PathBuf,
    /// Whether forge has made what the plain build starts from: the toolchain, the `deps` and the downloaded sources.
    pub has_inputs: bool,
    pub is_built: bool,
    /// Where each pinned toolchain is unpacked.
    pub roots: HashMap<RootId, PathBuf>,
    /// What forge's build has removed from the workspace.
    pub deleted_sources: BTreeSet<BString>,
    /// The verdicts of each `ctest`, by its label. One whose toolchain could not be made is missing.
    pub cases: BTreeMap<String, Vec<Case>>,
}

impl ForgeResult {
    /// A folder of forge's result: `inputs`, `src`, `build`, `stage`, or one under `forge-out`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join("forge").join(name)
    }
}

pub fn build(
    session: &Session<'_>,
    store: &Arc<Store>,
    folder: &Path,
    with_tests: bool,
    report: &mut Report,
) -> Result<Built, Problem> {
    let world = World::new(store.clone(), session.settings.workspace());
    let ComparisonPlan { mut graph, projects, left_out } =
        ComparisonPlan::new(&world, &session.request()?, with_tests)?;
    if projects.is_empty() {
        return Err(Problem::input(format!("{} has no CMake project to compare", session.patterns.join(" ")))
            .hint("name a `cmake_project`, or a target of one"));
    }
    let mut roots = Vec::new();
    for project in &projects {
        roots.extend(project.build_nodes());
        roots.extend(project.tests.iter().map(|test| test.node));
    }

    let mut driver = session.driver(&world);
    // A failed test is a verdict like any other, and must not keep the rest from theirs.
    driver.limits.keep_going = true;
    driver.run(&mut graph, &roots, &mut |event| report.take(event))?;
    let cases = report.tally.cases_by_target();

    let context = GraphContext { graph: &mut graph, world: &world, events: &mut |_| {} };
    let mut results = Vec::new();
    for project in projects {
        let folder = folder.join(folder_in(".", project.configured.label())).components().collect();
        results.push(write_out(project, folder, &cases, &context)?);
    }
    Ok(Built { projects: results, left_out })
}

fn write_out(
    project: ComparedProject,
    folder: PathBuf,
    all_cases: &BTreeMap<String, Vec<Case>>,
    context: &GraphContext<'_>,
) -> Result<ForgeResult, Problem> {
    let store = &context.world.store;
    let is_made = |node: Option<_>| node.is_none_or(|node| context.graph.is_done(node));
    let mut settings = vec![&project.setting];
    settings.extend(project.targets.iter().map(|(_, setting)| setting));
    settings.extend(project.installs.iter().map(|install| &install.setting));
    let has_toolchains = settings.iter().all(|setting| is_made(setting.toolchain.node));

    let mut cases = BTreeMap::new();
    for test in &project.tests {
        if is_made(test.setting.toolchain.node) {
            cases.insert(test.label.clone(), all_cases.get(&test.label).cloned().unwrap_or_default());
            settings.push(&test.setting);
        }
    }

    let mut trees = Vec::new();
    let mut roots = HashMap::new();
    let inputs = if has_toolchains { inputs_of(&project, context)? } else { None };
    let has_inputs = inputs.is_some();
    if let Some(inputs) = inputs {
        trees.push(("inputs".to_owned(), inputs));
        for root in settings.iter().filter_map(|setting| setting.toolchain.get().root) {
            roots.insert(root, store.root_folder(root)?);
            store.hold_roots_for_good()?;
        }
    }

    let mut deleted_sources = BTreeSet::new();
    let is_built = project.build_nodes().into_iter().all(|node| context.graph.is_done(node));
    if is_built {
        let view = project.configured.view_after(context, project.built);
        trees.push(("build".to_owned(), written_in(&view, &ViewPath::build())?));
        trees.push(("src".to_owned(), written_in(&view, &ViewPath::sources())?));
        deleted_sources = deleted_from_the_workspace(&view)?;
        if let Some(staged) = project.staged {
            let view = project.configured.view_after(context, staged);
            trees.push(("stage".to_owned(), written_in(&view, &ViewPath::new(STAGE))?));
        }
        for install in &project.installs {
            trees.push((format!("forge-out/{}", install.folder), install.outputs(context)?));
        }
    }
    publish(trees, &folder.join("forge"), context.world)?;
    Ok(ForgeResult { project, folder, has_inputs, is_built, roots, deleted_sources, cases })
}

/// What other targets give the project, by its paths from `/forge`. `None` if one of them has failed.
fn inputs_of(project: &ComparedProject, context: &GraphContext<'_>) -> Result<Option<Tree>, Problem> {
    let Some(mut inputs) = project.made_inputs(context) else { return Ok(None) };
    if let Some(toolchain) = project.setting.toolchain.node {
        inputs.push((ViewPath::new("/forge/out"), project.configured.view_after(context, toolchain)));
    }
    if project.has_deps {
        if !context.graph.is_done(project.configure_node()) {
            return Ok(None);
        }
        inputs.push((ViewPath::new("/forge/deps"), project.configured.view_after(context, project.configure_node())));
    }
    let mut tree = Tree::default();
    for (path, view) in inputs {
        add_written(&mut tree, &view, path, &ViewPath::forge())?;
    }
    Ok(Some(tree))
}

/// All that the layers of `view` have in `folder`.
fn written_in(view: &ActionView, folder: &ViewPath) -> Result<Tree, Problem> {
    let mut tree = Tree::default();
    add_written(&mut tree, view, folder.clone(), folder)?;
    Ok(tree)
}

/// Adds what the layers of `view` have at and under `start`, by its paths from `top`. Links stay as they are.
fn add_written(tree: &mut Tree, view: &ActionView, start: ViewPath, top: &ViewPath) -> Result<(), Problem> {
    let mut to_visit = vec![start];
    while let Some(path) = to_visit.pop() {
        if !view.is_in_a_layer(&path) {
            continue;
        }
        let Some(item) = view.look_up(&path)? else { continue };
        if item.kind() == Kind::Folder {
            to_visit.extend(view.list(&path)?.into_iter().map(|(name, _)| path.join(name)));
        }
        if let Some(place) = path.under(top).filter(|place| !place.is_empty())
            && let Some(entry) = view.entry(&path)?
        {
            tree.insert(place, entry);
        }
    }
    Ok(())
}

/// The paths of the workspace that the layers of `view` have removed. A removed folder stands for all that is in it.
fn deleted_from_the_workspace(view: &ActionView) -> Result<BTreeSet<BString>, Problem> {
    let root = view.world().workspace.root.as_path();
    let mut deleted = BTreeSet::new();
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        for entry in fs_err::read_dir(root.join(&folder))? {
            let entry = entry?;
            let relative = folder.join(entry.file_name());
            let path = ViewPath::sources().join(relative.as_os_str().as_bytes());
            if !view.is_in_a_layer(&path) {
                continue;
            }
            match view.look_up(&path)? {
                None => _ = deleted.insert(relative.as_os_str().as_bytes().into()),
                Some(item) if item.kind() == Kind::Folder && entry.file_type()?.is_dir() => folders.push(relative),
                Some(_) => {}
            }
        }
    }
    Ok(deleted)
}

/// Writes each tree to its folder under `place`, with the code that writes `forge-out`.
fn publish(trees: Vec<(String, Tree)>, place: &Path, world: &World) -> Result<(), Problem> {
    fs_err::create_dir_all(place.parent().unwrap_or(place))?;
    let mut workspace = world.workspace.clone();
    workspace.outputs = RealPath::from(place);
    let mut folders = Vec::new();
    for (name, mut tree) in trees {
        world.store.fetch_lazy_blobs(&mut tree)?;
        folders.push((BString::from(name), Some(tree)));
    }
    OutputFolder::create(&World::new(world.store.clone(), workspace))?.publish(&folders)
}
