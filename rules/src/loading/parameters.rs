//! The values of `--param`.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use forge_engine::Problem;

use crate::suggest;

pub(crate) struct Parameters {
    given: BTreeMap<String, String>,
    declared: RefCell<BTreeSet<String>>,
}

impl Parameters {
    pub fn new(given: BTreeMap<String, String>) -> Self {
        Self { given, declared: RefCell::default() }
    }

    pub(super) fn declare(&self, name: &str) -> Option<&str> {
        self.declared.borrow_mut().insert(name.to_owned());
        self.given.get(name).map(String::as_str)
    }

    /// Fails for a name that no file loaded so far has asked for.
    pub fn check_all_known(&self) -> Result<(), Problem> {
        let declared = self.declared.borrow();
        self.given.keys().find(|name| !declared.contains(*name)).map_or(Ok(()), |name| {
            let problem = Problem::input(format!("no BUILD file has a parameter `{name}`"));
            Err(suggest::among(problem, name, declared.iter().map(String::as_str)))
        })
    }
}
