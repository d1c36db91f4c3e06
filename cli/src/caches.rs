//! The local and the remote cache that the flags, the environment and the settings choose for a build.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use forge_cache::{Address, Doubt, Farm, Function, Key, Namespace, Remote, RemoteOptions, S3Access, Store};
use forge_engine::{Blame, Event, Problem};
use forge_toolchains::Credentials;

use crate::arguments::{Common, DigestChoice};
use crate::interrupt::INTERRUPTED;
use crate::report::Report;
use crate::settings::{Settings, remote_address};

/// One for each time that a build may start, which it does again if the cache lost something or a file changed.
const DOUBTS: [Doubt; 4] = [Doubt::None, Doubt::Some, Doubt::Total, Doubt::Total];
const MOST_RESTARTS_FOR_EDITS: usize = 3;

pub struct Caches<'a> {
    directory: &'a Path,
    size_limit: u64,
    function: Function,
    namespace: Namespace,
    remote: Option<Arc<Remote>>,
    farm: Option<Arc<Farm>>,
}

impl<'a> Caches<'a> {
    pub fn new(settings: &'a Settings, common: &'a Common) -> Result<Self, Problem> {
        let directory = settings.cache_directory(&common.place)?;
        let given = common.remote_cache.as_deref().map(remote_address).transpose().map_err(Problem::input)?;
        let executor = common.farm.address(settings)?;
        let address = given.unwrap_or_else(|| settings.remote_cache.clone().or_else(|| executor.clone()));
        if common.remote_upload && address.is_none() {
            return Err(Problem::input("`--remote-upload` needs a remote cache")
                .hint("name one with `--remote-cache`, FORGE_REMOTE_CACHE or `remote_cache` in the settings"));
        }
        let options = address.map(|address| remote_options(address, settings)).transpose()?;
        let remote = options.map(|options| Remote::new(RemoteOptions { uploads: common.remote_upload, ..options }));
        let farm = executor.map(|address| common.farm.farm_at(address, settings)).transpose()?;
        let (checkout, chooser) = (Key::of(&settings.root), farm.as_ref().map(|farm| &farm.remote).or(remote.as_ref()));
        let function = match (common.digest.or(settings.digest), chooser) {
            (Some(DigestChoice::Sha256), _) => Function::Sha256,
            (Some(DigestChoice::Blake3), _) => Function::Blake3,
            (_, None) => Function::kept(directory, &checkout).unwrap_or(Function::Blake3),
            (_, Some(remote)) if common.offline => remote.known_function(directory).unwrap_or(Function::Blake3),
            (_, Some(remote)) => remote.function(directory),
        };
        let (namespace, size_limit) = (common.cache_namespace.clone().unwrap_or_default(), settings.cache_size);
        let remote = remote.filter(|_| !common.offline).map(Arc::new);
        let farm = farm.filter(|_| !common.offline).map(Arc::new);
        if farm.as_ref().is_some_and(|farm| farm.remote.known_function(directory) == Some(function)) {
            function.keep(directory, &checkout)?;
        }
        Ok(Self { directory, size_limit, function, namespace, remote, farm })
    }

    /// Gives `work` the store until it ends for no passing reason. Then uploads end, and the store is cut to size.
    pub fn with_store<T>(
        &self,
        report: &mut Report,
        work: impl Fn(&Arc<Store>, &mut Report) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let mut doubts = DOUBTS.as_slice();
        let mut edits = 0;
        let (store, outcome) = loop {
            let store = self.open(doubts[0])?;
            let outcome = store.uploading(&INTERRUPTED, || {
                let outcome = work(&store, report);
                self.remote.iter().for_each(|remote| report.take(Event::Traffic(remote.traffic())));
                outcome
            });
            pass_on_trouble(&store, report);
            let Err(problem) = &outcome else { break (store, outcome) };
            match problem.blame {
                Blame::Transient if doubts.len() > 1 => doubts = &doubts[1..],
                Blame::Edited if edits < MOST_RESTARTS_FOR_EDITS => edits += 1,
                _ => break (store, outcome),
            }
            report.take(Event::Note(format!("{problem}; starting again")));
            report.take(Event::Restarted);
        };
        if let Some(remote) = &self.remote {
            remote.review_function(self.directory);
            report.take(Event::Traffic(remote.traffic()));
        }
        self.farm.iter().for_each(|farm| report.take(Event::FarmTraffic(farm.remote.traffic())));
        if let Err(error) = self.trim(&store) {
            report.take(Event::Warning(format!("the cache could not be cut to its size: {error}")));
        }
        store.close();
        outcome
    }

    pub fn open(&self, doubt: Doubt) -> Result<Arc<Store>, Problem> {
        let store = Store::open(self.directory, self.function);
        let mut store = store.map_err(|error| Problem::from(error).hint("choose another folder with `--cache-dir`"))?;
        (store.doubt, store.remote, store.farm) = (doubt, self.remote.clone(), self.farm.clone());
        store.enter(&self.namespace);
        Ok(Arc::new(store))
    }

    /// To well under the limit, so that the next builds need not.
    fn trim(&self, store: &Store) -> forge_cache::Result<()> {
        if store.is_too_big(self.size_limit)? {
            store.collect(self.size_limit / 5 * 4)?;
        }
        Ok(())
    }
}

pub fn pass_on_trouble(store: &Store, report: &mut Report) {
    if let Some(warning) = store.remote.as_ref().and_then(|remote| remote.take_warning()) {
        report.take(Event::RemoteTrouble(warning));
    }
}

pub fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn remote_options(address: Address, settings: &Settings) -> Result<RemoteOptions, Problem> {
    let is_own = settings.own_remotes.iter().any(|own| own.is_same_server(&address));
    let given = variable("FORGE_REMOTE_TOKEN");
    let kept = match settings.credentials.get(address.host()) {
        // The checkout must not get it sent in the clear by writing `grpc` for `grpcs`.
        Some(Credentials::Token { token }) if is_own || address.is_private() => Some(token.clone()),
        _ => None,
    };
    let token_hint = match (is_own, &given) {
        (false, Some(_)) => {
            "FORGE_REMOTE_TOKEN is not sent to a host that only forge.toml names: name it in FORGE_REMOTE_CACHE too"
        }
        _ => "set FORGE_REMOTE_TOKEN",
    };
    let authority = settings.remote_ca.as_ref().map(fs_err::read).transpose();
    Ok(RemoteOptions {
        token: given.filter(|_| is_own).or(kept),
        token_hint: token_hint.into(),
        address,
        authority: authority.map_err(|error| Problem::input(format!("`remote_ca` of the settings: {error}")))?,
        s3: S3Access {
            endpoint: variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL")),
            region: variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION")),
            key_id: variable("AWS_ACCESS_KEY_ID"),
            secret_key: variable("AWS_SECRET_ACCESS_KEY"),
            session_token: variable("AWS_SESSION_TOKEN"),
        },
        patience: settings.remote_timeout,
        uploads: false,
        persistence: Duration::ZERO,
    })
}
