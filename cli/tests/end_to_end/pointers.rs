//! `pointer_files`.

use serde_json::json;

use crate::http::{Server, sha256};
use crate::workspace::Workspace;

const READER: &str = "genrule(name = 'g', srcs = [':data', 'which'], outs = ['out'], cmd = 'cat $$(cat which) > $@')";

pub fn md5(workspace: &Workspace, text: &str) -> String {
    workspace.write("../text", text);
    workspace.shell("md5sum ../text")[..32].to_owned()
}

pub fn place(md5: &str) -> String {
    format!("files/md5/{}/{}", &md5[..2], &md5[2..])
}

#[test]
fn dvc_data_is_fetched_only_when_it_is_opened_and_is_checked() {
    let (server, workspace) = (Server::start(), Workspace::new(&[("which", "a.db")]));
    let rule = format!(
        "pointer_files(name = 'data', srcs = glob(['*.dvc']), format = 'dvc', remote = '{}/store')",
        server.url
    );
    workspace.write("BUILD.forge", &format!("{rule}\n{READER}"));
    let point = |name: &str, text: &str| {
        let md5 = md5(&workspace, text);
        workspace.write(
            &format!("{name}.dvc"),
            &format!("\u{feff}outs:\r\n- md5: {md5}\r\n  size: {}\r\n  path: {name}\r\n", text.len()),
        );
        format!("/store/{}", place(&md5))
    };
    server.put(&point("a.db", "first"), "first");
    let absent = point("b.db", "other");
    assert_eq!(workspace.made(), "first");
    assert_eq!(server.state.lock().unwrap().requests.len(), 1);
    server.put(&point("a.db", "newer"), "newer");
    assert_eq!(workspace.made(), "newer");

    workspace.write("which", "b.db");
    workspace
        .forge("build :g")
        .exits(1)
        .says(&format!("the data of b.db.dvc is not in the remote {}/store", server.url));
    server.put(&absent, "wrong");
    workspace.forge("build :g").exits(1).says("b.db.dvc in its remote has the hash");
    server.put(&absent, "other");
    assert_eq!(workspace.made(), "other");
    workspace.forge("build :data --offline").exits(0);
    assert_eq!(workspace.read("forge-out/data/a.db"), "newer");

    for (text, complaint) in [
        ("outs: 3", "b.db.dvc is no pointer"),
        (&workspace.read("b.db.dvc").replace("path: ", "path: ../"), "does not stay"),
    ] {
        workspace.write("b.db.dvc", text);
        workspace.forge("build :g").exits(2).says(complaint);
    }
}

#[test]
fn a_dvc_folder_comes_from_a_remote_on_disk_to_a_cmake_project() {
    let lists = "file(READ set/deep/word word)\nadd_custom_target(app COMMAND test ${word} = inside)";
    let workspace = Workspace::c_project(lists, &[]);
    let listing = format!("[{{\"md5\": \"{}\", \"relpath\": \"deep/word\"}}]", md5(&workspace, "inside"));
    workspace.write(&format!("../store/{}", place(&md5(&workspace, "inside"))), "inside");
    workspace.write(&format!("../store/{}.dir", place(&md5(&workspace, &listing))), &listing);
    workspace.write(
        "set.dvc",
        &format!("outs:\n- md5: {}.dir\n  size: 6\n  nfiles: 1\n  path: set\n", md5(&workspace, &listing)),
    );
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', data = [':data']");
    workspace.append("BUILD.forge", "pointer_files(name = 'data', srcs = ['set.dvc'], remote = '../store')");
    workspace.forge("build :app").exits(0);
}

#[test]
fn lfs_data_comes_through_the_batch_api_in_place_of_its_pointer() {
    let (server, oid) = (Server::start(), sha256(b"large"));
    let pointer = format!("version https://git-lfs.github.com/spec/v1\noid sha256:{oid}\nsize 5\n");
    let workspace = Workspace::new(&[("which", "a.kdb b.kdb"), ("a.kdb", &pointer), ("b.kdb", " and here already")]);
    let rule = format!(
        "pointer_files(name = 'data', srcs = glob(['*.kdb']), format = 'lfs', remote = '{}/repo.git')",
        server.url
    );
    workspace.write("BUILD.forge", &format!("{rule}\n{READER}\nsh_test(name = 't', src = 't.sh', data = [':data'])"));
    workspace.write("t.sh", "test $(cat a.kdb) = large");
    server.put("/repo.git/info/lfs/objects/batch", r#"{"objects": [{"error": {"code": 404}}]}"#);
    workspace.forge("build :g").exits(1).says("the data of a.kdb is not in the remote");
    let download = json!({"href": format!("{}/object", server.url), "header": {"X-Signature": "signed"}});
    server
        .put("/repo.git/info/lfs/objects/batch", json!({"objects": [{"actions": {"download": download}}]}).to_string());
    server.put("/object", "large");
    server.state.lock().unwrap().busy_answers = 1;
    assert_eq!(workspace.made(), "large and here already");
    assert!(server.state.lock().unwrap().requests.last().unwrap().contains("x-signature: signed"));
    workspace.forge("test :t").exits(0);
    assert_eq!(workspace.read("a.kdb"), pointer);
}
