//! What the pinning and fetching of one source works with.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::Duration;

use forge_cache::Store;
use rayon::prelude::*;
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};
use url::Url;

use crate::{Credentials, Fault, Mirrors, Result};

/// For each source. Half of them may be unpacking, which takes as long as downloading.
const MOST_AT_ONCE: usize = 8;

/// Shared by all the sources of a build.
#[derive(Default)]
pub struct Client {
    pub(crate) mirrors: Mirrors,
    /// By host, with its port if the URL has one. `http://HOST` also allows them without TLS.
    pub(crate) credentials: BTreeMap<String, Credentials>,
    offline: bool,
    agent: OnceLock<Agent>,
    pub(crate) pips_index: OnceLock<Option<String>>,
    pub(crate) apts_mirrors: OnceLock<Vec<String>>,
}

pub trait Observer: Sync {
    fn note(&self, text: String);

    fn warn(&self, text: String);

    fn progress(&self, name: &str, done: u64, total: Option<u64>);

    fn ended(&self, name: &str);

    fn wants_to_stop(&self) -> bool;
}

pub struct Outside<'a> {
    pub client: &'a Client,
    pub store: &'a Store,
    pub observer: &'a dyn Observer,
    /// The target that asks, for hints.
    pub label: &'a str,
    /// Its package, where relative paths start.
    pub folder: PathBuf,
}

impl Client {
    pub fn new(mirrors: Mirrors, credentials: BTreeMap<String, Credentials>, offline: bool) -> Self {
        Self { mirrors, credentials, offline, ..Self::default() }
    }

    pub fn check_online(&self, what: &str) -> Result<()> {
        if self.offline {
            let message = format!("{what} is not in the cache, and forge is offline");
            return Err(Fault::Machine.error(message, "run once without `--offline`"));
        }
        Ok(())
    }

    pub(crate) fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            // The machine's own roots, since a company's mirror is often signed by the company.
            let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
            let config =
                Agent::config_builder().tls_config(tls.build()).user_agent("forge").http_status_as_error(false);
            // A caching mirror may fetch a large file whole before it answers.
            let (to_connect, to_answer) = (Duration::from_secs(30), Duration::from_secs(180));
            config.timeout_connect(Some(to_connect)).timeout_recv_response(Some(to_answer)).build().into()
        })
    }
}

/// With its port, and without a password.
pub(crate) fn host_of(url: &Url) -> &str {
    &url[url::Position::BeforeHost..url::Position::AfterPort]
}

impl Outside<'_> {
    pub(crate) fn update_hint(&self) -> String {
        format!("`forge lock --update {}` pins what is there now", self.label)
    }

    pub(crate) fn in_parallel<T: Sync, U: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<U> + Sync,
    ) -> Result<Vec<U>> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(items.len().clamp(1, MOST_AT_ONCE)).build();
        pool.map_err(std::io::Error::other)?.install(|| items.par_iter().with_max_len(1).map(&work).collect())
    }
}
