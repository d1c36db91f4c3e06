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

#[test]
fn a_script_that_ignores_its_shards_counts_each_case_once() {
    let script = "#!/bin/sh\n[ $TEST_SHARD_INDEX = 1 ] && failure='<failure/>'\n\
        echo \"<testsuite name='s'><testcase name='a'/><testcase name='b'>$failure</testcase></testsuite>\" > $XML_OUTPUT_FILE";
    let workspace =
        Workspace::new(&[("BUILD.forge", "sh_test(name = 't', src = 't.sh', shards = 3)"), ("t.sh", script)]);
    workspace.forge("test").exits(3).cases([1, 1, 0, 0]);
    for part in 1..=2 {
        workspace.forge(&format!("test --partition {part}/2"));
        workspace.shell(&format!("cp ../summary.json ../{part}.json"));
    }
    workspace.forge("report --merge ../1.json ../2.json").exits(3).cases([1, 1, 0, 0]);
}

#[test]
fn a_test_leaves_the_sandbox_only_with_its_users_consent_and_is_never_cached() {
    let script = "#!/bin/sh -e\n[ $(readlink /proc/self/ns/user) = $(cat namespace) ]\n[ \"$LANG${OWN-}\" = C.UTF-8 ]\n\
        grep made \"$1\"; touch left ~/left \"$TEST_UNDECLARED_OUTPUTS_DIR/left\"";
    let rules = "genrule(name = 'g', outs = ['out'], cmd = 'echo made > $@')\n\
        sh_test(name = 't', src = 't.sh', data = [':g'], args = ['$(location :g)'], tags = ['no-sandbox'])";
    let workspace = Workspace::new(&[("BUILD.forge", rules), ("t.sh", script)]);
    workspace.shell("readlink /proc/self/ns/user > namespace");
    workspace.forge("test").exits(5).says("`--allow-no-sandbox`").cases([0, 0, 0, 1]);
    for _ in 0..2 {
        let outcome = workspace.run(workspace.command("test --allow-no-sandbox").env("OWN", "1"));
        outcome.exits(0).cases([1, 0, 0, 0]).ran(&["test t.sh"]);
    }
    assert!(!workspace.path("left").exists() && !workspace.path("../left").exists());

    workspace.write("forge.toml", "[config.ci]\nflags = ['--allow-no-sandbox']");
    workspace.forge("test --config ci").exits(5);
    workspace.write("forge.toml", "allow_no_sandbox = true");
    workspace.forge("test").exits(2).says("cannot hold `allow_no_sandbox`");
    workspace.write("forge.toml", "");
    workspace.user_settings("allow_no_sandbox = true");
    workspace.forge("test").exits(0);
    workspace.write("t.sh", "#!/bin/sh\nsleep 600");
    workspace.replace("BUILD.forge", "tags =", "timeout = 1, tags =");
    workspace.forge("test").exits(3).says("timed out");
}
