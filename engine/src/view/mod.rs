//! An action's view: the toolchain, its part of the workspace, and the layers of its ancestors on top.

mod host;
mod loader_cache;
mod pinned;
mod read_ahead;
mod shipment;
mod sources;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use fixedbitset::FixedBitSet;
use forge_cache::{Digest, Entry, FIXED_TIME, Key, open_unchanged};
use forge_sandbox::{Ask, Content, Error, Item, Kind, Question, View, ViewPath};
use parking_lot::Mutex;
use serde::Serialize;

pub(crate) use self::host::made_up as made_up_in_etc;
use self::read_ahead::{FetchTime, Fetches};
pub(crate) use self::shipment::{Packed, Shipment};
use crate::disk::{Seen, follow_links};
use crate::world::Machine;
use crate::{FutureToolchain, Sources, Toolchain, World};

pub struct ActionView {
    pub(crate) world: Arc<World>,
    pub(crate) machine: Arc<Machine>,
    pub(crate) toolchain: Arc<Toolchain>,
    network: bool,
    visible: Arc<FixedBitSet>,
    sources: Sources,
    opened: Mutex<Vec<Arc<Seen>>>,
    fetches: Mutex<Fetches>,
    fetch_time: Mutex<FetchTime>,
}

/// What is at a path, and where its content comes from.
enum Found {
    Folder,
    Link(BString),
    Blob { digest: Digest, executable: bool, rivals: Option<(String, String)> },
    Disk(Arc<Seen>),
    MadeUp(String),
}

impl Found {
    fn kind(&self) -> Kind {
        match self {
            Self::Folder => Kind::Folder,
            Self::Link(_) => Kind::Link,
            _ => Kind::File,
        }
    }
}

impl From<Arc<Seen>> for Found {
    fn from(seen: Arc<Seen>) -> Self {
        match &seen.link {
            Some(target) => Self::Link(target.clone()),
            None if seen.signature.is_folder() => Self::Folder,
            None => Self::Disk(seen),
        }
    }
}

/// What a key holds for one question.
#[derive(Serialize)]
pub(crate) enum Answer {
    Absent,
    Folder { listing: Option<Key> },
    Link(BString),
    File { executable: bool, size: Option<u64>, content: Option<Digest> },
    LoaderCache(Key),
    Lent(Option<Key>),
}

impl ActionView {
    pub(crate) fn new(world: &Arc<World>, visible: Arc<FixedBitSet>, sources: Sources, network: bool) -> Self {
        Self {
            world: world.clone(),
            machine: world.machine(),
            toolchain: Arc::default(),
            network,
            visible,
            sources,
            opened: Mutex::default(),
            fetches: Mutex::default(),
            fetch_time: Mutex::default(),
        }
    }

    /// The toolchain's node must be done.
    pub fn in_toolchain(self, toolchain: &FutureToolchain) -> Self {
        Self { toolchain: toolchain.get(), ..self }
    }

    /// All that decides the answers outside `/forge`, on one disk.
    pub(crate) fn surroundings(&self) -> Key {
        let Toolchain { root, host_paths, links, .. } = &*self.toolchain;
        Key::of(&(self.network, root, host_paths, links))
    }

    /// `path` with no link above it, as far as its folders exist.
    pub fn place_of(&self, path: &ViewPath) -> Result<ViewPath, Error> {
        for folder in std::iter::successors(path.parent(), ViewPath::parent) {
            if let Some(resolved) = self.resolve(&folder)? {
                return Ok(resolved.join(path.under(&folder).unwrap_or_default()));
            }
        }
        Ok(path.clone())
    }

    /// Where `path` leads, through every link, if it leads anywhere.
    pub fn resolve(&self, path: &ViewPath) -> Result<Option<ViewPath>, Error> {
        // There nothing is found under a link, so most paths need no walk.
        if path.under_forge().is_some() && matches!(self.find(path), Ok(Some(Found::Disk(_) | Found::Blob { .. }))) {
            return Ok(Some(path.clone()));
        }
        follow_links(path, |path| {
            Ok(self.find(path)?.map(|found| if let Found::Link(target) = found { Some(target) } else { None }))
        })
    }

    pub fn read(&self, path: &ViewPath) -> Result<Option<Vec<u8>>, Error> {
        let Some(path) = self.resolve(path)? else { return Ok(None) };
        Ok(match self.find_to_open(&path)? {
            Some(Found::Blob { digest, .. }) => Some(self.world.store.read_blob(&digest)?),
            Some(Found::Disk(file)) => Some(self.machine.disk.read(&file)?),
            Some(Found::MadeUp(text)) => Some(text.into_bytes()),
            _ => None,
        })
    }

    /// What is at `path`, with its content in the store.
    pub fn entry(&self, path: &ViewPath) -> Result<Option<Entry>, Error> {
        let (store, disk) = (&self.world.store, &self.machine.disk);
        let Some(found) = self.find_to_open(path)? else { return Ok(None) };
        Ok(Some(match found {
            Found::Folder => Entry::Folder,
            Found::Link(target) => Entry::Link(target),
            Found::Blob { digest, executable, .. } => Entry::File { digest, executable },
            Found::MadeUp(text) => Entry::File { digest: store.add_bytes(text.as_bytes())?, executable: false },
            Found::Disk(file) => {
                let digest = disk.digest(&file)?;
                if store.check_blob(&digest).is_err() {
                    store.add_reader(open_unchanged(file.path.as_path(), &file.signature)?)?;
                    file.check_unchanged()?;
                }
                Entry::File { digest, executable: file.signature.is_executable() }
            }
        }))
    }

