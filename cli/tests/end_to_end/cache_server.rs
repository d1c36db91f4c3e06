//! `forge cache serve` keeps what it has acknowledged, up to its size, whatever its clients do.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Mutex;

use crate::http::sha256;
use crate::processes::signal;
use crate::servers::{CacheServer, wait_until};
use crate::workspace::Workspace;

fn blob(number: usize, size: usize) -> (String, Vec<u8>) {
    let mut bytes = number.to_string().into_bytes();
    bytes.resize(size, b'.');
    (format!("/cas/{}", sha256(&bytes)), bytes)
}

/// Sends the head of a request and some of its body.
fn begin(server: &CacheServer, start: &str, length: usize, body: &[u8]) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    // In one write: the server hangs up at the first byte that is no HTTP, and a second write would fail.
    let head = format!("{start} HTTP/1.1\r\nhost: cache\r\nconnection: close\r\ncontent-length: {length}\r\n\r\n");
    stream.write_all(head.as_bytes()).unwrap();
    stream.write_all(body).unwrap();
    stream
}

fn status_of(stream: &mut TcpStream) -> String {
    let mut start = [0; 12];
    stream.read_exact(&mut start).unwrap();
    String::from_utf8_lossy(&start[9..]).into()
}

#[test]
fn bad_requests_get_their_status_and_leave_nothing() {
    let (server, (path, bytes)) = (CacheServer::forge("--max-size 1M", &[]), blob(0, 100));
    assert_eq!(server.http("PUT", &path, b"other bytes").0, 400);
    assert_eq!(server.http("PUT", "/cas/abc", &bytes).0, 400);
    assert_eq!(server.http("PATCH", &path, &bytes).0, 405);
    assert_eq!(status_of(&mut begin(&server, "PUT /big", 600_000, b"")), "413");
    assert_eq!(status_of(&mut begin(&server, "\0\x01 nonsense", 0, b"")), "400");
    let unfinished = begin(&server, "PUT /half", 100, b"half");
    wait_until(|| server.files("incoming").len() == 1);
    drop(unfinished);
    wait_until(|| server.files("incoming").is_empty());
    assert_eq!([server.http("GET", &path, b"").0, server.http("GET", "/half", b"").0], [404, 404]);
    assert_eq!((server.http("GET", "/health", b"").0, server.metric(&["forge_cache_files"])), (200, 0));

    let workspace = Workspace::new(&[]);
    workspace.forge(&format!("cache serve --dir d --listen {}", server.address)).exits(5).says("cannot listen");
    let folder = server.folder.path().display();
    workspace.forge(&format!("cache serve --dir '{folder}/data' --listen 127.0.0.1:0")).exits(5).says("another server");
}

#[test]
fn what_was_used_longest_ago_goes_first() {
    let server = CacheServer::forge("--max-size 400K", &[]);
    let blobs = Vec::from_iter((0..6).map(|number| blob(number, 100 << 10)));
    for (path, bytes) in &blobs {
        assert_eq!(server.http("PUT", path, bytes).0, 201);
        assert_eq!(server.http("GET", &blobs[0].0, b"").0, 200);
    }
    assert_eq!(
        Vec::from_iter(blobs.iter().map(|(path, _)| server.http("GET", path, b"").0)),
        [200, 404, 404, 200, 200, 200]
    );
    assert_eq!([server.metric(&["evictions"]), server.metric(&["stored_bytes"])], [2, 400 << 10]);
    assert_eq!(server.files("blobs").len(), 4);
}

#[test]
fn a_kill_in_an_upload_and_a_download_loses_nothing() {
    let (mut server, [kept, coming]) = (CacheServer::forge("", &[]), [0, 1].map(|number| blob(number, 30 << 20)));
    assert_eq!(server.http("PUT", &kept.0, &kept.1).0, 201);
    assert_eq!(server.http("PUT", "/name", b"first").0, 201);
    let mut download = begin(&server, &format!("GET {}", kept.0), 0, b"");
    assert_eq!(status_of(&mut download), "200");
    let _uploads =
        [&coming.0, "/name"].map(|path| begin(&server, &format!("PUT {path}"), 30 << 20, &coming.1[..1 << 20]));
    wait_until(|| server.files("incoming").len() == 2);
    server.kill();
    server.start_again();
    assert!(server.http("GET", &kept.0, b"") == (200, kept.1));
    assert_eq!(server.http("GET", "/name", b""), (200, b"first".into()));
    assert_eq!((server.http("GET", &coming.0, b"").0, server.files("incoming").len()), (404, 0));
}

