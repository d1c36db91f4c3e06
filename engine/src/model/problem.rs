//! An error for a person to read, tagged with whose fault it is.

use std::{fmt, io};

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Blame {
    /// The user asked forge to stop.
    Interrupt,
    /// The command line, the settings or a BUILD file.
    Input,
    Action,
    Test,
    Machine,
    NoTests,
    /// The cache lost something, or a file changed under forge. Starting the build again mends it.
    Transient,
    /// A file was saved during the build. Starting again builds what had read it, and the cache is not in doubt.
    Edited,
    /// The build has learnt too late how it should have run, such as the order of two actions. Starting again uses that.
    Lesson,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Problem {
    pub blame: Blame,
    pub message: String,
    pub hints: Vec<String>,
    pub location: Option<Box<Location>>,
}

/// A place in a file that a user wrote.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Location {
    pub file: String,
    /// From 1.
    pub line: usize,
    pub text: String,
    /// The bytes of `text` to underline.
    pub span: std::ops::Range<usize>,
}

impl Location {
    /// The first line of the bytes `span` in `source`.
    pub fn new(file: &str, source: &str, span: std::ops::Range<usize>) -> Self {
        let start = source.floor_char_boundary(span.start);
        let line_start = source[..start].rfind('\n').map_or(0, |newline| newline + 1);
        let text = source[line_start..].lines().next().unwrap_or_default();
        let within = |offset: usize| text.floor_char_boundary(offset.saturating_sub(line_start));
        Self {
            file: file.to_owned(),
            line: source[..start].matches('\n').count() + 1,
            text: text.to_owned(),
            span: within(start)..within(span.end.max(start)),
        }
    }
}

impl Problem {
    pub fn new(blame: Blame, message: impl Into<String>) -> Self {
        Self { blame, message: message.into(), hints: Vec::new(), location: None }
    }

    pub fn input(message: impl Into<String>) -> Self {
        Self::new(Blame::Input, message)
    }

    pub fn hint(mut self, hint: impl Into<String>) -> Self {
        self.hints.push(hint.into());
        self
    }

    /// Keeps the place that the problem has already, which is the more exact one.
    pub fn at(mut self, location: &Location) -> Self {
        self.location.get_or_insert_with(|| Box::new(location.clone()));
        self
    }

    pub fn about(mut self, subject: impl fmt::Display) -> Self {
        self.message = format!("{subject}: {}", self.message);
        self
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Problem {}

impl From<io::Error> for Problem {
    fn from(error: io::Error) -> Self {
        let mut problem = Self::new(Blame::Machine, error.to_string());
        problem.hints.extend(forge_cache::is_out_of_space(&error).then(|| forge_cache::SPACE_CURE.into()));
        problem
    }
}

impl From<forge_cache::Error> for Problem {
    fn from(error: forge_cache::Error) -> Self {
        use forge_cache::Error::{Changed, DamagedIndex, Index, Io, LazyBlobUnavailable, Lost};
        let blame = match error {
            LazyBlobUnavailable(message, hint) => return Self::new(Blame::Action, message).hint(hint),
            Lost(_) | DamagedIndex | Changed(_) => Blame::Transient,
            Io(error) => return error.into(),
            Index { .. } => Blame::Machine,
        };
        Self::new(blame, error.to_string())
    }
}

impl From<forge_sandbox::Error> for Problem {
    fn from(error: forge_sandbox::Error) -> Self {
        use forge_sandbox::Error::{
            Ambiguous, Cache, FarmFailed, RunLocallyInstead, Stopped, TooDeep, Unanswerable, Unavailable,
        };
        let message = error.to_string();
        match error {
            Stopped => Self::new(Blame::Interrupt, message),
            RunLocallyInstead(_) => Self::new(Blame::Machine, message),
            Unavailable { cure, .. } | FarmFailed { hint: cure, .. } => Self::new(Blame::Machine, message).hint(cure),
            Ambiguous { .. } => Self::new(Blame::Action, message)
                .hint("give the two files different names, or make one writer depend on the other"),
            Unanswerable { hint, .. } => Self::new(Blame::Action, message).hint(hint),
            TooDeep(_) => Self::new(Blame::Action, message).hint("look for a folder that is copied into itself"),
            Cache(error) => error.into(),
        }
    }
}
