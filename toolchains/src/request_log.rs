//! The debug log's events for HTTP requests and git fetches.
//!
//! Users paste the log into bug reports. So an event holds only a host, a name, an outcome and a time: a whole URL, a
//! header or the text of an error may hold a password.

use std::time::Instant;

use reqwest::blocking::Response;
use url::Url;

use crate::context::host_of;
use crate::source::last_name;

/// Calls `send`, which requests `url`, and logs the request under `name`. The time is that until the headers arrive.
pub(crate) fn http(
    url: &Url,
    name: &str,
    send: impl FnOnce() -> reqwest::Result<Response>,
) -> reqwest::Result<Response> {
    let started = Instant::now();
    let response = send();
    let status = response.as_ref().map(Response::status);
    let outcome = match &status {
        Ok(status) => status.as_str(),
        Err(error) if error.is_timeout() => "timed out",
        Err(error) if error.is_connect() => "no connection",
        Err(_) => "no answer",
    };
    // A parameter after a `;`, such as `jsessionid`, may be a secret too.
    let name = without_login(name).split(';').next().unwrap_or_default();
    tracing::debug!(host = host_of(url), name, outcome, time = ?started.elapsed(), "HTTP request");
    response
}

/// Logs a `git fetch` from `remote` that has just ended.
pub(crate) fn git_fetch(remote: &str, succeeded: bool, started: Instant) {
    let outcome = if succeeded { "fetched" } else { "failed" };
    tracing::debug!(host = git_host(remote), name = last_name(remote), outcome, time = ?started.elapsed(), "git fetch");
}

/// The name of an image starts with its registry, before which a user may have written `USER:PASSWORD@`.
fn without_login(name: &str) -> &str {
    let last_slash = name.rfind('/').unwrap_or(0);
    match name[..last_slash].rfind('@') {
        Some(at) => &name[at + 1..],
        None => name,
    }
}

/// The host of a git remote, which is a URL, `USER@HOST:PATH` as for scp, or a path on this machine.
fn git_host(remote: &str) -> String {
    if remote.starts_with('/') || remote.starts_with("file://") {
        return "this machine".to_owned();
    }
    if remote.contains("://") {
        return Url::parse(remote).map_or_else(|_| "unknown".to_owned(), |url| host_of(&url).to_owned());
    }
    let after_user = remote.rsplit('@').next().unwrap_or_default();
    after_user.split(':').next().unwrap_or_default().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_password_reaches_the_log() {
        assert_eq!(git_host("https://me:secret@example.com:8443/a.git"), "example.com:8443");
        assert_eq!(git_host("https://me:sec#ret@example.com/a.git"), "unknown");
        assert_eq!(git_host("git@example.com:team/a"), "example.com");
        assert_eq!(without_login("me:secret@example.com/a@sha256:00"), "example.com/a@sha256:00");
        assert_eq!(without_login("a@sha256:00"), "a@sha256:00");
    }
}
