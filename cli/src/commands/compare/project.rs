//! Takes one project through the plain build, and compares each step's result with forge's.

use std::num::NonZero;
use std::path::Path;

use bstr::ByteSlice;
use chrono::Utc;
use forge_engine::{Problem, ViewPath};

use super::difference::{Differences, Topic};
use super::files::{Comparer, Listing};
use super::forge_side::ForgeResult;
use super::plain_side::{PlainBuild, Stop};
use super::{command_lines, generated, verdicts};
use crate::session::Session;

pub fn compare(result: &ForgeResult, session: &Session<'_>, differences: &mut Differences) -> Result<(), Problem> {
    differences.project = result.project.configured.label().to_owned();
    if !result.has_inputs {
        differences.add(Topic::Build, "of what it needs", "no result", "not started", "fails, as shown above");
        return Ok(());
    }
    let plain = PlainBuild::prepare(result, session.settings)?;
    let mut comparer = Comparer::new(&plain, result, Utc::now(), differences);
    let failure = match build_and_compare(&mut comparer, session) {
        Ok(()) => None,
        Err(Stop::Failed(text)) => Some(text),
        Err(Stop::Problem(problem)) => return Err(problem),
    };
    if failure.is_some() || !result.is_built {
        let plain = failure.unwrap_or_else(|| "succeeds".to_owned());
        let forge = if result.is_built { "succeeds" } else { "fails, as shown above" };
        differences.add(Topic::Build, "and install", "a failed build is no match", &plain, forge);
    }
    Ok(())
}

/// Stops at the first step of the plain build that fails. If forge's build has failed, nothing is compared.
fn build_and_compare(comparer: &mut Comparer<'_>, session: &Session<'_>) -> Result<(), Stop> {
    let plain = comparer.plain;
    let result = comparer.result;
    let sources_before = generated::signatures(&plain.places.sources)?;
    let jobs = session.options.jobs.or(session.settings.jobs).map(NonZero::get);
    plain.configure("Ninja")?;
    plain.build(jobs)?;
    if result.is_built {
        command_lines::compare(comparer)?;
        generated::compare_build_folders(comparer)?;
        generated::compare_sources(comparer, &sources_before, session.settings)?;
    }
    install_and_compare(comparer)?;
    if result.is_built {
        let test_variables = session.request()?.tests.environment;
        if !result.project.tests.is_empty() && verdicts::has_a_test_that_needs_make(plain)? {
            plain.build_again_with_make(jobs)?;
        }
        for test in &result.project.tests {
            verdicts::compare(comparer, test, &test_variables)?;
        }
    }
    Ok(())
}

fn install_and_compare(comparer: &mut Comparer<'_>) -> Result<(), Stop> {
    let plain = comparer.plain;
    let result = comparer.result;
    let project = &result.project;
    if project.staged.is_none() {
        return Ok(());
    }
    let stage = plain.places.plain.join("stage");
    plain.install(&stage, None, &project.setting)?;
    if !result.is_built {
        return Ok(());
    }
    let forges_stage = Listing::of(&result.path("stage"))?;
    comparer.compare(Topic::Installed, "/", &Listing::of(&stage)?.normalised(&plain.places), &forges_stage)?;

    let own_prefix = plain.places.normalise_plain(&plain.install_prefix()?);
    for install in &project.installs {
        // Each install has the one staging folder in turn, since a file may hold its path.
        set_aside(&stage)?;
        plain.install(&stage, install.prefix.as_deref(), &install.setting)?;
        let mut prefixes = vec![ViewPath::new(&own_prefix)];
        prefixes.extend(install.prefix.as_ref().map(ViewPath::new));
        let expected = under_the_prefixes(Listing::of(&stage)?.normalised(&plain.places), &prefixes);
        let folder = format!("forge-out/{}", install.folder);
        comparer.compare(Topic::Installed, &format!("{folder}/"), &expected, &Listing::of(&result.path(&folder))?)?;
    }
    Ok(())
}

/// Renames a staging folder, if there is one, to `stage.1`, `stage.2` and so on.
fn set_aside(stage: &Path) -> std::io::Result<()> {
    let mut number = 1;
    while stage.with_extension(number.to_string()).exists() {
        number += 1;
    }
    if stage.exists() {
        fs_err::rename(stage, stage.with_extension(number.to_string()))?;
    }
    Ok(())
}

/// A staged install as `forge-out` holds it: from the innermost prefix on, and with the whole path if it is under none.
fn under_the_prefixes(staged: Listing, prefixes: &[ViewPath]) -> Listing {
    let mut listing = Listing::default();
    for (name, file) in staged.0 {
        let path = ViewPath::new(&name);
        if prefixes.iter().any(|prefix| prefix.under(&path).is_some()) {
            continue;
        }
        let shortest = prefixes.iter().filter_map(|prefix| path.under(prefix)).min_by_key(|rest| rest.len());
        listing.0.insert(shortest.unwrap_or(name.as_bstr()).to_owned(), file);
    }
    listing
}
