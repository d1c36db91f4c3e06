//! The results of actions. A result is served only while all its blobs are here, and serving it marks them as used.

use std::sync::Arc;

use prost::Message;

use super::Shared;
use super::disk_store::Name;
use super::error::{ServeError, ServeResult};
use crate::wire::{LARGEST_MESSAGE, from_message, reapi};
use forge_cache::{Digest, DigestFunction, Key, Namespace};

/// The largest `Tree` message that is checked, which holds about 700,000 files.
const LARGEST_TREE: u64 = 64 << 20;
const MOST_INLINE_BYTES: u64 = 256 << 10;

/// The entry name of an action's result. It is the one in Bazel's HTTP protocol, so that a gRPC client finds what an
/// HTTP client stored, and the reverse.
pub(super) fn name_of_result(action: &Key) -> String {
    format!("ac/{action}")
}

/// A result that has a malformed digest is served as absent.
fn valid_digest(digest: Option<&reapi::Digest>) -> ServeResult<Digest> {
    from_message(digest).ok_or(ServeError::Absent)
}

impl Shared {
    /// The entry called `name` in the first of `namespaces` that has one worth serving. An action result must have all
    /// its blobs. Other tools' values are served as they are.
    pub(super) fn find_entry(self: &Arc<Self>, namespaces: &[Namespace], name: &str) -> ServeResult<Name> {
        let is_result = name.rsplit('/').nth(1) == Some("ac");
        let is_whole = |entry: &Name| match self.disk_store.touch(entry) {
            Some(size) if is_result && size <= LARGEST_MESSAGE as u64 => match self.read_result(entry) {
                Ok(result) => result.is_none_or(|result| self.check_blobs_of(&result).is_ok()),
                Err(_) => false,
            },
            size => size.is_some(),
        };
        namespaces.iter().map(|namespace| Name::entry(namespace, name)).find(is_whole).ok_or(ServeError::Absent)
    }

    /// `None` if the entry is no action result.
    pub(super) fn read_result(self: &Arc<Self>, entry: &Name) -> ServeResult<Option<reapi::ActionResult>> {
        let download = self.download(entry, None)?;
        if download.size > LARGEST_MESSAGE as u64 {
            return Ok(None);
        }
        Ok(reapi::ActionResult::decode(download.whole()?.as_slice()).ok())
    }

    /// Fails unless every blob that `result` refers to is here. Each one that is found is marked as used.
    pub(super) fn check_blobs_of(self: &Arc<Self>, result: &reapi::ActionResult) -> ServeResult<()> {
        for file in result.output_files.iter().filter(|file| file.contents.is_empty()) {
            self.check_blob(file.digest.as_ref())?;
        }
        if result.stdout_digest.is_some() && result.stdout_raw.is_empty() {
            self.check_blob(result.stdout_digest.as_ref())?;
        }
        if result.stderr_digest.is_some() && result.stderr_raw.is_empty() {
            self.check_blob(result.stderr_digest.as_ref())?;
        }
        for folder in &result.output_directories {
            self.check_output_folder(folder)?;
        }
        Ok(())
    }

    /// An output folder may be given as one blob for each folder in it, as one `Tree` message, or as both.
    fn check_output_folder(self: &Arc<Self>, folder: &reapi::OutputDirectory) -> ServeResult<()> {
        if let Some(root) = &folder.root_directory_digest {
            for inner in self.folders_under(valid_digest(Some(root))?, None, LARGEST_TREE) {
                self.check_files_in(&inner?)?;
            }
        }
        if let Some(tree) = &folder.tree_digest {
            let digest = valid_digest(Some(tree))?;
            if digest.size > LARGEST_TREE {
                return Err(ServeError::Absent);
            }
            let bytes = self.read_blob(&digest, None)?;
            let tree = reapi::Tree::decode(bytes.as_slice()).map_err(|_| ServeError::Absent)?;
            for inner in tree.root.iter().chain(&tree.children) {
                self.check_files_in(inner)?;
            }
        }
        Ok(())
    }

    fn check_files_in(&self, folder: &reapi::Directory) -> ServeResult<()> {
        for file in &folder.files {
            self.check_blob(file.digest.as_ref())?;
        }
        Ok(())
    }

    fn check_blob(&self, digest: Option<&reapi::Digest>) -> ServeResult<()> {
        if self.disk_store.has(&valid_digest(digest)?) { Ok(()) } else { Err(ServeError::Absent) }
    }

    /// Puts the small files that the client will ask for next into the answer.
    pub(super) fn inline(
        self: &Arc<Self>,
        result: &mut reapi::ActionResult,
        paths: &[String],
        function: DigestFunction,
    ) -> ServeResult<()> {
        let mut room = MOST_INLINE_BYTES;
        for file in result.output_files.iter_mut().filter(|file| file.contents.is_empty() && paths.contains(&file.path))
        {
            let blob = valid_digest(file.digest.as_ref())?;
            if let Some(rest) = room.checked_sub(blob.size) {
                file.contents = self.read_blob(&blob, Some(function))?;
                room = rest;
            }
        }
        Ok(())
    }
}
