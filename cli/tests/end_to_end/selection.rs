//! `select = "functions"` reruns each case that an edit affects, and few others.

mod arrays;
mod balance;
mod fallbacks;
mod kernels;
mod sharing;
mod start_up;

use std::collections::BTreeSet;

use crate::workspace::{Outcome, REPOSITORY, Workspace, sandboxes};

const TARGETS: &str = "cmake_target(name = 'tests', project = ':p')
gtest(name = 't', binary = ':tests', select = 'functions', group_size = 1)
ctest(name = 'c', project = ':p', select = 'functions', group_size = 1)
";
const CASES: usize = 22;

/// An edit to a file of the project, and the cases that it breaks.
struct Hazard {
    file: &'static str,
    old: &'static str,
    new: &'static str,
    breaks: &'static [&'static str],
}

const fn hazard(file: &'static str, old: &'static str, new: &'static str, breaks: &'static [&'static str]) -> Hazard {
    Hazard { file, old, new, breaks }
}

const HAZARDS: [Hazard; 19] = [
    hazard("parts.cpp", "return 23", "return 23 * one + step(2)", &[]),
    hazard("parts.cpp", "7 * one", "9 * one", &["Lazy.First", "Lazy.Second"]),
    hazard("parts.cpp", "return 11", "return 12", &["Runs.OnAThread"]),
    hazard("parts.cpp", "_Exit(13)", "_Exit(14)", &["Runs.InAFork", "Runs.InANewProcess"]),
    hazard("parts.cpp", "one != 1", "one != 2", &["Runs.AtTheEnd"]),
    hazard("parts.cpp", "complain(17)", "complain(16)", &["Runs.AColdPart"]),
    hazard("parts.cpp", "/* no override */", "int corners() const override { return 4; }", &["Uses.AVtable"]),
    hazard("parts.cpp", "{2, 3, 5, 7}", "{2, 3, 6, 7}", &["Uses.ATable"]),
    hazard(
        "parts.cpp",
        "1: return step(30) * 3;\n    case 2",
        "2: return step(30) * 3;\n    case 1",
        &["Uses.ASwitch"],
    ),
    hazard("parts.cpp", "const Expected &", "const Unexpected &", &["Uses.ACatch"]),
    hazard("parts.cpp", "int line_number", "\nint line_number", &["Uses.ALineNumber"]),
    hazard("parts.cpp", "first_plugin = 4", "first_plugin = 4, second_plugin = 1", &["Uses.ASection"]),
    hazard("parts.cpp", "count() { return 2", "count() { return 3", &["From/Values.AreSmall/1"]),
    hazard("globals.cpp", "0123abc", "4567def", &["Uses.AString"]),
    hazard("globals.cpp", "initial = 29", "initial = 30", &["Uses.AVariable"]),
    hazard("globals.cpp", "value = 31", "value = 32", &["Uses.AnInitialiser"]),
    hazard("overrides.cpp", "extern", "int hook() { return 2; }\nextern", &["Uses.AHook"]),
    hazard("overrides.cpp", "extern", "extern \"C\" void optional_feature() {}\nextern", &["Uses.TheExports"]),
    hazard("environment.cpp", "usual", "other", &["Uses.TheEnvironment"]),
];

/// `settings` are CMake's commands before `project`.
fn project(settings: &str) -> Workspace {
    let workspace = Workspace::new(&[("BUILD.forge", &format!("cmake_project(name = 'p')\n{TARGETS}"))]);
    workspace.shell(&format!("cp -rT '{REPOSITORY}/cli/tests/end_to_end/selection/project' ."));
    workspace.replace("CMakeLists.txt", "project(", &format!("{settings}\nproject("));
    workspace
}

/// The CMake commands that choose each compiler.
const COMPILERS: [&str; 2] = ["set(CMAKE_CXX_COMPILER g++)", "set(CMAKE_CXX_COMPILER clang++)"];

/// The names of the test actions that have run.
fn groups_run(outcome: &Outcome) -> BTreeSet<&str> {
    let actions = outcome.summary["ran"].as_array().unwrap().iter();
    actions.filter(|action| action["kind"] == "test").map(|action| action["name"].as_str().unwrap()).collect()
}

/// Each edit must break the same cases as under plain CTest. Hardly any other case may rerun.
fn meet_each_hazard(settings: &str) {
    let workspace = project(settings);
    let outcome = workspace.forge("test :t");
    outcome.exits(0).cases([CASES as u64, 0, 0, 0]);
    assert!(!outcome.stderr.contains("whole"), "{}", outcome.stderr);
    for hazard in &HAZARDS {
        let before = workspace.read(hazard.file);
        workspace.replace(hazard.file, hazard.old, hazard.new);
        workspace.build_plainly();
        let plain = workspace.shell("ctest --test-dir ../plain | sed -En 's/^\\s+[0-9]+ - (\\S+).*/\\1/p' || true");
        assert_eq!(BTreeSet::from_iter(plain.lines()), BTreeSet::from_iter(hazard.breaks.iter().copied()));

        let outcome = workspace.forge("test :t");
        let mut rerun = groups_run(outcome.exits(if plain.is_empty() { 0 } else { 3 }));
        for case in hazard.breaks {
            assert!(rerun.remove(case), "{case} was reused after {}", hazard.new);
            outcome.says(&format!("test {case} "));
        }
        let is_expected = |case: &str| match hazard.breaks {
            ["Uses.TheEnvironment"] => true,
            // One initialiser registers all the cases of a file.
            ["From/Values.AreSmall/1"] if case.starts_with("From/") || case.starts_with("Other.") => true,
            // With AddressSanitizer, GCC puts all the strings of a file in one section.
            ["Uses.AString"] if case == "Uses.AnInitialiser" => {
                settings.contains("address") && !settings.contains("clang")
            }
            // The list of exports has the content of each exported variable.
            _ => case == "Uses.TheExports" && !hazard.breaks.is_empty(),
        };
        rerun.retain(|case| !is_expected(case));
        assert!(rerun.is_empty(), "{rerun:?} after {}:\n{}", hazard.new, workspace.forge("explain :t").stdout);
        workspace.write(hazard.file, &before);
    }
}

#[test]
fn gcc_optimised_with_a_shared_library() {
    meet_each_hazard("set(CMAKE_CXX_FLAGS -O2)\nset(BUILD_SHARED_LIBS ON)");
}

#[test]
fn gcc_unoptimised_with_a_static_library_gold_and_address_sanitizer() {
    meet_each_hazard("set(CMAKE_CXX_FLAGS \"-fsanitize=address -fuse-ld=gold\")");
}

#[test]
fn clang_unoptimised_with_a_shared_library_and_lld() {
    let settings = "set(CMAKE_CXX_COMPILER clang++)\nadd_link_options(-fuse-ld=lld)\nset(BUILD_SHARED_LIBS ON)";
    meet_each_hazard(settings);
}

#[test]
fn clang_optimised_with_a_static_library_and_address_sanitizer() {
    meet_each_hazard("set(CMAKE_CXX_COMPILER clang++)\nset(CMAKE_CXX_FLAGS \"-O2 -fsanitize=address\")");
}

#[test]
fn both_kinds_of_test_select_in_every_sandbox() {
    let workspace = project("set(CMAKE_CXX_FLAGS -O1)\nset(BUILD_SHARED_LIBS ON)");
    let mut value = 11;
    for sandbox in sandboxes() {
        let test = format!("test :t :c --sandbox {sandbox}");
        workspace.forge(&format!("{test} --no-cache-tests")).exits(0);
        let returning = |value: i32| format!("thread() {{ return {value}");
        workspace.replace("parts.cpp", &returning(11), &returning(value + 1));
        value += 1;
        let outcome = workspace.forge(&test);
        assert_eq!(groups_run(outcome.exits(3)), ["Runs.OnAThread"].into(), "{sandbox}");
        outcome.cases([2 * CASES as u64 - 2, 2, 0, 0]).says("Cases: 2 ran, 42 reused");
        assert_eq!(outcome.summary["cases_executed"], 2);
        workspace.forge("explain :t").shows("the function on_a_thread changed\n  → test Runs.OnAThread");
        workspace.replace("parts.cpp", &returning(value), &returning(11));
    }
}

#[test]
fn a_new_case_reruns_only_its_own_file_and_an_impure_initialiser_is_named() {
    let workspace = project("");
    // The first object supplies the templates that the others use too.
    workspace.replace("CMakeLists.txt", "hazards.cpp others.cpp", "others.cpp hazards.cpp");
    workspace.forge("build :p").exits(0);
    assert!(!workspace.forge("test :t").exits(0).kinds_run("local").contains("compile"));
    workspace.append("others.cpp", "TEST(Other, New) { SUCCEED(); }\n");
    let outcome = workspace.forge("test :t");
    let expected =
        ["From/Values.AreSmall/0", "From/Values.AreSmall/1", "Other.New", "Other.Untouched", "Uses.TheExports"];
    assert!(groups_run(outcome.exits(0)).is_subset(&expected.into()), "{}", workspace.forge("explain :t").stdout);

    workspace.append("environment.cpp", "int other = setenv(\"OTHER\", \"1\", 1);\n");
    assert_eq!(workspace.forge("test :t").exits(0).summary["cases_executed"], CASES + 1);
    workspace
        .forge("explain :t")
        .shows("the impure initialiser in libparts.a(environment.cpp.o) changed: it uses setenv");
    workspace.forge("compare :c").exits(0).shows("the flags that `select = \"functions\"` adds to //:p");
}
