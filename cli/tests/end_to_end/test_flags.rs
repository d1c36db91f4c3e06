//! The flags of `forge test`.

use std::io::Write;
use std::process::Stdio;

use crate::gtest::{in_mode, workspace};
use crate::reruns::{log, logging};

#[test]
fn a_filter_narrows_the_targets_own_and_its_pass_is_not_the_whole_targets() {
    let workspace = workspace("shards = 2, filter = '-B.Skips', env = {'MODE': 'fail'}");
    workspace.append("BUILD.forge", "gtest(name = 'other', binary = 'program', filter = 'A.Second')");
    workspace.forge("test --test-filter 'B.*:*First'").exits(0).judges(&[("A.First", "passed"), ("B.Last", "passed")]);
    workspace.forge("test :t --test-filter '-A.*'").exits(0).judges(&[("B.Last", "passed")]);
    workspace.forge("test --test-filter Nothing").exits(4).says("no case matches");
    workspace.forge("test :t").exits(3);
}

#[test]
fn a_variable_is_given_or_taken_from_the_user_and_is_in_the_key() {
    let workspace = workspace("");
    let with = |mode| workspace.run(workspace.command("test --test-env MODE").env("MODE", mode));
    with("fine").exits(0);
    with("fail").exits(3);
    with("fine").exits(0).ran(&[]);
    workspace.run(workspace.command("test").env("MODE", "fail")).exits(0);
}

#[test]
fn output_is_shown_as_asked_for() {
    let (workspace, shown) =
        (workspace(""), |outcome: &crate::workspace::Outcome| outcome.exits(0).stderr.matches("OK ] A.First").count());
    assert_eq!(shown(&workspace.forge("test")), 0);
    assert_eq!(shown(workspace.forge("test --test-output all").ran(&[])), 1);
    assert_eq!(shown(&workspace.forge("test --test-output streamed --no-cache-tests")), 1);
    assert_eq!(shown(&workspace.forge("test")), 0);

    // It is seen while the test still runs.
    let hanging = in_mode("hang");
    let mut forge = hanging.command("test --test-output streamed").stderr(Stdio::piped()).spawn().unwrap();
    let mut lines = std::io::BufRead::lines(std::io::BufReader::new(forge.stderr.take().unwrap()));
    assert!(lines.any(|line| line.unwrap().contains("RUN      ] A.Second")));
    forge.kill().unwrap();
    forge.wait().unwrap();
}

#[test]
fn one_failure_among_many_runs_fails_and_takes_the_pass_away() {
    let workspace = logging("fail_third", "");
    workspace.forge("test").exits(0);
    workspace.forge("test --runs-per-test 4").exits(3).cases([2, 1, 2, 0]).says("failed in 1 of 4 runs");
    assert_eq!(log(&workspace), "First Second Last ".repeat(5));
    workspace.forge("test").exits(0).ran(&["test program"]);
}

#[test]
fn tags_choose_targets() {
    let workspace = workspace("tags = ['smoke', 'gfx942']");
    for (name, tags) in [("late", "'smoke', 'gfx942', 'nightly'"), ("cpu", "'smoke'"), ("plain", "")] {
        workspace.append("BUILD.forge", &format!("gtest(name = '{name}', binary = 'program', tags = [{tags}])\n"));
    }
    workspace.append(
        "BUILD.forge",
        "test_suite(name = 'suite')\ngenrule(name = 'broken', outs = ['x'], cmd = 'false', tags = ['nightly'])",
    );
    for (arguments, expected) in [
        ("--tags smoke+gfx942,-nightly", "//:t"),
        ("--tags -nightly", "//:cpu //:plain //:t"),
        ("--tags gfx942,smoke+-gfx942", "//:cpu //:late //:t"),
        (":suite --tags nightly", "//:late"),
    ] {
        let outcome = workspace.forge(&format!("test {arguments}"));
        let targets = outcome.exits(0).summary["test_targets"].as_array().unwrap().iter();
        assert_eq!(Vec::from_iter(targets.map(|it| it["target"].as_str().unwrap())).join(" "), expected);
    }
    workspace.forge("test --tags unknown").exits(4).says("with those tags");
    workspace.forge("test --tags a+").exits(2);
}

#[test]
fn a_wrapper_has_the_input_and_no_timeout_and_nothing_is_cached() {
    let workspace = workspace("shards = 3, timeout = 1");
    for _ in 0..2 {
        let mut forge = workspace.command("test --run-under 'sleep 1.2; read word; echo \"[$word]\"; env MODE=$word'");
        let mut forge = forge.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        forge.stdin.take().unwrap().write_all(b"typed\n").unwrap();
        let outcome = workspace.outcome(forge.wait_with_output().unwrap());
        assert!(outcome.exits(0).cases([3, 0, 2, 0]).stdout.contains("[typed]"));
        assert_eq!(outcome.summary["ran"].as_array().unwrap().last().unwrap()["name"], "program");
    }
}

#[test]
fn gdb_has_a_terminal_and_finds_the_sources() {
    let source = "#include <unistd.h>\nint main() {\n  int answer = 40 + isatty(0) + isatty(1);\n  return answer; /* the line */\n}";
    let workspace = crate::workspace::Workspace::c_project(
        "add_executable(app main.c)\ntarget_compile_options(app PRIVATE -g)",
        &[("main.c", source)],
    );
    workspace.append("BUILD.forge", "sh_test(name = 't', src = ':app')");
    workspace.forge("build :t").exits(0);
    let forge = format!(
        "FORGE_CACHE_DIR='{}' '{}' test :t --run-under 'gdb -q'",
        workspace.cache.display(),
        env!("CARGO_BIN_EXE_forge")
    );
    workspace.write("../session", &forge);
    let said = workspace.shell(
        "touch ../seen; { until grep -q '(gdb)' ../seen; do sleep 0.1; done; printf 'break 4\\nrun\\nprint answer\\ncontinue\\nquit\\n';
           until grep -q 'Failed in\\|Done in' ../seen; do sleep 0.1; done; } | script -qfec 'bash ../session' ../seen || echo status $?",
    );
    for text in ["the line", "$1 = 42", "exited with status 42", "status 3"] {
        assert!(said.contains(text), "no `{text}` in {said}");
    }
}
