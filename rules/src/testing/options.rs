//! What the command line says about tests.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use forge_engine::Secrets;
use serde::{Deserialize, Serialize};

use super::Timings;

#[derive(Clone, Default, Serialize)]
pub struct TestOptions {
    /// In the words of each test's own tool.
    pub filter: Option<String>,
    pub environment: BTreeMap<String, String>,
    /// Those of its values that are masked, and kept out of every cache.
    pub secrets: Secrets,
    /// Whether one of them must not go to a farm.
    pub stays_local: bool,
    pub output: TestOutput,
    /// How many more times each shard runs.
    pub repeats: u32,
    /// A piece of shell that goes before each test's command.
    pub run_under: Option<String>,
    pub partition: Option<Partition>,
    /// For dividing the cases among the partitions.
    pub timings: Timings,
    pub coverage: bool,
    /// Whether the user lets tests with the tag `no-sandbox` run.
    pub allows_no_sandbox: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub enum TestOutput {
    #[default]
    Errors,
    All,
    Streamed,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// From 1.
    pub index: usize,
    pub count: usize,
}

impl FromStr for Partition {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let numbers =
            text.split_once('/').and_then(|(index, count)| Some((index.parse().ok()?, count.parse::<u16>().ok()?)));
        let partition = numbers.map(|(index, count)| Self { index, count: count.into() });
        partition.filter(|it| (1..=it.count).contains(&it.index)).ok_or("it is I/N, with I from 1 to N")
    }
}

impl fmt::Display for Partition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.index, self.count)
    }
}

/// `smoke+gfx942,quick,-nightly`. As in Bazel, a term that only says what to leave out does so for all the others.
#[derive(Clone, Default, Serialize)]
pub struct TagFilter(Vec<Vec<(String, bool)>>);

impl TagFilter {
    pub(crate) fn admits(&self, has: impl Fn(&str) -> bool) -> bool {
        let holds = |term: &Vec<(String, bool)>| term.iter().all(|(tag, is_wanted)| has(tag) == *is_wanted);
        let (choices, bans): (Vec<_>, Vec<_>) =
            self.0.iter().partition(|term| term.iter().any(|(_, is_wanted)| *is_wanted));
        bans.into_iter().all(holds) && (choices.is_empty() || choices.into_iter().any(holds))
    }
}

impl FromStr for TagFilter {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let tag = |word: &str| match word.trim().strip_prefix('-').map_or((word.trim(), true), |tag| (tag, false)) {
            ("", _) => Err("a tag is missing: write them as in smoke+gfx942,-nightly"),
            (tag, is_wanted) => Ok((tag.to_owned(), is_wanted)),
        };
        text.split(',').map(|term| term.split('+').map(tag).collect()).collect::<Result<_, _>>().map(Self)
    }
}
