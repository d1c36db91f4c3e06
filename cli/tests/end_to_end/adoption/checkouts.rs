//! `forge init` finds the top of the workspace, its old build folders, and the links that leave it.

use super::{cmake_lists, forge_result, home, plain_result, project, result_of};
use crate::workspace::Workspace;

#[test]
fn a_project_in_a_subfolder_gets_the_whole_repository() {
    let lists = cmake_lists(&format!("include(../../shared/x.cmake)\n{}", result_of("echo ${X}")));
    let workspace = Workspace::new(&[("projects/a b/CMakeLists.txt", &lists), ("shared/x.cmake", "set(X shared)")]);
    workspace.shell("rm forge.toml; git init -q");
    let in_the_project =
        |arguments| workspace.run(workspace.command(arguments).current_dir(workspace.path("projects/a b")));
    in_the_project("init").exits(0).says("top of the repository");
    workspace.write("other/BUILD.forge", "genrule(name = 'g', outs = ['out'], cmd = 'false')");
    in_the_project("build").exits(0);
    let expected = plain_result(&workspace, &[], "-S 'projects/a b'");
    assert_eq!(workspace.read("forge-out/projects/a b/build/result.txt"), expected);
}

#[test]
fn a_home_folder_in_git_is_no_workspace_and_a_file_above_is_named() {
    let workspace = project("include(../shared/x.cmake OPTIONAL)", &[("../shared/x.cmake", "")]);
    workspace.shell("git init -q ..");
    workspace.forge("init").says("shared, which is outside the workspace");
    assert!(workspace.path("forge.toml").exists());
}

#[test]
fn only_folders_that_hold_nothing_but_a_build_are_excluded() {
    let workspace = project(
        &format!("file(GLOB late late/*.sh)\n{}", result_of("cat ${late}")),
        &[("older/data.txt", ""), ("tracked/data.txt", "")],
    );
    workspace.commit();
    workspace.shell(
        "git rm -q --cached older/data.txt
        for folder in older tracked late out/debug; do cmake -GNinja -B $folder; done
        touch tracked/data.txt; echo late > late/a.sh",
    );
    workspace.forge("init").exits(0).says("excluded the build folder out/debug");
    assert!(workspace.read("forge.toml").contains("exclude = [\"out/debug\"]"));
    assert_eq!(forge_result(&workspace), plain_result(&workspace, &[], ""));
}

#[test]
fn the_targets_of_links_that_leave_the_workspace_are_declared() {
    let workspace = project(
        &result_of("sh ${CMAKE_SOURCE_DIR}/read.sh"),
        &[
            ("read.sh", "cd \"$(dirname \"$0\")\"; cat absolute/a relative"),
            ("../data/a", "a"),
            ("../more/b", "b"),
            ("../.ssh/id_rsa", ""),
        ],
    );
    workspace.shell("ln -s ~/data absolute; ln -s ../more/b relative; ln -s ~/.ssh keys; ln -s /nowhere broken");
    let home = home(&workspace);
    let outcome = workspace.forge("init");
    outcome.exits(0).says(&format!("declared {home}/data,")).says(&format!("declared {home}/more/b,"));
    outcome.says("the link keys leads to");
    assert!(!workspace.read("BUILD.forge").contains(".ssh"));
    assert_eq!(forge_result(&workspace), plain_result(&workspace, &[], ""));
}

#[test]
fn a_project_that_asks_git_and_writes_among_its_sources_is_adopted() {
    let lists = "
        execute_process(COMMAND git log --format=%H WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} OUTPUT_FILE ${CMAKE_BINARY_DIR}/log)
        file(WRITE ${CMAKE_SOURCE_DIR}/version.h 1)";
    let workspace = project(&format!("{lists}\n{}", result_of("cat log")), &[]);
    workspace.commit();
    workspace.forge("init").exits(0);
    assert_eq!(forge_result(&workspace), plain_result(&workspace, &[], ""));
}

#[test]
fn a_project_that_installs_into_the_home_folder_gets_its_path() {
    let workspace = project(
        "if(IS_DIRECTORY $ENV{HOME})\ninstall(FILES CMakeLists.txt DESTINATION $ENV{HOME}/.registry)\nendif()",
        &[],
    );
    workspace.forge("init").exits(0).says("took the variables HOME");
    workspace.forge("compare").exits(0);
}
