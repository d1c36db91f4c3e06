//! The part of a view under `/forge`, packed for a farm.
//!
//! What is out of scope is there by its name alone, as an empty file or folder. So listings are true, and a footprint
//! shows whether the command came upon such a gap.

use std::sync::Arc;

use bstr::BString;
use forge_cache::{Folder, NewFolder, Source};
use forge_sandbox::{Ask, Error, Kind, Question, View, ViewPath};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::{ActionView, Found};
use crate::Sources;
use crate::farm::Scope;

pub(crate) struct Shipment {
    pub folder: Arc<Folder>,
    /// The folder `/forge/src` in it.
    pub sources: Option<Arc<Folder>>,
    pub links: Vec<(ViewPath, BString)>,
    gaps: FxHashMap<ViewPath, Kind>,
}

/// The folders of the workspace that no layer has touched, by the number of the disk and the version of the scope.
pub(crate) type Packed = Mutex<FxHashMap<ViewPath, ((usize, usize), Arc<Shipment>)>>;

impl Shipment {
    /// The gaps that made a difference to a run with this footprint.
    pub fn gaps_met(&self, footprint: &[Question], view: &ActionView) -> Result<Vec<(ViewPath, Kind)>, Error> {
        let mut met = Vec::new();
        for Question { path, ask } in footprint {
            let own = self.gaps.get_key_value(path).filter(|_| *ask > Ask::Kind);
            let above = path.parent().and_then(|folder| self.gaps.get_key_value(&folder));
            let gap = if own.is_some() || view.look_up(path)?.is_some() { own.or(above) } else { None };
            met.extend(gap.map(|(path, kind)| (path.clone(), *kind)));
        }
        Ok(met)
    }
}

impl ActionView {
    pub(crate) fn pack(&self, folder: &ViewPath, scope: &Scope, packed: &Packed) -> Result<Arc<Shipment>, Error> {
        let is_everyones = matches!(self.sources, Sources::Workspace)
            && folder.under(ViewPath::sources()).is_some()
            && !scope.is_everything
            && !self.is_in_a_layer(folder);
        let state = (self.machine.number, scope.version);
        if let Some((_, known)) = packed.lock().get(folder).filter(|(then, _)| is_everyones && *then == state) {
            return Ok(known.clone());
        }
        let (store, disk) = (&self.world.store, &self.machine.disk);
        let (mut new, mut links, mut gaps) = (NewFolder::default(), Vec::new(), FxHashMap::default());
        let mut sources = None;
        let is_all_held = matches!(self.sources, Sources::Only(_)) || scope.holds(folder);
        for (name, kind) in self.list(folder)? {
            let path = folder.join(&name);
            let is_held = || is_all_held || scope.holds(&path);
            let mut leave_out = |new: &mut NewFolder, executable| {
                new.add_file(&name, store.function.digest(b""), executable, Source::Bytes([].into()));
                gaps.insert(path.clone(), Kind::File);
            };
            match self.find(&path) {
                // It is only listed: a footprint that has its path cannot be answered, and fails the action.
                Err(Error::Ambiguous { .. }) => match kind {
                    Kind::Folder => new.add_folder(&name, NewFolder::default().finish(store.function)),
                    _ => links.push((path.clone(), name.clone())),
                },
                Ok(None | Some(Found::MadeUp(_))) => {}
                Err(error) => return Err(error),
                Ok(Some(Found::Link(target))) => links.push((path.clone(), target)),
                Ok(Some(Found::Blob { digest, executable, .. }))
                    if store.is_promise(&digest) && !scope.names(&path) =>
                {
                    leave_out(&mut new, executable);
                }
                Ok(Some(Found::Blob { digest, executable, .. })) => {
                    new.add_file(&name, store.real_digest(&digest)?, executable, Source::Stored);
                }
                Ok(Some(Found::Disk(file))) => match is_held().then(|| disk.digest(&file)) {
                    Some(Err(forge_cache::Error::Io(_))) if !scope.names(&path) => {
                        leave_out(&mut new, file.signature.is_executable());
                    }
                    Some(digest) => {
                        let source = Source::Disk(file.path.as_path().into(), file.signature);
                        new.add_file(&name, digest?, file.signature.is_executable(), source);
                    }
                    None => leave_out(&mut new, file.signature.is_executable()),
                },
                Ok(Some(Found::Folder)) => {
                    let is_sources = path == ViewPath::sources();
                    if is_sources || is_held() || scope.reaches_into(&path) || self.is_in_a_layer(&path) {
                        let inner = self.pack(&path, scope, packed)?;
                        new.add_folder(&name, inner.folder.clone());
                        sources = sources.or(is_sources.then(|| inner.folder.clone()));
                        links.extend_from_slice(&inner.links);
                        gaps.extend(inner.gaps.clone());
                    } else {
                        new.add_folder(&name, NewFolder::default().finish(store.function));
                        gaps.insert(path, Kind::Folder);
                    }
                }
            }
        }
        let shipment = Arc::new(Shipment { folder: new.finish(store.function), sources, links, gaps });
        if is_everyones {
            packed.lock().insert(folder.clone(), (state, shipment.clone()));
        }
        Ok(shipment)
    }

    pub(crate) fn is_on_disk(&self, file: &ViewPath) -> bool {
        matches!(self.find(file), Ok(Some(Found::Disk(_))))
    }

    fn is_in_a_layer(&self, path: &ViewPath) -> bool {
        self.world.layers.read().touch(path, &self.visible)
    }
}
