//! The functions of `ctx.actions` that bring in sources from outside the workspace.

use forge_cache::{Entry, Mode};
use forge_engine::{Layer, NodeId, Problem, ViewPath};
use forge_toolchains::{Source, Trim};
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::Value;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::NoneOr;

use super::artifact::{Artifact, Origin, only_sources};
use super::values::{FileValue, ToolchainValue};
use super::{Analysing, analysing};
use crate::fetch::{ExternalSource, Pointers};

/// The name of a download that is not unpacked.
const DOWNLOADED_FILE: &str = "file";

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// The folder of a source, which appears in the workspace at the target's label.
    /// Without `unpack` it is the downloaded file itself, in that folder.
    fn _fetch<'v>(
        source: Value<'v>,
        #[starlark(require = named, default = NoneOr::None)] strip_prefix: NoneOr<String>,
        #[starlark(require = named, default = List::default())] exclude: List<String>,
        #[starlark(require = named, default = true)] unpack: bool,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<FileValue> {
        let context = analysing(eval)?;
        let (external, pin) = context.pin(source)?;
        if !unpack {
            return Ok(context.fetch_file(&external, pin));
        }
        Ok(context.fetch_folder(
            &external,
            pin,
            Trim { strip_prefix: strip_prefix.into_option(), exclude: exclude.items },
        ))
    }

    /// The data behind pointers, each at its pointer's path, without any `.dvc`.
    fn _fetch_pointed(
        files: List<&FileValue>,
        is_dvc: bool,
        remote: String,
        eval: &mut Evaluator,
    ) -> anyhow::Result<Vec<FileValue>> {
        let context = analysing(eval)?;
        let registry = &mut *context.registry.borrow_mut();
        let artifacts = Vec::from_iter(files.items.iter().map(|file| registry.artifact(file)));
        let (paths, sources) = (artifacts.iter().map(|it| it.path.clone()).collect(), only_sources(&artifacts));
        let pointers = Pointers { external: context.external(), files: paths, sources, is_dvc, remote };
        let node = pointers.add_to(&mut registry.graph, artifacts.iter().filter_map(Artifact::node).collect());
        let bare = |path: &str| path.strip_suffix(if is_dvc { ".dvc" } else { "" }).unwrap_or(path).to_owned();
        let data = files.items.iter().zip(artifacts).map(|(file, Artifact { root, .. })| {
            let artifact = Artifact::new(ViewPath::new(bare(&file.path)), Origin::Made(node), root);
            // So a test that names it neither links to it nor copies it to `forge-out`.
            FileValue { is_source: true, ..registry.add(artifact, bare(&file.short_path)) }
        });
        Ok(data.collect())
    }

    /// A folder of the wheels that meet `requirements` in a toolchain.
    fn _fetch_wheels(
        requirements: List<String>,
        toolchain: NoneOr<&ToolchainValue>,
        eval: &mut Evaluator,
    ) -> anyhow::Result<FileValue> {
        let context = analysing(eval)?;
        let (external, template) = (context.external(), context.template_in(toolchain));
        let pin = external.pin_wheels(&mut context.registry.borrow_mut().graph, requirements.items, template);
        context.registry.borrow_mut().pins.push((context.target.label.clone(), pin));
        Ok(context.fetch_folder(&external, pin, Trim::default()))
    }
}

impl Analysing<'_> {
    fn external(&self) -> ExternalSource {
        ExternalSource::new(self.fetcher, &self.target.label, self.target.location())
    }

    /// `source` is a dict with the fields of a pin in the lock file.
    pub(super) fn pin(&self, source: Value<'_>) -> anyhow::Result<(ExternalSource, NodeId)> {
        let source: Source = serde_json::from_str(&source.to_json()?)
            .map_err(|error| Problem::input(format!("{} is no source: {error}", source.to_repr())))?;
        Ok(self.pin_source(source))
    }

    pub(super) fn pin_source(&self, source: Source) -> (ExternalSource, NodeId) {
        let external = self.external();
        let registry = &mut *self.registry.borrow_mut();
        let pin = external.pin(&mut registry.graph, source);
        registry.pins.push((self.target.label.clone(), pin));
        (external, pin)
    }

    fn fetch_file(&self, external: &ExternalSource, pin: NodeId) -> FileValue {
        let registry = &mut *self.registry.borrow_mut();
        let folder = ViewPath::sources().join(self.target.label.path());
        let file = folder.join(DOWNLOADED_FILE);
        let destination = file.clone();
        let node = external.fetch(&mut registry.graph, pin, move |context, source, files| {
            let mut layer = Layer::default();
            layer.insert(&destination, Entry::File { digest: context.file(source, files)?, mode: Mode::FILE });
            Ok(layer)
        });
        let short_path = file.relative_to(&ViewPath::sources()).to_string();
        registry.add(Artifact::new(file, Origin::Made(node), folder), short_path)
    }

    fn fetch_folder(&self, external: &ExternalSource, pin: NodeId, trim: Trim) -> FileValue {
        let (registry, short_path) = (&mut *self.registry.borrow_mut(), self.target.label.path());
        let folder = ViewPath::sources().join(&short_path);
        let destination = folder.clone();
        let node = external.fetch(&mut registry.graph, pin, move |context, source, files| {
            Ok(Layer::placing(&trim.apply(source, &context.tree(source, files)?)?, &destination))
        });
        registry.add(Artifact::new(folder.clone(), Origin::Made(node), folder), short_path)
    }
}
