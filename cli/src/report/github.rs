//! Annotations and a job summary for GitHub Actions, which takes commands from what a step prints.

use std::fmt::Write as _;
use std::io::{self, Write as _};

use bstr::ByteSlice;
use forge_engine::{Blame, Event, Finished, Problem, Verdict};

use super::tally::Tally;
use crate::environment::variable;

/// GitHub shows no more for a step.
const MOST_ANNOTATIONS: usize = 10;
const MOST_TARGETS: usize = 200;

pub(super) struct GitHub {
    /// Until it is printed again, nothing that an action prints is a command.
    token: String,
    /// From the repository's root to the workspace's.
    prefix: String,
    /// Each with the id of the shard whose case it is about.
    annotations: Vec<(Option<usize>, String)>,
}

fn data(text: &str) -> String {
    format!("{text:.2000}").replace('%', "%25").replace('\r', "%0D").replace('\n', "%0A")
}

fn property(text: &str) -> String {
    data(text).replace(':', "%3A").replace(',', "%2C")
}

/// As a cell of a table, in which nothing is markup.
fn cell(text: &str) -> String {
    let quote =
        |c: char| if c.is_alphanumeric() || c == ' ' { c.to_string() } else { format!("&#{};", u32::from(c).max(32)) };
    text.chars().take(200).map(quote).collect()
}

/// The first `/forge/src/FILE:LINE` in a text.
fn place_in(text: &str) -> Option<(&str, usize)> {
    text.split("/forge/src/").skip(1).find_map(|rest| {
        let (file, rest) = rest.lines().next()?.split_once(':')?;
        Some((file, rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?))
    })
}

impl GitHub {
    pub fn if_there(root: &forge_engine::RealPath) -> Option<Self> {
        variable("GITHUB_ACTIONS").filter(|value| value == "true")?;
        let prefix = variable("GITHUB_WORKSPACE")
            .and_then(|top| Some(root.under(&*top)?.to_string()))
            .filter(|it| !it.is_empty());
        let token = uuid::Uuid::new_v4().simple().to_string();
        writeln!(io::stderr(), "::stop-commands::{token}").ok();
        Some(Self { token, prefix: prefix.map(|prefix| prefix + "/").unwrap_or_default(), annotations: Vec::new() })
    }

    fn annotate(&mut self, shard: Option<usize>, title: &str, place: Option<(&str, usize)>, message: &str) {
        let place =
            place.map(|(file, line)| format!("file={},line={line},", property(&format!("{}{file}", self.prefix))));
        if self.annotations.len() < MOST_ANNOTATIONS {
            let message = data(&message.replace("/forge/src/", ""));
            let text = format!("::error {}title={}::{message}\n", place.unwrap_or_default(), property(title));
            self.annotations.push((shard, text));
        }
    }

    pub fn take(&mut self, event: &Event) {
        match event {
            Event::Finished(Finished { failure: Some(failure), cases, info, id, .. })
                if failure.problem.blame == Blame::Test =>
            {
                for case in cases.iter().filter(|case| case.verdict == Verdict::Failed) {
                    self.annotate(
                        Some(*id),
                        &format!("{} {}", info.target, case.shown_name()),
                        place_in(&case.message),
                        &case.message,
                    );
                }
            }
            Event::Finished(Finished { failure: Some(failure), output, .. }) => {
                let error = output.lines().find(|line| line.contains_str("error")).unwrap_or(output).to_str_lossy();
                self.annotate(None, &failure.problem.message, place_in(&error), &error);
            }
            Event::Problem(Problem { message, location, .. }) => {
                self.annotate(None, "forge", location.as_ref().map(|it| (&*it.file, it.line)), message)
            }
            Event::CannotRun { info, problem, .. } => {
                self.annotate(None, &info.target, None, &format!("{} {problem}", info.target))
            }
            Event::Discarded { id } => self.annotations.retain(|(shard, _)| *shard != Some(*id)),
            _ => {}
        }
    }

    pub fn close(self, tally: &Tally) -> io::Result<()> {
        let annotations = String::from_iter(self.annotations.into_iter().map(|(_, text)| text));
        write!(io::stderr(), "::{}::\n{annotations}", self.token).ok();
        let Some(path) = variable("GITHUB_STEP_SUMMARY") else { return Ok(()) };
        let outcome = if tally.blames.is_empty() { "Done" } else { "Failed" };
        let mut text =
            format!("### forge: {outcome}\n\n{} actions ran, and {} were cached.\n\n", tally.ran.len(), tally.cached());
        if !tally.tests.is_empty() {
            text += "| Test | Passed | Failed | Flaky | Skipped | Not run |\n|---|--:|--:|--:|--:|--:|\n";
        }
        for (label, test) in tally.tests.iter().take(MOST_TARGETS) {
            writeln!(text, "| {} | {} |", cell(label), test.counts().map(|count| count.to_string()).join(" | ")).ok();
        }
        fs_err::OpenOptions::new().append(true).create(true).open(path)?.write_all((text + "\n").as_bytes())
    }
}
