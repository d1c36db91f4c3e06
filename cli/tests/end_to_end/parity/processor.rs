//! Only the steps that ask about the processor depend on it.

use super::project;
use crate::workspace::{FORGE, Outcome, Workspace, sandboxes};

/// Runs forge on a processor that lacks a feature which no x86-64 level needs.
fn on_another_processor(workspace: &Workspace, arguments: &str) -> Outcome {
    workspace.on_a_changed_machine(&format!(
        "sed '/^flags/s/ tsc / /' /proc/cpuinfo > ../cpuinfo; mount --bind ../cpuinfo /proc/cpuinfo
         forge {arguments} --summary-json ../summary.json"
    ))
}

#[test]
fn a_step_that_reads_cpuinfo_reruns_on_another_processor() {
    let files = [("look.sh", "grep -m1 ^flags /proc/cpuinfo | grep -c ' tsc ' > result || true"), ("other.sh", "")];
    let workspace = project("step(look)\nstep(other)", &files);
    for sandbox in sandboxes() {
        workspace.forge("clean --cache").exits(0);
        workspace.builds_with(&format!("--sandbox {sandbox}"), "1\n");
        on_another_processor(&workspace, "build :result").exits(0).ran(&["custom CMakeFiles/look"]);
        assert_eq!(workspace.read("forge-out/result/result"), "0\n");
    }
    workspace.builds("1\n").ran(&[]);
}

#[test]
fn a_configure_that_counts_the_cores_gets_this_machines() {
    let lists = "include(ProcessorCount)\nProcessorCount(cores)\nfile(WRITE ${CMAKE_BINARY_DIR}/result ${cores})";
    let workspace = project(lists, &[]);
    let cores = workspace.plain_result();
    assert_ne!(cores, "1", "this test needs two cores");
    for sandbox in sandboxes() {
        workspace.forge("clean --cache").exits(0);
        workspace.on_a_changed_machine(&format!("taskset -c 0 '{FORGE}' build :result --sandbox {sandbox}")).exits(0);
        assert_eq!(workspace.read("forge-out/result/result"), "1");
        workspace.builds(&cores).ran(&["configure ."]);
    }
}

#[test]
fn a_step_that_compiles_for_this_processor_by_itself_reruns_on_another() {
    let files =
        [("own.sh", "cc -march=native -c \"$1/a.c\" -o result"), ("a.c", "int a;"), ("plain.sh", "cc -c \"$1/a.c\"")];
    let workspace = project("step(own)\nstep(plain)", &files);
    workspace.forge("build :result").exits(0);
    on_another_processor(&workspace, "build :result").exits(0).ran(&["custom CMakeFiles/own"]);
}

#[test]
fn another_machine_of_the_same_level_reruns_no_compile_link_or_test() {
    let lists = "
        enable_language(C)
        include(CheckIncludeFile)
        check_include_file(stdio.h HAS_STDIO)
        add_library(part STATIC part.c)
        add_executable(app main.c)
        target_link_libraries(app part)
        add_test(NAME app COMMAND app)
        add_test(NAME sorts COMMAND sort ${CMAKE_SOURCE_DIR}/main.c)
        file(TOUCH ${CMAKE_BINARY_DIR}/result)";
    let first = project(lists, &[("part.c", "int part;"), ("main.c", "int main(void) { return 0; }")]);
    first.append("BUILD.forge", "ctest(name = 'test', project = ':p')");
    first.commit();
    first.forge("test :test").exits(0);

    let second = first.sibling("umask 002; git clone -q \"$first\" .");
    let outcome = second.on_a_changed_machine(&format!(
        "sed '/^flags/s/ tsc / /' /proc/cpuinfo > ../cpuinfo; mount --bind ../cpuinfo /proc/cpuinfo
         umask 077; ulimit -Sn 512; ulimit -Ss 4096; taskset -c 0 '{FORGE}' test :test --summary-json ../summary.json"
    ));
    outcome.exits(0).cases([2, 0, 0, 0]);
    assert!(outcome.kinds_run("local").iter().all(|kind| *kind == "configure"), "{}", outcome.stderr);
}

