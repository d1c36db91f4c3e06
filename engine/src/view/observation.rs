//! What a snapshot stores about one path, and how the next build checks that it still holds.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use bstr::BString;
use forge_cache::{Digest, Key, Signature};
use forge_sandbox::Secrets;
use serde::{Deserialize, Serialize};

use super::disk::{read_listing, read_signature, signature_of};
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
    ///
    /// The kernel walks a path from this process's `working_folder` more quickly than a longer one from the root.
    pub fn current_signature(&self, working_folder: Option<&RealPath>) -> Option<Signature> {
        let relative = working_folder.and_then(|folder| self.path.under(folder)).filter(|path| !path.is_empty());
        signature_of(
            &std::fs::symlink_metadata(OsStr::from_bytes(relative.unwrap_or(self.path.as_bytes().into()))).ok()?,
        )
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

    /// Gives the observation the signature that its path has `now`. Unless the change is [`Change::Other`], the answers that
    /// it has afterwards all hold.
    pub fn bring_up_to_date(&mut self, now: Signature) -> Change {
        if self.is_surely_unchanged(now) {
            return Change::None;
        }
        let has_the_same_mode = now.mode == self.signature.mode;
        self.signature = now;
        self.settled = now.settle();
        self.digest = None;
        if !has_the_same_mode || now.is_link() || !self.absent_names_hold() {
            return Change::Other;
        }
        if now.is_folder() && self.listing_holds() {
            return Change::None;
        }
        self.listing = None;
        Change::Content
    }

    /// The path's entry in [`super::KnownFiles`].
    pub fn into_known_file(self) -> (RealPath, (Signature, Option<Digest>)) {
        (self.path, (self.signature, self.digest))
    }
}
