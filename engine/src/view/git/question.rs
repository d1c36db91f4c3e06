//! One Git command of an action, and the path by which `wrapper.sh` asks for its answer.
//!
//! The path is `/forge/git/questions/HEX/HEX/.../answer`. Together the pieces spell the working folder, the time zone and
//! the arguments, each ended by a NUL.

use std::fmt;

use bstr::{BString, ByteSlice};
use forge_sandbox::ViewPath;
use serde::Serialize;

const QUESTIONS: &str = "/forge/git/questions";

#[derive(Serialize)]
pub(crate) struct GitQuestion {
    pub(super) working_folder: ViewPath,
    pub(super) time_zone: String,
    pub(super) arguments: Vec<BString>,
}

impl GitQuestion {
    pub fn at(path: &ViewPath) -> Option<Self> {
        let pieces = path.under(QUESTIONS)?.strip_suffix(b"/answer")?;
        let text = hex::decode(pieces.replace("/", "")).ok()?;
        let mut words = text.strip_suffix(b"\0")?.split_str("\0");
        Some(Self {
            working_folder: ViewPath::new(words.next()?),
            time_zone: words.next()?.to_str().ok()?.to_owned(),
            arguments: words.map(BString::from).collect(),
        })
    }

    pub(super) fn mentions(&self, text: &str) -> bool {
        self.arguments.iter().any(|argument| argument.contains_str(text))
    }

    pub(super) fn has_any_of(&self, words: &[&str]) -> bool {
        self.arguments.iter().any(|argument| words.iter().any(|word| argument == word))
    }
}

/// Whether `path` can be one of the folders above a question.
pub(super) fn is_on_the_way(path: &ViewPath) -> bool {
    path.under(QUESTIONS).is_some_and(|pieces| pieces.iter().all(|byte| byte.is_ascii_hexdigit() || *byte == b'/'))
}

impl fmt::Display for GitQuestion {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "git {}", bstr::join(" ", &self.arguments).as_bstr())
    }
}
