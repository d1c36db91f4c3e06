//! Keeps the log and the files of each shard that failed, until it passes.

use forge_cache::Key;
use forge_engine::{Event, Finished, Info, OutputFolder, Problem, Verdict};

use crate::arguments::Options;
use crate::request::reproduction;
use crate::settings::Settings;

const LOGS: &str = ".logs";
const LONGEST_NAME: usize = 100;

pub struct Exhibits<'a> {
    pub outputs: &'a mut OutputFolder,
    pub settings: &'a Settings,
    pub options: &'a Options,
}

/// From `forge-out`. A test's name may be any text.
fn folder_of(info: &Info) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "._- ".contains(c);
    let mut name = info.name.replace(|c| !is_plain(c) || c == ' ', "_");
    if !info.name.chars().all(is_plain)
        || info.name.len() > LONGEST_NAME
        || info.name.starts_with('.')
        || name.is_empty()
    {
        name = format!("{name:.LONGEST_NAME$}-{:.8}", Key::of(&info.name).to_string());
    }
    format!("{LOGS}/{}/{name}", info.target.replace(':', "/").trim_start_matches('/'))
}

impl Exhibits<'_> {
    /// Adds what a person needs next to a failure. For a pass on a retry it gives an event that says it.
    pub fn keep(&mut self, finished: &mut Finished) -> Result<Option<Event>, Problem> {
        let Finished { info, exhibits, failure, cases, .. } = finished;
        if cases.is_empty() && exhibits.is_none() {
            return Ok(None);
        }
        let folder = folder_of(info);
        let place = self.settings.outputs.join(&folder);
        let Some(tree) = exhibits.take() else {
            if cases.iter().all(|case| case.verdict != Verdict::Flaky) && place.as_path().exists() {
                self.outputs.publish(&[(folder.into(), None)])?;
            }
            return Ok(None);
        };
        let has_files = tree.iter().count() > 1;
        self.outputs.publish(&[(folder.into(), Some(tree))])?;
        let log = format!("log: {}", place.join("test.log"));
        let Some(failure) = failure else { return Ok(Some(Event::Note(format!("{info} is flaky; {log}")))) };
        let hints = &mut failure.problem.hints;
        hints.push(log);
        hints.extend(has_files.then(|| format!("what it wrote: {place}")));
        hints.push(format!(
            "to reproduce: {}",
            reproduction(self.options, &self.settings.typed, &info.target, failure.filter.as_deref())
        ));
        Ok(None)
    }
}
