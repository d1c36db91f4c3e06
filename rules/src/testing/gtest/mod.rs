//! Runs a GoogleTest binary: lists its cases, then adds one action for each shard.

mod filter;
mod listing;
mod shard;

pub use self::listing::fuzz;

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_engine::{Action, Blame, Expanded, Expansion, Link, NodeId, Problem, Work};

pub(super) use self::listing::ListingJudge;
use self::listing::is_disabled;
use self::shard::Cases;
pub(super) use self::shard::run_cases;
use super::{Name, REPORT, Shard, Tester, junit, set_shard, shard_name};
use crate::gpu::IfPresent;

/// Variables and not flags, which a binary with a `main` of its own might refuse.
pub(super) fn ask_for_a_report(environment: &mut BTreeMap<String, String>) {
    environment.insert("GTEST_OUTPUT".into(), format!("xml:{REPORT}"));
}

/// The tester's template runs the binary.
pub(crate) fn run(mut tester: Tester, context: &mut Expansion<'_>, node: NodeId, shards: usize) -> Expanded {
    ask_for_a_report(Arc::make_mut(&mut tester.template.environment));
    let mut list = tester.template.clone();
    list.info.kind = "list".into();
    list.arguments.push("--gtest_list_tests".into());
    list.resources.device = list.resources.device.map(IfPresent::of);
    list.judge = Some(Arc::new(ListingJudge));
    let list = context.graph.add_with(Work::Run(Arc::new(list)), Link::Sees, [tester.ready]);
    context.graph.depend(node, Link::After, list);

    Expanded::Then(Work::expand(move |context, node| {
        let written = context.layer(list).map(|layer| junit::read(layer, &context.world.store)).transpose()?.flatten();
        let names = match written {
            Some(report) => listing::from_report(report),
            None => Ok(listing::from_text(&context.output(list)?)),
        };
        let names = names.map_err(|why| Problem::new(Blame::Test, format!("{} {why}", tester.label())))?;
        let shards = split(&tester, names, tester.shard_count(shards))?;
        Ok(tester.run(context, node, shards))
    }))
}

/// As GoogleTest reads it: the last flag wins, and any flag wins over the variable.
fn runs_disabled(test: &Action) -> bool {
    let mut values = test.arguments.iter().filter_map(|word| word.strip_prefix(b"--gtest_also_run_disabled_tests"));
    match values.next_back() {
        Some(value) => !matches!(value, [b'=', b'0' | b'f' | b'F', ..]),
        None => test.environment.get("GTEST_ALSO_RUN_DISABLED_TESTS").is_some_and(|value| value != "0"),
    }
}

fn split(tester: &Tester, mut names: Vec<Name>, shards: usize) -> Result<Vec<Shard>, Problem> {
    let (test, wanted) = (&tester.template, tester.options.filter.as_deref());
    let runs_disabled = runs_disabled(test);
    let is_runnable = |name: &Name| runs_disabled || !is_disabled(name);
    // A binary may make its cases for the cards that it finds. One empty shard then reports the missing card.
    let lacks_its_card = || test.resources.device.as_ref().is_some_and(|device| device.try_lease().is_err());
    let is_empty = !names.iter().any(is_runnable);
    if is_empty && !lacks_its_card() {
        return Err(
            tester.holds_no_case("check its `filter`, and that its binary is a GoogleTest program with enabled cases")
        );
    }
    names.retain(|name| wanted.is_none_or(|wanted| filter::admits(wanted, &name.to_string())));
    let (runnable, mut disabled): (Vec<_>, Vec<_>) = names.into_iter().partition(is_runnable);
    let total = shards.min(runnable.len()).max(is_empty.into());
    let shard = |index: usize| {
        let mut action = test.clone();
        if total > 1 {
            action.info.name = shard_name(index, total);
            ["GTEST", "TEST"].into_iter().for_each(|prefix| set_shard(&mut action, prefix, index, total));
        }
        // GoogleTest deals its enabled cases out in the order in which it lists them.
        let expected = runnable.iter().skip(index).step_by(total).cloned().collect();
        let shard = Shard::new(action, index, Cases { expected, is_dealt: wanted.is_none() });
        Shard { disabled: std::mem::take(&mut disabled), ..shard }
    };
    Ok((0..total).map(shard).collect())
}
