//! `pypi_source` and the lock file, against an index on loopback.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::http::{Server, sha256};
use crate::workspace::Workspace;

const BUILD: &str = "pypi_source(name = 'source', package = 'Tiny_Lib', version = '1.0')\n\
    genrule(name = 'g', srcs = [':source'], outs = ['out'], cmd = 'cat $</data.txt source/data.txt > $@')";

fn archive(text: &str) -> Vec<u8> {
    let mut builder = tar::Builder::new(flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast()));
    let mut header = tar::Header::new_gnu();
    header.set_size(text.len() as u64);
    header.set_mode(0o644);
    builder.append_data(&mut header, "tiny_lib-1.0/data.txt", text.as_bytes()).unwrap();
    builder.into_inner().unwrap().finish().unwrap()
}

/// A workspace whose user has set up a mirror.
fn with_mirror() -> (Workspace, Server) {
    let (workspace, server) = (Workspace::new(&[("BUILD.forge", BUILD)]), Server::start());
    workspace.user_settings(&format!("[mirrors]\npypi = '{}/simple'", server.url));
    let link = format!("<a href='../../files/1#sha256={}'>tiny_lib-1.0.tar.gz</a>", sha256(&archive("x")));
    server.put("/simple/tiny-lib/", link);
    server.put("/files/1", archive("x"));
    (workspace, server)
}

#[test]
fn a_source_is_pinned_without_its_mirror_and_fetched_once() {
    let (workspace, _) = with_mirror();
    workspace.forge("build :g --locked").exits(2).says("run `forge lock`");
    workspace.forge("lock").exits(0);
    let lock = workspace.read("forge.lock");
    assert!(lock.contains(&sha256(&archive("x"))) && !lock.contains("127.0.0.1"), "{lock}");
    workspace.forge("build :g --offline").exits(5).says("forge is offline");
    workspace.forge("build :g --locked").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "xx");
    workspace.forge("build :source --offline").exits(0);
    assert_eq!(workspace.listing("forge-out/source"), ["data.txt"]);

    std::fs::remove_dir_all(workspace.cache.join("v1/blobs")).unwrap();
    workspace.replace("BUILD.forge", " source/data.txt", "");
    workspace.forge("build :g").exits(0).says("fetching");
    workspace.write("BUILD.forge", "");
    workspace.forge("lock").exits(0);
    assert!(!workspace.read("forge.lock").contains("tiny"));
}

#[test]
fn a_password_in_the_indexs_url_serves_its_files_too() {
    let (workspace, server) = with_mirror();
    server.state.lock().unwrap().needs_authorization = Some(format!("Basic {}", BASE64_STANDARD.encode("me:a@b")));
    workspace.replace("../.config/forge/config.toml", "http://", "http://me:a%40b@");
    assert_eq!(workspace.made(), "xx");
}

#[test]
fn other_bytes_than_the_pinned_ones_are_refused() {
    let (workspace, server) = with_mirror();
    workspace.forge("lock").exits(0);
    server.put("/files/1", archive("tampered"));
    workspace.forge("build :g").exits(1).says("not the expected").ran(&[]);
}

#[test]
fn what_cannot_be_pinned_is_named() {
    let (workspace, _) = with_mirror();
    workspace.replace("BUILD.forge", "1.0", "2.0");
    workspace.forge("lock").exits(2).says("no source release of tiny-lib 2.0");
    workspace.replace("BUILD.forge", "Tiny_Lib", "other");
    workspace.forge("build :g").exits(2).says("no package other").says("BUILD.forge:1");
    workspace.write("forge.lock", "version = 1\n<<<<<<< HEAD\n");
    workspace.forge("build :g").exits(2).says("forge.lock:2");
    let bare = Workspace::new(&[("BUILD.forge", BUILD)]);
    bare.run(bare.command("lock").env("PATH", "/nowhere")).exits(5).says("[mirrors]");
}

#[test]
fn wheels_are_resolved_by_the_toolchain_pinned_and_installed_offline() {
    let (workspace, server) = with_mirror();
    let publish = |name: &str, version: &str, needs: &str| {
        let (info, file) = (format!("{name}-{version}.dist-info"), format!("{name}-{version}-py3-none-any.whl"));
        workspace.write(&format!("{name}.py"), &format!("V = '{name} {version}'"));
        workspace.write(
            &format!("{info}/METADATA"),
            &format!("Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{needs}"),
        );
        workspace.write(&format!("{info}/WHEEL"), "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n");
        workspace.shell(&format!("touch {info}/RECORD; python3 -m zipfile -c {file} {name}.py {info}"));
        let wheel = std::fs::read(workspace.path(&file)).unwrap();
        server.put(&format!("/simple/{name}/"), format!("<a href='/{file}#sha256={}'>{file}</a>", sha256(&wheel)));
        server.put(&format!("/{file}"), wheel);
    };
    publish("top", "1.0", "Requires-Dist: below\n");
    publish("below", "1.0", "");
    workspace.write(
        "BUILD.forge",
        "pip_packages(name = 'py', requirements = ['top'])
genrule(name = 'g', toolchain = ':py', outs = ['out'], cmd = 'python3 -c \"import top, below; print(top.V, below.V)\" > $@')",
    );
    assert_eq!(workspace.made(), "top 1.0 below 1.0\n");
    publish("below", "2.0", "");
    workspace.forge("build :g --locked --offline").exits(0).ran(&[]);
    workspace.forge("lock --update :py").exits(0);
    assert_eq!(workspace.made(), "top 1.0 below 2.0\n");
    workspace.replace("BUILD.forge", "['top']", "['top>7']");
    workspace.forge("build :g").exits(1).says("each package needs a wheel");
}
