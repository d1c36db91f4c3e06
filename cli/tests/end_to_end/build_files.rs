//! Starlark: macros, rules of one's own, and the general rules.

use crate::workspace::Workspace;

const DEFS: &str = r#"
WordsInfo = provider(fields = ["words"])

def _words(ctx):
    words = depset(ctx.attr.words, transitive = [dep[WordsInfo].words for dep in ctx.attr.deps])
    listed, upper = ctx.actions.declare_file("listed"), ctx.actions.declare_file("sub/upper")
    ctx.actions.run(executable = ctx.executable._tool, arguments = [listed, upper.path], inputs = [listed], outputs = [upper], mnemonic = "shout")
    ctx.actions.write(listed, " ".join(words.to_list()))
    return [DefaultInfo(files = depset([upper])), WordsInfo(words = words)]

words = rule(implementation = _words, attrs = {
    "words": attr.string_list(),
    "deps": attr.label_list(providers = [WordsInfo]),
    "_tool": attr.label(default = "//tools:shout.sh", executable = True, cfg = "exec"),
})

def _script_test(ctx):
    script = ctx.actions.declare_file("run.sh")
    ctx.actions.write(script, '#!/bin/sh\ntest -d "$TEST_TMPDIR" && ' + ctx.attr.script, is_executable = True)
    return [DefaultInfo(executable = script)]

script_test = rule(_script_test, test = True, attrs = {"script": attr.string()})
"#;

fn with_rules(build: &str) -> Workspace {
    Workspace::new(&[
        ("tools/defs.star", DEFS),
        ("tools/shout.sh", "#!/bin/sh\ntr a-z A-Z < $1 > $2"),
        ("BUILD.forge", &format!("load('//tools:defs.star', 'script_test', 'words')\n{build}")),
    ])
}

#[test]
fn a_rule_of_ones_own_has_providers_tools_and_actions() {
    let workspace =
        with_rules("words(name = 'a', words = ['one'])\nwords(name = 'b', words = ['two', 'one'], deps = [':a'])");
    workspace.forge("build :b").exits(0).ran(&["shout sub/upper"]);
    assert_eq!(workspace.read("forge-out/b/sub/upper"), "ONE TWO");
    workspace.replace("tools/defs.star", "\" \".join", "\"-\".join");
    workspace.forge("build :b").exits(0);
    assert_eq!(workspace.read("forge-out/b/sub/upper"), "ONE-TWO");
}

#[test]
fn a_test_rule_of_ones_own_is_judged_by_its_exit_status() {
    let workspace =
        with_rules("script_test(name = 'good', script = 'true')\nscript_test(name = 'bad', script = 'false')");
    workspace.forge("test").exits(3).cases([1, 1, 0, 0]).says("FAILED  //:bad");
}

#[test]
fn labels_name_groups_aliases_and_single_outputs() {
    let workspace = Workspace::new(&[
        (
            "lib/BUILD.forge",
            "filegroup(name = 'lib', srcs = glob(['*.txt'], exclude = ['skip*']))\n\
            genrule(name = 'pair', outs = ['x', 'y'], cmd = 'echo x > $(location x); echo y > $(location :y)')",
        ),
        ("lib/it's é.txt", "a\n"),
        ("lib/skip.txt", "skipped\n"),
        (
            "BUILD.forge",
            "alias(name = 'other', actual = '//lib')\n\
            genrule(name = 'g', srcs = [':other', '//lib:y'], outs = ['the out'], cmd = 'cat $(locations :other) \"$(location //lib:y)\" > $@')",
        ),
    ]);
    workspace.forge("build :g //lib").exits(0);
    assert_eq!(workspace.read("forge-out/g/the out"), "a\ny\n");
    assert_eq!(workspace.listing("forge-out/lib/lib"), ["it's é.txt"]);
}

#[test]
fn a_bom_and_other_systems_line_ends_are_ordinary() {
    let build =
        "\u{feff}genrule(\r\n    name = 'g',\r\n    outs = ['out'],\r\n    cmd = '''\r\necho a > $@\r\n''',\r\n)\r\n";
    for build in [build.to_owned(), build.replace('\n', "").replace("genrule", "# A comment.\rgenrule")] {
        let workspace = Workspace::new(&[("BUILD.forge", &build), ("forge.toml", "\u{feff}jobs = 1\r\n")]);
        workspace.forge("build :g").exits(0);
        assert_eq!(workspace.read("forge-out/g/out"), "a\n");
    }
}

#[test]
fn parameters_have_the_type_of_their_default_and_known_values() {
    let command = "cmd = 'echo %s %r %r > $@' % (param('type', 'fp32', values = ['fp16', 'fp32']), param('n', 1) + 1, param('fast', False))";
    let workspace = Workspace::genrule(command, &[("other/BUILD.forge", "param('elsewhere', '')")]);
    workspace.forge("build :g --param type=fp16 --param n=4 --param fast=true --param elsewhere=x").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "fp16 5 True\n");
    workspace.forge("build :g --param type=fp61").exits(2).says("did you mean `fp16`?");
    workspace.forge("build :g --param n=many").exits(2).says("whole number");
    workspace.forge("build :g --param tpye=fp16").exits(2).says("did you mean `type`?");
}

#[test]
fn bazels_idioms_for_macros_arguments_and_runfiles_work() {
    let defs = r##"
def _check(ctx):
    joined, script = ctx.actions.declare_file("joined"), ctx.actions.declare_file("check.sh")
    arguments = ctx.actions.args().add(joined).add_all(ctx.files.srcs)
    ctx.actions.run_shell(command = 'cat "${@:2}" > $1', arguments = [arguments], inputs = depset(ctx.files.srcs), outputs = [joined])
    ctx.actions.write(script, "#!/bin/sh\ngrep -x ab " + joined.short_path, is_executable = True)
    return [DefaultInfo(executable = script, runfiles = ctx.runfiles(files = [joined]))]

check_test = rule(_check, test = True, attrs = {"srcs": attr.label_list(allow_files = True)})

def check(name):
    native.filegroup(name = name + "_files", srcs = native.glob(["*.txt"]))
    check_test(name = name, srcs = [":%s_files" % name])
"##;
    let files = [
        ("defs.star", defs),
        ("p/BUILD.forge", "load('//:defs.star', 'check')\ncheck('c')"),
        ("p/1.txt", "a"),
        ("p/2.txt", "b"),
    ];
    Workspace::new(&files).forge("test //p:c").exits(0).cases([1, 0, 0, 0]);
}
