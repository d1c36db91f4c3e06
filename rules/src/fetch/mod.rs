//! The nodes that pin an external source and fetch it into the cache.

mod pins;
mod pip;
mod pointers;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use forge_engine::{Background, Blame, Dependency, Event, Graph, Layer, Location, NodeId, Problem, Work, World};
use forge_toolchains::{Client, Error, Fault, FetchContext, File, Observer, Site, Source};

pub(crate) use self::pins::Pins;
pub(crate) use self::pointers::Pointers;
use crate::Label;

#[derive(Clone, Default)]
pub struct FetchOptions {
    pub site: Site,
    pub offline: bool,
    /// Whether a source that the lock file lacks is an error, rather than added.
    pub locked: bool,
}

pub(crate) struct Fetcher {
    client: Arc<Client>,
    pub pins: Pins,
}

impl Fetcher {
    pub fn new(world: &Arc<World>, options: &FetchOptions, parameters: &BTreeMap<String, String>) -> Self {
        let FetchOptions { site, offline, locked } = options.clone();
        Self { client: Client::new(site, offline).into(), pins: Pins::new(world.clone(), locked, parameters) }
    }
}

/// One target's external source.
#[derive(Clone)]
pub(crate) struct ExternalSource {
    fetcher: Arc<Fetcher>,
    label: Label,
    location: Location,
    /// Set by the node that pins it.
    pinned: Arc<OnceLock<(Source, Vec<File>)>>,
}

impl ExternalSource {
    pub fn new(fetcher: &Arc<Fetcher>, label: &Label, location: Location) -> Self {
        Self { fetcher: fetcher.clone(), label: label.clone(), location, pinned: Arc::default() }
    }

    /// A node that finds the source in the lock file, or adds it.
    pub fn pin(&self, graph: &mut Graph, source: Source) -> NodeId {
        graph.add(self.in_background(move |external, context, _| {
            let resolve = || context.pin(&source).map_err(explain);
            let files = external.fetcher.pins.find_or_add(&external.label, &source, context.observer, resolve)?;
            external.pinned.get_or_init(|| (source, files));
            Ok(Layer::default())
        }))
    }

    /// A node that does `work` with what the node `pin` has found.
    pub fn fetch(
        &self,
        graph: &mut Graph,
        pin: NodeId,
        work: impl FnOnce(&FetchContext<'_>, &Source, &[File]) -> Result<Layer, Error> + Send + 'static,
    ) -> NodeId {
        let fetch = self.with_its_pin(|context, _, source, files| work(context, source, files));
        graph.add_with(fetch, Dependency::OrderOnly, [pin])
    }

    /// The work of a node that waits for that of [`Self::pin`].
    pub fn with_its_pin(
        &self,
        work: impl FnOnce(&FetchContext<'_>, &Background<'_>, &Source, &[File]) -> Result<Layer, Error> + Send + 'static,
    ) -> Work {
        self.in_background(|external, context, background| {
            let (source, files) = external.pinned.get().expect("it waits for the pin");
            work(context, background, source, files).map_err(explain)
        })
    }

    fn in_background(
        &self,
        work: impl FnOnce(&Self, &FetchContext<'_>, &Background<'_>) -> Result<Layer, Problem> + Send + 'static,
    ) -> Work {
        let (external, label) = (self.clone(), self.label.to_string());
        Work::background(label.clone(), move |background| {
            let World { store, workspace, .. } = &**background.world;
            let folder = workspace.root.join(external.label.package()).as_path().to_owned();
            let (client, observer) = (&*external.fetcher.client, &EventObserver(background));
            work(&external, &FetchContext { client, store, observer, label: &label, folder }, background)
                .map_err(|it| external.blame(it))
        })
    }

    pub fn blame(&self, problem: Problem) -> Problem {
        problem.about(&self.label).at(&self.location)
    }
}

struct EventObserver<'a>(&'a Background<'a>);

impl Observer for EventObserver<'_> {
    fn note(&self, text: String) {
        (self.0.events)(Event::Note(text));
    }

    fn warn(&self, text: String) {
        (self.0.events)(Event::Warning(text));
    }

    fn progress(&self, name: &str, done: u64, total: Option<u64>) {
        (self.0.events)(Event::Transfer { name: name.to_owned(), done, total });
    }

    fn ended(&self, name: &str) {
        (self.0.events)(Event::TransferEnded { name: name.to_owned() });
    }

    fn wants_to_stop(&self) -> bool {
        self.0.stop.load(Ordering::Relaxed)
    }
}

pub fn explain(error: Error) -> Problem {
    let (fault, message, hint) = match error {
        Error::Cache(error) => return error.into(),
        Error::BadLock { message, .. } => return Problem::input(message),
        Error::Other { fault, message, hint } => (fault, message, hint),
    };
    let blame = match fault {
        Fault::Request | Fault::Missing => Blame::Input,
        Fault::Content => Blame::Action,
        Fault::Machine => Blame::Machine,
        Fault::Stopped => Blame::Interrupt,
    };
    Problem { hints: Vec::from_iter((!hint.is_empty()).then_some(hint)), ..Problem::new(blame, message) }
}
