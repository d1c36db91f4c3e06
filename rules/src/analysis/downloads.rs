//! Answers the downloads of CMake's `FetchContent` and `ExternalProject` with pinned sources.
//!
//! Both modules write a script for each download, from templates in CMake's own folder. A project's actions see other
//! templates there, whose scripts copy from `/forge/downloads`. Only the transport changes: CMake still unpacks and
//! patches as the project says, in the project's own folders, and so does any project that it configures in turn.

use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::{Entry, Key, Mode, Store};
use forge_engine::{
    Action, Blame, Dependency, Expanded, FutureToolchain, GraphContext, Layer, NodeId, Problem, Show, Sources,
    ViewPath, Work, is_about_git,
};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::NoneType;

use super::analysing;
use super::artifact::{Artifact, gather_loose};
use super::values::FileValue;

const FOLDER: &str = "/forge/downloads";
const FUNCTIONS: &str = include_str!("../prelude/downloads.cmake");

/// The templates that are replaced. `forge init` reads the `set` lines of the scripts, to learn what to pin.
const TEMPLATES: [(&str, &str); 3] = [
    (
        "download.cmake.in",
        "set(forge_urls [======[@REMOTE@]======])
set(forge_file [======[@LOCAL@]======])
set(forge_algorithm [======[@ALGO@]======])
set(forge_hash [======[@EXPECT_VALUE@]======])
include(/forge/downloads/functions.cmake)
forge_download()
",
    ),
    (
        "gitclone.cmake.in",
        "set(forge_remote [======[@git_repository@]======])
set(forge_tag [======[@git_tag@]======])
set(forge_has_submodules [======[@init_submodules@]======])
set(forge_submodules [======[@git_submodules@]======])
set(forge_folder [======[@source_dir@]======])
include(/forge/downloads/functions.cmake)
forge_clone()
",
    ),
    ("gitupdate.cmake.in", "# A pinned repository has no updates.\n"),
];

const FINDER: &str = "/forge/build/find.cmake";
const FOUND: &str = "/forge/build/root";

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// In the target's later actions, CMake gets these files in place of what it would download from each address.
    fn _serve_downloads(pinned: SmallMap<String, List<&FileValue>>, eval: &mut Evaluator) -> anyhow::Result<NoneType> {
        let context = analysing(eval)?;
        let registry = &mut *context.registry.borrow_mut();
        let template = &mut *context.template.borrow_mut();
        let mut downloads = Vec::new();
        for (address, files) in pinned {
            downloads.push((address, Vec::from_iter(files.items.iter().map(|file| registry.artifact(file)))));
        }

        let finder = registry.graph.add(Work::Run(Arc::new(find_cmake(template))));
        let mut producers = vec![finder];
        for (_, files) in &downloads {
            producers.extend(files.iter().filter_map(Artifact::node));
        }
        let base = template.toolchain.clone();
        let base_node = base.node;
        let future = FutureToolchain::default();
        let to_provide = future.clone();
        let label = context.target.label.to_string();
        let serve = Work::expand(move |context, _| {
            let mut layer = place_downloads(context, &downloads)?;
            let replaced = replace_templates(context, finder, &base, &to_provide, &mut layer);
            replaced.map_err(|problem| problem.about(&label))?;
            Ok(Expanded::Layer { name: label, layer })
        });
        let node = registry.graph.add_with(serve, Dependency::OrderOnly, producers);
        if let Some(base_node) = base_node {
            registry.graph.depend(node, Dependency::Input, base_node);
        }
        template.toolchain = future.made_by(node);
        Ok(NoneType)
    }
}

/// An action that writes where CMake's own folder is. Only CMake knows, since `cmake` may be a script that starts it.
fn find_cmake(template: &Action) -> Action {
    let mut action = template.clone();
    action.info.kind = "find".into();
    action.info.name = "CMake's modules".into();
    action.arguments = vec!["cmake".into(), "-P".into(), FINDER.into()];
    action.files = vec![(ViewPath::new(FINDER), format!("file(WRITE {FOUND} \"${{CMAKE_ROOT}}\")").into())];
    action.show = Show::Never;
    action
}

/// Each download goes under a hash of its address, beside a file that holds the address.
fn place_downloads(context: &GraphContext<'_>, downloads: &[(String, Vec<Artifact>)]) -> Result<Layer, Problem> {
    let store = &context.world.store;
    let folder = ViewPath::new(FOLDER);
    let mut layer = Layer::default();
    layer.insert(&folder.join("functions.cmake"), text_file(store, FUNCTIONS)?);
    for (address, files) in downloads {
        let own_folder = folder.join(format!("{:.16}", Key::of(address).to_string()));
        layer.insert(&own_folder.join("address"), text_file(store, address)?);
        let content = own_folder.join("content");
        let is_one_file = matches!(&files[..], [only] if only.is_file(context)?);
        layer.insert(&content, Entry::FOLDER);
        for (path, entry) in gather_loose(files, context)?.iter() {
            layer.insert(&if is_one_file { content.clone() } else { content.join(path) }, entry.clone());
        }
        // No listing of the sources shows a `.git`, so gathering has passed over those.
        for file in files {
            let Some(fetched) = file.node().and_then(|node| context.layer(node)) else { continue };
            for (path, entry) in fetched.written.iter() {
                let path = ViewPath::forge().join(path);
                if let Some(inside) = path.under(&file.path)
                    && is_about_git(&path)
                {
                    layer.insert(&content.join(inside), entry.clone());
                }
            }
        }
    }
    Ok(layer)
}

/// Adds the templates to `layer`, and provides `result`: the toolchain `base`, with links to them.
fn replace_templates(
    context: &GraphContext<'_>,
    finder: NodeId,
    base: &FutureToolchain,
    result: &FutureToolchain,
    layer: &mut Layer,
) -> Result<(), Problem> {
    let store = &context.world.store;
    let view = context.view_after(Some(finder), Sources::Workspace).in_toolchain(base);
    let cmake_root = ViewPath::new(view.read(&ViewPath::new(FOUND))?.unwrap_or_default().trim());
    let mut toolchain = (*base.get()).clone();
    for (name, text) in TEMPLATES {
        let Some(original) = view.resolve(&cmake_root.join("Modules/ExternalProject").join(name))? else {
            return Err(Problem::new(Blame::Machine, format!("the CMake of {cmake_root} cannot take `downloads`"))
                .hint("use CMake 3.23 or later"));
        };
        if original.under_forge().is_some() {
            layer.insert(&original, text_file(store, text)?);
        } else {
            let replacement = ViewPath::new(FOLDER).join(name);
            layer.insert(&replacement, text_file(store, text)?);
            toolchain.link(original, replacement, store)?;
        }
    }
    result.provide(toolchain);
    Ok(())
}

fn text_file(store: &Store, text: &str) -> Result<Entry, Problem> {
    Ok(Entry::File { digest: store.add_bytes(text.as_bytes())?, mode: Mode::FILE })
}
