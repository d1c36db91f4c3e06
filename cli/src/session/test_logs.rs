//! Keeps the log and the files of each shard that failed, until it passes.

use forge_cache::Key;
use forge_engine::{Event, Finished, Info, OutputFolder, Problem, Verdict};

use crate::arguments::Options;
use crate::request::reproduction;
use crate::settings::Settings;

const LOGS: &str = ".logs";
const LONGEST_NAME: usize = 100;

pub struct TestLogs<'a> {
    pub outputs: &'a mut OutputFolder,
    pub settings: &'a Settings,
    pub options: &'a Options,
}

/// A shard's folder, relative to `forge-out`. A test's name may be any text, so an odd one is made plain and gets a hash.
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

impl TestLogs<'_> {
    /// Writes the log and the files of a shard that failed or was flaky, and removes those of one that has passed. A
    /// failure gets hints that say where they are. For a flaky shard the event that is returned says that.
    pub fn keep(&mut self, finished: &mut Finished) -> Result<Option<Event>, Problem> {
        let Finished { info, test_outputs, failure, cases, .. } = finished;
        if cases.is_empty() && test_outputs.is_none() {
            return Ok(None);
        }
        let folder = folder_of(info);
        let place = self.settings.outputs.join(&folder);
        let Some(tree) = test_outputs.take() else {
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
        if has_files {
            hints.push(format!("what it wrote: {place}"));
        }
        hints.push(format!(
            "to reproduce: {}",
            reproduction(self.options, &self.settings.typed, &info.target, failure.filter.as_deref())
        ));
        Ok(None)
    }
}
