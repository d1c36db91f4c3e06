//! Ninja brings `build.ninja` up to date before its first build, which may configure the project again.
//!
//! That happens if configure has written where a `CONFIGURE_DEPENDS` glob looks, or if it has read a file that a rule
//! of the build makes.

use bstr::ByteSlice;
use forge_engine::{Action, ActionView, Layer, Problem, ViewPath};

use super::import::{Imported, in_build_folder};

/// CMake writes this script if the project has such globs.
const GLOB_SCRIPT: &str = "/forge/build/CMakeFiles/VerifyGlobs.cmake";
const RUN_NINJA: &str = r#"exec "$(sed -n 's/^CMAKE_MAKE_PROGRAM:[A-Z]*=//p' CMakeCache.txt)" build.ninja"#;

/// `view` is the one after configure, which has `written` that layer.
pub(super) fn may_be_needed(imported: &Imported, written: &Layer, view: &ActionView) -> Result<bool, Problem> {
    if has_a_generated_input(imported) {
        return Ok(true);
    }
    let Some(script) = view.read(&ViewPath::new(GLOB_SCRIPT))? else { return Ok(false) };
    let looks_in_the_build =
        script.lines().any(|line| line.starts_with(b"file(GLOB") && line.contains_str("/forge/build"));
    let is_a_source = |path: &ViewPath| path.under(ViewPath::sources()).is_some();
    let has_changed_sources = written.get(&ViewPath::sources()).is_some() || written.deleted.iter().any(is_a_source);
    Ok(looks_in_the_build || has_changed_sources)
}

fn has_a_generated_input(imported: &Imported) -> bool {
    let Some(&configure) = imported.producers.get(&in_build_folder(b"build.ninja")) else { return false };
    let mut edges = imported.declared_dependencies(configure).map(|edge| &imported.manifest.edges[edge]);
    edges.any(|edge| edge.rule.is_some_and(|rule| imported.manifest.rules[rule].name == "CUSTOM_COMMAND"))
}

/// The action that has Ninja bring `build.ninja` up to date.
pub(super) fn action_after(configure: &Action) -> Action {
    let mut action = configure.clone();
    action.info.name = format!("{} (again)", configure.info.name);
    action.arguments = vec!["/bin/sh".into(), "-c".into(), RUN_NINJA.into()];
    action.working_folder = ViewPath::build();
    action.discard = [".ninja_log", ".ninja_deps"].map(|log| ViewPath::build().join(log)).into();
    action
}