#[test]
fn a_kill_in_an_eviction_loses_only_what_was_to_go() {
    const SMALL: usize = 1500;
    let mut server = CacheServer::forge(&format!("--max-size {}", SMALL * 4096), &[]);
    let (blobs, large) = (Vec::from_iter((0..SMALL).map(|number| blob(number, 10))), blob(SMALL, SMALL / 2 * 4096));
    let file = |path: &str| server.folder.path().join("data/server-1/blobs").join(&path[5..7]).join(&path[5..]);
    let first_to_go = file(&blobs[0].0);
    blobs.iter().for_each(|(path, bytes)| assert_eq!(server.http("PUT", path, bytes).0, 201));
    let _upload = begin(&server, &format!("PUT {}", large.0), large.1.len(), &large.1);
    while first_to_go.exists() {
        std::hint::spin_loop();
    }
    server.kill();
    server.start_again();
    for (path, bytes) in blobs[SMALL / 2 + 100..].iter().chain([&large]) {
        assert!(server.http("GET", path, b"") == (200, bytes.clone()), "{path}");
    }
    assert_eq!(server.files("blobs").len(), SMALL / 2 + 1);
}

#[test]
fn a_kill_among_many_writers_loses_nothing_that_was_acknowledged() {
    let (mut server, acknowledged) = (CacheServer::forge("", &[]), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for writer in 0..8 {
            let (server, acknowledged) = (&server, &acknowledged);
            scope.spawn(move || {
                for (path, bytes) in (writer..).step_by(8).map(|number| blob(number, 20_000)) {
                    let Ok((201, _)) = server.try_http("PUT", &path, None, &bytes) else { break };
                    acknowledged.lock().unwrap().push((path, bytes));
                }
            });
        }
        wait_until(|| acknowledged.lock().unwrap().len() > 100);
        signal("KILL", &server.process.id().to_string());
    });
    server.kill();
    server.start_again();
    for (path, bytes) in acknowledged.into_inner().unwrap() {
        assert!(server.http("GET", &path, b"") == (200, bytes));
    }
}

#[test]
fn an_upload_under_way_ends_before_the_server_does() {
    let mut server = CacheServer::forge("", &[]);
    let mut upload = begin(&server, "PUT /name", 8, b"half");
    wait_until(|| server.files("incoming").len() == 1);
    signal("TERM", &server.process.id().to_string());
    wait_until(|| TcpStream::connect(&server.address).is_err());
    upload.write_all(b"more").unwrap();
    assert_eq!(status_of(&mut upload), "201");
    assert!(server.process.wait().unwrap().success());
    server.start_again();
    assert_eq!(server.http("GET", "/name", b""), (200, b"halfmore".into()));
}

#[test]
fn a_blob_that_is_damaged_while_the_server_runs_is_replaced_by_the_next_upload() {
    let machine = || Workspace::genrule("cmd = 'seq 100000 > $@'", &[]);
    for damage in ["truncate -s 10 $0", "printf x | dd conv=notrunc of=$0", "rm $0"] {
        let (server, ci) = (CacheServer::forge("", &[]), machine());
        server.run(&ci, "build --remote-upload").exits(0);
        let blob = server.files("blobs").into_iter().max_by_key(|path| path.metadata().unwrap().len()).unwrap();
        ci.shell(&format!("sh -c '{damage}' {}", blob.display()));
        server.run(&ci, "build --remote-upload").exits(0).ran(&[]);
        server.run(&machine(), "build").exits(0).ran(&[]);
    }
}
