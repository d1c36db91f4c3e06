//! One target of a Ninja file: the nodes that build it, and its files as other targets get them.

use std::rc::Rc;

use bstr::ByteSlice;
use forge_cache::Entry;
use forge_engine::{
    Action, ActionView, Blame, Expanded, Gatherer, Graph, Kind, Layer, Link, Location, NodeId, Problem, View, ViewPath,
    Work,
};
use globset::GlobSet;

use super::import::{Imported, Project, in_build_folder};
use super::manifest::Edge;
use crate::suggest;

/// Where a target's files go.
pub(crate) struct Export {
    pub folder: ViewPath,
    /// A link to its one file in `folder`, or to `folder` if it has more or fewer.
    pub link: ViewPath,
    /// A link to that file in the build folder.
    pub link_in_place: ViewPath,
    /// Patterns for outputs that the Ninja file does not declare, as written and compiled.
    pub extra: Vec<(String, GlobSet)>,
}

/// Gives a node that sees the build folder with `target` built.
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
    let add_edges = Work::expand(move |context, node| {
        let edge = find(&owner, &target).map_err(|problem| problem.at(&location))?;
        let built = match own_attributes {
            Some(own) => {
                let edges = last_steps(&owner.imported(), edge);
                owner.instantiate_for(context, &edges, &own)[0]
            }
            None => owner.instantiate(context, edge),
        };
        context.graph.depend(node, Link::Sees, built);
        let validations = validations(&owner.imported(), edge);
        for validation in validations {
            let validation = owner.instantiate(context, validation);
            context.graph.depend(node, Link::After, validation);
        }
        Ok(Expanded::Then(Work::Join))
    });
    graph.add_with(add_edges, Link::Sees, [project.node])
}

/// As [`build_edges`], and also a node that holds only the exported files.
pub(crate) fn build_target(
    graph: &mut Graph,
    project: &Rc<Project>,
    target: String,
    own_attributes: Option<Action>,
    export: Export,
    location: Location,
) -> (NodeId, NodeId) {
    let built = build_edges(graph, project, target.clone(), own_attributes, location.clone());

    let (owner, name, link) = (project.clone(), target.clone(), export.link_in_place.clone());
    let point_at_it = Work::expand(move |context, _| {
        let outputs = outputs(&owner, &name, &owner.view_after(context, built), true)?;
        let mut layer = Layer::default();
        layer.insert(&link, Entry::Link(only(&outputs).unwrap_or(&ViewPath::build()).as_bytes().into()));
        Ok(Expanded::Layer { name, layer })
    });

    let owner = project.clone();
    let copy_out = Work::expand(move |context, _| {
        let view = owner.view_after(context, built);
        let (mut outputs, mut extra) = (outputs(&owner, &target, &view, export.extra.is_empty())?, Vec::new());
        for (text, pattern) in &export.extra {
            let found = matching(&view, pattern)?;
            if found.is_empty() {
                let problem = Problem::new(
                    Blame::Action,
                    format!("the CMake target `{target}` made nothing that matches `{text}`"),
                );
                return Err(problem.at(&location).hint("a pattern in `outs` starts at the build folder"));
            }
            extra.extend(found);
        }
        let mut gatherer = Gatherer::new(&view, ViewPath::build());
        outputs.iter().chain(&extra).try_for_each(|output| gatherer.add(output))?;
        if outputs.is_empty() {
            outputs = extra;
        }
        let main = export.folder.join(only(&outputs).map(|output| gatherer.place_of(output)).unwrap_or_default());
        gatherer.add_libraries()?;
        let mut layer = Layer::placing(&gatherer.finish(), &export.folder);
        layer.insert(&export.link, Entry::Link(main.as_bytes().into()));
        Ok(Expanded::Layer { name: target, layer })
    });
    (graph.add_with(point_at_it, Link::Sees, [built]), graph.add_with(copy_out, Link::After, [built]))
}

fn only(outputs: &[ViewPath]) -> Option<&ViewPath> {
    outputs.first().filter(|_| outputs.len() == 1)
}

