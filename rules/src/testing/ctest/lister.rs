//! Asks CTest for the project's tests, in an action whose files `listing.rs` then reads.

use std::sync::Arc;

use bstr::{BString, ByteSlice, ByteVec};
use forge_engine::{Action, ActionView, Problem, ViewPath};

use super::Settings;
use crate::cmake_cache::CMakeCache;
use crate::gpu::IfPresent;
use crate::testing::gtest::ListingRunner;

/// Where the listing runs, and leaves its files.
pub(super) const FOLDER: &str = "/forge/test/list";
pub(super) const PROJECTS_CUSTOM_FILE: &str = include_str!("custom.cmake");
/// The first version that writes JUnit XML.
const OLDEST_CMAKE: [u32; 2] = [3, 21];

const BEFORE_CUSTOM_FILE: &str = "execute_process(COMMAND /bin/sh -c \"export -p\" OUTPUT_FILE /tmp/variables)\n";
/// CTest would run these commands after a mere listing too, when they have nothing to check.
const AFTER_CUSTOM_FILE: &str = "unset(CTEST_CUSTOM_POST_TEST)\n";

/// The programs that have configured a project. Another CTest may be too old for the scripts that it has to run.
pub(super) struct Tools {
    pub ctest: BString,
    pub ninja: BString,
}

impl Tools {
    pub fn of(view: &ActionView) -> Result<Self, Problem> {
        let cache = view.read(&ViewPath::build().join("CMakeCache.txt"))?.unwrap_or_default();
        let cache = CMakeCache::parse(&cache.to_str_lossy());
        let value = |name: &str| BString::from(cache.value(name).unwrap_or_default());
        let number = |part: &str| value(&format!("CMAKE_CACHE_{part}_VERSION")).to_str_lossy().parse().unwrap_or(0);
        let [major, minor] = ["MAJOR", "MINOR"].map(number);
        if [major, minor] < OLDEST_CMAKE {
            return Err(Problem::input(format!(
                "`ctest` needs CMake 3.21 or later, and the project has {major}.{minor}"
            ))
            .hint("put a later one in its toolchain, as with `pip_packages(requirements = [\"cmake\"])`"));
        }
        Ok(Self { ctest: value("CMAKE_CTEST_COMMAND"), ninja: value("CMAKE_MAKE_PROGRAM") })
    }
}

/// `view` is the one that the tests start with.
pub(super) fn action(template: &Action, settings: &Settings, tools: &Tools, view: &ActionView) -> Action {
    let mut action = template.clone();
    action.info.kind = "list".into();
    action.info.name = "ctest".into();
    action.test_runner = Some(Arc::new(ListingRunner));
    action.resources = Default::default();
    // A program may have cases for each card that it finds, and its link has listed them without any.
    let mut script = BString::default();
    if let Some(device) = &template.resources.device {
        action.resources.device = Some(IfPresent::of(device.clone()));
        for listing in settings.project.listings_after_links(view) {
            script.push_str([b"(", &listing[..], b") || exit\n"].concat());
        }
    }
    script.push_str("exec \"$@\" --show-only=json-v1 > listing.json\n");

    let folder = ViewPath::new(FOLDER);
    action.files = vec![
        (folder.join("list.sh"), script),
        (folder.join("CTestTestfile.cmake"), include_str!("record.cmake").into()),
        (
            folder.join("CTestCustom.cmake"),
            [BEFORE_CUSTOM_FILE, PROJECTS_CUSTOM_FILE, AFTER_CUSTOM_FILE].concat().into(),
        ),
    ];
    action.arguments = vec!["/bin/sh".into(), "list.sh".into(), tools.ctest.clone()];
    action.arguments.extend_from_slice(&settings.arguments.for_listing);
    action.working_folder = folder;
    action
}
