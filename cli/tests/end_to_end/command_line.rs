//! Commands, flags and settings.

use crate::workspace::Workspace;

#[test]
fn run_gives_the_program_its_arguments_its_folder_and_standard_output() {
    let workspace = Workspace::new(&[
        ("tools/BUILD.forge", "genrule(name = 'tool', srcs = ['t.sh'], outs = ['t'], cmd = 'echo building; cp $< $@')"),
        ("tools/t.sh", "#!/bin/sh\nprintf '[%s]' \"${PWD##*/}\" \"$@\"; exit 7"),
    ]);
    let outcome = workspace.run(workspace.command("run :tool -- -k 'a b' -//x").current_dir(workspace.path("tools")));
    assert_eq!(outcome.exits(7).says("building").stdout, "[tools][-k][a b][-//x]");
    Workspace::genrule("cmd = 'touch $@'", &[]).forge("run :g").exits(2).says("has no program to run");
}

#[test]
fn keep_going_builds_all_that_does_not_depend_on_the_failure() {
    let build = "genrule(name = 'a', outs = ['a'], cmd = 'false')\ngenrule(name = 'b', outs = ['b'], cmd = 'touch $@')\n\
        genrule(name = 'c', srcs = [':a'], outs = ['c'], cmd = 'touch $@')";
    Workspace::new(&[("BUILD.forge", build)]).forge("build -j 1").exits(1).ran(&["genrule a"]);
    let workspace = Workspace::new(&[("BUILD.forge", build)]);
    workspace.forge("build -j 1 -k").exits(1).ran(&["genrule a", "genrule b"]);
    assert_eq!(workspace.listing("forge-out"), [".forge-files", ".gitignore", "b", "b/b"]);
}

#[test]
fn a_flag_beats_a_flag_set_and_the_user_beats_the_workspace() {
    let workspace = Workspace::genrule(
        "tags = ['no-cache'], cmd = 'echo $(JOBS) > $@'",
        &[("forge.toml", "jobs = 3\n[config.ci]\nflags = ['-j', '5']")],
    );
    let jobs = |flags: &str| {
        workspace.forge(&format!("build {flags}")).exits(0);
        workspace.read("forge-out/g/out")
    };
    assert_eq!(jobs(""), "3\n");
    workspace.write("../.config/forge/config.toml", "jobs = 4");
    assert_eq!([jobs(""), jobs("--config ci"), jobs("-j 6 --config ci")], ["4\n", "5\n", "6\n"]);
}

#[test]
fn excluded_folders_and_the_cache_are_no_part_of_the_workspace() {
    let files =
        [("forge.toml", "exclude = ['old']"), ("old/BUILD.forge", "broken("), (".git/config", ""), ("kept/file", "")];
    let workspace = Workspace::genrule("srcs = ['.'], cmd = 'ls -A > $@'", &files);
    workspace.forge("build //... --cache-dir inner").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "BUILD.forge\nforge.toml\nkept\n");
    assert!(workspace.path("inner/v1").exists() && !workspace.cache.exists());
}

#[test]
fn a_broken_package_can_be_left_out() {
    let workspace = Workspace::genrule("cmd = 'touch $@'", &[("slow/deep/BUILD.forge", "broken(")]);
    workspace.forge("build //...").exits(2);
    workspace.forge("build //... -//slow/...").exits(0).ran(&["genrule out"]);
}

#[test]
fn the_summary_has_the_documented_shape() {
    let mut summary = Workspace::genrule("cmd = 'touch $@'", &[]).forge("build").summary;
    assert!(summary["ran"][0]["seconds"].take().is_number() && summary["ran"][0]["peak_memory"].take().is_number());
    assert!(crate::workspace::sandboxes()[0] == summary["ran"][0]["sandbox"].take());
    let expected = serde_json::json!({
        "version": 1, "exit": 0, "cached": 0, "needed": 1,
        "ran": [{"target": "//:g", "kind": "genrule", "name": "out", "seconds": null, "where": "local", "peak_memory": null, "sandbox": null}],
        "tests": {"passed": 0, "failed": 0, "skipped": 0, "flaky": 0, "not_run": 0},
        "cases_executed": 0, "cases_reused": 0, "test_seconds_saved": 0.0,
    });
    assert_eq!(summary, expected);
}
