//! Finds the keys, the region and the server for S3 as AWS's own tools do, through AWS's own library.
//!
//! All of it comes from forge's environment and the user's `~/.aws`, so a checkout has no say in where keys go.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_config::ecs::EcsCredentialsProvider;
use aws_config::environment::{EnvironmentVariableCredentialsProvider, EnvironmentVariableRegionProvider};
use aws_config::imds::credentials::ImdsCredentialsProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::profile::{ProfileFileCredentialsProvider, ProfileFileRegionProvider};
use aws_config::provider_config::ProviderConfig;
use aws_config::web_identity_token::WebIdentityTokenCredentialsProvider;
use aws_config::{BehaviorVersion, Region};
use aws_credential_types::Credentials as Keys;
use aws_credential_types::provider::error::CredentialsError;
use aws_credential_types::provider::{ProvideCredentials, SharedCredentialsProvider};
use aws_smithy_runtime_api::client::http::{HttpConnector, HttpConnectorFuture, SharedHttpConnector, http_client_fn};
use aws_smithy_runtime_api::client::orchestrator::{HttpRequest, HttpResponse};
use aws_smithy_runtime_api::client::result::ConnectorError;
use aws_smithy_types::body::SdkBody;
use aws_types::service_config::ServiceConfigKey;
use object_store::aws::AwsCredential;

use crate::{http_client, root_cause, variable};

const DEFAULT_REGION: &str = "us-east-1";
/// For one request to a service that hands out keys.
const TIMEOUT: Duration = Duration::from_secs(10);
/// Keys are replaced this long before they expire, so that no request meets their end.
const MARGIN: Duration = Duration::from_secs(300);

pub(crate) struct AwsSettings {
    pub region: String,
    /// The server, if it is not Amazon's.
    pub endpoint: Option<String>,
    /// The error says why there are none.
    pub keys: Result<Arc<KeySource>, String>,
}

/// The place that has given keys, and that is asked again when they expire.
#[derive(Debug)]
pub(crate) struct KeySource {
    /// For messages. It names the setting that the user would change.
    pub name: String,
    provider: SharedCredentialsProvider,
    /// All that it has given, the latest last.
    given: parking_lot::Mutex<Vec<Keys>>,
    /// Held while new keys are on their way, so that many requests cause one call.
    renewal: tokio::sync::Mutex<()>,
}

impl AwsSettings {
    /// The machine's metadata service is asked only with `uses_instance_role`, or if the environment turns it on.
    pub async fn load(uses_instance_role: bool) -> Result<Self, String> {
        let connector = Connector::new().map_err(|error| root_cause(&error))?;
        let http = http_client_fn(move |_, _| SharedHttpConnector::new(connector.clone()));
        // The library's own chains for the region and the keys each end with the metadata service.
        let regions = RegionProviderChain::first_try(EnvironmentVariableRegionProvider::new());
        let region = regions.or_else(ProfileFileRegionProvider::new()).region().await;
        let region = region.unwrap_or(Region::from_static(DEFAULT_REGION));
        let config = ProviderConfig::without_region().with_region(Some(region.clone())).with_http_client(http.clone());

        let loader = aws_config::defaults(BehaviorVersion::latest()).region(region.clone()).http_client(http);
        let shared = loader.no_credentials().load().await;
        let key = ServiceConfigKey::builder().service_id("S3").env("AWS_ENDPOINT_URL").profile("endpoint_url");
        let of_s3 = key.build().ok().and_then(|key| shared.service_config()?.load_config(key));
        let endpoint = of_s3.or(shared.endpoint_url().map(str::to_owned)).filter(|url| !url.is_empty());

        Ok(Self { region: region.to_string(), endpoint, keys: find_keys(&config, uses_instance_role).await })
    }
}

async fn find_keys(config: &ProviderConfig, uses_instance_role: bool) -> Result<Arc<KeySource>, String> {
    for (name, provider) in providers(config, uses_instance_role) {
        match provider.provide_credentials().await {
            Ok(keys) => {
                return Ok(Arc::new(KeySource {
                    name,
                    provider,
                    given: vec![keys].into(),
                    renewal: Default::default(),
                }));
            }
            Err(CredentialsError::CredentialsNotLoaded(_)) => {}
            Err(error) => return Err(failure(&name, &error)),
        }
    }
    Err("forge found no keys: set AWS_PROFILE, AWS_ACCESS_KEY_ID or a role's variables, or for this machine's role \
        `aws_instance_role = true` in ~/.config/forge/config.toml"
        .into())
}