fn find(project: &Project, target: &str) -> Result<usize, Problem> {
    let Imported { manifest, producers, .. } = &*project.imported();
    producers.get(&in_build_folder(target.as_bytes())).copied().ok_or_else(|| {
        let outputs = manifest.edges.iter().flat_map(|edge| &edge.outputs).filter_map(|output| output.to_str().ok());
        let targets = outputs.filter(|output| !output.contains('/') && !output.starts_with("cmake_"));
        suggest::among(Problem::input(format!("{} has no CMake target `{target}`", project.label())), target, targets)
    })
}

/// A target's edge, and the edges that it only stands for: down to its link, or to its own custom commands.
fn last_steps(imported: &Imported, target: usize) -> Vec<usize> {
    let (mut steps, mut done) = (vec![target], 0);
    while let Some(&index) = steps.get(done) {
        let edge = &imported.manifest.edges[index];
        if edge.rule.is_none() || imported.kind(edge) == "symlink" {
            // CMake names a target's own file first, and after it the other targets that it depends on.
            let inputs = edge.inputs.iter().take(if index == target { 1 } else { usize::MAX });
            for &producer in inputs.filter_map(|input| imported.producers.get(&in_build_folder(input))) {
                steps.extend((!steps.contains(&producer)).then_some(producer));
            }
        }
        done += 1;
    }
    steps
}

/// The edges that check any edge of a build, or any of those checks.
fn validations(imported: &Imported, edge: usize) -> Vec<usize> {
    if imported.manifest.edges.iter().all(|edge| edge.validations.is_empty()) {
        return Vec::new();
    }
    let (mut found, mut to_visit) = (Vec::new(), vec![edge]);
    while let Some(start) = to_visit.pop() {
        for path in
            imported.closure(start, |_| true).into_iter().flat_map(|edge| &imported.manifest.edges[edge].validations)
        {
            if let Some(&validation) =
                imported.producers.get(&in_build_folder(path)).filter(|edge| !found.contains(*edge))
            {
                found.push(validation);
                to_visit.push(validation);
            }
        }
    }
    found
}

/// The files that a target's name stands for, through any phony edges, as far as they exist. A custom target's own
/// edge writes no file of its name, and `with_dependencies` takes what it depends on for what it is for.
fn outputs(
    project: &Project,
    target: &str,
    view: &ActionView,
    with_dependencies: bool,
) -> Result<Vec<ViewPath>, Problem> {
    let Imported { manifest, producers, .. } = &*project.imported();
    let (mut outputs, mut seen) = (Vec::new(), rustc_hash::FxHashSet::default());
    let mut to_visit = vec![in_build_folder(target.as_bytes())];
    while let Some(path) = to_visit.pop() {
        let Some(edge) = producers.get(&path).filter(|_| seen.insert(path.clone())).map(|&edge| &manifest.edges[edge])
        else {
            continue;
        };
        if edge.rule.is_some() && view.look_up(&path)?.is_some() {
            outputs.push(path);
        } else {
            let followed = if with_dependencies { usize::MAX } else { usize::from(edge.rule.is_none()) };
            to_visit.extend(edge.inputs.iter().take(followed).map(|input| in_build_folder(input)));
            outputs.extend(by_products(edge, view)?.into_iter().filter(|made| seen.insert(made.clone())));
        }
    }
    Ok(outputs)
}

fn by_products(edge: &Edge, view: &ActionView) -> Result<Vec<ViewPath>, Problem> {
    let mut made = Vec::new();
    for output in edge.outputs.iter().filter(|_| edge.rule.is_some()).map(|output| in_build_folder(output)) {
        made.extend(view.look_up(&output)?.map(|_| output));
    }
    Ok(made)
}

fn matching(view: &ActionView, patterns: &GlobSet) -> Result<Vec<ViewPath>, Problem> {
    let (mut found, mut folders) = (Vec::new(), vec![ViewPath::build()]);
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
