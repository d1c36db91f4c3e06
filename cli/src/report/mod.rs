//! Everything that forge shows or writes about a build, drawn from its events.

pub mod files;
mod github;
mod junit;
mod memory;
mod message;
mod progress;
pub mod summary;
mod tally;
mod terminal;

use std::path::Path;

use bstr::{BString, ByteSlice};
use forge_engine::{Case, Event, OUTPUT_FOLDER, Problem, RealPath, Verdict, ViewPath};
use forge_remote::Traffic;
use forge_rules::Partition;
use serde::{Deserialize, Serialize};

use self::files::Format;
use self::github::GitHub;
pub use self::message::placed;
pub use self::tally::Reuse;
use self::tally::Tally;
use self::terminal::Terminal;
use crate::arguments::{Options, OutputChoice, Reports};
use crate::exit_status::exit_status;
use crate::origin;
use crate::tested::Tested;

const MOST_TROUBLES: usize = 50;

/// Makes the paths in what actions say lead to the user's files, so that an editor can jump to them.
#[derive(Clone)]
struct Checkout(Option<BString>);

impl Checkout {
    fn show(&self, text: &[u8]) -> Vec<u8> {
        let Some(root) = &self.0 else { return text.to_vec() };
        let named = ViewPath::named_sources(ViewPath::new(root).name());
        text.replace(named, "/forge/src").replace("/forge/src", root)
    }
}

/// One test target, as the history keeps it.
#[derive(Serialize, Deserialize)]
pub struct TestResult {
    target: String,
    counts: [usize; 5],
    troubles: Vec<Case>,
}

pub struct Report {
    pub tally: Tally,
    /// Of a partition.
    pub tested: Option<Tested>,
    terminal: Terminal,
    checkout: Checkout,
    root: Option<RealPath>,
    github: Option<GitHub>,
    partition: Option<Partition>,
}

impl Report {
    pub fn new(root: Option<&RealPath>) -> Self {
        let checkout = Checkout(root.map(|root| root.as_bytes().into()));
        Self {
            tally: Tally::default(),
            tested: None,
            terminal: Terminal::new(checkout.clone()),
            checkout,
            root: root.cloned(),
            github: None,
            partition: None,
        }
    }

    pub fn of_build(root: &RealPath, options: &Options) -> Self {
        let mut report =
            Self { partition: options.tests.partition, github: GitHub::if_there(root), ..Self::new(Some(root)) };
        // Tests write to it themselves.
        report.terminal.is_live &=
            options.tests.run_under.is_none() && !matches!(options.tests.test_output, OutputChoice::Streamed);
        report
    }

    pub fn leave_the_terminal_alone(&mut self) {
        self.terminal.is_live = false;
    }

    pub fn clear_the_screen(&self) {
        self.terminal.clear();
    }

    /// The last line of each build under `forge watch`.
    pub fn show_watching(&self, has_passed: bool) {
        self.terminal.print(message::watching(has_passed));
    }

    pub fn test_results(&self) -> Vec<TestResult> {
        let is_a_trouble = |case: &&Case| !matches!(case.verdict, Verdict::Passed | Verdict::Skipped);
        let shown = |case: &Case| Case { message: case.message.replace("/forge/src/", ""), ..case.clone() };
        let tests = self.tally.tests.iter().map(|(target, test)| TestResult {
            target: target.clone(),
            counts: test.counts(),
            troubles: test.cases.iter().filter(is_a_trouble).take(MOST_TROUBLES).map(shown).collect(),
        });
        tests.collect()
    }

    pub fn take(&mut self, event: Event) {
        self.tally.count(&event);
        self.github.iter_mut().for_each(|github| github.take(&event));
        self.terminal.show(&event, &self.tally);
    }

    /// What has gone to and from the remote cache so far.
    pub fn set_cache_traffic(&mut self, traffic: Traffic) {
        self.tally.traffic = Some(traffic);
        self.terminal.update_progress(&self.tally);
    }

    pub fn set_farm_traffic(&mut self, traffic: Traffic) {
        self.tally.farm_traffic = Some(traffic);
    }

    /// Says the last words, writes the files asked for, and gives the exit status.
    pub fn close(mut self, reports: Option<&Reports>, outcome: Result<(), Problem>) -> u8 {
        if let Err(problem) = outcome {
            self.take(Event::Problem(problem));
        }
        reports.into_iter().for_each(|reports| self.write_reports(reports));
        self.terminal.close(&self.tally, reports.is_some());
        if let Some(Err(error)) = self.github.take().map(|github| github.close(&self.tally)) {
            self.take(Event::Warning(format!("the job's summary was not written: {error}")));
        }
        exit_status(&self.tally.blames)
    }

    /// As [`Self::close`], where nothing was built.
    pub fn close_merge(mut self, reports: &Reports) -> u8 {
        self.write_reports(reports);
        self.close(None, Ok(()))
    }

    fn write_reports(&mut self, reports: &Reports) {
        if let Some(path) = &reports.junit {
            self.write(path, Format::JUnit, junit::to_xml(&self.tally, &self.checkout));
        }
        if let Some(path) = &reports.memory_svg {
            if self.tally.ran.is_empty() {
                self.take(Event::Warning(
                    "no action ran, so there is no memory to draw: tag the target `no-cache`".into(),
                ));
            }
            let svg = memory::to_svg(self.tally.ran.iter().map(|ran| (&ran.info, &ran.memory)));
            self.write(path, Format::MemoryChart, svg.map(String::into_bytes).map_err(std::io::Error::other));
        }
        if let Some(path) = &reports.summary_json {
            let root = self.root.as_ref().filter(|_| !self.tally.tests.is_empty() || self.partition.is_some());
            let commit = root.and_then(|root| origin::commit(root.as_path()));
            let tested = self.tested.take();
            self.write(path, Format::Summary, summary::to_json(&self.tally, commit, self.partition, tested));
        }
    }

    fn write(&mut self, path: &Path, format: Format, text: std::io::Result<Vec<u8>>) {
        let forge_out = self.root.as_ref().map(|root| root.join(OUTPUT_FOLDER));
        let written =
            text.map_err(Problem::from).and_then(|text| files::write(path, format, &text, forge_out.as_ref()));
        if let Err(problem) = written {
            self.take(Event::Problem(problem));
        }
    }
}

impl Reports {
    pub fn paths(&self) -> Vec<&Path> {
        [&self.junit, &self.memory_svg, &self.summary_json].into_iter().filter_map(Option::as_deref).collect()
    }

    /// Says now, and not after hours of building, that a report cannot be written where it is wanted.
    pub fn check_paths(&self) -> Result<(), Problem> {
        let wanted = [
            (&self.junit, Format::JUnit),
            (&self.memory_svg, Format::MemoryChart),
            (&self.summary_json, Format::Summary),
        ];
        for (path, format) in wanted {
            if let Some(path) = path {
                files::check_replaceable(path, format)?;
            }
        }
        Ok(())
    }
}
