//! Sends one HTTP request, and follows its redirects.

use std::fs::File;
use std::io::{self, Seek};
use std::time::Duration;

use forge_network::{Credentials, Proxy, root_cause};
use reqwest::Method;
use reqwest::blocking::Response;
use reqwest::header::{HeaderMap, LOCATION};
use reqwest::redirect::Policy;
use url::Url;

use crate::context::host_of;
use crate::{Client, request_log};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// For the answer, and then for each part of its body. A caching mirror may fetch a large file whole before it answers.
pub(crate) const LONGEST_SILENCE: Duration = Duration::from_secs(180);
const MOST_REDIRECTS: usize = 10;

/// What is sent to a URL.
#[derive(Default)]
pub(crate) struct Call {
    pub method: Method,
    /// The headers that any server may see.
    pub headers: HeaderMap,
    pub credentials: Credentials,
    pub body: Option<Body>,
    /// For the whole exchange, if the usual limits are too patient.
    pub timeout: Option<Duration>,
}

pub(crate) enum Body {
    Text(String),
    File(File),
}

impl Client {
    /// `name` is for the debug log. An error is a phrase that holds no secret.
    pub(crate) fn send(&self, name: &str, url: &Url, mut call: Call) -> Result<Response, String> {
        let mut url = url.clone();
        for _ in 0..MOST_REDIRECTS {
            let response = self.send_once(name, &url, &call)?;
            let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
            let Some(location) = location.filter(|_| response.status().is_redirection()) else { return Ok(response) };
            let mut next = url.join(location).map_err(|error| format!("it redirects to no URL: {error}"))?;
            if !is_same_server(&url, &next) {
                // The body may hold a token.
                if call.body.is_some() {
                    return Err(format!("it redirects a {} to {}", call.method, host_of(&next)));
                }
                call.credentials = Credentials::default();
            } else if next.username().is_empty() {
                next.set_username(url.username()).and_then(|()| next.set_password(url.password())).ok();
            }
            url = next;
        }
        Err("it redirects without end".into())
    }

    fn send_once(&self, name: &str, url: &Url, call: &Call) -> Result<Response, String> {
        let proxy = Proxy::for_server(url)?;
        let mut request = self.http_client(&call.credentials)?.request(call.method.clone(), url.clone());
        request = request.headers(call.headers.clone()).headers(call.credentials.headers()?);
        match &call.body {
            Some(Body::Text(text)) => request = request.body(text.clone()),
            Some(Body::File(file)) => request = request.body(from_its_start(file).map_err(|error| error.to_string())?),
            None => {}
        }
        if let Some(timeout) = call.timeout {
            request = request.timeout(timeout);
        }
        request_log::http(url, name, || request.send()).map_err(|error| {
            let why = root_cause(&error.without_url());
            match proxy {
                Some(proxy) => format!("{why}, through {proxy}"),
                None => why,
            }
        })
    }

    fn http_client(&self, credentials: &Credentials) -> Result<reqwest::blocking::Client, String> {
        let mut clients = self.http_clients.lock();
        if let Some(client) = clients.get(&credentials.certificate_files) {
            return Ok(client.clone());
        }
        // The library's own redirects would take a header with a key along to any host.
        let builder = forge_network::http_client().redirect(Policy::none()).connect_timeout(CONNECT_TIMEOUT);
        let mut builder = reqwest::blocking::ClientBuilder::from(builder).timeout(LONGEST_SILENCE).http1_only();
        if let Some(pem) = credentials.certificate().map_err(|error| error.to_string())? {
            let unusable = |error| format!("cannot use `client_certificate` and `client_key`: {}", root_cause(&error));
            builder = builder.identity(reqwest::Identity::from_pem(&pem).map_err(unusable)?);
        }
        let client = builder.build().map_err(|error| root_cause(&error))?;
        Ok(clients.entry(credentials.certificate_files.clone()).or_insert(client).clone())
    }
}

/// After a redirect, a file is sent a second time.
fn from_its_start(mut file: &File) -> io::Result<File> {
    file.rewind()?;
    file.try_clone()
}

/// Whether a login for `from` is meant for `to` as well. A step up to TLS on the usual ports stays on the server.
fn is_same_server(from: &Url, to: &Url) -> bool {
    let steps_up = from.host() == to.host() && to.scheme() == "https" && from.port().or(to.port()).is_none();
    from.origin() == to.origin() || steps_up
}
