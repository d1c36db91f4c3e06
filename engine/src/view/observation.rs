//! What a snapshot stores about one path, and how the next build checks that it still holds.

use bstr::BString;
use forge_cache::{Digest, Key, Signature, Store};
use forge_sandbox::Secrets;
use serde::{Deserialize, Serialize};

use super::disk::{read_listing, read_signature};
use crate::model::RealPath;

/// All that a build learnt about one path. The order of the fields is part of the snapshot's format.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Observation {
    pub(super) path: RealPath,
    pub(super) signature: Signature,
    /// Whether any later change is sure to alter the signature. See [`Signature::settle`].
    pub(super) settled: bool,
    /// The file's digest, if the build needed it.
    pub(super) digest: Option<Digest>,
    /// A hash of the folder's listing, if the build needed it.
    pub(super) listing: Option<Key>,
    /// The names that were looked for in this folder in vain, sorted.
    pub(super) absent: Vec<BString>,
}

/// What has become of an observed path.
#[derive(PartialEq)]
pub(crate) enum Change {
    None,
    /// It may have other bytes, or as a folder other entries. Its kind, its mode and its absent names are as before.
    Content,
    Other,
}

impl Observation {
    pub fn path(&self) -> &RealPath {
        &self.path
    }

    /// Whether `name` was looked for in this folder in vain.
    pub(super) fn lacks(&self, name: &[u8]) -> bool {
        self.absent.binary_search_by(|absent| absent.as_slice().cmp(name)).is_ok()
    }

    /// Takes out the absent names that have a secret in them, and says whether there were any. The folder's listing
    /// vouches for their absence instead.
    pub fn hide_secret_names(&mut self, secrets: &Secrets) -> bool {
        if secrets.is_empty() || secrets.occur_in(self.path.as_bytes()) {
            return false;
        }
        let folder = &self.path;
        let hidden: Vec<_> =
            self.absent.extract_if(.., |name| secrets.occur_in(folder.join(name).as_bytes())).collect();
        if !hidden.is_empty() && self.listing.is_none() {
            let mut listing = read_listing(folder).unwrap_or_default();
            listing.retain(|(name, _)| !hidden.contains(name));
            self.listing = Some(Key::of(&listing));
        }
        !hidden.is_empty()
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
        now.is_folder() && now.mode == self.signature.mode && self.absent_names_hold() && self.listing_holds()
    }

    fn is_surely_unchanged(&self, now: Signature) -> bool {
        self.settled && now == self.signature
    }

    fn absent_names_hold(&self) -> bool {
        self.absent.iter().all(|name| matches!(read_signature(&self.path.join(name)), Ok(None)))
    }

    fn listing_holds(&self) -> bool {
        match self.listing {
            Some(hash) => read_listing(&self.path).is_ok_and(|listing| Key::of(&listing) == hash),
            None => true,
        }
    }

    /// Gives the observation the signature that its path has `now`, and takes out each answer that may no longer hold.
    pub fn bring_up_to_date(&mut self, now: Signature) -> Change {
        if self.is_surely_unchanged(now) {
            return Change::None;
        }
        let has_the_same_mode = now.mode == self.signature.mode;
        self.signature = now;
        self.settled = now.settle();
        self.digest = None;
        if !has_the_same_mode || now.is_link() || !self.absent_names_hold() {
            self.absent.clear();
            self.listing = None;
            return Change::Other;
        }
        if now.is_folder() && self.listing_holds() {
            return Change::None;
        }
        self.listing = None;
        Change::Content
    }

    /// Whether a result that rests on this observation would be out of date if the build started now.
    pub(super) fn is_contradicted(&self, store: &Store) -> bool {
        let Some(now) = self.current_signature() else { return true };
        if now == self.signature {
            return false;
        }
        let has_other_bytes = |digest| !store.digest_of_file(self.path.as_path(), &now).is_ok_and(|now| now == digest);
        now.mode != self.signature.mode
            || now.is_link()
            || !self.absent_names_hold()
            || self.digest.is_some_and(has_other_bytes)
    }

    /// Adds the answers of an `earlier` build about the same path, with the same signature.
    pub(super) fn add_answers_of(&mut self, earlier: &Self) {
        self.digest = self.digest.or(earlier.digest);
        self.listing = self.listing.or(earlier.listing);
        self.absent.extend_from_slice(&earlier.absent);
        self.absent.sort_unstable();
        self.absent.dedup();
    }
}
