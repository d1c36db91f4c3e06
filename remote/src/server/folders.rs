//! Trees that a client has stored as one blob for each folder.

use std::collections::VecDeque;
use std::sync::Arc;

use prost::Message;
use rustc_hash::FxHashSet;
use tokio::task::block_in_place;

use super::Shared;
use super::error::{ServeError, ServeResult};
use crate::wire::{from_message, reapi};
use forge_cache::{Digest, DigestFunction};

/// More than the tag and the length that a message puts in front of a folder.
const FRAMING: u64 = 8;

impl Shared {
    /// Each distinct folder under `root` once, always in the same order. A folder of more than `largest` bytes counts
    /// as absent.
    pub(super) fn folders_under(
        self: &Arc<Self>,
        root: Digest,
        function: Option<DigestFunction>,
        largest: u64,
    ) -> impl Iterator<Item = ServeResult<reapi::Directory>> + use<> {
        let shared = self.clone();
        // `None` stands for a malformed digest.
        let mut waiting = VecDeque::from([Some(root)]);
        let mut seen = FxHashSet::default();
        std::iter::from_fn(move || {
            let folder = match waiting.pop_front()? {
                Some(digest) if digest.size <= largest => shared.read_folder(&digest, function),
                _ => Err(ServeError::Absent),
            };
            if let Ok(folder) = &folder {
                for inner in &folder.directories {
                    let digest = from_message(inner.digest.as_ref());
                    if seen.insert(digest) {
                        waiting.push_back(digest);
                    }
                }
            }
            Some(folder)
        })
    }

    fn read_folder(
        self: &Arc<Self>,
        digest: &Digest,
        function: Option<DigestFunction>,
    ) -> ServeResult<reapi::Directory> {
        let bytes = block_in_place(|| self.read_blob(digest, function))?;
        reapi::Directory::decode(bytes.as_slice()).map_err(|_| ServeError::Absent)
    }
}

/// The pages that `request` asks for, each of about `largest` bytes at most. A page token is the number of folders
/// before that page.
pub(super) fn pages_of<I: Iterator<Item = reapi::Directory>>(
    folders: I,
    request: &reapi::GetTreeRequest,
    largest: u64,
) -> ServeResult<impl Iterator<Item = reapi::GetTreeResponse> + use<I>> {
    let token = if request.page_token.is_empty() { Ok(0) } else { request.page_token.parse::<usize>() };
    let mut given = token.map_err(|_| ServeError::Malformed("the page token is not one of this server's".into()))?;
    let most = usize::try_from(request.page_size).ok().filter(|most| *most > 0).unwrap_or(usize::MAX);
    let mut folders = folders.skip(given).peekable();
    let mut has_more = true;
    Ok(std::iter::from_fn(move || {
        if !has_more {
            return None;
        }
        let mut directories = Vec::new();
        let mut bytes = 0;
        while let Some(folder) = folders.peek() {
            bytes += folder.encoded_len() as u64 + FRAMING;
            if !directories.is_empty() && (directories.len() >= most || bytes > largest) {
                break;
            }
            directories.push(folders.next()?);
        }
        given += directories.len();
        has_more = folders.peek().is_some();
        let next_page_token = if has_more { given.to_string() } else { String::new() };
        Some(reapi::GetTreeResponse { directories, next_page_token })
    }))
}
