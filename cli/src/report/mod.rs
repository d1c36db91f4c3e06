//! Everything that forge shows or writes about a build, drawn from its events.

mod junit;
mod message;
mod progress;
mod summary;
mod tally;
mod terminal;

use std::path::Path;

use bstr::{BString, ByteSlice};
use forge_engine::{Blame, Event, Problem, RealPath};

use self::tally::Tally;
use self::terminal::Terminal;
use crate::arguments::Options;

/// Where several hold, the first counts.
const EXIT_STATUSES: [(Blame, u8); 7] = [
    (Blame::Interrupt, 130),
    (Blame::Input, 2),
    (Blame::Action, 1),
    (Blame::Test, 3),
    (Blame::Machine, 5),
    (Blame::Transient, 5),
    (Blame::NoTests, 4),
];

pub fn exit_status(blames: &[Blame]) -> u8 {
    EXIT_STATUSES.iter().find(|(blame, _)| blames.contains(blame)).map_or(0, |(_, status)| *status)
}

/// Makes the paths in what actions say lead to the user's files, so that an editor can jump to them.
#[derive(Clone)]
struct Checkout(Option<BString>);

impl Checkout {
    fn show(&self, text: &[u8]) -> Vec<u8> {
        self.0.as_ref().map_or_else(|| text.to_vec(), |root| text.replace("/forge/src", root))
    }
}

pub struct Report {
    pub tally: Tally,
    terminal: Terminal,
    checkout: Checkout,
}

impl Report {
    pub fn new(root: Option<&RealPath>) -> Self {
        let checkout = Checkout(root.map(|root| root.as_bytes().into()));
        Self { tally: Tally::default(), terminal: Terminal::new(checkout.clone()), checkout }
    }

    pub fn take(&mut self, event: Event) {
        self.tally.count(&event);
        self.terminal.show(&event, &self.tally);
    }

    /// Says the last words, writes the files asked for, and gives the exit status.
    pub fn close(mut self, options: Option<&Options>, outcome: Result<(), Problem>) -> u8 {
        if let Err(problem) = outcome {
            self.take(Event::Problem(problem));
        }
        if let Some(path) = options.and_then(|options| options.junit.as_ref()) {
            self.write(path, junit::to_xml(&self.tally, &self.checkout));
        }
        if let Some(path) = options.and_then(|options| options.summary_json.as_ref()) {
            self.write(path, summary::to_json(&self.tally));
        }
        self.terminal.close(&self.tally, options.is_some());
        exit_status(&self.tally.blames)
    }

    fn write(&mut self, path: &Path, text: std::io::Result<String>) {
        let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
        if let Err(error) = folder.map_or(Ok(()), fs_err::create_dir_all).and_then(|()| fs_err::write(path, text?)) {
            self.take(Event::Problem(error.into()));
        }
    }
}