/// The places that may have keys, each with its name, in the order of AWS's library.
fn providers(config: &ProviderConfig, uses_instance_role: bool) -> Vec<(String, SharedCredentialsProvider)> {
    fn named(name: &str, provider: impl ProvideCredentials + 'static) -> (String, SharedCredentialsProvider) {
        (name.to_owned(), SharedCredentialsProvider::new(provider))
    }
    let profile = format!("the AWS profile `{}`", variable("AWS_PROFILE").as_deref().unwrap_or("default"));
    let mut providers = vec![
        named("AWS_ACCESS_KEY_ID", EnvironmentVariableCredentialsProvider::new()),
        named(&profile, ProfileFileCredentialsProvider::builder().configure(config).build()),
        named(
            "the web identity of AWS_ROLE_ARN and AWS_WEB_IDENTITY_TOKEN_FILE",
            WebIdentityTokenCredentialsProvider::builder().configure(config).build(),
        ),
        named(
            "the container's role (AWS_CONTAINER_CREDENTIALS_*)",
            EcsCredentialsProvider::builder().configure(config).build(),
        ),
    ];
    if uses_instance_role || variable("AWS_EC2_METADATA_DISABLED").is_some_and(|it| it.eq_ignore_ascii_case("false")) {
        providers.push(named("the instance's role", ImdsCredentialsProvider::builder().configure(config).build()));
    }
    providers
}

fn failure(source: &str, error: &CredentialsError) -> String {
    let mut why = root_cause(error);
    // A service may repeat the token that it refuses.
    let token = variable("AWS_WEB_IDENTITY_TOKEN_FILE").and_then(|file| std::fs::read_to_string(file).ok());
    for secret in token.into_iter().chain(variable("AWS_CONTAINER_AUTHORIZATION_TOKEN")) {
        if !secret.trim().is_empty() {
            why = why.replace(secret.trim(), "(secret)");
        }
    }
    format!("cannot get keys from {source}: {why}")
}

impl KeySource {
    pub fn secrets(&self) -> Vec<String> {
        let mut secrets = Vec::new();
        for keys in self.given.lock().iter() {
            let parts = [Some(keys.access_key_id()), Some(keys.secret_access_key()), keys.session_token()];
            secrets.extend(parts.into_iter().flatten().map(str::to_owned));
        }
        secrets
    }

    async fn current(&self) -> Result<Keys, String> {
        let _renewal = self.renewal.lock().await;
        let latest = self.given.lock().last().cloned();
        if let Some(keys) = latest.filter(|keys| keys.expiry().is_none_or(|end| SystemTime::now() + MARGIN < end)) {
            return Ok(keys);
        }
        let keys = self.provider.provide_credentials().await.map_err(|error| failure(&self.name, &error))?;
        let mut given = self.given.lock();
        if given.last() != Some(&keys) {
            given.push(keys.clone());
        }
        Ok(keys)
    }
}

#[async_trait::async_trait]
impl object_store::CredentialProvider for KeySource {
    type Credential = AwsCredential;

    async fn get_credential(&self) -> object_store::Result<Arc<AwsCredential>> {
        let keys =
            self.current().await.map_err(|why| object_store::Error::Generic { store: "S3", source: why.into() })?;
        Ok(Arc::new(AwsCredential {
            key_id: keys.access_key_id().to_owned(),
            secret_key: keys.secret_access_key().to_owned(),
            token: keys.session_token().map(str::to_owned),
        }))
    }
}

/// Sends the requests of AWS's library with forge's own client, so that they use the same proxies.
#[derive(Clone, Debug)]
struct Connector {
    with_tls: reqwest::Client,
    /// The services of a container and of an instance have no TLS. They are local, and a proxy would see the keys.
    without_tls: reqwest::Client,
}

impl Connector {
    fn new() -> reqwest::Result<Self> {
        // A redirect would take a token along to another host.
        let builder = || http_client().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none());
        Ok(Self { with_tls: builder().build()?, without_tls: builder().no_proxy().build()? })
    }
}

impl HttpConnector for Connector {
    fn call(&self, request: HttpRequest) -> HttpConnectorFuture {
        let client = if request.uri().starts_with("https:") { &self.with_tls } else { &self.without_tls }.clone();
        let send = async move {
            let request = request.try_into_http1x()?.map(|body| body.bytes().unwrap_or_default().to_vec());
            let response = client.execute(request.try_into()?).await?;
            let mut answer = http::Response::builder().status(response.status());
            for (name, value) in response.headers() {
                answer = answer.header(name, value);
            }
            Ok(HttpResponse::try_from(answer.body(SdkBody::from(response.bytes().await?))?)?)
        };
        HttpConnectorFuture::new(async { send.await.map_err(ConnectorError::io) })
    }
}
