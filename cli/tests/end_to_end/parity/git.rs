//! Steps get true answers from Git, and depend on those answers alone.

use super::project;
use crate::workspace::{Workspace, sandboxes};

const AUTHOR: &str = "git config --global user.name t; git config --global user.email t@localhost
    git config --global protocol.file.allow always";
const DESCRIBE: &str = "
    find_package(Git REQUIRED)
    execute_process(COMMAND ${GIT_EXECUTABLE} describe --tags --dirty WORKING_DIRECTORY ${CMAKE_SOURCE_DIR}
                    OUTPUT_VARIABLE version OUTPUT_STRIP_TRAILING_WHITESPACE)
    file(WRITE ${CMAKE_BINARY_DIR}/result \"${version}\")";

fn tagged(lists: &str, files: &[(&str, &str)]) -> Workspace {
    let workspace = project(lists, files);
    workspace.commit();
    workspace.shell(&format!("{AUTHOR}; git branch -M main; git tag v1"));
    workspace
}

/// A checkout whose one step runs `script` among the sources, and keeps what that prints.
fn asking(script: &str) -> Workspace {
    let script = format!("exec > result; cd \"$1\"\n{script}");
    tagged("step(ask)", &[("ask.sh", &script), ("a.txt", "a\n"), ("sub/b.txt", "b\n")])
}

#[test]
fn configure_gets_the_version_and_reruns_only_when_that_changes() {
    let lists = format!(
        "{DESCRIBE}
        enable_language(C)
        add_executable(app main.c other.c)
        set_source_files_properties(main.c PROPERTIES COMPILE_DEFINITIONS VERSION=${{version}})"
    );
    let workspace = tagged(&lists, &[("main.c", "int main(void) { return 0; }\n"), ("other.c", "int other;\n")]);
    workspace.gives_as_plain("v1");
    workspace.append("other.c", "// One.\n");
    workspace.builds("v1-dirty").ran(&["configure .", "compile main.c", "compile other.c"]);
    workspace.append("other.c", "// Two.\n");
    workspace.builds("v1-dirty").ran(&["compile other.c"]);

    workspace.shell("git commit -qam . ; git tag v2");
    workspace.builds("v2").ran(&["configure .", "compile main.c"]);
    workspace.forge("explain :result").exits(0).shows("`git describe --tags --dirty` has another answer");
    workspace.shell("git gc -q; git branch side; git status");
    workspace.builds("v2").ran(&[]);
}

#[test]
fn clones_of_one_commit_share_everything() {
    let lists = format!("{DESCRIBE}\nfile(COPY sub DESTINATION .)\nfile(GLOB_RECURSE all *.txt)\nstep(make)");
    let files = [("make.sh", "make -s -C \"$1/sub\""), ("sub/Makefile", "b.txt: a.txt\n\tfalse\n")];
    let first = tagged(&lists, &[&files[..], &[("sub/a.txt", ""), ("sub/b.txt", "")]].concat());
    first.shell("touch * sub/*");
    first.builds("v1");
    for clone in ["\"$first\"", "--depth 1 \"file://$first\"", "--shared --branch v1 \"$first\""] {
        let second = first.sibling(&format!("git clone -q {clone} .; touch -d '3 days ago' * sub/*"));
        second.builds("v1").ran(&[]);
    }
    first.sibling("git -C \"$first\" worktree add -q --detach \"$PWD\"").builds("v1").ran(&[]);
}

#[test]
fn a_step_gets_the_output_and_the_status_of_any_question() {
    let workspace = asking(
        "git ls-files '*.txt'; git -C sub rev-parse --show-prefix; git status --short; git log -1 --format='%s \\%%'
         git rev-parse --abbrev-ref HEAD; git diff-index --quiet HEAD || echo dirty; git rev-parse -q --verify no || echo $?
         echo HEAD:a.txt | git cat-file --batch-check='%(objectsize)'; GIT_PAGER=cat git show HEAD:sub/b.txt",
    );
    workspace.write("a.txt", "edited\n");
    workspace.write("new", "");
    workspace.gives_as_plain("CMakeLists.txt\na.txt\nsub/b.txt\nsub/\n M a.txt\n?? new\n. \\%\nmain\ndirty\n1\n2\nb\n");
}

#[test]
fn git_sees_what_the_build_has_written_among_the_sources() {
    let files = [
        ("first.sh", "echo more >> \"$1/a.txt\""),
        ("second.sh", "exec > result; cd \"$1\"; git status --short; touch own; git status --short"),
        ("a.txt", ""),
    ];
    tagged("step(first)\nstep(second first)", &files).gives_as_plain(" M a.txt\n M a.txt\n?? own\n");
}

#[test]
fn a_command_that_writes_works_and_leaves_the_checkout_alone() {
    let workspace = asking("git tag by-the-build; git rm -q a.txt; git tag; git status --short");
    workspace.gives_as_plain("by-the-build\nv1\nD  a.txt\n");
    assert_eq!(workspace.shell("git tag; git status --short"), "v1\n");
}

#[test]
fn a_module_may_read_the_head_itself_and_name_the_index_as_an_input() {
    let lists = "
        file(STRINGS .git/HEAD head)
        add_custom_command(OUTPUT result DEPENDS ${CMAKE_SOURCE_DIR}/.git/index COMMAND echo ${head} > result)
        add_custom_target(stamp ALL DEPENDS result)";
    let workspace = tagged(lists, &[]);
    workspace.gives_as_plain("ref: refs/heads/main\n");
    workspace.sibling("git clone -q \"$first\" .").builds("ref: refs/heads/main\n").ran(&[]);
    workspace.shell("git checkout -qb side");
    workspace.builds("ref: refs/heads/side\n");
}

#[test]
fn a_submodule_answers_for_itself() {
    let workspace =
        asking("git -C inner describe --tags; git submodule status | cut -c1,42-; git describe --tags --dirty");
    workspace.shell(
        "git init -q ../inner; echo i > ../inner/i; git -C ../inner add i; git -C ../inner commit -qm 1; git -C ../inner tag i1
         git submodule -q add ../inner inner; git commit -qm 2; git tag v2",
    );
    workspace.gives_as_plain("i1\n  inner (i1)\nv2\n");
    workspace.write("inner/i", "edited");
    workspace.builds("i1\n  inner (i1)\nv2-dirty\n");
}

#[test]
fn a_workspace_below_the_top_of_its_checkout_gets_the_checkouts_answers() {
    let workspace = project(DESCRIBE, &[]);
    workspace.shell(&format!(
        "{AUTHOR}; cd ..; echo > beside; git init -q; git add beside my*; git commit -qm .; git tag v1"
    ));
    workspace.builds("v1");
    workspace.write("../beside", "edited");
    workspace.builds("v1-dirty");

    for script in
        ["cd \"$1\"; /usr/bin/git status", "cd \"$1\"; cat \"$(git rev-parse --show-toplevel)/beside\" || true"]
    {
        workspace.write("look.sh", script);
        workspace.replace("CMakeLists.txt", "find_package(Git REQUIRED)", "step(look)\nfind_package(Git REQUIRED)");
        workspace.forge("build :result").exits(1).says("move forge.toml to the top of the checkout");
        workspace.shell("git checkout -q CMakeLists.txt");
    }
}

#[test]
fn real_git_does_not_take_an_excluded_file_for_deleted() {
    let workspace = asking("/usr/bin/git describe --tags --dirty");
    workspace.write("forge.toml", "exclude = ['sub']");
    workspace.shell("git commit -qam .; git tag -f v1");
    workspace.gives_as_plain("v1\n");
}

#[test]
fn a_reftable_gives_its_references_and_not_its_logs() {
    let workspace =
        asking("git describe --tags; git branch --show-current; git reflog; cat .git/reftable/* 2>/dev/null || true");
    // Git reads reftables only from 2.45 on. So this table is only for show, and Git goes on using its files.
    workspace.commit();
    workspace.shell("git tag v2; mkdir .git/reftable; echo hunter2 > .git/reftable/tables.list");
    workspace.builds("v2\nmain\n");
    workspace.shell("git checkout -q --detach v1; echo more >> .git/reftable/tables.list");
    workspace.builds("v1\n");
}

#[test]
fn no_step_sees_a_login_of_the_checkout() {
    let workspace = asking(
        "git remote -v; git config --list; git reflog; FORGE_REAL_GIT=1 git config --list
         cat .git/config .git/logs/HEAD; cat .git/FETCH_HEAD .git/credentials .git/hooks/pre-push .git/config.bak 2>&1 || true",
    );
    workspace.shell(
        "git remote add origin https://ci:hunter2@example.com/p.git; git config http.extraheader 'AUTHORIZATION: hunter2'
         git config credential.helper '!echo hunter2'; git config --global user.signingkey hunter2
         git update-ref -m 'pull https://hunter2@example.com' HEAD $(git commit-tree -m . HEAD^{tree})
         cd .git; echo hunter2 | tee FETCH_HEAD credentials hooks/pre-push config.bak",
    );
    for sandbox in sandboxes() {
        workspace.forge(&format!("build :result --rerun --sandbox {sandbox}")).exits(0);
        let seen = workspace.read("forge-out/result/result");
        assert!(seen.contains("origin\thttps://example.com/p.git (fetch)") && !seen.contains("hunter2"), "{seen}");
    }
}

#[test]
fn a_question_cannot_write_or_read_outside_the_checkout() {
    let workspace = asking("");
    let home = workspace.home.path().display();
    workspace.write("../private", "hunter2\n");
    workspace.write(
        "ask.sh",
        &format!(
            "exec > result 2>&1; cd \"$1\"; git diff --no-index {home}/private a.txt || true
             git diff --no-index ../../private a.txt || true; git log --output={home}/written || true"
        ),
    );
    workspace.forge("build :result").exits(0);
    assert!(!workspace.read("forge-out/result/result").contains("hunter2"));
    assert!(!workspace.path("../written").exists());
}

#[test]
fn a_test_reruns_when_its_answer_changes() {
    let lint = "for file in $(git ls-files '*.c'); do ! grep FIXME $file || exit 1; done";
    let lists = "add_test(NAME lint COMMAND sh lint.sh WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})";
    let workspace = tagged(lists, &[("lint.sh", lint)]);
    workspace.append("BUILD.forge", "ctest(name = 'test', project = ':p')");
    workspace.write("new.c", "FIXME");
    workspace.forge("test :test").exits(0);
    workspace.shell("git commit -qam .");
    workspace.forge("test :test").exits(0).ran(&[]);
    workspace.shell("git add new.c");
    workspace.forge("test :test").exits(3);
}

#[test]
fn git_can_be_hidden() {
    let workspace = asking("git describe --tags 2>/dev/null || echo unknown; test -e .git || echo none");
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', git = False");
    workspace.builds("unknown\nnone\n");
    workspace.commit();
    workspace.builds("unknown\nnone\n").ran(&[]);
}

#[test]
fn a_fetched_repository_answers_too() {
    let upstream = tagged(DESCRIBE, &[]);
    upstream.commit();
    let source = format!("git_repository(name = 's', remote = '{}', ref = 'main')", upstream.root.display());
    let workspace = project("", &[]);
    workspace.replace(
        "BUILD.forge",
        "cmake_project(name = 'p'",
        &format!("{source}\ncmake_project(name = 'p', src = ':s'"),
    );
    workspace.builds(&upstream.plain_result());
}

#[test]
fn configure_starts_git_among_the_sources_unless_it_names_a_folder() {
    let lists = "execute_process(COMMAND git describe --tags OUTPUT_FILE ${CMAKE_BINARY_DIR}/result)";
    tagged(lists, &[]).gives_as_plain("v1\n");
}

#[test]
fn a_command_on_files_of_the_build_folder_is_no_question() {
    let script = "echo a > made; git apply \"$1/patch\"; git diff --no-index \"$1/b\" made
        git -C \"$1\" hash-object \"$PWD/made\" | cut -c1-7 > result; git clone -q \"$1\" clone; cat made clone/b >> result";
    let files = [("patch.sh", script), ("patch", "--- a/made\n+++ b/made\n@@ -1 +1 @@\n-a\n+b\n"), ("b", "b\n")];
    tagged("step(patch)", &files).gives_as_plain("6178079\nb\nb\n");
}

#[test]
fn an_answer_follows_an_earlier_step_that_changes_a_source_without_a_dependency() {
    let files = [
        ("a.sh", "echo more >> \"$1/a.sh\".txt"),
        ("a.sh.txt", ""),
        ("b.sh", "git -C \"$1\" describe --tags --dirty > result"),
    ];
    tagged("step(a)\nstep(b)", &files).gives_as_plain("v1-dirty\n");
}

#[test]
fn the_users_ignored_files_leave_the_checkout_clean() {
    let workspace = asking("git status --short");
    workspace.shell("echo .idea > ~/ignored; git config --global core.excludesFile '~/ignored'; touch .idea new");
    workspace.gives_as_plain("?? new\n");
}
