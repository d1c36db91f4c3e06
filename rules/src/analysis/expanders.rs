//! The functions of `ctx.actions` whose work is known only once the build is under way.

use std::sync::Arc;

use forge_cache::{Entry, Tree};
use forge_engine::{Expanded, Expansion, Gatherer, Item, Layer, Link, NodeId, Problem, Sources, View, ViewPath, Work};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::Value;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::structs::AllocStruct;

use super::artifact::{Artifact, InPlace, Origin, output_folder};
use super::values::{FileValue, NinjaValue, StepValue};
use super::{Registry, analysing};
use crate::loading::glob_set;
use crate::ninja::{Export, Project, build_target};
use crate::{gtest, testing};

fn step(node: NodeId) -> StepValue {
    StepValue(node.index() as u32)
}

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// Reads the `build.ninja` that `configure` wrote.
    fn _import_ninja(configure: &StepValue, sources: &FileValue, eval: &mut Evaluator) -> anyhow::Result<NinjaValue> {
        let context = analysing(eval)?;
        let Registry { graph, projects, .. } = &mut *context.registry.borrow_mut();
        projects.push(Project::new(
            graph,
            configure.0.into(),
            context.template.borrow().clone(),
            ViewPath::new(&sources.path),
        ));
        Ok(NinjaValue(projects.len() as u32 - 1))
    }

    /// Gives `file`, the target's output, and `step`, which sees the build folder with the target built.
    fn _build_ninja<'v>(
        ninja: &NinjaValue,
        target: &str,
        #[starlark(default = List::default())] outs: List<&str>,
        #[starlark(require = named, default = false)] own_last_step: bool,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<Value<'v>> {
        let context = analysing(eval)?;
        let (label, registry) = (&context.target.label, &mut *context.registry.borrow_mut());
        let (folder, links) = (output_folder(label), ViewPath::new("/forge/links").join(label.path()));
        let (link, link_in_place) = (links.join(label.name()), links.join(format!("{} in place", label.name())));
        let export = Export {
            folder: folder.clone(),
            link: link.clone(),
            link_in_place: link_in_place.clone(),
            extra: outs
                .items
                .iter()
                .map(|&text| Ok((text.to_owned(), glob_set([text])?)))
                .collect::<Result<_, Problem>>()?,
        };
        let (project, location) = (&registry.projects[ninja.0 as usize], context.target.location_of("target"));
        let own = own_last_step.then(|| context.template.borrow().clone());
        let (built, exported) = build_target(&mut registry.graph, project, target.to_owned(), own, export, location);
        let in_place = Some(InPlace { project: ninja.0, node: built, link: link_in_place });
        let artifact =
            Artifact { path: link, origin: Origin::Made(exported), root: folder.clone(), contents: folder, in_place };
        let (file, heap) = (registry.add(artifact, label.path()), eval.heap());
        Ok(heap.alloc(AllocStruct([("file", heap.alloc(file)), ("step", heap.alloc(step(built)))])))
    }

    /// Makes what an action wrote under some folders, merged, the target's output folder.
    fn _export(action: &StepValue, folders: List<&str>, eval: &mut Evaluator) -> anyhow::Result<FileValue> {
        let context = analysing(eval)?;
        let (label, registry) = (&context.target.label, &mut *context.registry.borrow_mut());
        let (action, root, name) = (NodeId::from(action.0), output_folder(label), label.to_string());
        let (folders, destination): (Vec<_>, _) = (folders.items.iter().map(ViewPath::new).collect(), root.clone());
        let export = Work::expand(move |context, _| {
            Ok(Expanded::Layer {
                name,
                layer: Layer::placing(&written_under(context, action, &folders)?, &destination),
            })
        });
        let node = registry.graph.add_with(export, Link::After, [action]);
        Ok(registry.add(Artifact::new(root.clone(), Origin::Made(node), root), label.path()))
    }

    /// A step that shows the contents of a folder at another path under `/forge`.
    fn _place(folder: &FileValue, at: &str, eval: &mut Evaluator) -> anyhow::Result<StepValue> {
        let (registry, at) = (&mut *analysing(eval)?.registry.borrow_mut(), ViewPath::new(at));
        if at.under_forge().is_none() {
            return Err(Problem::input(format!("nothing can be placed at {at}"))
                .hint("choose a path under /forge")
                .into());
        }
        let (artifact, name) = (registry.artifact(folder), format!("//{}", folder.short_path));
        let dependency = artifact.node();
        let place = Work::expand(move |context, _| {
            let view = artifact.view(context);
            let mut gatherer = Gatherer::new(&view, artifact.contents.clone());
            gatherer.add(&artifact.contents)?;
            Ok(Expanded::Layer { name, layer: Layer::placing(&gatherer.finish(), &at) })
        });
        Ok(step(registry.graph.add_with(place, Link::After, dependency)))
    }

    /// A step that runs a test: a GoogleTest binary if it is given shards, else a program judged by its exit status.
    fn _test<'v>(
        #[starlark(require = named)] executable: &'v FileValue,
        #[starlark(require = named, default = List::default())] arguments: List<Value<'v>>,
        #[starlark(require = named, default = List::default())] data: List<&'v FileValue>,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        #[starlark(require = named)] gtest_shards: Option<u32>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<StepValue> {
        let context = analysing(eval)?;
        let mut test = context.action(arguments.items.into_iter(), env)?;
        testing::prepare(&mut test);
        let (registry, location) = (&mut *context.registry.borrow_mut(), context.target.location_of("binary"));
        let binary = registry.artifact(executable);
        let ready = test_view(registry, &binary, &data.items, &test.info.target);
        test.toolchain.node.into_iter().for_each(|toolchain| registry.graph.depend(ready, Link::Sees, toolchain));
        let run = Work::expand(move |context, node| {
            let view = context.view_after(Some(ready), Sources::Workspace).in_toolchain(&test.toolchain);
            let program = view.resolve(binary.in_place.as_ref().map_or(&binary.path, |in_place| &in_place.link))?;
            let is_program =
                |path: &ViewPath| matches!(view.look_up(path), Ok(Some(Item::File { executable: true, .. })));
            let Some(program) = program.filter(is_program) else {
                let problem = Problem::input(format!("{} has no program to run", test.info.target));
                return Err(problem.at(&location).hint(match binary.origin {
                    Origin::Toolchain => format!("its toolchain has no program {}", binary.path),
                    _ => "a test's binary is one executable file".into(),
                }));
            };
            // Some programs of a toolchain act on the name of the link that they are started by.
            let program = if let Origin::Toolchain = binary.origin { binary.path } else { program };
            test.info.name = program.name().to_string();
            test.arguments.insert(0, program.as_bytes().into());
            test.inputs.push(program);
            if let Some(shards) = gtest_shards {
                return Ok(gtest::list_then_shard(context, node, ready, test, shards.max(1) as usize));
            }
            let run = context.graph.add_with(Work::Run(Arc::new(test)), Link::Sees, [ready]);
            context.graph.depend(node, Link::After, run);
            Ok(Expanded::Then(Work::Join))
        });
        Ok(step(registry.graph.add_with(run, Link::After, [ready])))
    }
}

