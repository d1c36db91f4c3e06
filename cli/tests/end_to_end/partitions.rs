//! `--partition` and `forge report --merge`.

use crate::reruns::{log, logging};
use crate::workspace::Workspace;

fn run(workspace: &Workspace, partition: &str, file: &str, flags: &str) {
    let output =
        workspace.command(&format!("test --partition {partition} --summary-json ../{file} {flags}")).output().unwrap();
    assert!(matches!(output.status.code(), Some(0 | 3)), "{}", String::from_utf8_lossy(&output.stderr));
}

fn merge(workspace: &Workspace, files: &str) -> crate::workspace::Outcome {
    let outcome = workspace
        .run(workspace.command(&format!("report --merge {files} --junit junit.xml")).current_dir(&workspace.home));
    assert_eq!(workspace.read("../junit.xml").contains("<error"), outcome.summary["tests"]["not_run"] != 0);
    outcome
}

fn commit(workspace: &Workspace) {
    workspace.shell("git init -q; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m a");
}

#[test]
fn partitions_run_each_case_once_and_the_merge_misses_nothing() {
    let workspace = logging("", "shards = 4");
    workspace.append("BUILD.forge", "sh_test(name = 's', src = 's.sh')");
    workspace.write("s.sh", "test \"$MODE\" != fail");
    commit(&workspace);
    (1..=3).for_each(|index| run(&workspace, &format!("{index}/3"), &index.to_string(), ""));
    let log = log(&workspace);
    let mut ran = Vec::from_iter(log.split_whitespace());
    ran.sort_unstable();
    assert_eq!(ran, ["First", "Last", "Second"]);
    merge(&workspace, "3 1 2").exits(0).cases([4, 0, 2, 0]);

    merge(&workspace, "1 3").exits(3).says("partition 2/3 is missing");
    merge(&workspace, "1 2 3 3").exits(3).says("both of partition 3/3");
    merge(&workspace, "1 2 absent").exits(2).says("absent");
    workspace.write("../cut", &workspace.read("../3")[..100]);
    merge(&workspace, "1 2 cut").exits(2).says("cut is no summary");
    for (partition, flags, complaint) in [
        ("3/4", "", "not of the same number of partitions"),
        ("3/3", ":t", "has tested //:s"),
        ("3/3", "--test-filter A.*", "other cases, flags or variables"),
    ] {
        run(&workspace, partition, "odd", flags);
        merge(&workspace, "1 2 odd").exits(3).says(complaint);
    }
    commit(&workspace);
    run(&workspace, "3/3", "odd", "");
    merge(&workspace, "1 2 odd").exits(3).says("odd is from commit");

    (1..=3).for_each(|index| run(&workspace, &format!("{index}/3"), &index.to_string(), "--test-env MODE=fail"));
    merge(&workspace, "1 2 3").exits(3).cases([2, 2, 2, 0]);
}

#[test]
fn an_empty_partition_passes_and_a_wrong_one_is_refused() {
    let workspace = crate::gtest::workspace("");
    let cases = (1..=3).map(|index| workspace.forge(&format!("test --partition {index}/3")).exits(0).verdicts().len());
    assert_eq!(cases.filter(|count| *count > 0).collect::<Vec<_>>(), [5]);
    for wrong in ["0/3", "4/3", "1", "1/0", "a/b"] {
        workspace.forge(&format!("test --partition {wrong}")).exits(2).says("I/N");
    }
}

#[test]
fn tests_that_share_a_fixture_share_a_machine() {
    let lists = "enable_testing()\nforeach(name setup a b c free other)\nadd_test(${name} true)\nendforeach()\n\
        set_tests_properties(setup PROPERTIES FIXTURES_SETUP f)\nset_tests_properties(a b c PROPERTIES FIXTURES_REQUIRED f)";
    let workspace = Workspace::c_project(lists, &[]);
    workspace.write("BUILD.forge", "cmake_project(name = 'p')\nctest(name = 't', project = ':p')");
    (1..=2).for_each(|index| run(&workspace, &format!("{index}/2"), &index.to_string(), ""));
    merge(&workspace, "1 2").exits(0).cases([6, 0, 0, 0]);
}

#[test]
fn partitions_of_different_parameters_or_sources_do_not_merge() {
    // Each shard reads a file of its own, so no footprint shows what the other machine had.
    let files = [("t.sh", "cat data$TEST_SHARD_INDEX"), ("data0", "a"), ("data1", "a"), ("unread", "a")];
    let rule = "param('unused', 'a')\nsh_test(name = 't', src = 't.sh', shards = 2)";
    for state in ["committed", "untracked", "without git"] {
        let workspace = Workspace::new(&files);
        workspace.write("BUILD.forge", rule);
        match state {
            "committed" => workspace.commit(),
            "untracked" => commit(&workspace),
            _ => {}
        }
        run(&workspace, "1/2", "1", "--junit litter.xml");
        run(&workspace, "2/2", "2", "");
        merge(&workspace, "1 2").exits(0);
        run(&workspace, "2/2", "2", "--param unused=b");
        merge(&workspace, "1 2").exits(3).says("they differ in `--param unused`");
        for name in ["data0", "data1", "unread"] {
            workspace.write(name, "b");
            run(&workspace, "2/2", "2", "");
            let merged = merge(&workspace, "1 2");
            if name != "unread" || state == "committed" {
                merged.exits(3).says(&format!("they differ in the file {name}"));
            } else {
                merged.exits(0);
            }
            workspace.write(name, "a");
        }
    }
}

#[test]
fn an_ignored_file_that_one_partition_has_read_must_agree_too() {
    let script = "[ $TEST_SHARD_INDEX = 1 ] || cat local.conf generated/table";
    let rule = "sh_test(name = 't', src = 't.sh', shards = 2)";
    let files = [("BUILD.forge", rule), ("t.sh", script), (".gitignore", "local.conf\ngenerated/\n")];
    for (change, file) in [("echo b > local.conf", "local.conf"), ("rm -r generated", "generated/table")] {
        let workspace = Workspace::new(&files);
        workspace.commit();
        workspace.shell("echo a > local.conf; mkdir generated; echo a > generated/table");
        run(&workspace, "1/2", "1", "");
        run(&workspace, "2/2", "2", "--rerun=nothing");
        merge(&workspace, "1 2").exits(0);
        // The second partition has the shard that reads them, and the first now has other files.
        workspace.shell(change);
        run(&workspace, "1/2", "1", "");
        merge(&workspace, "1 2").exits(3).says(&format!("they differ in the file {file}"));
    }
}
