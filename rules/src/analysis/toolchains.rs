//! The functions of `ctx.actions` that make toolchains. Where they take one, `None` is `host`.

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_cache::{References, Root, RootId, Store, Tree, Whole};
use forge_engine::{
    Action, Dependency, Expanded, FutureToolchain, Layer, NodeId, Problem, ROOT_VERSION, RealPath, Show, Sources,
    Toolchain, ViewPath, Work, variables,
};
use forge_toolchains::{Error, Image, UNPACKING_VERSION, add_layer, local_image};
use serde::{Deserialize, Serialize};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::Value;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::NoneOr;

use super::artifact::{Artifact, Origin, gather_fetched, only_sources};
use super::values::{FileValue, ToolchainValue};
use super::{Analysing, analysing};
use crate::fetch::explain;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// Makes the target's actions run in a toolchain, and gives that with the target's `mounts` and `caches`.
    fn _run_in(toolchain: NoneOr<&ToolchainValue>, eval: &mut Evaluator) -> anyhow::Result<ToolchainValue> {
        let context = analysing(eval)?;
        let template = context.template_in(toolchain);
        context.template.replace(template.clone());
        Ok(context.registry.borrow_mut().add_toolchain(template.toolchain))
    }

    fn _toolchain_file(path: &str, eval: &mut Evaluator) -> anyhow::Result<FileValue> {
        let artifact = Artifact::new(ViewPath::new(path), Origin::Toolchain, ViewPath::root());
        Ok(analysing(eval)?.registry.borrow_mut().add(artifact, path.to_owned()))
    }

    fn _fetch_toolchain<'v>(
        source: Value<'v>,
        #[starlark(require = named, default = List::default())] exclude: List<String>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<ToolchainValue> {
        let (context, exclude, future) = (analysing(eval)?, exclude.items, FutureToolchain::default());
        let ((external, pin), to_provide) = (context.pin(source)?, future.clone());
        let registry = &mut *context.registry.borrow_mut();
        let node = external.fetch(&mut registry.graph, pin, move |context, source, files| {
            let hashes: Vec<_> = files.iter().map(|file| &file.sha256).collect();
            to_provide.provide(stored(context.store, &(hashes, &exclude), || context.image(source, files, &exclude))?);
            Ok(Layer::default())
        });
        Ok(registry.add_toolchain(future.made_by(node)))
    }

    /// From an OCI layout, or from what `docker save` wrote.
    fn _load_image(
        image: &FileValue,
        #[starlark(require = named, default = List::default())] exclude: List<String>,
        eval: &mut Evaluator,
    ) -> anyhow::Result<ToolchainValue> {
        let (context, exclude, name) = (analysing(eval)?, exclude.items, image.short_path.clone());
        let image = context.registry.borrow().artifact(image);
        Ok(context.build_toolchain(FutureToolchain::default(), vec![vec![image]], move |_, trees, store| {
            let load = || local_image(store, &trees[0], &name, &exclude);
            stored(store, &("local", &trees, &exclude), load).map_err(explain)
        }))
    }

    fn _host_toolchain(paths: List<String>, eval: &mut Evaluator) -> anyhow::Result<ToolchainValue> {
        let (context, future) = (analysing(eval)?, FutureToolchain::default());
        if let Some(path) = paths.items.iter().find(|path| !can_be_shown(path)) {
            let problem = Problem::input(format!("`{path}` cannot be part of a toolchain"));
            return Err(problem.hint("name an absolute path below /, and outside /dev, /proc, /sys and /forge").into());
        }
        let (to_provide, label, location) =
            (future.clone(), context.target.label.clone(), context.target.location_of("paths"));
        let find = Work::expand(move |context, _| {
            let mut toolchain = Toolchain::default();
            for path in paths.items {
                let trail = context.world.disk().trail(&RealPath::new(&path))?;
                if trail.is_empty() {
                    let problem = Problem::new(forge_engine::Blame::Machine, format!("this machine has no {path}"));
                    return Err(problem.about(label).at(&location).hint("install it, or use a pinned toolchain"));
                }
                toolchain.host_paths.extend(trail);
            }
            to_provide.provide(toolchain);
            Ok(Expanded::Then(Work::Join))
        });
        let registry = &mut *context.registry.borrow_mut();
        let node = registry.graph.add(find);
        Ok(registry.add_toolchain(future.made_by(node)))
    }

    /// Each of `layers` is some files, and the prefix that they are an install tree for, if they are one.
    /// The toolchain's users see `files` where their own target made them.
    fn _extend_toolchain<'v>(
        base: NoneOr<&'v ToolchainValue>,
        #[starlark(require = named, default = List::default())] layers: List<(List<&'v FileValue>, NoneOr<String>)>,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        #[starlark(require = named, default = List::default())] files: List<&'v FileValue>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<ToolchainValue> {
        let context = analysing(eval)?;
        let artifacts =
            |files: &[&FileValue]| Vec::from_iter(files.iter().map(|it| context.registry.borrow().artifact(it)));
        let (groups, prefixes): (Vec<_>, Vec<_>) =
            layers.items.into_iter().map(|(files, prefix)| (artifacts(&files.items), prefix.into_option())).unzip();
        let (base, env, seen) =
            (context.registry.borrow().toolchain(base), Vec::from_iter(env), artifacts(&files.items));
        let extended = context.build_toolchain(base, groups, move |mut toolchain, trees, store| {
            env.iter().for_each(|(name, value)| toolchain.set_variable(name, &variables::parse(name, value)));
            toolchain.make_its_home(store)?;
            if !trees.is_empty() {
                let base = toolchain.root.ok_or_else(|| needs_a_root("layers"))?;
                let lay = || {
                    let mut root = Root::load(store, base)?;
                    for (tree, prefix) in trees.iter().zip(&prefixes) {
                        add_layer(&mut root, store, tree, prefix.as_deref())?;
                    }
                    Ok(Image { root, environment: BTreeMap::new() })
                };
                toolchain.root = stored(store, &("layers", base, &trees, &prefixes), lay).map_err(explain)?.root;
            }
            Ok(toolchain)
        });
        let registry = &mut *context.registry.borrow_mut();
        for (node, file) in registry.toolchain(NoneOr::Other(&extended)).node.into_iter().cycle().zip(seen) {
            file.node().into_iter().for_each(|file| registry.graph.depend(node, Dependency::Input, file));
        }
        Ok(extended)
    }

    /// The toolchain as a shell command leaves it. That runs only if the toolchain has all of `if_present`.
    fn _change_toolchain<'v>(
        base: NoneOr<&'v ToolchainValue>,
        #[starlark(require = named)] command: &str,
        #[starlark(require = named, default = List::default())] inputs: List<&'v FileValue>,
        #[starlark(require = named, default = List::default())] if_present: List<String>,
        #[starlark(require = named, default = "")] progress_message: &str,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<ToolchainValue> {
        let (context, future) = (analysing(eval)?, FutureToolchain::default());
        let mut setup = Action { changes_root: true, show: Show::WhenRun, ..context.template_in(base) };
        // Machines of every size must get one toolchain, or they would share nothing that is built in it.
        setup.holds_for_any_core_count = true;
        let registry = &mut *context.registry.borrow_mut();
        let inputs: Vec<_> = inputs.items.iter().map(|file| registry.artifact(file)).collect();
        (setup.info.kind, setup.info.name) = ("setup".into(), progress_message.into());
        (setup.sources, setup.working_folder) = (only_sources(&inputs), ViewPath::sources());
        setup.arguments = ["/bin/sh", "-e", "-c", command].map(Into::into).into();

        let (base, to_provide, location) = (registry.toolchain(base), future.clone(), context.target.location());
        let base_node = base.node;
        let decide = Work::expand(move |context, node| {
            let view = context.view_after(None, Sources::Workspace).in_toolchain(&base);
            for path in if_present.items {
                if view.resolve(&ViewPath::new(path))?.is_none() {
                    to_provide.provide((*base.get()).clone());
                    return Ok(Expanded::Then(Work::Join));
                }
            }
            base.get().root.ok_or_else(|| needs_a_root("setup").about(&setup.info.target).at(&location))?;
            let name = setup.info.target.clone();
            let setup = context.graph.add_with(
                Work::Run(Arc::new(setup)),
                Dependency::Input,
                inputs.iter().filter_map(Artifact::node),
            );
            context.graph.depend(node, Dependency::OrderOnly, setup);
            Ok(Expanded::Then(Work::expand(move |context, _| {
                let changes = context.layer(setup).cloned().unwrap_or_default();
                Ok(Expanded::Then(Work::background(name, move |background| {
                    to_provide.provide(base.get().changed_by(&changes, &background.world.store)?);
                    Ok(Layer::default())
                })))
            })))
        });
        let node = registry.graph.add_with(decide, Dependency::Input, base_node);
        Ok(registry.add_toolchain(future.made_by(node)))
    }
}

