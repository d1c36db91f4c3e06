//! Decides where the top of the workspace is, and writes `forge.toml` and the BUILD file.

use std::io::Write;
use std::path::PathBuf;

use bstr::ByteSlice;
use forge_engine::{Event, Problem, RealPath};
use serde_json::Value;

use super::build_file::{BuildFile, is_an_unedited_draft};
use super::privacy;
use super::trial::Trial;
use crate::git::git;
use crate::report::Report;
use crate::settings::{Settings, WORKSPACE_FILE};

const BUILD_FILE: &str = "BUILD.forge";

/// The settings that will hold for the project in the working folder, once its workspace exists.
pub fn settings_for_the_project(current: &Settings) -> Result<Settings, Problem> {
    let here = current.root.join(&current.folder);
    let build_file = here.join(BUILD_FILE);
    if build_file.as_path().symlink_metadata().is_ok()
        && !fs_err::read_to_string(build_file.as_path()).is_ok_and(|text| is_an_unedited_draft(&text))
    {
        return Err(Problem::input("there is a BUILD.forge here already").hint("move it away to get a new one"));
    }
    if !here.join("CMakeLists.txt").as_path().is_file() {
        return Err(Problem::input(format!("{here} has no CMakeLists.txt"))
            .hint("run this in the top folder of a CMake project"));
    }
    let has_a_workspace = current.root.join(WORKSPACE_FILE).as_path().is_file();
    let root =
        if has_a_workspace { current.root.clone() } else { top_of_the_repository(&here).unwrap_or(here.clone()) };
    let mut settings = Settings::of_workspace(root.as_path(), here.as_path())?;
    settings.sandbox = current.sandbox;
    Ok(settings)
}

/// The top of the Git repository that the project is a part of.
fn top_of_the_repository(project: &RealPath) -> Option<RealPath> {
    let printed = git(project, &["rev-parse", "--show-toplevel"]).ok()?;
    let top = RealPath::new(printed.trim_end_with(|c| c == '\n'));
    // Some people keep their home folder in Git, and a project may be unpacked in a folder that Git ignores.
    let is_ignored = git(project, &["check-ignore", "--quiet", "CMakeLists.txt"]).is_ok();
    let holds_the_home = privacy::home().is_some_and(|home| home.under(&top).is_some());
    if is_ignored || holds_the_home || project.under(&top).is_none() { None } else { Some(top) }
}

/// Warnings about the files beside the workspace that configure has looked for, with a path such as `../shared`.
pub fn what_is_above(trial: &Trial, settings: &Settings) -> Vec<String> {
    let mut warnings = Vec::new();
    for path in trial.footprint.keys() {
        let Some(name) = path.under_forge() else { continue };
        let beside = settings.root.join("..").join(name);
        let is_own = ["", "src", "build", "deps", "out", "git", "downloads"].iter().any(|own| name == own);
        if !is_own && !name.contains(&b'/') && beside.as_path().exists() {
            warnings.push(format!(
                "configure looks for {beside}, which is outside the workspace: move {WORKSPACE_FILE} to a folder that \
                 holds it too, remove BUILD.forge, and run `forge init` again"
            ));
        }
    }
    warnings
}

/// Writes both files, and says what is in them. `excluded` is only for a new `forge.toml`, and goes into `settings` too.
pub fn write(
    file: &BuildFile,
    excluded: &[String],
    settings: &mut Settings,
    report: &mut Report,
) -> Result<(), Problem> {
    let mut note = |text: String| report.take(Event::Note(text));
    let workspace_file = settings.root.join(WORKSPACE_FILE);
    if !workspace_file.as_path().exists() {
        let mut text = String::from("# This file marks the top of the workspace.\n");
        if !excluded.is_empty() {
            text += &format!("exclude = {}\n", Value::from(excluded));
        }
        fs_err::File::create_new(workspace_file.as_path())?.write_all(text.as_bytes())?;
        if !settings.folder.is_empty() {
            note(format!(
                "wrote {workspace_file} at the top of the repository, so the project is //{}",
                settings.folder
            ));
        }
        for folder in excluded {
            note(format!("excluded the build folder {folder}"));
            settings.excluded.push(settings.root.join(folder));
        }
    }

    let build_file = PathBuf::from(settings.root.join(&settings.folder).join(BUILD_FILE).as_path());
    if fs_err::read_to_string(&build_file).is_ok_and(|text| is_an_unedited_draft(&text)) {
        fs_err::remove_file(&build_file)?;
    }
    fs_err::File::create_new(&build_file)?.write_all(file.text().as_bytes())?;
    if !file.variables.is_empty() {
        let names = Vec::from_iter(file.variables.keys().map(String::as_str));
        note(format!("took the variables {}", names.join(", ")));
    }
    for path in &file.paths {
        note(format!("declared {path}, which actions can now read"));
    }
    Ok(())
}
