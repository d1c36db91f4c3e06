//! A mistake in a BUILD file or in the settings is exit 2, with its file, its line and a hint.

use crate::workspace::Workspace;

#[test]
fn each_mistake_in_a_build_file_is_placed_and_explained() {
    let genrule = |rest: &str| format!("genrule(name = 'g', outs = ['o'], {rest})");
    for (text, expected) in [
        ("genrule(name = 'g' outs = [])".into(), "Parse error"),
        ("genrul(name = 'g')".into(), "did you mean `genrule`?"),
        ("genrule('g')".into(), "only named arguments"),
        ("filegroup()".into(), "a target needs a name"),
        ("filegroup(name = 'a/b')".into(), "cannot be the name of a target"),
        ("filegroup(name = 'first')".into(), "the first is on line 1"),
        (genrule(""), "//:g: `cmd` is missing"),
        (genrule("cmd = '', src = []"), "did you mean `srcs`?"),
        (genrule("cmd = '', srcs = 'in.txt'"), "`srcs` needs a list, not the string \"in.txt\""),
        (genrule("cmd = '', srcs = ['in.tx']"), "did you mean `in.txt`?"),
        (genrule("cmd = '', srcs = [':frist']"), "did you mean `first`?"),
        (genrule("cmd = '', srcs = ['//nowhere:x']"), "no package //nowhere"),
        (genrule("cmd = '', srcs = ['../outside']"), "outside the workspace"),
        (genrule("cmd = '', out_dirs = ['o/d']"), "overlaps"),
        (genrule("cmd = 'echo $HOME'"), "is written `$$`"),
        (genrule("cmd = 'cat $<'"), "use `$(SRCS)`"),
        (genrule("cmd = 'cat $(location in.txt)'"), "add //:in.txt to its `srcs`"),
        (genrule("cmd = '', timeout = 0"), "must be above 0"),
        (genrule("cmd = '', resources = {'memory': 'lots'}"), "no amount of `memory`"),
        (genrule("cmd = '', toolchain = 'hots'"), "did you mean `host`?"),
        ("genrule(name = 'g', outs = ['../o'], cmd = '')".into(), "relative path with no `..`"),
        ("cmake_target(name = 't', project = ':first')".into(), "`project` cannot take //:first"),
        ("gtest(name = 't', binary = 'in.txt', shards = 0)".into(), "at least 1"),
        ("gtest(name = 't', binary = 'in.txt', args = ['--gtest_output=xml'])".into(), "pass `--junit FILE`"),
        ("glob(['[a'])".into(), "is not a glob"),
        ("load(':gone.star', 'x')".into(), "there is no file gone.star"),
        ("r = rule(lambda ctx: []); r(name = 'r')".into(), "cannot define a rule"),
        ("f = lambda: f(); f()".into(), "call stack overflow"),
    ] {
        let workspace =
            Workspace::new(&[("BUILD.forge", &format!("filegroup(name = 'first')\n{text}\n")), ("in.txt", "")]);
        let outcome = workspace.forge("build");
        assert_eq!(outcome.exits(2).says(expected).says("BUILD.forge:2:").says("hint: ").summary["exit"], 2);
    }
}

#[test]
fn an_error_shows_the_line_and_underlines_the_attribute() {
    let workspace =
        Workspace::new(&[("miopen/BUILD.forge", "gtest(\n    name = 'gtest_gfx942',\n    shard = 4,\n)\n")]);
    let expected = "\
error: `gtest` has no attribute `shard`
 --> miopen/BUILD.forge:3:5
  |
3 |     shard = 4,
  |     ^^^^^
  hint: did you mean `shards`?
";
    assert_eq!(workspace.forge("test //...").exits(2).stderr, expected);
}

#[test]
fn an_unknown_label_suggests_the_nearest() {
    let workspace = Workspace::new(&[("miopen/BUILD.forge", "filegroup(name = 'gtest_gfx942')")]);
    let expected = "error: no target `gtest_gfx924` in //miopen\n  hint: did you mean `gtest_gfx942`?\n";
    assert_eq!(workspace.forge("test //miopen:gtest_gfx924").exits(2).stderr, expected);
    for pattern in ["//miopn:all", "//miopn/...", "//miopn:x"] {
        workspace.forge(&format!("build {pattern}")).exits(2).says("did you mean `//miopen`?");
    }
}

#[test]
fn cycles_are_printed() {
    let targets =
        Workspace::new(&[("BUILD.forge", "filegroup(name = 'a', srcs = [':b'])\nalias(name = 'b', actual = ':a')")]);
    targets.forge("build :a").exits(2).says("//:a → //:b → //:a").says("BUILD.forge:2");
    let loads = Workspace::new(&[
        ("BUILD.forge", "load(':a.star', 'a')"),
        ("a.star", "load(':b.star', 'b')"),
        ("b.star", "load(':a.star', 'a')"),
    ]);
    loads.forge("build").exits(2).says("a.star → b.star → a.star");
}

#[test]
fn a_failure_in_a_macro_names_both_files() {
    let workspace =
        Workspace::new(&[("BUILD.forge", "load(':m.star', 'm')\nm()"), ("m.star", "def m():\n    fail('no good')")]);
    workspace.forge("build").exits(2).says("error: no good").says("m.star:2").says("called from BUILD.forge:2");
}

#[test]
fn mistakes_in_the_settings_are_placed() {
    for (text, expected) in [
        ("\njobs = 'two'", "forge.toml:2"),
        ("\n\njbos = 2", "forge.toml:3"),
        ("[config.ci", "forge.toml:1"),
        ("\u{feff}jbos = 2\r\n", "did you mean `jobs`?"),
    ] {
        let outcome = Workspace::new(&[("forge.toml", text)]).forge("build");
        assert_eq!(outcome.exits(2).says(expected).says("hint: ").summary["exit"], 2);
    }
    let workspace = Workspace::new(&[("forge.toml", "[config.ci]\nflags = ['--bogus']")]);
    workspace.forge("build --config ci").exits(2).says("in [config.ci] of the settings");
    workspace.forge("build --config cj").exits(2).says("did you mean `ci`?");
    std::fs::remove_file(workspace.path("forge.toml")).unwrap();
    workspace.forge("build").exits(2).says("is not in a workspace");
}
