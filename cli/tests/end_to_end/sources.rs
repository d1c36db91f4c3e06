//! `http_archive`, `git_repository`, patches and the lock file.

use crate::http::{Server, sha256};
use crate::workspace::Workspace;

const SHOW: &str =
    "genrule(name = 'g', srcs = [':s'], outs = ['out'], cmd = 'cd $<; cat $$(find . -type f | sort) > $@')";

/// `script` leaves an archive in the file `a`. Gives its SHA-256.
fn publish(workspace: &Workspace, server: &Server, script: &str) -> String {
    workspace.shell(&format!("rm -rf ../a; mkdir -p ../a/top; cd ../a; {script}"));
    let archive = std::fs::read(workspace.path("../a/a")).unwrap();
    server.put("/a.tar.gz", archive.clone());
    sha256(&archive)
}

fn with_archive(attributes: &str) -> (Workspace, Server, String) {
    let server = Server::start();
    let urls = format!("['{0}/gone.tar.gz', '{0}/a.tar.gz']", server.url);
    let rule = format!("http_archive(name = 's', urls = {urls}, strip_prefix = 'top', {attributes})");
    let workspace = Workspace::new(&[("BUILD.forge", &format!("{rule}\n{SHOW}"))]);
    let hash = publish(&workspace, &server, "echo one > top/f; tar -czf a top");
    (workspace, server, hash)
}

#[test]
fn every_kind_of_archive_is_pinned_at_first_sight_until_it_is_updated() {
    let (workspace, server, hash) = with_archive("");
    assert_eq!(workspace.made(), "one\n");
    let lock = workspace.read("forge.lock");
    assert!(lock.contains(&hash) && !lock.contains("127.0.0.1"), "{lock}");
    let mut last = "one\n".to_owned();
    for pack in ["tar -cJf a top", "tar -cf a top", "python3 -m zipfile -c a top"] {
        publish(&workspace, &server, &format!("echo {pack} > top/f; {pack}"));
        workspace.forge("lock").exits(0);
        assert_eq!(workspace.made(), last);
        workspace.forge("lock --update :s").exits(0);
        last = workspace.made();
        assert_eq!(last, format!("{pack}\n"));
    }
    workspace.forge("lock --update :g").exits(2).says("there are: //:s");
}

#[test]
fn a_stale_lock_file_is_an_error_when_locked() {
    let (workspace, _server, _) = with_archive("");
    workspace.forge("lock").exits(0);
    let lock = workspace.read("forge.lock");
    workspace.forge("lock --locked").exits(0);
    workspace.replace("BUILD.forge", "gone", "other");
    workspace.forge("build :g --locked").exits(2).says("forge.lock does not pin other.tar.gz").says("run `forge lock`");
    workspace.write("BUILD.forge", "");
    workspace.forge("lock --locked").exits(2).says("pins what no target uses");
    assert_eq!(workspace.read("forge.lock"), lock);
}

#[test]
fn a_pin_for_another_value_of_a_parameter_is_kept() {
    let (workspace, _server, _) = with_archive("");
    workspace.replace("BUILD.forge", "/gone.tar.gz'", "/' + param('v', 'first')");
    workspace.forge("lock --param v=second").exits(0);
    workspace.forge("lock").exits(0);
    for flags in ["", "--param v=second"] {
        workspace.forge(&format!("build :g --locked {flags}")).exits(0);
    }
}

#[test]
fn a_wrong_checksum_names_the_right_one_and_leaves_nothing() {
    let (workspace, _server, hash) = with_archive(&format!("sha256 = '{}'", "A".repeat(64)));
    workspace.forge("build :s").exits(1).says(&format!("has the SHA-256 {hash}")).says("put its hash in `sha256`");
    assert!(!workspace.path("forge-out/s").exists());
    workspace.replace("BUILD.forge", &"A".repeat(64), &hash);
    assert_eq!(workspace.made(), "one\n");
}

#[test]
fn a_download_that_is_cut_short_is_resumed_or_else_named() {
    let (workspace, server, _) = with_archive("");
    server.state.lock().unwrap().cut_after = Some(40);
    server.state.lock().unwrap().ignores_ranges = true;
    workspace.forge("build :g").exits(5).says("cut short after 40 bytes");
    assert!(!workspace.path("forge.lock").exists());
    server.state.lock().unwrap().ignores_ranges = false;
    assert_eq!(workspace.made(), "one\n");
}

