//! Pulls from a registry, by the OCI distribution specification, with Docker's token authentication.

use std::time::{Duration, Instant};

use forge_cache::Digest;
use parking_lot::Mutex;
use serde::Deserialize;
use ureq::Body;
use ureq::http::Response;
use url::Url;

use super::credentials;
use crate::download::{Request, below, parse_url};
use crate::logins::is_this_machine;
use crate::settings::USER_SETTINGS;
use crate::source::{is_hex, split_registry};
use crate::{Credentials, Error, Fault, FetchContext, File, Result, request_log};

const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

/// A token is good for at least 60 seconds.
const TOKEN_LIFETIME: Duration = Duration::from_secs(45);

pub(super) struct Registry<'a> {
    context: &'a FetchContext<'a>,
    image: &'a str,
    host: Option<&'a str>,
    repository: String,
    /// A tag, or `sha256:...`.
    reference: &'a str,
    authorization: Mutex<Option<(Instant, Option<String>)>>,
}

#[derive(Deserialize)]
struct Token {
    token: Option<String>,
    access_token: Option<String>,
}

impl<'a> Registry<'a> {
    pub fn of(context: &'a FetchContext<'a>, image: &'a str) -> Result<Self> {
        let (host, name) = split_registry(image);
        let (name, digest) = name.split_once('@').map_or((name, None), |(name, digest)| (name, Some(digest)));
        let (repository, tag) = name.split_once(':').unwrap_or((name, "latest"));
        let is_word = |word: &str| {
            word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && word.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
        };
        let is_digest = |digest: &str| digest.strip_prefix("sha256:").is_some_and(|hash| is_hex(hash, 64));
        if !repository.split('/').chain([tag]).all(is_word)
            || !digest.is_none_or(is_digest)
            || host.is_some_and(|host| host.starts_with('.'))
        {
            let hint = "it is `REGISTRY/NAME:TAG`, `REGISTRY/NAME@sha256:HASH`, or a file or folder that exists";
            return Err(Fault::Request.error(format!("`{image}` is not the name of an image"), hint));
        }
        let namespace = if host.is_none() && !repository.contains('/') { "library/" } else { "" };
        let (repository, reference) = (format!("{namespace}{repository}"), digest.unwrap_or(tag));
        Ok(Self { context, image, host, repository, reference, authorization: Mutex::default() })
    }

    pub fn reference(&self) -> &str {
        self.reference
    }

    pub fn manifest(&self, reference: &str) -> Result<Vec<u8>> {
        let url = below(&self.base()?, &format!("v2/{}/manifests/{reference}", self.repository));
        let request = Request { url, accept: MANIFEST_TYPES, authorise: Some(&|| self.authorization()) };
        let unknown =
            || Fault::Request.error(format!("the registry has no image {}", self.image), "check its name and tag");
        let page = self.context.page(self.image, &request);
        let (json, _) = page.map_err(|error| error.if_missing(|| self.no_registry().unwrap_or_else(unknown)))?;
        if json.trim_ascii_start().starts_with(b"{") { Ok(json) } else { self.no_registry().map_or(Ok(json), Err) }
    }

    pub fn blob(&self, file: &File) -> Result<Digest> {
        let (file, authorise) =
            (File { name: format!("{} of {}", file.name, self.repository), ..file.clone() }, || self.authorization());
        let locate = || {
            let url = below(&self.base()?, &format!("v2/{}/blobs/sha256:{}", self.repository, file.sha256));
            Ok(vec![Request { authorise: Some(&authorise), ..url.into() }])
        };
        let gone = || {
            Fault::Request.error(
                format!("forge.lock pins {}, which the registry no longer has", file.name),
                self.context.update_hint(),
            )
        };
        self.context.pinned(&file, locate).map_err(|error| {
            let may_be_a_web_site = error.is(Fault::Missing) || error.is(Fault::Content);
            may_be_a_web_site.then(|| self.no_registry()).flatten().unwrap_or_else(|| error.if_missing(gone))
        })
    }

    /// Requests the root of the API, whose answer shows whether `base` is a registry and how to log in to it.
    fn probe(&self, base: &Url) -> Result<Response<Body>, ureq::Error> {
        let url = below(base, "v2/");
        request_log::http(&url, "the registry's API", || self.context.client.agent().get(url.as_str()).call())
    }

