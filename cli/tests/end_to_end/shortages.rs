//! A full disk or a lack of memory is the machine's fault, and leaves no wrong result behind.

use crate::workspace::{Workspace, sandboxes};

const MEGABYTE: usize = 1 << 20;

#[test]
fn a_cache_that_fills_up_at_any_point_is_exit_5_and_harms_nothing() {
    let rules = "genrule(name = 'a', outs = ['a'], cmd = 'head -c 300K /dev/zero > $@ || true')
genrule(name = 'b', srcs = [':a'], outs = ['b'], cmd = 'cat $< $< > $@')";
    for sandbox in sandboxes() {
        let workspace = Workspace::new(&[("BUILD.forge", rules)]);
        let script = format!(
            r#"mkdir ../small; export FORGE_CACHE_DIR=~/small FORGE_SANDBOX={sandbox}
            for size in 4 16 40 80 130 200 300 400 550 700 900 1100 1300 2000 4000 5000 6000 16000; do
              mount -t tmpfs -o size=${{size}}k none ../small
              status=0; forge build :b 2> ../log || status=$?
              [ $status = 0 ] || {{ [ $status = 5 ] && grep -q 'free some space' ../log; }} || {{ cat ../log; exit 1; }} >&2
              echo $status
              mount --options-mode ignore -o remount,size=100m ../small
              forge build :b; forge cache verify >&2; [ $(stat -c %s forge-out/b/b) = 614400 ]
              rm -r forge-out; umount ../small
            done"#
        );
        let outcome = workspace.on_a_changed_machine(&script);
        assert!(outcome.exits(0).stdout.starts_with('5') && outcome.stdout.ends_with("0\n"), "{}", outcome.stdout);
        assert_eq!(workspace.leftovers(), [""; 0]);
    }
}

#[test]
fn an_action_that_fills_its_sandbox_is_not_blamed_even_if_it_cleans_up() {
    for (sandbox, file) in sandboxes().iter().flat_map(|it| [(it, "$@"), (it, "/tmp/x")]) {
        let workspace =
            Workspace::genrule(&format!("cmd = 'head -c 50M /dev/zero > {file} || rm {file}; touch $@'"), &[]);
        let script = format!(
            "mkdir ../c; mount -t tmpfs -o size=20m none ../c; forge build --cache-dir ../c --sandbox {sandbox}"
        );
        workspace.on_a_changed_machine(&script).exits(5).says("no space is left for an action");
    }
}

#[test]
fn a_tool_that_was_copied_in_part_is_not_served_so() {
    let rules = r#"
genrule(name = "a", outs = ["a"], cmd = "truncate --version; cat /dev/zero > /tmp/x || truncate -s -500K /tmp/x; : < /usr/bin/perl")
genrule(name = "g", outs = ["out"], cmd = "cat /usr/bin/perl | md5sum > $@")"#;
    let workspace = Workspace::new(&[("BUILD.forge", rules)]);
    let script = "mkdir ../c; mount -t tmpfs -o size=40m none ../c; export FORGE_CACHE_DIR=~/c
        ! forge build -k -j 1 --sandbox trace; forge build :g --sandbox trace";
    workspace.on_a_changed_machine(script).exits(0).says("no space is left");
    assert_eq!(workspace.read("forge-out/g/out"), workspace.shell("md5sum < /usr/bin/perl"));
}

#[test]
fn a_full_forge_out_keeps_no_part_of_a_file_and_no_older_one() {
    let workspace =
        Workspace::genrule("srcs = ['size'], cmd = 'head -c $$(cat size) /dev/zero > $@'", &[("size", "1")]);
    let script = format!(
        "mkdir forge-out; mount -t tmpfs -o size=100k none forge-out; forge build; echo {MEGABYTE} > size
        forge build || echo \"exit $?\"; find forge-out/g -type f; mount --options-mode ignore -o remount,size=9m forge-out
        forge build --summary-json ../summary.json; stat -c %s forge-out/g/out"
    );
    workspace.on_a_changed_machine(&script).prints(&format!("exit 5\n{MEGABYTE}\n")).says("No space left").ran(&[]);
}

/// The glutton is killed, as the kernel would, whenever another action runs.
const CROWD: &str = r#"
SHARED = {"caches": {"shared": "/tmp/shared"}}
genrule(name = "glutton", outs = ["o"], cmd = """
  [ -e /tmp/shared/was-killed ] || until ls /tmp/shared/running*; do sleep 0.01; done
  for round in $$(seq 30); do
    if ls /tmp/shared/running* || [ -n "$${ALWAYS-}" ]; then touch /tmp/shared/was-killed; sh -c 'kill -9 $$$$'; fi; sleep 0.01
  done; touch $@""", **SHARED)
[genrule(name = "other%d" % n, outs = ["o"], cmd = """touch /tmp/shared/running%d
  until [ -e /tmp/shared/was-killed ]; do sleep 0.01; done; sleep 0.2; rm -f /tmp/shared/running*; touch $@""" % n, **SHARED) for n in range(4)]
"#;

#[test]
fn an_action_that_was_killed_runs_again_alone_before_it_is_blamed() {
    let workspace = Workspace::new(&[("BUILD.forge", CROWD)]);
    workspace
        .forge("build -j 5")
        .exits(0)
        .says("//:glutton genrule o was killed, maybe for memory, and runs again alone");
    workspace.replace("BUILD.forge", "name = \"glutton\",", "name = \"glutton\", env = {'ALWAYS': '1'},");
    workspace.forge("build -j 5").exits(1).says("runs again alone").says("more memory than this machine has");
}
