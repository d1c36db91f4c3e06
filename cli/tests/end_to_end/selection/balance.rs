//! Shards, groups and partitions are packed by the times of their cases.

use std::collections::BTreeSet;

use super::fallbacks::small_project;
use super::groups_run;
use crate::servers::CacheServer;
use crate::workspace::{Outcome, Workspace};

/// With the project's own case first, GoogleTest's sharding puts both slow cases in one of two shards.
const CASES: &str = "static void wait() { usleep(1500000 * used()); }
    TEST(Timed, Slow1) { wait(); }\nTEST(Timed, Quick1) {}\nTEST(Timed, Slow2) { wait(); }\nTEST(Timed, Quick2) {}\n";

/// For each shard that has run, the slow cases in its log.
fn slow_cases_by_shard(outcome: &Outcome) -> Vec<usize> {
    let logs = outcome.exits(0).stderr.split("Running main()").skip(1);
    let mut counts = Vec::from_iter(logs.map(|log| log.matches("OK ] Timed.Slow").count()));
    counts.sort_unstable();
    counts
}

fn edit_what_all_run(workspace: &Workspace) {
    workspace.replace("parts.cpp", "int used() { ", "int used() { asm(\"nop\"); ");
}

#[test]
fn shards_are_packed_anew_only_when_they_must_run_and_another_machine_follows() {
    let server = CacheServer::forge("", &[]);
    let machine = || {
        let workspace = small_project("", CASES);
        workspace.replace("BUILD.forge", "select = 'functions', group_size = 1", "shards = 2");
        workspace
    };
    let (first, second) = (machine(), machine());
    let test = "test :t --test-output all --remote-upload";
    assert_eq!(slow_cases_by_shard(&server.run(&first, test)), [0, 2]);
    server.run(&first, test).exits(0).ran(&[]);
    edit_what_all_run(&first);
    assert_eq!(slow_cases_by_shard(&server.run(&first, test)), [1, 1]);
    server.run(&second, "test :t").exits(0).ran(&[]);
    edit_what_all_run(&second);
    server.run(&second, "test :t").exits(0).ran(&[]).cases([5, 0, 0, 0]);
}

#[test]
fn a_slow_group_is_split_when_it_must_run_and_a_new_case_forms_a_new_group() {
    let workspace = small_project("target_sources(tests PRIVATE more.cpp)", CASES);
    workspace.write("more.cpp", "#include <gtest/gtest.h>\n");
    workspace.replace("BUILD.forge", ", group_size = 1", "");
    assert_eq!(groups_run(workspace.forge("test :t").exits(0)), ["Plain.Passes", "Timed.Slow1 and 3 more"].into());
    workspace.append("more.cpp", "TEST(Timed, Added) {}\n");
    assert_eq!(groups_run(workspace.forge("test :t").exits(0)), ["Timed.Added"].into());
    edit_what_all_run(&workspace);
    let outcome = workspace.forge("test :t");
    assert!(groups_run(outcome.exits(0).cases([6, 0, 0, 0])).is_superset(&["Timed.Slow1", "Timed.Slow2"].into()));
}

#[test]
fn timings_give_each_partition_one_of_the_slow_cases() {
    let workspace = small_project("enable_testing()\ninclude(GoogleTest)\ngtest_discover_tests(tests)", "");
    workspace.append("tests.cpp", &String::from_iter((0..9).map(|number| format!("TEST(Many, Case{number}) {{}}\n"))));
    workspace.replace("BUILD.forge", ", group_size = 1", "");
    workspace
        .append("BUILD.forge", "gtest(name = 's', binary = ':tests', shards = 4)\nctest(name = 'b', project = ':p')");
    let mut summary = workspace.forge("test :all").exits(0).summary.clone();
    let is_slow = |name: &str| ["Case0", "Case4", "Case8"].iter().any(|slow| name.ends_with(slow));
    for target in summary["test_targets"].as_array_mut().unwrap() {
        for case in target["cases"].as_array_mut().unwrap() {
            case["seconds"] = if is_slow(case["name"].as_str().unwrap()) { 100 } else { 1 }.into();
        }
    }
    workspace.write("../timings.json", &summary.to_string());
    for index in 1..=3 {
        let outcome = workspace.forge(&format!("test :all --partition {index}/3 --timings ../timings.json"));
        let targets = outcome.exits(0).summary["test_targets"].as_array().unwrap();
        let cases = targets.iter().map(|target| target["cases"].as_array().unwrap());
        let slow = cases.map(|cases| cases.iter().filter(|case| is_slow(case["name"].as_str().unwrap())).count());
        assert_eq!((targets.len(), BTreeSet::from_iter(slow)), (4, [1].into()));
        workspace.write(&format!("../{index}.json"), &outcome.summary.to_string());
    }
    workspace.forge("report --merge ../1.json ../2.json ../3.json").exits(0).cases([40, 0, 0, 0]);
    workspace.forge("test :t --timings ../timings.json").exits(2).says("--partition");
    workspace.forge("test :t --partition 1/3 --timings BUILD.forge").exits(2).says("BUILD.forge is no summary");
}
