//! The made-up paths that a footprint has in place of a program's content, if a [`crate::Selection`] covers that.

use bstr::BStr;
use forge_cache::Key;
use forge_sandbox::{Content, Error, Item, View, ViewPath};

use super::ActionView;

const CODE_RUN: &str = "/forge/selection/run";
const MODULES: &str = "/forge/selection/modules";
const BINDINGS: &str = "/forge/selection/bindings";

pub(crate) enum SelectionQuestion<'a> {
    /// See [`crate::Selection::answer`].
    CodeRun(&'a BStr),
    /// Whether the selection still covers this file.
    Module(ViewPath),
    /// See [`crate::Selection::bindings_of`].
    Bindings(ViewPath),
}

impl<'a> SelectionQuestion<'a> {
    pub fn at(path: &'a ViewPath) -> Option<Self> {
        let under = |folder: &str| path.under(folder).filter(|rest| !rest.is_empty());
        under("/forge/selection")?;
        if let Some(module) = under(MODULES) {
            return Some(Self::Module(ViewPath::root().join(module)));
        }
        if let Some(library) = under(BINDINGS) {
            return Some(Self::Bindings(ViewPath::root().join(library)));
        }
        under(CODE_RUN).map(Self::CodeRun)
    }

    pub fn path(&self) -> ViewPath {
        match self {
            Self::CodeRun(code) => ViewPath::new(CODE_RUN).join(code),
            Self::Module(module) => ViewPath::new(MODULES).join(&module.as_bytes()[1..]),
            Self::Bindings(library) => ViewPath::new(BINDINGS).join(&library.as_bytes()[1..]),
        }
    }
}

impl ActionView {
    pub(crate) fn answer_from_the_selection(&self, question: &SelectionQuestion<'_>) -> Result<Option<Key>, Error> {
        let Some(selection) = &self.selection else { return Ok(None) };
        Ok(match question {
            SelectionQuestion::CodeRun(code) => selection.answer(code),
            SelectionQuestion::Module(module) => Some(Key::of(&selection.modules().contains(module))),
            SelectionQuestion::Bindings(library) if matches!(self.look_up(library)?, Some(Item::File { .. })) => {
                match self.open(library)? {
                    Content::File(file) => selection.bindings_of(library, file),
                    Content::Bytes(_) => None,
                }
            }
            SelectionQuestion::Bindings(_) => None,
        })
    }
}
