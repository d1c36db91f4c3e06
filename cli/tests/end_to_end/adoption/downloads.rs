//! `forge init` pins what `FetchContent` and `ExternalProject` download.

use super::{cmake_lists, forge_result, home, plain_result, project, result_of};
use crate::http::Server;
use crate::workspace::Workspace;

const COMMIT: &str = "git -c user.name=t -c user.email=t@localhost commit -q";

/// Serves each of `folders`, which are beside the checkout, as `NAME.tar.gz`.
fn serve(server: &Server, workspace: &Workspace, folders: &str) {
    workspace.shell(&format!("cd ..; mkdir -p www; for name in {folders}; do tar czf www/$name.tar.gz $name; done"));
    server.mirror(&workspace.path("../www"));
}

#[test]
fn fetched_content_is_pinned_with_what_it_fetches_and_is_still_patched() {
    let server = Server::start();
    let workspace = project("", &[("../inner/word.txt", "unpatched\n")]);
    let outer = format!(
        "FetchContent_Declare(inner GIT_REPOSITORY {}/inner GIT_TAG v1
            PATCH_COMMAND git checkout -q . COMMAND sed -i s/unpatched/patched/ word.txt)
        FetchContent_MakeAvailable(inner)",
        home(&workspace)
    );
    workspace.write("../outer/CMakeLists.txt", &cmake_lists(&outer));
    workspace.write("../outer/word.txt", "old\n");
    workspace.shell(&format!(
        "cd ../inner; git init -q; git add .; {COMMIT} -m 1; git tag v1; echo later > word.txt; {COMMIT} -am 2"
    ));
    serve(&server, &workspace, "outer");
    let md5 = workspace.shell("md5sum < ../www/outer.tar.gz | cut -c-32");
    let lists = format!(
        "include(FetchContent)
        FetchContent_Declare(outer URL {url}/absent.tar.gz {url}/outer.tar.gz URL_HASH MD5={md5}
            PATCH_COMMAND sed -i s/old/new/ word.txt)
        FetchContent_Declare(never URL {url}/never.tar.gz)
        FetchContent_MakeAvailable(outer)
        {}",
        result_of("cat _deps/outer-src/word.txt _deps/inner-src/word.txt"),
        url = server.url
    );
    workspace.write("CMakeLists.txt", &cmake_lists(&lists));
    let expected = plain_result(&workspace, &[], "");
    workspace.forge("init").exits(0).says("pinned //:outer_source").says("pinned //:inner_source");
    assert_eq!(forge_result(&workspace), expected);

    // A new version must not get the old pin.
    workspace.replace("CMakeLists.txt", "absent.tar.gz", "outer-2.tar.gz");
    workspace.forge("build").exits(1).says("outer-2.tar.gz, which is not pinned");
}

#[test]
fn an_external_project_is_pinned_with_what_it_fetches() {
    let server = Server::start();
    let url = &server.url;
    let external = format!(
        "include(FetchContent)
        FetchContent_Declare(data URL {url}/data.txt DOWNLOAD_NO_EXTRACT ON)
        FetchContent_MakeAvailable(data)
        {}",
        result_of("cat ${CMAKE_SOURCE_DIR}/word.txt ${data_SOURCE_DIR}/data.txt")
    );
    let lists = format!(
        "include(ExternalProject)
        ExternalProject_Add(external URL {url}/external.tar.gz PATCH_COMMAND sed -i s/old/new/ word.txt
            INSTALL_COMMAND \"\" BINARY_DIR inside)
        {}
        add_dependencies(result external)",
        result_of("cat inside/result.txt")
    );
    let workspace = project(
        &lists,
        &[
            ("../external/CMakeLists.txt", &cmake_lists(&external)),
            ("../external/word.txt", "old\n"),
            ("../www/data.txt", "data\n"),
        ],
    );
    serve(&server, &workspace, "external");
    let expected = plain_result(&workspace, &[], "");
    workspace.forge("init").exits(0);
    assert_eq!(forge_result(&workspace), expected);
}

#[test]
fn what_cannot_be_pinned_is_named() {
    let server = Server::start();
    let lists = format!(
        "include(ExternalProject)
        ExternalProject_Add(custom DOWNLOAD_COMMAND false)
        ExternalProject_Add(nothing DOWNLOAD_COMMAND \"\")
        ExternalProject_Add(private URL http://me:hunter2@{}/a.tar)
        file(DOWNLOAD {}/a.txt a.txt STATUS ignored)",
        server.host(),
        server.url
    );
    let workspace = project(&lists, &[]);
    let outcome = workspace.forge("init");
    outcome.says("custom is downloaded with a DOWNLOAD_COMMAND").says("at CMakeLists.txt:7 cannot be pinned");
    outcome.says("private cannot be pinned");
    assert!(!outcome.stderr.contains("nothing is") && !outcome.stderr.contains("hunter2"), "{}", outcome.stderr);
    assert!(!workspace.read("BUILD.forge").contains("hunter2"));
}

#[test]
fn a_download_that_fails_leaves_a_draft() {
    let server = Server::start();
    let lists = format!(
        "include(FetchContent)\nFetchContent_Declare(a URL {}/a.tar)\nFetchContent_MakeAvailable(a)",
        server.url
    );
    let workspace = project(&lists, &[]);
    workspace.forge("init").exits(2).says("a.tar").says("draft");
    assert!(workspace.read("BUILD.forge").contains("http_file"));
}
