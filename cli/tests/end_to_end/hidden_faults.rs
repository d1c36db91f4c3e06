//! A passing fault of the machine is neither used nor stored as a fact, and `--rerun` replaces a result that is wrong.

use std::process::Stdio;

use crate::processes::{marker, processes_named, signal};
use crate::servers::{CacheServer, wait_until};
use crate::workspace::{Outcome, Workspace, sandboxes};

/// A project whose test `feature` exists only if `check` has set HAVE_IT. That test fails, so plain CTest is red.
fn project(check: &str, files: &[(&str, &str)]) -> Workspace {
    let tests = "enable_testing()\nadd_test(basic true)\nif(HAVE_IT)\nadd_test(feature false)\nendif()";
    let workspace = Workspace::c_project(&format!("{check}\n{tests}"), files);
    let rules = "cmake_project(name = 'p', caches = {'shared': '/tmp/shared'})\nctest(name = 't', project = ':p')";
    workspace.write("BUILD.forge", rules);
    workspace
}

const WITH_THE_FEATURE: [(&str, &str); 2] = [("basic", "passed"), ("feature", "failed")];

/// Runs forge, and sends a signal to the first process named `marker` in each of so many runs of its check.
fn test_with_signals(workspace: &Workspace, flags: &str, marker: &str, name: &str, times: usize) -> Outcome {
    workspace.write("../the, cache/v1/lasting/shared/waits", &"x".repeat(times));
    let forge = workspace.command(&format!("test {flags}")).stderr(Stdio::piped()).spawn().unwrap();
    for _ in 0..times {
        wait_until(|| !processes_named(marker).is_empty());
        let victim = processes_named(marker).remove(0);
        signal(name, &victim);
        wait_until(|| !processes_named(marker).contains(&victim));
    }
    workspace.outcome(forge.wait_with_output().unwrap())
}

#[test]
fn a_check_that_is_ended_from_outside_runs_again_or_is_exit_5() {
    let marker = marker("check");
    let script =
        format!("[ -s /tmp/shared/waits ] || exit 0; truncate -s -1 /tmp/shared/waits; exec -a {marker} sleep 600");
    // The first command is ended by CMake itself, which must not excuse the end of the second.
    let check = "execute_process(COMMAND sleep 600 TIMEOUT 0.1)\nexecute_process(COMMAND sleep 0.2)
        execute_process(COMMAND bash ${CMAKE_SOURCE_DIR}/check.sh RESULT_VARIABLE status)
        string(COMPARE EQUAL \"${status}\" 0 HAVE_IT)";
    for sandbox in sandboxes() {
        let flags = format!("--sandbox {sandbox}");
        let workspace = project(check, &[("check.sh", &script)]);
        test_with_signals(&workspace, &flags, &marker, "TERM", 2).exits(5).says("has no result to trust");
        let once = test_with_signals(&workspace, &flags, &marker, "KILL", 1);
        once.exits(3).judges(&WITH_THE_FEATURE).says("sent signal 9 to one of its processes, and runs again alone");
    }
}

#[test]
fn an_action_may_end_its_own_processes_and_use_a_debugger() {
    let commands = [
        "timeout -s KILL 0.1 sleep 600 || true; timeout 0.1 sleep 600 || true; sleep 600 & touch $@",
        "unshare -Urpf sh -c 'sleep 600 & true'; (ulimit -t 1; while :; do :; done) || touch $@",
        "gdb -batch -ex run /bin/true | grep 'exited normally' > $@",
    ];
    for (sandbox, command) in sandboxes().iter().flat_map(|it| commands.map(|command| (it, command))) {
        // That sandbox has no room for a namespace or a debugger.
        if sandbox == "rewrite" && command != commands[0] {
            continue;
        }
        let workspace = Workspace::genrule(&format!("cmd = \"{command}\""), &[]);
        let first = workspace.forge(&format!("build --sandbox {sandbox}"));
        assert!(!first.exits(0).stderr.contains("runs again alone"), "{}", first.stderr);
        workspace.forge(&format!("build --sandbox {sandbox}")).exits(0).ran(&[]);
    }
}

#[test]
fn a_disk_that_is_full_during_one_check_does_not_lose_the_feature() {
    let check = "try_compile(HAVE_IT ${CMAKE_BINARY_DIR}/try ${CMAKE_SOURCE_DIR}/check.c)";
    for sandbox in sandboxes() {
        let workspace = project(check, &[("check.c", "char table[200 << 20] = {1}; int main(void) { return 0; }")]);
        let script = format!(
            "mkdir ../c; mount -t tmpfs -o size=150m none ../c; export FORGE_CACHE_DIR=~/c FORGE_SANDBOX={sandbox}
            forge test || echo \"exit $?\"
            mount --options-mode ignore -o remount,size=2g ../c; forge test --summary-json ../summary.json"
        );
        workspace.on_a_changed_machine(&script).shows("exit 5").exits(3).judges(&WITH_THE_FEATURE);
    }
}

#[test]
fn a_shortage_that_a_check_reports_is_not_stored() {
    let message = "echo \"cc1: error: Disk quota exceeded\"";
    let in_a_log = Workspace::genrule(&format!("cmd = '{message} > /forge/build/config.log; touch $@'"), &[]);
    in_a_log.forge("build").exits(5).says("one of its checks ended with `Disk quota exceeded`");
    let printed = Workspace::genrule(&format!("cmd = '{message}; touch $@'"), &[]);
    for _ in 0..2 {
        printed.forge("build").exits(0).ran(&["genrule out"]).says("is not cached, since again it printed");
    }
    // A check for huge pages says this every time, on a sound machine.
    let probe = "cmd = 'echo mmap: Cannot allocate memory > /forge/build/config.log; touch $@'";
    let sound = Workspace::genrule(probe, &[]);
    sound.forge("build").exits(0).ran(&["genrule out"]);
    sound.forge("build").exits(0).ran(&[]);
}

#[test]
fn an_action_has_the_same_soft_limits_whatever_its_callers_are() {
    let show = "cmd = 'for limit in s n v d f t; do ulimit -S -$$limit; done | xargs > $@'";
    let workspace = Workspace::genrule(show, &[]);
    let lowered = "ulimit -S -s 4000 -n 500 -v 90000000 -d 80000000 -f 9000000 -t 5000; forge build";
    workspace.in_a_shell(lowered).exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "8192 4096 unlimited unlimited unlimited unlimited\n");
    workspace.forge("build").exits(0).ran(&[]);

    workspace.replace("BUILD.forge", "cmd =", "limits = {'stack': '4M', 'open_files': 100, 'cpu_time': 60}, cmd =");
    assert_eq!(workspace.made(), "4096 100 unlimited unlimited unlimited 60\n");
    workspace.forge("explain :g").shows("its limit on `stack` changed");
    workspace.replace("BUILD.forge", "'4M'", "'much'");
    workspace.forge("build").exits(2).says("that is no limit on `stack`");
    workspace.replace("BUILD.forge", "'stack'", "'stak'");
    workspace.forge("build").exits(2).says("did you mean `stack`");
}

