//! Which folders of the checkout an unobserved run goes without.
//!
//! Nothing sees what such a run reads, so it needs a copy of all that it might. A checkout may hold gigabytes that no action
//! wants, such as old build folders. So a folder that the traced attempt has not been near stays empty, under a
//! [`crate::mount_watch::MountWatch`]. If the command goes there, its run is discarded, and the next one has the folder.

use rustc_hash::FxHashSet;

use crate::{Question, ViewPath};

/// After so many runs that have each wanted another folder, the command gets them all.
const MOST_DISCARDED_RUNS: usize = 2;

#[derive(Default)]
pub(crate) struct Wanted {
    /// The paths that the traced attempt has asked about. `None` if everything is wanted.
    visited: Option<FxHashSet<ViewPath>>,
    /// The folders that are wanted with all that is in them.
    whole: Vec<ViewPath>,
    discarded_runs: usize,
}

impl Wanted {
    pub fn after_tracing(footprint: Vec<Question>) -> Self {
        Self { visited: Some(footprint.into_iter().map(|question| question.path).collect()), ..Self::default() }
    }

    pub fn leaves_out(&self, folder: &ViewPath) -> bool {
        folder.under(ViewPath::sources()).is_some_and(|rest| !rest.is_empty())
            && self.visited.as_ref().is_some_and(|visited| !visited.contains(folder))
            && !self.whole.iter().any(|whole| folder.under(whole).is_some())
    }

    /// Notes that a run has gone into these `folders`, which were left out.
    pub fn add(&mut self, folders: Vec<ViewPath>) {
        self.whole.extend(folders);
        self.discarded_runs += 1;
        if self.discarded_runs == MOST_DISCARDED_RUNS {
            self.visited = None;
        }
    }
}
