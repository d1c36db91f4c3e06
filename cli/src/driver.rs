//! Gives the engine's [`Build`] what it needs from this machine: a sandbox, a farm, limits, and Ctrl-C.

use std::sync::Arc;

use forge_engine::{
    Action, ActionCache, Build, BuildPolicy, Debugging, Event, Executor, Graph, GraphContext, Limits, LocalExecutor,
    NodeId, Policy, Problem, Work, World,
};
use forge_farm::RemoteExecutor;
use forge_remote::Farm;
use forge_sandbox::Sandbox;

use crate::interrupt::INTERRUPTED;
use crate::origin;
use crate::settings::Settings;

/// Every command that looks up or runs an action does so through this.
pub struct Driver<'a> {
    pub world: &'a Arc<World>,
    policy: Policy,
    cache: ActionCache,
    pub sandbox: Arc<dyn Sandbox>,
    pub farm: Option<&'a Farm>,
    pub limits: Limits,
    pub watches_memory: bool,
    pub debugging: Debugging<'a>,
}

impl<'a> Driver<'a> {
    /// A driver that runs everything on this machine, and stops at the first failure.
    pub fn new(world: &'a Arc<World>, settings: &Settings, policy: Policy) -> Self {
        let sandbox = Arc::from(settings.sandbox_choice().sandbox());
        world.use_sandbox(&sandbox);
        Self {
            world,
            policy,
            cache: ActionCache::new(world.store.clone()),
            sandbox,
            farm: None,
            limits: Limits::of_this_machine(&world.store, settings.jobs, false),
            watches_memory: false,
            debugging: Debugging::None,
        }
    }

    /// Replaces the driver's own sandbox by one that has been got ready.
    pub fn use_sandbox(&mut self, sandbox: Arc<dyn Sandbox>) {
        self.world.use_sandbox(&sandbox);
        self.sandbox = sandbox;
    }

    /// See [`Build::run`].
    pub fn run(&self, graph: &mut Graph, roots: &[NodeId], events: &mut dyn FnMut(Event)) -> Result<(), Problem> {
        let Self { world, watches_memory, debugging, .. } = *self;
        let remote = self.farm.map(|farm| RemoteExecutor::new(world, farm));
        let mut limits = self.limits.clone();
        if let Some(farm) = self.farm {
            limits.remote_jobs = farm.options.jobs;
        }
        let build = Build {
            world,
            cache: &self.cache,
            local: &LocalExecutor { sandbox: &*self.sandbox, watches_memory },
            remote: remote.as_ref().map(|remote| remote as &dyn Executor),
            policy: self.policy.clone(),
            limits,
            debugging,
            origin: &|| origin::of_this_build(world.workspace.root.as_path()),
            interrupted: &INTERRUPTED,
        };
        build.run(graph, roots, events)
    }
}

/// Runs one action. If it succeeds, gives what `read` makes of that.
pub fn run_one_action<T>(
    world: &Arc<World>,
    action: Action,
    settings: &Settings,
    events: &mut dyn FnMut(Event),
    read: impl FnOnce(&GraphContext<'_>, NodeId) -> Result<T, Problem>,
) -> Result<Option<T>, Problem> {
    let mut graph = Graph::default();
    let node = graph.add(Work::Run(Arc::new(action)));
    Driver::new(world, settings, Policy::without_tests(BuildPolicy::Run)).run(&mut graph, &[node], events)?;
    if !graph.is_done(node) {
        return Ok(None);
    }
    read(&GraphContext { graph: &mut graph, world, events }, node).map(Some)
}
