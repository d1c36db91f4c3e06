//! Opens the local cache with the servers behind it, and starts a build again if the cache or the sources let it down.

use std::path::Path;
use std::sync::Arc;

use forge_cache::{DigestFunction, Key, Namespace, Store, Verification};
use forge_engine::{Blame, Event, Problem};
use forge_remote::{Farm, Remote, Servers};

use crate::arguments::{Common, DigestChoice};
use crate::interrupt::INTERRUPTED;
use crate::remotes;
use crate::report::Report;
use crate::settings::Settings;

/// How far each start of a build checks the cache. A build starts again, with the next, if the cache has lost something.
const VERIFICATIONS: [Verification; 4] =
    [Verification::None, Verification::Presence, Verification::Contents, Verification::Contents];
const MOST_RESTARTS_FOR_EDITS: usize = 3;
/// Each start finds all the missing dependencies that show, but a step that gets its input may then look for more.
const MOST_RESTARTS_FOR_ORDER: usize = 20;

/// The local cache, the remote cache and the farm that a command has chosen.
pub struct Caches<'a> {
    directory: &'a Path,
    size_limit: u64,
    function: DigestFunction,
    namespace: Namespace,
    /// The position in [`VERIFICATIONS`] at which a build starts.
    first_verification: usize,
    pub remote: Option<Arc<Remote>>,
    pub farm: Option<Arc<Farm>>,
}

impl<'a> Caches<'a> {
    pub fn new(settings: &'a Settings, common: &'a Common) -> Result<Self, Problem> {
        let directory = settings.cache_directory(&common.cache_folder)?;
        let mut remote = remotes::remote_cache(common, settings)?;
        let mut farm = remotes::farm(&common.farm, settings)?;

        let checkout = Key::of(&settings.root);
        let server = farm.as_ref().map(|farm| &farm.remote).or(remote.as_ref());
        let function = match (common.digest.or(settings.digest), server) {
            (Some(DigestChoice::Sha256), _) => DigestFunction::Sha256,
            (Some(DigestChoice::Blake3), _) => DigestFunction::Blake3,
            (_, None) => DigestFunction::kept(directory, &checkout).unwrap_or(DigestFunction::Blake3),
            (_, Some(server)) if common.offline => server.known_function(directory).unwrap_or(DigestFunction::Blake3),
            (_, Some(server)) => server.function(directory),
        };
        if common.offline {
            remote = None;
            farm = None;
        }
        // A later build of this checkout without the farm then finds the results that this one makes.
        if farm.as_ref().is_some_and(|farm| farm.remote.known_function(directory) == Some(function)) {
            function.keep(directory, &checkout)?;
        }
        Ok(Self {
            directory,
            size_limit: settings.cache_size,
            function,
            namespace: common.cache_namespace.clone().unwrap_or_default(),
            first_verification: 0,
            remote: remote.map(Arc::new),
            farm: farm.map(Arc::new),
        })
    }

    /// Makes the next build take no hit whose files it cannot have.
    pub fn check_every_hit(&mut self) {
        self.first_verification = VERIFICATIONS.iter().take_while(|level| **level != Verification::Contents).count();
    }

    /// For a command that only reads.
    pub fn open(&self) -> Result<Arc<Store>, Problem> {
        self.open_with(self.servers(), Verification::None)
    }

    /// Gives `work` the store, and does so again while it fails for a reason that may pass. Then waits for the uploads,
    /// and cuts the store to its size.
    pub fn with_store<T>(
        &self,
        report: &mut Report,
        work: impl Fn(&Arc<Store>, &mut Report) -> Result<T, Problem>,
    ) -> Result<T, Problem> {
        let mut restarts_for_the_cache = self.first_verification;
        let mut restarts_for_edits = 0;
        let mut restarts_for_order = 0;
        loop {
            let servers = self.servers();
            let store = self.open_with(servers.clone(), VERIFICATIONS[restarts_for_the_cache])?;
            let outcome = match servers {
                Some(servers) => servers.uploading(&store, &INTERRUPTED, || {
                    let outcome = work(&store, report);
                    // The progress line then says that forge is waiting for uploads.
                    self.report_traffic(report);
                    outcome
                }),
                None => work(&store, report),
            };
            self.report_trouble(report);
            let problem = match &outcome {
                Err(problem)
                    if problem.blame == Blame::Transient && restarts_for_the_cache + 1 < VERIFICATIONS.len() =>
                {
                    restarts_for_the_cache += 1;
                    problem
                }
                Err(problem) if problem.blame == Blame::Edited && restarts_for_edits < MOST_RESTARTS_FOR_EDITS => {
                    restarts_for_edits += 1;
                    problem
                }
                Err(problem) if problem.blame == Blame::Lesson && restarts_for_order < MOST_RESTARTS_FOR_ORDER => {
                    restarts_for_order += 1;
                    problem
                }
                _ => {
                    self.close(&store, report);
                    return outcome;
                }
            };
            report.take(Event::Note(format!("{problem}; starting again")));
            report.take(Event::Restarted);
        }
    }

    /// Passes on what has gone wrong with the remote cache since the last call.
    pub fn report_trouble(&self, report: &mut Report) {
        if let Some(warning) = self.remote.as_ref().and_then(|remote| remote.take_warning()) {
            report.take(Event::RemoteTrouble(warning));
        }
    }

    fn report_traffic(&self, report: &mut Report) {
        if let Some(remote) = &self.remote {
            report.set_cache_traffic(remote.traffic());
        }
        if let Some(farm) = &self.farm {
            report.set_farm_traffic(farm.remote.traffic());
        }
    }

    pub fn has_a_server(&self) -> bool {
        self.remote.is_some() || self.farm.is_some()
    }

    fn servers(&self) -> Option<Arc<Servers>> {
        self.has_a_server().then(|| Arc::new(Servers::new(self.remote.clone(), self.farm.clone())))
    }

    fn open_with(&self, servers: Option<Arc<Servers>>, verification: Verification) -> Result<Arc<Store>, Problem> {
        let _phase = tracing::debug_span!("open the cache").entered();
        let store = Store::open(self.directory, self.function);
        let mut store = store.map_err(|error| Problem::from(error).hint("choose another folder with `--cache-dir`"))?;
        store.verification = verification;
        if let Some(servers) = servers {
            store.remote = Some(servers);
        }
        store.enter(&self.namespace);
        Ok(Arc::new(store))
    }

    fn close(&self, store: &Store, report: &mut Report) {
        let _phase = tracing::debug_span!("close the cache").entered();
        if let Some(remote) = &self.remote {
            remote.review_function(self.directory);
        }
        self.report_traffic(report);
        if let Err(error) = self.trim(store) {
            report.take(Event::Warning(format!("the cache could not be cut to its size: {error}")));
        }
        store.close();
    }

    /// Cuts the store to well under its limit, so that the next builds need not.
    fn trim(&self, store: &Store) -> forge_cache::Result<()> {
        if store.is_too_big(self.size_limit)? {
            store.collect(self.size_limit / 5 * 4)?;
        }
        Ok(())
    }
}
