//! The flags and variables that a target's attributes stand for in a plain build.

use forge_engine::Problem;

use crate::loading::{AttributeValue, Target};

/// The value of a string attribute, unless it is empty.
pub(super) fn text(target: &Target, attribute: &str) -> Option<String> {
    target.texts(attribute).find(|text| !text.is_empty()).map(str::to_owned)
}

/// The `-D` flags of a `cmake_project`. `fetched` has the folder of each name in its `fetch`.
pub(super) fn definitions(project: &Target, fetched: &[(String, String)], commit: Option<&str>) -> Vec<String> {
    let mut flags = Vec::new();
    if let Some(build_type) = text(project, "build_type") {
        flags.push(format!("-DCMAKE_BUILD_TYPE={build_type}"));
    }
    for (name, folder) in fetched {
        flags.push(format!("-DFETCHCONTENT_SOURCE_DIR_{}={folder}", name.to_uppercase()));
    }
    for (name, value) in project.entries("defines") {
        let value = match value {
            AttributeValue::Bool(true) => "ON".to_owned(),
            AttributeValue::Bool(false) => "OFF".to_owned(),
            AttributeValue::Number(number) => number.to_string(),
            AttributeValue::Text(text) => stamped(text, commit),
            _ => continue,
        };
        flags.push(format!("-D{name}={value}"));
    }
    flags
}

/// A target's `env`.
pub(super) fn variables(target: &Target, commit: Option<&str>) -> Result<Vec<(String, String)>, Problem> {
    let mut variables = Vec::new();
    for (name, value) in target.entries("env") {
        let AttributeValue::Text(text) = value else { continue };
        let text = stamped(text, commit);
        variables.push((name.clone(), if target.is_test { expanded(target, "env", &text)? } else { text }));
    }
    Ok(variables)
}

/// The arguments with which plain CTest runs the tests of a `ctest`.
pub(super) fn ctest_arguments(test: &Target, commit: Option<&str>) -> Result<Vec<String>, Problem> {
    let mut arguments = Vec::new();
    if let Some(filter) = text(test, "filter") {
        arguments.extend(["-R".to_owned(), filter]);
    }
    let mut wanted = Vec::new();
    let mut unwanted = Vec::new();
    for label in test.texts("labels") {
        match label.strip_prefix('-') {
            Some(label) => unwanted.push(regex::escape(label)),
            None => wanted.push(regex::escape(label)),
        }
    }
    for (flag, labels) in [("-L", wanted), ("-LE", unwanted)] {
        if !labels.is_empty() {
            arguments.extend([flag.to_owned(), format!("^({})$", labels.join("|"))]);
        }
    }
    if let Some(AttributeValue::Number(seconds)) = test.attributes.get("timeout") {
        arguments.extend(["--timeout".to_owned(), seconds.to_string()]);
    }
    if let Some(AttributeValue::Number(retries @ 1..)) = test.attributes.get("retries") {
        arguments.extend(["--repeat".to_owned(), format!("until-pass:{}", retries + 1)]);
    }
    for argument in test.texts("args") {
        arguments.push(expanded(test, "args", &stamped(argument, commit))?);
    }
    Ok(arguments)
}

fn stamped(text: &str, commit: Option<&str>) -> String {
    match commit {
        Some(commit) => text.replace("$(GIT_COMMIT)", commit),
        None => text.to_owned(),
    }
}

/// A text of a test's attribute, in which `$$` is a dollar sign and `$(...)` is a place in forge's sandbox.
fn expanded(test: &Target, attribute: &str, text: &str) -> Result<String, Problem> {
    if text.replace("$$", "").contains("$(") {
        return Err(Problem::input(format!("{} cannot be compared: plain CTest has nothing for `{text}`", test.label))
            .at(&test.location_of(attribute))
            .hint(format!("leave it out with `-{}`, or all tests with `--no-verdicts`", test.label)));
    }
    Ok(text.replace("$$", "$"))
}
