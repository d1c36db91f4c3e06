//! Downloads: retried, resumed, checked, and kept in the cache by their SHA-256.

use std::io::{self, Read, Seek, Write};
use std::time::{Duration, Instant};

use forge_cache::Digest;
use forge_network::{Credentials, Proxy, root_cause};
use reqwest::Method;
use reqwest::blocking::Response;
use reqwest::header::{ACCEPT, CONTENT_RANGE, CONTENT_TYPE, HeaderName, HeaderValue, RANGE, RETRY_AFTER};
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;
use url::Url;

use crate::context::host_of;
use crate::http::{Body, Call};
use crate::settings::USER_SETTINGS;
use crate::{Error, Fault, FetchContext, File, Result};

/// The limit on the size of what [`FetchContext::page`] reads into memory.
const LARGEST_PAGE: u64 = 256 << 20;
const LARGEST_FILE: u64 = 32 << 30;
/// A download is given up after this many attempts in a row that get no further.
const MOST_ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The longest wait that a busy server may ask for with `Retry-After`.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// A function that gives the credentials of a request. It is called for each attempt, since a token may expire.
pub(crate) type Authorise<'a> = &'a (dyn Fn() -> Result<Credentials> + Sync);

pub(crate) struct Request<'a> {
    pub url: Url,
    pub accept: &'static str,
    /// How to log in. Without it, the user's credentials for the host are sent.
    pub authorise: Option<Authorise<'a>>,
    /// What to do if the server refuses, where that is not to set `[credentials]`.
    pub login_hint: Option<String>,
    /// The type and the text of a body, which makes it a POST.
    pub post: Option<(&'static str, String)>,
}

impl From<Url> for Request<'_> {
    fn from(url: Url) -> Self {
        Self { url, accept: "*/*", authorise: None, login_hint: None, post: None }
    }
}

/// Parses a URL that forge can download from. An error names `what` as the origin of the text, and does not show the
/// text itself, since that may hold a password.
pub(crate) fn parse_url(text: &str, what: &str) -> Result<Url> {
    let wrong = |why: String| {
        Fault::Request.error(format!("{what} is no URL: {why}"), "it starts with https://, http:// or file://")
    };
    let url = Url::parse(text.trim()).map_err(|error| wrong(error.to_string()))?;
    if matches!(url.scheme(), "http" | "https" | "file") {
        Ok(url)
    } else {
        Err(wrong(format!("it starts with `{}:`", url.scheme())))
    }
}

/// Appends `path` to `base`, with each of its names escaped.
pub(crate) fn below(base: &Url, path: &str) -> Url {
    let mut url = base.clone();
    if let Ok(mut segments) = url.path_segments_mut() {
        segments.pop_if_empty().extend(path.trim_start_matches('/').split('/'));
    }
    url
}

pub(crate) fn sha256_of(mut reader: impl Read) -> io::Result<String> {
    let mut hasher = Sha256::new();
    io::copy(&mut reader, &mut hasher).map(|_| hex::encode(hasher.finalize()))
}

/// Why one attempt at a download ended early.
enum AttemptError {
    /// Another attempt may succeed. The text is the cause to report if none does.
    Transient(String),
    /// The same, from a server that has said how long to wait.
    Busy(String, Duration),
    Permanent(Error),
}

impl<E: Into<Error>> From<E> for AttemptError {
    fn from(error: E) -> Self {
        Self::Permanent(error.into())
    }
}

