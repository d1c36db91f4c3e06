//! The results that a build keeps for the next, so that an edit costs only what follows from it.

use std::fs::{self, DirEntry};

use crate::damage::harm;
use crate::random::Dice;
use crate::servers::wait_until;
use crate::workspace::{Outcome, Workspace};

const LISTS: &str = "include_directories(first second ${CMAKE_BINARY_DIR})
    add_library(one STATIC a.c b.c)
    add_library(two STATIC c.c)
    add_executable(app main.c)
    target_link_libraries(app one two)";

fn project(more: &str) -> Workspace {
    let main = "int a(), b(), c(), printf(const char *, ...);\nint main() { printf(\"%d %d %d\", a(), b(), c()); }";
    Workspace::c_project(
        &format!("{LISTS}\n{more}"),
        &[
            ("a.c", "int a() { return 1; }"),
            ("b.c", "#include <value.h>\nint b() { return VALUE; }"),
            ("c.c", "#include <value.h>\nint c() { return VALUE + 1; }"),
            ("first/other.h", ""),
            ("second/value.h", "#define VALUE 2"),
            ("main.c", main),
        ],
    )
}

fn build(workspace: &Workspace) -> Outcome {
    workspace.run(workspace.command("build :app -j1").env("FORGE_LOG", "debug"))
}

/// Builds, checks what the program prints, and gives the actions that were looked up.
#[track_caller]
fn looked_up(workspace: &Workspace, printed: &str) -> Vec<String> {
    let outcome = build(workspace);
    outcome.exits(0);
    assert_eq!(workspace.shell("forge-out/app/app"), printed, "{}", outcome.stderr);
    let lookups = outcome.stderr.lines().filter(|line| line.contains("lookup: "));
    let action =
        |line: &str| line.split("action=//:p ").nth(1).unwrap().split(" recipe_key").next().unwrap().to_owned();
    let mut actions = Vec::from_iter(lookups.map(action));
    actions.sort();
    actions
}

#[test]
fn an_edit_looks_up_only_its_readers_and_what_follows_from_a_changed_layer() {
    let workspace = project("");
    workspace.commit();
    assert_eq!(looked_up(&workspace, "1 2 3").len(), 8);

    workspace.write("a.c", "int a() { return 5; }");
    assert_eq!(looked_up(&workspace, "5 2 3"), ["compile a.c", "configure .", "link app", "link libone.a"]);
    workspace.commit();
    workspace.append("second/value.h", "\n/* A comment. */");
    assert_eq!(looked_up(&workspace, "5 2 3"), ["compile b.c", "compile c.c", "configure ."]);
    workspace.write("a.c", "int a() { return 1; }");
    let outcome = build(&workspace);
    outcome.exits(0).ran(&[]).says("nothing ran, 8 cached");

    workspace.write("first/value.h", "#define VALUE 7");
    looked_up(&workspace, "1 7 8");
    workspace.shell("rm first/value.h; mv second/value.h real.h; ln -s ../real.h second/value.h");
    looked_up(&workspace, "1 2 3");
    workspace.write("real.h", "#define VALUE 4");
    looked_up(&workspace, "1 4 5");
}

#[test]
fn an_edit_still_counts_after_a_build_that_failed_before_it_came_to_the_readers() {
    let workspace = project("");
    looked_up(&workspace, "1 2 3");
    workspace.write("a.c", "#error broken");
    workspace.write("main.c", &workspace.read("main.c").replace("%d\"", "%d!\""));
    workspace.write("second/value.h", "#define VALUE 8");
    build(&workspace).exits(1);
    workspace.write("a.c", "int a() { return 1; }");
    looked_up(&workspace, "1 8 9!");

    // No action of the failed build has read the header, and the kept results still rest on it.
    workspace.write("a.c", "#error broken");
    build(&workspace).exits(1);
    workspace.write("a.c", "int a() { return 1; }");
    assert!(!looked_up(&workspace, "1 8 9!").contains(&"compile b.c".to_owned()));
    workspace.write("second/value.h", "#define VALUE 0");
    looked_up(&workspace, "1 0 1!");
}

