//! `forge affected` may name too much, but never too little.

use std::collections::BTreeSet;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::workspace::Workspace;

/// CMake's steps declare no input, so only their footprints say what they depend on.
const LISTS: &str = r#"cmake_minimum_required(VERSION 3.20)
project(p NONE)
function(step name script)
  add_custom_command(OUTPUT ${name}.out COMMAND sh -c "(cd ${PROJECT_SOURCE_DIR} && ${script} || echo none) > ${name}.out" VERBATIM)
  add_custom_target(${name} DEPENDS ${name}.out)
endfunction()
step(reads "cat d/a")
step(lists "ls d/e")
step(asks "test -x d/b")
"#;

const BUILD: &str = "
cmake_project(name = 'p', tags = ['manual'])
[cmake_target(name = name, project = ':p', outs = [name + '.out']) for name in ['reads', 'lists', 'asks']]
genrule(name = 'follows', srcs = [':reads'], outs = ['follows.out'], cmd = 'cat $(SRCS) > $@')
genrule(name = 'apart', srcs = ['other'] + glob(['d/e/*']), outs = ['apart.out'], cmd = 'cat other > $@ # mark')
";

fn project() -> Workspace {
    let workspace = Workspace::new(&[("BUILD.forge", BUILD), ("CMakeLists.txt", LISTS)]);
    ["d/a", "d/b", "d/e/c", "d/kept", "other"].iter().for_each(|path| workspace.write(path, path));
    workspace.commit();
    workspace.forge("build").exits(0);
    workspace
}

#[test]
fn only_the_readers_of_an_edit_are_affected_whether_or_not_it_was_built() {
    let workspace = project();
    workspace.forge("affected --since HEAD").prints("");
    workspace.write("d/a", "edited");
    workspace.forge("affected --since HEAD").prints("//:follows\n//:reads\n");
    workspace.forge("build --affected-since HEAD").exits(0).ran(&["custom reads.out", "genrule follows.out"]);
    workspace.commit();
    workspace.forge("affected --since HEAD~").prints("//:follows\n//:reads\n");
    workspace.forge("test --affected-since HEAD").exits(4).says("no test matches");
    workspace.write("t/BUILD.forge", "sh_test(name = 't', src = 't.sh')");
    workspace.write("t/t.sh", "#!/bin/sh");
    workspace.commit();
    workspace.forge("test //t").exits(0);
    workspace.forge("test //t --affected-since HEAD").exits(0).ran(&[]).says("nothing is affected");
    workspace.forge("affected --since nowhere").exits(2).says("`nowhere` is no commit");
}

#[test]
fn what_was_never_built_is_affected() {
    let workspace = project();
    workspace.forge("clean --cache").exits(0);
    workspace.forge("affected --since HEAD :apart").prints("//:apart\n");
}

#[test]
fn no_target_that_reruns_is_left_out() {
    let edits = [
        "echo more >> FILE",
        "rm -f FILE",
        "chmod +x FILE",
        "ln -sf kept FILE",
        "mv FILE d/e/moved",
        "rm -r d/e",
        "sed -i 's/# mark/&s/' BUILD.forge",
        "echo more >> other",
    ];
    let edit = (prop::sample::select(edits.to_vec()), prop::sample::select(vec!["d/a", "d/b", "d/e/c", "d/e/new"]));
    let edit = edit.prop_map(|(edit, file)| format!("mkdir -p d/e; {} || true", edit.replace("FILE", file)));
    let config = Config { cases: 12, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&prop::collection::vec(edit, 1..4), |edits| {
        let workspace = project();
        workspace.shell(&edits.join("\n"));
        let affected = || workspace.forge("affected --since HEAD").exits(0).stdout.clone();
        let (before, built, after) = (affected(), workspace.forge("build -k"), affected());
        let outputs = built.summary["ran"].as_array().unwrap().iter().map(|it| it["name"].as_str().unwrap());
        let reran = BTreeSet::from_iter(outputs.filter_map(|name| Some(format!("//:{}", name.strip_suffix(".out")?))));
        // Once it is built, everything is a hit, and only the footprints can tell.
        for listed in [before, after] {
            prop_assert!(
                reran.is_subset(&listed.lines().map(String::from).collect()),
                "{reran:?} ran, and {listed:?} was listed"
            );
        }
        Ok(())
    });
    outcome.unwrap();
}
