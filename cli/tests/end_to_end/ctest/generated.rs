//! Random projects, whose every verdict must be the real CTest's.
//!
//! `FORGE_CTEST_SEEDS=0..100` tries more of them.

use std::collections::BTreeSet;

use super::{project, verdicts_of_ctest};
use crate::random::Dice;

const TESTS_IN_A_PROJECT: usize = 14;

/// `@` stands for a file that other tests use too.
const SCRIPTS: [&str; 14] = [
    "true",
    "true",
    "false",
    "exit 77",
    "echo good",
    "echo bad && false",
    "kill -SEGV $$",
    "test $WORD = set",
    "touch @",
    "touch @ && false",
    "test -e @",
    "test ! -e @",
    "rm @",
    "echo line >> @ && test $(wc -l < @) = 1",
];
const PROPERTIES: [&str; 15] = [
    "WILL_FAIL ON",
    "DISABLED ON",
    "SKIP_RETURN_CODE 77",
    "SKIP_REGULAR_EXPRESSION bad",
    "PASS_REGULAR_EXPRESSION good",
    "FAIL_REGULAR_EXPRESSION go+d",
    "ENVIRONMENT WORD=set",
    "ENVIRONMENT_MODIFICATION WORD=string_append:set",
    "REQUIRED_FILES @",
    "WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}",
    "COST 5",
    "RUN_SERIAL ON",
    "RESOURCE_LOCK lock",
    "PROCESSORS 2",
    "TIMEOUT 60",
];

fn generate(dice: &mut Dice) -> String {
    // A test waits only for those of a lower rank, so there is no cycle. The ranks are in no order of the file's.
    let ranks = Vec::from_iter((0..TESTS_IN_A_PROJECT).map(|_| dice.below(3)));
    let mut lists = String::new();
    for (number, rank) in ranks.iter().enumerate() {
        let mut properties = Vec::from_iter((0..dice.below(3)).map(|_| dice.pick(&PROPERTIES).to_owned()));
        if dice.below(3) == 0 {
            properties.push(format!("FIXTURES_{} f{}", ["SETUP", "REQUIRED", "CLEANUP"][*rank], dice.below(2)));
        }
        let other = dice.below(TESTS_IN_A_PROJECT);
        if dice.below(3) == 0 && ranks[other] < *rank {
            properties.push(format!("DEPENDS t{other}"));
        }
        let line = format!("sh(t{number} \"{}\" {})\n", dice.pick(&SCRIPTS), properties.join(" "));
        lists += &line.replace('@', &format!("file{}", dice.below(3)));
    }
    lists
}

#[test]
fn every_verdict_of_a_random_project_is_ctests() {
    let seeds = std::env::var("FORGE_CTEST_SEEDS").unwrap_or_else(|_| "0..8".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let mut seen = BTreeSet::new();
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        let lists = generate(&mut Dice::new(seed));
        let workspace = project("", &lists, &[]);
        let expected = verdicts_of_ctest(&workspace);
        let status = if expected.values().all(|verdict| verdict == "passed" || verdict == "skipped") { 0 } else { 3 };
        // The second run starts with the first one's ties and passes.
        for _ in 0..2 {
            let outcome = workspace.forge("test");
            assert_eq!(outcome.verdicts(), expected, "seed {seed}:\n{lists}\n{}", outcome.stderr);
            outcome.exits(status);
        }
        seen.extend(expected.into_values());
    }
    assert_eq!(Vec::from_iter(seen), ["failed", "not_run", "passed", "skipped"]);
}
