//! A view's answer to each question of a footprint.

use std::sync::atomic::Ordering;

use bstr::BString;
use forge_cache::{Digest, Key, Mode};
use forge_sandbox::{Ask, Error, Question, View, ViewPath};
use serde::Serialize;

use super::{ActionView, Fact, SelectionQuestion, ViewEntry, interface, loader_cache};

/// What a key holds for one question. A part that the question did not ask for is `None`, so that a change to that
/// part reruns nothing.
///
/// Answers are hashed, so the order of the variants and of their fields is part of the cache's format.
#[derive(Serialize)]
pub(crate) enum Answer {
    Absent,
    Folder {
        mode: Mode,
        listing: Option<Key>,
    },
    Link(BString),
    File {
        mode: Mode,
        hard_links: Vec<ViewPath>,
        size: Option<u64>,
        content: Option<Digest>,
    },
    /// The entries of `/etc/ld.so.cache` for one library. See `loader_cache.rs`.
    LoaderCache(Option<Key>),
    /// The state of a part of the toolchain that a command could read unobserved. See [`ActionView::hash_unobserved_tree`].
    UnobservedTree(Option<Key>),
    /// See `facts.rs`.
    Fact(Option<Key>),
    /// See `interface.rs`.
    Interface(Option<Key>),
    /// See `selection.rs`.
    Selection(Option<Key>),
    /// See [`ActionView::borrowed_time`].
    FileWithTime(Box<Answer>, i64),
}

/// Whether `path` is a Python source of the toolchain. Python only examines one whose `.pyc` names its time, and no key holds
/// that time. So its content stands in for it.
fn is_judged_by_its_time(path: &ViewPath) -> bool {
    path.name().ends_with(b".py") && path.under_forge().is_none()
}

impl ActionView {
    pub(crate) fn answer(&self, question: &Question) -> Result<Answer, Error> {
        let Question { path, ask } = question;
        if *ask == Ask::Everything {
            return Ok(Answer::UnobservedTree(match self.toolchain.root {
                Some(root) => Some(Key::of(&root)),
                None => self.hash_unobserved_tree(path)?,
            }));
        }
        if let Some(fact) = Fact::at(path) {
            return Ok(Answer::Fact(match fact {
                Fact::RealTimes | Fact::OpenedDevice => None,
                Fact::Level => Some(Key::of(&self.processor().level)),
                Fact::OnAFarm => Some(Key::of(&self.goes_to_a_farm.load(Ordering::Relaxed))),
                Fact::Cpuinfo => Some(self.processor().cpuinfo),
                Fact::Cores => Some(self.processor().cores),
                Fact::Features => Some(self.processor().features),
                // `--no-build` takes the results of a build node that has no GPU.
                Fact::Devices => Some(Key::of(&(self.other_processor.lock().is_none() && self.world.has_a_device()))),
            }));
        }
        if let Some(name) = loader_cache::library_asked_at(path) {
            return Ok(Answer::LoaderCache(self.entries_of_library(name)?));
        }
        if let Some(library) = interface::library_asked_at(path) {
            return Ok(Answer::Interface(self.interface_of(&library)?));
        }
        if let Some(question) = SelectionQuestion::at(path) {
            return Ok(Answer::Selection(self.answer_from_the_selection(&question)?));
        }
        let wants_size = *ask >= Ask::Size;
        let wants_content = *ask == Ask::Content || (wants_size && is_judged_by_its_time(path));
        let found = if wants_content { self.find_to_open(path)? } else { self.find(path)? };
        let Some(found) = found else { return Ok(Answer::Absent) };

        let disk = &self.generation.disk;
        let file = |mode, size, content| Answer::File {
            mode,
            hard_links: self.hard_links_of(path),
            size: wants_size.then_some(size),
            content,
        };
        let answer = match found {
            ViewEntry::Folder(mode) => {
                let listing = if *ask == Ask::Content { Some(Key::of(&self.list(path)?)) } else { None };
                Answer::Folder { mode, listing }
            }
            ViewEntry::Link(target) => {
                self.check_source_link(path, &target)?;
                Answer::Link(target)
            }
            ViewEntry::Blob { digest, mode, .. } => {
                let answer = file(mode, digest.size, wants_content.then_some(digest));
                let time = if wants_size && path.under_forge().is_some() { self.borrowed_time(path)? } else { None };
                match time {
                    Some(time) => Answer::FileWithTime(Box::new(answer), time),
                    None => answer,
                }
            }
            ViewEntry::MadeUp(bytes, mode) => {
                let content = wants_content.then(|| self.world.store.function.digest(&bytes));
                file(mode, bytes.len() as u64, content)
            }
            ViewEntry::Disk(seen) => {
                let content = if wants_content { Some(disk.digest(&seen)?) } else { None };
                file(self.mode_of(&seen), seen.signature.size, content)
            }
        };
        Ok(answer)
    }
}
