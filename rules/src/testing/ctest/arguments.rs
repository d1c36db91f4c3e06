//! Sorts the `args` of a `ctest` target, as ctest(1) describes them.

use bstr::{BString, ByteSlice};
use forge_engine::{Problem, ViewPath};

/// The options that choose tests, and take a value.
const CHOOSING: [&str; 18] = [
    "-R",
    "--tests-regex",
    "-E",
    "--exclude-regex",
    "-L",
    "--label-regex",
    "-LE",
    "--label-exclude",
    "-I",
    "--tests-information",
    "-FA",
    "--fixture-exclude-any",
    "-FS",
    "--fixture-exclude-setup",
    "-FC",
    "--fixture-exclude-cleanup",
    "--tests-from-file",
    "--exclude-from-file",
];
/// The options that change how tests run, and take a value.
const RUNNING: [&str; 8] = [
    "--timeout",
    "--repeat",
    "--repeat-until-fail",
    "--resource-spec-file",
    "--interactive-debug-mode",
    "--test-output-size-passed",
    "--test-output-size-failed",
    "--test-output-truncation",
];
/// The options that both the listing and the tests need.
const CONFIGURATION: [&str; 2] = ["-C", "--build-config"];
/// The options whose value may be a file, which is named from the build folder.
const WITH_A_FILE: [&str; 5] =
    ["-I", "--tests-information", "--tests-from-file", "--exclude-from-file", "--resource-spec-file"];
/// The options that ask for what forge does in any case, or only change the look of a log.
const ALREADY_MET: [&str; 9] = [
    "-V",
    "--verbose",
    "-VV",
    "--extra-verbose",
    "--output-on-failure",
    "--no-tests=error",
    "--no-label-summary",
    "--no-subproject-summary",
    "--no-compress-output",
];

#[derive(Default)]
pub(crate) struct Arguments {
    pub for_listing: Vec<BString>,
    pub for_running: Vec<BString>,
}

impl Arguments {
    pub fn sort(words: &[BString]) -> Result<Self, Problem> {
        let mut sorted = Self::default();
        let mut words = words.iter();
        while let Some(word) = words.next() {
            let word = word.to_str_lossy();
            let (option, attached) = match word.split_once('=') {
                Some((option, value)) if option.starts_with("--") => (option, Some(BString::from(value))),
                _ => (&*word, None),
            };
            let is_for_listing = CHOOSING.contains(&option) || CONFIGURATION.contains(&option);
            let is_for_running = RUNNING.contains(&option) || CONFIGURATION.contains(&option);
            if ALREADY_MET.contains(&&*word) {
                continue;
            } else if matches!(option, "-U" | "--union") {
                sorted.for_listing.push(option.into());
                continue;
            } else if !is_for_listing && !is_for_running {
                return Err(Problem::input(format!("forge cannot honour CTest's option `{word}`")).hint(cure(option)));
            }
            let mut value = attached
                .or_else(|| words.next().cloned())
                .ok_or_else(|| Problem::input(format!("CTest's option `{option}` needs a value")))?;
            if WITH_A_FILE.contains(&option) && !value.iter().all(|byte| b"0123456789,".contains(byte)) {
                value = ViewPath::build().join(value).as_bytes().into();
            }
            if is_for_listing {
                sorted.for_listing.extend([option.into(), value.clone()]);
            }
            if is_for_running {
                sorted.for_running.extend([option.into(), value]);
            }
        }
        Ok(sorted)
    }
}

fn cure(option: &str) -> &'static str {
    match option {
        _ if option.starts_with("-j") => "remove it: forge's `--jobs` says how many tests run at once",
        "--parallel" | "--test-load" => "remove it: forge's `--jobs` says how many tests run at once",
        "--output-junit" => "remove it, and pass `--junit FILE` to forge",
        "--rerun-failed" => "remove it: forge reruns only what has failed or changed",
        _ => "`args` takes the options that choose tests, `--timeout`, `--repeat` and `--resource-spec-file`",
    }
}