impl FetchContext<'_> {
    /// Gives the blob of a pinned file, checked against its SHA-256. If it is not in the cache, `locate` says where it
    /// may be.
    pub(crate) fn pinned<'a>(&self, file: &File, locate: impl FnOnce() -> Result<Vec<Request<'a>>>) -> Result<Digest> {
        let name = file.shown_name();
        let download_and_verify = |request: Request<'_>| {
            let (found, download) = self.save(name, &request)?;
            if found != file.sha256 {
                let message = format!("{name} has the SHA-256 {found}, not the expected {}", file.sha256);
                return Err(Fault::Content.error(message, format!("if you trust the change, {}", self.update_hint())));
            }
            Ok(self.store.add_file(download.path())?)
        };
        self.store.remember(&("download", &file.sha256), || {
            self.client.check_online(name)?;
            first_success(locate()?, download_and_verify)
        })
    }

    /// Downloads a file whose hash is not known yet, keeps it in the cache, and gives its SHA-256.
    pub(crate) fn download_unpinned(&self, name: &str, requests: Vec<Request<'_>>) -> Result<String> {
        let (sha256, download) = first_success(requests, |request| self.save(name, &request))?;
        let blob = self.store.add_file(download.path())?;
        self.store.remember(&("download", &sha256), || Ok::<_, Error>(blob))?;
        Ok(sha256)
    }

    /// Downloads something small that may change, such as an index, without caching it. Also gives its URL after
    /// redirects.
    pub(crate) fn page(&self, name: &str, request: &Request<'_>) -> Result<(Vec<u8>, Url)> {
        let mut file = self.store.temporary_file()?;
        let url = self.transfer(name, request, LARGEST_PAGE, file.as_file_mut())?;
        Ok((fs_err::read(file.path())?, url))
    }

    /// Downloads into a temporary file, and gives the SHA-256 with that file.
    pub(crate) fn save(&self, name: &str, request: &Request<'_>) -> Result<(String, NamedTempFile)> {
        let mut file = self.store.temporary_file()?;
        self.transfer(name, request, LARGEST_FILE, file.as_file_mut())?;
        Ok((sha256_of(io::BufReader::with_capacity(1 << 16, file.reopen()?))?, file))
    }

    /// Downloads at most `largest` bytes into `file`, with retries. Gives the URL after redirects.
    fn transfer(&self, name: &str, request: &Request<'_>, largest: u64, file: &mut std::fs::File) -> Result<Url> {
        self.client.check_online(name)?;
        let mut failures = 0;
        let mut furthest = 0;
        loop {
            let outcome = self.attempt(name, request, largest, file);
            self.observer.ended(name);
            let (cause, asked_pause) = match outcome {
                Ok(url) => return Ok(url),
                Err(AttemptError::Permanent(error)) => return Err(error),
                Err(AttemptError::Transient(cause)) => (cause, Duration::ZERO),
                Err(AttemptError::Busy(cause, pause)) => (cause, pause.min(LONGEST_PAUSE)),
            };
            let reached = file.stream_position()?;
            failures = if reached > furthest { 1 } else { failures + 1 };
            furthest = furthest.max(reached);
            if failures == MOST_ATTEMPTS {
                let message = format!("cannot download {name} from {}: {cause}", host_of(&request.url));
                let hint = format!(
                    "check the network and try again, or name another server under `[mirrors]` in {USER_SETTINGS}"
                );
                return Err(Fault::Machine.error(message, hint));
            }
            let next_attempt = Instant::now() + asked_pause.max(FIRST_PAUSE * 2u32.pow(failures - 1));
            while Instant::now() < next_attempt && !self.observer.wants_to_stop() {
                std::thread::sleep(FIRST_PAUSE);
            }
        }
    }

    /// Makes one attempt at a download. It resumes from where `file` ends, if the server can.
    fn attempt(
        &self,
        name: &str,
        request: &Request<'_>,
        largest: u64,
        file: &mut std::fs::File,
    ) -> Result<Url, AttemptError> {
        let url = &request.url;
        let missing = |host: &str| Fault::Missing.error(format!("{host} has no {name}"), "check the URL");
        if url.scheme() == "file" {
            let opened = url.to_file_path().ok().and_then(|path| std::fs::File::open(path).ok());
            self.copy(name, opened.ok_or_else(|| missing("this machine"))?, None, largest, file)?;
            return Ok(url.clone());
        }
        let have = file.stream_position()?;
        let credentials = match request.authorise {
            Some(authorise) => authorise()?,
            None => self.client.credentials_for(url).cloned().unwrap_or_default(),
        };
        let response = self.start(name, request, &credentials, have)?;
        let status = response.status();
        let host = host_of(url);
        let header = |name: HeaderName| response.headers().get(name).and_then(|value| value.to_str().ok());
        let range = header(CONTENT_RANGE).unwrap_or_default();
        match status.as_u16() {
            206 if range.starts_with(&format!("bytes {have}-")) => {}
            200 | 206 | 416 => file.set_len(0).and_then(|()| file.rewind())?,
            _ => {}
        }
        let start = file.stream_position()?;
        match status.as_u16() {
            200 => {}
            206 if start > 0 => {}
            404 | 410 => return Err(missing(host).into()),
            // 400 is what nginx says of a client certificate, OAuth of a token, and S3 of a region.
            400 | 401 | 403 | 407 => return Err(self.refusal(name, request, &credentials, &response).into()),
            _ => {
                let cause = format!("the server says {status}");
                let seconds = header(RETRY_AFTER).and_then(|seconds| seconds.parse().ok());
                return Err(AttemptError::Busy(cause, Duration::from_secs(seconds.unwrap_or(0))));
            }
        }
        // The library takes the login out of the URL, and a page's relative links need it.
        let mut found_at = response.url().clone();
        if found_at.origin() == url.origin() {
            found_at.set_username(url.username()).and_then(|()| found_at.set_password(url.password())).ok();
        }
        let total = response.content_length().map(|length| length.saturating_add(start));
        self.copy(name, response, total, largest, file).map(|()| found_at)
    }

    /// Sends the HTTP request for all but the first `offset` bytes, and waits for the headers of the answer.
    fn start(
        &self,
        name: &str,
        request: &Request<'_>,
        credentials: &Credentials,
        offset: u64,
    ) -> Result<Response, AttemptError> {
        let mut call = Call { credentials: credentials.clone(), ..Call::default() };
        call.headers.insert(ACCEPT, HeaderValue::from_static(request.accept));
        if let Some((kind, body)) = &request.post {
            call.method = Method::POST;
            call.headers.insert(CONTENT_TYPE, HeaderValue::from_static(kind));
            call.body = Some(Body::Text(body.clone()));
        } else if offset > 0 {
            call.headers.insert(RANGE, HeaderValue::try_from(format!("bytes={offset}-")).map_err(io::Error::other)?);
        }
        self.client.send(name, &request.url, call).map_err(AttemptError::Transient)
    }

    fn refusal(&self, name: &str, request: &Request<'_>, sent: &Credentials, response: &Response) -> Error {
        let url = &request.url;
        if response.url().host() != url.host() {
            let message = format!(
                "{} sends forge to {}, which refuses {name}: {}",
                host_of(url),
                host_of(response.url()),
                response.status()
            );
            return Fault::Machine
                .error(message, "no login follows a redirect to another host: use that host's own URL");
        }
        let mut message = format!("{} refuses {name}: {}", host_of(url), response.status());
        // Without TLS, the answer may be the proxy's own.
        if let Ok(Some(proxy)) = Proxy::for_server(response.url())
            && response.url().scheme() == "http"
        {
            message += &format!(", through {proxy}");
        }
        let hint = request.login_hint.clone().unwrap_or_else(|| {
            let has_login_in_url = sent.login.is_none() && !url.username().is_empty();
            let methods = if has_login_in_url { "a user name and password".to_owned() } else { sent.methods() };
            format!("forge sent {methods}; check its name, or {}", self.client.login_hint(url))
        });
        Fault::Machine.error(message, hint)
    }

    /// Appends `body` to `file` and reports the progress. `total` is the size of the whole file, if that is known.
    fn copy(
        &self,
        name: &str,
        mut body: impl Read,
        total: Option<u64>,
        largest: u64,
        file: &mut std::fs::File,
    ) -> Result<(), AttemptError> {
        let mut done = file.stream_position()?;
        let mut buffer = vec![0; 1 << 16];
        let mut reported = Instant::now();
        self.observer.progress(name, done, total);
        loop {
            if self.observer.wants_to_stop() {
                return Err(Fault::Stopped.error("interrupted", "").into());
            }
            if total.unwrap_or(done) > largest {
                return Err(Fault::Content
                    .error(format!("{name} is larger than {} MiB", largest >> 20), "check the URL")
                    .into());
            }
            let length = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                length => length.map_err(|error| {
                    AttemptError::Transient(format!("it was cut short after {done} bytes ({})", root_cause(&error)))
                })?,
            };
            file.write_all(&buffer[..length])?;
            done += length as u64;
            if reported.elapsed() > PROGRESS_INTERVAL {
                self.observer.progress(name, done, total);
                reported = Instant::now();
            }
        }
    }
}

/// Tries each of `candidates` in turn. If all fail, gives the first error that says more than "not found".
pub(crate) fn first_success<P, T>(
    candidates: impl IntoIterator<Item = P>,
    attempt: impl Fn(P) -> Result<T>,
) -> Result<T> {
    let mut errors = Vec::new();
    for candidate in candidates {
        match attempt(candidate) {
            Err(error @ Error::Other { .. }) if !error.is(Fault::Stopped) => errors.push(error),
            outcome => return outcome,
        }
    }
    let error = errors.into_iter().min_by_key(|error| error.is(Fault::Missing));
    Err(error.unwrap_or_else(|| Fault::Request.error("there is no URL to download from", "name at least one")))
}
