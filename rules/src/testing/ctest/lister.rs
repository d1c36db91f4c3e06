//! Asks CTest for its tests: once for all, and again for one whose program an earlier test makes.

use std::io::Read;

use bstr::BString;
use forge_cache::Entry;
use forge_engine::{Action, RunError, ViewPath};
use serde::Serialize;

use super::apply;
use super::listing::{self, Properties, Variables};
use crate::testing::ProcessSpawner;

pub(super) const LISTING: &str = "/forge/test/listing.json";
/// Prints the one that belongs to the project's CMake. Another may be too old for the scripts that it has to run.
const OWN_CTEST: &str = "sed -n s/^CMAKE_CTEST_COMMAND:INTERNAL=//p CMakeCache.txt";
const CTESTS_LOG: &str = "Testing/Temporary/LastTest.log";

/// The command that writes [`LISTING`], in the build folder.
pub(super) fn arguments(template: &Action) -> Vec<BString> {
    let script = format!("exec \"$({OWN_CTEST})\" --show-only=json-v1 \"$@\" > {LISTING}");
    ["/bin/sh", "-c", &script, "ctest"].map(Into::into).into_iter().chain(template.arguments.clone()).collect()
}

/// CTest lists no command for a program that is missing, so this one lists in the view of the test itself.
#[derive(Serialize)]
pub(super) struct Lister {
    arguments: Vec<BString>,
    /// Undoes the test's own, which CTest does not have while it looks for the program.
    variables: Variables,
}

impl Lister {
    pub fn new(template: &Action, properties: &Properties) -> Self {
        let touched = properties.variables(|_| None).unwrap_or_default().into_keys();
        let variables = touched.map(|name| (name.clone(), template.variable(&name))).collect();
        Self { arguments: arguments(template), variables }
    }

    /// Empty if the program is still missing.
    pub fn command(&self, spawner: &mut ProcessSpawner<'_>, name: &str) -> Result<Vec<String>, RunError> {
        let folder = spawner.processes().action().working_folder.clone();
        let run = spawner.processes().run_process(Box::new(|command| {
            apply(&self.variables, command);
            (command.arguments, command.working_folder) = (self.arguments.clone(), ViewPath::build());
            command.discard.push(ViewPath::build().join(CTESTS_LOG));
        }))?;
        let mut printed = Vec::new();
        if let Some(Entry::File { digest, .. }) = run.layer.get(&ViewPath::new(LISTING)) {
            spawner.store().open_blob(digest)?.read_to_end(&mut printed)?;
        }
        // Tests of different folders may have one name.
        let mut tests = listing::parse(&printed).unwrap_or_default();
        tests.retain(|test| test.name == name && test.properties.working_folder() == folder);
        Ok(tests.pop().filter(|_| tests.is_empty()).map(|test| test.command).unwrap_or_default())
    }
}
