//! What pinning and fetching work with: the [`Client`] of the whole build, and the [`FetchContext`] of one source.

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

/// How many files of one source are fetched at once. Half of them may be unpacking, which takes as long as downloading.
const MOST_AT_ONCE: usize = 8;

/// The HTTP client, with the mirrors and credentials of this site. All the sources of a build share it.
#[derive(Default)]
pub struct Client {
    pub(crate) mirrors: Mirrors,
    /// The logins by host, with its port if the URL has one. A key `http://HOST` also allows sending them without TLS.
    pub(crate) credentials: BTreeMap<String, Credentials>,
    offline: bool,
    agent: OnceLock<Agent>,
    /// The index that this machine's pip is set up for, found when first needed.
    pub(crate) pips_index: OnceLock<Option<String>>,
    /// The mirrors that this machine's apt is set up for, found when first needed.
    pub(crate) apts_mirrors: OnceLock<Vec<String>>,
}

/// Shows the user how fetching goes, and says when to give up.
pub trait Observer: Sync {
    fn note(&self, text: String);

    fn warn(&self, text: String);

    /// Reports that `done` bytes of the download `name` have arrived.
    fn progress(&self, name: &str, done: u64, total: Option<u64>);

    /// Reports that an attempt at the download `name` is over, whether or not it succeeded.
    fn ended(&self, name: &str);

    fn wants_to_stop(&self) -> bool;
}

/// All that is needed to pin or fetch one target's source. Its main methods are in `fetch.rs` and `download.rs`.
pub struct FetchContext<'a> {
    pub client: &'a Client,
    pub store: &'a Store,
    pub observer: &'a dyn Observer,
    /// The label of the target that asks for the source, for hints.
    pub label: &'a str,
    /// The folder of that target's package, where relative paths start.
    pub folder: PathBuf,
}

impl Client {
    pub fn new(mirrors: Mirrors, credentials: BTreeMap<String, Credentials>, offline: bool) -> Self {
        Self { mirrors, credentials, offline, ..Self::default() }
    }

    /// Fails if forge is offline. `what` names the thing that would have to be fetched.
    pub fn check_online(&self, what: &str) -> Result<()> {
        if self.offline {
            let message = format!("{what} is not in the cache, and forge is offline");
            return Err(Fault::Machine.error(message, "run once without `--offline`"));
        }
        Ok(())
    }

    pub(crate) fn agent(&self) -> &Agent {
        self.agent.get_or_init(|| {
            // The machine's own root certificates count, since a company's mirror is often signed by the company.
            let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier);
            let config =
                Agent::config_builder().tls_config(tls.build()).user_agent("forge").http_status_as_error(false);
            let to_connect = Duration::from_secs(30);
            // A caching mirror may fetch a large file whole before it answers.
            let to_answer = Duration::from_secs(180);
            config.timeout_connect(Some(to_connect)).timeout_recv_response(Some(to_answer)).build().into()
        })
    }
}

/// The host of `url` with its port. It holds no password, so it may be shown.
pub(crate) fn host_of(url: &Url) -> &str {
    &url[url::Position::BeforeHost..url::Position::AfterPort]
}

impl FetchContext<'_> {
    pub(crate) fn update_hint(&self) -> String {
        format!("`forge lock --update {}` pins what is there now", self.label)
    }

    /// Does `work` for several of `items` at once, and gives the results in their order.
    pub(crate) fn in_parallel<T: Sync, U: Send>(
        &self,
        items: &[T],
        work: impl Fn(&T) -> Result<U> + Sync,
    ) -> Result<Vec<U>> {
        let pool = rayon::ThreadPoolBuilder::new().num_threads(items.len().clamp(1, MOST_AT_ONCE)).build();
        pool.map_err(std::io::Error::other)?.install(|| items.par_iter().with_max_len(1).map(&work).collect())
    }
}
