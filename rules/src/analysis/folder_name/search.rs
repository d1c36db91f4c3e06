//! Searches CMake code for a line that takes the name of the top folder. It goes by the code's form, and runs none of it.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use bstr::{BString, ByteSlice};
use forge_engine::ViewPath;
use regex::bytes::{Captures, Regex, RegexBuilder};

pub(super) const LISTS: &str = "CMakeLists.txt";

/// The ways in which CMake code takes the last name of a folder. The only group of each is the variable with that folder.
const WAYS_TO_TAKE_THE_NAME: [&str; 7] = [
    r#"get_filename_component\s*\(\s*\S+\s+"?\$\{(\w+)\}/?"?\s+NAME"#,
    r"cmake_path\s*\(\s*GET\s+(\w+)\s+(?:FILENAME|STEM)",
    r#"string\s*\(\s*REGEX\s+\w+\s+"[^"]*(?:\.[*+]\)?/|\[\^/\])[^"]*".*\$\{(\w+)\}"?\s*\)"#,
    r#"string\s*\(\s*REPLACE\s+"?/"?\s+";"\s+\S+\s+"?\$\{(\w+)\}"?\s*\)"#,
    r#"string\s*\(\s*FIND\s+"?\$\{(\w+)\}"?\s+"?/"?\s+\S+\s+REVERSE"#,
    r#"RELATIVE_PATH\s+\S+\s+"?\$\{(\w+)\}/\.\./?"?\s"#,
    r#"basename\s+"?\$\{(\w+)\}"?[\s)]"#,
];

/// Sets the variable `copy` to the folder in `original`, or with `up` or `how` to one above that.
const COPY: &str = r#"(?x) (?:set|foreach|get_filename_component) \s*\(\s* (?<copy>\w+) \s+ "?\$\{(?<original>\w+)\} (?<up>/\.\.)* /?"?
    \s* (?: \) | CACHE | PARENT_SCOPE | ABSOLUTE | REALPATH | (?<how>DIRECTORY|PATH) )"#;

/// Sets a variable to the folder in another, with its links resolved.
const RESOLVE: &str = r#"(?x) get_filename_component \s*\(\s* (?<copy>\w+) \s+ "?\$\{(?<original>\w+)\}/?"? \s+ REALPATH
    | REAL_PATH \s+ "?\$\{(?<path>\w+)\}/?"? \s+ (?<result>\w+)"#;

static TAKING: LazyLock<Regex> = LazyLock::new(|| compile(&WAYS_TO_TAKE_THE_NAME.join("|")));

fn compile(pattern: &str) -> Regex {
    RegexBuilder::new(pattern).unicode(false).case_insensitive(true).build().expect("the patterns are valid")
}

