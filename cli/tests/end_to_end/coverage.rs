//! `forge coverage` against lcov on a plain build.

use std::collections::BTreeSet;

use crate::workspace::Workspace;

/// Each count of a line or a function, with its file's path from `root`.
fn counts(tracefile: &str, root: &std::path::Path) -> BTreeSet<String> {
    let start = format!("SF:{}/", root.display());
    let records = tracefile.split("end_of_record").filter_map(|record| Some(record.split_once(&start)?.1));
    let counts = records.flat_map(|record| {
        let counts = record.lines().filter(|line| line.starts_with("DA:") || line.starts_with("FNDA:"));
        counts.map(|count| format!("{} {count}", record.lines().next().unwrap()))
    });
    counts.collect()
}

fn equals_lcov(compiler: &str, gcov: &str) {
    let source = "#include \"twice.h\"\nint pick(int x) {\n  if (x == 9)\n    return 0;\n  if (x == 8)\n    return 1; // LCOV_EXCL_LINE\n\
        int sum = 0;\n  for (int i = 0; i < x; i++)\n    sum += twice(i);\n  return sum;\n}\nint never() {\n  return 1;\n}\n";
    let workspace = Workspace::c_project(
        "add_library(library SHARED library.c)\nadd_executable(app main.c)\ntarget_link_libraries(app library)\nenable_testing()\n\
         add_test(NAME one COMMAND app a)\nadd_test(NAME three COMMAND app a b c)",
        &[
            ("library.c", source),
            ("twice.h", "static int twice(int x) {\n  return 2 * x;\n}\n"),
            (
                "main.c",
                "#include \"twice.h\"\nint pick(int);\nint main(int count, char** words) {\n  return pick(count) < twice(1);\n}\n",
            ),
        ],
    );
    let rules = format!(
        "cmake_project(name = 'p', defines = {{'CMAKE_C_COMPILER': '{compiler}'}})\nctest(name = 't', project = ':p')"
    );
    workspace.write("BUILD.forge", &rules);
    workspace.write("../gcov", &format!("#!/bin/sh\nexec {gcov} \"$@\""));
    workspace.shell(&format!(
        "cp -r . ../plain; cd ../plain; cmake -G Ninja -B b -DCMAKE_C_COMPILER={compiler} -DCMAKE_C_FLAGS=--coverage; ninja -C b
         ctest --test-dir b; lcov --gcov-tool \"$PWD/../gcov\" -c -d b -o raw.info; lcov -a raw.info -o lcov.info"
    ));
    let expected = counts(&workspace.read("../plain/lcov.info"), &workspace.path("../plain").canonicalize().unwrap());
    assert!(expected.contains("library.c DA:9,6") && expected.contains("library.c DA:13,0"), "{expected:?}");

    workspace.forge("test").exits(0);
    workspace.forge("coverage --test-filter one").exits(0).cases([1, 0, 0, 0]);
    for ran in [&["test three", "coverage three"][..], &[]] {
        let outcome = workspace.forge("coverage");
        assert_eq!(counts(&workspace.read(outcome.exits(0).stdout.trim()), &workspace.root), expected);
        let tests = outcome.summary["ran"].as_array().unwrap().iter().filter(|it| it["name"] == "three");
        assert_eq!(tests.count(), ran.len());
    }
    workspace.forge("test").exits(0).ran(&[]);
}

#[test]
fn gccs_counts_are_lcovs_with_cached_shards_too() {
    equals_lcov("gcc", "gcov");
}

#[test]
fn clangs_counts_are_lcovs_with_cached_shards_too() {
    equals_lcov("clang", "llvm-cov gcov");
}
