//! The results of actions. One is served only while all its blobs are here, and serving it keeps them here.

use std::sync::Arc;

use prost::Message;

use super::Shared;
use super::refusal::{Refusal, Served};
use super::shelf::Name;
use crate::wire::{LARGEST_MESSAGE, from_message, reapi};
use crate::{Digest, Function, Key, Namespace};

/// About 700,000 files.
const LARGEST_TREE: u64 = 64 << 20;
const MOST_INLINE_BYTES: u64 = 256 << 10;

/// The same as in Bazel's HTTP protocol, so that a client of one finds what a client of the other stored.
pub(super) fn name_of_result(action: &Key) -> String {
    format!("ac/{action}")
}

fn named(digest: Option<&reapi::Digest>) -> Served<Digest> {
    from_message(digest).ok_or(Refusal::Absent)
}

impl Shared {
    /// The first of the entries called `name` that is worth serving. Other tools' values are served as they are.
    pub(super) fn find_entry(self: &Arc<Self>, namespaces: &[Namespace], name: &str) -> Served<Name> {
        let is_result = name.rsplit('/').nth(1) == Some("ac");
        let is_whole = |entry: &Name| match self.shelf.touch(entry) {
            Some(size) if is_result && size <= LARGEST_MESSAGE as u64 => match self.read_result(entry) {
                Ok(result) => result.is_none_or(|result| self.check_blobs_of(&result).is_ok()),
                Err(_) => false,
            },
            size => size.is_some(),
        };
        namespaces.iter().map(|namespace| Name::entry(namespace, name)).find(is_whole).ok_or(Refusal::Absent)
    }

    pub(super) fn read_result(self: &Arc<Self>, entry: &Name) -> Served<Option<reapi::ActionResult>> {
        let download = Some(self.download(entry, None)?).filter(|it| it.size <= LARGEST_MESSAGE as u64);
        let bytes = download.map(|download| download.whole()).transpose()?;
        Ok(bytes.and_then(|bytes| reapi::ActionResult::decode(bytes.as_slice()).ok()))
    }

    pub(super) fn check_blobs_of(self: &Arc<Self>, result: &reapi::ActionResult) -> Served<()> {
        let check = |digest| self.shelf.has(&named(digest)?).then_some(()).ok_or(Refusal::Absent);
        for file in result.output_files.iter().filter(|file| file.contents.is_empty()) {
            check(file.digest.as_ref())?;
        }
        for (digest, raw) in [(&result.stdout_digest, &result.stdout_raw), (&result.stderr_digest, &result.stderr_raw)]
        {
            digest.iter().filter(|_| raw.is_empty()).try_for_each(|digest| check(Some(digest)))?;
        }
        let check_files = |folder: &reapi::Directory| {
            let has = |file: &reapi::FileNode| named(file.digest.as_ref()).is_ok_and(|blob| self.shelf.has(&blob));
            folder.files.iter().all(has).then_some(()).ok_or(Refusal::Absent)
        };
        for folder in &result.output_directories {
            if let Some(root) = &folder.root_directory_digest {
                self.folders_under(named(Some(root))?, None, LARGEST_TREE)
                    .try_for_each(|inner| check_files(&inner?))?;
            }
            let Some(tree) = folder.tree_digest.as_ref().map(|tree| named(Some(tree))).transpose()? else { continue };
            let bytes =
                self.read_blob(Some(&tree).filter(|tree| tree.size <= LARGEST_TREE).ok_or(Refusal::Absent)?, None)?;
            let tree = reapi::Tree::decode(bytes.as_slice()).map_err(|_| Refusal::Absent)?;
            tree.root.iter().chain(&tree.children).try_for_each(check_files)?;
        }
        Ok(())
    }

    /// Puts the small files that the client will ask for next into the answer.
    pub(super) fn inline(
        self: &Arc<Self>,
        result: &mut reapi::ActionResult,
        paths: &[String],
        function: Function,
    ) -> Served<()> {
        let mut room = MOST_INLINE_BYTES;
        for file in result.output_files.iter_mut().filter(|file| file.contents.is_empty() && paths.contains(&file.path))
        {
            let blob = named(file.digest.as_ref())?;
            if let Some(rest) = room.checked_sub(blob.size) {
                (file.contents, room) = (self.read_blob(&blob, Some(function))?, rest);
            }
        }
        Ok(())
    }
}
