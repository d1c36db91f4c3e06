//! Pushes an image to a registry, by the OCI distribution specification.
//!
//! Layers go first, then the manifest under its digest, and the tags last. So a push that breaks off moves no tag.

use std::time::Duration;

use reqwest::blocking::Response;
use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderValue, LOCATION};
use reqwest::{Method, StatusCode};
use serde_json::Value;
use url::Url;

use super::packed::{PackedImage, Part};
use super::registry::{MANIFEST_TYPES, Registry};
use crate::context::host_of;
use crate::download::below;
use crate::http::{Body, Call, LONGEST_SILENCE};
use crate::source::split_registry;
use crate::{Error, Fault, FetchContext, Result};

const MOST_ATTEMPTS: u32 = 3;
const PAUSE: Duration = Duration::from_millis(500);
/// In bytes a second. An upload that is slower is given up.
const SLOWEST_UPLOAD: u64 = 50_000;
const LONGEST_TAG: usize = 128;
const TRY_AGAIN: &str = "run it again, which sends only what the registry still lacks";

/// Fails unless a registry could have that repository and those tags.
pub fn check_destination(repository: &str, tags: &[String]) -> Result<()> {
    let is_name = |name: &str| {
        name.starts_with(|c: char| c.is_ascii_alphanumeric())
            && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'.' | b'_' | b'-'))
    };
    let (registry, names) = split_registry(repository);
    let is_host = |host: &str| url::Url::parse(&format!("https://{host}")).is_ok();
    if !registry.is_none_or(is_host) || !names.split('/').all(is_name) {
        let hint = "write `REGISTRY/NAME` in lower case, and put its tags in `tags`";
        return Err(Fault::Request.error(format!("`{repository}` is not the name of a repository"), hint));
    }
    let is_tag = |tag: &str| {
        (1..=LONGEST_TAG).contains(&tag.len())
            && !tag.starts_with(['.', '-'])
            && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
    };
    match tags.iter().find(|tag| !is_tag(tag)) {
        Some(tag) => Err(Fault::Request.error(
            format!("`{tag}` cannot be the tag of an image"),
            format!("a tag has up to {LONGEST_TAG} letters, digits, `_`, `.` and `-`, and starts with neither of the last two"),
        )),
        None => Ok(()),
    }
}

impl FetchContext<'_> {
    /// Gives `image` these tags in `repository`, and returns its digest.
    pub fn push(&self, image: &PackedImage, repository: &str, tags: &[String]) -> Result<String> {
        if self.client.check_online(repository).is_err() {
            return Err(
                Fault::Request.error(format!("cannot push to {repository}: forge is offline"), "leave out `--offline`")
            );
        }
        let mut registry = Registry::of(self, repository)?;
        let origin = image.pulled_as.as_ref().and_then(|name| Registry::of(self, name).ok());
        let origin = origin.filter(|origin| origin.host == registry.host).map(|origin| origin.repository);
        registry.scopes_of_a_push.push(format!("repository:{}:pull,push", registry.repository));
        registry.scopes_of_a_push.extend(origin.iter().map(|origin| format!("repository:{origin}:pull")));
        let push = Push { context: self, base: registry.base()?, registry, origin };

        let tagged = match &image.index {
            Some(index) if push.has("manifests", index)? => index,
            Some(_) => {
                self.observer.warn(format!(
                    "{repository} gets only this machine's architecture of the image, as from `docker push`"
                ));
                &image.manifest
            }
            None => &image.manifest,
        };
        let digest = tagged.digest();
        if !push.has("manifests", tagged)? {
            let mut parts = Vec::from_iter(image.layers.iter().chain([&image.config]));
            parts.sort_by_key(|part| &part.sha256);
            parts.dedup_by_key(|part| &part.sha256);
            let sent = self.in_parallel(&parts, |part| push.provide(part))?;
            let count =
                parts.iter().zip(sent).filter(|(part, was_sent)| *was_sent && part.blob != image.config.blob).count();
            self.observer.note(format!("sent {count} of {} layers", image.layers.len()));
            push.put_manifest(&image.manifest, &digest, "the image")?;
        }
        for tag in tags {
            push.put_manifest(tagged, tag, &format!("the tag `{tag}`"))?;
            self.observer.note(format!("tagged {repository}:{tag}"));
        }
        Ok(digest)
    }
}

struct Push<'a> {
    context: &'a FetchContext<'a>,
    registry: Registry<'a>,
    base: Url,
    /// Another repository of the registry, which is likely to have some of the layers.
    origin: Option<String>,
}

