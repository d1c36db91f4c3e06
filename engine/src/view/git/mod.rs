//! Git in a view. An action gets true answers about the checkout, and depends on nothing but those answers.
//!
//! Real Git reads the index, the packs and every changed file, which differ from clone to clone and with each edit. So
//! the `git` on an action's `PATH` is `wrapper.sh`. It spells its command as a path (`question.rs`), and runs the script
//! that the view has there. That path is in the footprint like any other. To make the script, forge runs the command in
//! a sandbox of its own (`answer.rs`), for a lookup too.
//!
//! A view also has each `.git`, without anything that can hold a login (`repository.rs`). That serves CMake modules which
//! read `HEAD`, and the commands that the wrapper leaves to real Git, such as those that write.

mod answer;
mod config;
mod index;
mod question;
mod reftable;
mod repository;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bstr::{BString, ByteSlice};
use forge_cache::{Key, Mode};
use forge_sandbox::{Ask, Error, Kind, ViewPath};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) use self::question::GitQuestion;
pub(super) use self::repository::git_in;
use super::{ActionView, ViewEntry};
use crate::model::{RealPath, Sources};

const FOLDER: &str = "/forge/git";
const WRAPPER: &str = include_str!("wrapper.sh");
/// The folders of `PATH` in which the wrapper stands in for Git.
const SYSTEM_PATH: [&str; 3] = ["/usr/local/bin", "/usr/bin", "/bin"];
/// The `.git` of a `git_repository` leads here if only its files are in the cache: see `toolchains/src/git/mod.rs`.
const UNFETCHED_HISTORY: &str = "/forge/git/unfetched";
/// Where Git's answers say that the checkout is, if the workspace is only a folder of it. No action has it.
const WHOLE_CHECKOUT: &str = "/forge/git/checkout";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum GitAccess {
    Hidden,
    Shown,
    /// The view is the one in which forge runs Git for an answer.
    Answering,
}

/// The files that one disk's views have made up so far, each under a hash of what decides its content.
#[derive(Default)]
pub(crate) struct GitState(Mutex<FxHashMap<Key, Arc<Slot>>>);

/// It is locked while its file is made, so that no other thread makes that too.
type Slot = Mutex<Option<Arc<[u8]>>>;

impl GitState {
    fn made_once(&self, key: Key, make: impl FnOnce() -> Result<Vec<u8>, Error>) -> Result<Arc<[u8]>, Error> {
        let slot = self.0.lock().entry(key).or_default().clone();
        let mut slot = slot.lock();
        match &*slot {
            Some(known) => Ok(known.clone()),
            None => Ok(slot.insert(make()?.into()).clone()),
        }
    }
}

/// Whether `path` is at or under a `.git`, or is part of the wrapper's folder.
pub fn is_about_git(path: &ViewPath) -> bool {
    // This is asked of every source, and few paths have a hidden name.
    let has_a_hidden_name = path.as_bytes().windows(2).any(|pair| pair == b"/.");
    path.under(FOLDER).is_some() || (has_a_hidden_name && split_at_git(path).is_some())
}

fn needs_the_whole_checkout(what: &str) -> Error {
    Error::Unanswerable {
        why: format!("{what}, and the workspace is only a folder of that"),
        hint: "move forge.toml to the top of the checkout, or set `git = False` on the `cmake_project`".into(),
    }
}

/// The work tree whose `.git` holds `path`, and the way from that `.git` to `path`.
fn split_at_git(path: &ViewPath) -> Option<(ViewPath, &[u8])> {
    let bytes = path.as_bytes();
    let (work_tree, inside) = match bytes.split_once_str("/.git/") {
        Some(parts) => parts,
        None => (bytes.strip_suffix(b"/.git")?, &[][..]),
    };
    Some((ViewPath::new(work_tree), inside))
}

impl ActionView {
    /// Puts the wrapper on the `PATH` of a command, just before the system's own Git.
    ///
    /// A command that `has_secrets` runs real Git, since a question is stored and might hold one.
    pub(crate) fn route_git(&self, environment: &mut BTreeMap<String, String>, has_secrets: bool) {
        let Some(path) = environment.get_mut("PATH") else { return };
        let wrapper_folder = format!("{FOLDER}/bin");
        let mut folders = Vec::from_iter(path.split(':'));
        if let Some(position) = folders.iter().position(|folder| SYSTEM_PATH.contains(folder)) {
            folders.insert(position, &wrapper_folder);
        }
        *path = folders.join(":");
        if has_secrets || self.adjustments.runs_real_git.load(Ordering::Relaxed) {
            environment.insert("FORGE_REAL_GIT".into(), "1".into());
        }
    }

