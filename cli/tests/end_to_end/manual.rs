//! The commands and BUILD files of the README and the tutorial work as they are printed.

use crate::workspace::{REPOSITORY, Workspace};

/// Each fenced block's language and text.
fn blocks(page: &str) -> Vec<(String, String)> {
    let text = std::fs::read_to_string(format!("{REPOSITORY}/{page}")).unwrap();
    let fenced = text.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap());
    fenced.map(|(language, text)| (language.to_owned(), text.to_owned())).collect()
}

/// A block of Starlark whose first line names the BUILD file replaces it, and any other adds to it.
fn follow(page: &str, workspace: &Workspace) -> usize {
    workspace.shell("rm -r BUILD.forge forge.toml forge.lock gpu");
    let mut count = 0;
    for (language, text) in blocks(page) {
        match language.as_str() {
            "python" if text.starts_with("# BUILD.forge") => workspace.write("BUILD.forge", &text),
            "python" => workspace.append("BUILD.forge", &text),
            _ => {
                for line in text.lines().filter_map(|line| line.trim_start_matches("$ ").strip_prefix("forge ")) {
                    let mut command = std::process::Command::new(env!("CARGO_BIN_EXE_forge"));
                    command.args(shlex::split(line).unwrap()).current_dir(&workspace.root).env_clear();
                    command.env("HOME", workspace.home.path()).env("PATH", crate::workspace::PATH);
                    workspace.run(&mut command).exits(0);
                    count += 1;
                }
            }
        }
    }
    count
}

#[test]
fn the_readme_and_the_tutorial_can_be_followed() {
    let workspace = Workspace::kernels();
    assert!(follow("README.md", &workspace) >= 2);
    workspace.shell("mkdir gpu; touch forge.lock");
    workspace.write("user/CMakeLists.txt", "cmake_minimum_required(VERSION 3.20)\nproject(user NONE)");
    assert!(follow("docs/tutorial.md", &workspace) >= 5);
}