#[test]
fn a_run_under_a_lower_hard_limit_warns_and_is_not_stored() {
    let check = "include(CheckCSourceRuns)\nset(CMAKE_REQUIRED_FLAGS -fsanitize=address)
        check_c_source_runs(\"int main(void) { return 0; }\" HAVE_IT)";
    let workspace = project(check, &[]);
    let limited = workspace.in_a_shell("ulimit -v 8000000; forge test");
    limited.says("the hard limit on `address_space` is 8192000000 instead of unlimited");
    workspace.forge("test").exits(3).judges(&WITH_THE_FEATURE);
}

/// A genrule whose result depends on a folder that is in no key, and whose footprint does so too.
fn poisonable() -> Workspace {
    let command = "cat /tmp/shared/word > $@; if grep -q wrong $@; then sort extra; fi";
    let workspace =
        Workspace::genrule(&format!("srcs = ['extra'], caches = {{'shared': '/tmp/shared'}}, cmd = '{command}'"), &[]);
    workspace.write("extra", "");
    workspace.append("BUILD.forge", "genrule(name = 'other', outs = ['o'], cmd = 'touch $@')");
    workspace
}

#[test]
fn rerun_replaces_a_result_here_and_in_the_shared_cache() {
    let (server, workspace) = (CacheServer::forge("", &[]), poisonable());
    let say = |word| workspace.write("../the, cache/v1/lasting/shared/word", word);
    let on_a_new_machine = || {
        let other = poisonable();
        server.run(&other, "build").exits(0).ran(&[]);
        other.read("forge-out/g/out")
    };
    say("wrong");
    server.run(&workspace, "build --remote-upload").exits(0);
    for word in ["right", "wrong", "right", "better"] {
        say(word);
        server.run(&workspace, "build --rerun=:g --remote-upload").exits(0).ran(&["genrule out"]);
        assert_eq!((workspace.made().as_str(), on_a_new_machine().as_str()), (word, word));
    }
    say("local");
    server.run(&workspace, "build --rerun").exits(0).ran(&["genrule out", "genrule o"]);
    assert_eq!((workspace.made().as_str(), on_a_new_machine().as_str()), ("local", "better"));

    workspace.forge("build --rerun=nothing").exits(2).says("`--rerun` matches no action");
    workspace.shell("rm '../the, cache/v1/lasting/shared/word'");
    workspace.forge("build --rerun=:g").exits(1);
    workspace.forge("build").exits(1);
}
