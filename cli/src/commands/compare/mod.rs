//! `forge compare`: builds a copy of each project with plain CMake, Ninja and CTest, and lists what differs.
//!
//! | File            | Job                                                                    |
//! |-----------------|------------------------------------------------------------------------|
//! | `forge_side.rs` | Builds with forge, and writes its result to folders                    |
//! | `checkout.rs`   | Copies the workspace, and `repository.rs` makes Git true in the copy   |
//! | `plain_side.rs` | Runs the plain tools on the copy                                       |
//! | `project.rs`    | Takes one project through the plain build, and compares after each step |
//! | `places.rs`     | The folders of both sides, and their names in a sandbox                |
//! | the others      | Each compares one kind of thing                                        |

mod checkout;
mod clock;
mod command_lines;
mod contents;
mod difference;
mod elf;
mod files;
mod forge_side;
mod generated;
mod packages;
mod places;
mod plain_side;
mod project;
mod repository;
mod verdicts;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use forge_engine::{Blame, Event, Problem};

use super::answer;
use crate::arguments::{Compare, Options};
use crate::exit_status::exit_status;
use crate::report::Report;
use crate::session::{Goal, Session};
use crate::settings::Settings;

pub fn compare(asked: &Compare, settings: &Settings) -> u8 {
    let options = &asked.selected.options;
    let mut report = Report::of_build(&settings.root, options);
    let outcome = compare_in_a_work_folder(asked, settings, &mut report);
    let (printed, verdict) = match outcome {
        Ok(Findings { printed, verdict }) => (printed, verdict),
        Err(problem) => return report.close(Some(&options.reports), Err(problem)),
    };
    // The build's own last words come first, so that the comparison's are the last on the screen.
    let has_only_failed_tests = report.tally.blames.iter().all(|blame| *blame == Blame::Test);
    let build_status = report.close(Some(&options.reports), Ok(()));
    for text in printed {
        answer(text);
    }
    match verdict {
        // A test that fails on both sides is a match.
        Ok(summary) if has_only_failed_tests => {
            answer(summary);
            if build_status == exit_status(&[Blame::Test]) { 0 } else { build_status }
        }
        Ok(_) => build_status,
        Err(problem) => super::close(Err(problem)),
    }
}

/// The outcome of a comparison that has run to its end.
struct Findings {
    /// The differences, and the targets that were not compared.
    printed: Vec<String>,
    /// What has matched, or why there is no match.
    verdict: Result<String, Problem>,
}

fn compare_in_a_work_folder(asked: &Compare, settings: &Settings, report: &mut Report) -> Result<Findings, Problem> {
    refuse_partial_builds(&asked.selected.options)?;
    let Some(kept) = &asked.keep else {
        check_outside_the_checkout(&std::env::temp_dir(), settings, "set TMPDIR to another folder")?;
        let temporary = tempfile::Builder::new().prefix("forge-compare-").tempdir()?;
        let findings = compare_in(&private(temporary.path())?, asked, settings, report);
        checkout::make_removable(temporary.path());
        return findings;
    };
    check_outside_the_checkout(kept, settings, "give `--keep` another folder")?;
    if kept.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(Problem::input(format!("{} is not empty", kept.display())).hint("give `--keep` a new folder"));
    }
    fs_err::create_dir_all(kept)?;
    compare_in(&private(kept)?, asked, settings, report)
}

/// These flags have no counterpart in the plain build.
fn refuse_partial_builds(options: &Options) -> Result<(), Problem> {
    let flags = [
        ("--affected-since", options.affected_since.is_some()),
        ("--check-determinism", options.check_determinism.is_some()),
        ("--file", !options.files.is_empty()),
        ("--partition", options.tests.partition.is_some()),
        ("--run-under", options.tests.run_under.is_some()),
        ("--test-filter", options.tests.test_filter.is_some()),
    ];
    for (flag, is_given) in flags {
        if is_given {
            return Err(Problem::input(format!("`forge compare` does not take `{flag}`"))
                .hint("choose targets with patterns, and cases with the `filter` of a `ctest`"));
        }
    }
    Ok(())
}

fn check_outside_the_checkout(folder: &Path, settings: &Settings, hint: &str) -> Result<(), Problem> {
    let absolute = std::path::absolute(folder)?;
    let existing = absolute.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
    if existing.is_some_and(|existing| existing.starts_with(settings.root.as_path())) {
        return Err(Problem::input(format!("the plain build cannot be in {}, inside the workspace", folder.display()))
            .hint(hint));
    }
    Ok(())
}

/// Closes `folder` to other users, since the copy of `.git` may hold a token. Gives its path with no link in it.
fn private(folder: &Path) -> Result<PathBuf, Problem> {
    fs_err::set_permissions(folder, std::fs::Permissions::from_mode(0o700))?;
    Ok(fs_err::canonicalize(folder)?)
}

fn compare_in(folder: &Path, asked: &Compare, settings: &Settings, report: &mut Report) -> Result<Findings, Problem> {
    let session = Session::new(Goal::Test, &asked.selected.patterns, &asked.selected.options, settings)?;
    let with_tests = !asked.no_verdicts;
    let built = session
        .caches
        .with_store(report, |store, report| forge_side::build(&session, store, folder, with_tests, report))?;

    let mut differences = difference::Differences::new();
    for result in &built.projects {
        report.take(Event::Note(format!(
            "building a copy of {} with plain CMake and Ninja",
            result.project.configured.label()
        )));
        project::compare(result, &session, &mut differences)?;
    }

    let mut printed = differences.printed();
    for target in &built.left_out {
        printed.push(format!("not compared, since plain CMake has nothing like it: {target}"));
    }
    let verdict = differences.verdict(with_tests).map_err(|problem| match &asked.keep {
        Some(kept) => problem.hint(format!("the files of both sides are in {}", kept.display())),
        None => problem.hint("`--keep DIR` leaves the files of both sides there"),
    });
    Ok(Findings { printed, verdict })
}
