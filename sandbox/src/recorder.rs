//! Records a command's footprint, by noting each question on its way to the view.

use std::sync::Arc;

use bstr::BString;
use forge_cache::FileTime;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Ask, Content, Error, Item, Kind, Question, View, ViewPath};

pub(crate) struct Recorder {
    /// The view itself. A question that is put to it directly does not enter the footprint.
    pub view: Arc<dyn View>,
    /// A moment before the command started.
    pub started: FileTime,
    asked: Mutex<FxHashMap<ViewPath, Ask>>,
    first_error: Mutex<Option<Error>>,
}

impl Recorder {
    pub fn new(view: Arc<dyn View>) -> Self {
        Self { view, started: FileTime::now(), asked: Mutex::default(), first_error: Mutex::default() }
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

    /// Takes out all the questions so far, sorted.
    pub fn footprint(&self) -> Vec<Question> {
        let mut questions: Vec<_> = self.asked.lock().drain().map(|(path, ask)| Question { path, ask }).collect();
        questions.sort_unstable();
        questions
    }
}