/// Each entry belongs to the innermost of the `folders` that holds it.
fn written_under(context: &Expansion<'_>, action: NodeId, folders: &[ViewPath]) -> Result<Tree, Problem> {
    let (view, mut tree) = (context.view_after(Some(action), Sources::Workspace), Tree::default());
    let innermost = |path: &ViewPath| folders.iter().filter(|folder| path.under(folder).is_some()).max();
    let leads_to_a_folder = |path: &ViewPath| folders.iter().any(|folder| folder.under(path).is_some());
    for folder in folders {
        let mut gatherer = Gatherer::new(&view, folder.clone());
        let written = context.layer(action).into_iter().flat_map(|layer| layer.written.iter());
        for path in written.map(|(path, _)| ViewPath::forge().join(path)) {
            if innermost(&path) == Some(folder) && !leads_to_a_folder(&path) {
                gatherer.add_alone(&path)?;
            }
        }
        gatherer.add_libraries()?;
        gatherer.finish().iter().for_each(|(path, entry)| tree.insert(path, entry.clone()));
    }
    Ok(tree)
}

/// A node that sees all that a test needs.
fn test_view(registry: &mut Registry, binary: &Artifact, data: &[&FileValue], name: &str) -> NodeId {
    let mut nodes = Vec::from_iter(binary.in_place.as_ref().map(|in_place| in_place.node).or(binary.node()));
    let mut layer = Layer::default();
    for (file, artifact) in data.iter().map(|file| (file, registry.artifact(file))) {
        nodes.extend(artifact.node());
        let is_of_same_project =
            |other: &InPlace| binary.in_place.as_ref().is_some_and(|own| own.project == other.project);
        nodes.extend(artifact.in_place.clone().filter(is_of_same_project).map(|in_place| in_place.node));
        // As in Bazel's runfiles, a generated file also seems to lie in its package.
        if artifact.path.under(&artifact.root).is_some_and(|rest| !rest.is_empty()) && !file.is_source {
            layer.insert(&ViewPath::sources().join(&file.short_path), Entry::Link(file.path.as_str().into()));
        }
    }
    let name = name.to_owned();
    registry.graph.add_with(Work::expand(|_, _| Ok(Expanded::Layer { name, layer })), Link::Sees, nodes)
}
