//! What one checkout's builds have done, for `forge explain`, `forge query --reads` and `forge report`.
//!
//! Format 1 is the line `forge history 1`, and a [`History`] in postcard. One that cannot be read is started anew.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime};

use forge_cache::{Digest, Key, Store};
use forge_engine::{ActionMetadata, Change, Event, ExecutionRecord, Finished, Info, Problem, Subject};
use serde::{Deserialize, Serialize};

use crate::report::{Report, TestResult};
use crate::settings::Settings;

const MAGIC: &[u8] = b"forge history 1\n";
/// In bytes, from its end.
const LONGEST_LOG: usize = 16 << 10;
const MOST_LOGS: usize = 200;

#[derive(Default, Serialize, Deserialize)]
pub struct History {
    pub builds: u64,
    /// By [`ActionMetadata::identity`].
    pub actions: BTreeMap<Key, Past>,
    /// The last build that had to look at its actions.
    pub last: Overview,
}

#[derive(Serialize, Deserialize)]
pub struct Past {
    pub info: Info,
    /// Of the result that it last had, from a run or from a cache.
    pub record: Option<Digest>,
    pub run: Option<Run>,
}

#[derive(Serialize, Deserialize)]
pub struct Run {
    pub build: u64,
    pub id: usize,
    /// In seconds, from the start of its build.
    pub start: f64,
    pub seconds: f64,
    pub memory: u64,
    pub metadata: ActionMetadata,
    /// The execution record that it had before.
    pub earlier: Option<Digest>,
    pub has_failed: bool,
    pub had_failed: bool,
    pub log: String,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Overview {
    pub command: String,
    /// In seconds since 1970.
    pub time: u64,
    pub seconds: f64,
    pub has_failed: bool,
    pub hits: usize,
    pub seconds_saved: f64,
    pub tests: Vec<TestResult>,
}

/// What one build adds to the history, which it gathers from the events.
pub struct BuildRecord {
    started: Instant,
    starts: BTreeMap<usize, f64>,
    logs: usize,
    finished: Vec<(Info, ActionMetadata, Option<Run>)>,
    has_failed: bool,
    tests: Vec<TestResult>,
}

impl BuildRecord {
    pub fn begin() -> Self {
        let (starts, logs, finished, has_failed, tests) = Default::default();
        Self { started: Instant::now(), starts, logs, finished, has_failed, tests }
    }

    pub fn end(self, report: &Report) -> Self {
        Self { has_failed: !report.tally.blames.is_empty(), tests: report.test_results(), ..self }
    }

    pub fn take(&mut self, event: &Event) {
        match event {
            Event::Started { id, .. } => _ = self.starts.insert(*id, self.started.elapsed().as_secs_f64()),
            Event::Finished(Finished { id, info, seconds, output, failure, memory, metadata, .. }) => {
                self.logs += usize::from(failure.is_some());
                let log = if failure.is_some() && self.logs <= MOST_LOGS { output.as_slice() } else { b"" };
                let run = seconds.map(|seconds| Run {
                    build: 0,
                    id: *id,
                    start: self.starts.remove(id).unwrap_or_default()
                        + metadata.placement.as_ref().map_or(0.0, |it| it.queued_seconds),
                    seconds,
                    memory: memory.peak,
                    metadata: (**metadata).clone(),
                    earlier: None,
                    has_failed: failure.is_some(),
                    had_failed: false,
                    log: String::from_utf8_lossy(&log[log.len().saturating_sub(LONGEST_LOG)..]).into(),
                });
                self.finished.push((info.clone(), ActionMetadata { wrote: Vec::new(), ..(**metadata).clone() }, run));
            }
            _ => {}
        }
    }
}

fn path(store: &Store, settings: &Settings) -> Result<std::path::PathBuf, Problem> {
    Ok(store.history_path(&Key::of(&settings.root))?)
}

impl History {
    pub fn load(store: &Store, settings: &Settings) -> Result<Self, Problem> {
        let bytes = std::fs::read(path(store, settings)?).unwrap_or_default();
        Ok(bytes.strip_prefix(MAGIC).and_then(|body| postcard::from_bytes(body).ok()).unwrap_or_default())
    }

    /// Of two builds that end at once in one checkout, one may be forgotten.
    pub fn add(build: BuildRecord, store: &Store, settings: &Settings) -> Result<(), Problem> {
        let mut history = Self::load(store, settings)?;
        history.builds += 1;
        let hits = || build.finished.iter().filter(|(.., run)| run.is_none());
        // The value of a `--test-env` may be a secret, and the page is for passing around.
        let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        let words = words.take_while(|word| !word.starts_with("--test-env") && word != "--");
        history.last = Overview {
            command: format!("forge {}", Vec::from_iter(words).join(" ")),
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            seconds: build.started.elapsed().as_secs_f64(),
            has_failed: build.has_failed,
            hits: hits().count(),
            seconds_saved: hits().fold(0.0, |sum, (_, metadata, _)| sum + metadata.seconds_saved),
            tests: build.tests,
        };
        for (info, metadata, run) in build.finished {
            let past = history.actions.entry(metadata.identity).or_insert(Past { info, record: None, run: None });
            let had_failed = past.run.as_ref().is_some_and(|run| run.has_failed && run.metadata.record == past.record);
            let earlier = std::mem::replace(&mut past.record, metadata.record);
            past.run = run.map(|run| Run { build: history.builds, earlier, had_failed, ..run }).or(past.run.take());
        }
        let bytes = postcard::to_extend(&history, MAGIC.to_vec()).map_err(std::io::Error::other)?;
        // The process is about to end.
        std::mem::forget(history);
        Ok(store.write_atomically(&path(store, settings)?, &bytes)?)
    }

    pub fn runs(&self) -> impl Iterator<Item = (&Info, &Run)> {
        self.actions.values().filter_map(|past| Some((&past.info, past.run.as_ref()?)))
    }
}

impl Run {
    /// Why it was not a hit. The error says so in other words than a difference.
    pub fn changes(&self, store: &Store) -> Result<Vec<Change>, &'static str> {
        let load = |record: Option<Digest>| ExecutionRecord::load(store, &record?);
        let changes =
            load(self.metadata.record).zip(load(self.earlier)).map(|(own, earlier)| own.changes_since(&earlier, store));
        match changes {
            _ if !self.metadata.is_cacheable => Err("it is never cached"),
            Some(changes) if !changes.is_empty() => Ok(changes),
            _ if self.had_failed => Err("it failed last time, and a failure is never cached"),
            _ if self.earlier.is_none() => Err("this checkout had never built it, and no cache had it"),
            Some(_) => Err("nothing changed: a flag asked for it, or the cache no longer had its result"),
            None => Err("the cache no longer has the record of its earlier run"),
        }
    }
}

/// A change in words, with a source's path from the workspace's root.
pub fn sentence(change: &Change) -> String {
    let shown = |path: &forge_engine::ViewPath| match path.under("/forge/src") {
        Some(relative) if !relative.is_empty() => relative.to_string(),
        Some(_) => "the top folder".into(),
        None => path.to_string(),
    };
    match &change.subject {
        Subject::Action => change.what.clone(),
        Subject::Device => format!("its card {}", change.what),
        Subject::Path(path) => format!("{} {}", shown(path), change.what),
    }
}
