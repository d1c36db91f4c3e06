//! Records a command's footprint, by noting each question on its way to the view.

use std::sync::Arc;

use bstr::{BString, ByteSlice};
use forge_cache::FileTime;
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Ask, Command, Content, Error, Item, Kind, Question, View, ViewPath};

pub(crate) struct Recorder {
    /// The view itself. A question that is put to it directly does not enter the footprint.
    pub view: Arc<dyn View>,
    /// A moment before the command started.
    pub started: FileTime,
    asked: Mutex<FxHashMap<ViewPath, Ask>>,
    first_error: Mutex<Option<Error>>,
    stats: Mutex<Stats>,
}

/// Tells the `stat` calls of the command's own program from those of the programs that it starts.
#[derive(Default)]
struct Stats {
    /// The program's name as the kernel has it. `None` if nobody wants to know whose each `stat` is.
    program: Option<Vec<u8>>,
    /// The first process that has had that name.
    own_process: Option<u32>,
    /// The process whose request is being served.
    asker: u32,
    /// The files under `/forge` that `own_process` has called `stat` on.
    own: FxHashSet<ViewPath>,
}

impl Recorder {
    pub fn new(view: Arc<dyn View>) -> Self {
        Self {
            view,
            started: FileTime::now(),
            asked: Mutex::default(),
            first_error: Mutex::default(),
            stats: Mutex::default(),
        }
    }

    /// A recorder that also gives [`crate::Run::own_stats`], if `command` has exact sizes.
    pub fn for_command(view: Arc<dyn View>, command: &Command) -> Self {
        let recorder = Self::new(view);
        if let Some(program) = command.arguments.first().filter(|_| command.exact_sizes) {
            recorder.stats.lock().program = Some([ViewPath::new(program).name().as_bytes(), b"\n"].concat());
        }
        recorder
    }

    /// Says that the next questions come from `process`.
    pub fn set_asker(&self, process: u32) {
        let stats = &mut *self.stats.lock();
        stats.asker = process;
        if let (Some(program), None) = (&stats.program, stats.own_process)
            && std::fs::read(format!("/proc/{process}/comm")).is_ok_and(|name| name == *program)
        {
            stats.own_process = Some(process);
        }
    }

    /// Notes a real `stat` of a file. Says whether later ones must be noted too, since they may be another program's.
    pub fn note_stat(&self, file: &ViewPath) -> bool {
        let stats = &mut *self.stats.lock();
        let is_own = stats.own_process == Some(stats.asker) && file.under_forge().is_some();
        if is_own {
            stats.own.insert(file.clone());
        }
        self.note(file, if is_own { Ask::Kind } else { Ask::Size });
        is_own
    }

    /// Adds a question to the footprint. For each path only the [`Ask`] that reveals most is kept.
    pub fn note(&self, path: &ViewPath, ask: Ask) {
        let mut asked = self.asked.lock();
        let deepest = asked.entry(path.clone()).or_insert(ask);
        *deepest = ask.max(*deepest);
    }

    pub fn has_asked_about(&self, path: &ViewPath) -> bool {
        self.asked.lock().contains_key(path)
    }

    /// The paths under `/forge` that have been asked about so far, sorted.
    pub fn paths_under_forge(&self) -> Vec<ViewPath> {
        let mut paths = Vec::from_iter(self.asked.lock().keys().filter(|path| path.under_forge().is_some()).cloned());
        paths.sort_unstable();
        paths
    }

    /// Notes only [`Ask::Kind`]. A caller that shows the command a file's size must note [`Ask::Size`] itself.
    pub fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error> {
        self.note(path, Ask::Kind);
        self.view.look_up(path)
    }

    pub fn open(&self, file: &ViewPath) -> Result<Content, Error> {
        self.note(file, Ask::Content);
        self.view.open(file)
    }

    pub fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        self.note(folder, Ask::Content);
        self.view.list(folder)
    }

    /// Keeps an error of the view, of which the command sees at most an errno. The first such error fails the run.
    pub fn fail(&self, error: Error) {
        self.first_error.lock().get_or_insert(error);
    }

    pub fn take_error(&self) -> Option<Error> {
        self.first_error.lock().take()
    }

    /// Gives [`crate::Run::own_stats`], and adds those to the footprint.
    pub fn take_own_stats(&self) -> Vec<ViewPath> {
        let mut files = Vec::from_iter(self.stats.lock().own.drain());
        files.retain(|file| self.asked.lock().get(file) == Some(&Ask::Kind));
        for file in &files {
            self.note(file, Ask::Size);
        }
        files
    }

    /// Takes out all the questions so far, sorted. Any `stat` that [`Self::take_own_stats`] has not given yet is among them.
    pub fn footprint(&self) -> Vec<Question> {
        self.take_own_stats();
        let mut questions: Vec<_> = self.asked.lock().drain().map(|(path, ask)| Question { path, ask }).collect();
        questions.sort_unstable();
        questions
    }
}