#[test]
fn each_kept_result_counts_once_after_an_edit_in_a_large_library() {
    let others =
        "file(GLOB others others/*.c)\nadd_library(others STATIC ${others})\ntarget_link_libraries(app others)";
    let workspace = project(others);
    workspace.shell("mkdir others; for n in $(seq 300); do echo \"int other$n;\" > others/$n.c; done");
    looked_up(&workspace, "1 2 3");
    workspace.write("a.c", "int a() { return 5; }");
    workspace.write("others/150.c", "int edited;");
    let expected =
        ["compile a.c", "compile others/150.c", "configure .", "link app", "link libone.a", "link libothers.a"];
    assert_eq!(looked_up(&workspace, "5 2 3"), expected);
    workspace.write("others/7.c", "int edited_too;");
    build(&workspace).exits(0).says("3 ran (1 compile, 2 link), 306 cached");
}

#[test]
fn a_kept_compile_repeats_its_warning() {
    let workspace = project("");
    workspace.append("c.c", "\n#warning take care\n");
    build(&workspace).exits(0).says("take care");
    workspace.write("a.c", "int a() { return 5; }");
    build(&workspace).exits(0).says("take care").ran(&["compile a.c", "link libone.a", "link app"]);
}

#[test]
fn a_kept_compile_gets_a_file_that_an_earlier_step_begins_to_write() {
    let step = "add_custom_target(early COMMAND sh ${CMAKE_SOURCE_DIR}/early.sh)\nadd_dependencies(app early)";
    let workspace = project(step);
    // Ninja runs a subfolder's edges after those of the top folder.
    workspace.replace("CMakeLists.txt", "add_library(two STATIC c.c)", "add_subdirectory(later)");
    workspace.write("later/CMakeLists.txt", "add_library(two STATIC ../c.c)");
    workspace.write("early.sh", "");
    workspace.write("c.c", "#if __has_include(<late.h>)\nint c() { return 9; }\n#else\nint c() { return 3; }\n#endif");
    looked_up(&workspace, "1 2 3");
    workspace.write("early.sh", "touch late.h");
    let plain = workspace.shell("(cmake -G Ninja -B ../plain; ninja -j1 -C ../plain app) >&2; ../plain/app");
    assert_eq!(plain, "1 2 9");
    looked_up(&workspace, &plain);
}

#[test]
fn a_header_that_changes_during_a_build_is_not_mixed_with_kept_results() {
    // The step holds the build until the header has changed, and only then lets `b.c` be compiled.
    let wait = "add_custom_target(wait COMMAND sh ${CMAKE_SOURCE_DIR}/wait.sh)\nadd_dependencies(one wait)";
    let workspace = project(wait);
    workspace.write("wait.sh", "");
    looked_up(&workspace, "1 2 3");
    workspace.write("wait.sh", "exec sleep 2.345");
    workspace.append("b.c", "\n");
    let mut forge = workspace.command("build :app -j2").stderr(std::process::Stdio::null()).spawn().unwrap();
    let is_the_step =
        |process: DirEntry| fs::read(process.path().join("cmdline")).is_ok_and(|it| it == b"sleep\x002.345\0");
    wait_until(|| fs::read_dir("/proc").unwrap().flatten().any(is_the_step));
    workspace.write("second/value.h", "#define VALUE 6");
    assert!(forge.wait().unwrap().success());
    assert_eq!(workspace.shell("forge-out/app/app"), "1 6 7");
}

#[test]
fn damage_to_the_kept_state_costs_only_time_and_the_state_does_not_grow_without_end() {
    let (workspace, mut dice) = (project(""), Dice::new(1));
    looked_up(&workspace, "1 2 3");
    let state = |extension: &str| {
        let mut files = fs::read_dir(workspace.cache.join("v1/snapshots")).unwrap().map(|it| it.unwrap().path());
        files.find(|file| file.extension().unwrap_or_default() == extension).unwrap()
    };
    let first_size = state("results").metadata().unwrap().len();
    for round in 0..30 {
        if round < 9 {
            harm(&state(["results", "ninja", ""][round % 3]), round / 3, &mut dice);
        }
        workspace.write("a.c", &format!("int a() {{ return {}; }}", round % 2));
        let lookups = looked_up(&workspace, &format!("{} 2 3", round % 2));
        assert!(round < 9 || lookups.len() == 4, "{lookups:?}");
    }
    assert!(state("results").metadata().unwrap().len() < 3 * first_size);
}
