//! What the flags and the settings ask the rules for.

use forge_engine::Problem;
use forge_rules::{FetchOptions, Pattern, Request, TestOptions, TestOutput};

use crate::arguments::{Common, Options, OutputChoice, Tests};
use crate::secrets::{self, TestVariables};
use crate::settings::{Settings, Typed};

pub fn request(settings: &Settings, common: &Common, patterns: &[String]) -> Result<Request, Problem> {
    let mut request = request_without_flags(settings, patterns)?;
    request.parameters = common.parameters.iter().cloned().collect();
    request.fetch.offline = common.offline;
    request.fetch.locked = common.locked;
    Ok(request)
}

pub fn request_without_flags(settings: &Settings, patterns: &[String]) -> Result<Request, Problem> {
    Ok(Request {
        patterns: patterns.iter().map(|pattern| Pattern::parse(pattern, &settings.folder)).collect::<Result<_, _>>()?,
        parameters: Default::default(),
        fetch: FetchOptions { site: settings.site.clone(), offline: false, locked: false },
        gpu: settings.gpu.clone(),
        find_commit: crate::origin::commit,
        tags: Default::default(),
        tests: TestOptions::default(),
        drafts: Default::default(),
    })
}

pub fn test_options(flags: &Tests, settings: &Settings, coverage: bool) -> TestOptions {
    let TestVariables { environment, secrets, stays_local } = secrets::test_variables(&flags.test_env, settings);
    let given = |text: &Option<String>| text.clone().filter(|text| !text.trim().is_empty());
    TestOptions {
        filter: given(&flags.test_filter),
        environment,
        secrets,
        stays_local,
        output: match flags.test_output {
            OutputChoice::Errors => TestOutput::Errors,
            OutputChoice::All => TestOutput::All,
            OutputChoice::Streamed => TestOutput::Streamed,
        },
        repeats: flags.runs_per_test.get() - 1,
        run_under: given(&flags.run_under),
        partition: flags.partition,
        timings: Default::default(),
        coverage,
        // A `[config]` of the checkout has no say in this.
        allows_no_sandbox: settings.typed.allow_no_sandbox || settings.allow_no_sandbox,
    }
}

/// The command that runs a failed test again, or with a `filter` some of its cases.
/// It repeats `--config`, and none of the values behind that, which may be private.
pub fn reproduction(options: &Options, typed: &Typed, target: &str, filter: Option<&str>) -> String {
    let tests = &options.tests;
    let mut flags = Vec::from_iter(options.common.configs.iter().map(|name| ("--config", name.clone())));
    flags.extend(typed.parameters.iter().map(|(name, value)| ("--param", format!("{name}={value}"))));
    flags.extend(typed.test_env.iter().map(|variable| ("--test-env", secrets::shown_variable(variable))));
    flags.extend((tests.runs_per_test.get() > 1).then(|| ("--runs-per-test", tests.runs_per_test.to_string())));
    flags.extend(filter.or(tests.test_filter.as_deref()).map(|filter| ("--test-filter", filter.to_owned())));
    let switch = if typed.allow_no_sandbox { Some("--allow-no-sandbox") } else { None };
    let words = ["forge", "test", target]
        .into_iter()
        .chain(switch)
        .chain(flags.iter().flat_map(|(flag, value)| [*flag, value.as_str()]));
    // Single quotes alone keep a regular expression readable.
    let quote = |word: &str| match shlex::try_quote(word) {
        Ok(plain) if plain == word => word.to_owned(),
        _ => format!("'{}'", word.replace('\'', r"'\''")),
    };
    Vec::from_iter(words.map(quote)).join(" ")
}
