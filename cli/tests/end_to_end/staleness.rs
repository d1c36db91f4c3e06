//! Edits that Ninja or ccache miss. Each must give what a clean build gives.

use std::fs;

use crate::workspace::Workspace;

const PRINT_VALUE: &str = "#include <stdio.h>\nint main() { printf(\"%d\", VALUE); }\n";

fn app_with(start: &str, lists: &str, files: &[(&str, &str)]) -> Workspace {
    let workspace = Workspace::c_project(&format!("add_executable(app main.c)\n{lists}"), files);
    workspace.write("main.c", &format!("{start}\n{PRINT_VALUE}"));
    workspace.forge("run :app").prints("1");
    workspace
}

const REBUILT: [&str; 2] = ["compile main.c", "link app"];

#[test]
fn a_new_header_earlier_on_the_path_recompiles() {
    let lists = "target_include_directories(app PRIVATE early late)";
    let workspace =
        app_with("#include <value.h>", lists, &[("early/other.h", ""), ("late/value.h", "#define VALUE 1")]);
    workspace.write("early/value.h", "#define VALUE 2");
    workspace.forge("run :app").prints("2").ran(&REBUILT);
    fs::remove_file(workspace.path("early/value.h")).unwrap();
    workspace.forge("run :app").prints("1").ran(&[]);
}

#[test]
fn a_file_that_has_include_asked_for_appears() {
    let workspace =
        app_with("#if __has_include(\"new/extra.h\")\n#define VALUE 2\n#else\n#define VALUE 1\n#endif", "", &[]);
    workspace.write("new/extra.h", "");
    workspace.forge("run :app").prints("2").ran(&REBUILT);
}

#[test]
fn an_incbin_file_changes() {
    let start = "asm(\".section .rodata; data: .incbin \\\"\" DATA \"\\\"; .text\");\nextern const char data[];\n#define VALUE (data[0] - '0')";
    let lists = "target_compile_definitions(app PRIVATE DATA=\"${PROJECT_SOURCE_DIR}/data.bin\")";
    let workspace = app_with(start, lists, &[("data.bin", "1")]);
    workspace.write("data.bin", "2");
    workspace.forge("run :app").prints("2").ran(&REBUILT);
}

#[test]
fn an_edit_that_keeps_size_and_mtime_recompiles() {
    // Long enough for the stat cache to have a record of it.
    let header = |value| format!("#define VALUE {value}\n{}", "\n".repeat(40_000));
    let workspace = app_with("#include \"value.h\"", "", &[("value.h", &header(1))]);
    let modified = workspace.path("value.h").metadata().unwrap().modified().unwrap();
    workspace.write("value.h", &header(2));
    fs::File::open(workspace.path("value.h")).unwrap().set_modified(modified).unwrap();
    workspace.forge("run :app").prints("2").ran(&REBUILT);
}

#[test]
fn a_generators_undeclared_input_changes() {
    let lists = "add_custom_command(OUTPUT value.h COMMAND cat ${PROJECT_SOURCE_DIR}/undeclared > value.h)\n\
        target_sources(app PRIVATE value.h)\ntarget_include_directories(app PRIVATE ${PROJECT_BINARY_DIR})";
    let workspace = app_with("#include <value.h>", lists, &[("undeclared", "#define VALUE 1")]);
    workspace.write("undeclared", "#define VALUE 2");
    workspace.forge("run :app").prints("2").ran(&["custom value.h", "compile main.c", "link app"]);
}

#[test]
fn a_new_file_matches_a_cmake_glob() {
    let lists = "file(GLOB more parts/*.c)\ntarget_sources(app PRIVATE ${more})";
    let workspace = app_with("int VALUE = 1;", lists, &[("parts/empty.c", "")]);
    workspace.write("parts/new.c", "extern int VALUE; __attribute__((constructor)) static void set() { VALUE = 2; }");
    workspace.forge("run :app").prints("2").ran(&["configure .", "compile parts/new.c", "link app"]);
}

#[test]
fn configure_sees_a_size_that_it_asked_for() {
    let workspace =
        app_with("", "file(SIZE ${PROJECT_SOURCE_DIR}/data size)\nadd_definitions(-DVALUE=${size})", &[("data", "a")]);
    workspace.write("data", "b");
    workspace.forge("run :app").prints("1").ran(&[]);
    workspace.write("data", "ab");
    workspace.forge("run :app").prints("2");
}

#[test]
fn an_executable_bit_flips() {
    let workspace = Workspace::genrule(
        "srcs = ['d'], cmd = 'if test -x d/tool; then echo yes; else echo no; fi > $@'",
        &[("d/tool", "")],
    );
    for (mode, expected) in [(0o644, "no\n"), (0o755, "yes\n"), (0o600, "no\n")] {
        workspace.set_mode("d/tool", mode);
        workspace.forge("build").exits(0);
        assert_eq!(workspace.read("forge-out/g/out"), expected);
    }
}

#[test]
fn a_link_is_retargeted_and_a_file_becomes_a_folder() {
    let workspace =
        Workspace::genrule("srcs = ['d'], cmd = 'cat d/link > $@ || ls d/link/ > $@'", &[("d/a", "a"), ("d/b", "b")]);
    let build = || {
        workspace.forge("build").exits(0);
        workspace.read("forge-out/g/out")
    };
    std::os::unix::fs::symlink("a", workspace.path("d/link")).unwrap();
    assert_eq!(build(), "a");
    fs::remove_file(workspace.path("d/link")).unwrap();
    std::os::unix::fs::symlink(workspace.path("d/b"), workspace.path("d/link")).unwrap();
    assert_eq!(build(), "b");
    fs::remove_file(workspace.path("d/b")).unwrap();
    workspace.write("d/b/inner", "");
    assert_eq!(build(), "inner\n");
}

#[test]
fn a_new_file_matches_a_starlark_glob_and_a_new_package_a_pattern() {
    let workspace = Workspace::genrule("srcs = glob(['**/*.txt']), cmd = 'cat $(SRCS) > $@'", &[("a/1.txt", "1")]);
    workspace.forge("build //...").exits(0);
    workspace.write("a/deep/2.txt", "2");
    workspace.write("b/BUILD.forge", "genrule(name = 'new', outs = ['new'], cmd = 'touch $@')");
    workspace.write("b/3.txt", "in another package");
    workspace.forge("build //...").exits(0).ran(&["genrule out", "genrule new"]);
    assert_eq!(workspace.read("forge-out/g/out"), "12");
}

#[test]
fn a_file_that_was_empty_gains_content() {
    let lists = "file(READ ${PROJECT_SOURCE_DIR}/digits digits)\nadd_definitions(-DVALUE=1${digits})";
    let workspace = app_with("#include \"empty.h\"", lists, &[("digits", ""), ("empty.h", "")]);
    workspace.write("digits", "2");
    workspace.forge("run :app").prints("12");
    workspace.write("empty.h", "#undef VALUE\n#define VALUE 3");
    workspace.forge("run :app").prints("3").ran(&REBUILT);
}
