//! `ctx.actions.build_image`: gathers what a Dockerfile needs, and has it built.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use forge_cache::Tree;
use forge_engine::{
    ActionView, Dependency, Event, Expanded, GraphContext, Info, Kind, Problem, Secrets, View, ViewPath, Work,
};
use forge_toolchains::{Build, ContextFilter, IGNORE_FILES, Source, Wish};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::NoneType;

use super::analysing;
use super::artifact::{Artifact, gather_fetched};
use super::images::{layer_with, reported};
use super::values::FileValue;
use crate::fetch::explain;
use crate::text_file;

/// A secret is in the variable with this start, so that a BUILD file gets only those that the user has meant for it.
const SECRET_PREFIX: &str = "FORGE_SECRET_";

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// Writes the image of a Dockerfile to the folder `output`, as an OCI layout.
    #[allow(clippy::too_many_arguments, reason = "they are the named arguments of a Starlark function")]
    fn _build_image<'v>(
        output: &FileValue,
        #[starlark(require = named)] dockerfile: &FileValue,
        #[starlark(require = named)] context: &FileValue,
        #[starlark(require = named, default = false)] whole_context: bool,
        #[starlark(require = named, default = SmallMap::new())] args: SmallMap<String, String>,
        #[starlark(require = named, default = SmallMap::new())] bases: SmallMap<String, &'v FileValue>,
        #[starlark(require = named, default = List::default())] secrets: List<String>,
        #[starlark(require = named, default = "")] target: &str,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<NoneType> {
        let analysing = analysing(eval)?;
        let is_a_name =
            |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if let Some(name) = args.keys().chain(bases.keys()).chain(&secrets.items).find(|name| !is_a_name(name)) {
            return Err(Problem::input(format!("`{name}` cannot be the name of an argument"))
                .hint("use letters, digits and `_`")
                .into());
        }
        let label = analysing.target.label.to_string();
        let (external, pin) = analysing.pin_source(Source::DockerfileToolchain { label: label.clone() });
        let artifact = |file: &FileValue| analysing.registry.borrow().artifact(file);
        let inputs = Inputs {
            dockerfile: artifact(dockerfile),
            context: artifact(context),
            bases: bases.into_iter().map(|(name, file)| (name, artifact(file))).collect(),
        };
        let mut build = Build {
            name: dockerfile.short_path.clone(),
            dockerfile: String::new(),
            context: Tree::default(),
            is_context_whole: whole_context,
            ignore_file: String::new(),
            arguments: args.into_iter().collect(),
            bases: BTreeMap::new(),
            target: target.to_owned(),
            secrets: secrets.items.into_iter().map(|name| (name.clone(), format!("{SECRET_PREFIX}{name}"))).collect(),
        };
        let files = [&inputs.dockerfile, &inputs.context].into_iter().chain(inputs.bases.values());
        let needs = Vec::from_iter(files.filter_map(Artifact::node).chain([pin]));
        let folder = ViewPath::new(&output.path);
        let info = Info { target: label, kind: "image".into(), name: dockerfile.short_path.clone() };
        let work = Work::expand(move |context, node| {
            inputs.add_to(&mut build, context).map_err(|problem| external.blame(problem))?;
            (context.events)(Event::Needed);
            Ok(Expanded::Then(external.with_its_pin(move |context, background, _, pin| {
                let secrets = Secrets::from(Vec::from_iter(build.secret_values().into_iter().map(BString::from)));
                let mask = |text: &[u8]| secrets.mask(text);
                let image =
                    reported(background, node, &info, |on_start| context.build_image(&build, pin, &mask, on_start))?;
                layer_with(&image, &folder, context.store)
            })))
        });
        let node = analysing.registry.borrow_mut().graph.add_with(work, Dependency::OrderOnly, needs);
        analysing.make(output, node)?;
        Ok(NoneType)
    }
}

struct Inputs {
    dockerfile: Artifact,
    context: Artifact,
    bases: BTreeMap<String, Artifact>,
}

impl Inputs {
    fn add_to(&self, build: &mut Build, graph: &GraphContext<'_>) -> Result<(), Problem> {
        let text = self.dockerfile.view(graph).read(&self.dockerfile.path)?;
        let text =
            text.ok_or_else(|| Problem::input(format!("{} is no file", build.name)).hint("check `dockerfile`"))?;
        build.dockerfile = text_file::decode(&build.name, text)?;
        for (name, layout) in &self.bases {
            let store = &graph.world.store;
            let files = gather_fetched(std::slice::from_ref(layout), graph)?;
            let layout =
                forge_toolchains::PackedImage::from_files(store, &files, name).and_then(|image| image.to_layout(store));
            build.bases.insert(name.clone(), layout.map_err(explain)?);
        }

        if self.context.is_file(graph)? {
            return Err(Problem::input("its `context` is a file").hint("name the folder that `COPY` starts from"));
        }
        let view = self.context.view(graph);
        let top = view.resolve(&self.context.path)?.unwrap_or_else(|| self.context.path.clone());
        build.ignore_file = self.ignore_file(&view, &top)?;
        if !build.is_context_whole {
            let filter = ContextFilter::new(Some(&build.dockerfile), &build.ignore_file).map_err(explain)?;
            if let Some(files) = select(&view, &top, &filter)? {
                build.context = files;
                return Ok(());
            }
        }
        build.is_context_whole = true;
        build.context =
            select(&view, &top, &ContextFilter::new(None, &build.ignore_file).map_err(explain)?)?.unwrap_or_default();
        Ok(())
    }

    /// The text of the file that says what to leave out of the context. One that is named after the Dockerfile comes first.
    fn ignore_file(&self, view: &ActionView, top: &ViewPath) -> Result<String, Problem> {
        let own =
            IGNORE_FILES.map(|ending| ViewPath::new([self.dockerfile.path.as_bytes(), ending.as_bytes()].concat()));
        for path in own.into_iter().chain(IGNORE_FILES.map(|name| top.join(name))) {
            if let Some(text) = view.read(&path)? {
                return Ok(text.to_str_lossy().trim_start_matches('\u{feff}').to_owned());
            }
        }
        Ok(String::new())
    }
}

/// The entries under `top` that `filter` wants. `None` if it turns out to want the whole context.
fn select(view: &ActionView, top: &ViewPath, filter: &ContextFilter) -> Result<Option<Tree>, Problem> {
    let mut files = Tree::default();
    let mut folders = vec![top.clone()];
    while let Some(folder) = folders.pop() {
        for (name, kind) in view.list(&folder)? {
            let path = folder.join(name);
            let relative = path.under(top).unwrap_or_default();
            match filter.wish_for(relative, kind == Kind::Link) {
                Wish::Nothing => continue,
                Wish::WholeContext => return Ok(None),
                Wish::LookInside => {}
                Wish::Entry => {
                    if let Some(entry) = view.entry(&path)? {
                        files.insert(relative, entry);
                    }
                }
            }
            if kind == Kind::Folder {
                folders.push(path);
            }
        }
    }
    Ok(Some(files))
}
