//! A project's tests, from what `ctest --show-only=json-v1` says and from the calls that `record.cmake` has recorded.

use std::collections::BTreeMap;

use bstr::{BString, ByteSlice};
use forge_engine::{ActionView, Problem, ViewPath};
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::lister::FOLDER;

/// What `record.cmake` puts after each word.
const END_OF_WORD: &[u8] = b"\x1f\x1e\x1f";

pub(super) struct Listing {
    /// The selected tests, in the order of their definitions.
    pub tests: Vec<Test>,
    /// Whether the project has commands that run before or after all its tests.
    pub has_commands: bool,
    /// Shell commands that set the variables which the project's scripts have set.
    pub variables: BString,
    /// The project's `CTEST_RESOURCE_SPEC_FILE`, or nothing.
    pub resource_spec: BString,
    /// The project's limit for a test that has none of its own, in seconds.
    pub timeout: Option<BString>,
}

pub(super) struct Test {
    /// As forge reports it.
    pub name: String,
    /// As the project spells it, with a `'` added for each earlier test of that name.
    pub unique_name: BString,
    /// As the project wrote it, so the program may still have to be looked for.
    pub command: Vec<BString>,
    /// The name and the value of each property that was set for it, in order.
    pub definition: Vec<[BString; 2]>,
    pub properties: Properties,
}

/// The properties that say when a test may run, and whether it may share a process.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "SCREAMING_SNAKE_CASE")]
pub(super) struct Properties {
    pub disabled: bool,
    pub working_directory: Option<String>,
    pub environment: Vec<String>,
    pub environment_modification: Vec<String>,
    pub timeout: Option<f64>,
    pub cost: f64,
    pub processors: Option<usize>,
    pub run_serial: bool,
    pub resource_lock: Vec<String>,
    /// CTest adds the tests that set up its fixtures here, and for a cleanup the tests that use them.
    pub depends: Vec<String>,
    pub fixtures_setup: Vec<String>,
    pub fixtures_required: Vec<String>,
    pub fixtures_cleanup: Vec<String>,
    pub will_fail: bool,
    pub skip_regular_expression: Vec<String>,
}

/// The value of each variable, or `None` for one that is unset.
pub(super) type Variables = BTreeMap<String, Option<String>>;

#[derive(Deserialize)]
struct Json {
    tests: Vec<JsonTest>,
}

#[derive(Deserialize)]
struct JsonTest {
    name: String,
    /// A shell, and the test's number among all that were defined.
    command: (String, String),
    #[serde(default)]
    properties: Vec<JsonProperty>,
}

#[derive(Deserialize)]
struct JsonProperty {
    name: String,
    value: Value,
}

/// What the project's scripts have said of one test.
#[derive(Default)]
struct Defined {
    name: BString,
    command: Vec<BString>,
    properties: Vec<[BString; 2]>,
}

impl Listing {
    /// `view` has the files of the listing's action.
    pub fn read(view: &ActionView) -> Result<Self, Problem> {
        let read = |name: &str| view.read(&ViewPath::new(FOLDER).join(name));
        let defined = parse_calls(&read("calls")?.unwrap_or_default());
        let tests = parse_json(&read("listing.json")?.unwrap_or_default(), defined)
            .map_err(|error| Problem::input(format!("CTest's listing cannot be read: {error}")))?;
        let settings = match view.read(&ViewPath::build().join("CTestConfiguration.ini"))? {
            Some(settings) => settings,
            None => view.read(&ViewPath::build().join("DartConfiguration.tcl"))?.unwrap_or_default(),
        };
        let timeout = settings.lines().filter_map(|line| line.strip_prefix(b"TimeOut:")).next_back();
        Ok(Self {
            tests,
            has_commands: read("has_commands")?.is_some(),
            variables: read("variables")?.unwrap_or_default().into(),
            resource_spec: read("resource_spec")?.unwrap_or_default().into(),
            timeout: timeout.map(|seconds| seconds.trim().into()).filter(|seconds: &BString| !seconds.is_empty()),
        })
    }
}

/// Each call is its kind, the number of its words, and those words.
fn parse_calls(record: &[u8]) -> Vec<Defined> {
    let mut tests: Vec<Defined> = Vec::new();
    let mut by_name: FxHashMap<&[u8], Vec<usize>> = FxHashMap::default();
    let mut all_words = record.split_str(END_OF_WORD);
    while let (Some(kind), Some(count)) = (all_words.next(), all_words.next()) {
        let words = Vec::from_iter(all_words.by_ref().take(count.to_str_lossy().parse().unwrap_or(0)));
        if let (b"test", [name, command @ ..]) = (kind, &words[..]) {
            by_name.entry(name).or_default().push(tests.len());
            let command = command.iter().map(|word| BString::from(*word)).collect();
            tests.push(Defined { name: (*name).into(), command, properties: Vec::new() });
        } else if let Some(keyword) = words.iter().position(|word| *word == b"PROPERTIES") {
            // As in CTest, a name stands for each test so far that has it, in whatever folder.
            for &test in words[..keyword].iter().filter_map(|name| by_name.get(name)).flatten() {
                let pairs = words[keyword + 1..].as_chunks::<2>().0.iter();
                let pairs = pairs.filter(|[name, _]| *name != b"_BACKTRACE_TRIPLES");
                tests[test].properties.extend(pairs.map(|pair| pair.map(BString::from)));
            }
        }
    }
    tests
}

fn parse_json(printed: &[u8], mut defined: Vec<Defined>) -> Result<Vec<Test>, Box<dyn std::error::Error>> {
    // The project's scripts and CTest's own warnings come first. Within the JSON every other `{` is indented.
    let json = &printed[printed.rfind("\n{\n").unwrap_or(0)..];
    let mut tests = Vec::new();
    let mut taken = FxHashSet::default();
    for JsonTest { name, command: (_, number), properties } in serde_json::from_str::<Json>(&json.to_str_lossy())?.tests
    {
        let defined = defined.get_mut(number.parse::<usize>()?).map(std::mem::take).ok_or("a test is not on record")?;
        let properties = Map::from_iter(properties.into_iter().map(|property| (property.name, property.value)));
        let mut unique_name = defined.name;
        while !taken.insert(unique_name.clone()) {
            unique_name.push(b'\'');
        }
        let properties = serde_json::from_value(properties.into())?;
        tests.push(Test { name, unique_name, command: defined.command, definition: defined.properties, properties });
    }
    Ok(tests)
}

impl Test {
    pub fn has_property(&self, name: &str) -> bool {
        self.definition.iter().any(|[own, _]| own == name)
    }

    /// The words of its command, and the values of its properties.
    pub fn words(&self) -> impl Iterator<Item = &[u8]> {
        self.command.iter().chain(self.definition.iter().map(|[_, value]| value)).map(|word| word.as_slice())
    }

    pub fn working_folder(&self) -> ViewPath {
        match self.definition.iter().rfind(|[name, _]| name == "WORKING_DIRECTORY") {
            Some([_, folder]) => ViewPath::build().join(folder),
            None => ViewPath::build().join(self.properties.working_directory.as_deref().unwrap_or_default()),
        }
    }
}

impl Properties {
    /// The variables that they touch. `before` gives the others.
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
