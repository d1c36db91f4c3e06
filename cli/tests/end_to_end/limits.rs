//! Past each stated limit there is a clear refusal, and no crash.

use crate::workspace::{Workspace, sandboxes};

#[test]
fn a_build_file_that_takes_too_much_is_refused() {
    let in_a_loop =
        |start: &str, step: &str| format!("def f():\n  {start}\n  for i in range(2000000000):\n    {step}\nf()");
    let a_rule = "def body(ctx):\n  x = 'ab'\n  for i in range(99):\n    x += x\nr = rule(body)";
    for (text, expected) in [
        (in_a_loop("x = [0]", "x = x + x"), "BUILD.forge takes more than 512 MiB of memory"),
        ("x = list(range(2000000000))".into(), "makes a value that Starlark cannot hold"),
        ("x = ('a' * 1000) * 3000000".into(), "512 MiB of memory"),
        (format!("x = {}", "[".repeat(4_000_000) + &"]".repeat(4_000_000)), ""),
        (format!("x = {}", "1+".repeat(4_000_000) + "1"), ""),
        ("load(':r.star', 'r')\nr(name = 'r')".into(), "the rule of //:r takes more than 512 MiB"),
        (in_a_loop("x = 'a' * 20000000", "x.count('ab')"), "takes more than 20 s"),
    ] {
        let outcome = Workspace::new(&[("BUILD.forge", &text), ("r.star", a_rule)]).forge("build");
        assert_eq!(outcome.exits(2).says(expected).says("hint: ").summary["exit"], 2);
        assert!(!outcome.stderr.contains("panicked"), "{}", outcome.stderr);
    }
}

#[test]
fn a_graph_that_is_too_large_is_refused() {
    let configure = "#!/bin/sh\ncd /forge/build; seq 260000 | sed 's/.*/build &: phony/' > build.ninja
        echo build all: phony $(seq 260000) >> build.ninja";
    let workspace = Workspace::new(&[("bin/cmake", configure)]);
    workspace.write("BUILD.forge", "cmake_project(name = 'p', env = {'PATH': '/forge/src/bin:/usr/bin'})");
    workspace.forge("build").exits(2).says("more than 250000 steps");
}

#[test]
fn paths_may_be_deep_up_to_a_limit() {
    let name = "n".repeat(49);
    let descend = |depth: usize| format!("for n in $(seq {depth}); do mkdir -p {name}; cd {name}; done; echo deep > f");
    for sandbox in sandboxes() {
        let workspace = Workspace::new(&[("make.sh", &descend(60))]);
        workspace.write(
            "BUILD.forge",
            "genrule(name = 'g', srcs = ['make.sh'], out_dirs = ['d'], cmd = 'cd $(OUTS); bash /forge/src/make.sh')",
        );
        workspace.forge(&format!("build --sandbox {sandbox}")).exits(0);
        assert_eq!(workspace.shell("find forge-out/g -name f -execdir cat f ';'"), "deep\n");
        workspace.write("make.sh", &descend(100));
        workspace.forge(&format!("build --sandbox {sandbox}")).exits(1).says("a path of more than 3072 bytes");
    }
    let workspace = Workspace::genrule("srcs = glob(['**/f']), cmd = 'touch $@'", &[]);
    workspace.shell(&descend(100));
    workspace.forge("build :g").exits(5).says("a path is longer than 4095 bytes");
}

#[test]
fn a_flood_of_output_keeps_its_ends() {
    let workspace = Workspace::genrule("cmd = 'echo first; head -c 200M /dev/zero; echo last; false'", &[]);
    let outcome = workspace.forge("build");
    assert!(outcome.exits(1).says("first\n").says("last\n").says("left out").stderr.len() < 9 << 20);
}