fn can_be_shown(path: &str) -> bool {
    let normal = RealPath::new(path);
    let is_own = ["/dev", "/proc", "/sys", "/forge"].iter().any(|own| normal.under(own).is_some());
    path.starts_with('/') && !normal.is_root() && !is_own && !matches!(normal.as_bytes(), b"/tmp" | b"/run")
}

fn needs_a_root(attribute: &str) -> Problem {
    Problem::input(format!("`{attribute}` cannot change the machine's own toolchain"))
        .hint("make its `base` a `debian_toolchain` or an `oci_toolchain`")
}

#[derive(Serialize, Deserialize)]
struct StoredImage {
    root: RootId,
    environment: BTreeMap<String, String>,
}

impl Whole for StoredImage {
    fn refer(&self, store: &Store, references: &mut References) -> forge_cache::Result<()> {
        self.root.refer(store, references)
    }
}

/// The toolchain of an image, which is made only once for each `recipe`.
fn stored(
    store: &Store,
    recipe: &impl Serialize,
    make: impl FnOnce() -> Result<Image, Error>,
) -> Result<Toolchain, Error> {
    let StoredImage { root, environment } =
        store.remember_everywhere(&("image", ROOT_VERSION, UNPACKING_VERSION, recipe), || {
            let Image { root, environment } = make()?;
            Ok::<_, Error>(StoredImage { root: Toolchain::finish_root(root, store)?, environment })
        })?;
    let mut toolchain = Toolchain::default();
    (toolchain.root, toolchain.environment) = (Some(root), environment);
    Ok(toolchain)
}

