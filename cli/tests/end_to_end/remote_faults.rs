//! A remote cache that is down, silent, full, forgetful or lying costs one warning, and never the build.

use std::process::Stdio;

use crate::relay::Relay;
use crate::servers::{CacheServer, free_address, wait_until};
use crate::workspace::Workspace;

/// `small` travels in a batch, and `large` as a stream.
fn machine(input: &str) -> Workspace {
    let rules = "genrule(name = 'small', outs = ['small'], cmd = 'echo small > $@')\n\
        genrule(name = 'large', outs = ['large'], cmd = 'seq 3000000 | gzip -1 > $@')\n\
        genrule(name = 'g', srcs = [':small', ':large', 'in'], outs = ['out'],\n\
            cmd = 'cat $(location :small) $(location in) > $@; zcat $(location :large) | tail -1 >> $@')";
    Workspace::new(&[("BUILD.forge", rules), ("in", input), ("forge.toml", "remote_timeout = 2")])
}

const EVERYTHING: [&str; 3] = ["genrule small", "genrule large", "genrule out"];

#[track_caller]
fn is_right(workspace: &Workspace) {
    assert_eq!(workspace.read("forge-out/g/out"), format!("small\n{}3000000\n", workspace.read("in")));
}

fn filled() -> CacheServer {
    let server = CacheServer::forge("", &[]);
    server.run(&machine("1"), "build :g --remote-upload").exits(0).warns_of_the_remote(0);
    server
}

#[test]
fn one_that_is_down_silent_or_no_cache_at_all_costs_one_warning() {
    let (server, web) = (CacheServer::forge("", &[]), crate::http::Server::start());
    let silent = Relay::to(&server.address, Some(0));
    let places = [free_address(), silent.url.replace("grpc://", ""), web.host().into()];
    for place in &places {
        for url in [format!("grpc://{place}"), "s3://bucket".into()] {
            let workspace = machine("1");
            let mut forge = workspace.command(&format!("build :g --remote-upload --remote-cache {url}"));
            forge.env("AWS_ENDPOINT_URL", format!("http://{place}"));
            forge.env("AWS_ACCESS_KEY_ID", "some-id").env("AWS_SECRET_ACCESS_KEY", "some-key");
            workspace.run(&mut forge).exits(0).ran(&EVERYTHING).warns_of_the_remote(1).says("could not upload 3");
            is_right(&workspace);
            workspace
                .run(&mut workspace.command(&format!("build :g --remote-cache {url} --offline")))
                .exits(0)
                .ran(&[]);
        }
    }
}

#[test]
fn one_that_is_too_small_for_a_blob_takes_the_rest() {
    let server = CacheServer::forge("--max-size 2M", &[]);
    server.run(&machine("1"), "build :g --remote-upload").exits(0).warns_of_the_remote(1).says("could not upload 1");
    server.run(&machine("1"), "build :g").exits(0).ran(&["genrule large"]).warns_of_the_remote(0);
}

#[test]
fn a_blob_that_is_gone_or_damaged_after_the_lookup_is_made_again() {
    let damages: [fn(&std::path::Path); 2] = [
        |blob| std::fs::remove_file(blob).unwrap(),
        |blob| std::fs::write(blob, Vec::from_iter(std::fs::read(blob).unwrap().iter().map(|byte| byte ^ 1))).unwrap(),
    ];
    for damage in damages {
        let (server, workspace) = (filled(), machine("1"));
        server.run(&workspace, "build :g").exits(0).ran(&[]);
        let is_an_output = |blob: &&std::path::PathBuf| matches!(blob.metadata().unwrap().len(), 6 | 1_000_000..);
        server.files("blobs").iter().filter(is_an_output).for_each(|blob| damage(blob));
        workspace.write("in", "2");
        server.run(&workspace, "build :g --remote-upload").exits(0).ran(&EVERYTHING);
        is_right(&workspace);
        server.run(&machine("2"), "build :g :large :small").exits(0).ran(&[]);
    }
}