    pub(crate) fn answer(&self, question: &Question) -> Result<Answer, Error> {
        let Question { path, ask } = question;
        if *ask == Ask::Everything {
            return Ok(Answer::Lent(self.state_of_lent(path)?));
        }
        let in_full = *ask == Ask::Content;
        let Some(found) = (if in_full { self.find_to_open(path)? } else { self.find(path)? }) else {
            return Ok(Answer::Absent);
        };
        let file =
            |executable, size, content| Answer::File { executable, size: (*ask >= Ask::Size).then_some(size), content };
        Ok(match found {
            Found::Folder => {
                Answer::Folder { listing: in_full.then(|| self.list(path)).transpose()?.as_ref().map(Key::of) }
            }
            Found::Link(target) => Answer::Link(target),
            Found::Blob { digest, executable, .. } => file(executable, digest.size, in_full.then_some(digest)),
            Found::MadeUp(text) => {
                file(false, text.len() as u64, in_full.then(|| self.world.store.function.digest(text.as_bytes())))
            }
            Found::Disk(seen) if path.as_bytes() == loader_cache::PATH => {
                Answer::LoaderCache(loader_cache::key(&self.machine.disk.read(&seen)?))
            }
            Found::Disk(seen) => {
                let content = in_full.then(|| self.machine.disk.digest(&seen)).transpose()?;
                file(seen.signature.is_executable(), seen.signature.size, content)
            }
        })
    }

    /// Fails if a file has changed since it was opened, even if it has been changed back.
    pub(crate) fn check_opened_files(&self) -> Result<(), Error> {
        let mut opened = self.opened.lock();
        opened.sort_unstable_by_key(Arc::as_ptr);
        opened.dedup_by_key(|file| Arc::as_ptr(file));
        Ok(opened.iter().try_for_each(|file| file.check_unchanged())?)
    }

    fn find(&self, path: &ViewPath) -> Result<Option<Found>, Error> {
        let Some(relative) = path.under_forge() else {
            return Ok(match self.toolchain.root {
                Some(root) => self.find_in_root(root, path)?,
                None => self.find_on_host(path)?,
            });
        };
        if relative.is_empty() {
            return Ok(Some(Found::Folder));
        }
        let resolved = self.world.layers.read().resolve(path, &self.visible);
        let Some(resolved) = resolved else { return Ok(self.find_source(path)?) };
        match (resolved.entry, resolved.rivals) {
            // Looking at a disputed file is harmless, and is how a third writer replaces it.
            (Some(Entry::File { digest, executable }), rivals) => Ok(Some(Found::Blob { digest, executable, rivals })),
            (_, Some((first, second))) => Err(Error::Ambiguous { path: path.clone(), first, second }),
            (Some(Entry::Folder), None) => Ok(Some(Found::Folder)),
            (Some(Entry::Link(target)), None) => Ok(Some(Found::Link(target))),
            (None, None) => Ok(None),
        }
    }

    fn find_to_open(&self, path: &ViewPath) -> Result<Option<Found>, Error> {
        match self.find(path)? {
            Some(Found::Blob { rivals: Some((first, second)), .. }) => {
                Err(Error::Ambiguous { path: path.clone(), first, second })
            }
            found => Ok(found),
        }
    }
}

impl View for ActionView {
    fn toolchain_identity(&self) -> Key {
        Key::of(&(self.machine.number, self.surroundings()))
    }

    fn time_spent_fetching(&self) -> Duration {
        self.fetch_time.lock().total()
    }

    fn lends(&self, path: &ViewPath) -> Result<bool, Error> {
        Ok(self.state_of_lent(path)?.is_some())
    }

    fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error> {
        let file = |executable, size| Item::File { executable, size, modified: FIXED_TIME };
        Ok(self.find(path)?.map(|found| match found {
            Found::Folder => Item::Folder,
            Found::Link(target) => Item::Link(target),
            Found::Blob { digest, executable, .. } => file(executable, digest.size),
            Found::MadeUp(text) => file(false, text.len() as u64),
            Found::Disk(seen) => Item::File {
                executable: seen.signature.is_executable(),
                size: seen.signature.size,
                modified: host::modified_time(path, &seen),
            },
        }))
    }

    fn open(&self, path: &ViewPath) -> Result<Content, Error> {
        match self.find_to_open(path)? {
            Some(Found::Blob { digest, .. }) => self.open_blob(&digest).map(Content::File),
            Some(Found::MadeUp(text)) => Ok(Content::Bytes(text.into_bytes().into())),
            Some(Found::Disk(seen)) => {
                let file = open_unchanged(seen.path.as_path(), &seen.signature)?;
                self.opened.lock().push(seen);
                Ok(Content::File(file))
            }
            _ => Err(std::io::Error::other(format!("{path} is not a file")).into()),
        }
    }

    fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        if folder.under_forge().is_none() {
            return Ok(match self.toolchain.root {
                Some(root) => self.list_in_root(root, folder)?,
                None => self.list_on_host(folder)?,
            });
        }
        let mut listing: BTreeMap<_, _> = self.list_sources(folder)?.into_iter().collect();
        let layers = self.world.layers.read();
        for name in layers.names_in(folder) {
            match layers.resolve(&folder.join(name), &self.visible).map(|resolved| resolved.entry) {
                Some(Some(Entry::Folder)) => listing.insert(name.clone(), Kind::Folder),
                Some(Some(Entry::File { .. })) => listing.insert(name.clone(), Kind::File),
                Some(Some(Entry::Link(_))) => listing.insert(name.clone(), Kind::Link),
                Some(None) => listing.remove(name),
                None => None,
            };
        }
        Ok(listing.into_iter().collect())
    }
}
