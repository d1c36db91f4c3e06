//! Symbolic links, hard links and renamed folders.

use super::project;

#[test]
fn an_output_under_a_linked_folder_goes_through_the_link() {
    for (link, setup) in [
        ("${CMAKE_BINARY_DIR}/link", "file(CREATE_LINK ${CMAKE_SOURCE_DIR}/data ${CMAKE_BINARY_DIR}/link SYMBOLIC)"),
        ("${CMAKE_SOURCE_DIR}/link", ""),
    ] {
        let lists = format!(
            "{setup}
            add_custom_command(OUTPUT {link}/made COMMAND touch {link}/made)
            add_custom_target(list ALL DEPENDS {link}/made COMMAND ls {link}/ > result COMMAND sh ${{CMAKE_SOURCE_DIR}}/list.sh ${{CMAKE_SOURCE_DIR}})"
        );
        let workspace = project(&lists, &[("data/real", ""), ("list.sh", "ls \"$1/data\" >> result")]);
        workspace.shell("ln -s data link");
        workspace.gives_as_plain("made\nreal\nmade\nreal\n");
    }
}

#[test]
fn a_change_to_a_file_reaches_its_other_names() {
    let files = [
        ("one.sh", "echo old > a; ln a b; ln a c"),
        ("two.sh", "echo new > a; rm c; echo own > c"),
        ("three.sh", "cat a b c > result; [ a -ef b ] && echo linked >> result"),
    ];
    project("step(one)\nstep(two one)\nstep(three two)", &files).gives_as_plain("new\nnew\nown\nlinked\n");
}

#[test]
fn a_folder_of_an_earlier_step_can_be_renamed() {
    let files = [
        ("one.sh", "mkdir -p old/sub; touch old/sub/file"),
        ("two.sh", "cmake -E rename old new"),
        ("three.sh", "test ! -e old; find new > result"),
    ];
    project("step(one)\nstep(two one)\nstep(three two)", &files).gives_as_plain("new\nnew/sub\nnew/sub/file\n");
}

#[test]
fn a_link_out_of_the_workspace_is_an_error_until_its_path_is_declared() {
    let workspace =
        project("step(read)", &[("read.sh", "cat \"$1\"/more/* > result || true"), ("../corpus/a", "one\n")]);
    workspace.shell("ln -s ../corpus more");
    let outcome = workspace.forge("build :result");
    outcome.exits(1).says("the link more leads out of the workspace");

    let line = outcome.after("add `").split('`').next().unwrap();
    workspace.replace("BUILD.forge", "cmake_project(", &format!("{line}\ncmake_project(toolchain = ':machine', "));
    workspace.gives_as_plain("one\n");
    workspace.write("../corpus/b", "two\n");
    workspace.builds("one\ntwo\n");
}

#[test]
fn an_absolute_link_into_the_workspace_works_and_one_that_dangles_anyway_is_no_error() {
    let files = [("read.sh", "cat \"$1/inside\" > result; test ! -e \"$1/nowhere\""), ("data", "data\n")];
    let workspace = project("step(read)", &files);
    workspace.shell("ln -s \"$PWD/data\" inside; ln -s /no/such/file nowhere");
    workspace.gives_as_plain("data\n");
}

#[test]
fn a_link_to_a_sibling_named_src_does_not_lead_into_the_workspace() {
    let files = [("read.sh", "cat \"$1/link\" > result"), ("data", "inside"), ("../src/data", "outside")];
    let workspace = project("step(read)", &files);
    workspace.shell("ln -s ../src/data link");
    workspace.forge("build :result").exits(1).says("the link link leads out of the workspace");
}
