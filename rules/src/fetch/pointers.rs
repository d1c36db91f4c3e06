//! Puts the data behind DVC and Git LFS pointers where the pointers say, to be fetched when it is opened.

use forge_cache::{Digest, Entry, Store};
use forge_engine::{Expanded, Expansion, Graph, Item, Layer, Link, NodeId, Problem, Sources, View, ViewPath, Work};
use forge_toolchains::pointer::{self, LARGEST_POINTER, Pointer};
use forge_toolchains::{Observer, Outside};

use super::{Wanted, explain};
use crate::text_file;

#[derive(Clone)]
pub(crate) struct Pointers {
    pub wanted: Wanted,
    pub files: Vec<ViewPath>,
    pub sources: Sources,
    pub is_dvc: bool,
    pub remote: String,
}

impl Pointers {
    /// `makers` are the nodes that hold pointers which are no sources.
    pub fn add_to(self, graph: &mut Graph, makers: Vec<NodeId>) -> NodeId {
        let holder = graph.add_with(Work::Join, Link::Sees, makers);
        let read = Work::expand(move |context, _| {
            let (layer, found) = self.read(context, holder).map_err(|problem| self.wanted.blame(problem))?;
            let wanted = self.wanted.clone();
            Ok(Expanded::Then(wanted.in_background(move |_, outside| self.place(outside, layer, found))))
        });
        graph.add_with(read, Link::After, [holder])
    }

    /// Gives the files that are data already, and each pointer with its file.
    fn read(&self, context: &Expansion<'_>, holder: NodeId) -> Result<(Layer, Vec<(ViewPath, Pointer)>), Problem> {
        let (view, mut layer, mut found) =
            (context.view_after(Some(holder), self.sources.clone()), Layer::default(), Vec::new());
        for file in &self.files {
            let wrong = |why: String| Problem::input(format!("{} is no pointer: {why}", shown(file)));
            let Some(Item::File { size, executable, .. }) = view.look_up(file)? else {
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
            let is_executable = |pointer: &Pointer| if self.is_dvc { pointer.executable } else { executable };
            found.extend(
                pointers.into_iter().map(|it| (file.clone(), Pointer { executable: is_executable(&it), ..it })),
            );
        }
        Ok((layer, found))
    }

    fn place(
        &self,
        outside: &Outside<'_>,
        mut layer: Layer,
        found: Vec<(ViewPath, Pointer)>,
    ) -> Result<Layer, Problem> {
        for (file, pointer) in found {
            let (place, name) =
                (pointer.path.as_ref().map_or(file.clone(), |path| file.join("..").join(path)), shown(&file));
            let members = match pointer.is_folder {
                true => outside.members_of(&pointer, &name, &self.remote).map_err(explain)?,
                false => vec![Pointer { path: None, ..pointer }],
            };
            layer.insert(&place, Entry::Folder);
            for member in members {
                let entry =
                    Entry::File { digest: self.digest_of(outside, &member, &name)?, executable: member.executable };
                layer.insert(&place.join(member.path.unwrap_or_default()), entry);
            }
        }
        Ok(layer)
    }

    /// A file must have its size before it is opened, so one whose pointer has none is fetched now.
    fn digest_of(&self, outside: &Outside<'_>, pointer: &Pointer, name: &str) -> Result<Digest, Problem> {
        let Some(size) = pointer.size else { return outside.data_of(pointer, name, &self.remote).map_err(explain) };
        let (client, label, folder) =
            (self.wanted.fetcher.client.clone(), outside.label.to_owned(), outside.folder.clone());
        let (own, name, remote) = (pointer.clone(), name.to_owned(), self.remote.clone());
        Ok(outside.store.promise(&pointer.hash, size, move |store: &Store| {
            let outside = Outside { client: &client, store, observer: &Unseen, label: &label, folder: folder.clone() };
            outside.data_of(&own, &name, &remote).map_err(|error| match error {
                forge_toolchains::Error::Cache(error) => error,
                other => {
                    let Problem { message, hints, .. } = explain(other);
                    forge_cache::Error::BrokenPromise(message, hints.concat())
                }
            })
        }))
    }
}

fn shown(file: &ViewPath) -> String {
    file.under(ViewPath::sources()).map_or_else(|| file.to_string(), ToString::to_string)
}

/// The action that waits for the file is what shows as running.
struct Unseen;

impl Observer for Unseen {
    fn note(&self, _: String) {}

    fn warn(&self, _: String) {}

    fn progress(&self, _: &str, _: u64, _: Option<u64>) {}

    fn ended(&self, _: &str) {}

    fn wants_to_stop(&self) -> bool {
        false
    }
}
