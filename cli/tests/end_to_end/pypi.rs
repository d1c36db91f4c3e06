//! `pypi_source` and the lock file, against an index on loopback.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use sha2::{Digest, Sha256};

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

/// A workspace whose user has set up a mirror, and the archive that the mirror serves.
fn with_mirror() -> (Workspace, Arc<Mutex<Vec<u8>>>) {
    let (listener, served) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::new(Mutex::new(archive("x"))));
    let workspace = Workspace::new(&[("BUILD.forge", BUILD)]);
    workspace.write(
        "../.config/forge/config.toml",
        &format!("[mirrors]\npypi = 'http://{}/simple'", listener.local_addr().unwrap()),
    );
    let file = served.clone();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten() {
            let request: Vec<_> =
                BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
            let file = file.lock().unwrap().clone();
            let link = format!(
                "<a href='../../files/1#sha256={}'>tiny_lib-1.0.tar.gz</a>",
                hex::encode(Sha256::digest(&file))
            );
            let (status, body) = match request[0].split(' ').nth(1).unwrap() {
                "/simple/tiny-lib/" => (200, link.into_bytes()),
                "/files/1" => (200, file),
                _ => (404, Vec::new()),
            };
            write!(stream, "HTTP/1.1 {status} X\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())
                .unwrap();
            stream.write_all(&body).unwrap();
        }
    });
    (workspace, served)
}

#[test]
fn a_source_is_pinned_without_its_mirror_and_fetched_once() {
    let (workspace, _) = with_mirror();
    workspace.forge("build :g --locked").exits(2).says("run `forge lock`");
    workspace.forge("lock").exits(0);
    let lock = workspace.read("forge.lock");
    assert!(lock.contains(&hex::encode(Sha256::digest(archive("x")))) && !lock.contains("127.0.0.1"), "{lock}");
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
fn other_bytes_than_the_pinned_ones_are_refused() {
    let (workspace, served) = with_mirror();
    workspace.forge("lock").exits(0);
    *served.lock().unwrap() = archive("tampered");
    workspace.forge("build :g").exits(1).says("but the lock file says").ran(&[]);
}

#[test]
fn what_cannot_be_pinned_is_named() {
    let (workspace, _) = with_mirror();
    workspace.replace("BUILD.forge", "1.0", "2.0");
    workspace.forge("lock").exits(2).says("no source release (.tar.gz) of tiny-lib 2.0");
    workspace.replace("BUILD.forge", "Tiny_Lib", "other");
    workspace.forge("build :g").exits(2).says("no package other").says("BUILD.forge:1");
    workspace.write("forge.lock", "version = 1\n<<<<<<< HEAD\n");
    workspace.forge("build :g").exits(2).says("forge.lock:2");
    let bare = Workspace::new(&[("BUILD.forge", BUILD)]);
    bare.run(bare.command("lock").env("PATH", "/nowhere")).exits(5).says("[mirrors]");
}
