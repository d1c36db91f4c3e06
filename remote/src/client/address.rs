//! The address of a remote cache or a farm.

use std::fmt;
use std::str::FromStr;

use url::Url;

/// A `grpc://`, `grpcs://` or `s3://` URL. It cannot hold a user, a password or a query, so it is safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Url);

impl Address {
    pub fn is_s3(&self) -> bool {
        self.0.scheme() == "s3"
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.0.scheme() == "grpcs"
    }

    /// The URL of a gRPC server, as HTTP and its proxies know it.
    pub(crate) fn as_http(&self) -> Result<Url, String> {
        let scheme = if self.has_tls() { "https" } else { "http" };
        Url::parse(&format!("{scheme}://{}", self.host())).map_err(|error| error.to_string())
    }

    /// The host, with its port if the address has one. For S3 it is the bucket.
    pub fn host(&self) -> &str {
        &self.0[url::Position::BeforeHost..url::Position::AfterPort]
    }

    pub fn is_same_server(&self, other: &Self) -> bool {
        self.0.scheme() == other.0.scheme() && self.host() == other.host()
    }

    /// The instance name, or the prefix in the bucket.
    pub(crate) fn path(&self) -> &str {
        self.0.path().trim_matches('/')
    }

    /// Whether nobody on the network can read what is sent to this address: it has TLS, or is on this machine.
    pub fn is_private(&self) -> bool {
        self.as_http().is_ok_and(|url| forge_network::is_private(&url))
    }
}

impl FromStr for Address {
    type Err = String;

    /// An error never repeats the text, which may hold a password.
    fn from_str(text: &str) -> Result<Self, String> {
        let forms = "it is grpc://HOST:PORT, grpcs://HOST:PORT or s3://BUCKET/PREFIX";
        let url = Url::parse(text).map_err(|error| format!("{error}: {forms}"))?;
        if !url.username().is_empty() || url.password().is_some() {
            return Err("it cannot hold a user or a password: put the token in FORGE_REMOTE_TOKEN".into());
        }
        let is_plain = |text: &str| text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:[]".contains(c));
        let has_host = url.host_str().is_some_and(|host| !host.is_empty() && is_plain(host));
        match (url.scheme(), url.port()) {
            _ if !has_host || url.query().is_some() || url.fragment().is_some() => Err(forms.into()),
            _ if !is_plain(url.path()) => Err("its path is letters, digits, `.`, `_`, `-` and `/`".into()),
            ("s3", Some(_)) => Err("it names a bucket: put the server in AWS_ENDPOINT_URL".into()),
            ("grpc" | "grpcs" | "s3", _) => Ok(Self(url)),
            _ => Err(forms.into()),
        }
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.as_str().trim_end_matches('/'))
    }
}
