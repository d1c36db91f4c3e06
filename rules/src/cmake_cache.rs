//! Reads a `CMakeCache.txt`.

use std::collections::BTreeMap;

/// The help text of an entry that was made by `-D`, and that the project has not described since.
const FROM_THE_COMMAND_LINE: &str = "//No help, variable specified on the command line.";

#[derive(Default)]
pub struct CMakeCache {
    pub entries: BTreeMap<String, CacheEntry>,
}

pub struct CacheEntry {
    pub kind: String,
    pub value: String,
    pub is_from_the_command_line: bool,
}

impl CacheEntry {
    pub fn is_a_path(&self) -> bool {
        self.kind == "PATH" || self.kind == "FILEPATH"
    }
}

impl CMakeCache {
    pub fn parse(text: &str) -> Self {
        let mut entries = BTreeMap::new();
        let mut previous = "";
        for line in text.trim_start_matches('\u{feff}').lines() {
            if let Some((name, kind, value)) = split_entry(line) {
                let is_from_the_command_line = previous == FROM_THE_COMMAND_LINE || kind == "UNINITIALIZED";
                let entry = CacheEntry { kind: kind.to_owned(), value: value.to_owned(), is_from_the_command_line };
                entries.insert(name.to_owned(), entry);
            }
            previous = line;
        }
        Self { entries }
    }

    pub fn value(&self, name: &str) -> Option<&str> {
        self.entries.get(name).map(|entry| entry.value.as_str())
    }
}

/// Splits `NAME:TYPE=VALUE`. A name with a colon is in double quotes, and a value that ends in a space in single ones.
fn split_entry(line: &str) -> Option<(&str, &str, &str)> {
    if line.starts_with('#') || line.starts_with("//") {
        return None;
    }
    let (name, rest) = match line.strip_prefix('"') {
        Some(quoted) => quoted.split_once("\":")?,
        None => line.split_once(':')?,
    };
    let (kind, value) = rest.split_once('=')?;
    let unquoted = value.strip_prefix('\'').and_then(|value| value.strip_suffix('\''));
    Some((name, kind, unquoted.unwrap_or(value)))
}
