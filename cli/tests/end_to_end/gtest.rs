//! No way of going wrong lets a GoogleTest binary pass.

use std::process::Command;
use std::sync::LazyLock;

use crate::workspace::Workspace;

/// Misbehaves as the variable MODE says.
const SOURCE: &str = r#"
#include <gtest/gtest.h>
#include <unistd.h>
#include <fstream>
static bool is(const char* mode) { return getenv("MODE") && std::string(getenv("MODE")) == mode; }
// With the variable LOG, it adds each case to that file, and says how often the case is there.
static int note() {
  if (!getenv("LOG")) return 0;
  std::string name = testing::UnitTest::GetInstance()->current_test_info()->name(), word;
  std::ofstream(getenv("LOG"), std::ios::app) << name << " ";
  int count = 0;
  for (std::ifstream log(getenv("LOG")); log >> word;) count += word == name;
  return count;
}
static bool first_has_run;
TEST(A, First) { note(); first_has_run = true; if (getenv("LEAK")) atexit([] { _exit(1); }); }
TEST(A, DISABLED_Slow) {}
TEST(A, Second) {
  const int runs = note();
  if (is("fail_twice")) EXPECT_GT(runs, 2);
  if (is("fail_third")) EXPECT_NE(runs, 3);
  if (is("crash_once") && runs == 1) abort();
  if (is("fail_after_first")) EXPECT_FALSE(first_has_run);
  if (is("spam")) { std::string line(1 << 20, 'x'); for (int i = 0; i < 300; i++) puts(line.c_str()); abort(); }
  if (is("leave_files")) { std::ofstream(std::string(getenv("TEST_UNDECLARED_OUTPUTS_DIR")) + "/dump") << "42"; FAIL(); }
  if (is("fail")) ADD_FAILURE() << "<&\"\xff\x01 ]]> wrong answer";
  if (is("crash")) abort();
  if (is("exit")) exit(0);
  if (is("hang")) pause();
  if (getenv("DATA")) { std::string word; std::ifstream(getenv("DATA")) >> word; EXPECT_EQ(word, "good"); }
}
struct B : testing::Test {
  static void TearDownTestSuite() { if (getenv("FAIL_SUITE")) FAIL(); }
};
TEST_F(B, Skips) { GTEST_SKIP() << "no card"; }
TEST_F(B, Last) { note(); }
struct Environment : testing::Environment {
  void SetUp() override {
    if (is("property")) testing::Test::RecordProperty("device name", "x");
    if (is("skip_all")) GTEST_SKIP();
  }
  void TearDown() override { if (is("fail_teardown")) FAIL(); }
};
int main(int argc, char** argv) {
  if (is("crash_at_start")) abort();
  if (is("ignore_sharding")) { unsetenv("GTEST_TOTAL_SHARDS"); unsetenv("GTEST_SHARD_INDEX"); }
  if (!is("ignore_card")) std::ifstream card("/dev/kfd");
  puts("Banner.\n  NotACase");
  testing::InitGoogleTest(&argc, argv);
  const bool listing = testing::GTEST_FLAG(list_tests);
  if (is("lose_a_case") && !listing) testing::GTEST_FLAG(filter) = "-B.Last";
  testing::AddGlobalTestEnvironment(new Environment);
  const int status = RUN_ALL_TESTS();
  if (is("crash_after_report") && !listing) abort();
  return getenv("SWALLOW_STATUS") ? 0 : status;
}
"#;

static BINARY: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let folder = Workspace::new(&[("t.cpp", SOURCE)]);
    assert!(
        Command::new("c++")
            .args(["t.cpp", "-lgtest", "-pthread"])
            .current_dir(&folder.root)
            .status()
            .unwrap()
            .success()
    );
    std::fs::read(folder.path("a.out")).unwrap()
});

