//! The functions of `ctx.actions` that make container images and push them. Between targets, an image is an OCI layout.

use std::collections::BTreeMap;
use std::time::Instant;

use forge_cache::{Store, Tree};
use forge_engine::{
    Background, Dependency, Event, Expanded, Finished, Info, Layer, NodeId, Problem, Push, SideEffect, Toolchain,
    ViewPath, Work,
};
use forge_toolchains::{Composition, Error, ImageSettings, PackedImage, check_destination};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::Value;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::{NoneOr, NoneType};

use super::analysing;
use super::artifact::{Artifact, gather_fetched};
use super::values::{FileValue, StepValue, ToolchainValue};
use crate::fetch::explain;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// Writes a registry's image to the folder `output`, with its own layers.
    fn _fetch_image<'v>(
        output: &FileValue,
        source: Value<'v>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<NoneType> {
        let context = analysing(eval)?;
        let (external, pin) = context.pin(source)?;
        let folder = ViewPath::new(&output.path);
        let node = external.fetch(&mut context.registry.borrow_mut().graph, pin, move |context, source, files| {
            layer_with(&context.packed_image(source, files)?, &folder, context.store)
        });
        context.make(output, node)?;
        Ok(NoneType)
    }

    /// Writes the image of the toolchain `with_layers` to the folder `output`. That is `toolchain` with the `added` layers. `base`
    /// is the image that those have started from, if any, with its own toolchain.
    #[allow(clippy::too_many_arguments, reason = "they are the named arguments of a Starlark function")]
    fn _compose_image<'v>(
        output: &FileValue,
        #[starlark(require = named)] base: NoneOr<(&'v FileValue, &'v ToolchainValue)>,
        #[starlark(require = named)] toolchain: NoneOr<&'v ToolchainValue>,
        #[starlark(require = named)] with_layers: NoneOr<&'v ToolchainValue>,
        #[starlark(require = named, default = List::default())] added: List<(List<&'v FileValue>, NoneOr<String>)>,
        #[starlark(require = named, default = NoneOr::None)] entrypoint: NoneOr<List<String>>,
        #[starlark(require = named, default = SmallMap::new())] labels: SmallMap<String, String>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<NoneType> {
        let context = analysing(eval)?;
        let registry = context.registry.borrow();
        let base =
            base.into_option().map(|(file, root)| (registry.artifact(file), registry.toolchain(NoneOr::Other(root))));
        let toolchain = registry.toolchain(toolchain);
        let with_layers = registry.toolchain(with_layers);
        let artifacts = |files: &[&FileValue]| Vec::from_iter(files.iter().map(|file| registry.artifact(file)));
        let (added, prefixes): (Vec<_>, Vec<_>) =
            added.items.into_iter().map(|(files, prefix)| (artifacts(&files.items), prefix.into_option())).unzip();
        drop(registry);

        let mut needs = Vec::from_iter(
            added.iter().flatten().filter_map(Artifact::node).chain(toolchain.node).chain(with_layers.node),
        );
        needs.extend(base.iter().flat_map(|(layout, unpacked)| layout.node().into_iter().chain(unpacked.node)));
        let entrypoint = entrypoint.into_option().map(|words| words.items);
        let labels = BTreeMap::from_iter(labels);
        let folder = ViewPath::new(&output.path);
        let location = context.target.location();
        let info = Info { target: context.target.label.to_string(), kind: "image".into(), name: "layers".into() };
        let work = Work::expand(move |context, node| {
            let layout =
                base.as_ref().map(|(layout, _)| gather_fetched(std::slice::from_ref(layout), context)).transpose()?;
            let added = added.iter().map(|files| gather_fetched(files, context)).collect::<Result<Vec<Tree>, _>>()?;
            let added = Vec::from_iter(added.into_iter().zip(prefixes));
            (context.events)(Event::Needed);
            Ok(Expanded::Then(Work::background(info.to_string(), move |background| {
                let store = &background.world.store;
                let compose = || {
                    let mut settings = ImageSettings { entrypoint, labels, ..ImageSettings::default() };
                    let unpacked = base.map(|(_, unpacked)| unpacked.get()).unwrap_or_default();
                    settings.variables = changed_variables(&unpacked, &with_layers.get())?;
                    let base = layout
                        .map(|layout| PackedImage::from_files(store, &layout, "its base"))
                        .transpose()
                        .map_err(explain)?;
                    let (Some(toolchain), Some(with_layers)) = (toolchain.get().root, with_layers.get().root) else {
                        return Err(Problem::input("the machine's own toolchain cannot be an image")
                            .hint("start from a `debian_toolchain`, an `oci_toolchain` or a `dockerfile_toolchain`"));
                    };
                    let composition =
                        Composition { base: base.zip(unpacked.root), toolchain, with_layers, added, settings };
                    let image = reported(background, node, &info, |on_start| composition.pack(store, on_start));
                    image.and_then(|image| layer_with(&image, &folder, store)).map_err(explain)
                };
                compose().map_err(|problem| problem.about(&info.target).at(&location))
            })))
        });
        let node = context.registry.borrow_mut().graph.add_with(work, Dependency::OrderOnly, needs);
        context.make(output, node)?;
        Ok(NoneType)
    }

    /// Gives a handle, as `command` does.
    fn _push_image<'v>(
        image: &'v FileValue,
        #[starlark(require = named)] repository: String,
        #[starlark(require = named)] tags: List<String>,
        #[starlark(require = named)] needs: List<&'v FileValue>,
        #[starlark(require = named)] tests: SmallMap<String, &'v StepValue>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<u32> {
        check_destination(&repository, &tags.items).map_err(explain)?;
        let push = Push { layout: Tree::default(), repository, tags: tags.items };
        let needs = [needs.items.as_slice(), &[image]].concat();
        Ok(analysing(eval)?.add_command(SideEffect::Push(push), &[image], SmallMap::new(), &needs, tests)?)
    }
}

pub(super) fn layer_with(image: &PackedImage, folder: &ViewPath, store: &Store) -> Result<Layer, Error> {
    Ok(Layer::placing(&image.to_layout(store)?, folder))
}

/// Shows `work` to the user as an action. It calls the function that it is given unless it finds its result in a cache.
pub(super) fn reported<T>(
    background: &Background<'_>,
    node: NodeId,
    info: &Info,
    work: impl FnOnce(&mut dyn FnMut()) -> Result<T, Error>,
) -> Result<T, Error> {
    let mut started = None;
    let result = work(&mut || {
        started = Some(Instant::now());
        (background.events)(Event::Started { id: node.index(), info: info.clone() });
    })?;
    let seconds = started.map(|started| started.elapsed().as_secs_f64());
    (background.events)(Event::Finished(Finished::quietly(node.index(), info.clone(), seconds)));
    Ok(result)
}

/// The variables that `with_layers` has otherwise than its `base`, with `None` for one that it unsets.
fn changed_variables(base: &Toolchain, with_layers: &Toolchain) -> Result<BTreeMap<String, Option<String>>, Problem> {
    let mut changed = BTreeMap::new();
    for (name, value) in &with_layers.environment {
        if value.contains("/forge/out/") {
            return Err(Problem::input(format!(
                "its {name} leads to files that only the sandbox has, as `pip_packages` makes them"
            ))
            .hint("put those wheels or files in the image's `layers`"));
        }
        if base.environment.get(name) != Some(value) {
            changed.insert(name.clone(), with_layers.variable(name).map(str::to_owned));
        }
    }
    Ok(changed)
}
