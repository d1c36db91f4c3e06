//! What a person sees while forge runs. All of it goes to standard error.

use std::collections::HashSet;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use forge_engine::{Blame, Event, Failure, Finished};

use super::Checkout;
use super::message::{self, styled};
use super::progress::Progress;
use super::tally::Tally;

/// A build that runs nothing shows its progress only once it has taken this long.
const QUIET_START: Duration = Duration::from_millis(700);

pub(super) struct Terminal {
    started: Instant,
    checkout: Checkout,
    pub is_live: bool,
    /// Drawn once an action runs, so that a quick build does not flicker.
    progress: Option<Progress>,
    /// One cause, such as a machine that cannot sandbox, may fail many actions.
    said: HashSet<String>,
}

impl Terminal {
    pub fn new(checkout: Checkout) -> Self {
        let is_live = io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
        Self { started: Instant::now(), checkout, is_live, progress: None, said: HashSet::new() }
    }

    pub fn show(&mut self, event: &Event, tally: &Tally) {
        if self.is_live && matches!(event, Event::Finished(_)) && self.started.elapsed() > QUIET_START {
            self.progress.get_or_insert_with(Progress::new);
        }
        match event {
            Event::Started { id, info } if self.is_live => {
                self.progress.get_or_insert_with(Progress::new).start(*id, info.to_string())
            }
            Event::Queued { id } => self.progress.iter_mut().for_each(|progress| progress.queue(*id)),
            Event::Placed { id, info, placement } => {
                let name = format!("{info} {}", message::placed(placement));
                self.progress.iter_mut().for_each(|progress| progress.start(*id, name.clone()))
            }
            Event::Transfer { name, done, total } if self.is_live => {
                self.progress.get_or_insert_with(Progress::new).transfer(name, *done, *total)
            }
            Event::TransferEnded { name } => self.progress.iter_mut().for_each(|progress| progress.end_transfer(name)),
            Event::Finished(Finished { id, .. }) | Event::TakenBack { id } => {
                self.progress.iter_mut().for_each(|progress| progress.end(*id))
            }
            _ => {}
        }
        match event {
            Event::Finished(finished) => self.show_finished(finished, tally),
            Event::Note(note) => self.print(format!("{} {note}\n", styled("note:").cyan().bold())),
            Event::Warning(warning) | Event::RemoteTrouble(warning) => {
                self.print_once(format!("{} {warning}\n", styled("warning:").yellow().bold()))
            }
            Event::Problem(problem) => self.print_once(message::headline(problem) + &message::hints(problem)),
            _ => {}
        }
        self.update_progress(tally);
    }

    pub fn update_progress(&self, tally: &Tally) {
        if let Some(progress) = &self.progress {
            progress.update(tally);
        }
    }

    fn show_finished(&self, finished: &Finished, tally: &Tally) {
        let Finished { info, seconds, output, failure, .. } = finished;
        let mut output = self.checkout.show(output);
        output.extend(output.last().filter(|last| **last != b'\n').map(|_| b'\n'));
        if let Some(Failure { problem, arguments, .. }) = failure.as_deref() {
            let output = if problem.blame == Blame::Test { message::end_of_log(output) } else { output };
            let start = message::headline(problem) + &message::command(arguments);
            self.print([start.as_bytes(), &output, message::hints(problem).as_bytes()].concat());
        } else if !output.is_empty() || (seconds.is_some() && !self.is_live) {
            let heading = match seconds {
                Some(seconds) => {
                    let place = finished.metadata.placement.as_ref().map(|it| format!(" {}", message::placed(it)));
                    let time = message::seconds(*seconds) + &place.unwrap_or_default();
                    format!("[{}/{}] {info} ({time})", tally.finished, tally.needed)
                }
                None => format!("{info} (cached)"),
            };
            self.print([format!("{}\n", styled(heading).bold()).as_bytes(), &output].concat());
        }
    }

    pub fn close(&mut self, tally: &Tally, is_build: bool) {
        self.progress = None;
        for (label, problem) in &tally.unrun {
            self.print(message::unrun(label, problem, tally.tests.get(label)));
        }
        for (label, test) in tally.tests.iter().filter(|(_, test)| !test.cases.is_empty()) {
            self.print(self.checkout.show(message::test_target(label, test).as_bytes()));
        }
        for line in tally.traffic.as_ref().and_then(message::traffic).into_iter().chain(message::farm(tally)) {
            self.print(line);
        }
        if let Some(line) = message::reuse(&tally.reuse) {
            self.print(line);
        }
        if is_build && (tally.finished > 0 || tally.blames.is_empty()) {
            self.print(message::closing_line(tally, self.started.elapsed()));
        }
    }

    fn print_once(&mut self, text: String) {
        if self.said.insert(text.clone()) {
            self.print(text);
        }
    }

    pub fn clear(&self) {
        if self.is_live {
            console::Term::stderr().clear_screen().ok();
        }
    }

    pub fn print(&self, text: impl AsRef<[u8]>) {
        // A closed pipe is no reason to abandon a build.
        let print = || drop(io::stderr().write_all(text.as_ref()));
        match &self.progress {
            Some(progress) => progress.suspend(print),
            None => print(),
        }
    }
}
