//! What an editor and a developer's hands need: `compdb`, `shell` and `--file`.

use std::process::Stdio;

use crate::servers::wait_until;
use crate::workspace::{Workspace, sandboxes};

fn project() -> Workspace {
    let lists = "add_custom_command(OUTPUT value.h COMMAND cp ${PROJECT_SOURCE_DIR}/value value.h)\n\
        add_executable(app main.c other.c value.h)\ntarget_include_directories(app PRIVATE ${PROJECT_BINARY_DIR})";
    let main = "#include <value.h>\nint main(void) { return VALUE; }\n";
    Workspace::c_project(lists, &[("main.c", main), ("other.c", "int other;"), ("value", "#define VALUE 0\n")])
}

#[test]
fn clangd_finds_a_generated_header() {
    let workspace = project();
    workspace.shell("! clangd --check=main.c");
    workspace.forge("compdb").exits(0).ran(&["configure .", "custom value.h"]);
    workspace.shell("clangd --check=main.c");
    workspace.forge("clean").exits(0);
    assert!(workspace.path("compile_commands.json").symlink_metadata().is_err());
}

#[test]
fn a_database_of_the_users_own_stays() {
    let workspace = project();
    workspace.write("compile_commands.json", "[]");
    workspace.forge("compdb").exits(0).says("is not forge's");
    assert_eq!(workspace.read("compile_commands.json"), "[]");
}

#[test]
fn one_source_is_compiled_alone() {
    let workspace = project();
    workspace.forge("build :app --file main.c").exits(0).ran(&["configure .", "custom value.h", "compile main.c"]);
    assert_eq!(workspace.listing("forge-out/.objects").pop().unwrap(), "p/CMakeFiles/app.dir/main.c.o");
    workspace.forge("test --file main.c").exits(2).says("only compiles");
    workspace.forge("build :app --file value").exits(2).says("compiles value");
    workspace.forge("build :app").exits(0).ran(&["compile other.c", "link app"]);
}

#[test]
fn a_shell_sees_what_its_action_does_and_keeps_nothing() {
    let workspace = project();
    workspace.forge("shell :app main.c -- cat value.h").prints("#define VALUE 0\n");
    workspace.forge("shell :app main.c -- sh -c 'echo broken > value.h; exit 7'").exits(7);
    workspace.forge("shell :app main.c -- /tmp/command").exits(0);
    workspace.forge("shell :app absent -- true").exits(2).says("no such action");
    workspace.forge("run :app").exits(0);
}

#[test]
fn a_shell_runs_its_command_once_although_a_source_changes() {
    let rule = "srcs = ['m'], cmd = 'cat $< > $@', caches = {'shared': '/tmp/shared'}";
    for sandbox in sandboxes() {
        let workspace = Workspace::genrule(rule, &[("m", "old")]);
        let shared = "../the, cache/v1/lasting/shared";
        let script = "ls -l m; echo run >> /tmp/shared/runs; until [ -e /tmp/shared/go ]; do sleep 0.01; done; cat m";
        let mut command = workspace.command(&format!("shell :g --sandbox {sandbox} -- sh -c '{script}'"));
        let forge = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        wait_until(|| workspace.path(&format!("{shared}/runs")).exists());
        workspace.write("m", "newer");
        workspace.write(&format!("{shared}/go"), "");
        let outcome = workspace.outcome(forge.wait_with_output().unwrap());
        // The other sandbox may have copied the file before the edit.
        if sandbox == "fuse" {
            outcome.exits(1).says("m changed while the shell was open");
        }
        assert_eq!(workspace.read(&format!("{shared}/runs")), "run\n");
    }
}

#[test]
fn the_copy_for_an_editor_has_what_is_included_and_no_more() {
    let workspace = crate::run_and_install::workspace();
    let lists = r##"file(WRITE ${CMAKE_BINARY_DIR}/first.h "#include \"parts/table\"\n")
file(WRITE ${CMAKE_BINARY_DIR}/parts/table "")
file(WRITE ${CMAKE_BINARY_DIR}/unread.h "")
target_include_directories(app PRIVATE ${CMAKE_BINARY_DIR})"##;
    workspace.append("CMakeLists.txt", lists);
    workspace.write("own.h", "#include <first.h>\n");
    workspace.append("app.c", "\n#include \"own.h\"\n");
    let copied = || {
        workspace.forge("compdb").exits(0);
        workspace.shell("cd forge-out/.compdb/*/build; find . -type f | sort")
    };
    assert_eq!(copied(), "./first.h\n./parts/table\n");
    workspace.append("app.c", "#define NAME \"unread.h\"\n#include NAME\n");
    assert_eq!(copied(), "./first.h\n./parts/table\n./unread.h\n");
}
