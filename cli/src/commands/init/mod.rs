//! `forge init`: writes a BUILD file that gives what plain CMake would give in the user's shell.
//!
//! The project is configured in *trials*: in the sandbox, but with all the machine's folders in view. A trial may show
//! that the project reads another variable or wants a download, and the next trial then has it. What the last trial has
//! used goes into the BUILD file. That file is then configured as any build would, and must find the same.

mod build_file;
mod checkout;
mod choices;
mod downloads;
mod host_paths;
mod mentions;
mod old_build;
mod preset;
mod privacy;
mod programs;
mod scripts;
mod targets;
mod trace;
mod trial;
mod usage;
mod variables;
mod workspace;

use std::collections::BTreeSet;
use std::sync::Arc;

use forge_cache::{DigestFunction, Store};
use forge_engine::{Blame, Event, Problem};
use forge_rules::cmake_cache::CMakeCache;

use self::build_file::BuildFile;
use self::checkout::Checkout;
use self::choices::Choices;
use self::downloads::Downloads;
use self::old_build::OldBuild;
use self::trial::{Trial, TrialRunner};
use self::usage::Usage;
use self::variables::Variables;
use crate::arguments::{CacheFolderFlag, InitFlags};
use crate::report::Report;
use crate::settings::Settings;

pub fn init(flags: &InitFlags, cache_folder: &CacheFolderFlag, settings: &Settings) -> u8 {
    let settings = match workspace::settings_for_the_project(settings) {
        Ok(settings) => settings,
        Err(problem) => return Report::new(None).close(None, Err(problem)),
    };
    let mut report = Report::new(Some(&settings.root));
    let outcome = adopt(flags, cache_folder, settings, &mut report);
    report.close(None, outcome)
}

fn adopt(
    flags: &InitFlags,
    cache_folder: &CacheFolderFlag,
    settings: Settings,
    report: &mut Report,
) -> Result<(), Problem> {
    let store = Arc::new(Store::open(settings.cache_directory(cache_folder)?, DigestFunction::Blake3)?);
    let checkout = Checkout::scan(&settings, &store)?;
    let mut choices = Choices::new(&settings);
    let mut variables = Variables::of_the_shell(&settings.root);
    if let Some(name) = &flags.preset {
        preset::apply(name, &settings, &mut choices, &mut variables)?;
    }
    let mut old_build = None;
    if let Some(folder) = &flags.from {
        old_build = Some(OldBuild::read(folder, &settings, &mut choices)?);
    }
    for (name, value) in &flags.defines {
        choices.define_as_typed(name, value);
    }

    let mut runner = TrialRunner { store, settings };
    let mut downloads = Downloads::default();
    let (file_of_the_trial, trial) = loop {
        let mut file = BuildFile::new(&choices, &downloads);
        file.variables = variables.for_a_trial();
        let mut named = file.named_paths();
        named.extend(checkout.link_targets());
        named.extend(old_build.iter().flat_map(OldBuild::named_paths));
        file.paths = host_paths::whole_machine(&named)?;
        file.serves_downloads = true;
        let Some(trial) = runner.try_to_configure(&file, report)? else { break (file, None) };

        let has_new_variables = variables.take_those_read(&trial, &scripts::of(&trial)?);
        let has_new_downloads = downloads.take_those_wanted(&trial, &runner.settings)?;
        // An old build folder's settings come first, since they may turn a download off.
        if let Some(old_build) = &mut old_build
            && old_build.take_what_differs(&trial.cache, &mut choices)
        {
            downloads = Downloads::default();
        } else if !has_new_variables && !has_new_downloads {
            break (file, Some(trial));
        }
    };

    let mut file = BuildFile::new(&choices, &downloads);
    let mut warnings = BTreeSet::new();
    let mut excluded = Vec::new();
    match &trial {
        Some(trial) => {
            let usage = Usage::of(trial, &file_of_the_trial, &variables, &runner, report)?;
            file.variables = variables.for_the_build(&usage);
            file.paths = host_paths::to_declare(&usage, &checkout, &runner.settings.root, &mut warnings);
            file.targets = targets::of(trial)?;
            excluded = checkout.unused_build_folders(trial);
            warnings.extend(downloads::what_cannot_be_pinned(trial)?);
            warnings.extend(workspace::what_is_above(trial, &runner.settings));
        }
        // With no trial to say what is used, the draft gets what the user has named.
        None => {
            file.variables = variables.for_a_trial();
            file.paths = host_paths::safe_among(&file.named_paths(), &runner.settings.root);
        }
    }
    file.is_a_draft = !trial.as_ref().is_some_and(|trial| trial.has_succeeded);
    warnings.extend(choices.warnings.iter().chain(&variables.warnings).chain(&downloads.warnings).cloned());

    workspace::write(&file, &excluded, &mut runner.settings, report)?;
    for warning in warnings {
        report.take(Event::Warning(warning));
    }
    check(trial.as_ref(), &runner, report)?;
    report.take(Event::Note(if file.targets.has_tests {
        "wrote BUILD.forge; now try `forge test`".into()
    } else {
        "wrote BUILD.forge; now try `forge build`. The project has no tests with these definitions.".into()
    }));
    Ok(())
}

/// Configures with the files that were written. That shows why a draft fails, and spares the first build its configure.
fn check(trial: Option<&Trial>, runner: &TrialRunner, report: &mut Report) -> Result<(), Problem> {
    let does_not_configure = Problem::new(Blame::Action, "the project does not configure, so BUILD.forge is a draft")
        .hint("edit it, or run `forge init` again with `-D NAME=VALUE`, `--preset NAME` or `--from BUILD_DIR`");
    // What has kept the trial from starting is reported already.
    let Some(trial) = trial else { return Err(does_not_configure) };
    match runner.configure(report)? {
        Some(cache) if trial.has_succeeded => check_same_findings(&trial.cache, &cache),
        None if trial.has_succeeded => {
            Err(Problem::new(Blame::Action, "the project configures in your shell, but not with BUILD.forge")
                .hint("add what it lacks to `paths` or `env` of the `host_toolchain` there"))
        }
        Some(_) => {
            Err(Problem::new(Blame::Action, format!("the project does not configure in your shell:\n{}", trial.output))
                .hint("BUILD.forge is a draft"))
        }
        None => Err(does_not_configure),
    }
}

fn check_same_findings(in_the_shell: &CMakeCache, with_the_file: &CMakeCache) -> Result<(), Problem> {
    for (name, entry) in &in_the_shell.entries {
        let found = with_the_file.value(name).unwrap_or("nothing");
        if entry.is_a_path() && found != entry.value {
            let message =
                format!("for {name}, CMake finds {} in your shell, but {found} with BUILD.forge", entry.value);
            return Err(Problem::new(Blame::Action, message).hint("add that to `paths` of the `host_toolchain` there"));
        }
    }
    Ok(())
}
