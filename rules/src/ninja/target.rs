//! One target of a Ninja file: the nodes that build it, and its files as other targets get them.

use std::rc::Rc;

use bstr::ByteSlice;
use forge_cache::Entry;
use forge_engine::{
    Action, ActionView, Blame, Dependency, Expanded, Gatherer, Graph, GraphContext, Kind, Layer, Location, NodeId,
    Problem, View, ViewPath, Work,
};
use globset::GlobSet;

use super::edges::Edge;
use super::import::{Imported, Project, in_build_folder};
use crate::suggest;

/// Where a target's files go, for the targets that depend on it.
pub(crate) struct Export {
    pub folder: ViewPath,
    /// A link to the target's one file in `folder`, or to `folder` if the target has more or fewer.
    pub link: ViewPath,
    /// A link to the same file where it was built, in the build folder.
    pub link_in_place: ViewPath,
    /// Patterns for outputs that the Ninja file does not declare, as written and compiled.
    pub extra: Vec<(String, GlobSet)>,
}

/// Adds a node whose view holds the build folder with `target` built.
///
/// `own_attributes` apply to the target's last step alone, since the steps before it are shared with other targets.
pub(crate) fn build_edges(
    graph: &mut Graph,
    project: &Rc<Project>,
    target: String,
    own_attributes: Option<Action>,
    location: Location,
) -> NodeId {
    let owner = project.clone();
    let announce = Work::expand(move |_, _| {
        let edge = find_edge(&owner, &target).map_err(|problem| problem.at(&location))?;
        // Adding the edges waits for its next turn. By then the project knows of all the targets that are wanted.
        owner.imported().order.want(edge);
        Ok(Expanded::Then(Work::expand(move |context, node| {
            add_edges(context, &owner, edge, own_attributes, node);
            Ok(Expanded::Then(Work::expand(move |context, _| {
                owner.check_order(context)?;
                Ok(Expanded::Then(Work::Join))
            })))
        })))
    });
    graph.add_with(announce, Dependency::Input, [project.node])
}

/// Adds a target's `edge` to the graph with all that it needs, and makes `node` depend on it.
fn add_edges(
    context: &mut GraphContext<'_>,
    project: &Rc<Project>,
    edge: usize,
    own_attributes: Option<Action>,
    node: NodeId,
) {
    project.imported().apply_lessons();
    let built = match own_attributes {
        Some(own) => {
            let edges = last_steps(&project.imported(), edge);
            project.instantiate_unshared(context, &edges, &own)[0]
        }
        None => project.instantiate(context, edge),
    };
    context.graph.depend(node, Dependency::Input, built);
    let validations = validations(&project.imported(), edge);
    for validation in validations {
        let validation = project.instantiate(context, validation);
        context.graph.depend(node, Dependency::OrderOnly, validation);
    }
}

/// Adds three nodes: one as [`build_edges`] does, one that adds [`Export::link_in_place`] to that, and one with only the
/// exported files.
pub(crate) fn build_target(
    graph: &mut Graph,
    project: &Rc<Project>,
    target: String,
    own_attributes: Option<Action>,
    export: Export,
    location: Location,
) -> [NodeId; 3] {
    let built = build_edges(graph, project, target.clone(), own_attributes, location.clone());

    let link_work = link_in_build_folder(project.clone(), target.clone(), built, export.link_in_place.clone());
    let with_link = graph.add_with(link_work, Dependency::Input, [built]);

    let project = project.clone();
    let export_work = Work::expand(move |context, _| {
        let layer = exported_layer(&project, &target, &project.view_after(context, built), &export, &location)?;
        Ok(Expanded::Layer { name: target, layer })
    });
    let exported = graph.add_with(export_work, Dependency::OrderOnly, [built]);
    [built, with_link, exported]
}

/// The work that makes `link` point to the one file of `target`, or to the build folder if it has more or fewer.
fn link_in_build_folder(project: Rc<Project>, target: String, built: NodeId, link: ViewPath) -> Work {
    Work::expand(move |context, _| {
        let outputs = outputs_of(&project, &target, &project.view_after(context, built), true)?;
        let mut layer = Layer::default();
        layer.insert(&link, Entry::Link(only(&outputs).unwrap_or(&ViewPath::build()).as_bytes().into()));
        Ok(Expanded::Layer { name: target, layer })
    })
}

/// Puts the files of `target`, and the shared libraries that they need, where `export` says.
fn exported_layer(
    project: &Project,
    target: &str,
    view: &ActionView,
    export: &Export,
    location: &Location,
) -> Result<Layer, Problem> {
    let outputs = outputs_of(project, target, view, export.extra.is_empty())?;
    let mut extra_outputs = Vec::new();
    for (text, pattern) in &export.extra {
        let found = paths_matching(view, pattern)?;
        if found.is_empty() {
            let message = format!("the CMake target `{target}` made nothing that matches `{text}`");
            return Err(Problem::new(Blame::Action, message)
                .at(location)
                .hint("a pattern in `outs` starts at the build folder"));
        }
        extra_outputs.extend(found);
    }

    let mut gatherer = Gatherer::new(view, ViewPath::build());
    for output in outputs.iter().chain(&extra_outputs) {
        gatherer.add(output)?;
    }
    let main_output = only(if outputs.is_empty() { &extra_outputs } else { &outputs });
    let link_target = export.folder.join(main_output.map(|output| gatherer.place_of(output)).unwrap_or_default());
    gatherer.add_libraries()?;
    let mut layer = Layer::placing(&gatherer.finish(), &export.folder);
    layer.insert(&export.link, Entry::Link(link_target.as_bytes().into()));
    Ok(layer)
}

