//! What `forge lock` has to do.

use std::collections::BTreeSet;
use std::sync::Arc;

use forge_engine::{Graph, NodeId, Problem, World};

use crate::Request;
use crate::analysis::Analyser;
use crate::fetch::Fetcher;
use crate::label::covers;
use crate::plan::{check_parameters, targets_beneath};

pub struct LockPlan {
    pub graph: Graph,
    /// Every external source of the workspace is pinned once these are done.
    pub pins: Vec<NodeId>,
    fetcher: Arc<Fetcher>,
}

impl LockPlan {
    /// The request's patterns are the targets to pin anew.
    pub fn new(world: &Arc<World>, request: &Request) -> Result<Self, Problem> {
        let loader = crate::analysis::new_loader(world, request);
        let mut analyser = Analyser::new(&loader, request);
        for target in targets_beneath(&loader, "")? {
            analyser.analyse(&target.label, false)?;
        }
        check_parameters(&loader)?;
        let (fetcher, registry) = (analyser.fetcher, analyser.registry.into_inner());
        let (labels, mut to_update) = (|| registry.pins.iter().map(|(label, _)| label), Vec::new());
        for pattern in &request.patterns {
            let selected: Vec<_> = labels().filter(|label| covers(&pattern.selects, label)).cloned().collect();
            if selected.is_empty() {
                let known = Vec::from_iter(BTreeSet::from_iter(labels().map(ToString::to_string)));
                let problem = Problem::input("`--update` names no source or toolchain that forge.lock pins");
                return Err(problem.hint(format!("there are: {}", known.join(", "))));
            }
            to_update.extend(selected);
        }
        fetcher.pins.to_update.get_or_init(|| to_update);
        Ok(Self { pins: registry.pins.iter().map(|(_, node)| *node).collect(), graph: registry.graph, fetcher })
    }

    /// Drops the pins that nothing uses, unless a failure has left it unknown which those are.
    pub fn prune(&self) -> Result<(), Problem> {
        if self.pins.iter().all(|&pin| self.graph.is_done(pin)) { self.fetcher.pins.prune() } else { Ok(()) }
    }
}
