//! The workspace's lock file, as the threads of one command read it and add to it.

use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::sync::{Arc, OnceLock};

use forge_engine::{Location, Problem, World};
use forge_toolchains::{Error, File, LOCK_FILE, Lock, Observer, Pin, Source};
use parking_lot::Mutex;

use super::explain;
use crate::{Label, text_file};

pub(crate) struct Pins {
    world: Arc<World>,
    locked: bool,
    parameters: Vec<String>,
    /// The targets whose sources are pinned anew.
    pub to_update: OnceLock<Vec<Label>>,
    at_start: OnceLock<Result<Lock, Problem>>,
    /// Each source that was asked for, with its files if this command has pinned it.
    asked: Mutex<BTreeMap<Source, ResolvedFiles>>,
}

type ResolvedFiles = Arc<Mutex<Option<Vec<File>>>>;

impl Pins {
    pub fn new(world: Arc<World>, locked: bool, parameters: &BTreeMap<String, String>) -> Self {
        let parameters = parameters.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let (to_update, at_start, asked) = Default::default();
        Self { world, locked, parameters, to_update, at_start, asked }
    }

    /// `None` if `source` has to be pinned.
    pub fn find(&self, label: &Label, source: &Source) -> Result<Option<Vec<File>>, Problem> {
        let (wanted, read) = (source.for_the_lock(), || parse(text_file::read(&self.world, LOCK_FILE)?));
        let lock = self.at_start.get_or_init(read).as_ref().map_err(Problem::clone)?;
        let is_outdated = self.to_update.get().is_some_and(|labels| labels.contains(label));
        let pin = lock.pins.iter().find(|pin| pin.source == wanted).filter(|_| !is_outdated);
        self.asked.lock().entry(wanted).or_default();
        if pin.is_none() && self.locked {
            return Err(Problem::input(format!("{LOCK_FILE} does not pin {source}")).hint("run `forge lock`"));
        }
        Ok(pin.map(|pin| pin.files.clone()))
    }

    pub fn find_or_add(
        &self,
        label: &Label,
        source: &Source,
        observer: &dyn Observer,
        resolve: impl FnOnce() -> Result<Vec<File>, Problem>,
    ) -> Result<Vec<File>, Problem> {
        if let Some(files) = self.find(label, source)? {
            return Ok(files);
        }
        let source = source.for_the_lock();
        let fresh = self.asked.lock().entry(source.clone()).or_default().clone();
        let mut fresh = fresh.lock();
        if let Some(files) = &*fresh {
            return Ok(files.clone());
        }
        let files = resolve()?;
        let changed = self.change(|pins| match pins.iter_mut().find(|pin| pin.source == source) {
            Some(pin) => pin.files = files.clone(),
            None => pins.push(Pin { source, parameters: self.parameters.clone(), files: files.clone() }),
        })?;
        if changed {
            observer.note(format!("pinned {label} in {LOCK_FILE}"));
        }
        Ok(fresh.insert(files).clone())
    }

    /// Drops what no target has asked for, unless it was pinned for other values of the parameters.
    pub fn prune(&self) -> Result<(), Problem> {
        let asked = self.asked.lock();
        self.change(|pins| pins.retain(|pin| asked.contains_key(&pin.source) || pin.parameters != self.parameters))?;
        Ok(())
    }

    /// Says whether the pins are now different. The file is read again, since another process may have added to it.
    fn change(&self, change: impl FnOnce(&mut Vec<Pin>)) -> Result<bool, Problem> {
        let root = self.world.workspace.root.as_path();
        let (folder, path) = (fs_err::File::open(root)?, root.join(LOCK_FILE));
        folder.file().lock()?;
        let before = match fs_err::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            bytes => Some(parse(Some(text_file::decode(LOCK_FILE, bytes?)?))?),
        };
        let mut lock = before.clone().unwrap_or_default();
        change(&mut lock.pins);
        if self.locked && lock != before.clone().unwrap_or_default() {
            return Err(Problem::input(format!("{LOCK_FILE} pins what no target uses")).hint("run `forge lock`"));
        } else if self.locked || before.as_ref() == Some(&lock) {
            return Ok(false);
        }
        let mut unfinished =
            tempfile::Builder::new().prefix(LOCK_FILE).permissions(Permissions::from_mode(0o666)).tempfile_in(root)?;
        unfinished.write_all(lock.to_text().as_bytes())?;
        for written in [unfinished.path(), &path] {
            self.world.note_own_write(written.into());
        }
        fs_err::rename(unfinished.into_temp_path(), path)?;
        Ok(true)
    }
}

fn parse(text: Option<String>) -> Result<Lock, Problem> {
    let Some(text) = text else { return Ok(Lock::default()) };
    Lock::parse(&text).map_err(|error| match error {
        Error::BadLock { message, span } => Problem::input(message)
            .at(&Location::new(LOCK_FILE, &text, span))
            .hint("restore the file from version control, or delete it and run `forge lock`"),
        other => explain(other),
    })
}
