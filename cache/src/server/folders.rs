//! Trees that a client has stored as one blob for each folder.

use std::collections::VecDeque;
use std::sync::Arc;

use prost::Message;
use rustc_hash::FxHashSet;
use tokio::task::block_in_place;

use super::Shared;
use super::refusal::{Refusal, Served};
use crate::wire::{from_message, reapi};
use crate::{Digest, Function};

/// More than the tag and the length that a message puts in front of a folder.
const FRAMING: u64 = 8;

impl Shared {
    /// Each distinct folder once, always in the same order. One of more than `largest` bytes counts as absent.
    pub(super) fn folders_under(
        self: &Arc<Self>,
        root: Digest,
        function: Option<Function>,
        largest: u64,
    ) -> impl Iterator<Item = Served<reapi::Directory>> + use<> {
        let (shared, mut waiting, mut seen) = (self.clone(), VecDeque::from([Some(root)]), FxHashSet::default());
        std::iter::from_fn(move || {
            let digest = waiting.pop_front()?.filter(|digest| digest.size <= largest).ok_or(Refusal::Absent);
            let bytes = digest.and_then(|digest| block_in_place(|| shared.read_blob(&digest, function)));
            let folder = bytes.and_then(|bytes| reapi::Directory::decode(bytes.as_slice()).or(Err(Refusal::Absent)));
            let inner = folder.iter().flat_map(|it| &it.directories).map(|it| from_message(it.digest.as_ref()));
            waiting.extend(inner.filter(|digest| seen.insert(*digest)));
            Some(folder)
        })
    }
}

/// The pages that `request` asks for, each of about `largest` bytes at most. A token is the count of folders before it.
pub(super) fn pages_of<I: Iterator<Item = reapi::Directory>>(
    folders: I,
    request: &reapi::GetTreeRequest,
    largest: u64,
) -> Served<impl Iterator<Item = reapi::GetTreeResponse> + use<I>> {
    let token = if request.page_token.is_empty() { Ok(0) } else { request.page_token.parse::<usize>() };
    let mut given = token.map_err(|_| Refusal::Malformed("the page token is not one of this server's".into()))?;
    let most = usize::try_from(request.page_size).ok().filter(|most| *most > 0).unwrap_or(usize::MAX);
    let (mut folders, mut has_more) = (folders.skip(given).peekable(), true);
    Ok(std::iter::from_fn(move || {
        has_more.then(|| {
            let (mut directories, mut bytes) = (Vec::new(), 0);
            while let Some(folder) = folders.next_if(|folder| {
                bytes += folder.encoded_len() as u64 + FRAMING;
                directories.is_empty() || (directories.len() < most && bytes <= largest)
            }) {
                directories.push(folder);
            }
            (given, has_more) = (given + directories.len(), folders.peek().is_some());
            let next_page_token = if has_more { given.to_string() } else { String::new() };
            reapi::GetTreeResponse { directories, next_page_token }
        })
    }))
}
