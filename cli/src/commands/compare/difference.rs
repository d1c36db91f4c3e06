//! The differences that have been found, and how they are shown.

use std::fmt::Write as _;
use std::os::unix::ffi::OsStringExt;

use bstr::{BString, ByteSlice};
use forge_engine::{Blame, Problem, Secrets};

use crate::secrets::{is_a_secret_name, may_be_a_secret};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Build,
    Command,
    Generated,
    Installed,
    Verdict,
}

pub struct Differences {
    found: Vec<String>,
    /// How many things of each topic have been compared.
    compared: [usize; 5],
    /// The label of the project that is being compared.
    pub project: String,
    pub hints: Vec<String>,
    secrets: Secrets,
}

impl Differences {
    pub fn new() -> Self {
        // The plain build has all of the user's variables, and may write one into a file.
        let mut secrets = Vec::new();
        for (name, value) in std::env::vars_os() {
            if is_a_secret_name(&name.to_string_lossy()) && may_be_a_secret(&value.to_string_lossy()) {
                secrets.push(BString::from(value.into_vec()));
            }
        }
        Self { found: Vec::new(), compared: [0; 5], project: String::new(), hints: Vec::new(), secrets: secrets.into() }
    }

    pub fn count(&mut self, topic: Topic) {
        self.compared[topic as usize] += 1;
    }

    /// Notes that `aspect` of `subject`, such as the mode of a file, is `plain` on one side and `forge` on the other.
    pub fn add(&mut self, topic: Topic, subject: &str, aspect: &str, plain: &str, forge: &str) {
        let topic = match topic {
            Topic::Build => "build",
            Topic::Command => "command",
            Topic::Generated => "generated",
            Topic::Installed => "installed",
            Topic::Verdict => "verdict",
        };
        let mut text = format!("{} {topic} {subject}: {aspect}", self.project);
        for (side, value) in [("plain", plain), ("forge", forge)] {
            write!(text, "\n  {side}: {}", value.replace('\n', "\n         ")).ok();
        }
        // A file's text must not steer the terminal.
        let text = self.secrets.mask_text(&text).replace(|c: char| c.is_control() && !matches!(c, '\n' | '\t'), "?");
        self.found.push(text);
    }

    /// A part of `line` that is short enough to show, and that holds the byte at `position`.
    pub fn excerpt(&self, line: &[u8], position: usize) -> String {
        const MARGIN: usize = 100;
        let line = self.secrets.mask(line);
        let start = position.min(line.len()).saturating_sub(MARGIN);
        let end = line.len().min(start + 2 * MARGIN);
        let before = if start > 0 { "..." } else { "" };
        let after = if end < line.len() { "..." } else { "" };
        let part = line[start..end].to_str_lossy();
        format!("{before}{}{after}", part.trim_end_matches('\n').replace('\r', "\\r"))
    }

    pub fn printed(&self) -> Vec<String> {
        self.found.clone()
    }

    /// Says what has matched, or how much has not.
    pub fn verdict(&self, with_tests: bool) -> Result<String, Problem> {
        if !self.found.is_empty() {
            let message = format!("{} from the plain build", counted(self.found.len(), "difference"));
            return Err(Problem { hints: self.hints.clone(), ..Problem::new(Blame::Action, message) });
        }
        let count = |topic: Topic, noun: &str| counted(self.compared[topic as usize], noun);
        let verdicts = if with_tests { count(Topic::Verdict, "verdict") } else { "verdicts left out".to_owned() };
        Ok(format!(
            "no difference: {}, {}, {}, {verdicts}",
            count(Topic::Command, "command"),
            count(Topic::Generated, "generated file"),
            count(Topic::Installed, "installed file"),
        ))
    }
}

fn counted(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
