//! `ctx.actions.archive`.

use std::time::Instant;

use forge_cache::{Entry, Mode, Tree};
use forge_engine::{Dependency, Event, Expanded, Finished, Info, Layer, Problem, ViewPath, Work};
use forge_toolchains::{Packing, pack};
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::NoneType;

use super::analysing;
use super::artifact::{Artifact, gather};
use super::values::FileValue;
use crate::label::is_plain_path;

/// Raise it when the same tree gives other bytes.
const VERSION: u32 = 1;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// Packs files as they would lie in `forge-out`. The output's name says how: `.tar.zst` or `.tar.gz`.
    fn _archive(
        output: &FileValue,
        files: List<&FileValue>,
        #[starlark(require = named, default = "")] strip_prefix: &str,
        #[starlark(require = named, default = "")] prefix: &str,
        eval: &mut Evaluator,
    ) -> anyhow::Result<NoneType> {
        let (context, [strip_prefix, prefix]) =
            (analysing(eval)?, [strip_prefix, prefix].map(|it| it.trim_end_matches('/').to_owned()));
        if let Some(wrong) = [&strip_prefix, &prefix].into_iter().find(|it| !it.is_empty() && !is_plain_path(it)) {
            return Err(Problem::input(format!("`{wrong}` cannot be a prefix"))
                .hint("it is a relative path with no `..`")
                .into());
        }
        let packing = if output.path.ends_with("gz") { Packing::Gzip } else { Packing::Zstd };
        let artifacts = Vec::from_iter(files.items.iter().map(|file| context.registry.borrow().artifact(file)));
        let (path, makers) = (ViewPath::new(&output.path), Vec::from_iter(artifacts.iter().filter_map(Artifact::node)));
        let info =
            Info { target: context.target.label.to_string(), kind: "archive".into(), name: path.name().to_string() };
        let work = Work::expand(move |context, node| {
            let tree = gather(&artifacts, context).and_then(|tree| moved(&tree, &strip_prefix, &prefix));
            let tree = tree.map_err(|problem| problem.about(&info.target))?;
            (context.events)(Event::Needed);
            Ok(Expanded::Then(Work::background(info.to_string(), move |background| {
                let (store, mut seconds, mut layer) = (&background.world.store, None, Layer::default());
                let digest = store.remember_everywhere(&("archive", VERSION, packing, &tree), || {
                    (background.events)(Event::Started { id: node.index(), info: info.clone() });
                    let started = Instant::now();
                    store.fetch_blobs(&Vec::from_iter(tree.blobs().copied()))?;
                    pack(&tree, packing, store).inspect(|_| seconds = Some(started.elapsed().as_secs_f64()))
                })?;
                (background.events)(Event::Finished(Finished::quietly(node.index(), info, seconds)));
                layer.insert(&path, Entry::File { digest, mode: Mode::FILE });
                Ok(layer)
            })))
        });
        let node = context.registry.borrow_mut().graph.add_with(work, Dependency::OrderOnly, makers);
        context.make(output, node)?;
        Ok(NoneType)
    }
}

fn moved(tree: &Tree, from: &str, to: &str) -> Result<Tree, Problem> {
    if !from.is_empty() && !tree.get(from.as_bytes()).is_some_and(Entry::is_folder) {
        return Err(Problem::input(format!("its files have no folder `{from}`")).hint("check `strip_prefix`"));
    }
    let (mut moved, top) = (Tree::default(), ViewPath::new(from));
    for (path, entry) in tree.iter() {
        let path = ViewPath::new(path);
        let inside = path.under(&top).map_or(&path.as_bytes()[1..], |inside| inside);
        if !inside.is_empty() {
            moved.insert(&ViewPath::new(to).join(inside).as_bytes()[1..], entry.clone());
        }
    }
    Ok(moved)
}
