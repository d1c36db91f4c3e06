//! Running and debugging a program of `forge-out` by hand.

use crate::workspace::Workspace;

#[test]
fn a_program_has_the_data_that_the_build_put_beside_it() {
    let workspace = Workspace::c_project(
        "add_executable(app main.c)
        add_subdirectory(other)
        file(MAKE_DIRECTORY ${CMAKE_BINARY_DIR}/logs)
        file(WRITE ${CMAKE_BINARY_DIR}/other/shared.txt shared)
        file(CREATE_LINK other/shared.txt ${CMAKE_BINARY_DIR}/near SYMBOLIC)
        file(COPY copied.txt DESTINATION .)
        file(WRITE ${CMAKE_BINARY_DIR}/conf.d/deep/written.h \"written \")
        file(CREATE_LINK ${CMAKE_SOURCE_DIR}/models ${CMAKE_BINARY_DIR}/models SYMBOLIC)
        add_custom_command(TARGET app POST_BUILD COMMAND echo made > made.txt)",
        &[
            (
                "main.c",
                "int system(const char *); int main() { return system(\"cat copied.txt conf.d/deep/* models/* made.txt near\"); }",
            ),
            ("copied.txt", "copied "),
            ("models/linked.txt", "linked "),
            ("other/CMakeLists.txt", "file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/not_ours.txt text)"),
        ],
    );
    workspace.forge("build :app").exits(0);
    workspace.build_plainly();
    assert_eq!(workspace.shell("cd forge-out/app; ./app"), workspace.shell("cd ../plain; ./app"));
    let expected = [
        "app",
        "conf.d",
        "conf.d/deep",
        "conf.d/deep/written.h",
        "copied.txt",
        "logs",
        "made.txt",
        "models",
        "near",
        "other",
        "other/shared.txt",
    ];
    assert_eq!(workspace.listing("forge-out/app"), expected);
    workspace.forge("clean").exits(0);
    assert_eq!(workspace.read("models/linked.txt"), "linked ");
}

#[test]
fn gdb_at_the_top_of_the_checkout_shows_sources_and_reads_split_dwarf() {
    for (compiler, flags) in
        [("gcc", "-g"), ("gcc", "-gdwarf-4"), ("gcc", "-g -gsplit-dwarf"), ("clang", "-g -gsplit-dwarf")]
    {
        let workspace = Workspace::c_project(
            "set(CMAKE_RUNTIME_OUTPUT_DIRECTORY bin)
            add_library(parts SHARED lib/parts.c)
            add_executable(app src/main.c)
            target_link_libraries(app parts)",
            &[
                ("src/main.c", "int part(int);\nint main(void) {\n  return part(42); /* In the program. */\n}\n"),
                (
                    "lib/parts.c",
                    "#include <stdio.h>\nint part(int src) {\n  return puts(__FILE__) < 0; /* In the library. */\n}\n",
                ),
            ],
        );
        let defines = format!("name = 'p', defines = {{'CMAKE_C_COMPILER': '{compiler}', 'CMAKE_C_FLAGS': '{flags}'}}");
        workspace.replace("BUILD.forge", "name = 'p'", &defines);
        workspace.forge("build :app").exits(0);
        // An editor names a breakpoint's file by its whole path.
        let said = workspace.shell(
            "gdb -nx -batch -ex 'break main' -ex run -ex \"break '$PWD/lib/parts.c':3\" -ex continue -ex continue forge-out/app/bin/app 2>&1",
        );
        for expected in ["In the program.", "In the library.", "part (src=42)", "\n/forge/src/lib/parts.c\n"] {
            assert!(said.contains(expected), "{compiler} {flags}: no `{expected}` in:\n{said}");
        }
    }
}

#[test]
fn a_file_whose_checksum_the_build_has_taken_keeps_its_bytes() {
    let workspace = Workspace::c_project(
        "add_compile_options(-g)
        add_executable(app main.c)
        add_custom_command(TARGET app POST_BUILD BYPRODUCTS app.debug
            COMMAND objcopy --only-keep-debug app app.debug COMMAND sha256sum app app.debug > app.sha256)",
        &[("main.c", "int main() {}")],
    );
    workspace.forge("build :app").exits(0);
    assert_eq!(workspace.shell("cd forge-out/app; sha256sum --check app.sha256"), "app: OK\napp.debug: OK\n");
}

#[test]
fn a_compile_after_an_edit_sees_the_same_cores_and_tool_times_as_the_first() {
    let script = "#!/bin/sh\n(nproc; stat -L -c '%Y %a %s' $(cc -print-prog-name=cc1)) >&2\nexec \"$@\"";
    let workspace = Workspace::c_project(
        "set(CMAKE_C_COMPILER_LAUNCHER ${CMAKE_SOURCE_DIR}/launch)\nadd_executable(app main.c)",
        &[("main.c", "int main() {}"), ("launch", script)],
    );
    let seen = || {
        let outcome = workspace.forge("build :app");
        let after_the_compile = outcome.exits(0).stderr.lines().skip_while(|line| !line.contains("compile main.c"));
        Vec::from_iter(after_the_compile.skip(1).take(2).map(str::to_owned))
    };
    let first = seen();
    assert_eq!(first[0], workspace.shell("nproc").trim());
    workspace.append("main.c", "\n");
    assert_eq!(seen(), first);
}
