//! What `ctest --show-only=json-v1` says, as ctest(1) and cmake-properties(7) describe it.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use forge_engine::ViewPath;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

#[derive(Deserialize)]
struct Listing {
    tests: Vec<Listed>,
}

#[derive(Deserialize)]
struct Listed {
    name: String,
    #[serde(default)]
    command: Vec<String>,
    #[serde(default)]
    properties: Vec<Property>,
}

#[derive(Deserialize)]
struct Property {
    name: String,
    value: Value,
}

pub(super) struct Test {
    pub name: String,
    /// Empty if CTest did not find its program.
    pub command: Vec<String>,
    pub properties: Properties,
}

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) struct Properties {
    pub disabled: bool,
    pub working_directory: Option<String>,
    pub environment: Vec<String>,
    pub environment_modification: Vec<String>,
    pub timeout: Option<f64>,
    pub processors: Option<usize>,
    pub run_serial: bool,
    pub resource_lock: Vec<String>,
    pub depends: Vec<String>,
    pub fixtures_setup: Vec<String>,
    pub fixtures_required: Vec<String>,
    pub fixtures_cleanup: Vec<String>,
    pub required_files: Vec<String>,
    pub will_fail: bool,
    pub skip_return_code: Option<i32>,
    pub pass_regular_expression: Vec<String>,
    pub fail_regular_expression: Vec<String>,
    pub skip_regular_expression: Vec<String>,
}

/// The value of each variable, or `None` for one that is unset.
pub(super) type Variables = BTreeMap<String, Option<String>>;

pub(super) fn parse(printed: &[u8]) -> serde_json::Result<Vec<Test>> {
    // The project's scripts and CTest's own warnings come first. Within the JSON every other `{` is indented.
    let json = &printed[printed.rfind("\n{\n").unwrap_or(0)..];
    let test = |Listed { name, command, properties }| {
        let properties =
            Map::from_iter(properties.into_iter().map(|property: Property| (property.name, property.value)));
        Ok(Test { name, command, properties: serde_json::from_value(properties.into())? })
    };
    serde_json::from_str::<Listing>(&String::from_utf8_lossy(json))?.tests.into_iter().map(test).collect()
}

impl Properties {
    pub fn working_folder(&self) -> ViewPath {
        ViewPath::build().join(self.working_directory.as_deref().unwrap_or_default())
    }

    /// Those that they touch. `before` gives the others.
    pub fn variables(&self, before: impl Fn(&str) -> Option<String>) -> Result<Variables, String> {
        let assigned = self.environment.iter().map(|text| match text.split_once('=') {
            Some((name, value)) => (name.to_owned(), Some(value.to_owned())),
            None => (text.clone(), None),
        });
        let assigned = BTreeMap::from_iter(assigned.filter(|(name, _)| !name.is_empty()));
        let mut variables = assigned.clone();
        for change in &self.environment_modification {
            let wrong = || format!("has the ENVIRONMENT_MODIFICATION `{change}`, which is no NAME=OPERATION:VALUE");
            let (name, (operation, value)) = change
                .split_once('=')
                .and_then(|(name, rest)| Some((name, rest.split_once(':')?)))
                .ok_or_else(wrong)?;
            let value_in = |variables: &Variables| variables.get(name).cloned().unwrap_or_else(|| before(name));
            let old = value_in(&variables).unwrap_or_default();
            let new = match (operation, operation.rsplit_once('_')) {
                ("set", _) => Some(value.to_owned()),
                ("unset", _) => None,
                ("reset", _) => value_in(&assigned),
                (_, Some((kind @ ("string" | "path_list" | "cmake_list"), end @ ("append" | "prepend")))) => {
                    let separator = match kind {
                        "path_list" if !old.is_empty() => ":",
                        "cmake_list" if !old.is_empty() => ";",
                        _ => "",
                    };
                    Some(if end == "append" { [&old, value] } else { [value, &old] }.join(separator))
                }
                _ => return Err(wrong()),
            };
            variables.insert(name.to_owned(), new);
        }
        Ok(variables)
    }
}
