//! Runs plain CTest, and compares the verdict of each test with forge's.

use std::collections::{BTreeMap, BTreeSet};
use std::process::Command;

use bstr::ByteSlice;
use forge_engine::{Problem, Verdict};
use forge_rules::ComparedTest;

use super::difference::Topic;
use super::files::Comparer;
use super::plain_side::{PlainBuild, Stop};

/// How many of the tests that fail only under forge are run again to find the cause.
const MOST_TESTS_TO_EXPLAIN: usize = 20;

const USER_NAMESPACE_CAUSE: &str = "it also fails under plain CTest in a user namespace, such as the sandbox's, where \
    there is one user and calls like `setuid` and `chown` fail with other errors";
const USER_NAMESPACE_CURE: &str =
    "put the tests that need other users in a `ctest` with the tag `no-sandbox`, and pass `--allow-no-sandbox`";

/// The verdicts of the tests of each name, sorted. Tests in different folders may have one name.
type Verdicts = BTreeMap<String, Vec<&'static str>>;

/// Whether a test runs `cmake --build` on a subfolder of the build. Only Makefiles allow that, so they are the reference.
pub fn has_a_test_that_needs_make(plain: &PlainBuild<'_>) -> std::io::Result<bool> {
    let top = plain.places.build();
    for file in walkdir::WalkDir::new(&top).into_iter().flatten().filter(|it| it.file_name() == "CTestTestfile.cmake") {
        // CMake quotes each word of a test's command.
        for rest in fs_err::read(file.path())?.split_str("\"--build\" \"").skip(1) {
            let named = rest.split_str("\"").next().unwrap_or_default();
            let folder = file.path().with_file_name("").join(named.to_path_lossy());
            let has = |name: &str| folder.join(name).exists();
            if folder.starts_with(&top) && has("cmake_install.cmake") && !has("CMakeCache.txt") {
                return Ok(true);
            }
        }
    }
    Ok(false)
}

/// `variables` are those of `--test-env`.
pub fn compare(
    comparer: &mut Comparer<'_>,
    test: &ComparedTest,
    variables: &BTreeMap<String, String>,
) -> Result<(), Problem> {
    let cases = comparer.result.cases.get(&test.label);
    let Some(cases) = cases else {
        comparer.differences.add(Topic::Verdict, &test.label, "no toolchain", "not started", "fails, as shown above");
        return Ok(());
    };
    let mut forge = Verdicts::new();
    for case in cases {
        let verdict = match case.verdict {
            Verdict::Passed => "passed",
            // With `retries`, plain CTest tries again too, and calls that a pass.
            Verdict::Flaky if test.arguments.iter().any(|argument| argument == "--repeat") => "passed",
            Verdict::Flaky => "flaky",
            Verdict::Failed => "failed",
            Verdict::Skipped => "skipped",
            Verdict::NotRun => "not run",
        };
        forge.entry(case.name.clone()).or_default().push(verdict);
    }
    let ctest = comparer.plain.tool("CMAKE_CTEST_COMMAND", &test.setting)?;
    let mut plain = match run_ctest(comparer, test, variables, ctest, &[]) {
        Ok(plain) => plain,
        Err(Stop::Problem(problem)) => return Err(problem),
        Err(Stop::Failed(why)) => {
            let forge = format!("{} verdicts", cases.len());
            comparer.differences.add(Topic::Verdict, &test.label, "no verdicts to compare", &why, &forge);
            return Ok(());
        }
    };
    for verdicts in plain.values_mut().chain(forge.values_mut()) {
        verdicts.sort_unstable();
    }
    // Tests may share a name, and one that fails on both sides would fail in a namespace too.
    let only_forge_fails = names_with(&forge, "failed")
        .filter(|name| has_verdict(&plain, name, "passed") && !has_verdict(&plain, name, "failed"));
    let suspects = Vec::from_iter(only_forge_fails.take(MOST_TESTS_TO_EXPLAIN));
    let need_other_users = failing_in_a_user_namespace(comparer, test, variables, &suspects)?;
    if !need_other_users.is_empty() && !comparer.differences.hints.iter().any(|hint| hint == USER_NAMESPACE_CURE) {
        comparer.differences.hints.push(USER_NAMESPACE_CURE.into());
    }
    for name in BTreeSet::from_iter(plain.keys().chain(forge.keys())) {
        comparer.differences.count(Topic::Verdict);
        let [plain, mut forge] =
            [&plain, &forge].map(|side| side.get(name).map_or("absent".into(), |all| all.join(", ")));
        if plain != forge {
            if need_other_users.contains(name) {
                forge = format!("{forge}\n{USER_NAMESPACE_CAUSE}");
            }
            comparer.differences.add(Topic::Verdict, name, &format!("in {}", test.label), &plain, &forge);
        }
    }
    Ok(())
}

