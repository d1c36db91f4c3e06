//! What one checkout's builds have done, for `forge explain`, `forge query --reads` and `forge report`.
//!
//! Format 1 is the line `forge history 1`, and a [`History`] in postcard. One that cannot be read is started anew.
//!
//! Rewriting that file would take longer than a small build. So each build appends an [`Addition`] to a log beside it, in
//! postcard's COBS framing, and the log is folded into the file once it is the larger of the two.

use std::collections::BTreeMap;
use std::io::Write;
use std::time::{Instant, SystemTime};

use forge_cache::{Digest, Key, Store, remove_if_there};
use forge_engine::{
    ActionMetadata, Change, Event, ExecutionRecord, Finished, Info, Problem, Subject, changed_functions,
};
use serde::{Deserialize, Serialize};

use crate::case_history::{CaseHistory, CasesOfABuild};
use crate::report::{Report, TestResult};
use crate::settings::Settings;

const MAGIC: &[u8] = b"forge history 1\n";
/// In bytes, from its end.
const LONGEST_LOG: usize = 16 << 10;
const MOST_LOGS: usize = 200;
const LOG_EXTENSION: &str = "log";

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

/// What one build adds to the history.
#[derive(Serialize, Deserialize)]
struct Addition {
    overview: Overview,
    finished: Vec<(Info, ActionMetadata, Option<Run>)>,
}

/// Gathers an [`Addition`] from the events of a build.
pub struct BuildRecord {
    started: Instant,
    starts: BTreeMap<usize, f64>,
    logs: usize,
    finished: Vec<(Info, ActionMetadata, Option<Run>)>,
    overview: Overview,
    cases: Option<CasesOfABuild>,
}

impl BuildRecord {
    pub fn begin() -> Self {
        Self {
            started: Instant::now(),
            starts: BTreeMap::new(),
            logs: 0,
            finished: Vec::new(),
            overview: Overview::default(),
            cases: None,
        }
    }

    pub fn end(mut self, report: &Report) -> Self {
        // The value of a `--test-env` may be a secret, and the page is for passing around.
        let words = std::env::args_os().skip(1).map(|word| word.to_string_lossy().into_owned());
        let words = words.take_while(|word| !word.starts_with("--test-env") && word != "--");
        self.overview = Overview {
            command: format!("forge {}", Vec::from_iter(words).join(" ")),
            time: SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs(),
            seconds: self.started.elapsed().as_secs_f64(),
            has_failed: !report.tally.blames.is_empty(),
            tests: report.test_results(),
            ..self.overview
        };
        self.cases = CasesOfABuild::of(report, self.overview.time);
        self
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
                if run.is_none() {
                    self.overview.hits += 1;
                    self.overview.seconds_saved += metadata.seconds_saved;
                }
                self.finished.push((info.clone(), ActionMetadata { wrote: Vec::new(), ..(**metadata).clone() }, run));
            }
            Event::Unchanged { actions, seconds_saved } => {
                self.overview.hits += actions;
                self.overview.seconds_saved += seconds_saved;
            }
            _ => {}
        }
    }
}

pub fn path(store: &Store, settings: &Settings) -> Result<std::path::PathBuf, Problem> {
    Ok(store.history_path(&Key::of(&settings.root))?)
}

impl History {
    pub fn load(store: &Store, settings: &Settings) -> Result<Self, Problem> {
        let path = path(store, settings)?;
        let bytes = std::fs::read(&path).unwrap_or_default();
        let mut history: Self =
            bytes.strip_prefix(MAGIC).and_then(|body| postcard::from_bytes(body).ok()).unwrap_or_default();
        let mut log = std::fs::read(path.with_extension(LOG_EXTENSION)).unwrap_or_default();
        for frame in log.split_mut(|byte| *byte == 0).filter(|frame| !frame.is_empty()) {
            if let Ok(addition) = postcard::from_bytes_cobs(frame) {
                history.apply(addition);
            }
        }
        Ok(history)
    }

    /// Of two builds that end at once in one checkout, one may be forgotten.
    pub fn add(build: BuildRecord, store: &Store, settings: &Settings) -> Result<(), Problem> {
        let path = path(store, settings)?;
        let log = path.with_extension(LOG_EXTENSION);
        if let Some(cases) = build.cases {
            CaseHistory::add(cases, store, settings)?;
        }
        let addition = Addition { overview: build.overview, finished: build.finished };
        // The first zero ends a frame that a killed build has left unfinished.
        let frame = [&[0], &postcard::to_stdvec_cobs(&addition).map_err(std::io::Error::other)?[..]].concat();
        let size_of = |file: &std::path::Path| file.metadata().map_or(0, |metadata| metadata.len());
        if size_of(&log) + frame.len() as u64 <= size_of(&path) {
            return Ok(fs_err::OpenOptions::new().create(true).append(true).open(log)?.write_all(&frame)?);
        }
        let mut history = Self::load(store, settings)?;
        history.apply(addition);
        let bytes = postcard::to_extend(&history, MAGIC.to_vec()).map_err(std::io::Error::other)?;
        remove_if_there(&log)?;
        Ok(store.write_atomically(&path, &bytes)?)
    }

    fn apply(&mut self, addition: Addition) {
        self.builds += 1;
        self.last = addition.overview;
        for (info, metadata, run) in addition.finished {
            let past = self.actions.entry(metadata.identity).or_insert(Past { info, record: None, run: None });
            let had_failed = past.run.as_ref().is_some_and(|run| run.has_failed && run.metadata.record == past.record);
            let earlier = std::mem::replace(&mut past.record, metadata.record);
            past.run = run.map(|run| Run { build: self.builds, earlier, had_failed, ..run }).or(past.run.take());
        }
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
        let functions = self.metadata.record.map(|record| changed_functions(&record, store)).unwrap_or_default();
        match changes {
            _ if !functions.is_empty() => Ok(functions.into_iter().chain(changes.into_iter().flatten()).collect()),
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
