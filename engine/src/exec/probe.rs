//! Looks actions up that are not in the graph, so that the rules can choose which ones to add.

use std::sync::Arc;

use super::Job;
use super::steady_view::in_steady_view;
use crate::action_cache::{ActionCache, Recipe, Search};
use crate::model::Problem;
use crate::view::World;

/// A lookup may wait for a remote cache, so there are more threads than cores.
const THREADS: usize = 16;

pub(crate) fn which_are_cached(world: &Arc<World>, jobs: &[Job]) -> Result<Vec<bool>, Problem> {
    let cache = &ActionCache::new(world.store.clone());
    let is_cached = |job: &Job| {
        in_steady_view(world, job, |view| {
            let tiers = Vec::from_iter(world.store.tiers().take(if job.action.shareable { usize::MAX } else { 1 }));
            let search = Search { cache, action: &job.action, view, tiers: &tiers, runs_remotely: false };
            Ok(search.find(Recipe::of(&job.action, view)?.key())?.is_some())
        })
    };
    std::thread::scope(|scope| {
        let shares = jobs.chunks(jobs.len().div_ceil(THREADS).max(1));
        let threads = Vec::from_iter(shares.map(|jobs| scope.spawn(|| Vec::from_iter(jobs.iter().map(is_cached)))));
        threads
            .into_iter()
            .flat_map(|thread| thread.join().unwrap_or_else(|it| std::panic::resume_unwind(it)))
            .collect()
    })
}
