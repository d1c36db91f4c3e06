//! forge's own retries, caches and snapshots never turn a failure that it has seen into a plain pass.

use std::process::Stdio;
use std::time::Duration;

use crate::http::Server;
use crate::reruns::logging;
use crate::servers::{CacheServer, wait_until};
use crate::workspace::{Outcome, Workspace, sandboxes};

const SHARED: &str = "../the, cache/v1/lasting/shared";

fn script_test(attributes: &str, script: &str) -> Workspace {
    let rule = format!("sh_test(name = 't', src = 't.sh', caches = {{'shared': '/tmp/shared'}}, {attributes})\n");
    Workspace::new(&[("BUILD.forge", &rule), ("t.sh", script)])
}

#[test]
fn a_test_that_passes_after_it_was_killed_is_flaky_and_says_why() {
    let workspace = script_test("", "[ -e /tmp/shared/killed ] || { touch /tmp/shared/killed; kill -9 $$; }");
    for _ran_and_then_cached in 0..2 {
        let outcome = workspace.forge("test");
        outcome
            .exits(0)
            .judges(&[("t.sh", "flaky")])
            .says("when forge ran it again, after this: was killed by SIGKILL");
    }
}

/// A test whose data comes from a server that takes three times its timeout to answer.
fn test_with_slow_data(script: &str) -> (Workspace, Server) {
    let (server, workspace) = (Server::start(), script_test("data = [':data'], timeout = 2", script));
    let rule = format!("pointer_files(name = 'data', srcs = ['a.dvc'], format = 'dvc', remote = '{}')", server.url);
    workspace.append("BUILD.forge", &rule);
    let md5 = &workspace.shell("printf data | md5sum")[..32];
    workspace.write("a.dvc", &format!("outs:\n- md5: {md5}\n  size: 4\n  path: a\n"));
    server.put(&format!("/files/md5/{}/{}", &md5[..2], &md5[2..]), "data");
    server.state.lock().unwrap().delay = Duration::from_secs(6);
    (workspace, server)
}

#[test]
fn waiting_for_a_download_is_no_timeout_and_excuses_none() {
    for sandbox in sandboxes() {
        let (workspace, _server) = test_with_slow_data("grep data a && echo ran >> /tmp/shared/runs");
        workspace.forge(&format!("test :t --sandbox {sandbox}")).exits(0).judges(&[("t.sh", "passed")]);
        assert_eq!(workspace.read(&format!("{SHARED}/runs")), "ran\n");

        let hangs_once = "cat a; [ -e /tmp/shared/hung ] || { touch /tmp/shared/hung; sleep 600; }";
        let (workspace, _server) = test_with_slow_data(hangs_once);
        workspace.forge(&format!("test :t --sandbox {sandbox}")).exits(3).says("timed out after 2 s");
    }
}

#[test]
fn a_case_that_fails_under_a_filter_has_no_cached_pass_anywhere() {
    // A.Second fails the third time that it runs.
    for last_run in ["--no-cache-tests --test-filter A.Second", "--test-filter *.First:*.Second"] {
        let workspace = logging("fail_third", "shards = 2");
        for _ran_and_then_replayed in 0..2 {
            workspace.forge("test").exits(0);
            workspace.forge("test --test-filter A.Second").exits(0);
        }
        workspace.forge(&format!("test {last_run}")).exits(3);
        workspace.forge("test").exits(0).ran(&["test shard 2 of 2"]);
        workspace.forge("test").exits(0).ran(&[]);
    }
}

#[test]
fn a_case_that_fails_in_its_shard_loses_its_pass_under_a_filter() {
    let workspace = script_test("", "[ ! -e /tmp/shared/broken ]");
    workspace.forge("test --test-filter some").exits(0);
    workspace.write(&format!("{SHARED}/broken"), "");
    workspace.forge("test").exits(3);
    workspace.forge("test --test-filter some").exits(3);
}

#[test]
fn a_failure_after_an_edit_leaves_the_pass_from_before_it() {
    let workspace = script_test("", "true");
    workspace.forge("test").exits(0);
    workspace.write("t.sh", "false");
    workspace.forge("test").exits(3);
    workspace.write("t.sh", "true");
    workspace.forge("test").exits(0).ran(&[]);
}

#[test]
fn a_forced_run_that_fails_withdraws_the_pass_from_the_shared_cache() {
    let server = CacheServer::forge("", &[]);
    let [ci, laptop] = [(); 2].map(|()| script_test("", "[ ! -e /tmp/shared/broken ]"));
    server.run(&ci, "test --remote-upload").exits(0);
    [&ci, &laptop].iter().for_each(|machine| machine.write(&format!("{SHARED}/broken"), ""));
    server.run(&ci, "test --no-cache-tests --remote-upload").exits(3);
    server.run(&laptop, "test").exits(3);
}

#[test]
fn a_test_is_told_the_cores_that_it_asked_for_and_is_keyed_by_them() {
    let workspace = script_test("", "[ $FORGE_JOBS = 1 ]");
    workspace.forge("test --test-output streamed").exits(0);
    workspace.forge("test").exits(0).ran(&[]);
    workspace.replace("BUILD.forge", "src =", "resources = {'cpu': 2}, src =");
    workspace.forge("test -j 1").exits(3);
    workspace.replace("BUILD.forge", "src =", "tags = ['exclusive'], src =");
    workspace.forge("test -j 1").exits(3);
}

