//! Real cache servers, each on a port of its own on loopback.

use std::io::{BufRead, BufReader};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::workspace::{Outcome, PATH, Workspace};

pub static PEERS: LazyLock<PathBuf> = LazyLock::new(|| {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../scripts/peers");
    let output = Command::new(script).stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "scripts/peers failed");
    String::from_utf8(output.stdout).unwrap().trim().into()
});

/// One that nothing listens on.
pub fn free_address() -> String {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string()
}

#[track_caller]
pub fn wait_until(mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < Duration::from_secs(120), "it never came true");
        std::thread::sleep(Duration::from_millis(2));
    }
}

pub struct CacheServer {
    pub process: Child,
    pub folder: TempDir,
    pub address: String,
    pub url: String,
    pub variables: Vec<(&'static str, String)>,
    flags: String,
}

impl CacheServer {
    /// `flags` may name the `files`.
    pub fn forge(flags: &str, files: &[(&str, &str)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
        let (process, url) = serve(folder.path(), "127.0.0.1:0", flags);
        let address = url.split_once("//").unwrap().1.to_owned();
        Self { process, folder, address, url, variables: Vec::new(), flags: flags.into() }
    }

    pub fn buildbox() -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
        let mut casd = Command::new(PEERS.join("buildbox-casd"));
        casd.args(["--bind", &address]).arg(folder.path());
        let process = casd.env_clear().stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        wait_until(|| TcpStream::connect(&address).is_ok());
        Self { process, folder, url: format!("grpc://{address}"), address, variables: Vec::new(), flags: String::new() }
    }

    /// A farm of one machine, whose worker has the settings in its file `worker.toml`.
    pub fn executor() -> Self {
        let (folder, address) = (tempfile::tempdir().unwrap(), free_address());
        let (process, url) = (execute(folder.path(), &address), format!("grpc://{address}"));
        Self { process, folder, address, url, variables: Vec::new(), flags: String::new() }
    }

    pub fn start_executor_again(&mut self) {
        self.process = execute(self.folder.path(), &self.address);
    }

    pub fn farm_command(&self, workspace: &Workspace, arguments: &str) -> Command {
        workspace.command(&format!("{arguments} --remote-executor {}", self.url))
    }

    pub fn on_farm(&self, workspace: &Workspace, arguments: &str) -> Outcome {
        workspace.run(&mut self.farm_command(workspace, arguments))
    }

    pub fn minio() -> Self {
        let (folder, address, key) = (tempfile::tempdir().unwrap(), free_address(), "a-key-for-this-test");
        std::fs::create_dir_all(folder.path().join("data/bucket")).unwrap();
        let mut minio = Command::new(PEERS.join("minio"));
        minio.args(["server", "--quiet", "--address", &address, "data"]).current_dir(&folder).env_clear();
        minio.env("HOME", folder.path()).envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]);
        let process = minio.envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", key)]);
        let process = process.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let variables = vec![
            ("AWS_ENDPOINT_URL", format!("http://{address}")),
            ("AWS_ACCESS_KEY_ID", "tester".into()),
            ("AWS_SECRET_ACCESS_KEY", key.into()),
        ];
        let server = Self { process, folder, address, url: "s3://bucket/team".into(), variables, flags: String::new() };
        wait_until(|| {
            server.try_http("GET", "/minio/health/cluster", None, b"").is_ok_and(|(status, _)| status == 200)
        });
        server
    }

    pub fn kill(&mut self) {
        self.process.kill().unwrap();
        self.process.wait().unwrap();
    }

    /// On the same port and with the same data.
    pub fn start_again(&mut self) {
        self.process = serve(self.folder.path(), &self.address, &self.flags).0;
    }

    pub fn command(&self, workspace: &Workspace, arguments: &str) -> Command {
        let mut command = workspace.command(arguments);
        command.env("FORGE_REMOTE_CACHE", &self.url).envs(self.variables.iter().cloned());
        command
    }

    pub fn run(&self, workspace: &Workspace, arguments: &str) -> Outcome {
        workspace.run(&mut self.command(workspace, arguments))
    }

    /// The files under that folder of forge's server.
    pub fn files(&self, kind: &str) -> Vec<PathBuf> {
        let items = walkdir::WalkDir::new(self.folder.path().join("data/server-1").join(kind)).into_iter().flatten();
        items.filter(|item| item.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
    }

    pub fn try_http(
        &self,
        method: &str,
        path: &str,
        token: Option<&str>,
        body: &[u8],
    ) -> Result<(u16, Vec<u8>), ureq::Error> {
        let config = ureq::Agent::config_builder().http_status_as_error(false).allow_non_standard_methods(true);
        let mut request = ureq::http::Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        if let Some(token) = token {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let mut response = config.proxy(None).build().new_agent().run(request.body(body).unwrap())?;
        Ok((response.status().as_u16(), response.body_mut().with_config().read_to_vec()?))
    }

    pub fn http(&self, method: &str, path: &str, body: &[u8]) -> (u16, Vec<u8>) {
        self.try_http(method, path, None, body).unwrap()
    }

    /// The sum of the samples whose lines hold all these words.
    pub fn metric(&self, words: &[&str]) -> u64 {
        let text = String::from_utf8(self.http("GET", "/metrics", b"").1).unwrap();
        let lines = text.lines().filter(|line| !line.starts_with('#') && words.iter().all(|word| line.contains(word)));
        lines.map(|line| line.rsplit(' ').next().unwrap().parse::<u64>().unwrap()).sum()
    }
}

impl Drop for CacheServer {
    fn drop(&mut self) {
        self.kill();
    }
}

/// It stages by copying, which needs no mount, and starts each command through the script `wrapper`.
fn execute(folder: &Path, address: &str) -> Child {
    let (wrapper, runner) = (folder.join("wrapper"), PEERS.join("buildbox-run-hosttools"));
    let script = format!("#!/bin/sh\n. '{}/before'\nexec $under '{}' \"$@\"\n", folder.display(), runner.display());
    // Not written by this process, whose other threads may be starting programs that would hold it open.
    let write = ["-c", "printf %s \"$1\" > \"$0\"; chmod +x \"$0\"; touch before; mkdir -p tmp data"];
    assert!(Command::new("sh").args(write).arg(&wrapper).arg(script).current_dir(folder).status().unwrap().success());
    let mut casd = Command::new(PEERS.join("buildbox-casd"));
    casd.args(["--bind", address, "--jobs=4", &format!("--buildbox-run={}", wrapper.display())])
        .arg(folder.join("data"));
    casd.env_clear().env("PATH", PATH).env("TMPDIR", folder.join("tmp"));
    casd.env("FORGE_WORKER_SETTINGS", folder.join("worker.toml")).stdout(Stdio::null()).stderr(Stdio::null());
    let process = casd.spawn().unwrap();
    wait_until(|| TcpStream::connect(address).is_ok());
    process
}

fn serve(folder: &Path, address: &str, flags: &str) -> (Child, String) {
    let mut forge = Command::new(env!("CARGO_BIN_EXE_forge"));
    forge.args(["cache", "serve", "--dir", "data", "--listen", address]).args(shlex::split(flags).unwrap());
    let mut process = forge.current_dir(folder).env_clear().stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(process.stdout.take().unwrap()).lines().next().expect("the server starts").unwrap();
    (process, line.split(' ').nth(1).unwrap().to_owned())
}
