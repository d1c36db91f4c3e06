//! Which sources are as Git checked them out.
//!
//! The real times of those differ from clone to clone and mean nothing, so actions get times that follow from their
//! paths. The files of one folder share a time, as they nearly always do in a fresh clone: `make` then leaves a checked-in
//! `parser.c` alone. Folders differ by whole seconds, in Git's order, so `file(COPY)` tells two files of one name apart.

use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::FileTime;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use super::Seen;
use super::git::git_in;
use crate::model::RealPath;

/// The checkout that each folder belongs to, as far as the build has asked.
#[derive(Default)]
pub(crate) struct Checkouts(Mutex<FxHashMap<RealPath, Option<Arc<Checkout>>>>);

struct Checkout {
    /// For each of Git's files, the position of its folder in Git's order, or `None` if the file is changed.
    ranks: FxHashMap<RealPath, Option<i64>>,
    listed_at: FileTime,
}

/// A submodule's ranks start this far from those of the repository around it, for each folder on the way to it.
const RANKS_FOR_A_LEVEL: i64 = 10_000;

impl Checkouts {
    /// The position of the file's folder in its checkout, or `None` if the file is changed or not Git's.
    pub(super) fn rank_of(&self, file: &Seen, workspace: &RealPath) -> Option<i64> {
        let checkout = checkout_at(&file.path.parent()?, workspace, &mut self.0.lock())?;
        if file.signature.may_have_changed_since(checkout.listed_at) {
            return None;
        }
        *checkout.ranks.get(&file.path)?
    }

    /// Whether `file` lies in a Git checkout, and Git does not track it.
    pub(super) fn is_untracked(&self, file: &RealPath, workspace: &RealPath) -> bool {
        let checkout = file.parent().and_then(|folder| checkout_at(&folder, workspace, &mut self.0.lock()));
        checkout.is_some_and(|checkout| !checkout.ranks.contains_key(file))
    }
}

fn checkout_at(
    folder: &RealPath,
    workspace: &RealPath,
    known: &mut FxHashMap<RealPath, Option<Arc<Checkout>>>,
) -> Option<Arc<Checkout>> {
    if let Some(checkout) = known.get(folder) {
        return checkout.clone();
    }
    let has_git = |folder: &RealPath| folder.join(".git").as_path().exists();
    let checkout = match folder.under(workspace) {
        None => None,
        Some(relative) if relative.is_empty() => {
            let is_in_a_checkout = std::iter::successors(Some(folder.clone()), RealPath::parent).any(|it| has_git(&it));
            if is_in_a_checkout { Checkout::list(folder, 0) } else { None }
        }
        Some(relative) if has_git(folder) => {
            let depth = relative.split_str("/").count().min(8) as i64;
            Checkout::list(folder, depth * RANKS_FOR_A_LEVEL)
        }
        Some(_) => checkout_at(&folder.parent()?, workspace, known),
    };
    known.insert(folder.clone(), checkout.clone());
    checkout
}

impl Checkout {
    /// `None` if Git cannot say. All files then count as changed, which is safe.
    fn list(folder: &RealPath, first_rank: i64) -> Option<Arc<Self>> {
        let listed_at = FileTime::now();
        let mut git = git_in(folder);
        // Each file is listed with the tag `H`, and a changed one again with `C`.
        git.args(["ls-files", "-z", "-t", "--cached", "--modified"]);
        let output = git.output().ok().filter(|output| output.status.success())?;
        let mut folder_ranks = FxHashMap::default();
        let mut ranks = FxHashMap::default();
        for (tag, name) in output.stdout.split_str("\0").filter_map(|line| line.split_once_str(" ")) {
            let path = folder.join(name);
            if tag == b"H" {
                let next_rank = first_rank + folder_ranks.len() as i64;
                let rank = *folder_ranks.entry(path.parent()).or_insert(next_rank);
                ranks.insert(path, Some(rank));
            } else {
                ranks.insert(path, None);
            }
        }
        Some(Arc::new(Self { ranks, listed_at }))
    }
}
