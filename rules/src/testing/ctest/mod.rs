//! Runs the tests that CTest lists, each as an action of its own or in a batch.

mod batch;
mod lister;
mod listing;
mod order;
mod pattern;
mod single;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use forge_cache::Key;
use forge_engine::{
    Action, Blame, Command, Dependency, Expanded, GraphContext, NodeId, Pool, Problem, Sources, ViewPath, Work,
};
use rustc_hash::FxHashMap;

use self::batch::Batch;
use self::lister::{LISTING, Lister};
use self::listing::{Properties, Test, Variables};
use self::single::Single;
use super::tester::Predecessor;
use super::{Name, Shard, Tester, bucket, gtest, set_variable, shard_name};

/// Fewer gain little from sharing a process.
const SMALLEST_BATCH: usize = 8;
const LARGEST_BATCH: usize = 250;

/// The arguments of the tester's template are CTest's, and select the tests.
/// `batches` is their number for each program, where 0 lets forge choose. With `None`, no tests share a process.
pub(crate) fn run(
    mut tester: Tester,
    context: &mut GraphContext<'_>,
    node: NodeId,
    batches: Option<usize>,
) -> Expanded {
    tester.template.working_folder = ViewPath::build();
    let mut list = tester.template.clone();
    list.arguments = lister::arguments(&tester.template);
    (list.info.kind, list.info.name) = ("list".into(), "ctest".into());
    // Only `DISCOVERY_MODE PRE_TEST` would start a test's program here, and it is worth trying without the GPU.
    list.resources = Default::default();
    list.test_runner = Some(Arc::new(gtest::ListingRunner));
    let list = context.graph.add_with(Work::Run(Arc::new(list)), Dependency::Input, [tester.ready]);
    context.graph.depend(node, Dependency::OrderOnly, list);

    Expanded::Then(Work::expand(move |context, node| {
        let failure = |why: String| Problem::new(Blame::Test, format!("{}: {why}", tester.label()));
        let json = context.view_after(Some(list), Sources::Workspace).read(&ViewPath::new(LISTING))?;
        let tests = listing::parse(&json.unwrap_or_default());
        let mut tests = tests.map_err(|error| failure(format!("CTest's listing cannot be read: {error}")))?;
        if tests.iter().all(|test| test.properties.disabled) {
            return Err(tester
                .no_cases_problem("check its `filter` and `labels`, and that the project calls `enable_testing()`"));
        }
        if let Some(filter) = &tester.options.filter {
            // It may have been meant for a test of another kind.
            let filter = pattern::compile(filter);
            tests = order::select(tests, |test| filter.as_ref().is_some_and(|it| it.is_match(test.name.as_bytes())));
        }
        let (disabled, tests): (Vec<_>, Vec<_>) = tests.into_iter().partition(|test| test.properties.disabled);
        let mut shards = split(&tester, &tests, batches).map_err(failure)?;
        shards
            .iter_mut()
            .take(1)
            .for_each(|it| it.disabled.extend(disabled.iter().map(|test| Name::alone(&test.name))));
        Ok(tester.run(context, node, shards))
    }))
}

/// Tests that differ only in their case of GoogleTest.
struct BatchGroup<'a> {
    command: Vec<String>,
    members: Vec<(&'a Test, Name)>,
}