fn has_verdict(verdicts: &Verdicts, name: &str, verdict: &str) -> bool {
    verdicts.get(name).is_some_and(|all| all.contains(&verdict))
}

fn names_with(verdicts: &Verdicts, verdict: &str) -> impl Iterator<Item = String> {
    verdicts.keys().filter(move |name| has_verdict(verdicts, name, verdict)).cloned()
}

/// Those of the plain build's tests in `names` that fail in a user namespace, and pass outside it.
fn failing_in_a_user_namespace(
    comparer: &Comparer<'_>,
    test: &ComparedTest,
    variables: &BTreeMap<String, String>,
    names: &[String],
) -> Result<Vec<String>, Problem> {
    let rerun = |ctest: Command, names: &[String], verdict: &str| {
        if names.is_empty() {
            return Ok(Vec::new());
        }
        match run_ctest(comparer, test, variables, ctest, names) {
            Ok(verdicts) => Ok(Vec::from_iter(names_with(&verdicts, verdict))),
            Err(Stop::Failed(_)) => Ok(Vec::new()),
            Err(Stop::Problem(problem)) => Err(problem),
        }
    };
    let plain = comparer.plain;
    // `env` makes a missing `unshare` a failed step, which only leaves the cause unknown.
    let mut confined = plain.command("env", &test.setting);
    confined.args(["unshare", "--map-current-user", "--"]).arg(plain.cached("CMAKE_CTEST_COMMAND")?);
    let mut failing = rerun(confined, names, "failed")?;
    failing.retain(|name| names.contains(name));
    // A test may also fail just because it runs for a second time.
    let passing = rerun(plain.tool("CMAKE_CTEST_COMMAND", &test.setting)?, &failing, "passed")?;
    failing.retain(|name| passing.contains(name));
    Ok(failing)
}

/// Runs the tests of `test` with the command `ctest`: those in `only`, or all if that is empty.
fn run_ctest(
    comparer: &Comparer<'_>,
    test: &ComparedTest,
    variables: &BTreeMap<String, String>,
    mut ctest: Command,
    only: &[String],
) -> Result<Verdicts, Stop> {
    let plain = comparer.plain;
    let report = comparer.result.folder.join("plain.xml");
    fs_err::write(&report, "")?;
    for argument in &test.arguments {
        ctest.arg(plain.places.for_the_plain_build(argument.as_bytes()));
    }
    if !only.is_empty() {
        let names = Vec::from_iter(only.iter().map(|name| regex::escape(name)));
        ctest.arg("-R").arg(format!("^({})$", names.join("|")));
    }
    ctest.arg("--output-on-failure").arg("--output-junit").arg(&report).envs(variables);
    // CTest fails if a test does, and its report is then as good as ever.
    let failure = match plain.run("ctest", &mut ctest) {
        Ok(()) => "CTest has found no test, or is older than 3.21 and writes no report".to_owned(),
        Err(Stop::Failed(text)) => text,
        Err(stop) => return Err(stop),
    };

    let text = String::from_utf8_lossy(&fs_err::read(&report)?).into_owned();
    let mut verdicts = Verdicts::new();
    for case in roxmltree::Document::parse(&text).iter().flat_map(|document| document.descendants()) {
        if case.has_tag_name("testcase") {
            let name = plain.places.normalise_plain(case.attribute("name").unwrap_or_default().as_bytes());
            verdicts.entry(name.to_string()).or_default().push(verdict_of(case));
        }
    }
    if verdicts.is_empty() {
        return Err(Stop::Failed(failure));
    }
    Ok(verdicts)
}

fn verdict_of(case: roxmltree::Node<'_, '_>) -> &'static str {
    let reason = case.children().find(|child| child.has_tag_name("skipped")).and_then(|it| it.attribute("message"));
    match (case.attribute("status"), reason.unwrap_or_default()) {
        (Some("run"), _) => "passed",
        (Some("disabled"), _) => "skipped",
        (Some("notrun"), reason) if reason.starts_with("SKIP_") => "skipped",
        (Some("notrun"), "Fixture dependency failed") => "not run",
        // CTest counts a test that it cannot start as failed, and so does forge.
        _ => "failed",
    }
}
