//! Parses the Ninja files of the last build on another core, while Starlark runs and configure is looked up.

use std::cell::RefCell;
use std::sync::Arc;
use std::thread::JoinHandle;

use bstr::BString;
use forge_cache::Digest;
use forge_engine::{ActionView, Problem, World};

use super::import::in_build_folder;
use super::manifest::Manifest;
use super::parser::parse;

const FIRST_FILE: &[u8] = b"build.ninja";

/// All that one manifest was read from.
type Files = Vec<(BString, Digest)>;

pub(crate) struct Manifests {
    pub world: Arc<World>,
    ahead: RefCell<Vec<(Files, JoinHandle<Option<Manifest>>)>>,
}

impl Manifests {
    pub fn start(world: &Arc<World>) -> Self {
        let start = |note: &BString| {
            let (files, store): (Files, _) = (postcard::from_bytes(note).ok()?, world.store.clone());
            // Configure may be about to run again, so nothing is downloaded for this.
            let read = move |files: &Files, name: &[u8]| {
                let found = files.iter().find(|(known, blob)| known == name && !store.is_remote(blob));
                Ok(found.map(|(_, blob)| store.read_blob(blob)).transpose()?)
            };
            Some((files.clone(), std::thread::spawn(move || parse(FIRST_FILE, &|name| read(&files, name)).ok())))
        };
        Self { world: world.clone(), ahead: RefCell::new(world.earlier_notes.iter().filter_map(start).collect()) }
    }

    /// That of the build folder of `view`.
    pub(super) fn take(&self, view: &ActionView) -> Result<Manifest, Problem> {
        let blob_of = |name: &[u8]| {
            let entry = view.resolve(&in_build_folder(name))?.map(|path| view.entry(&path)).transpose()?;
            Ok::<_, Problem>(entry.flatten().and_then(|entry| entry.blob().copied()))
        };
        let is_there = |(name, blob): &(BString, Digest)| blob_of(name).is_ok_and(|found| found == Some(*blob));
        let position = self.ahead.borrow().iter().position(|(files, _)| files.iter().all(is_there));
        let parsed = position.map(|position| self.ahead.borrow_mut().swap_remove(position));
        let (files, manifest) = match parsed.and_then(|(files, parser)| Some((files, parser.join().ok()??))) {
            Some(parsed) => parsed,
            None => {
                let files = RefCell::new(Files::new());
                let manifest = parse(FIRST_FILE, &|name| {
                    let Some(blob) = blob_of(name)? else { return Ok(None) };
                    files.borrow_mut().push((name.into(), blob));
                    Ok(Some(self.world.store.read_blob(&blob)?))
                })?;
                (files.into_inner(), manifest)
            }
        };
        self.world.notes.lock().extend(postcard::to_stdvec(&files).map(BString::from));
        Ok(manifest)
    }
}
