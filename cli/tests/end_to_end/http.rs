//! A web server on loopback, which can misbehave, and can be the proxy for any host.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use sha2::{Digest, Sha256};

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

#[derive(Default)]
pub struct State {
    files: HashMap<String, Vec<u8>>,
    /// Each answer ends after this many bytes of its body.
    pub cut_after: Option<usize>,
    /// So many more requests are told to come back later.
    pub busy_answers: usize,
    pub ignores_ranges: bool,
    pub needs_authorization: Option<String>,
    /// The status and the headers of the answer for each of these paths, which has no body.
    pub heads: HashMap<String, String>,
    /// Before each answer.
    pub delay: Duration,
    /// The head of each, and then its body.
    pub requests: Vec<String>,
}

pub struct Server {
    pub url: String,
    pub state: Arc<Mutex<State>>,
}

impl Server {
    pub fn start() -> Self {
        let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), Arc::<Mutex<State>>::default());
        let server = Self { url: format!("http://{}", listener.local_addr().unwrap()), state: state.clone() };
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| drop(answer(stream, &state))));
        server
    }

    pub fn host(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    pub fn put(&self, path: &str, content: impl Into<Vec<u8>>) {
        self.state.lock().unwrap().files.insert(path.to_owned(), content.into());
    }

    /// Serves what is in `folder` now, and nothing else.
    pub fn mirror(&self, folder: &std::path::Path) {
        self.state.lock().unwrap().files.clear();
        for file in walkdir::WalkDir::new(folder).into_iter().flatten().filter(|file| file.file_type().is_file()) {
            let path = file.path().strip_prefix(folder).unwrap();
            self.put(&format!("/{}", path.display()), std::fs::read(file.path()).unwrap());
        }
    }
}

fn answer(mut stream: TcpStream, state: &Mutex<State>) -> std::io::Result<()> {
    let mut reader = BufReader::new(&stream);
    let head: Vec<_> = reader.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let header = |name: &str| {
        head.iter()
            .filter_map(|line| line.split_once(": "))
            .find(|(key, _)| key.eq_ignore_ascii_case(name))
            .map(|(_, value)| value)
    };
    // Closing on a body that was not read would reset the connection.
    let mut sent = vec![0; header("Content-Length").map_or(0, |length| length.parse().unwrap())];
    reader.read_exact(&mut sent)?;
    let mut state = state.lock().unwrap();
    state.requests.push(format!("{}\n\n{}", head.join("\n"), String::from_utf8_lossy(&sent)));
    std::thread::sleep(state.delay);
    let target = head.first().and_then(|line| line.split([' ', '?']).nth(1)).unwrap_or_default();
    // As a proxy it plays every host itself, and opens no tunnel.
    let path = target.strip_prefix("http://").map_or(target, |rest| &rest[rest.find('/').unwrap()..]);
    let start = header("Range")
        .filter(|_| !state.ignores_ranges)
        .map(|range| range[6..range.len() - 1].parse::<usize>().unwrap());
    let is_refused = state.needs_authorization.as_deref().is_some_and(|needed| header("Authorization") != Some(needed));
    let is_busy = state.busy_answers > 0;
    state.busy_answers -= usize::from(is_busy);
    let (status, body) = match (state.files.get(path), start) {
        _ if is_busy => ("429 Busy\r\nRetry-After: 1".to_owned(), &[][..]),
        _ if state.heads.contains_key(path) => (state.heads[path].clone(), &[][..]),
        _ if is_refused => ("401 No".to_owned(), &[][..]),
        (None, _) => ("404 No".to_owned(), &[][..]),
        (Some(file), None) => ("200 OK".to_owned(), file.as_slice()),
        (Some(file), Some(start)) => {
            (format!("206 OK\r\nContent-Range: bytes {start}-{}/{}", file.len() - 1, file.len()), &file[start..])
        }
    };
    write!(
        stream,
        "HTTP/1.1 {status}\r\nContent-Type: text/html\r\nContent-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    )?;
    stream.write_all(&body[..body.len().min(state.cut_after.unwrap_or(usize::MAX))])
}
