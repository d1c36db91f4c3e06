//! `sh_test`, and the JUnit XML that any program may write.

use crate::workspace::Workspace;

fn script(attributes: &str, text: &str) -> Workspace {
    Workspace::new(&[("BUILD.forge", &format!("sh_test(name = 't', src = 't.sh', {attributes})")), ("t.sh", text)])
}

fn reporting(xml: &str, end: &str) -> Workspace {
    script("", &format!("printf '{xml}' > $XML_OUTPUT_FILE; {end}"))
}

#[test]
fn a_script_is_one_case_for_each_shard() {
    let workspace = script("shards = 3, args = ['1']", "echo said; test $TEST_TOTAL_SHARDS$TEST_SHARD_INDEX != 3$1");
    let expected = [("shard 1 of 3", "passed"), ("shard 2 of 3", "failed"), ("shard 3 of 3", "passed")];
    workspace.forge("test").exits(3).judges(&expected).says("shard 2 of 3 exited with status 1").says("said");
    workspace.forge("test").exits(3).ran(&["test shard 2 of 3"]);
    script("", "test $TESTBRIDGE_TEST_ONLY = word").forge("test --test-filter word").exits(0);
}

#[test]
fn its_report_gives_each_case_and_cannot_excuse_its_status() {
    let good = "<testsuite name=\"s\"><testcase classname=\"a.B\" name=\"c\"/><testcase name=\"d\"><skipped/></testcase></testsuite>";
    reporting(good, "").forge("test").exits(0).judges(&[("a.B.c", "passed"), ("s.d", "skipped")]);
    reporting(good, "exit 1").forge("test").exits(3).cases([1, 1, 1, 0]);
    reporting(&good.replace("skipped", "error"), "").forge("test").exits(3).cases([1, 1, 0, 0]);
    reporting("<testsuite/>", "").forge("test").exits(4).says("holds no case");
    for bad in [&good[..60], "", "text", "<html/>"] {
        reporting(bad, "").forge("test").exits(3).says("wrote a report that cannot be read");
    }
    script("", "truncate -s 300M $XML_OUTPUT_FILE").forge("test").exits(3).says("256 MiB");
}

#[test]
fn a_retry_runs_the_whole_script() {
    let text = "echo >> /state/runs; test $(wc -l < /state/runs) = 2";
    script("retries = 1, caches = {'state': '/state'}", text).forge("test").exits(0).judges(&[("t.sh", "flaky")]);
    let text = format!("echo '<testsuite><testcase name=\"a\"/></testsuite>' > $XML_OUTPUT_FILE; {text}");
    let workspace = script("retries = 1, caches = {'state': '/state'}", &text);
    workspace.forge("test").exits(0).judges(&[("a", "passed"), ("t.sh", "flaky")]);
}

#[test]
fn a_test_that_forks_hangs_and_never_stops_printing_ends() {
    let workspace = script("timeout = 2", "setsid sleep 1000 & (trap '' TERM; yes) & wait");
    let outcome = workspace.forge("test --junit junit.xml");
    assert!(outcome.exits(3).says("timed out after 2 s").stderr.len() < 100_000);
    assert!(std::fs::metadata(outcome.after("log: ")).unwrap().len() < 9 << 20);
}

/// The elements and attributes are those that the schema of Jenkins allows and requires.
#[test]
fn any_bytes_in_names_and_logs_give_junit_that_jenkins_takes() {
    let bytes = "\\001\\000\\377\\357\\277\\277 &lt;&amp;&#1; ]]> \\033[31m";
    let xml = format!(
        "<testsuite><testcase classname=\"{bytes}\" name=\"{bytes}\" time=\"nan\"><failure>{bytes}</failure></testcase>\
         <testcase name=\"b\" time=\"1234.56789\"><flakyFailure/></testcase><testcase name=\"c\"><skipped/></testcase></testsuite>"
    );
    let workspace = reporting(&xml, &format!("printf '{bytes}'"));
    workspace.forge("test --junit junit.xml").exits(3).cases([0, 1, 1, 0]);
    let text = workspace.read("junit.xml");
    for node in roxmltree::Document::parse(&text).unwrap().descendants().filter(|node| node.is_element()) {
        let expected = match node.tag_name().name() {
            "testsuites" => "name tests failures errors time",
            "testsuite" => "name skipped tests failures errors time",
            "testcase" => "classname name time",
            "failure" | "skipped" => "message",
            "flakyFailure" => "message type",
            "system-out" => "",
            other => panic!("{other}"),
        };
        assert_eq!(Vec::from_iter(node.attributes().map(|it| it.name())).join(" "), expected);
        assert!(node.attribute("time").is_none_or(|time| ["0.000", "1234.568"].contains(&time)));
    }
}
