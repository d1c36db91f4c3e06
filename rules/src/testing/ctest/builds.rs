//! Tests of the form `cmake --build DIR --target X`.
//!
//! A test's view has no log of Ninja's, so that command would build everything again. forge builds what X needs, through
//! its cache, and the test runs only X's own commands.

use std::rc::Rc;

use bstr::{BString, ByteSlice};
use forge_engine::{ActionView, GraphContext, Problem, View, ViewPath};
use rustc_hash::FxHashMap;

use super::listing::Test;
use crate::ninja::{BuildInTest, Compiling, Project};

/// The targets that each folder of a Makefile build has for itself. Ninja puts the folder before their names.
const TARGETS_OF_EACH_FOLDER: [&str; 5] = ["all", "install", "install/local", "install/strip", "test"];

/// The build of each test that has one, by the test's position. `view` is the one that the tests start with.
pub(super) fn plan(
    project: &Rc<Project>,
    context: &mut GraphContext<'_>,
    view: &ActionView,
    tests: &[Test],
) -> Result<FxHashMap<usize, BuildInTest>, Problem> {
    let mut builds = FxHashMap::default();
    for (number, test) in tests.iter().enumerate().filter(|(_, test)| !test.properties.disabled) {
        let Some(targets) = targets_of(test, view) else { continue };
        let is_matched = test.definition.iter().any(|[name, _]| name.ends_with(b"_REGULAR_EXPRESSION"));
        let compiling = match (test.properties.will_fail, is_matched) {
            (true, _) => Compiling::MustFail,
            (false, true) => Compiling::MayBeMatched,
            (false, false) => Compiling::MustWork,
        };
        if let Some(build) = project.build_in_test(context, view, &targets, compiling)? {
            builds.insert(number, build);
        }
    }
    Ok(builds)
}

/// The targets that `test` builds, as Ninja names them. `None` unless they are its own project's, and no option changes what
/// is built.
fn targets_of(test: &Test, view: &ActionView) -> Option<Vec<BString>> {
    let [program, mode, folder, options @ ..] = &test.command[..] else { return None };
    if ViewPath::new(program).name() != "cmake" || mode != "--build" {
        return None;
    }
    let folder = test.working_folder().join(folder);
    let has = |name: &str| matches!(view.look_up(&folder.join(name)), Ok(Some(_)));
    let subfolder = folder.under(ViewPath::build())?;
    if !has("cmake_install.cmake") || (!subfolder.is_empty() && has("CMakeCache.txt")) {
        return None;
    }

    let mut targets: Vec<BString> = Vec::new();
    let mut option = &b""[..];
    for word in options {
        match (word.as_slice(), option) {
            (b"--target" | b"-t" | b"--config" | b"--parallel" | b"--verbose" | b"-v" | b"--", _) => option = word,
            ([b'-', b'j', ..], _) => option = b"--parallel",
            ([b'-', ..], _) => return None,
            (_, b"--target" | b"-t") => targets.push(word.clone()),
            (_, b"--config" | b"--parallel") => {}
            _ => return None,
        }
    }
    if targets.is_empty() {
        targets.push("all".into());
    }
    for target in &mut targets {
        if !subfolder.is_empty() && TARGETS_OF_EACH_FOLDER.iter().any(|name| target == name) {
            *target = [subfolder.as_bytes(), b"/", target].concat().into();
        }
    }
    Some(targets)
}