/// The first of the `files`, which come with their text, that may take the name of the top folder.
pub(super) fn file_that_takes_the_name(files: &[(ViewPath, Vec<u8>)]) -> Option<&ViewPath> {
    static COPYING: LazyLock<Regex> = LazyLock::new(|| compile(COPY));
    static COMMENT: LazyLock<Regex> = LazyLock::new(|| compile(r#"(?m)(^|[ \t])#[^"\n]*$|^[ \t]*#.*"#));

    let files = Vec::from_iter(files.iter().map(|(file, text)| (file, COMMENT.replace_all(text, b""))));
    let mut takings = Vec::new();
    for (file, text) in &files {
        for taking in TAKING.captures_iter(text) {
            takings.extend(taking.iter().skip(1).flatten().map(|variable| (*file, variable.as_bytes())));
        }
    }
    if takings.is_empty() {
        return None;
    }

    // A copy may be made of a copy, in any file.
    let mut copies = BTreeSet::<BString>::new();
    copies.extend(parameters_given_the_top(&files));
    // These hold some folder of the project, so the one above may be the top.
    let mut inner = BTreeSet::from(
        ["CMAKE_CURRENT_LIST_DIR", "CMAKE_CURRENT_LIST_FILE", "CMAKE_CURRENT_SOURCE_DIR"].map(BString::from),
    );
    loop {
        let known = copies.len() + inner.len();
        for (file, text) in &files {
            for copying in COPYING.captures_iter(text) {
                let original = &copying["original"];
                let goes_up = copying.name("up").is_some() || copying.name("how").is_some();
                let is_inner = inner.contains(original.as_bstr());
                if is_inner {
                    inner.insert(copying["copy"].into());
                }
                let may_be_the_top = if goes_up {
                    is_inner
                } else {
                    copies.contains(original.as_bstr()) || may_hold_the_top_folder(original, file)
                };
                if may_be_the_top {
                    copies.insert(copying["copy"].into());
                }
            }
        }
        if copies.len() + inner.len() == known {
            break;
        }
    }
    let is_of_the_top =
        |file, variable: &[u8]| copies.contains(variable.as_bstr()) || may_hold_the_top_folder(variable, file);
    takings.into_iter().find(|(file, variable)| is_of_the_top(file, variable)).map(|(file, _)| file)
}

/// The first of the `files` that resolves the links in the top folder's path, and takes the name of what it gets.
pub(super) fn file_that_takes_the_resolved_name(files: &[(ViewPath, Vec<u8>)]) -> Option<&ViewPath> {
    static RESOLVING: LazyLock<Regex> = LazyLock::new(|| compile(RESOLVE));

    for (file, text) in files {
        for resolving in RESOLVING.captures_iter(text) {
            let either = |first, second| resolving.name(first).or(resolving.name(second)).map(|it| it.as_bytes());
            let takes_it = |taking: Captures<'_>| {
                taking.iter().flatten().any(|it| Some(it.as_bytes()) == either("copy", "result"))
            };
            let is_of_the_top = either("original", "path").is_some_and(|it| may_hold_the_top_folder(it, file));
            if is_of_the_top && TAKING.captures_iter(text).any(takes_it) {
                return Some(file);
            }
        }
    }
    None
}

/// The parameters of the functions and macros that some file calls with the top folder among its arguments.
fn parameters_given_the_top(files: &[(&ViewPath, Cow<'_, [u8]>)]) -> Vec<BString> {
    static DEFINITION: LazyLock<Regex> = LazyLock::new(|| compile(r"\b(?:function|macro)\s*\(\s*(\w+)([^)]*)"));
    static CALL: LazyLock<Regex> = LazyLock::new(|| compile(r"(?m)^\s*(\w+)\s*\(([^()]*_DIR\}[^()]*)"));

    let mut definitions = BTreeMap::new();
    for definition in files.iter().flat_map(|(_, text)| DEFINITION.captures_iter(text)) {
        let (_, [name, parameters]) = definition.extract();
        definitions.insert(name.to_ascii_lowercase(), parameters);
    }
    let mut given = Vec::new();
    for (file, text) in files {
        for (_, [name, arguments]) in CALL.captures_iter(text).map(|call| call.extract()) {
            let parameters = definitions.get(&name.to_ascii_lowercase()).copied().unwrap_or_default();
            for (parameter, argument) in parameters.fields().zip(arguments.fields()) {
                let variable =
                    argument.trim_with(|c| c == '"').strip_prefix(b"${").and_then(|it| it.strip_suffix(b"}"));
                if variable.is_some_and(|variable| may_hold_the_top_folder(variable, file)) {
                    given.push(parameter.into());
                }
            }
        }
    }
    given
}

/// Whether a `variable` that CMake itself sets may be the top folder in `file`.
fn may_hold_the_top_folder(variable: &[u8], file: &ViewPath) -> bool {
    let is_at_the_top = file.parent() == Some(ViewPath::sources());
    match variable {
        b"CMAKE_CURRENT_LIST_DIR" => is_at_the_top,
        // An included file runs in the folder of the one that includes it.
        b"CMAKE_CURRENT_SOURCE_DIR" => is_at_the_top || file.name() != LISTS,
        _ => variable == b"CMAKE_HOME_DIRECTORY" || variable.ends_with(b"_SOURCE_DIR"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn takes_the_name(code: &str) -> bool {
        let code = code.replace("TOP", "${CMAKE_SOURCE_DIR}");
        file_that_takes_the_name(&[(ViewPath::sources().join("cmake/a.cmake"), code.into())]).is_some()
    }

    #[test]
    fn the_name_is_found_through_functions_loops_and_strings() {
        for code in [
            "function(f out dir)\nget_filename_component(n ${dir} NAME)\nendfunction()\nf(x \"TOP\")",
            "foreach(d TOP)\nget_filename_component(n ${d} NAME)",
            "string(REPLACE \"/\" \";\" parts TOP)",
            "string(FIND TOP \"/\" last REVERSE)",
            "file(RELATIVE_PATH n TOP/.. TOP)",
            "get_filename_component(n # the name\n TOP NAME)",
        ] {
            assert!(takes_the_name(code), "{code}");
        }
        for code in [
            "# get_filename_component(n TOP NAME)",
            "get_filename_component(n TOP/sub NAME)",
            "function(f file dir)\nget_filename_component(n ${file} NAME)\nendfunction()\nf(a.c TOP)",
        ] {
            assert!(!takes_the_name(code), "{code}");
        }
    }
}
