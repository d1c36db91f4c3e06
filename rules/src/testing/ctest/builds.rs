//! Tests of the form `cmake --build DIR --target X`.
//!
//! A test's view has no log of Ninja's, so that command would build everything again. forge builds what X needs, through
//! its cache, and the test runs only X's own commands.

use std::rc::Rc;

use bstr::{BString, ByteSlice};
use forge_engine::{ActionView, GraphContext, Problem, View, ViewPath};
use rustc_hash::FxHashMap;

use super::listing::Test;
use super::units::Dependencies;
use crate::ninja::{BuildInTest, Compiling, Project};

/// The targets that each folder of a Makefile build has for itself. Ninja puts the folder before their names.
const TARGETS_OF_EACH_FOLDER: [&str; 5] = ["all", "install", "install/local", "install/strip", "test"];

/// The build of each test that has one, by the test's position. `view` is the one that the tests start with.
pub(super) fn plan(
    project: &Rc<Project>,
    context: &mut GraphContext<'_>,
    view: &ActionView,
    tests: &[Test],
    dependencies: &Dependencies,
) -> Result<FxHashMap<usize, BuildInTest>, Problem> {
    let requests = Vec::from_iter(tests.iter().map(|test| request_of(test, view)));
    let mut builds = FxHashMap::default();
    for (number, (test, request)) in tests.iter().zip(&requests).enumerate() {
        let Some(Request { folder, targets }) = request else { continue };
        // An earlier test may change a source in order to see it built again. Only Ninja itself can follow that.
        let follows_another_kind = dependencies.of_test(number).any(|earlier| requests[earlier].is_none());
        if test.properties.disabled || (follows_another_kind && *folder == ViewPath::build()) {
            continue;
        }
        let is_matched = test.definition.iter().any(|[name, _]| name.ends_with(b"_REGULAR_EXPRESSION"));
        let compiling = match (test.properties.will_fail, is_matched) {
            (true, _) => Compiling::IsToFail,
            (false, true) => Compiling::MayBeMatched,
            (false, false) => Compiling::IsAMeans,
        };
        if let Some(build) = project.build_in_test(context, view, targets, compiling)? {
            builds.insert(number, build);
        }
    }
    Ok(builds)
}

struct Request {
    folder: ViewPath,
    /// As Ninja names them.
    targets: Vec<BString>,
}

/// `None` unless `test` builds targets of its own project, with no option that would change what is built.
fn request_of(test: &Test, view: &ActionView) -> Option<Request> {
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
    Some(Request { folder, targets })
}