pub fn workspace(attributes: &str) -> Workspace {
    let workspace =
        Workspace::new(&[("BUILD.forge", &format!("gtest(name = 't', binary = 'program', {attributes})\n"))]);
    std::fs::write(workspace.path("program"), &*BINARY).unwrap();
    workspace.set_mode("program", 0o755);
    workspace
}

pub fn in_mode(mode: &str) -> Workspace {
    workspace(&format!("env = {{'MODE': '{mode}'}}"))
}

#[test]
fn each_case_runs_once_however_many_shards_there_are() {
    for (shards, used) in [(2, 2), (3, 3), (50, 4)] {
        let mut expected: Vec<_> = (1..=used).map(|shard| format!("test shard {shard} of {used}")).collect();
        expected.push("list program".into());
        let expected: Vec<_> = expected.iter().map(String::as_str).collect();
        workspace(&format!("shards = {shards}")).forge("test").exits(0).cases([3, 0, 2, 0]).ran(&expected);
    }
}

#[test]
fn a_failure_is_never_cached_and_spares_the_other_shards() {
    let workspace = workspace("shards = 2, env = {'MODE': 'fail'}");
    workspace.forge("test").exits(3).cases([2, 1, 2, 0]).says("failed A.Second").says("wrong answer");
    workspace.forge("test").exits(3).cases([2, 1, 2, 0]).ran(&["test shard 2 of 2"]);
}

#[test]
fn a_crash_or_an_early_exit_fails_the_running_case_and_hides_no_other() {
    in_mode("crash").forge("test").exits(3).cases([2, 1, 2, 0]).says("killed by SIGABRT");
    in_mode("exit").forge("test").exits(3).cases([2, 1, 2, 0]).says("exited with status 0 and wrote no report");
    in_mode("spam").forge("test").exits(3).cases([2, 1, 2, 0]).says("failed A.Second");
}

#[test]
fn a_timeout_fails() {
    workspace("timeout = 2, env = {'MODE': 'hang'}")
        .forge("test")
        .exits(3)
        .cases([2, 1, 2, 0])
        .says("timed out after 2 s");
}

#[test]
fn a_failure_outside_every_case_still_shows_as_one() {
    for mode in ["crash_after_report", "fail_teardown"] {
        in_mode(mode).forge("test").exits(3).cases([3, 1, 2, 0]).says("although no case failed");
    }
    in_mode("fail_teardown").forge("test --test-env SWALLOW_STATUS=1").exits(3).says("failed outside any case");
    in_mode("crash_at_start").forge("test").exits(3).cases([0, 1, 0, 0]).says("while listing its cases");
}

#[test]
fn a_failed_case_fails_even_if_the_binary_exits_with_0() {
    workspace("env = {'MODE': 'fail', 'SWALLOW_STATUS': '1'}").forge("test").exits(3).cases([2, 1, 2, 0]);
}

#[test]
fn a_listed_case_without_a_verdict_fails() {
    in_mode("lose_a_case").forge("test").exits(3).says("gave no verdict for B.Last");
}

#[test]
fn a_binary_that_ignores_sharding_fails() {
    workspace("shards = 2, env = {'MODE': 'ignore_sharding'}").forge("test").exits(3).says("ignore sharding");
}

#[test]
fn cases_that_a_global_environment_skipped_are_not_called_passed() {
    in_mode("skip_all").forge("test").exits(0).cases([0, 0, 5, 0]).says("SKIPPED //:t");
    let workspace = workspace("");
    workspace.write("BUILD.forge", "sh_test(name = 't', src = 'program')");
    workspace.forge("test").exits(0).cases([3, 0, 2, 0]);
    workspace.forge("test --test-env MODE=skip_all").exits(0).cases([0, 0, 5, 0]);
}

#[test]
fn a_global_property_may_have_a_space_in_its_key() {
    in_mode("property").forge("test").exits(0).cases([3, 0, 2, 0]);
}