impl Analysing<'_> {
    /// What the target's actions in `toolchain` start from.
    pub(super) fn template_in(&self, toolchain: NoneOr<&ToolchainValue>) -> Action {
        let registry = &mut *self.registry.borrow_mut();
        let base = registry.toolchain(toolchain);
        Action { toolchain: self.mounts.added_to(base, &mut registry.graph), ..self.template.borrow().clone() }
    }

    /// Calls `build` in the background, with `base` and with the files of each of the `groups`.
    fn build_toolchain(
        &self,
        base: FutureToolchain,
        groups: Vec<Vec<Artifact>>,
        build: impl FnOnce(Toolchain, Vec<Tree>, &Store) -> Result<Toolchain, Problem> + Send + 'static,
    ) -> ToolchainValue {
        let (label, location, future) = (self.target.label.clone(), self.target.location(), FutureToolchain::default());
        let makers: Vec<NodeId> = groups.iter().flatten().filter_map(Artifact::node).collect();
        let (to_provide, base_node, registry) = (future.clone(), base.node, &mut *self.registry.borrow_mut());
        let work = Work::expand(move |context, _| {
            let trees = groups.iter().map(|group| gather_fetched(group, context)).collect::<Result<_, _>>();
            let trees = trees.map_err(|problem| problem.about(&label).at(&location))?;
            Ok(Expanded::Then(Work::background(label.to_string(), move |background| {
                let built = build((*base.get()).clone(), trees, &background.world.store);
                to_provide.provide(built.map_err(|problem| problem.about(label).at(&location))?);
                Ok(Layer::default())
            })))
        });
        let node = registry.graph.add_with(work, Dependency::OrderOnly, makers);
        base_node.into_iter().for_each(|base| registry.graph.depend(node, Dependency::Input, base));
        registry.add_toolchain(future.made_by(node))
    }
}
