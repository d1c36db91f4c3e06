//! `forge report`: the last build as one page, and as a trace in Chrome's JSON format.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use forge_engine::{Info, Problem};
use serde::Serialize;
use serde_json::{Value, json};

use super::answer;
use crate::arguments::Common;
use crate::caches::Caches;
use crate::case_history::CaseHistory;
use crate::history::{History, Run, sentence};
use crate::report;
use crate::report::files::{self, Format};
use crate::settings::Settings;

const PAGE: &str = include_str!("page.html");
const MOST_CHANGES: usize = 3;

#[derive(Serialize)]
struct Shown<'a> {
    #[serde(flatten)]
    info: &'a Info,
    start: f64,
    seconds: f64,
    memory: u64,
    /// A core or a worker and, if it had one, a card.
    lanes: Vec<String>,
    /// If it ran on a farm.
    place: Option<String>,
    why: String,
    failed: bool,
    critical: bool,
    log: String,
}

pub fn page(output: Option<&Path>, trace: Option<&Path>, common: &Common, settings: &Settings) -> Result<(), Problem> {
    let store = Caches::new(settings, common)?.open()?;
    let history = History::load(&store, settings)?;
    if history.builds == 0 {
        return Err(
            Problem::input("nothing has been built in this checkout").hint("run `forge build` or `forge test` first")
        );
    }
    let mut ran = Vec::from_iter(history.runs().filter(|(_, run)| run.build == history.builds));
    ran.sort_by(|(_, a), (_, b)| a.start.total_cmp(&b.start));
    let (critical, mut lanes) = (critical_path(&ran), Lanes::default());
    let show = |(index, &(info, run)): (usize, &(_, &Run))| Shown {
        info,
        start: run.start,
        seconds: run.seconds,
        memory: run.memory,
        lanes: [run.metadata.placement.as_ref().map_or("core", |it| &it.worker)]
            .into_iter()
            .chain(run.metadata.device.as_deref())
            .map(|kind| lanes.take(kind, run))
            .collect(),
        place: run.metadata.placement.as_ref().map(report::placed),
        why: run.changes(&store).map_or_else(Into::into, |all| {
            let more = all.len().checked_sub(MOST_CHANGES + 1).map(|more| format!("and {} more", more + 1));
            Vec::from_iter(all.iter().take(MOST_CHANGES).map(sentence).chain(more)).join("; ")
        }),
        failed: run.has_failed,
        critical: critical[index],
        log: console::strip_ansi_codes(&run.log).replace("/forge/src/", ""),
    };
    let actions = Vec::from_iter(ran.iter().enumerate().map(show));
    let cases = CaseHistory::load(&store, settings)?.shown(history.last.time);
    // With no `<` in it, nothing in the data can end its element.
    let data = json!({"build": history.last, "actions": actions, "cases": cases}).to_string().replace('<', "\\u003c");
    let path = output.map_or_else(|| settings.outputs.as_path().join("report.html"), PathBuf::from);
    let write = |path: &Path, format, text: String| {
        files::write(path, format, text.as_bytes(), Some(&settings.outputs)).map(|()| answer(path.display()))
    };
    write(&path, Format::Page, PAGE.replacen("DATA_OF_THE_BUILD", &data, 1))?;
    trace.map_or(Ok(()), |path| write(path, Format::Trace, trace_of(&actions).to_string()))
}

/// The action that ended last, the one that it waited for, and so on.
fn critical_path(ran: &[(&Info, &Run)]) -> Vec<bool> {
    let (by_id, mut is_on_it) = (
        HashMap::<_, _>::from_iter(ran.iter().enumerate().map(|(index, (_, run))| (run.id, index))),
        vec![false; ran.len()],
    );
    let end = |index: &usize| ran[*index].1.start + ran[*index].1.seconds;
    let mut next = (0..ran.len()).max_by(|a, b| end(a).total_cmp(&end(b)));
    while let Some(index) = next.filter(|index| !is_on_it[*index]) {
        is_on_it[index] = true;
        next = ran[index].1.metadata.after.and_then(|id| by_id.get(&id).copied());
    }
    is_on_it
}

/// For each kind, when each of its lanes is free again.
#[derive(Default)]
struct Lanes(HashMap<String, Vec<f64>>);

impl Lanes {
    fn take(&mut self, kind: &str, run: &Run) -> String {
        let ends = self.0.entry(kind.to_owned()).or_default();
        // A run's own clock starts a moment after the scheduler's.
        let lane = ends.iter().position(|end| *end <= run.start + 0.001).unwrap_or(ends.len());
        ends.resize(ends.len().max(lane + 1), 0.0);
        ends[lane] = run.start + run.seconds;
        format!("{} {}", kind.split(',').next().unwrap_or(kind).trim_start_matches("1 × "), lane + 1)
    }
}

fn trace_of(actions: &[Shown<'_>]) -> Value {
    let (mut events, mut threads) = (Vec::new(), HashMap::new());
    for (action, lane) in actions.iter().flat_map(|action| action.lanes.iter().map(move |lane| (action, lane))) {
        let count = threads.len() + 1;
        let thread = *threads.entry(lane).or_insert_with(|| {
            events.push(json!({"ph": "M", "name": "thread_name", "pid": 1, "tid": count, "args": {"name": lane}}));
            count
        });
        let [ts, dur] = [action.start, action.seconds].map(|seconds| (seconds * 1e6) as u64);
        let arguments = json!({"target": action.info.target, "why": action.why, "place": action.place});
        events.push(json!({"ph": "X", "name": action.info.name, "cat": action.info.kind, "pid": 1, "tid": thread, "ts": ts, "dur": dur, "args": arguments}));
    }
    json!({"traceEvents": events})
}
