//! What an action can learn of its surroundings other than by a file of its view.
//!
//! A footprint holds such a question as a made-up path, so it is stored, shared and explained like any other.

use forge_sandbox::ViewPath;

const FOLDER: &str = "/forge/facts";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fact {
    /// The run saw the real order of all times, and not that of a fresh clone.
    RealTimes,
}

impl Fact {
    const ALL: [Self; 1] = [Self::RealTimes];

    fn name(self) -> &'static str {
        match self {
            Self::RealTimes => "real times",
        }
    }

    pub fn path(self) -> ViewPath {
        ViewPath::new(FOLDER).join(self.name())
    }

    pub fn at(path: &ViewPath) -> Option<Self> {
        let name = path.under(FOLDER)?;
        Self::ALL.into_iter().find(|fact| name == fact.name())
    }
}
