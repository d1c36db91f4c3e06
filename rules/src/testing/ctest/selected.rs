//! Gets the programs of a project's discovered cases ready for `select = "functions"`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_engine::{GraphContext, variables};

use super::listing::{Listing, Test};
use super::units::{BatchKind, batch_kind};
use super::{Settings, shared_process};
use crate::testing::Tester;
use crate::testing::selection::{self, Pending, whole_file_note};

/// The variables that start the recorder. CTest would put a test's own values in their place.
const OF_THE_RECORDER: [&str; 2] = ["LD_PRELOAD", "ASAN_OPTIONS"];

pub(super) fn prepare(
    tester: &Tester,
    settings: &Settings,
    listing: &Listing,
    context: &mut GraphContext<'_>,
) -> BTreeMap<BatchKind, Pending> {
    let mut first_of_kind = BTreeMap::new();
    // Without link maps, as under `forge compare`, there is nothing to try.
    if settings.select.is_some() && settings.project.has_link_maps.get() {
        for test in listing.tests.iter().filter(|test| !test.properties.disabled) {
            if let Some(kind) = batch_kind(test, settings) {
                first_of_kind.entry(kind).or_insert(test);
            }
        }
    }
    let mut pending = BTreeMap::new();
    for (kind, test) in first_of_kind {
        if let Some(why) = obstacle(test, listing) {
            (context.events)(whole_file_note(tester.label(), &kind.program, why));
            continue;
        }
        let mut launch = tester.template.clone();
        let Some((_, command)) = shared_process::case_and_command(test) else { continue };
        let Ok(own_variables) = test.properties.variables(|name| launch.variable(name)) else { continue };
        for (name, value) in own_variables {
            Arc::make_mut(&mut launch.environment).insert(name, value.unwrap_or_else(|| variables::UNSET.into()));
        }
        let has_a_namesake = pending.keys().any(|other: &BatchKind| other.program.name() == kind.program.name());
        launch.info.name = if has_a_namesake { test.name.clone() } else { kind.program.name().to_string() };
        launch.arguments = command;
        launch.working_folder = test.working_folder();
        launch.inputs.push(kind.program.clone());
        pending.insert(kind, selection::prepare(tester, launch, context));
    }
    pending
}

fn obstacle(test: &Test, listing: &Listing) -> Option<&'static str> {
    if listing.has_commands || !listing.variables.is_empty() {
        return Some("the project's CTestCustom.cmake runs commands or sets variables");
    }
    let sets_one = test.words().any(|word| OF_THE_RECORDER.iter().any(|name| word.contains_str(name)));
    sets_one.then_some("its tests set LD_PRELOAD or ASAN_OPTIONS")
}
