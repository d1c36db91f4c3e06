//! The functions of `ctx.actions` whose work is known only once the build is under way.

use forge_cache::Tree;
use forge_engine::{
    Dependency, Expanded, Gatherer, GraphContext, Layer, NodeId, Problem, Sources, ViewPath, Work, variables,
};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::Value;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::structs::AllocStruct;

use super::artifact::{Artifact, InPlace, Origin, output_folder};
use super::relocation::relocated;
use super::values::{FileValue, NinjaValue, StepValue};
use super::{Registry, analysing};
use crate::loading::glob_set;
use crate::ninja::{Export, Project, build_edges, build_target};

pub(super) fn step(node: NodeId) -> StepValue {
    StepValue(node.index() as u32)
}

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// Reads the `build.ninja` that `configure` wrote. The project's edges and tests get `env` too.
    fn _import_ninja(
        configure: &StepValue,
        sources: &FileValue,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        eval: &mut Evaluator,
    ) -> anyhow::Result<NinjaValue> {
        let context = analysing(eval)?;
        let Registry { graph, projects, .. } = &mut *context.registry.borrow_mut();
        let project = Project::new(
            graph,
            configure.0.into(),
            context.template.borrow().clone(),
            ViewPath::new(&sources.path),
            context.test_options.coverage,
            env.into_iter().collect(),
        );
        // The flags must not depend on which targets a command asks for, or the project would be built in two ways.
        let is_selected = context.package.as_ref().is_some_and(|it| it.selects_functions_of(&context.target.label));
        project.has_link_maps.set(is_selected && !context.test_options.coverage);
        projects.push(project);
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
        let [built, with_link, exported] =
            build_target(&mut registry.graph, project, target.to_owned(), own, export, location);
        let in_place = Some(InPlace { project: ninja.0, built, node: with_link, link: link_in_place });
        let artifact =
            Artifact { path: link, origin: Origin::Made(exported), root: folder.clone(), contents: folder, in_place };
        let (file, heap) = (registry.add(artifact, label.path()), eval.heap());
        Ok(heap.alloc(AllocStruct([("file", heap.alloc(file)), ("step", heap.alloc(step(with_link)))])))
    }

    /// As `_build_ninja`, but `file` is an empty folder: asking for it builds the target, and copies nothing.
    fn _build_in_place<'v>(
        ninja: &NinjaValue,
        target: &str,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<Value<'v>> {
        let context = analysing(eval)?;
        let (label, registry) = (&context.target.label, &mut *context.registry.borrow_mut());
        let (project, location) = (&registry.projects[ninja.0 as usize], context.target.location_of("targets"));
        let (built, folder) =
            (build_edges(&mut registry.graph, project, target.to_owned(), None, location), output_folder(label));
        let (name, layer) = (label.to_string(), Layer::placing(&Tree::default(), &folder));
        let empty = registry.graph.add_with(
            Work::expand(|_, _| Ok(Expanded::Layer { name, layer })),
            Dependency::OrderOnly,
            [built],
        );
        let file = registry.add(Artifact::new(folder.clone(), Origin::Made(empty), folder), label.path());
        Ok(eval
            .heap()
            .alloc(AllocStruct([("file", eval.heap().alloc(file)), ("step", eval.heap().alloc(step(built)))])))
    }

    /// Makes what an action wrote under some folders, merged, the target's output folder. A folder may be a link.
    ///
    /// With `relocate`, the files are an install tree that is going to be put there. It was staged under the last of
    /// `folders`, and each of the others is a prefix that its files may name.
    fn _export(
        action: &StepValue,
        folders: List<&str>,
        #[starlark(require = named)] relocate: Option<String>,
        eval: &mut Evaluator,
    ) -> anyhow::Result<FileValue> {
        let context = analysing(eval)?;
        let (label, registry) = (&context.target.label, &mut *context.registry.borrow_mut());
        let (action, root, name) = (NodeId::from(action.0), output_folder(label), label.to_string());
        let (folders, destination): (Vec<_>, _) = (folders.items.iter().map(ViewPath::new).collect(), root.clone());
        let export = Work::expand(move |context, _| {
            let view = context.view_after(Some(action), Sources::Workspace);
            let mut resolved = Vec::new();
            for folder in folders {
                resolved.push(view.resolve(&folder)?.unwrap_or(folder));
            }
            let mut tree = written_under(context, action, &resolved)?;
            if let Some(place) = relocate
                && let Some((stage, staged)) = resolved.split_last()
            {
                let prefixes =
                    Vec::from_iter(staged.iter().filter_map(|folder| folder.under(stage).map(ViewPath::new)));
                tree = relocated(&tree, &prefixes, &place, &context.world.store)?;
            }
            Ok(Expanded::Layer { name, layer: Layer::placing(&tree, &destination) })
        });
        let node = registry.graph.add_with(export, Dependency::OrderOnly, [action]);
        Ok(registry.add(Artifact::new(root.clone(), Origin::Made(node), root), label.path()))
    }

    /// Gives the value of a variable that adds `folders` before those that it lists.
    fn _prepend(folders: &str) -> anyhow::Result<String> {
        Ok(format!("{folders}:{}", variables::EARLIER))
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
        Ok(step(registry.graph.add_with(place, Dependency::OrderOnly, dependency)))
    }
}

/// Each entry belongs to the innermost of the `folders` that holds it.
fn written_under(context: &GraphContext<'_>, action: NodeId, folders: &[ViewPath]) -> Result<Tree, Problem> {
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