#[test]
fn results_whose_files_were_never_fetched_are_made_again_without_the_remote() {
    let (server, workspace) = (filled(), machine("1"));
    server.run(&workspace, "build :g").exits(0).ran(&[]);
    workspace.write("in", "2");
    workspace.forge("build :g").exits(0).ran(&EVERYTHING);
    is_right(&workspace);
}

#[test]
fn an_entry_under_anothers_name_is_not_believed() {
    let server = filled();
    server.run(&machine("2"), "build :g --remote-upload").exits(0);
    let files = server.files("entries");
    let contents = Vec::from_iter(files.iter().map(|file| std::fs::read(file).unwrap()));
    for shift in 1..files.len() {
        for (file, content) in files.iter().zip(contents.iter().cycle().skip(shift)) {
            std::fs::write(file, content).unwrap();
        }
        let workspace = machine("2");
        server.run(&workspace, "build :small").exits(0).ran(&["genrule small"]).warns_of_the_remote(1);
    }
}

#[test]
fn other_bytes_from_a_bucket_are_not_believed() {
    let (server, web, workspace) = (CacheServer::minio(), crate::http::Server::start(), machine("1"));
    server.run(&machine("1"), "build :g --remote-upload").exits(0);
    server.run(&workspace, "build :g").exits(0).ran(&[]);
    // A well-formed zstd frame that holds "wrong\n", which is as long as the small file.
    let frame = b"\x28\xb5\x2f\xfd\x20\x06\x31\x00\x00wrong\n";
    for blob in std::fs::read_dir(server.folder.path().join("data/bucket/team/forge-1/trusted/blobs")).unwrap() {
        web.put(&format!("/bucket/team/forge-1/trusted/blobs/{}", blob.unwrap().file_name().display()), *frame);
    }
    workspace.write("in", "2");
    let outcome = workspace.run(server.command(&workspace, "build :g").env("AWS_ENDPOINT_URL", &web.url));
    outcome.exits(0).ran(&EVERYTHING).warns_of_the_remote(1).says("it gave other bytes");
    is_right(&workspace);
}

#[test]
fn a_server_killed_in_an_upload_or_a_download_fails_no_build_and_keeps_what_it_had() {
    for (arguments, is_upload) in [("build :g --remote-upload", true), ("build :g", false)] {
        let mut server = if is_upload { CacheServer::forge("", &[]) } else { filled() };
        server.run(&machine("1"), "build :small --remote-upload").exits(0);
        let (relay, workspace) = (Relay::to(&server.address, Some(1 << 20)), machine("2"));
        let mut forge = workspace.command(&format!("{arguments} --remote-cache {}", relay.url));
        let forge = forge.stderr(Stdio::piped()).spawn().unwrap();
        wait_until(|| relay.is_frozen());
        server.kill();
        workspace.outcome(forge.wait_with_output().unwrap()).exits(0).warns_of_the_remote(1);
        is_right(&workspace);

        server.start_again();
        assert_eq!(server.files("incoming").len(), 0);
        let ran: &[&str] = if is_upload { &["genrule large"] } else { &[] };
        server.run(&machine("1"), "build :small :large").exits(0).ran(ran).warns_of_the_remote(0);
    }
}

#[test]
fn a_wrong_address_is_refused_without_being_repeated() {
    let workspace = machine("1");
    for address in ["http://host", "grpc://me:hunter2@host", "host:9092", "s3://"] {
        let outcome = workspace.forge(&format!("build --remote-cache {address}"));
        assert!(!outcome.exits(2).says("the remote cache's address is wrong").stderr.contains("hunter2"));
        workspace.write("forge.toml", &format!("remote_cache = '{address}'"));
        assert!(!workspace.forge("build").exits(2).says("forge.toml:1").stderr.contains("hunter2"));
        workspace.write("forge.toml", "");
    }
    workspace.forge("build --cache-namespace ''").exits(2).says("a namespace is");
}
