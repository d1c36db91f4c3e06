//! What runs again after a failure, and what is kept of it.

use crate::gpus::{GFX942, add_amd_cards};
use crate::gtest::in_mode;
use crate::workspace::Workspace;

/// Its cases say in a folder that outlives them when they run.
pub fn logging(mode: &str, attributes: &str) -> Workspace {
    crate::gtest::workspace(&format!(
        "caches = {{'log': '/log'}}, env = {{'LOG': '/log/log', 'MODE': '{mode}'}}, {attributes}"
    ))
}

pub fn log(workspace: &Workspace) -> String {
    workspace.read("../the, cache/v1/lasting/log/log")
}

#[test]
fn the_cases_that_failed_run_first() {
    let workspace = logging("fail_twice", "");
    workspace.forge("test").exits(3).cases([2, 1, 2, 0]);
    workspace.forge("test").exits(3).cases([2, 1, 2, 0]).says("failed A.Second again");
    assert_eq!(log(&workspace), "First Second Last Second First Last ");
    workspace.forge("test").exits(0).cases([3, 0, 2, 0]);
    workspace.forge("test").exits(0).ran(&[]);
}

#[test]
fn a_case_that_fails_only_after_another_does_not_pass_by_running_first() {
    let workspace = in_mode("fail_after_first");
    for _ in 0..3 {
        workspace.forge("test").exits(3).cases([2, 1, 2, 0]);
    }
}

#[test]
fn only_the_failed_cases_are_retried_and_a_pass_then_is_flaky() {
    for (mode, ran) in [
        ("fail_twice", "First Second Last Second Second First Last "),
        ("crash_once", "First Second Last Second First "),
    ] {
        let workspace = logging(mode, "retries = 3");
        for _ in 0..2 {
            let outcome = workspace.forge("test --junit junit.xml");
            assert_eq!(outcome.exits(0).cases([2, 0, 2, 0]).says("FLAKY").summary["tests"]["flaky"], 1);
            assert_eq!(log(&workspace), ran);
            assert!(workspace.read("junit.xml").contains("<flakyFailure"));
            assert!(workspace.read("forge-out/.logs/t/program/test.log").contains("retry 1 of 3"));
        }
    }
    logging("fail_twice", "retries = 1").forge("test").exits(3).cases([2, 1, 2, 0]);
    logging("fail_teardown", "retries = 2").forge("test").exits(3).cases([3, 1, 2, 0]);
}

#[test]
fn a_flaky_case_hides_no_failure_of_a_suites_teardown() {
    logging("fail_twice", "retries = 2").forge("test --test-env FAIL_SUITE=1").exits(3).cases([2, 1, 2, 0]);
}

#[test]
fn a_flaky_case_hides_no_failure_at_exit() {
    for mode in ["fail_twice", "crash_once"] {
        logging(mode, "retries = 2").forge("test --test-env LEAK=1").exits(3).says("although no case failed");
    }
}

#[test]
fn a_failure_keeps_its_log_and_files_and_says_how_to_reproduce_it() {
    let workspace = crate::gtest::workspace("shards = 2");
    let outcome = workspace.forge("test --test-env MODE=leave_files");
    let log = std::path::Path::new(outcome.exits(3).after("log: "));
    assert!(std::fs::read_to_string(log).unwrap().contains("[  FAILED  ] A.Second"));
    assert_eq!(std::fs::read(log.with_file_name("outputs/dump")).unwrap(), b"42");
    workspace.forge(outcome.after("to reproduce: forge ")).exits(3).judges(&[("A.Second", "failed")]);
    workspace.forge("test").exits(0);
    assert!(!log.exists());
}

#[test]
fn a_gpu_target_in_which_every_case_skipped_is_not_green() {
    let workspace = crate::gtest::workspace("gpu = 'gfx942', shards = 4");
    add_amd_cards(&workspace, &[GFX942]);
    workspace.forge("test").exits(0);
    for _ in 0..2 {
        let outcome = workspace.forge("test --test-env MODE=skip_all --junit junit.xml");
        assert!(outcome.exits(5).says("every case of it was skipped").summary["ran"].as_array().unwrap().len() >= 4);
        assert!(workspace.read("junit.xml").contains("<error"));
    }
}
