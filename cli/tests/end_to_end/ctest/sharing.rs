//! Tests share what they would under a plain CTest: files, `/tmp` and servers.

use super::{agrees_with_ctest, project};
use crate::workspace::sandboxes;

const SERVER: &str = r#"import os, socket, sys
if sys.argv[1] == "start":
    server = socket.create_server(("127.0.0.1", 0))
    open("/tmp/port", "w").write(str(server.getsockname()[1]))
    if os.fork() == 0:
        os.setsid()
        os.closerange(0, 3)
        server.accept()[0].sendall(b"hello")
else:
    address = socket.getaddrinfo("127.0.0.1", open("/tmp/port").read(), socket.AF_INET, flags=socket.AI_ADDRCONFIG)
    assert socket.create_connection(address[0][4]).recv(5) == b"hello"
"#;

#[test]
fn a_fixtures_server_and_its_tmp_last_for_its_tests() {
    let lists = "sh(ask \"python3 ${CMAKE_SOURCE_DIR}/server.py ask\" FIXTURES_REQUIRED f)\n\
        sh(start \"python3 ${CMAKE_SOURCE_DIR}/server.py start\" FIXTURES_SETUP f)";
    let workspace = project("", lists, &[("server.py", SERVER)]);
    for sandbox in sandboxes() {
        workspace.forge(&format!("test --no-cache-tests --sandbox {sandbox}")).exits(0).cases([2, 0, 0, 0]);
    }
}

#[test]
fn a_test_gets_what_an_earlier_one_wrote_without_saying_so() {
    let lists = r#"
        sh(too_early "test ! -e run.log")
        sh(run "cp ${CMAKE_SOURCE_DIR}/report run.log")
        sh(logs_are_clean "! grep -s error *.log")
        sh(fails_and_writes "mkdir made && touch made/file && false")
        sh(needs_it "test -e made/file")
        sh(alone "true")"#;
    let workspace = project("", lists, &[("report", "error")]);
    let expected = [
        ("too_early", "passed"),
        ("run", "passed"),
        ("logs_are_clean", "failed"),
        ("fails_and_writes", "failed"),
        ("needs_it", "passed"),
        ("alone", "passed"),
    ];
    agrees_with_ctest(&workspace, &expected);
    for sandbox in sandboxes() {
        workspace.forge("clean --cache").exits(0);
        let first = workspace.forge(&format!("test --sandbox {sandbox}"));
        first.exits(3).says("writes before it under CTest").judges(&expected).cases([4, 2, 0, 0]);
    }
    workspace
        .forge("test")
        .exits(3)
        .judges(&expected)
        .ran(&["test run and 1 more", "test fails_and_writes and 1 more"]);
}

#[test]
fn a_test_that_failed_only_for_want_of_such_a_file_passes_in_the_same_run() {
    let workspace = project("", "sh(write \"touch /tmp/note\")\nsh(read \"test -e /tmp/note\")", &[]);
    let merged = || {
        for part in 1..=2 {
            workspace.forge(&format!("test --partition {part}/2"));
            workspace.shell(&format!("cp ../summary.json ../{part}.json"));
        }
        workspace.forge("report --merge ../1.json ../2.json")
    };
    merged().exits(3).says("uses /tmp/note, which one of another partition writes");

    let first = workspace.forge("test --junit junit.xml");
    first.exits(0).says("read uses /tmp/note").judges(&[("write", "passed"), ("read", "passed")]);
    assert!(!workspace.read("junit.xml").contains("<failure"));
    workspace.forge("test").exits(0).ran(&[]).cases([2, 0, 0, 0]);

    // Each partition runs both, and reports its own.
    merged().exits(0).cases([2, 0, 0, 0]);
}

#[test]
fn caches_and_scratch_files_tie_no_tests() {
    let script = "mkdir -p ~/.cache/comgr ~/.config/miopen && touch ~/.cache/comgr/db ~/kernels/db $(mktemp) \
        own /dev/shm/own && rm own /dev/shm/own";
    let workspace =
        project("caches = {'kernels': '~/kernels'}", &format!("sh(a \"{script}\")\nsh(b \"{script}\")"), &[]);
    workspace.forge("test").exits(0).ran(&["configure .", "list ctest", "test a", "test b"]);
}

#[test]
fn a_test_finds_the_folder_the_fifo_and_the_shared_memory_that_an_earlier_one_left() {
    let lists = r#"
        sh(makes_a_folder "mkdir /tmp/folder")
        sh(makes_it_again "mkdir /tmp/folder")
        sh(makes_a_fifo "mkfifo pipe")
        sh(finds_no_fifo "test ! -p pipe")
        sh(leaks "touch /dev/shm/segment")
        sh(finds_no_leak "test ! -e /dev/shm/segment")
        sh(alone "true")"#;
    let workspace = project("", lists, &[]);
    let expected = [
        ("makes_a_folder", "passed"),
        ("makes_it_again", "failed"),
        ("makes_a_fifo", "passed"),
        ("finds_no_fifo", "failed"),
        ("leaks", "passed"),
        ("finds_no_leak", "failed"),
        ("alone", "passed"),
    ];
    for sandbox in sandboxes() {
        workspace.forge("clean --cache").exits(0);
        workspace.forge(&format!("test --sandbox {sandbox}")).exits(3).judges(&expected);
        let tied = ["test makes_a_folder and 1 more", "test makes_a_fifo and 1 more", "test leaks and 1 more"];
        workspace.forge(&format!("test --sandbox {sandbox}")).exits(3).ran(&tied);
    }
}

#[test]
fn tests_share_their_home_a_scripts_files_and_the_folder_outside_the_sandbox() {
    let lists = "set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_SOURCE_DIR}/script.cmake)\n\
        sh(a \"cat made >> ~/db\")\nsh(b \"cat made >> ~/db && grep -x 11 ~/db\")";
    for attributes in ["", "tags = ['no-sandbox']"] {
        let workspace = project(attributes, lists, &[("script.cmake", "file(WRITE /forge/build/made 1)")]);
        workspace.forge("test --allow-no-sandbox").exits(0).cases([2, 0, 0, 0]);
    }
}

#[test]
fn a_test_sees_an_earlier_ones_touch_and_its_settings_in_the_home_folder() {
    let lists = r#"
        execute_process(COMMAND sh -c "touch old && sleep 0.05 && touch new" WORKING_DIRECTORY ${CMAKE_BINARY_DIR})
        sh(touches "touch old && echo bad > ~/.settings")
        sh(compares "test new -nt old")
        sh(reads "(test -f ~/.settings || echo good > ~/.settings) && grep good ~/.settings")"#;
    agrees_with_ctest(&project("", lists, &[]), &[("touches", "passed"), ("compares", "failed"), ("reads", "failed")]);
}
