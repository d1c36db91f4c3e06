//! What a snapshot stores about one path, and how the next build checks that it still holds.

use bstr::BString;
use forge_cache::{Digest, Key, Signature};
use forge_sandbox::Secrets;
use serde::{Deserialize, Serialize};

use super::disk::{read_listing, read_signature};
use crate::model::RealPath;

/// All that a build learnt about one path. The order of the fields is part of the snapshot's format.
#[derive(Serialize, Deserialize)]
pub(crate) struct Observation {
    pub(super) path: RealPath,
    pub(super) signature: Signature,
    /// Whether any later change is sure to alter the signature. See [`Signature::settle`].
    pub(super) settled: bool,
    /// The file's digest, if the build needed it.
    pub(super) digest: Option<Digest>,
    /// A hash of the folder's listing, if the build needed it.
    pub(super) listing: Option<Key>,
    /// The names that were looked for in this folder in vain.
    pub(super) absent: Vec<BString>,
}

impl Observation {
    /// Takes out the absent names that have a secret in them. The folder's listing vouches for their absence instead.
    pub fn hide_secret_names(&mut self, secrets: &Secrets) {
        if secrets.is_empty() || secrets.occur_in(self.path.as_bytes()) {
            return;
        }
        let folder = &self.path;
        let hidden: Vec<_> =
            self.absent.extract_if(.., |name| secrets.occur_in(folder.join(name).as_bytes())).collect();
        if !hidden.is_empty() && self.listing.is_none() {
            let mut listing = read_listing(folder).unwrap_or_default();
            listing.retain(|(name, _)| !hidden.contains(name));
            self.listing = Some(Key::of(&listing));
        }
    }

    /// What `stat` says of the path now, or `None` if the path is absent or `stat` fails.
    pub fn current_signature(&self) -> Option<Signature> {
        read_signature(&self.path).ok().flatten()
    }

    /// Whether the machine would give the same answers again. `now` is the [`Self::current_signature`].
    pub fn still_holds(&self, now: Option<Signature>) -> bool {
        let Some(now) = now else { return false };
        if self.is_surely_unchanged(now) {
            return true;
        }
        // A folder's signature changes with every temporary file in it, so its questions are asked again.
        now.is_folder() && now.mode == self.signature.mode && self.folder_answers_hold()
    }

    fn is_surely_unchanged(&self, now: Signature) -> bool {
        self.settled && now == self.signature
    }

    fn folder_answers_hold(&self) -> bool {
        let is_absent = |name: &BString| matches!(read_signature(&self.path.join(name)), Ok(None));
        if !self.absent.iter().all(is_absent) {
            return false;
        }
        match self.listing {
            Some(hash) => read_listing(&self.path).is_ok_and(|listing| Key::of(&listing) == hash),
            None => true,
        }
    }

    pub fn path_if_changed(&self, now: Option<Signature>) -> Option<&RealPath> {
        if now == Some(self.signature) { None } else { Some(&self.path) }
    }

    /// The path's entry in [`super::KnownFiles`]. It has the stored digest only if the file cannot have changed.
    pub fn known_file(&self, now: Signature) -> (RealPath, (Signature, Option<Digest>)) {
        let digest = if self.is_surely_unchanged(now) { self.digest } else { None };
        (self.path.clone(), (now, digest))
    }
}
