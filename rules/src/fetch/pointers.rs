//! Puts the data behind DVC and Git LFS pointers where the pointers say, to be fetched when it is opened.

use forge_cache::{Digest, Entry, Mode, Store};
use forge_engine::{
    Dependency, Expanded, Graph, GraphContext, Item, Layer, NodeId, Problem, Sources, View, ViewPath, Work,
};
use forge_toolchains::pointer::{self, LARGEST_POINTER, Pointer};
use forge_toolchains::{FetchContext, Observer};

use super::{ExternalSource, explain};
use crate::text_file;

#[derive(Clone)]
pub(crate) struct Pointers {
    pub external: ExternalSource,
    pub files: Vec<ViewPath>,
    pub sources: Sources,
    pub is_dvc: bool,
    pub remote: String,
}

impl Pointers {
    /// `makers` are the nodes that hold pointers which are no sources.
    pub fn add_to(self, graph: &mut Graph, makers: Vec<NodeId>) -> NodeId {
        let holder = graph.add_with(Work::Join, Dependency::Input, makers);
        let read = Work::expand(move |context, _| {
            let (layer, found) = self.read(context, holder).map_err(|problem| self.external.blame(problem))?;
            let external = self.external.clone();
            Ok(Expanded::Then(external.in_background(move |_, context, _| self.add_to_layer(context, layer, found))))
        });
        graph.add_with(read, Dependency::OrderOnly, [holder])
    }

    /// Gives the files that are data already, and each pointer with its file.
    fn read(&self, context: &GraphContext<'_>, holder: NodeId) -> Result<(Layer, Vec<(ViewPath, Pointer)>), Problem> {
        let (view, mut layer, mut found) =
            (context.view_after(Some(holder), self.sources.clone()), Layer::default(), Vec::new());
        for file in &self.files {
            let wrong = |why: String| Problem::input(format!("{} is no pointer: {why}", shown(file)));
            let Some(Item::File { size, mode }) = view.look_up(file)? else {
                return Err(wrong("it is no file".into()));
            };
            let bytes = (size <= LARGEST_POINTER).then(|| view.read(file)).transpose()?.flatten().unwrap_or_default();
            let pointers = match self.is_dvc {
                true => pointer::parse_dvc(&text_file::decode(&shown(file), bytes)?).map_err(wrong)?,
                false => pointer::parse_lfs(&String::from_utf8_lossy(&bytes)).map_err(wrong)?.into_iter().collect(),
            };
            if pointers.is_empty() {
                view.entry(file)?.into_iter().for_each(|entry| layer.insert(file, entry));
            }
            let is_executable = |pointer: &Pointer| if self.is_dvc { pointer.executable } else { mode.is_executable() };
            found.extend(
                pointers.into_iter().map(|it| (file.clone(), Pointer { executable: is_executable(&it), ..it })),
            );
        }
        Ok((layer, found))
    }

    fn add_to_layer(
        &self,
        context: &FetchContext<'_>,
        mut layer: Layer,
        found: Vec<(ViewPath, Pointer)>,
    ) -> Result<Layer, Problem> {
        for (file, pointer) in found {
            let (destination, name) =
                (pointer.path.as_ref().map_or(file.clone(), |path| file.join("..").join(path)), shown(&file));
            let members = match pointer.is_folder {
                true => context.members_of(&pointer, &name, &self.remote).map_err(explain)?,
                false => vec![Pointer { path: None, ..pointer }],
            };
            layer.insert(&destination, Entry::FOLDER);
            for member in members {
                let entry = Entry::File {
                    digest: self.digest_of(context, &member, &name)?,
                    mode: Mode::usual(member.executable),
                };
                layer.insert(&destination.join(member.path.unwrap_or_default()), entry);
            }
        }
        Ok(layer)
    }

    /// A file must have its size before it is opened, so one whose pointer has none is fetched now.
    fn digest_of(&self, context: &FetchContext<'_>, pointer: &Pointer, name: &str) -> Result<Digest, Problem> {
        let Some(size) = pointer.size else { return context.data_of(pointer, name, &self.remote).map_err(explain) };
        let (client, label, folder) =
            (self.external.fetcher.client.clone(), context.label.to_owned(), context.folder.clone());
        let (own, name, remote) = (pointer.clone(), name.to_owned(), self.remote.clone());
        Ok(context.store.add_lazy_blob(&pointer.hash, size, move |store: &Store| {
            let context = FetchContext {
                client: &client,
                store,
                observer: &SilentObserver,
                label: &label,
                folder: folder.clone(),
            };
            context.data_of(&own, &name, &remote).map_err(|error| match error {
                forge_toolchains::Error::Cache(error) => error,
                other => {
                    let Problem { message, hints, .. } = explain(other);
                    forge_cache::Error::LazyBlobUnavailable(message, hints.concat())
                }
            })
        }))
    }
}

fn shown(file: &ViewPath) -> String {
    file.under(ViewPath::sources()).map_or_else(|| file.to_string(), ToString::to_string)
}

/// The action that waits for the file is what shows as running.
struct SilentObserver;

impl Observer for SilentObserver {
    fn note(&self, _: String) {}

    fn warn(&self, _: String) {}

    fn progress(&self, _: &str, _: u64, _: Option<u64>) {}

    fn ended(&self, _: &str) {}

    fn wants_to_stop(&self) -> bool {
        false
    }
}
