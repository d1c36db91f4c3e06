//! What forge says to GitHub Actions.

use crate::workspace::{REPOSITORY, Workspace};

#[test]
fn an_error_is_annotated_and_a_log_gives_no_command() {
    let lists = "message(\"::error::forged\")\nadd_executable(app main.c)";
    let workspace = Workspace::c_project(lists, &[("main.c", "\n#error 100% wrong\n")]);
    let (mut command, summary) = (workspace.command("build :app"), workspace.path("../summary.md"));
    command.env("GITHUB_ACTIONS", "true").env("GITHUB_WORKSPACE", workspace.root.parent().unwrap());
    let outcome = workspace.run(command.env("GITHUB_STEP_SUMMARY", &summary));
    let token = outcome.exits(1).stderr.strip_prefix("::stop-commands::").unwrap().lines().next().unwrap();
    let (_, commands) = outcome.stderr.split_once(&format!("\n::{token}::\n")).unwrap();
    assert_eq!(commands.lines().count(), 1, "{commands}");
    assert!(
        commands.starts_with("::error file=my café/main.c,line=2,title=//%3Ap") && commands.contains("100%25 wrong"),
        "{commands}"
    );
    assert!(workspace.read("../summary.md").starts_with("### forge: Failed"));
}

#[test]
fn the_example_workflow_passes_actionlint() {
    let workspace = Workspace::new(&[]);
    workspace.shell(&format!("cp '{REPOSITORY}/examples/ci/github.yml' ."));
    // A runner's labels are its owner's to choose.
    workspace.shell(&format!(
        "'{}' -ignore 'label .* is unknown' github.yml",
        crate::servers::PEERS.join("actionlint").display()
    ));
}
