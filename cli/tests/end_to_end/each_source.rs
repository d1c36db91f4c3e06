//! `for_each_source`, `clang_tidy` and `clang_format`.

use crate::workspace::Workspace;

#[test]
fn clang_tidy_checks_again_only_what_an_edit_reaches() {
    let lists = "add_custom_command(OUTPUT made.h COMMAND echo \"// made\" > made.h VERBATIM)\n\
        add_library(app a.c \"b é.c\" c.c made.h)\ntarget_include_directories(app PRIVATE ${CMAKE_BINARY_DIR})\n\
        target_compile_definitions(app PRIVATE \"WORDS=\\\"two words\\\"\")";
    let workspace = Workspace::c_project(
        lists,
        &[
            ("a.c", "#include \"shared.h\"\n#include \"made.h\"\nconst char* a = WORDS;\n"),
            ("b é.c", "#include \"shared.h\"\n"),
            ("c.c", "int c(int x) { if (x) return 1; return 0; }\n"),
            ("shared.h", "int shared();\n"),
            (".clang-tidy", "Checks: '-*,misc-no-recursion'\n"),
        ],
    );
    workspace.append("BUILD.forge", "clang_tidy(name = 'tidy', project = ':p')");
    let everything = ["test a.c", "test b é.c", "test c.c"];
    workspace.forge("test :tidy").exits(0).ran(&[&["configure .", "custom made.h"][..], &everything].concat());
    workspace.append("shared.h", "int more();\n");
    workspace.forge("test :tidy").exits(0).ran(&everything[..2]).cases([3, 0, 0, 0]);
    workspace.replace(".clang-tidy", "misc-no-recursion", "readability-braces-around-statements");
    let outcome = workspace.forge("test :tidy");
    outcome.exits(3).ran(&everything).cases([2, 1, 0, 0]).says(&format!("{}/c.c:1:", workspace.root.display()));
    workspace.forge(outcome.after("to reproduce: forge ")).exits(3).judges(&[("c.c", "failed")]);
}

#[test]
fn clang_format_finds_its_settings_and_each_file_is_a_case() {
    let files = [("src/good.c", "int a;\n"), ("src/bad.c", "int   b;\n"), (".clang-format", "BasedOnStyle: LLVM\n")];
    let workspace = Workspace::new(&files);
    workspace.write("BUILD.forge", "clang_format(name = 'format', srcs = glob(['src/*.c']))");
    workspace.forge("test").exits(3).judges(&[("src/good.c", "passed"), ("src/bad.c", "failed")]);
    workspace.write("src/.clang-format", "DisableFormat: true\n");
    workspace.forge("test").exits(0).ran(&["test src/good.c", "test src/bad.c"]);
    workspace.write("src/new.c", "");
    workspace.forge("test").exits(0).ran(&["test src/new.c"]);
}

#[test]
fn a_header_borrows_flags_and_a_wrong_command_is_refused() {
    let lists = "add_library(app a.c)\ntarget_compile_definitions(app PRIVATE TYPE=int)";
    let workspace = Workspace::c_project(lists, &[("a.c", ""), ("a.h", "TYPE a;")]);
    workspace.append(
        "BUILD.forge",
        "for_each_source(name = 't', cmd = 'cc -fsyntax-only $(FLAGS) $<', srcs = ['a.h'], project = ':p')",
    );
    workspace.forge("test :t").exits(0).judges(&[("a.h", "passed")]);
    workspace.replace("BUILD.forge", "['a.h'], project = ':p'", "['a.h']");
    workspace.forge("test :t").exits(2).says("no variable `FLAGS`");
    workspace.write("BUILD.forge", "clang_format(name = 't', srcs = [])");
    workspace.forge("test :t").exits(4);
}