#[test]
fn credentials_come_from_the_user_alone() {
    let (workspace, server, _) = with_archive("");
    server.state.lock().unwrap().needs_authorization = Some("Bearer sesame".into());
    workspace.forge("build :g").exits(5).says(&format!("[credentials.\"{}\"]", server.host()));
    let credentials = format!("[credentials.'{}']\ntoken = 'sesame'", server.host());
    workspace.user_settings(&credentials.replace("'sesame'", "sesame"));
    assert!(!workspace.forge("build :g").exits(2).stderr.contains("sesame"));
    workspace.user_settings(&credentials);
    assert_eq!(workspace.made(), "one\n");
    workspace.write("forge.toml", &credentials);
    workspace.forge("build :g").exits(2).says("forge.toml cannot hold [credentials]");
}

#[test]
fn nothing_in_an_archive_leads_out_of_it() {
    for (script, complaint) in [
        ("touch top/f; tar -P --transform 's,f$,../../f,' -cf a top", "leads out of it"),
        ("ln -s /etc top/link; tar -cf a top", "leave it out with `exclude = [\"link\"]`"),
        ("ln -s .. top/link; tar -cf a top", "link -> .."),
        ("seq 99999 > top/f; tar -czf whole top; head -c 9999 whole > a", "cannot unpack"),
        ("echo '<html>' > a", "cannot unpack"),
    ] {
        let (workspace, server, _) = with_archive("");
        publish(&workspace, &server, script);
        workspace.forge("build :g").exits(1).says(complaint).ran(&[]);
    }
}

#[test]
fn patches_apply_in_order_at_either_depth_or_fail_by_name() {
    let (workspace, _server, _) = with_archive("patches = ['1 é.patch', '2.patch']");
    workspace.write(
        "1 é.patch",
        "--- a/f\n+++ b/f\n@@ -1 +1 @@\n-one\n+two\n--- /dev/null\n+++ b/new\n@@ -0,0 +1 @@\n+new\n",
    );
    workspace.write("2.patch", "--- f\n+++ f\n@@ -1 +1 @@\n-two\n+three\n");
    assert_eq!(workspace.made(), "three\nnew\n");
    workspace.replace("2.patch", "three", "four");
    assert_eq!(workspace.made(), "four\nnew\n");
    workspace.replace("2.patch", "-two", "-other");
    workspace.forge("build :g").exits(1).says("2.patch does not apply");
}

#[test]
fn a_repository_is_pinned_to_a_commit_with_its_submodules_and_the_users_own_settings() {
    let rule = "git_repository(name = 's', remote = 'team:outer', ref = 'main', submodules = True)";
    let workspace = Workspace::new(&[("BUILD.forge", &format!("{rule}\n{SHOW}"))]);
    workspace.shell(
        "cd ..; git config --global user.name n; git config --global user.email n@example.com
        git config --global protocol.file.allow always; git config --global url.\"$PWD/\".insteadOf team:
        git config --global core.autocrlf true
        for name in inner outer; do git init -qb main $name; echo $name > $name/f; git -C $name add f; git -C $name commit -qm 1; done
        cd outer; git submodule -q add ../inner sub; git commit -qm 2",
    );
    assert_eq!(workspace.made().lines().skip(3).collect::<Vec<_>>(), ["outer", "inner"]);
    assert!(workspace.read("forge.lock").contains(workspace.shell("git -C ../outer rev-parse HEAD").trim()));

    workspace.shell("cd ../outer; echo later > f; git commit -qam 3");
    std::fs::remove_dir_all(&workspace.cache).unwrap();
    workspace.forge("build :g --offline").exits(5).says("forge is offline");
    assert!(workspace.made().ends_with("outer\ninner\n"));
    workspace.forge("lock --update").exits(0);
    assert!(workspace.made().ends_with("later\ninner\n"));
    workspace.replace("BUILD.forge", "'main'", "'nothing'");
    workspace.forge("build :g").exits(2).says("has no branch, tag or commit `nothing`");
}

#[test]
fn fetch_content_is_answered_with_a_source_and_hinted_at_without_one() {
    let (workspace, server, _) = with_archive("");
    publish(&workspace, &server, "echo 'message(\"inside it\")' > top/CMakeLists.txt; tar -cf a top");
    workspace.write(
        "CMakeLists.txt",
        &format!(
            "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\ninclude(FetchContent)
            FetchContent_Declare(thing GIT_REPOSITORY {}/thing.git)\nFetchContent_MakeAvailable(thing)",
            server.url
        ),
    );
    workspace.append("BUILD.forge", "\ncmake_project(name = 'p')");
    workspace.forge("build :p").exits(1).says("`forge init` pins what FetchContent");
    workspace.replace("BUILD.forge", "'p'", "'p', fetch = {'thing': ':s'}");
    workspace.forge("build :p").exits(0).says("inside it");
    workspace.append("CMakeLists.txt", "\nexecute_process(COMMAND git describe COMMAND_ERROR_IS_FATAL ANY)");
    assert!(!workspace.forge("build :p").exits(1).says("not a git repository").stderr.contains("hint: "));
}
