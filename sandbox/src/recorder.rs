//! Notes each question on its way to the view.

use std::sync::Arc;

use bstr::BString;
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{Ask, Content, Error, Item, Kind, Question, View, ViewPath};

pub(crate) struct Recorder {
    /// What is asked of it directly is not noted.
    pub view: Arc<dyn View>,
    asked: Mutex<FxHashMap<ViewPath, Ask>>,
    first_error: Mutex<Option<Error>>,
}

impl Recorder {
    pub fn new(view: Arc<dyn View>) -> Self {
        Self { view, asked: Mutex::default(), first_error: Mutex::default() }
    }

    pub fn note(&self, path: &ViewPath, ask: Ask) {
        let mut asked = self.asked.lock();
        let deepest = asked.entry(path.clone()).or_insert(ask);
        *deepest = ask.max(*deepest);
    }

    pub fn has_asked_about(&self, path: &ViewPath) -> bool {
        self.asked.lock().contains_key(path)
    }

    /// The caller notes the size, if it passes that on.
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

    /// Keeps the cause of an error that the command cannot be told.
    pub fn fail(&self, error: Error) {
        self.first_error.lock().get_or_insert(error);
    }

    pub fn take_error(&self) -> Option<Error> {
        self.first_error.lock().take()
    }

    pub fn footprint(&self) -> Vec<Question> {
        let mut questions: Vec<_> = self.asked.lock().drain().map(|(path, ask)| Question { path, ask }).collect();
        questions.sort_unstable();
        questions
    }
}
