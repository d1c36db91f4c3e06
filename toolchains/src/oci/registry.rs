//! Logs in to a registry and pulls from it, by the OCI distribution specification, with Docker's token authentication.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use forge_cache::Digest;
use forge_network::{Credentials, Login};
use http_auth::ChallengeRef;
use oci_spec::distribution::Reference;
use parking_lot::Mutex;
use reqwest::blocking::Response;
use reqwest::header::{CONTENT_TYPE, WWW_AUTHENTICATE};
use serde::Deserialize;
use url::{Url, form_urlencoded};

use super::credentials::{self, DockerLogin};
use crate::context::host_of;
use crate::download::{Request, below, parse_url};
use crate::http::Call;
use crate::settings::USER_SETTINGS;
use crate::source::{is_hex, split_registry};
use crate::{Error, Fault, FetchContext, File, Result};

/// An image whose name has no registry. The library gives it Docker Hub's domain, and knows the host of its API.
static DOCKER_HUB: LazyLock<Reference> = LazyLock::new(|| "image".parse().expect("the name is valid"));

pub(super) const MANIFEST_TYPES: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

/// A token is good for at least 60 seconds.
const TOKEN_LIFETIME: Duration = Duration::from_secs(45);

pub(super) struct Registry<'a> {
    context: &'a FetchContext<'a>,
    image: &'a str,
    /// `None` for Docker Hub.
    pub host: Option<&'a str>,
    pub repository: String,
    /// What to ask a token service for, in its own words. Empty if forge only pulls.
    pub scopes_of_a_push: Vec<String>,
    /// A tag, or `sha256:...`.
    reference: &'a str,
    authorization: Mutex<Option<(Instant, Credentials)>>,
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
            // This was meant as a file, and Docker Hub need not hear of it.
            || [".tar", ".tar.gz", ".tgz", ".tar.zst"].iter().any(|ending| image.ends_with(ending))
        {
            let hint = "it is `REGISTRY/NAME:TAG`, `REGISTRY/NAME@sha256:HASH`, or a file or folder that exists";
            return Err(Fault::Request.error(format!("`{image}` is not the name of an image"), hint));
        }
        let host = host.filter(|host| !is_docker_hub(host));
        let namespace = if host.is_none() && !repository.contains('/') { "library/" } else { "" };
        let (repository, reference) = (format!("{namespace}{repository}"), digest.unwrap_or(tag));
        Ok(Self {
            context,
            image,
            host,
            repository,
            scopes_of_a_push: Vec::new(),
            reference,
            authorization: Mutex::default(),
        })
    }

    pub fn reference(&self) -> &str {
        self.reference
    }

    pub fn manifest(&self, reference: &str) -> Result<Vec<u8>> {
        let url = below(&self.base()?, &format!("v2/{}/manifests/{reference}", self.repository));
        let request = Request { accept: MANIFEST_TYPES, authorise: Some(&|| self.authorization()), ..url.into() };
        let unknown =
            || Fault::Request.error(format!("the registry has no image {}", self.image), "check its name and tag");
        let page = self.context.page(self.image, &request);
        let (json, _) =
            page.map_err(|error| error.if_missing(|| self.error_if_no_registry().unwrap_or_else(unknown)))?;
        if json.trim_ascii_start().starts_with(b"{") {
            Ok(json)
        } else {
            self.error_if_no_registry().map_or(Ok(json), Err)
        }
    }

    pub fn pinned_manifest(&self, file: &File) -> Result<Digest> {
        self.pinned(file, "manifests", MANIFEST_TYPES)
    }

    pub fn blob(&self, file: &File) -> Result<Digest> {
        self.pinned(file, "blobs", "*/*")
    }

    fn pinned(&self, file: &File, endpoint: &str, accept: &'static str) -> Result<Digest> {
        let (file, authorise) =
            (File { name: format!("{} of {}", file.name, self.repository), ..file.clone() }, || self.authorization());
        let locate = || {
            let url = below(&self.base()?, &format!("v2/{}/{endpoint}/sha256:{}", self.repository, file.sha256));
            Ok(vec![Request { accept, authorise: Some(&authorise), ..url.into() }])
        };
        let gone = || {
            Fault::Request.error(
                format!("forge.lock pins {}, which the registry no longer has", file.name),
                self.context.update_hint(),
            )
        };
        self.context.pinned(&file, locate).map_err(|error| {
            let may_be_a_web_site = error.is(Fault::Missing) || error.is(Fault::Content);
            may_be_a_web_site.then(|| self.error_if_no_registry()).flatten().unwrap_or_else(|| error.if_missing(gone))
        })
    }

    /// Requests the root of the API, whose answer shows whether `base` is a registry and how to log in to it.
    fn probe(&self, base: &Url) -> Result<Response, String> {
        let mut credentials = self.context.client.credentials_for(base).cloned().unwrap_or_default();
        credentials.login = None;
        self.context.client.send("the registry's API", &below(base, "v2/"), Call { credentials, ..Call::default() })
    }

    /// The cause of a failure, if the host is a web site.
    fn error_if_no_registry(&self) -> Option<Error> {
        let base = self.base().ok()?;
        let answer = self.probe(&base).ok()?;
        let is_html = answer.headers().get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"text/html"));
        let is_page = answer.status().is_success() && is_html;
        let says_so = answer.headers().contains_key("Docker-Distribution-API-Version");
        ((is_page || answer.status() == 404) && !says_so).then(|| {
            let host = host_of(&base);
            let message = format!("cannot pull {}: {host} does not speak the registry API", self.image);
            let setting = format!("`oci` under `[mirrors]` in {USER_SETTINGS}");
            let hint = match self.host {
                Some(_) => format!("name the host of the registry's API, or name no host and put its URL in {setting}"),
                None => format!("put the URL of the registry's API, without `/v2`, in {setting}"),
            };
            Fault::Request.error(message, hint)
        })
    }

    pub fn base(&self) -> Result<Url> {
        let host = match (self.host, &self.context.client.site.mirrors.oci) {
            (Some(host), _) => host,
            // A mirror only serves pulls.
            (None, Some(mirror)) if self.scopes_of_a_push.is_empty() => {
                return parse_url(mirror, "`oci` under `[mirrors]`");
            }
            (None, _) => DOCKER_HUB.resolve_registry(),
        };
        let mut url = parse_url(&format!("https://{host}"), "the registry")?;
        // Like Docker, forge expects no TLS of a registry there.
        if forge_network::is_this_machine(&url) {
            url.set_scheme("http").ok();
        }
        Ok(url)
    }

    pub fn authorization(&self) -> Result<Credentials> {
        let mut known = self.authorization.lock();
        if let Some((_, credentials)) = known.as_ref().filter(|(since, _)| since.elapsed() < TOKEN_LIFETIME) {
            return Ok(credentials.clone());
        }
        let base = self.base()?;
        let own = self.context.client.credentials_for(&base).cloned().unwrap_or_default();
        // If the registry cannot be reached, the request itself will say so.
        let Ok(answer) = self.probe(&base) else { return Ok(own) };
        let login = match answer.headers().get(WWW_AUTHENTICATE).and_then(|header| header.to_str().ok()) {
            Some(challenge) => self.answer(challenge, &base, own.login.clone())?,
            // A registry that anyone may read can still want a login for a push.
            None if !self.scopes_of_a_push.is_empty() => self.answer("", &base, own.login.clone())?,
            None => None,
        };
        let mut credentials = own;
        credentials.login = login;
        *known = (!answer.status().is_server_error()).then(|| (Instant::now(), credentials.clone()));
        Ok(credentials)
    }

    /// What `docker login` has stored for the registry at `base`, if that may be sent there.
    fn dockers_login(&self, base: &Url) -> Option<DockerLogin> {
        if !self.context.client.may_send_login(base) {
            return None;
        }
        let host = host_of(base);
        if is_docker_hub(host) {
            credentials::from_docker(&format!("https://{}/v1/", DOCKER_HUB.resolve_registry()))
        } else {
            credentials::from_docker(host)
        }
    }

    /// The login that meets the registry's `challenge`. `own` is that of the user's settings.
    fn answer(&self, challenge: &str, base: &Url, own: Option<Login>) -> Result<Option<Login>> {
        let stored = own.map(DockerLogin::Plain).or_else(|| self.dockers_login(base));
        let challenges = http_auth::parse_challenges(challenge).unwrap_or_default();
        let bearer = challenges.iter().find(|challenge| challenge.scheme.eq_ignore_ascii_case("Bearer"));
        match (bearer, stored) {
            (_, Some(DockerLogin::Plain(token @ Login::Token(_)))) => Ok(Some(token)),
            (Some(bearer), stored) => self.ask_token_service(bearer, base, stored),
            (None, Some(DockerLogin::Plain(login))) => Ok(Some(login)),
            (None, _) => Ok(None),
        }
    }

    fn ask_token_service(
        &self,
        bearer: &ChallengeRef<'_>,
        base: &Url,
        stored: Option<DockerLogin>,
    ) -> Result<Option<Login>> {
        let client = self.context.client;
        let parameter = |name: &str| {
            bearer.params.iter().find(|(key, _)| key.eq_ignore_ascii_case(name)).map(|(_, value)| value.to_unescaped())
        };
        let url = parse_url(&parameter("realm").unwrap_or_default(), "the registry's token service")?;
        if url.scheme() == "file" || (url.scheme() == "http" && base.scheme() == "https") {
            return Err(Fault::Content
                .error(format!("the registry of {} asks for a login without TLS", self.image), "check the registry"));
        }
        // The registry chooses its token service, which may be on another host.
        let may_log_in = client.may_send_login(&url);
        let refuser = if may_log_in { base } else { &url };
        let mut fields = Vec::from_iter(parameter("service").map(|service| ("service", service)));
        let mut scopes = self.scopes_of_a_push.clone();
        if scopes.is_empty() {
            scopes.push(format!("repository:{}:pull", self.repository));
        }

        // A registry must not get a token in return for the user's login to another one, by naming that as its service.
        let of_the_registry = client.credentials_for(base).filter(|_| url.origin() == base.origin());
        let mut credentials = of_the_registry.cloned().unwrap_or_default();
        credentials.login = None;
        let mut request = Request::from(url.clone());
        let methods = match stored.filter(|_| may_log_in) {
            Some(DockerLogin::IdentityToken(token)) => {
                fields.push(("scope", scopes.join(" ")));
                let mut form = form_urlencoded::Serializer::new(String::new());
                form.extend_pairs([("grant_type", "refresh_token"), ("refresh_token", &token), ("client_id", "forge")]);
                request.post = Some(("application/x-www-form-urlencoded", form.extend_pairs(fields).finish()));
                "Docker's identity token".to_owned()
            }
            other => {
                if let Some(DockerLogin::Plain(login)) = other {
                    credentials.login = Some(login);
                }
                fields.extend(scopes.into_iter().map(|scope| ("scope", scope)));
                request.url.query_pairs_mut().extend_pairs(fields);
                credentials.methods()
            }
        };
        request.login_hint =
            Some(format!("forge sent {methods}; run `docker login`, or {}", client.login_hint(refuser)));
        let authorise = || Ok(credentials.clone());
        request.authorise = Some(&authorise);
        let (json, _) = self.context.page(&format!("a token for {}", self.image), &request)?;
        let token = serde_json::from_slice::<Token>(&json).ok().and_then(|answer| answer.token.or(answer.access_token));
        Ok(token.map(Login::Token))
    }
}

/// Docker Hub goes by its domain, and by several hosts in that.
fn is_docker_hub(host: &str) -> bool {
    host.strip_suffix(DOCKER_HUB.registry()).is_some_and(|start| matches!(start, "" | "index." | "registry-1."))
}
