//! Runs a GoogleTest binary: lists its cases, then adds one action for each shard.

mod judge;
mod listing;
mod report;

use std::sync::Arc;

use forge_engine::{Action, Blame, Expanded, Expansion, Link, NodeId, Problem, Work};

use self::judge::{ListingJudge, ShardJudge};
use self::listing::Name;
use crate::gpu::IfPresent;
use crate::testing::{REPORT, set_variable};

/// Expands `node`. `test` runs the binary, and `ready` is what it must see.
pub(crate) fn list_then_shard(
    context: &mut Expansion<'_>,
    node: NodeId,
    ready: NodeId,
    mut test: Action,
    shards: usize,
) -> Expanded {
    // Variables and not flags, which a binary with a `main` of its own might refuse.
    set_variable(&mut test, "GTEST_OUTPUT", format!("xml:{REPORT}"));
    let mut list = test.clone();
    list.info.kind = "list".into();
    list.arguments.push("--gtest_list_tests".into());
    list.resources.device = list.resources.device.map(IfPresent::of);
    list.judge = Some(Arc::new(ListingJudge));
    let list = context.graph.add_with(Work::Run(Arc::new(list)), Link::Sees, [ready]);
    context.graph.depend(node, Link::After, list);

    Expanded::Then(Work::expand(move |context, node| {
        let written = context.layer(list).map(|layer| report::read(layer, &context.world.store)).transpose()?.flatten();
        let names = listing::names(written.as_deref(), &context.output(list)?);
        let names = names.map_err(|why| Problem::new(Blame::Test, format!("{} {why}", test.info.target)))?;
        for shard in split(&test, names, shards)? {
            let shard = context.graph.add_with(Work::Run(Arc::new(shard)), Link::Sees, [ready]);
            context.graph.depend(node, Link::After, shard);
        }
        Ok(Expanded::Then(Work::Join))
    }))
}

fn split(test: &Action, names: Vec<Name>, shards: usize) -> Result<Vec<Action>, Problem> {
    let runs_disabled = test.arguments.iter().any(|argument| argument == "--gtest_also_run_disabled_tests")
        || test.environment.get("GTEST_ALSO_RUN_DISABLED_TESTS").is_some_and(|value| value != "0");
    let (mut disabled, runnable): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| name.is_disabled() && !runs_disabled);
    // A binary may make its cases for the cards that it finds. One empty shard then reports the missing card.
    let lacks_its_card = || test.resources.device.as_ref().is_some_and(|device| device.try_lease().is_err());
    if runnable.is_empty() && !lacks_its_card() {
        return Err(Problem::new(Blame::NoTests, format!("{} holds no case to run", test.info.target))
            .hint("check its `filter`, and that its binary is a GoogleTest program with enabled cases"));
    }
    let total = shards.min(runnable.len()).max(1);
    let shard = |index: usize| {
        let mut shard = test.clone();
        if total > 1 {
            shard.info.name = format!("shard {} of {total}", index + 1);
            for prefix in ["GTEST", "TEST"] {
                set_variable(&mut shard, &format!("{prefix}_TOTAL_SHARDS"), total.to_string());
                set_variable(&mut shard, &format!("{prefix}_SHARD_INDEX"), index.to_string());
                set_variable(&mut shard, &format!("{prefix}_SHARD_STATUS_FILE"), "/tmp/shard_status".into());
            }
        }
        // GoogleTest deals its enabled cases out in the order in which it lists them.
        let expected = runnable.iter().skip(index).step_by(total).cloned().collect();
        let judge = ShardJudge { name: shard.info.name.clone(), expected, disabled: std::mem::take(&mut disabled) };
        Action { judge: Some(Arc::new(judge)), ..shard }
    };
    Ok((0..total).map(shard).collect())
}
