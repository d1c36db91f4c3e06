//! Lets the steps of a build pass files through `/tmp`, their home folder and `/dev/shm`, as they can in a plain build.
//!
//! Few builds do, and nearly every tool makes files with random names there. So while a view has nothing in such a folder,
//! the footprint says just that, and has no such name.

use std::sync::LazyLock;

use forge_sandbox::temporary::{self, SHARED_MEMORY, TMP};
use forge_sandbox::{Ask, ViewPath};
use regex::bytes::Regex;

use super::Execution;
use crate::model::{Action, Sources};
use crate::view::ActionView;

/// The names that tools make up for a temporary file.
const RANDOM_NAMES: [&str; 6] = [
    // GCC and make.
    r"^(cc|Gm)[[:alnum:]]{6}(\.|$)",
    // Clang, and LLVM's other tools.
    r"-[0-9a-f]{6}(\.|$)",
    // Python's `tempfile` and `multiprocessing`.
    r"^(tmp|pymp-|sem\.mp-)[a-z0-9_]{8}(\.|$)",
    // `mktemp`.
    r"^tmp\.[[:alnum:]]{10}$",
    // Here-documents of Bash, and glibc's `sem_open` and `tmpfile`.
    r"^(sh-thd\.|sem\.|tmpf)[[:alnum:]]{6}$",
    // nvcc.
    r"^tmpxft_",
];

/// In a footprint, this name in a temporary folder stands for the random names that the action has tried there.
pub(crate) const ANY_RANDOM_NAME: &str = "a random name";

pub(crate) fn looks_random(name: &[u8]) -> bool {
    static RANDOM_NAME: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&RANDOM_NAMES.join("|")).expect("the patterns are valid"));
    RANDOM_NAME.is_match(name)
}

/// Whether `action` is one of those that stand for a plain build's.
fn shares_temporary_folders(action: &Action) -> bool {
    matches!(action.sources, Sources::Workspace)
}

/// Gives [`forge_sandbox::Command::temporary_from_view`].
///
/// A step that may run any tool has them even if they are empty. Its footprint then shows a search for another step's
/// file, although it does not depend on that step.
pub(super) fn folders_from_view(action: &Action, view: &ActionView) -> Vec<ViewPath> {
    let mut folders = Vec::new();
    let may_search = action.leaves_temporary_files && action.runs_any_tool;
    // A test's `/dev/shm` is to stay real memory, since MPI and NCCL send their data through it.
    for (folder, is_observed) in [(TMP, may_search), (SHARED_MEMORY, may_search && !action.has_test_runner())] {
        let folder = ViewPath::new(folder);
        if shares_temporary_folders(action) && (is_observed || view.is_in_a_layer(&temporary::in_view(&folder))) {
            folders.push(folder);
        }
    }
    folders
}

/// Says in the footprint which temporary folders were empty, in place of the random names that were absent from them.
pub(super) fn settle_footprint(execution: &mut Execution, action: &Action, view: &ActionView) {
    if !shares_temporary_folders(action) {
        return;
    }
    for folder in [TMP, SHARED_MEMORY] {
        let folder = temporary::in_view(&ViewPath::new(folder));
        if view.is_in_a_layer(&folder) {
            continue;
        }
        let footprint = &mut execution.footprint;
        if footprint.contains_key(&folder) {
            let length = footprint.len();
            footprint.retain(|path, _| !(path.parent().as_ref() == Some(&folder) && looks_random(path.name())));
            if footprint.len() < length {
                footprint.insert(folder.join(ANY_RANDOM_NAME), Ask::Kind);
            }
        }
        footprint.entry(folder).or_insert(Ask::Kind);
    }
}
