//! The live display at the bottom of a terminal: a bar, and a line for each running action and each download.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use indicatif::{MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};

use super::tally::Tally;

const REDRAW_INTERVAL: Duration = Duration::from_millis(200);
const MOST_LINES: usize = 12;

pub(super) struct Progress {
    lines: MultiProgress,
    total: ProgressBar,
    running: HashMap<usize, ProgressBar>,
    /// Those that wait for a worker.
    queued: HashSet<usize>,
    transfers: HashMap<String, ProgressBar>,
}

fn line(template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| ProgressStyle::default_bar());
    ProgressBar::no_length().with_style(style.progress_chars("=> ")).with_finish(ProgressFinish::AndClear)
}

impl Progress {
    pub fn new() -> Self {
        let lines = MultiProgress::new();
        let total = lines.add(line("[{bar:24.green}] {pos}/{len}  {elapsed}  {wide_msg}"));
        total.enable_steady_tick(REDRAW_INTERVAL);
        Self { lines, total, running: HashMap::new(), queued: HashSet::new(), transfers: HashMap::new() }
    }

    pub fn update(&self, tally: &Tally) {
        self.total.set_length(tally.needed as u64);
        self.total.set_position(tally.finished as u64);
        let uploads = if tally.traffic.is_some_and(|it| it.entries_not_uploaded > 0) { ", uploading" } else { "" };
        let queued = if self.queued.is_empty() { String::new() } else { format!(", {} queued", self.queued.len()) };
        self.total.set_message(format!("{} ran, {} cached{queued}{uploads}", tally.ran.len(), tally.cached()));
    }

    pub fn start(&mut self, id: usize, name: String) {
        self.end(id);
        if self.running.len() < MOST_LINES {
            let running = self.lines.add(line("  {elapsed:>4.dim}  {wide_msg}").with_message(name));
            running.enable_steady_tick(REDRAW_INTERVAL);
            self.running.insert(id, running);
        }
    }

    /// The lines are for what runs.
    pub fn queue(&mut self, id: usize) {
        self.end(id);
        self.queued.insert(id);
    }

    pub fn end(&mut self, id: usize) {
        self.queued.remove(&id);
        let ended = self.running.remove(&id);
        self.remove(ended);
    }

    pub fn transfer(&mut self, name: &str, done: u64, total: Option<u64>) {
        if !self.transfers.contains_key(name) && self.transfers.len() < MOST_LINES {
            let template = match total {
                Some(_) => "  [{bar:16.cyan}] {bytes:>10} of {total_bytes:<10}  {wide_msg}",
                None => "  {elapsed:>4.dim}  fetching {wide_msg}",
            };
            let transfer = self.lines.add(line(template).with_message(name.to_owned()));
            transfer.enable_steady_tick(REDRAW_INTERVAL);
            self.transfers.insert(name.to_owned(), transfer);
        }
        if let Some(transfer) = self.transfers.get(name) {
            transfer.set_length(total.unwrap_or(done));
            transfer.set_position(done);
        }
    }

    pub fn end_transfer(&mut self, name: &str) {
        let ended = self.transfers.remove(name);
        self.remove(ended);
    }

    fn remove(&self, line: Option<ProgressBar>) {
        if let Some(line) = line {
            line.finish_and_clear();
            self.lines.remove(&line);
        }
    }

    /// Takes the display away while `print` writes above it.
    pub fn suspend(&self, print: impl FnOnce()) {
        self.lines.suspend(print);
    }
}
