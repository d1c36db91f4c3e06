//! Which values are secret: those that a `command` names, and those of `--test-env` that are the caller's own.

use std::collections::BTreeMap;
use std::os::unix::ffi::OsStringExt;

use bstr::{BString, ByteSlice};
use forge_engine::{Problem, Secrets};

use crate::settings::Settings;

/// A shorter value, such as `1` or `ON`, is no secret, and masking it would garble every log.
const SHORTEST_SECRET: usize = 4;
/// A shorter value that was typed, such as `true`, may be in the environment by chance.
const SHORTEST_EXPANDED: usize = 8;
/// A shorter number, such as a port or a seed, is no secret either.
const SHORTEST_SECRET_NUMBER: usize = 8;
/// The values of switches and log levels. They are in most logs and reports as ordinary words.
const COMMON_WORDS: [&str; 13] = [
    "true", "false", "none", "null", "auto", "trace", "debug", "info", "warn", "warning", "error", "verbose", "release",
];

/// A name is that of a secret if one of its words ends so, as in `CI_ACCESSTOKEN`.
const SECRET_ENDINGS: [&str; 9] =
    ["TOKEN", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE", "CREDENTIAL", "CREDENTIALS", "APIKEY", "SIGNATURE"];
/// These count only as whole words, because of names such as `HOTKEY` and `AUTHOR`.
const SECRET_WORDS: [&str; 3] = ["KEY", "AUTH", "SIG"];

/// The values of a `command`'s secrets, each of which must be set.
pub fn of_command(names: &[String]) -> Result<Secrets, Problem> {
    let mut values = Vec::new();
    for name in names {
        let value = std::env::var_os(name).map(OsStringExt::into_vec).filter(|value| !value.trim().is_empty());
        let value = value.ok_or_else(|| {
            Problem::input(format!("the secret {name} is not set"))
                .hint("pass it to `forge run` as a variable of that name")
        })?;
        values.push(BString::from(value));
    }
    Ok(values.into())
}

/// What `--test-env` gives to tests. See [`forge_rules::TestOptions`].
pub struct TestVariables {
    pub environment: BTreeMap<String, String>,
    pub secrets: Secrets,
    pub stays_local: bool,
}

pub fn test_variables(flags: &[String], settings: &Settings) -> TestVariables {
    // The last flag for a name wins. Each value has with it whether the user has kept it off the command line.
    let mut variables = BTreeMap::new();
    for flag in flags {
        if let Some((name, value)) = flag.split_once('=') {
            variables.insert(name, (value.to_owned(), settings.private_test_env.contains(flag)));
        } else if let Ok(value) = std::env::var(flag) {
            // As in Bazel, a variable that the user does not have is left unset.
            variables.insert(flag, (value, true));
        }
    }
    let mut environment = BTreeMap::new();
    let mut secrets = Vec::new();
    let mut stays_local = false;
    for (name, (value, is_private)) in variables {
        if (is_private && may_be_a_secret(&value)) || is_expanded_by_the_shell(name, &value) {
            secrets.push(BString::from(value.as_str()));
            stays_local |= is_private;
        }
        environment.insert(name.to_owned(), value);
    }
    TestVariables { environment, secrets: secrets.into(), stays_local }
}

pub fn is_a_secret_name(name: &str) -> bool {
    let is_secret = |word: &str| SECRET_WORDS.contains(&word) || SECRET_ENDINGS.iter().any(|end| word.ends_with(end));
    name.to_uppercase().split(['_', '-']).any(is_secret)
}

pub fn may_be_a_secret(value: &str) -> bool {
    let value = value.trim();
    let is_a_short_number = value.len() < SHORTEST_SECRET_NUMBER && value.bytes().all(|byte| byte.is_ascii_digit());
    let is_a_common_word = COMMON_WORDS.iter().any(|word| word.eq_ignore_ascii_case(value));
    value.len() >= SHORTEST_SECRET && !is_a_short_number && !is_a_common_word
}

/// Whether the flag was likely written as `--test-env TOKEN=$TOKEN`.
fn is_expanded_by_the_shell(name: &str, value: &str) -> bool {
    value.len() >= SHORTEST_EXPANDED && std::env::var(name).is_ok_and(|own| own == value)
}

/// A `--test-env` that was typed, as a hint may repeat it.
pub fn shown_variable(flag: &str) -> String {
    match flag.split_once('=') {
        Some((name, value)) if is_expanded_by_the_shell(name, value) => name.to_owned(),
        _ => flag.to_owned(),
    }
}