fn only(outputs: &[ViewPath]) -> Option<&ViewPath> {
    match outputs {
        [output] => Some(output),
        _ => None,
    }
}

/// The edge that makes `target`.
pub(super) fn find_edge(project: &Project, target: &str) -> Result<usize, Problem> {
    let Imported { manifest, producers, .. } = &*project.imported();
    producers.get(&in_build_folder(target.as_bytes())).copied().ok_or_else(|| {
        let outputs = manifest.edges.iter().flat_map(|edge| &edge.outputs).filter_map(|output| output.to_str().ok());
        let targets = outputs.filter(|output| !output.contains('/') && !output.starts_with("cmake_"));
        suggest::among(Problem::input(format!("{} has no CMake target `{target}`", project.label())), target, targets)
    })
}

/// A target's edge and, where that is phony or makes a symlink, the edges behind it: down to the target's link step,
/// or to its own custom commands.
pub(super) fn last_steps(imported: &Imported, target: usize) -> Vec<usize> {
    let mut steps = vec![target];
    let mut done = 0;
    while let Some(&index) = steps.get(done) {
        let edge = &imported.manifest.edges[index];
        if edge.rule.is_none() || imported.kind(edge) == "symlink" {
            // CMake names a target's own file first, and after it the other targets that it depends on.
            let inputs = edge.inputs.iter().take(if index == target { 1 } else { usize::MAX });
            for &producer in inputs.filter_map(|input| imported.producers.get(&in_build_folder(input))) {
                if !steps.contains(&producer) {
                    steps.push(producer);
                }
            }
        }
        done += 1;
    }
    steps
}

/// The validations (Ninja's `|@`) of `edge` and of all that it depends on, and in turn those of the validations.
fn validations(imported: &Imported, edge: usize) -> Vec<usize> {
    if !imported.summary.has_validations {
        return Vec::new();
    }
    let mut found = Vec::new();
    let mut to_visit = vec![edge];
    while let Some(start) = to_visit.pop() {
        for index in imported.closure(start, |_| true) {
            for path in &imported.manifest.edges[index].validations {
                if let Some(&validation) = imported.producers.get(&in_build_folder(path))
                    && !found.contains(&validation)
                {
                    found.push(validation);
                    to_visit.push(validation);
                }
            }
        }
    }
    found
}

/// The existing files that a target's name stands for, through any phony edges.
///
/// A custom target's own edge writes no file of its name. With `with_dependencies`, the files that such a target
/// depends on count as its outputs.
fn outputs_of(
    project: &Project,
    target: &str,
    view: &ActionView,
    with_dependencies: bool,
) -> Result<Vec<ViewPath>, Problem> {
    let Imported { manifest, producers, .. } = &*project.imported();
    let mut outputs = Vec::new();
    let mut seen = rustc_hash::FxHashSet::default();
    let mut to_visit = vec![in_build_folder(target.as_bytes())];
    while let Some(path) = to_visit.pop() {
        let Some(&index) = producers.get(&path) else { continue };
        if !seen.insert(path.clone()) {
            continue;
        }
        let edge = &manifest.edges[index];
        let is_phony = edge.rule.is_none();
        if !is_phony && view.look_up(&path)?.is_some() {
            outputs.push(path);
            continue;
        }
        let inputs_to_follow = if with_dependencies {
            usize::MAX
        } else if is_phony {
            1
        } else {
            0
        };
        to_visit.extend(edge.inputs.iter().take(inputs_to_follow).map(|input| in_build_folder(input)));
        for by_product in by_products(edge, view)? {
            if seen.insert(by_product.clone()) {
                outputs.push(by_product);
            }
        }
    }
    Ok(outputs)
}

/// The explicit outputs of `edge` that exist. A phony edge makes none.
fn by_products(edge: &Edge, view: &ActionView) -> Result<Vec<ViewPath>, Problem> {
    if edge.rule.is_none() {
        return Ok(Vec::new());
    }
    let mut existing = Vec::new();
    for output in &edge.outputs {
        let path = in_build_folder(output);
        if view.look_up(&path)?.is_some() {
            existing.push(path);
        }
    }
    Ok(existing)
}

/// The paths in the build folder that match `patterns`. A folder that matches is taken whole.
fn paths_matching(view: &ActionView, patterns: &GlobSet) -> Result<Vec<ViewPath>, Problem> {
    let mut found = Vec::new();
    let mut folders = vec![ViewPath::build()];
    while let Some(folder) = folders.pop() {
        for (name, kind) in view.list(&folder)? {
            let path = folder.join(name);
            if patterns.is_match(path.relative_to(&ViewPath::build()).to_path_lossy()) {
                found.push(path);
            } else if kind == Kind::Folder {
                folders.push(path);
            }
        }
    }
    Ok(found)
}
