//! `forge report`, in a browser.

use crate::workspace::Workspace;

const HOSTILE: &str = "</script><img src=x onerror=document.body.remove()>";

/// The page's elements, once its script has run.
fn rendered(workspace: &Workspace) -> String {
    let as_root = if nix::unistd::geteuid().is_root() { "--no-sandbox" } else { "" };
    workspace.shell(&format!(
        "chromium --headless {as_root} --disable-gpu --disable-quic --no-first-run --disable-background-networking \
        --disable-component-update --disable-sync --user-data-dir=../browser --dump-dom \"file://$PWD/forge-out/report.html\""
    ))
}

#[test]
fn the_page_shows_a_failure_and_its_log_as_text() {
    let rules = "genrule(name = 'g', outs = ['out'], cmd = 'echo > $@')\nsh_test(name = 't', src = 't.sh', data = ['log', ':g'])";
    let workspace = Workspace::new(&[("BUILD.forge", rules), ("log", HOSTILE), ("t.sh", "#!/bin/sh\ncat log; false")]);
    workspace.forge("report").exits(2).says("nothing has been built");
    workspace.forge("test :t").exits(3);
    workspace.forge("report --trace ../trace.json").exits(0);
    let page = rendered(&workspace);
    assert!(page.contains("data-ready-after") && page.contains("<h1>forge test") && !page.contains("<img"), "{page}");
    assert!(page.contains(">&lt;/script&gt;&lt;img src=x") && page.contains(">genrule out</td>"), "{page}");

    let trace: serde_json::Value = serde_json::from_str(&workspace.read("../trace.json")).unwrap();
    let spans = trace["traceEvents"].as_array().unwrap().iter().filter(|event| event["ph"] == "X");
    assert_eq!(Vec::from_iter(spans.map(|span| span["cat"].as_str().unwrap())), ["genrule", "test"]);
}

#[test]
fn cases_of_one_name_count_as_one_failure_of_a_build() {
    let cases = "#include <gtest/gtest.h>\nnamespace a { TEST(Twin, Fails) { FAIL(); } }\nnamespace b { TEST(Twin, Fails) { FAIL(); } }";
    let workspace =
        Workspace::new(&[("BUILD.forge", "gtest(name = 't', binary = 'tests', shards = 1)"), ("tests.cpp", cases)]);
    workspace.shell("c++ tests.cpp -lgtest -lgtest_main -o tests");
    workspace.forge("test :t").exits(3).cases([0, 2, 0, 0]);
    workspace.forge("report").exits(0);
    let page = rendered(&workspace);
    let row = page.split("<h2>Flakiest cases").nth(1).unwrap().split("</tr>").nth(1).unwrap();
    assert!(row.ends_with(">1</td>"), "{row}");
}

#[test]
fn the_page_shows_the_slowest_and_the_flakiest_cases_of_recent_builds() {
    let rules = "sh_test(name = 'slow', src = 'slow.sh')
sh_test(name = 'flaky', src = 'flaky.sh', retries = 1, caches = {'marks': '/tmp/marks'})";
    let flaky = "#!/bin/sh\nrm /tmp/marks/failed || { touch /tmp/marks/failed; false; }";
    let workspace = Workspace::new(&[("BUILD.forge", rules), ("slow.sh", "#!/bin/sh\nsleep 0.3"), ("flaky.sh", flaky)]);
    workspace.forge("test :all").exits(0);
    workspace.append("flaky.sh", "\n");
    workspace.forge("test :all").exits(0).says("Cases: 1 ran, 1 reused");
    workspace.forge("report").exits(0);
    let page = rendered(&workspace);
    let first_row = |heading: &str| page.split(heading).nth(1).unwrap().split("</tr>").nth(1).unwrap().to_owned();
    assert!(first_row("<h2>Slowest cases").contains(">//:slow<"), "{page}");
    assert!(first_row("<h2>Flakiest cases").contains(">//:flaky</td><td class=\"number\">2<"), "{page}");
    assert!(page.contains("Cases: 1 ran, 1 reused"), "{page}");
}