#[test]
fn the_flag_for_disabled_cases_may_have_a_value() {
    workspace("args = ['--gtest_also_run_disabled_tests=1']").forge("test").exits(0).cases([4, 0, 1, 0]);
    let off = workspace("args = ['--gtest_also_run_disabled_tests=false']");
    off.forge("test --test-env GTEST_ALSO_RUN_DISABLED_TESTS=1").exits(0).cases([3, 0, 2, 0]);
}

#[test]
fn no_case_at_all_is_exit_4() {
    workspace("filter = 'A.*'").forge("test").exits(0).cases([2, 0, 1, 0]);
    workspace("filter = 'Nothing.*'").forge("test").exits(4).says("holds no case");
    let workspace = workspace("");
    workspace.write("program", "#!/bin/sh\necho not a test\n");
    workspace.forge("test").exits(4);
    Workspace::genrule("cmd = 'touch $@'", &[]).forge("test //...").exits(4).says("no test matches //...");
}

#[test]
fn build_runs_no_case() {
    in_mode("fail").forge("build :t").exits(0).ran(&[]).cases([0; 4]);
}

#[test]
fn a_test_reruns_when_a_file_that_it_read_changes() {
    let workspace = workspace("env = {'DATA': 'data/undeclared.txt'}");
    workspace.write("data/undeclared.txt", "good");
    workspace.forge("test").exits(0);
    workspace.write("data/undeclared.txt", "evil");
    workspace.forge("test").exits(3).ran(&["test program"]);
}

#[test]
fn generated_data_is_found_by_location_and_by_its_path_in_the_package() {
    for path in ["$(location :made)", "made.txt"] {
        let workspace = workspace(&format!("data = [':made'], env = {{'DATA': '{path}'}}"));
        workspace.append("BUILD.forge", "genrule(name = 'made', outs = ['made.txt'], cmd = 'echo good > $@')");
        workspace.forge("test :t").exits(0).cases([3, 0, 2, 0]);
    }
}

#[test]
fn junit_holds_every_case_and_any_bytes() {
    let workspace = in_mode("fail");
    workspace.append(
        "BUILD.forge",
        "genrule(name = 'broken', outs = ['x'], cmd = 'false')\ngtest(name = 'unbuilt', binary = ':broken')",
    );
    workspace.forge("test -k --junit reports/junit.xml").exits(1).cases([2, 1, 2, 1]).says("NOT RUN //:unbuilt");
    let text = workspace.read("reports/junit.xml");
    let document = roxmltree::Document::parse(&text).unwrap();
    let describe = |case: roxmltree::Node<'_, '_>| {
        let verdict = case.first_element_child().map_or("passed", |child| child.tag_name().name());
        format!("{} {} {verdict}", case.attribute("classname").unwrap(), case.attribute("name").unwrap())
    };
    let cases: Vec<_> = document.descendants().filter(|node| node.has_tag_name("testcase")).map(describe).collect();
    let expected = [
        "A DISABLED_Slow skipped",
        "A First passed",
        "A Second failure",
        "B Last passed",
        "B Skips skipped",
        "//:unbuilt all cases error",
    ];
    assert_eq!(cases, expected);
}

#[test]
fn suites_and_patterns_select_tests() {
    let workspace = workspace("tags = ['smoke'], filter = 'A.First'");
    workspace.append(
        "BUILD.forge",
        "gtest(name = 'slow', binary = 'program', filter = 'B.*')\n\
        gtest(name = 'by_hand', binary = 'program', tags = ['manual'], env = {'MODE': 'fail'})\n\
        test_suite(name = 'every')\ntest_suite(name = 'smoke', tags = ['smoke'])\nalias(name = 'other', actual = ':t')",
    );
    workspace.forge("test //...").exits(0).cases([2, 0, 1, 0]);
    workspace.forge("test :every").exits(0).cases([2, 0, 1, 0]);
    for only_one in ["test :smoke", "test :other", "test //... -//:slow", "test -- :all -:slow"] {
        workspace.forge(only_one).exits(0).cases([1, 0, 0, 0]);
    }
    workspace.forge("test :by_hand").exits(3);
}
