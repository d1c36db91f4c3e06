//! A team's own services: its proxy, the web server in front of its cache, and its cloud's ways to log in.

mod aws;
mod logins;
mod proxies;

use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use crate::servers::wait_until;
use crate::workspace::{PATH, Workspace};

const RAN: &[&str] = &["genrule out"];

fn machine() -> Workspace {
    Workspace::genrule("cmd = 'echo a > $@'", &[])
}

/// A folder with an authority `ca.pem`, and what it has signed: `server.pem` and `client.pem`, each with a `.key`.
fn certificates() -> Workspace {
    let keys = Workspace::new(&[]);
    keys.shell(
        "cd ..; new='openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes'
        $new -subj /CN=authority -keyout ca.key -out ca.pem
        for name in server client; do
          $new -subj /CN=$name -keyout $name.key -out $name.pem -CA ca.pem -CAkey ca.key \\
            -addext subjectAltName=IP:127.0.0.1,DNS:inside.test -addext basicConstraints=CA:FALSE
        done",
    );
    keys
}

/// A server that ends with the test.
struct Daemon(Child);

impl Daemon {
    fn start(folder: &Path, program: &str, arguments: &[&str], address: &str) -> Self {
        let mut command = Command::new(program);
        command.args(arguments).current_dir(folder).env_clear().env("PATH", PATH).stderr(Stdio::null());
        let mut daemon = Self(command.spawn().unwrap());
        wait_until(|| TcpStream::connect(address).is_ok() || daemon.0.try_wait().unwrap().is_some());
        assert!(daemon.0.try_wait().unwrap().is_none(), "{program} does not start");
        daemon
    }
}

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).ok();
    }
}
