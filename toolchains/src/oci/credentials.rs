//! What `docker login` has stored for a registry.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use forge_network::Login;
use serde_json::Value;

/// The user name by which a credential helper says that its secret is an identity token.
const MARK_OF_A_TOKEN: &str = "<token>";

pub(super) enum DockerLogin {
    Plain(Login),
    /// An OAuth 2 refresh token, which the registry's token service takes in exchange for an access token.
    IdentityToken(String),
}

/// `name` is the one under which Docker keeps the registry: its host, or for Docker Hub a URL.
pub(super) fn from_docker(name: &str) -> Option<DockerLogin> {
    let folder =
        std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(|| Some(std::env::home_dir()?.join(".docker")))?;
    let config: Value = serde_json::from_slice(&std::fs::read(folder.join("config.json")).ok()?).ok()?;
    let helper = config["credHelpers"][name].as_str().or(config["credsStore"].as_str());
    if let Some(login) = helper.and_then(|helper| ask(helper, name)) {
        return Some(login);
    }
    let stored = config["auths"].as_object()?.iter().filter(|(key, _)| host_in(key) == host_in(name));
    stored.into_iter().find_map(|(_, entry)| from_entry(entry))
}

fn host_in(name: &str) -> Option<&str> {
    name.split_once("://").map_or(name, |(_, rest)| rest).split('/').next()
}

/// Reads one entry of `auths` in Docker's `config.json`.
fn from_entry(entry: &Value) -> Option<DockerLogin> {
    let field = |name: &str| entry[name].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
    if let Some(token) = field("identitytoken") {
        return Some(DockerLogin::IdentityToken(token));
    }
    if let Some(token) = field("registrytoken") {
        return Some(DockerLogin::Plain(Login::Token(token)));
    }
    let both = String::from_utf8(BASE64_STANDARD.decode(field("auth")?).ok()?).ok()?;
    let (username, password) = both.split_once(':')?;
    Some(DockerLogin::Plain(Login::Password { username: username.into(), password: password.into() }))
}

/// By the protocol of docker-credential-helpers.
fn ask(helper: &str, name: &str) -> Option<DockerLogin> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child =
        command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().ok()?;
    child.stdin.take()?.write_all(name.as_bytes()).ok();
    let answer: Value = serde_json::from_slice(&child.wait_with_output().ok()?.stdout).ok()?;
    let username = answer["Username"].as_str()?.to_owned();
    let password = answer["Secret"].as_str().filter(|secret| !secret.is_empty())?.to_owned();
    if username == MARK_OF_A_TOKEN {
        return Some(DockerLogin::IdentityToken(password));
    }
    Some(DockerLogin::Plain(Login::Password { username, password }))
}