    /// The cause of a failure, if the host is a web site. Docker knows some registries by such a host's name.
    fn no_registry(&self) -> Option<Error> {
        let base = self.base().ok()?;
        let answer = self.probe(&base).ok()?;
        let is_page = answer.status().is_success() && answer.body().mime_type() == Some("text/html");
        let says_so = answer.headers().contains_key("Docker-Distribution-API-Version");
        ((is_page || answer.status() == 404) && !says_so).then(|| {
            let host = crate::context::host_of(&base);
            let message = format!("cannot pull {}: {host} does not speak the registry API", self.image);
            let setting = format!("`oci` under `[mirrors]` in {USER_SETTINGS}");
            let hint = match self.host {
                Some(_) => format!("name the host of the registry's API, or name no host and put its URL in {setting}"),
                None => format!("put the URL of the registry's API, without `/v2`, in {setting}"),
            };
            Fault::Request.error(message, hint)
        })
    }

    fn base(&self) -> Result<Url> {
        let Some(host) = self.host else {
            let mirror = self.context.client.mirrors.oci.as_ref().ok_or_else(|| {
                let hint = format!(
                    "put the registry in front of its name, or set `oci = \"URL\"` under `[mirrors]` in {USER_SETTINGS}"
                );
                Fault::Machine.error(format!("`{}` is no file, and no default registry is set up", self.image), hint)
            })?;
            return parse_url(mirror, "the default registry");
        };
        let mut url = parse_url(&format!("https://{host}"), "the registry")?;
        // Like Docker, forge expects no TLS of a registry there.
        if is_this_machine(&url) {
            url.set_scheme("http").ok();
        }
        Ok(url)
    }

    fn authorization(&self) -> Result<Option<String>> {
        let mut known = self.authorization.lock();
        if let Some((_, header)) = known.as_ref().filter(|(since, _)| since.elapsed() < TOKEN_LIFETIME) {
            return Ok(header.clone());
        }
        let base = self.base()?;
        // If the registry cannot be reached, the request itself will say so.
        let Ok(answer) = self.probe(&base) else { return Ok(None) };
        let challenge = answer.headers().get("WWW-Authenticate").and_then(|header| header.to_str().ok());
        let header = challenge.map(|challenge| self.answer(challenge, &base)).transpose()?.flatten();
        *known = (!answer.status().is_server_error()).then(|| (Instant::now(), header.clone()));
        Ok(header)
    }

    fn answer(&self, challenge: &str, base: &Url) -> Result<Option<String>> {
        let client = self.context.client;
        let own = client.credentials_for(base);
        let mut credentials = own.map(Credentials::header);
        if credentials.is_none() && client.may_send_login(base) {
            credentials = credentials::from_docker(crate::context::host_of(base));
        }
        let challenges = http_auth::parse_challenges(challenge).unwrap_or_default();
        let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("Bearer"));
        let Some(bearer) = bearer.filter(|_| !matches!(own, Some(Credentials::Token { .. }))) else {
            return Ok(credentials);
        };
        let parameter = |name: &str| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let mut url = parse_url(&parameter("realm").unwrap_or_default(), "the registry's token service")?;
        if url.scheme() == "file" || (url.scheme() == "http" && base.scheme() == "https") {
            return Err(Fault::Content
                .error(format!("the registry of {} asks for a login without TLS", self.image), "check the registry"));
        }
        // The registry chooses its token service, which may be on another host.
        let refuser = if client.may_send_login(&url) { base.clone() } else { url.clone() };
        let credentials = credentials.filter(|_| client.may_send_login(&url));
        let scope = ("scope", format!("repository:{}:pull", self.repository));
        url.query_pairs_mut()
            .extend_pairs(parameter("service").map(|service| ("service", service)).into_iter().chain([scope]));
        let request = Request { authorise: Some(&|| Ok(credentials.clone())), ..url.into() };
        let (json, _) =
            self.context.page(&format!("a token for {}", self.image), &request).map_err(|error| match error {
                Error::Other { fault: Fault::Machine, message, .. } => {
                    Fault::Machine.error(message, format!("run `docker login`, or {}", client.login_hint(&refuser)))
                }
                other => other,
            })?;
        let token = serde_json::from_slice::<Token>(&json).ok().and_then(|answer| answer.token.or(answer.access_token));
        Ok(token.map(|token| Credentials::Token { token }.header()))
    }
}