    pub(super) fn has_git_wrapper(&self) -> bool {
        self.git == GitAccess::Shown && matches!(self.sources, Sources::Workspace)
    }

    /// What is at a path that [`is_about_git`], if no layer has it.
    pub(super) fn find_for_git(&self, path: &ViewPath) -> Result<Option<ViewEntry>, Error> {
        if let Some((work_tree, inside)) = split_at_git(path) {
            let Some(repository) = self.repository_of(&work_tree)? else { return Ok(None) };
            return repository.find(inside);
        }
        if self.git == GitAccess::Answering {
            return Ok(self.find_source(path)?);
        }
        if !self.has_git_wrapper() {
            return Ok(None);
        }
        if path.as_bytes() == UNFETCHED_HISTORY.as_bytes() {
            return Err(Error::Unanswerable {
                why: "it asks Git about a `git_repository` whose history is not in the cache".into(),
                hint: "build once where the repository can be fetched, or set `git = False`".into(),
            });
        }
        if path.as_bytes() == WHOLE_CHECKOUT.as_bytes() {
            return Err(needs_the_whole_checkout("it looks at the top of the Git checkout"));
        }
        if let Some(question) = GitQuestion::at(path) {
            return Ok(Some(ViewEntry::MadeUp(self.answer_git(&question, None)?, Mode::FILE)));
        }
        match path.under(FOLDER).unwrap_or_default().as_bytes() {
            b"" | b"bin" => Ok(Some(ViewEntry::FOLDER)),
            b"bin/git" => {
                let Some(real) = self.real_git()? else { return Ok(None) };
                Ok(Some(ViewEntry::MadeUp(WRAPPER.replace("@GIT@", &real).into_bytes().into(), Mode::usual(true))))
            }
            _ if question::is_on_the_way(path) => Ok(Some(ViewEntry::FOLDER)),
            _ => Ok(None),
        }
    }

    pub(super) fn list_for_git(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        let names = match split_at_git(folder) {
            Some((work_tree, inside)) => match self.repository_of(&work_tree)? {
                Some(repository) => repository.names_in(inside)?,
                None => Vec::new(),
            },
            None if self.git == GitAccess::Answering => return Ok(self.list_sources(folder)?),
            None => vec!["bin".into(), "git".into()],
        };
        let mut listing = Vec::new();
        for name in names {
            if let Some(found) = self.find_for_git(&folder.join(&name))? {
                listing.push((name, found.kind()));
            }
        }
        Ok(listing)
    }

    /// Fails if real Git has compared the index of a checkout above the workspace with the files of the view. Those are
    /// at other paths, so all would have seemed deleted.
    pub(crate) fn check_real_git(&self, footprint: &BTreeMap<ViewPath, Ask>) -> Result<(), Error> {
        let has_read = |path: &str| footprint.get(&ViewPath::new(path)) == Some(&Ask::Content);
        if has_read("/forge/.git/index") && SYSTEM_PATH.iter().any(|folder| has_read(&format!("{folder}/git"))) {
            return Err(needs_the_whole_checkout("it runs Git in a way that needs all the files of the checkout"));
        }
        Ok(())
    }

    /// The path of the toolchain's own Git.
    fn real_git(&self) -> Result<Option<String>, Error> {
        for folder in SYSTEM_PATH {
            let git = format!("{folder}/git");
            if self.resolve(&ViewPath::new(&git))?.is_some() {
                return Ok(Some(git));
            }
        }
        Ok(None)
    }

    /// The top of the checkout, if the workspace is only a folder of it.
    fn checkout_above(&self) -> Result<Option<RealPath>, Error> {
        let root = &self.world.workspace.root;
        for folder in std::iter::successors(Some(root.clone()), RealPath::parent) {
            if self.generation.disk.stat(&folder.join(".git"))?.is_some() {
                return Ok(if folder == *root { None } else { Some(folder) });
            }
        }
        Ok(None)
    }
}
