//! HTTP requests.

use std::io::{self, Read, Seek, Write};
use std::time::Duration;

use sha2::{Digest, Sha256};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, ResponseExt};
use url::Url;

use crate::{Error, Result};

const LARGEST_PAGE: u64 = 256 << 20;

pub struct Downloader {
    /// `None` when offline.
    agent: Option<Agent>,
}

impl Downloader {
    pub fn new(offline: bool) -> Self {
        let connect = || {
            // The machine's own roots, since a company's mirror is often signed by the company.
            let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
            let patience = Some(Duration::from_secs(60));
            let config = Agent::config_builder().tls_config(tls.build()).user_agent("forge");
            config.timeout_connect(patience).timeout_recv_response(patience).build().into()
        };
        Self { agent: (!offline).then(connect) }
    }

    /// The page, and the URL that its links are relative to. `what` names it in errors: a URL may hold a password.
    pub(crate) fn page(&self, url: &Url, what: &str) -> Result<(String, Url)> {
        let mut response = self.get(url, what)?;
        let base = Url::parse(&response.get_uri().to_string()).unwrap_or_else(|_| url.clone());
        let text = response.body_mut().with_config().limit(LARGEST_PAGE).lossy_utf8(true).read_to_string();
        Ok((text.map_err(|error| failed(what, &error))?, base))
    }

    /// Writes the body to `file`, rewinds that, and gives the SHA-256.
    pub(crate) fn save(&self, url: &Url, what: &str, file: &mut (impl Write + Seek)) -> Result<String> {
        let mut body = self.get(url, what)?.into_body().into_reader();
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; 64 * 1024]);
        loop {
            match body.read(&mut buffer) {
                Ok(0) => break,
                Ok(length) => {
                    hasher.update(&buffer[..length]);
                    file.write_all(&buffer[..length])?;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(failed(what, &error)),
            }
        }
        file.rewind()?;
        Ok(hex::encode(hasher.finalize()))
    }

    fn get(&self, url: &Url, what: &str) -> Result<ureq::http::Response<ureq::Body>> {
        let agent = self.agent.as_ref().ok_or_else(|| Error::Offline(what.to_owned()))?;
        agent.get(url.as_str()).call().map_err(|error| match error {
            ureq::Error::StatusCode(404) => Error::NotPublished(what.to_owned()),
            error => failed(what, &error),
        })
    }
}

fn failed(what: &str, cause: &dyn std::error::Error) -> Error {
    Error::Download { what: what.to_owned(), cause: cause.to_string() }
}
