//! The first minute: `forge init`, `doctor`, `clean` and completions.

use std::fs;

use crate::workspace::Workspace;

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
fn init_writes_nothing_for_a_project_that_does_not_configure() {
    let workspace = bare_project();
    workspace.append("CMakeLists.txt", "message(FATAL_ERROR \"set BACKEND\")");
    workspace.forge("init").exits(1).says("set BACKEND").says("-D NAME=VALUE");
    assert!(!workspace.path("forge.toml").exists() && !workspace.path("BUILD.forge").exists());
    fs::remove_file(workspace.path("CMakeLists.txt")).unwrap();
    workspace.forge("init").exits(2).says("no CMakeLists.txt");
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
