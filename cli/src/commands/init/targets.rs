//! What the project offers, from CMake's file API: programs and libraries, install rules, packages and tests.

use std::collections::BTreeSet;

use forge_engine::{Problem, ViewPath};
use serde_json::Value;

use super::trial::{Trial, read_text};

const API: &str = "/forge/build/.cmake/api/v1";
const KINDS: [&str; 4] = ["EXECUTABLE", "SHARED_LIBRARY", "STATIC_LIBRARY", "MODULE_LIBRARY"];
/// The files that each of CPack's generators makes.
const PACKAGES: [(&str, &str); 8] = [
    ("DEB", "*.deb"),
    ("RPM", "*.rpm"),
    ("STGZ", "*.sh"),
    ("TBZ2", "*.tar.bz2"),
    ("TGZ", "*.tar.gz"),
    ("TXZ", "*.tar.xz"),
    ("TZST", "*.tar.zst"),
    ("ZIP", "*.zip"),
];

#[derive(Default)]
pub struct Targets {
    /// Those that are installed come first, and tests last.
    pub names: Vec<String>,
    pub has_install_rules: bool,
    pub has_tests: bool,
    /// A pattern for each kind of file that the target `package` makes.
    pub packages: Vec<&'static str>,
}

/// The file that asks CMake for its model of the project.
pub fn query_file() -> ViewPath {
    ViewPath::new(API).join("query/codemodel-v2")
}

pub fn of(trial: &Trial) -> Result<Targets, Problem> {
    let replies = ViewPath::new(API).join("reply");
    let read_json = |path: &ViewPath| -> Result<Value, Problem> {
        Ok(serde_json::from_str(&read_text(&trial.view, path)?).unwrap_or_default())
    };
    let is_the_model = |path: &&ViewPath| path.under(&replies).is_some_and(|name| name.starts_with(b"codemodel-v2"));
    let Some(model) = trial.written.iter().find(is_the_model) else { return Ok(Targets::default()) };
    let model = read_json(model)?;
    let listed = |kind: &str| model["configurations"][0][kind].as_array().into_iter().flatten();

    let mut ranked = BTreeSet::new();
    for target in listed("targets") {
        let target = read_json(&replies.join(target["jsonFile"].as_str().unwrap_or_default()))?;
        let name = target["name"].as_str().unwrap_or_default();
        if KINDS.iter().any(|kind| target["type"] == *kind) {
            ranked.insert((target["install"].is_null(), name.contains("test"), name.to_owned()));
        }
    }

    let mut targets = Targets { names: ranked.into_iter().map(|(.., name)| name).collect(), ..Targets::default() };
    // CTest starts at the top, and finds nothing unless testing is enabled there.
    let is_testing_enabled = trial.written.contains(&ViewPath::build().join("CTestTestfile.cmake"));
    for folder in listed("directories") {
        targets.has_install_rules |= folder["hasInstallRule"] == true;
        let build_folder = ViewPath::build().join(folder["build"].as_str().unwrap_or_default());
        let tests = read_text(&trial.view, &build_folder.join("CTestTestfile.cmake"))?;
        let adds_a_test = |line: &str| line.trim().starts_with("add_test(") || line.starts_with("include(");
        targets.has_tests |= is_testing_enabled && tests.lines().any(adds_a_test);
    }
    targets.packages = packages_of(&read_text(&trial.view, &ViewPath::build().join("CPackConfig.cmake"))?);
    Ok(targets)
}

fn packages_of(cpack_config: &str) -> Vec<&'static str> {
    let list = cpack_config.lines().find_map(|line| line.strip_prefix("set(CPACK_GENERATOR \"")?.strip_suffix("\")"));
    let generators = Vec::from_iter(list.unwrap_or_default().split(';'));
    PACKAGES.iter().filter(|(generator, _)| generators.contains(generator)).map(|(_, pattern)| *pattern).collect()
}
