//! Stands between forge and a server on loopback, and keeps or withholds what passes.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

#[derive(Default)]
pub struct Passed {
    /// To the server, and from it.
    pub bytes: [usize; 2],
    /// Once so many have passed either way, nothing more does, and no connection is closed.
    pub freeze_after: Option<usize>,
    pub is_frozen: bool,
    connections: Vec<TcpStream>,
    /// A connection that was made before the last of these passes nothing.
    strandings: usize,
}

pub struct Relay {
    pub url: String,
    pub passed: Arc<Mutex<Passed>>,
}

impl Relay {
    pub fn to(server: &str, freeze_after: Option<usize>) -> Self {
        let (listener, server) = (TcpListener::bind("127.0.0.1:0").unwrap(), server.to_owned());
        let passed = Arc::new(Mutex::new(Passed { freeze_after, ..Passed::default() }));
        let relay = Self { url: format!("grpc://{}", listener.local_addr().unwrap()), passed: passed.clone() };
        std::thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(&server) else { continue };
                passed.lock().unwrap().connections.push(client.try_clone().unwrap());
                for (direction, ends) in [[&client, &server], [&server, &client]].into_iter().enumerate() {
                    let ([from, to], passed) = (ends.map(|end| end.try_clone().unwrap()), passed.clone());
                    std::thread::spawn(move || pass_on(from, to, direction, &passed));
                }
            }
        });
        relay
    }

    /// Ends the connections that there are. New ones pass.
    pub fn cut(&self) {
        self.passed.lock().unwrap().connections.drain(..).for_each(|it| _ = it.shutdown(Shutdown::Both));
    }

    /// Passes nothing more on the connections that there are, and does not close them. New ones pass.
    pub fn strand(&self) {
        let mut passed = self.passed.lock().unwrap();
        (passed.strandings, passed.freeze_after, passed.is_frozen) = (passed.strandings + 1, None, false);
    }

    pub fn is_frozen(&self) -> bool {
        self.passed.lock().unwrap().is_frozen
    }
}

fn pass_on(mut from: TcpStream, mut to: TcpStream, direction: usize, passed: &Mutex<Passed>) {
    let (mut buffer, strandings) = (vec![0; 1 << 16], passed.lock().unwrap().strandings);
    to.set_nodelay(true).unwrap();
    while let Ok(length @ 1..) = from.read(&mut buffer) {
        let mut passed = passed.lock().unwrap();
        passed.is_frozen |= passed.freeze_after.is_some_and(|most| passed.bytes[direction] >= most);
        if !passed.is_frozen && passed.strandings == strandings {
            passed.bytes[direction] += length;
            drop(passed);
            to.write_all(&buffer[..length]).ok();
        }
    }
    if passed.lock().unwrap().strandings == strandings {
        to.shutdown(Shutdown::Both).ok();
    }
}
