//! Checks the `CONFIGURE_DEPENDS` globs of a project, as Ninja does before its first build.
//!
//! If configure has written where such a glob looks, the glob now finds more, and Ninja configures again.

use bstr::ByteSlice;
use forge_engine::{Action, ActionView, Layer, Problem, ViewPath};

/// CMake writes this script if the project has such globs.
const SCRIPT: &str = "/forge/build/CMakeFiles/VerifyGlobs.cmake";
const RUN_NINJA: &str = r#"exec "$(sed -n 's/^CMAKE_MAKE_PROGRAM:[A-Z]*=//p' CMakeCache.txt)" build.ninja"#;

/// The action that brings `build.ninja` up to date, unless the check is sure to pass. `view` is the one after
/// `configure`, which has `written` that layer.
pub(super) fn check_after(configure: &Action, written: &Layer, view: &ActionView) -> Result<Option<Action>, Problem> {
    let Some(script) = view.read(&ViewPath::new(SCRIPT))? else { return Ok(None) };
    let looks_in_the_build =
        script.lines().any(|line| line.starts_with(b"file(GLOB") && line.contains_str("/forge/build"));
    let is_a_source = |path: &ViewPath| path.under(ViewPath::sources()).is_some();
    let has_changed_sources = written.get(&ViewPath::sources()).is_some() || written.deleted.iter().any(is_a_source);
    if !looks_in_the_build && !has_changed_sources {
        return Ok(None);
    }
    let mut check = configure.clone();
    check.info.name = format!("{} (globs)", configure.info.name);
    check.arguments = vec!["/bin/sh".into(), "-c".into(), RUN_NINJA.into()];
    check.discard = [".ninja_log", ".ninja_deps"].map(|log| ViewPath::build().join(log)).into();
    Ok(Some(check))
}
