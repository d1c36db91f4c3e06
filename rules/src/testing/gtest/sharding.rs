//! Divides a binary's listed cases among shards, or for `select = "functions"` among small groups.

use std::sync::Arc;

use forge_engine::{Action, GraphContext, NodeId, Problem};
use rustc_hash::FxHashMap;

use super::filter;
use super::listing::is_disabled;
use super::shard::GtestShard;
use crate::testing::layout::{self, Layout, Split};
use crate::testing::selected_program::{Group, SelectedProgram};
use crate::testing::{Name, Shard, Tester, name_of_set, set_shard, shard_name};

pub(super) struct Sharding<'a> {
    pub tester: &'a Tester,
    pub program: Option<Arc<SelectedProgram>>,
    pub group_size: Option<usize>,
}

impl Sharding<'_> {
    /// The shards of the listed cases that `--test-filter` admits. Without a selected program there are at most `max_shards`.
    pub fn split(
        mut self,
        names: Vec<Name>,
        max_shards: usize,
        listing: NodeId,
        context: &GraphContext<'_>,
    ) -> Result<(Layout, Vec<Shard>), Problem> {
        let tester = self.tester;
        let runs_disabled = runs_disabled(&tester.template);
        let (mut runnable, mut disabled): (Vec<_>, Vec<_>) =
            names.into_iter().partition(|name| runs_disabled || !is_disabled(name));
        let lists_nothing_to_run = runnable.is_empty();
        // A binary may make its cases for the GPUs that it finds. One empty shard then reports the missing GPU.
        if lists_nothing_to_run && !lacks_its_gpu(&tester.template) {
            let hint = "check its `filter`, and that its binary is a GoogleTest program with enabled cases";
            return Err(tester.no_cases_problem(hint));
        }

        let is_admitted =
            |name: &Name| tester.options.filter.as_ref().is_none_or(|it| filter::admits(it, &name.to_string()));
        disabled.retain(is_admitted);
        runnable.retain(is_admitted);
        if lists_nothing_to_run {
            self.program = None;
        }
        let split = match self.program {
            Some(_) => Split::Groups(self.group_size),
            None => Split::Shards(if lists_nothing_to_run { 1 } else { max_shards.min(runnable.len()) }),
        };
        let mut layout = Layout::of(runnable, split, tester, listing, context)?;
        layout.balance(|layout, numbers| {
            let mut shards = Vec::from_iter(self.shards_of(layout, &disabled).into_iter().map(Some));
            let actions = numbers.iter().filter_map(|number| Some(tester.action_of(shards[*number].take()?)));
            context.which_are_cached(actions.collect(), tester.ready)
        })?;
        let shards = self.shards_of(&layout, &disabled);
        Ok((layout, shards))
    }

    fn shards_of(&self, layout: &Layout, disabled: &[Name]) -> Vec<Shard> {
        let total = layout.shards.len();
        let uses_native_sharding = self.program.is_none()
            && self.tester.options.filter.is_none()
            && layout.shards == layout::in_turn(layout.shards.iter().map(Vec::len).sum(), total);
        let mut shards = Vec::with_capacity(total);
        let mut first_group_of_suite = FxHashMap::default();
        for (index, cases) in layout.shards.iter().enumerate() {
            let expected = layout.names_of(cases);
            let mut action = self.tester.template.clone();
            let mut group = None;
            if let Some(program) = &self.program {
                action.info.name = name_of_set(&expected[0].to_string(), expected.len());
                let suite = &expected[0].suite;
                first_group_of_suite.entry(suite.clone()).or_insert(index);
                group = Some(Group { program: program.clone(), suite: suite.clone() });
            } else if total > 1 {
                action.info.name = shard_name(index, total);
                set_shard(&mut action, "GTEST", index, total);
                set_shard(&mut action, "TEST", index, total);
            }
            shards.push(Shard { group, ..Shard::new(action, index, GtestShard { expected, uses_native_sharding }) });
        }
        // A disabled case is reported by a group of its own suite, so that it voids no other suite's pass. Without such a
        // group, the first shard reports it.
        for name in disabled {
            if let Some(shard) = shards.get_mut(first_group_of_suite.get(&name.suite).copied().unwrap_or(0)) {
                shard.disabled.push(name.clone());
            }
        }
        shards
    }
}

/// Whether `test` runs disabled cases too. As in GoogleTest, the last flag wins, and any flag wins over the variable.
fn runs_disabled(test: &Action) -> bool {
    let mut values = test.arguments.iter().filter_map(|word| word.strip_prefix(b"--gtest_also_run_disabled_tests"));
    match values.next_back() {
        Some(value) => !matches!(value, [b'=', b'0' | b'f' | b'F', ..]),
        None => test.environment.get("GTEST_ALSO_RUN_DISABLED_TESTS").is_some_and(|value| value != "0"),
    }
}

fn lacks_its_gpu(test: &Action) -> bool {
    test.resources.device.as_ref().is_some_and(|device| device.try_lease().is_err())
}
