//! What makes one action wait for another, here and on a farm alike.

use forge_cache::Key;

use crate::{Pool, Resources};

pub(super) struct Turn {
    recipe: Key,
    pools: Vec<Pool>,
}

impl Turn {
    pub fn of(recipe: Key, resources: &Resources) -> Self {
        Self { recipe, pools: resources.pools.clone() }
    }

    /// It waits for room in its pools, and for a twin, whose result is likely to be its own.
    pub fn must_wait_for<'a>(&self, running: impl Iterator<Item = &'a Self> + Clone) -> bool {
        let in_pool = |pool| running.clone().filter(|other| other.pools.contains(pool)).count();
        self.pools.iter().any(|pool| in_pool(pool) >= pool.depth.max(1))
            || running.clone().any(|other| other.recipe == self.recipe)
    }
}