#[test]
fn a_snapshot_of_native_code_is_not_replayed_on_another_processor() {
    let workspace = Workspace::genrule("cmd = 'echo -march=native > $@'", &[]);
    let script = "forge build; sed '/^model/s/$/0/' /proc/cpuinfo > ../cpuinfo; mount --bind ../cpuinfo /proc/cpuinfo
        forge build --summary-json ../summary.json";
    workspace.on_a_changed_machine(script).exits(0).ran(&["genrule out"]);
}

/// `:g` joins what `:early` and `:late` have read. Between those two the build waits for the test to edit something.
fn build_with_an_edit_in_the_middle(early: &str, late: &str, edit: &str) -> (Workspace, crate::workspace::Outcome) {
    let rules = format!(
        "genrule(name = 'early', srcs = ['src'], outs = ['o'], cmd = '{early} > $@')
genrule(name = 'wait', srcs = [':early'], outs = ['o'], caches = {{'shared': '/tmp/shared'}},
        cmd = 'touch /tmp/shared/waiting $@; until [ -e /tmp/shared/edited ]; do sleep 0.01; done')
genrule(name = 'late', srcs = ['src', ':wait'], outs = ['o'], cmd = '{late} > $@')
genrule(name = 'g', srcs = [':early', ':late'], outs = ['out'], cmd = 'cat $(SRCS) > $@')"
    );
    let workspace = Workspace::new(&[("BUILD.forge", &rules), ("src/a", "old"), ("src/b", "old")]);
    let forge = workspace.command("build :g").stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| workspace.path(&format!("{SHARED}/waiting")).exists());
    workspace.shell(edit);
    workspace.write(&format!("{SHARED}/edited"), "");
    let outcome = workspace.outcome(forge.wait_with_output().unwrap());
    (workspace, outcome)
}

#[test]
fn a_file_saved_between_two_actions_gives_no_mix_of_old_and_new() {
    for (early, late, edit, expected) in [
        ("cat src/a", "cat src/a", "printf new > src/a", "newnew"),
        ("cat src/a", "cat src/b", "printf new | tee src/a src/b", "newnew"),
        ("cat src/a", "(cat src/b || printf gone)", "printf new > src/a; rm src/b", "newgone"),
        ("(cat src/c || printf none)", "cat src/b", "printf new | tee src/b src/c", "newnew"),
    ] {
        let (workspace, outcome) = build_with_an_edit_in_the_middle(early, late, edit);
        outcome.exits(0).says("changed during the build; starting again");
        assert_eq!(workspace.read("forge-out/g/out"), expected);
    }
    let (_, outcome) = build_with_an_edit_in_the_middle("cat src/a", "cat src/a", "echo more >> src/b; touch log");
    assert!(!outcome.exits(0).stderr.contains("starting again"), "{}", outcome.stderr);
}

/// Runs a test that fails the first time and never again, and runs the shell command `edit` during that first time.
fn fail_once_during(edit: &str) -> (Workspace, Outcome) {
    let script = "[ -e /tmp/shared/ran ] || { touch /tmp/shared/ran; until [ -e /tmp/shared/edited ]; do sleep 0.01; done; false; }";
    let workspace = script_test("", script);
    let forge = workspace.command("test").stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| workspace.path(&format!("{SHARED}/ran")).exists());
    workspace.shell(edit);
    workspace.write(&format!("{SHARED}/edited"), "");
    let outcome = workspace.outcome(forge.wait_with_output().unwrap());
    (workspace, outcome)
}

#[test]
fn an_edit_during_the_build_gives_a_failed_test_no_second_chance() {
    let (_, outcome) = fail_once_during("cp BUILD.forge new; echo >> new; mv new BUILD.forge");
    outcome.exits(3).says("BUILD.forge changed during the build").judges(&[("t.sh", "failed")]);
    let (_, outcome) = fail_once_during("touch .t.sh.swp");
    outcome.exits(3).judges(&[("t.sh", "failed")]);
}

#[test]
fn a_test_that_failed_while_its_own_file_was_touched_is_flaky_and_not_cached() {
    let (workspace, outcome) = fail_once_during("touch t.sh");
    outcome.exits(0).judges(&[("t.sh", "flaky")]);
    workspace.forge("test").exits(0).ran(&["test t.sh"]);
}

#[test]
fn files_that_nothing_reads_may_come_and_go_during_a_build() {
    let workspace =
        script_test("", "ls > /dev/null; touch /tmp/shared/ran; until [ -e /tmp/shared/go ]; do sleep 0.01; done");
    workspace.write("notes/first", "");
    let forge = workspace.command("test //...").stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| workspace.path(&format!("{SHARED}/ran")).exists());
    workspace.write("notes/second", "");
    workspace.write(&format!("{SHARED}/go"), "");
    let outcome = workspace.outcome(forge.wait_with_output().unwrap());
    assert!(!outcome.exits(0).stderr.contains("starting again"), "{}", outcome.stderr);
}
