//! An S3 bucket, for a remote cache or for the data behind DVC's pointers.

use std::sync::Arc;
use std::time::Duration;

use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::client::{HttpClient, HttpConnector};
use object_store::path::Path;
use object_store::signer::Signer;
use object_store::{ClientOptions, RetryConfig};
use tokio::runtime::Runtime;
use url::Url;

use crate::aws::{AwsSettings, KeySource};
use crate::{Proxy, http_client, root_cause};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);
/// For how long a signed URL can start a download, or resume one.
const LIFETIME_OF_A_URL: Duration = Duration::from_secs(6 * 3600);

#[derive(Clone, Default)]
pub struct BucketOptions {
    /// Whether the keys may be those of the cloud machine that forge runs on.
    pub uses_instance_role: bool,
    /// In PEM: a certificate authority to trust beside the machine's.
    pub authority: Option<Vec<u8>>,
}

pub struct Bucket {
    /// It makes one attempt at each request, with no time limit.
    pub client: AmazonS3,
    /// Where anyone can ask for its objects, which works if it is public.
    public_url: Url,
    /// Without keys, for the reason in the error, its requests are anonymous.
    keys: Result<Arc<KeySource>, String>,
}

impl Bucket {
    pub async fn open(name: &str, options: &BucketOptions) -> Result<Self, String> {
        // The name may come from a checkout, and goes into a URL, where it must not lead to another server.
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
        if !is_plain || !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
            return Err("the name of a bucket is letters, digits, `.`, `_` and `-`".into());
        }
        let AwsSettings { region, endpoint, keys } = AwsSettings::load(options.uses_instance_role).await?;
        let public_url = match &endpoint {
            Some(server) => format!("{}/{name}", server.trim_end_matches('/')),
            // Amazon's certificate covers only one level of names.
            None if name.contains('.') => format!("https://s3.{region}.amazonaws.com/{name}"),
            None => format!("https://{name}.s3.amazonaws.com"),
        };
        let public_url = Url::parse(&public_url).map_err(|error| format!("AWS_ENDPOINT_URL is no URL: {error}"))?;
        Proxy::for_server(&public_url)?;

        let mut builder = AmazonS3Builder::new()
            .with_http_connector(Connector::new(options).map_err(|error| root_cause(&error))?)
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_bucket_name(name)
            .with_region(region);
        if let Some(endpoint) = endpoint {
            builder = builder.with_endpoint(endpoint);
        }
        builder = match &keys {
            Ok(keys) => builder.with_credentials(keys.clone()),
            // With no keys at all, the library would ask a cloud's metadata address for some.
            Err(_) => builder.with_access_key_id("none").with_secret_access_key("none").with_skip_signature(true),
        };
        Ok(Self { client: builder.build().map_err(|error| root_cause(&error))?, public_url, keys })
    }

    /// Says where the keys of a refused request came from, or how to supply some.
    pub fn login_hint(&self) -> String {
        match &self.keys {
            Ok(keys) => format!("the keys were from {}; check that, and AWS_REGION", keys.name),
            Err(why) => why.clone(),
        }
    }

    /// The texts that must not be shown, should the server repeat them.
    pub fn secrets(&self) -> Vec<String> {
        self.keys.as_ref().map(|keys| keys.secrets()).unwrap_or_default()
    }
}

/// Gives the URLs of a bucket's objects, for a client that knows only HTTP.
pub struct ObjectUrls {
    pub bucket: Bucket,
    runtime: Runtime,
}

impl ObjectUrls {
    pub fn open(name: &str, options: &BucketOptions) -> Result<Self, String> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(|error| error.to_string())?;
        Ok(Self { bucket: runtime.block_on(Bucket::open(name, options))?, runtime })
    }

    /// The URLs to try for the object at `path`. A signed one is a secret. The public one comes too, since keys that are
    /// meant for another server must not keep a user from a public bucket.
    pub fn of(&self, path: &str) -> Result<Vec<Url>, String> {
        let path = Path::parse(path).map_err(|error| error.to_string())?;
        let mut urls = Vec::new();
        if self.bucket.keys.is_ok() {
            let signed =
                self.runtime.block_on(self.bucket.client.signed_url(http::Method::GET, &path, LIFETIME_OF_A_URL));
            urls.push(signed.map_err(|error| root_cause(&error))?);
        }
        let mut public = self.bucket.public_url.clone();
        if let Ok(mut segments) = public.path_segments_mut() {
            segments.pop_if_empty().extend(path.parts());
        }
        urls.push(public);
        Ok(urls)
    }
}

/// Has the S3 library use forge's own client, and so the same proxies.
#[derive(Debug)]
struct Connector(reqwest::Client);

impl Connector {
    fn new(options: &BucketOptions) -> reqwest::Result<Self> {
        // A redirect would take the session token along to another host.
        let mut client = http_client().connect_timeout(CONNECT_TIMEOUT).redirect(reqwest::redirect::Policy::none());
        if let Some(pem) = &options.authority {
            client = client.tls_certs_merge(reqwest::Certificate::from_pem_bundle(pem)?);
        }
        client.http1_only().build().map(Self)
    }
}

impl HttpConnector for Connector {
    fn connect(&self, _: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(self.0.clone()))
    }
}
