//! What `docker login` has stored for a registry.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::Credentials;

/// The value of an `Authorization` header.
pub(super) fn from_docker(host: &str) -> Option<String> {
    let folder =
        std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    let config: Value = serde_json::from_slice(&std::fs::read(folder.join("config.json")).ok()?).ok()?;
    let is_for_host = |key: &str| key.split_once("://").map_or(key, |(_, rest)| rest).split('/').next() == Some(host);
    let stored = config["auths"].as_object().into_iter().flatten().filter(|(key, _)| is_for_host(key));
    let stored = stored.filter_map(|(_, login)| login["auth"].as_str()).find(|encoded| !encoded.is_empty());
    let helper = config["credHelpers"][host].as_str().or(config["credsStore"].as_str());
    helper.and_then(|helper| ask(helper, host)).or(stored.map(|encoded| format!("Basic {encoded}")))
}

/// By the protocol of docker-credential-helpers.
fn ask(helper: &str, host: &str) -> Option<String> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    child.stdin.take()?.write_all(host.as_bytes()).ok();
    let answer: Value = serde_json::from_slice(&child.wait_with_output().ok()?.stdout).ok()?;
    let [username, password] = ["Username", "Secret"].map(|field| answer[field].as_str().map(str::to_owned));
    Some(Credentials::Password { username: username?, password: password? }.header())
}