impl Push<'_> {
    fn url(&self, path: &str) -> Url {
        below(&self.base, &format!("v2/{}/{path}", self.registry.repository))
    }

    fn has(&self, endpoint: &str, part: &Part) -> Result<bool> {
        let url = self.url(&format!("{endpoint}/{}", part.digest()));
        self.with_retries(|| {
            let mut call = Call { method: Method::HEAD, ..Call::default() };
            call.headers.insert(ACCEPT, HeaderValue::from_static(MANIFEST_TYPES));
            let response = self.send(&url, call)?;
            // A refusal is left for the upload to meet, whose answer has the reason in it.
            if response.status().is_client_error() {
                Ok(false)
            } else {
                self.accepted(response, "the image").map(|_| true)
            }
        })
    }

    /// Makes sure that the repository has `part`, and says whether it had to be sent.
    fn provide(&self, part: &Part) -> Result<bool> {
        if self.has("blobs", part)? {
            return Ok(false);
        }
        let what = format!("the file {:.19} of the image", part.digest());
        self.with_retries(|| {
            let mut start = self.url("blobs/uploads/");
            if let Some(origin) = &self.origin {
                start.query_pairs_mut().append_pair("mount", &part.digest()).append_pair("from", origin);
            }
            let call = Call { method: Method::POST, body: Some(Body::Text(String::new())), ..Call::default() };
            let started = self.accepted(self.send(&start, call)?, &what)?;
            if started.status() == StatusCode::CREATED {
                return Ok(false);
            }
            let location =
                started.headers().get(LOCATION).and_then(|location| start.join(location.to_str().ok()?).ok());
            let mut location = location.ok_or_else(|| self.no_registry())?;
            location.query_pairs_mut().append_pair("digest", &part.digest());
            self.put(&location, part, "application/octet-stream", &what).map(|()| true)
        })
    }

    fn put_manifest(&self, manifest: &Part, reference: &str, what: &str) -> Result<()> {
        self.with_retries(|| {
            self.put(&self.url(&format!("manifests/{reference}")), manifest, &manifest.media_type, what)
        })
    }

    fn put(&self, url: &Url, part: &Part, content_type: &str, what: &str) -> Result<()> {
        let mut call = Call {
            method: Method::PUT,
            body: Some(Body::File(self.context.store.open_blob(&part.blob)?)),
            timeout: Some(LONGEST_SILENCE + Duration::from_secs(part.blob.size / SLOWEST_UPLOAD)),
            ..Call::default()
        };
        call.headers.insert(CONTENT_TYPE, HeaderValue::from_str(content_type).map_err(std::io::Error::other)?);
        // A web site that says yes to everything must not pass for a registry that has taken the image.
        if self.accepted(self.send(url, call)?, what)?.status() == StatusCode::CREATED {
            Ok(())
        } else {
            Err(self.no_registry())
        }
    }

    fn send(&self, url: &Url, mut call: Call) -> Result<Response> {
        // A registry may have uploads sent to a store elsewhere, which must not get the login.
        if url.origin() == self.base.origin() {
            call.credentials = self.registry.authorization()?;
        }
        let sent = self.context.client.send("an image", url, call);
        sent.map_err(|why| Fault::Machine.error(format!("cannot push to {}: {why}", host_of(url)), TRY_AGAIN))
    }

    /// Fails unless `response` is a success.
    fn accepted(&self, response: Response, what: &str) -> Result<Response> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let answer: Value = serde_json::from_reader(response).unwrap_or_default();
        let mut message = format!("{} refuses {what} for {}: {status}", host_of(&self.base), self.registry.repository);
        if let Some(reason) = answer["errors"][0]["message"].as_str() {
            message += &format!(", {:.300}", reason.escape_debug().to_string());
        }
        Err(match status {
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                let sent = self.registry.authorization()?.methods();
                let own_login = self.context.client.login_hint(&self.base);
                Fault::Request.error(
                    message,
                    format!("forge sent {sent}; run `docker login` as one who may push, or {own_login}"),
                )
            }
            _ if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS => {
                Fault::Machine.error(message, TRY_AGAIN)
            }
            _ => Fault::Request
                .error(message, "check `repository`, and that the registry takes pushes and lets that tag move"),
        })
    }

    fn no_registry(&self) -> Error {
        Fault::Request.error(format!("{} does not speak the registry API", host_of(&self.base)), "check `repository`")
    }

    fn with_retries<T>(&self, work: impl Fn() -> Result<T>) -> Result<T> {
        let mut attempts = 0;
        loop {
            if self.context.observer.wants_to_stop() {
                return Err(Fault::Stopped.error("interrupted", ""));
            }
            attempts += 1;
            match work() {
                Err(error) if error.is(Fault::Machine) && attempts < MOST_ATTEMPTS => {
                    std::thread::sleep(PAUSE * attempts)
                }
                outcome => return outcome,
            }
        }
    }
}
