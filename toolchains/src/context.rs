//! What pinning and fetching work with: the [`Client`] of the whole build, and the [`FetchContext`] of one source.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use forge_cache::Store;
use forge_network::ObjectUrls;
use parking_lot::Mutex;
use rayon::prelude::*;
use url::Url;

use crate::{Fault, Result, Site};

/// How many files of one source are fetched at once. Half of them may be unpacking, which takes as long as downloading.
const MOST_AT_ONCE: usize = 8;

/// The HTTP client, with the mirrors and credentials of this site. All the sources of a build share it.
#[derive(Default)]
pub struct Client {
    pub(crate) site: Site,
    offline: bool,
    /// One for each client certificate, by its files, and one for none.
    pub(crate) http_clients: Mutex<BTreeMap<Vec<PathBuf>, reqwest::blocking::Client>>,
    pub(crate) buckets: Mutex<BTreeMap<String, Arc<ObjectUrls>>>,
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
    pub fn new(site: Site, offline: bool) -> Self {
        Self { site, offline, ..Self::default() }
    }

    /// Fails if forge is offline. `what` names the thing that would have to be fetched.
    pub fn check_online(&self, what: &str) -> Result<()> {
        if self.offline {
            let message = format!("{what} is not in the cache, and forge is offline");
            return Err(Fault::Machine.error(message, "run once without `--offline`"));
        }
        Ok(())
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