fn split(tester: &Tester, tests: &[Test], batches: Option<usize>) -> Result<Vec<Shard>, String> {
    let order = order::of(tests)
        .map_err(|test| format!("the test {} waits for itself, through DEPENDS or fixtures", test.name))?;
    let mut sizes = vec![0; tests.len()];
    order.group.iter().for_each(|group| sizes[*group] += 1);
    let (mut batch_groups, mut singles) = (BTreeMap::<_, BatchGroup<'_>>::new(), Vec::new());
    for &number in &order.sorted {
        let test = &tests[number];
        let is_free = batches.is_some() && sizes[order.group[number]] == 1 && tester.options.run_under.is_none();
        let Some((case, command)) = batch::case_and_command(test).filter(|_| is_free) else {
            singles.push((test, Some(number)));
            continue;
        };
        let kind = batch_groups.entry((command.clone(), Key::of(&test.properties)));
        kind.or_insert(BatchGroup { command, members: Vec::new() }).members.push((test, case));
    }
    let (many, few): (Vec<_>, Vec<_>) =
        batch_groups.into_values().partition(|batch_group| batch_group.members.len() >= SMALLEST_BATCH);
    singles.extend(few.into_iter().flat_map(|batch_group| batch_group.members).map(|(test, _)| (test, None)));

    let (mut shards, mut shard_indices, mut partition_groups) =
        (Vec::new(), FxHashMap::default(), FxHashMap::default());
    for (test, number) in singles {
        let group = number.map(|number| order.group[number]).filter(|group| sizes[*group] > 1);
        let mut shard = single(tester, test, group.is_some());
        shard.partition_group =
            group.map_or(shards.len(), |group| *partition_groups.entry(group).or_insert(shards.len()));
        let after = number.into_iter().flat_map(|number| &order.after[number]);
        shard.predecessors = after
            .map(|(earlier, must_pass)| Predecessor { shard: shard_indices[earlier], must_pass: *must_pass })
            .collect();
        shard_indices.extend(number.map(|number| (number, shards.len())));
        shards.push(shard);
    }
    for batch_group in many {
        add_batches(tester, batch_group, batches.unwrap_or(0), &mut shards)?;
    }
    Ok(shards)
}

fn single(tester: &Tester, test: &Test, is_ordered: bool) -> Shard {
    let mut template = tester.template.clone();
    template.info.name.clone_from(&test.name);
    template.leaves_temporary_files = is_ordered;
    let (action, mut single) = match action_of(&template, &test.command, &test.properties) {
        Ok((action, unset)) => (action, Single::new(test, unset)),
        Err(why) => {
            let mut single = Single::new(test, Variables::new());
            single.setup_error = Some(why);
            return Shard::new(template, 0, single);
        }
    };
    single.lister = (is_ordered && test.command.is_empty()).then(|| Lister::new(&template, &test.properties));
    Shard::new(action, 0, single)
}

fn add_batches(
    tester: &Tester,
    batch_group: BatchGroup<'_>,
    wanted: usize,
    shards: &mut Vec<Shard>,
) -> Result<(), String> {
    let (first, _) = batch_group.members[0];
    let (action, unset) = action_of(&tester.template, &batch_group.command, &first.properties)
        .map_err(|why| format!("{} {why}", first.name))?;
    let total = if wanted > 0 { wanted } else { batch_group.members.len().div_ceil(LARGEST_BATCH).next_power_of_two() };
    let mut batches = BTreeMap::<_, Batch>::new();
    for (test, case) in batch_group.members {
        let batch = batches.entry(bucket(test.name.as_bytes(), total)).or_default();
        batch.add(Single::new(test, unset.clone()), case);
    }
    let program = ViewPath::new(&batch_group.command[0]).name().to_string();
    for (index, batch) in batches {
        let mut action = action.clone();
        action.info.name = format!("{program}, {}", shard_name(index, total));
        while shards.iter().any(|other| other.action.info.name == action.info.name) {
            action.info.name.push('\'');
        }
        shards.push(Shard::new(action, shards.len(), batch));
    }
    Ok(())
}

fn apply(variables: &Variables, command: &mut Command) {
    for (name, value) in variables {
        match value {
            Some(value) => command.environment.insert(name.clone(), value.clone()),
            None => command.environment.remove(name),
        };
    }
}

/// Also gives the variables that it has to unset. The error is the end of a sentence about the test.
fn action_of(template: &Action, command: &[String], properties: &Properties) -> Result<(Action, Variables), String> {
    let mut action = template.clone();
    action.arguments = command.iter().map(|word| word.as_str().into()).collect();
    action.inputs = command.iter().take(1).map(|program| ViewPath::build().join(program)).collect();
    action.working_folder = properties.working_folder();
    set_variable(&mut action, "PWD", properties.working_folder());
    let mut unset = Variables::new();
    for (name, value) in properties.variables(|name| action.variable(name))? {
        match value {
            Some(value) => set_variable(&mut action, &name, value),
            None => _ = unset.insert(name, None),
        }
    }
    // With 0, CTest sets no limit.
    if let Some(seconds) = properties.timeout {
        action.timeout = Duration::try_from_secs_f64(seconds).ok().filter(|limit| !limit.is_zero());
    }
    action.resources.is_exclusive |= properties.run_serial;
    action.resources.cores = properties.processors.max(action.resources.cores);
    action
        .resources
        .pools
        .extend(properties.resource_lock.iter().map(|lock| Pool { name: format!("lock {lock}"), depth: 1 }));
    Ok((action, unset))
}
