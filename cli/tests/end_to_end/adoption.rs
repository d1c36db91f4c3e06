//! The first minute: `forge init`, `doctor`, `clean` and completions.

mod checkouts;
mod downloads;
mod machine;
mod old_builds;

use std::fs;

use crate::workspace::{Outcome, Workspace};

/// A project with no language, and none of forge's files.
fn project(lists: &str, files: &[(&str, &str)]) -> Workspace {
    let workspace = Workspace::new(files);
    workspace.write("CMakeLists.txt", &cmake_lists(lists));
    workspace.shell("rm forge.toml");
    workspace
}

fn cmake_lists(rest: &str) -> String {
    format!("cmake_minimum_required(VERSION 3.24)\nproject(p NONE)\n{rest}\n")
}

/// The folder of the user, which holds the checkout.
fn home(workspace: &Workspace) -> String {
    workspace.root.parent().unwrap().display().to_string()
}

fn forge_with(workspace: &Workspace, variables: &[(&str, &str)], arguments: &str) -> Outcome {
    workspace.run(workspace.command(arguments).envs(variables.iter().copied()))
}

/// CMake code for a step that writes what the shell command `command` prints into `result.txt`.
fn result_of(command: &str) -> String {
    format!(
        "add_custom_command(OUTPUT result.txt COMMAND {command} > result.txt VERBATIM)
        add_custom_target(result ALL DEPENDS result.txt)"
    )
}

/// The `result.txt` of plain CMake and Ninja.
fn plain_result(workspace: &Workspace, variables: &[(&str, &str)], flags: &str) -> String {
    let exports = String::from_iter(variables.iter().map(|(name, value)| format!("export {name}='{value}'; ")));
    workspace.shell(&format!("{exports} cmake -GNinja -B ../plain {flags} >&2; ninja -C ../plain >&2"));
    workspace.read("../plain/result.txt")
}

/// The `result.txt` of forge, in a shell that has nothing set.
fn forge_result(workspace: &Workspace) -> String {
    workspace.forge("build :build --offline --locked").exits(0);
    workspace.read("forge-out/build/result.txt")
}

fn bare_project() -> Workspace {
    let lists = "add_executable(app main.c)\ninstall(TARGETS app)\n\
        if(CHECKS)\nenable_testing()\nadd_test(NAME says COMMAND test \"${WORD}\" = \"a \\\"b\\\"\")\nadd_test(runs app)\nendif()";
    let workspace = Workspace::c_project(lists, &[("main.c", "int main() {}"), ("old build/CMakeCache.txt", "")]);
    workspace.shell("rm BUILD.forge forge.toml");
    workspace
}

#[test]
fn init_describes_a_project_and_overwrites_nothing() {
    let workspace = bare_project();
    workspace.forge("init -DCHECKS:BOOL=ON -D 'WORD=a \"b\"'").exits(0);
    assert!(workspace.read("forge.toml").contains("exclude = [\"old build\"]"));
    workspace.forge("test //...").exits(0).judges(&[("runs", "passed"), ("says", "passed")]);
    workspace.forge("run :app").exits(0).ran(&[]);
    workspace.forge("build :install").exits(0);
    let written = workspace.read("BUILD.forge");
    workspace.forge("init").exits(2).says("already");
    assert_eq!(workspace.read("BUILD.forge"), written);
}

#[test]
fn init_takes_a_preset() {
    let workspace = bare_project();
    let presets = r#"{"version": 3, "configurePresets": [
        {"name": "base", "hidden": true, "cacheVariables": {"CHECKS": true}},
        {"name": "ci", "inherits": "base", "cacheVariables": {"WORD": "other", "CMAKE_BUILD_TYPE": "Debug"}}]}"#;
    workspace.write("CMakePresets.json", presets);
    workspace.forge("init --preset absent").exits(1).says("absent");
    workspace.forge("init --preset ci").exits(0);
    assert!(workspace.read("BUILD.forge").contains("param(\"build_type\", \"Debug\")"));
    workspace.forge("test //...").exits(3).judges(&[("runs", "passed"), ("says", "failed")]);
}

