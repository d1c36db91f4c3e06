//! What keeps two actions from running at the same time, on this machine and on a farm alike.

use forge_cache::Key;

use crate::model::{Pool, Resources};

/// The properties of an action that limit which other actions may run beside it.
pub(super) struct Constraints {
    recipe_key: Key,
    pools: Vec<Pool>,
}

impl Constraints {
    pub fn new(recipe_key: Key, resources: &Resources) -> Self {
        Self { recipe_key, pools: resources.pools.clone() }
    }

    /// An action waits while one of its pools is full. It also waits for a running action with the same recipe, whose
    /// result is likely to serve both.
    pub fn must_wait_for<'a>(&self, mut running: impl Iterator<Item = &'a Self> + Clone) -> bool {
        for pool in &self.pools {
            let running_in_pool = running.clone().filter(|other| other.pools.contains(pool)).count();
            if running_in_pool >= pool.depth.max(1) {
                return true;
            }
        }
        running.any(|other| other.recipe_key == self.recipe_key)
    }
}
