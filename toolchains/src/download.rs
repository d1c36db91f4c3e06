//! Downloads: retried, resumed, checked, and kept in the cache by their SHA-256.

use std::io::{self, Read, Seek, Write};
use std::time::{Duration, Instant};

use forge_cache::Digest;
use sha2::{Digest as _, Sha256};
use tempfile::NamedTempFile;
use ureq::ResponseExt;
use url::Url;

use crate::outside::host_of;
use crate::settings::USER_SETTINGS;
use crate::{Error, Fault, File, Outside, Result};

const LARGEST_PAGE: u64 = 256 << 20;
const LARGEST_FILE: u64 = 32 << 30;
/// In a row without getting further.
const MOST_ATTEMPTS: u32 = 4;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// A connection may stall without closing, so each is given up after a time, which doubles with every attempt.
const FIRST_TIME_LIMIT: Duration = Duration::from_secs(120);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);

/// Gives an `Authorization` header. It is asked for each attempt, since a token may expire.
pub(crate) type Authorise<'a> = &'a (dyn Fn() -> Result<Option<String>> + Sync);

pub(crate) struct Request<'a> {
    pub url: Url,
    pub accept: &'a str,
    /// The default is the user's credentials for the host.
    pub authorise: Option<Authorise<'a>>,
}

impl From<Url> for Request<'_> {
    fn from(url: Url) -> Self {
        Self { url, accept: "*/*", authorise: None }
    }
}

/// `what` says where the text is from. The text itself is not shown, since it may hold a password.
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

/// `path` from `base`, with each of its names escaped.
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

/// Why an attempt ended early.
enum Setback {
    Passing(String),
    Final(Error),
}

impl<E: Into<Error>> From<E> for Setback {
    fn from(error: E) -> Self {
        Self::Final(error.into())
    }
}

