//! Gives an action a view whose files do not change under it.

use std::sync::Arc;

use forge_sandbox::Error;

use super::Job;
use crate::model::{Blame, Problem};
use crate::view::{ActionView, GitAccess, World};

/// How often an action is tried while its sources keep changing.
const MOST_TRIES: usize = 4;

pub(crate) fn view_of(world: &Arc<World>, job: &Job) -> Arc<ActionView> {
    let action = &job.action;
    let mut view = ActionView::new(world, job.visible.clone(), action.sources.clone(), action.network);
    view.compares_times = action.runs_any_tool;
    view.selection = action.selection.clone();
    if !action.sees_git {
        view.git = GitAccess::Hidden;
    }
    Arc::new(view.in_toolchain(&action.toolchain))
}

/// Does `work` in the job's view. If a file changes under it, the work is void, and is done again on a new look at the disk.
pub(crate) fn in_steady_view<T>(
    world: &Arc<World>,
    job: &Job,
    mut work: impl FnMut(&Arc<ActionView>) -> Result<T, Error>,
) -> Result<T, Problem> {
    let mut tries = 0;
    loop {
        tries += 1;
        match work(&view_of(world, job)) {
            Err(Error::Cache(forge_cache::Error::Changed(path))) if tries == MOST_TRIES => {
                return Err(Problem::new(Blame::Action, format!("{} keeps changing", path.display()))
                    .hint("stop what writes to it, or list it under `exclude` in forge.toml"));
            }
            Err(Error::Cache(forge_cache::Error::Changed(_))) => world.replace_disk(),
            outcome => return Ok(outcome?),
        }
    }
}
