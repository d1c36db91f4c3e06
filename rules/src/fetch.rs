//! Outside sources: pinned in the lock file, and fetched into the cache.

use std::cell::{OnceCell, RefCell};
use std::sync::Arc;

use forge_cache::Tree;
use forge_engine::{Blame, Event, Location, Problem, World};
use forge_toolchains::{Downloader, Error, LOCK_FILE, Lock, Pin, Pypi, Release};

use crate::text_file;

#[derive(Clone, Default)]
pub struct FetchOptions {
    pub pypi_mirror: Option<String>,
    pub offline: bool,
    /// Whether a source that the lock file lacks is an error, rather than added.
    pub locked: bool,
    /// Whether the cache has lost something, so that what it holds must be checked.
    pub distrust_cache: bool,
}

pub(crate) struct Fetcher {
    world: Arc<World>,
    options: FetchOptions,
    downloader: OnceCell<Downloader>,
    lock: RefCell<Option<Lock>>,
}

impl Fetcher {
    pub fn new(world: Arc<World>, options: FetchOptions) -> Self {
        Self { world, options, downloader: OnceCell::new(), lock: RefCell::default() }
    }

    pub fn files(&self, release: &Release, events: &mut dyn FnMut(Event)) -> Result<Tree, Problem> {
        let pin = self.pin(release, events)?;
        if let Some(tree) = self.pypi().cached(&pin, self.options.distrust_cache).map_err(explain)? {
            return Ok(tree);
        }
        events(Event::Note(format!("fetching {}", pin.file)));
        self.pypi().fetch(&pin).map_err(explain)
    }

    /// Pins each of `releases`. With `prune`, drops every other pin.
    pub fn lock_all(&self, releases: &[Release], prune: bool, events: &mut dyn FnMut(Event)) -> Result<(), Problem> {
        releases.iter().try_for_each(|release| self.pin(release, events).map(drop))?;
        let mut lock = self.lock()?;
        if prune {
            lock.keep_only(releases);
        }
        self.write(lock)
    }

    fn pin(&self, release: &Release, events: &mut dyn FnMut(Event)) -> Result<Pin, Problem> {
        let mut lock = self.lock()?;
        if let Some(pin) = lock.find(release) {
            return Ok(pin.clone());
        }
        if self.options.locked {
            return Err(Problem::input(format!("{LOCK_FILE} does not pin {release}")).hint("run `forge lock`"));
        }
        let pin = self.pypi().pin(release).map_err(explain)?;
        lock.add(pin.clone());
        self.write(lock)?;
        events(Event::Note(format!("pinned {release} in {LOCK_FILE}")));
        Ok(pin)
    }

    fn pypi(&self) -> Pypi<'_> {
        let downloader = self.downloader.get_or_init(|| Downloader::new(self.options.offline));
        Pypi { mirror: self.options.pypi_mirror.as_deref(), downloader, store: &self.world.store }
    }

    fn lock(&self) -> Result<Lock, Problem> {
        if let Some(lock) = &*self.lock.borrow() {
            return Ok(lock.clone());
        }
        let Some(text) = text_file::read(&self.world, LOCK_FILE)? else { return Ok(Lock::default()) };
        let lock = Lock::parse(&text).map_err(|error| match error {
            Error::BadLock { message, span } => Problem::input(message)
                .at(&Location::new(LOCK_FILE, &text, span))
                .hint("restore the file from version control, or delete it and run `forge lock`"),
            other => explain(other),
        })?;
        Ok(self.lock.borrow_mut().insert(lock).clone())
    }

    fn write(&self, lock: Lock) -> Result<(), Problem> {
        let path = self.world.workspace.root.as_path().join(LOCK_FILE);
        if lock != self.lock()? || !path.exists() {
            let unfinished = path.with_added_extension(std::process::id().to_string());
            fs_err::write(&unfinished, lock.to_text())?;
            fs_err::rename(&unfinished, path)?;
        }
        self.lock.replace(Some(lock));
        Ok(())
    }
}

fn explain(error: Error) -> Problem {
    let set_a_mirror = "set `pypi = \"URL\"` under `[mirrors]` in ~/.config/forge/config.toml, or set up pip";
    let (blame, hint) = match error {
        Error::Cache(error) => return error.into(),
        Error::NoIndex | Error::Download { .. } => (Blame::Machine, set_a_mirror),
        Error::BadIndex(_) => (Blame::Input, set_a_mirror),
        Error::Offline(_) => (Blame::Machine, "run once without `--offline`"),
        Error::NotPublished(_) | Error::BadLock { .. } => (Blame::Input, "check the package's name and version"),
        Error::Checksum { .. } | Error::BadArchive { .. } => {
            (Blame::Action, "if you trust the mirror's file, remove its entry from forge.lock and run `forge lock`")
        }
    };
    Problem::new(blame, error.to_string()).hint(hint)
}
