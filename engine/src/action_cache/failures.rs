//! The test cases that this machine has seen fail, so that no pass with the same inputs hides that.
//!
//! One case can be in many cached results: in its shard's, and in that of each `--test-filter` that selects it. A failure
//! cannot find those. So it is recorded, and each cached pass is checked against the record before it counts.
//!
//! Format 1 is a folder for each test, with one [`FailedRun`] in postcard in each file. A file is named by its hash, so
//! that a snapshot notices a new failure by listing the folder. One that cannot be read is passed over.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::SystemTime;

use forge_cache::{Digest, Key};
use forge_sandbox::Error;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::footprint::result_key;
use super::{ActionCache, ResultAddress};
use crate::model::{Action, Case, RealPath, Verdict};
use crate::view::ActionView;

/// For each test. Most are of sources that have been edited since, and the oldest go.
const MOST_RUNS: usize = 256;
/// In bytes. The rest is in the log.
const LONGEST_MESSAGE: usize = 300;

/// Tells this command of forge from every other.
static THIS_COMMAND: LazyLock<Key> = LazyLock::new(|| Key::of(&(std::process::id(), SystemTime::now())));

#[derive(Clone, Serialize, Deserialize)]
struct FailedRun {
    command: Key,
    time: SystemTime,
    /// Without a device, so that a pass on another one is of the same action.
    recipe: Key,
    footprint: Vec<Digest>,
    /// Of that recipe and that footprint, with the answers that the run had.
    result_key: Key,
    /// Those that failed, and have not passed since.
    cases: Vec<Case>,
}

/// The records of each test that this build has asked about, by their folder.
#[derive(Default)]
pub(crate) struct FailureLog(Mutex<FxHashMap<PathBuf, Vec<FailedRun>>>);

/// The failures of one test, as one of its shards sees them.
pub(crate) struct Failures<'a> {
    cache: &'a ActionCache,
    view: &'a ActionView,
    folder: PathBuf,
}

impl<'a> Failures<'a> {
    /// `None` for an action that gives no verdicts.
    pub fn of(action: &Action, view: &'a ActionView, cache: &'a ActionCache) -> Option<Self> {
        let test = Key::of(&(action.test_runner.as_ref()?.test_identity()?, view.toolchain.key()));
        Some(Self { cache, view, folder: view.world.store.failures_folder(&test) })
    }

    /// Whether one of the cases of a cached pass has failed with today's files, and has not passed since.
    pub fn contradict(&self, cached: &[Case]) -> Result<bool, Error> {
        self.with_runs(|runs| {
            if runs.is_empty() {
                return Ok(false);
            }
            let names = FxHashSet::from_iter(cached.iter().map(Case::full_name));
            for run in runs.iter() {
                if run.cases.iter().any(|case| names.contains(&case.full_name())) && self.had_todays_files(run)? {
                    return Ok(true);
                }
            }
            Ok(false)
        })
    }

    pub fn note_failure(&self, recipe: Key, address: &ResultAddress, cases: &[Case]) -> Result<(), Error> {
        let mut failed = Vec::from_iter(cases.iter().filter(|case| case.verdict == Verdict::Failed).cloned());
        for case in &mut failed {
            case.message.truncate(case.message.floor_char_boundary(LONGEST_MESSAGE));
        }
        let mut new = FailedRun {
            command: *THIS_COMMAND,
            time: SystemTime::now(),
            recipe,
            footprint: address.chunk_digests(),
            result_key: result_key(&recipe, &address.footprint, self.view)?,
            cases: failed,
        };
        self.with_runs(|runs| {
            // An earlier failure of the very same run becomes a part of this record.
            for earlier in runs.extract_if(.., |earlier| earlier.result_key == new.result_key) {
                self.remove(&earlier);
                for case in earlier.cases {
                    if !cases.iter().any(|now| now.full_name() == case.full_name() && now.verdict != Verdict::NotRun) {
                        new.cases.push(case);
                    }
                }
            }
            self.write(&new)?;
            runs.push(new);
            Ok(())
        })
    }

    /// Forgets the failures that a pass has answered. A case that failed earlier in this command becomes flaky.
    pub fn note_pass(&self, recipe: Key, cases: &mut Vec<Case>) -> Result<(), Error> {
        let mut failed_just_now = Vec::new();
        self.with_runs(|runs| {
            if runs.is_empty() {
                return Ok(());
            }
            let names = FxHashSet::from_iter(cases.iter().map(Case::full_name));
            for run in runs.iter_mut() {
                let is_same_action = run.recipe == recipe;
                let is_answered = |case: &Case| is_same_action || names.contains(&case.full_name());
                if !run.cases.iter().any(is_answered) || !self.had_todays_files(run)? {
                    continue;
                }
                self.remove(run);
                if is_same_action && run.command == *THIS_COMMAND {
                    failed_just_now.extend_from_slice(&run.cases);
                }
                run.cases.retain(|case| !is_answered(case));
                if !run.cases.is_empty() {
                    self.write(run)?;
                }
            }
            runs.retain(|run| !run.cases.is_empty());
            Ok(())
        })?;
        for failed in failed_just_now {
            failed.mark_flaky_in(cases);
        }
        Ok(())
    }

    /// A footprint that the cache has lost may have been today's.
    fn had_todays_files(&self, run: &FailedRun) -> Result<bool, Error> {
        Ok(self.cache.result_key_today(&run.recipe, &run.footprint, self.view)?.is_none_or(|key| key == run.result_key))
    }

    fn with_runs<T>(&self, work: impl FnOnce(&mut Vec<FailedRun>) -> Result<T, Error>) -> Result<T, Error> {
        let mut log = self.cache.failures.0.lock();
        if !log.contains_key(&self.folder) {
            log.insert(self.folder.clone(), self.load()?);
        }
        work(log.entry(self.folder.clone()).or_default())
    }

    fn load(&self) -> Result<Vec<FailedRun>, Error> {
        let disk = self.view.world.disk();
        let folder = RealPath::from(self.folder.as_path());
        let mut runs: Vec<FailedRun> = Vec::new();
        if let Some(seen) = disk.stat(&folder)? {
            for (name, _) in disk.list(&seen)? {
                let bytes = std::fs::read(folder.join(name).as_path()).unwrap_or_default();
                runs.extend(postcard::from_bytes::<FailedRun>(&bytes));
            }
        }
        runs.sort_by_key(|run| std::cmp::Reverse(run.time));
        for oldest in runs.split_off(runs.len().min(MOST_RUNS)) {
            self.remove(&oldest);
        }
        Ok(runs)
    }

    fn path_of(&self, run: &FailedRun) -> PathBuf {
        self.folder.join(Key::of(run).to_string())
    }

    fn write(&self, run: &FailedRun) -> Result<(), Error> {
        let bytes = postcard::to_stdvec(run).map_err(std::io::Error::other)?;
        fs_err::create_dir_all(&self.folder)?;
        Ok(self.view.world.store.write_atomically(&self.path_of(run), &bytes)?)
    }

    /// A record that stays costs one more run of its cases.
    fn remove(&self, run: &FailedRun) {
        std::fs::remove_file(self.path_of(run)).ok();
    }
}