impl Outside<'_> {
    /// The blob of a pinned file. If it is not in the cache, `locate` says where it may be.
    pub(crate) fn pinned<'a>(&self, file: &File, locate: impl FnOnce() -> Result<Vec<Request<'a>>>) -> Result<Digest> {
        let name = file.shown_name();
        let verify = |(found, download): (String, NamedTempFile)| {
            if found != file.sha256 {
                let message = format!("{name} has the SHA-256 {found}, not the expected {}", file.sha256);
                return Err(Fault::Content.error(message, format!("if you trust the change, {}", self.update_hint())));
            }
            Ok(self.store.add_file(download.path())?)
        };
        self.store.remember(&("download", &file.sha256), || {
            self.client.check_online(name)?;
            first_success(locate()?, |request| verify(self.save(name, &request)?))
        })
    }

    /// Downloads a file that nothing vouches for yet, and gives its SHA-256.
    pub(crate) fn first_sight(&self, name: &str, requests: Vec<Request<'_>>) -> Result<String> {
        let (sha256, download) = first_success(requests, |request| self.save(name, &request))?;
        let blob = self.store.add_file(download.path())?;
        self.store.remember(&("download", &sha256), || Ok::<_, Error>(blob))?;
        Ok(sha256)
    }

    /// Something small that may change, and the URL at which it was found. It is not kept.
    pub(crate) fn page(&self, name: &str, request: &Request<'_>) -> Result<(Vec<u8>, Url)> {
        let mut file = self.store.temporary_file()?;
        let url = self.transfer(name, request, LARGEST_PAGE, file.as_file_mut())?;
        Ok((fs_err::read(file.path())?, url))
    }

    pub(crate) fn save(&self, name: &str, request: &Request<'_>) -> Result<(String, NamedTempFile)> {
        let mut file = self.store.temporary_file()?;
        self.transfer(name, request, LARGEST_FILE, file.as_file_mut())?;
        Ok((sha256_of(io::BufReader::with_capacity(1 << 16, file.reopen()?))?, file))
    }

    fn transfer(&self, name: &str, request: &Request<'_>, largest: u64, file: &mut std::fs::File) -> Result<Url> {
        self.client.check_online(name)?;
        let (mut failures, mut furthest, mut time_limit) = (0, 0, FIRST_TIME_LIMIT);
        loop {
            let outcome = self.attempt(name, request, largest, time_limit, file);
            self.observer.ended(name);
            let cause = match outcome {
                Ok(url) => return Ok(url),
                Err(Setback::Final(error)) => return Err(error),
                Err(Setback::Passing(cause)) => cause,
            };
            let reached = file.stream_position()?;
            failures = if reached > furthest { 1 } else { failures + 1 };
            (furthest, time_limit) = (furthest.max(reached), time_limit.saturating_mul(2).min(FIRST_TIME_LIMIT * 256));
            if failures == MOST_ATTEMPTS {
                let message = format!("cannot download {name} from {}: {cause}", host_of(&request.url));
                let hint = format!(
                    "check the network and try again, or name another server under `[mirrors]` in {USER_SETTINGS}"
                );
                return Err(Fault::Machine.error(message, hint));
            }
            std::thread::sleep(FIRST_PAUSE * 2u32.pow(failures - 1));
        }
    }

    /// Goes on from where `file` ends, if the server can.
    fn attempt(
        &self,
        name: &str,
        request: &Request<'_>,
        largest: u64,
        time_limit: Duration,
        file: &mut std::fs::File,
    ) -> Result<Url, Setback> {
        let Request { url, accept, authorise } = request;
        let missing = |place: &str| Fault::Missing.error(format!("{place} has no {name}"), "check the URL");
        if url.scheme() == "file" {
            let opened = url.to_file_path().ok().and_then(|path| std::fs::File::open(path).ok());
            self.copy(name, opened.ok_or_else(|| missing("this machine"))?, None, largest, file)?;
            return Ok(url.clone());
        }
        let (have, mut call) =
            (file.stream_position()?, self.client.agent().get(url.as_str()).header("Accept", *accept));
        let own = || Ok(self.client.credentials_for(url).map(crate::Credentials::header));
        if let Some(authorization) = authorise.map_or_else(own, |authorise| authorise())? {
            call = call.header("Authorization", authorization);
        }
        if have > 0 {
            call = call.header("Range", format!("bytes={have}-"));
        }
        let call = call.config().timeout_recv_body(Some(time_limit)).build();
        let response = call.call().map_err(|error| Setback::Passing(error.to_string()))?;
        let (status, host) = (response.status(), host_of(url));
        let range = response.headers().get("Content-Range").and_then(|range| range.to_str().ok()).unwrap_or_default();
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
            401 | 403 => {
                let hint = format!("check its name, or {}", self.client.login_hint(url));
                return Err(Fault::Machine.error(format!("{host} refuses {name}: {status}"), hint).into());
            }
            _ => return Err(Setback::Passing(format!("the server says {status}"))),
        }
        let found_at = Url::parse(&response.get_uri().to_string()).unwrap_or_else(|_| url.clone());
        let total = response.body().content_length().map(|length| length.saturating_add(start));
        self.copy(name, response.into_body().into_reader(), total, largest, file).map(|()| found_at)
    }

    fn copy(
        &self,
        name: &str,
        mut body: impl Read,
        total: Option<u64>,
        largest: u64,
        file: &mut std::fs::File,
    ) -> Result<(), Setback> {
        let (mut done, mut buffer, mut reported) = (file.stream_position()?, vec![0; 1 << 16], Instant::now());
        self.observer.progress(name, done, total);
        loop {
            if self.observer.wants_to_stop() {
                return Err(Fault::Stopped.error("interrupted", "").into());
            } else if total.unwrap_or(done) > largest {
                return Err(Fault::Content
                    .error(format!("{name} is larger than {} MiB", largest >> 20), "check the URL")
                    .into());
            }
            let length = match body.read(&mut buffer) {
                Ok(0) => return Ok(()),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                length => length
                    .map_err(|error| Setback::Passing(format!("it was cut short after {done} bytes ({error})")))?,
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

/// Tries each place in turn. If all fail, the first that had more to say than "not found" is heard.
pub(crate) fn first_success<P, T>(places: impl IntoIterator<Item = P>, attempt: impl Fn(P) -> Result<T>) -> Result<T> {
    let mut errors = Vec::new();
    for place in places {
        match attempt(place) {
            Err(error @ Error::Other { .. }) if !error.is(Fault::Stopped) => errors.push(error),
            outcome => return outcome,
        }
    }
    let error = errors.into_iter().min_by_key(|error| error.is(Fault::Missing));
    Err(error.unwrap_or_else(|| Fault::Request.error("there is no URL to download from", "name at least one")))
}