#[test]
fn a_node_that_only_tests_takes_the_results_of_a_build_node_with_another_processor() {
    let lists = "file(STRINGS /proc/cpuinfo flags REGEX ^flags)\nstep(count)\nadd_test(NAME t COMMAND cat result)";
    let workspace = project(lists, &[("count.sh", "nproc > result")]);
    workspace.append("BUILD.forge", "ctest(name = 'test', project = ':p')");
    workspace.forge("build :test").exits(0);
    let outcome = on_another_processor(&workspace, "test :test --no-build");
    assert_eq!(Vec::from_iter(outcome.exits(0).kinds_run("local")), ["list", "test"]);
    assert!(on_another_processor(&workspace, "test :test").exits(0).kinds_run("local").contains("configure"));
}

#[test]
fn a_step_whose_program_asks_the_kernel_for_the_cores_gets_this_machines() {
    let count = "python3 -c 'import os; print(len(os.sched_getaffinity(0)))' > result";
    let after_a_link = "
        enable_language(C)
        add_executable(app main.c)
        add_custom_command(TARGET app POST_BUILD COMMAND sh ${CMAKE_SOURCE_DIR}/count.sh)";
    for (lists, step) in [("step(count)\nstep(pool)", "custom CMakeFiles/count"), (after_a_link, "link app")] {
        let files = [("count.sh", count), ("pool.sh", "sort \"$1/main.c\""), ("main.c", "int main(void) {}")];
        let workspace = project(lists, &files);
        let cores = workspace.plain_result();
        assert_ne!(cores, "1\n", "this test needs two cores");
        for sandbox in sandboxes() {
            workspace.forge("clean --cache").exits(0);
            workspace
                .on_a_changed_machine(&format!("taskset -c 0 '{FORGE}' build :result --sandbox {sandbox}"))
                .exits(0);
            assert_eq!(workspace.read("forge-out/result/result"), "1\n");
            workspace.builds(&cores).ran(&[step]);
        }
    }
}

#[test]
fn a_step_that_reads_the_kernels_list_of_cores_depends_on_it_unless_it_is_tagged() {
    let workspace = project("step(count)", &[("count.sh", "python3 -c 'import os; os.cpu_count()' > result")]);
    let with_one_more_core = || {
        let script = "(cat /proc/cpuinfo; echo 'processor : 999') > ../cpuinfo; mount --bind ../cpuinfo /proc/cpuinfo
            forge build :result --summary-json ../summary.json";
        workspace.on_a_changed_machine(script)
    };
    workspace.builds("");
    with_one_more_core().exits(0).ran(&["custom CMakeFiles/count"]);

    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', tags = ['any-core-count']");
    workspace.builds("");
    with_one_more_core().exits(0).ran(&[]);
}

#[test]
fn a_pass_holds_for_its_level_and_a_skip_only_for_its_processor() {
    let lists = "add_test(NAME passes COMMAND true)\nadd_test(NAME skips COMMAND false)\n\
        set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 1)";
    let workspace = project(lists, &[]);
    workspace.append("BUILD.forge", "ctest(name = 'test', project = ':p')");
    let on_the_lowest_level = || {
        workspace.on_a_changed_machine(
            "sed '/^flags/s/ popcnt / /' /proc/cpuinfo > ../cpuinfo; mount --bind ../cpuinfo /proc/cpuinfo
             forge test :test --summary-json ../summary.json",
        )
    };
    workspace.forge("test :test").exits(0);
    on_another_processor(&workspace, "test :test").exits(0).ran(&["test skips"]);
    on_the_lowest_level().exits(0).ran(&["list ctest", "test passes", "test skips"]);

    workspace.replace("BUILD.forge", "name = 'test'", "name = 'test', tags = ['any-cpu']");
    workspace.forge("test :test").exits(0);
    on_the_lowest_level().exits(0).ran(&["test skips"]);
}
