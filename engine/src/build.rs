//! A build: a graph goes in, and results and events come out. Every command that runs an action does so here.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, LazyLock};

use crate::action_cache::ActionCache;
use crate::exec::{
    BuildPolicy, CachedRunner, DeterminismCheck, DeterminismRunner, DeviceCheckingRunner, Executor, LocalOrRemote,
    Policy, Runner, Shell, ShellRunner,
};
use crate::graph::{Graph, GraphContext};
use crate::model::{Event, NodeId, Origin, Problem};
use crate::scheduler::{Limits, schedule};
use crate::view::World;

/// All that is needed to bring a graph up to date.
pub struct Build<'a> {
    pub world: &'a Arc<World>,
    pub cache: &'a ActionCache,
    /// Runs actions on this machine, usually a [`crate::LocalExecutor`].
    pub local: &'a dyn Executor,
    /// Runs actions on other machines. Those that it does not take go to `local`.
    pub remote: Option<&'a dyn Executor>,
    pub policy: Policy,
    pub limits: Limits,
    pub debugging: Debugging<'a>,
    /// Describes this machine and its checkout, for the results that it makes. It may be slow, and is called once.
    pub origin: &'a (dyn Fn() -> Origin + Sync),
    /// Set when the user wants the build to stop.
    pub interrupted: &'a AtomicBool,
}

/// What is done with the actions that a user wants to look into.
#[derive(Clone, Copy)]
pub enum Debugging<'a> {
    None,
    Shell(&'a Shell),
    Determinism(&'a DeterminismCheck),
}

impl Build<'_> {
    /// Brings `roots` up to date, or as many of them as it can. The failure of an action is an event. An error means
    /// that the build was interrupted, or has to start again.
    pub fn run(&self, graph: &mut Graph, roots: &[NodeId], events: &mut dyn FnMut(Event)) -> Result<(), Problem> {
        let _phase = tracing::debug_span!("schedule").entered();
        let origin = LazyLock::new(self.origin);
        let local = self.local;
        let executor = LocalOrRemote { local, remote: self.remote };
        let get_origin = || origin.clone();
        let cached = CachedRunner::new(self.world, self.cache, &executor, &self.policy, &get_origin);
        let debugged: &dyn Runner = match self.debugging {
            Debugging::None => &cached,
            Debugging::Shell(shell) => &ShellRunner { inner: &cached, executor: local, world: self.world, shell },
            Debugging::Determinism(check) => {
                &DeterminismRunner { inner: &cached, executor: &executor, world: self.world, check }
            }
        };
        let runner = DeviceCheckingRunner { inner: debugged };

        std::thread::scope(|scope| {
            // Finding the build's origin takes some milliseconds, which the first action would otherwise wait for.
            if self.policy.builds == BuildPolicy::Run {
                scope.spawn(|| LazyLock::force(&origin));
            }
            let context = GraphContext { graph, world: self.world, events };
            schedule(context, roots, &runner, &self.limits, self.interrupted)
        })
    }
}
