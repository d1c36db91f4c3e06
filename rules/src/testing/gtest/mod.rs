//! Runs a GoogleTest binary: lists its cases, then adds one action for each shard.

mod filter;
mod listing;
mod shard;
mod sharding;

pub use self::listing::fuzz;

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_engine::{Action, Blame, Dependency, Expanded, GraphContext, NodeId, Problem, Work};

pub(super) use self::listing::ListingRunner;
pub(super) use self::shard::run_cases;
use self::sharding::Sharding;
use super::{Name, REPORT, Select, Tester, junit, selection};
use crate::gpu::IfPresent;

/// Asks GoogleTest for its XML report. A variable does it, since a binary with its own `main` might refuse a flag.
pub(super) fn request_xml_report(environment: &mut BTreeMap<String, String>) {
    environment.insert("GTEST_OUTPUT".into(), format!("xml:{REPORT}"));
}

/// Expands `node` into the listing of a binary's cases, and then its shards. `tester.template` runs the binary.
pub(crate) fn run(
    mut tester: Tester,
    context: &mut GraphContext<'_>,
    node: NodeId,
    shards: usize,
    select: Option<Select>,
) -> Expanded {
    request_xml_report(Arc::make_mut(&mut tester.template.environment));
    let list_work = Work::Run(Arc::new(listing_action(&tester.template)));
    let list_node = context.graph.add_with(list_work, Dependency::Input, [tester.ready]);
    context.graph.depend(node, Dependency::OrderOnly, list_node);
    let pending = select.map(|_| selection::prepare(&tester, tester.template.clone(), context));
    if let Some(pending) = &pending {
        context.graph.depend(node, Dependency::OrderOnly, pending.node);
    }

    Expanded::Then(Work::expand(move |context, node| {
        let names = listed_cases(&tester, context, list_node)?;
        let program = pending.and_then(|pending| pending.program());
        let group_size = select.and_then(|select| select.group_size);
        let sharding = Sharding { tester: &tester, program, group_size };
        let (layout, shards) = sharding.split(names, tester.shard_count(shards), list_node, context)?;
        let runs = tester.start_all(context, node, shards);
        Ok(Expanded::Then(Work::expand(move |context, _| {
            layout.save(&runs, tester.template.shareable, context)?;
            Ok(Expanded::Then(tester.conclusion(runs)))
        })))
    }))
}

/// The action that asks the binary for its cases.
fn listing_action(template: &Action) -> Action {
    let mut action = template.clone();
    action.info.kind = "list".into();
    action.arguments.push("--gtest_list_tests".into());
    action.resources.device = action.resources.device.map(IfPresent::of);
    action.test_runner = Some(Arc::new(ListingRunner));
    action
}

/// The cases that `list_node` has found: from its XML report if it wrote one, or else from what it printed.
fn listed_cases(tester: &Tester, context: &GraphContext<'_>, list_node: NodeId) -> Result<Vec<Name>, Problem> {
    let report = match context.layer(list_node) {
        Some(layer) => junit::read(layer, &context.world.store)?,
        None => None,
    };
    let names = match report {
        Some(report) => listing::from_report(report),
        None => Ok(listing::from_text(&context.output(list_node)?)),
    };
    names.map_err(|why| Problem::new(Blame::Test, format!("{} {why}", tester.label())))
}
