//! Runs a GoogleTest binary: lists its cases, then adds one action for each shard.

mod filter;
mod listing;
mod shard;

pub use self::listing::fuzz;

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_engine::{Action, Blame, Dependency, Expanded, GraphContext, NodeId, Problem, Work};

pub(super) use self::listing::ListingRunner;
use self::listing::is_disabled;
use self::shard::GtestShard;
pub(super) use self::shard::run_cases;
use super::{Name, REPORT, Shard, Tester, junit, set_shard, shard_name};
use crate::gpu::IfPresent;

/// Asks GoogleTest for its XML report. A variable does it, since a binary with its own `main` might refuse a flag.
pub(super) fn request_xml_report(environment: &mut BTreeMap<String, String>) {
    environment.insert("GTEST_OUTPUT".into(), format!("xml:{REPORT}"));
}

/// Expands `node` into the listing of a binary's cases, and then its shards. `tester.template` runs the binary.
pub(crate) fn run(mut tester: Tester, context: &mut GraphContext<'_>, node: NodeId, shards: usize) -> Expanded {
    request_xml_report(Arc::make_mut(&mut tester.template.environment));
    let list_work = Work::Run(Arc::new(listing_action(&tester.template)));
    let list_node = context.graph.add_with(list_work, Dependency::Input, [tester.ready]);
    context.graph.depend(node, Dependency::OrderOnly, list_node);

    Expanded::Then(Work::expand(move |context, node| {
        let names = listed_cases(&tester, context, list_node)?;
        let shards = split_into_shards(&tester, names, tester.shard_count(shards))?;
        Ok(tester.run(context, node, shards))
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

/// Whether `test` runs disabled cases too. As in GoogleTest, the last flag wins, and any flag wins over the variable.
fn runs_disabled(test: &Action) -> bool {
    let mut values = test.arguments.iter().filter_map(|word| word.strip_prefix(b"--gtest_also_run_disabled_tests"));
    match values.next_back() {
        Some(value) => !matches!(value, [b'=', b'0' | b'f' | b'F', ..]),
        None => test.environment.get("GTEST_ALSO_RUN_DISABLED_TESTS").is_some_and(|value| value != "0"),
    }
}

/// Divides the listed cases that `--test-filter` admits among at most `max_shards` shards.
fn split_into_shards(tester: &Tester, mut names: Vec<Name>, max_shards: usize) -> Result<Vec<Shard>, Problem> {
    let template = &tester.template;
    let runs_disabled = runs_disabled(template);
    let is_runnable = |name: &Name| runs_disabled || !is_disabled(name);
    let lists_nothing_to_run = !names.iter().any(is_runnable);
    // A binary may make its cases for the GPUs that it finds. One empty shard then reports the missing GPU.
    if lists_nothing_to_run && !lacks_its_gpu(template) {
        let hint = "check its `filter`, and that its binary is a GoogleTest program with enabled cases";
        return Err(tester.no_cases_problem(hint));
    }

    let test_filter = tester.options.filter.as_deref();
    if let Some(test_filter) = test_filter {
        names.retain(|name| filter::admits(test_filter, &name.to_string()));
    }
    let (runnable, mut disabled): (Vec<_>, Vec<_>) = names.into_iter().partition(is_runnable);
    let total = if lists_nothing_to_run { 1 } else { max_shards.min(runnable.len()) };

    let mut shards = Vec::with_capacity(total);
    for index in 0..total {
        let mut action = template.clone();
        if total > 1 {
            action.info.name = shard_name(index, total);
            set_shard(&mut action, "GTEST", index, total);
            set_shard(&mut action, "TEST", index, total);
        }
        // GoogleTest gives its enabled cases to the shards in turn, in the order in which it lists them.
        let expected = runnable.iter().skip(index).step_by(total).cloned().collect();
        let mut shard = Shard::new(action, index, GtestShard { expected, uses_native_sharding: test_filter.is_none() });
        // The first shard reports all disabled cases.
        shard.disabled = std::mem::take(&mut disabled);
        shards.push(shard);
    }
    Ok(shards)
}

fn lacks_its_gpu(test: &Action) -> bool {
    test.resources.device.as_ref().is_some_and(|device| device.try_lease().is_err())
}