#[test]
fn init_writes_a_draft_for_a_project_that_does_not_configure() {
    let workspace = project("if(NOT BACKEND)\nmessage(FATAL_ERROR \"set BACKEND\")\nendif()", &[]);
    workspace.forge("init -DKEPT=1").exits(1).says("set BACKEND").says("-D NAME=VALUE");
    let draft = workspace.read("BUILD.forge");
    workspace.replace("BUILD.forge", "KEPT", "BACKEND");
    workspace.forge("build").exits(0);
    workspace.forge("init -DBACKEND=cpu").exits(2).says("already");

    workspace.write("BUILD.forge", &draft);
    workspace.forge("init -DBACKEND=cpu").exits(0);
    workspace.forge("build").exits(0).ran(&[]);
    workspace.shell("rm BUILD.forge");
    fs::remove_file(workspace.path("CMakeLists.txt")).unwrap();
    workspace.forge("init").exits(2).says("no CMakeLists.txt");
}

#[test]
fn init_keeps_the_prefix_the_types_and_the_text_of_definitions() {
    let workspace = project(
        &format!(
            "set(PLACE none CACHE PATH \"\")\nfile(READ \"${{NOTES}}\" notes)\n{}",
            result_of("echo ${CMAKE_INSTALL_PREFIX} ${PLACE} ${notes} \"${TEXT}\"")
        ),
        &[("notes.txt", "noted")],
    );
    let notes = workspace.path("notes.txt");
    let flags = format!(
        "-DCMAKE_INSTALL_PREFIX=/opt/p -DPLACE:PATH=relative '-DNOTES={}' '-DTEXT=a \"b\" \\c é'",
        notes.display()
    );
    workspace.forge(&format!("init {flags}")).exits(0);
    assert!(workspace.read("BUILD.forge").contains("\"/forge/src/notes.txt\""));
    assert_eq!(forge_result(&workspace), plain_result(&workspace, &[], &flags));
}

#[test]
fn doctor_names_what_is_wrong_and_its_cure() {
    let workspace = Workspace::new(&[]);
    workspace.forge("doctor --offline").exits(0).shows("ok      sandbox").shows("cmake version");
    let nobody = format!("http://{}", crate::servers::free_address());
    workspace.user_settings(&format!("remote_timeout = 1\n[mirrors]\ndebian = '{nobody}'\npypi = '{nobody}'"));
    let outcome = workspace.forge(&format!("doctor --remote-cache {}", nobody.replace("http", "grpc")));
    outcome.exits(5).shows("FAILED  remote cache").shows("warning Debian mirror").shows("cure: check the network");
}

#[test]
fn clean_removes_the_outputs_and_on_request_the_cache() {
    let workspace = Workspace::genrule("cmd = 'echo > $@'", &[]);
    workspace.made();
    workspace.forge("clean").exits(0);
    assert_eq!(workspace.listing("."), ["BUILD.forge", "forge.toml"]);
    workspace.forge("build :g").exits(0).ran(&[]);
    workspace.forge("clean --cache").exits(0);
    workspace.forge("build :g").exits(0).ran(&["genrule out"]);
}

#[test]
fn bash_completes_commands_and_labels() {
    let workspace = Workspace::genrule("cmd = 'true'", &[("lib/BUILD.forge", "filegroup(name = 'data', srcs = [])")]);
    let complete = |word: &str, line: &str| {
        let forge = env!("CARGO_BIN_EXE_forge");
        workspace.shell(&format!(
            "set +eu; source <('{forge}' completions bash); COMP_WORDBREAKS=' :' COMP_LINE='forge {line}'
            COMP_POINT=${{#COMP_LINE}} COMP_WORDS=('{forge}' {line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            _forge_with_labels '{forge}' '{word}' ''; echo \"${{COMPREPLY[@]}}\""
        ))
    };
    assert_eq!(complete("expl", "expl"), "explain\n");
    assert_eq!(complete("//l", "build //l"), "//lib:data\n");
    assert_eq!(complete("d", "build //lib:d"), "data\n");
}
