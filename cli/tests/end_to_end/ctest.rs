//! `ctest` gives the verdicts that CTest itself does.

mod builds;
mod filters;
mod generated;
mod sharing;

use std::collections::BTreeMap;

use crate::workspace::Workspace;

fn project(attributes: &str, lists: &str, files: &[(&str, &str)]) -> Workspace {
    let start = "enable_testing()\nfunction(sh name script)\n  add_test(NAME ${name} COMMAND sh -c \"${script}\")\n\
        if(ARGN)\n cmake_parse_arguments(PARSE_ARGV 2 it \"\" \"\" \"\")\n\
        set_tests_properties(${name} PROPERTIES ${it_UNPARSED_ARGUMENTS})\n endif()\nendfunction()";
    let workspace = Workspace::c_project(&format!("{start}\n{lists}"), files);
    workspace
        .write("BUILD.forge", &format!("cmake_project(name = 'p')\nctest(name = 't', project = ':p', {attributes})"));
    workspace
}

/// CTest calls a test that could not start "not run", and counts it as failed.
fn verdicts_of_ctest(workspace: &Workspace) -> BTreeMap<String, String> {
    verdicts_of_ctest_with(workspace, "Ninja", "")
}

fn verdicts_of_ctest_with(workspace: &Workspace, generator: &str, flags: &str) -> BTreeMap<String, String> {
    workspace.shell(&format!(
        "rm -rf ../plain; cp -r . ../plain; cd ../plain; cmake -G '{generator}' -B b; cmake --build b
         cd b; ctest --output-junit junit.xml {flags} >&2 || true"
    ));
    let text = workspace.read("../plain/b/junit.xml");
    let verdict = |case: roxmltree::Node<'_, '_>| {
        let why = case.first_element_child().and_then(|child| child.attribute("message")).unwrap_or_default();
        let verdict = match case.attribute("status").unwrap() {
            "run" => "passed",
            "disabled" => "skipped",
            "notrun" if why.starts_with("SKIP_") => "skipped",
            "notrun" if why.contains("Fixture") => "not_run",
            _ => "failed",
        };
        (case.attribute("name").unwrap().to_owned(), verdict.to_owned())
    };
    roxmltree::Document::parse(&text)
        .unwrap()
        .descendants()
        .filter(|node| node.has_tag_name("testcase"))
        .map(verdict)
        .collect()
}

#[test]
fn each_property_means_what_it_does_to_ctest() {
    let lists = r#"
        add_executable(app main.c)
        add_test(NAME "built é/[1]" COMMAND app "a b")
        add_test(NAME absent COMMAND no_such_program)
        add_test(NAME absent_will_fail COMMAND no_such_program)
        set_tests_properties(absent_will_fail PROPERTIES WILL_FAIL ON)
        sh(fails "exit 1")
        sh(will_fail "exit 1" WILL_FAIL ON)
        sh(should_fail "true" WILL_FAIL ON)
        sh(crash_will_fail "kill -SEGV $$" WILL_FAIL ON)
        sh(pass "echo a && echo b && false" PASS_REGULAR_EXPRESSION "no;a.b")
        sh(pass_missing "echo a" PASS_REGULAR_EXPRESSION "^b")
        sh(pass_will_fail "echo a" PASS_REGULAR_EXPRESSION b WILL_FAIL ON)
        sh(fail "echo good error >&2" FAIL_REGULAR_EXPRESSION "[Ee]rror" PASS_REGULAR_EXPRESSION good)
        sh(skip_code "exit 77" SKIP_RETURN_CODE 77)
        sh(skip_text "echo no card && false" SKIP_REGULAR_EXPRESSION "no card")
        sh(disabled "false" DISABLED ON)
        sh(slow "sleep 30" TIMEOUT 0.5)
        sh(folder "test -e main.c" WORKING_DIRECTORY "${CMAKE_SOURCE_DIR}")
        sh(own_folder "test -e app")
        sh(variables "test $A$B$C = 1=2x:yz && test -z \"$HOME\"" ENVIRONMENT "A=1=2;B=y"
           ENVIRONMENT_MODIFICATION "B=path_list_prepend:x;C=set:z;HOME=unset:")
        sh(requires "true" REQUIRED_FILES "${CMAKE_SOURCE_DIR}/main.c")
        sh(requires_absent "true" REQUIRED_FILES /nowhere)
        sh(user "grep made fixture && echo used > used" FIXTURES_REQUIRED f)
        sh(cleanup "rm fixture used" FIXTURES_CLEANUP f)
        sh(setup "echo made > fixture" FIXTURES_SETUP f)
        sh(later "grep early ${CMAKE_SOURCE_DIR}/note" DEPENDS "early;fails;unknown")
        sh(early "echo early > ${CMAKE_SOURCE_DIR}/note")
        sh(bad_setup "false" FIXTURES_SETUP bad)
        sh(bad_user "true" FIXTURES_REQUIRED bad)
        sh(bad_cleanup "true" FIXTURES_CLEANUP bad)"#;
    let workspace = project("", lists, &[("main.c", "int main(int count, char** words) { return count - 2; }")]);
    let expected = verdicts_of_ctest(&workspace);
    assert_eq!(expected.len(), 28);
    assert_eq!(workspace.forge("test").exits(3).verdicts(), expected);
    let again = workspace.forge("test");
    assert_eq!(again.exits(3).verdicts(), expected);
    assert_eq!(again.summary["ran"].as_array().unwrap().len(), expected.values().filter(|it| *it == "failed").count());
    assert_eq!(workspace.forge(again.after("to reproduce: forge ")).exits(3).summary["tests"]["failed"], 1);
    workspace.forge("test --test-filter ^user").exits(0).judges(&[
        ("setup", "passed"),
        ("user", "passed"),
        ("cleanup", "passed"),
    ]);
    workspace.forge("test --test-filter built").exits(0).judges(&[("built é/[1]", "passed")]);
}

#[test]
fn a_test_reruns_with_its_fixture_for_what_either_read() {
    let lists = "sh(setup \"cp ${CMAKE_SOURCE_DIR}/seed $TMPDIR/made\" FIXTURES_SETUP f)\n\
        sh(user \"cmp $TMPDIR/made ${CMAKE_SOURCE_DIR}/expected\" FIXTURES_REQUIRED f LABELS quick)\n\
        sh(other true LABELS \"quick;flaky\")\nsh(quicker false LABELS quicker)";
    let workspace = project("labels = ['quick', '-flaky']", lists, &[("seed", "1"), ("expected", "1")]);
    workspace.forge("test").exits(0).judges(&[("setup", "passed"), ("user", "passed")]);
    workspace.write("expected", "2");
    workspace.forge("test").exits(3).ran(&["test setup and 1 more"]);
    workspace.write("seed", "2");
    workspace.forge("test").exits(0).ran(&["test setup and 1 more"]);
    workspace.replace("BUILD.forge", "labels = ['quick', '-flaky']", "filter = 'nothing'");
    workspace.forge("test").exits(4);
}

#[test]
fn locks_and_serial_tests_never_overlap() {
    let alone = |name: &str| {
        format!("mkdir /state/{name} && sleep 0.3 && test $(ls /state | wc -l) -le $0 && rmdir /state/{name}")
    };
    let lists = format!(
        "foreach(n 1 2 3)\n add_test(locked${{n}} sh -c \"{}\" 9)\n set_tests_properties(locked${{n}} PROPERTIES RESOURCE_LOCK \"card;own${{n}}\")\n\
         add_test(free${{n}} sh -c \"{}\" 9)\nendforeach()\nadd_test(serial sh -c \"{}\" 1)\nset_tests_properties(serial PROPERTIES RUN_SERIAL ON)",
        alone("card"),
        alone("free${n}"),
        alone("serial")
    );
    project("caches = {'state': '/state'}", &lists, &[]).forge("test -j 8").exits(0).cases([7, 0, 0, 0]);
}

#[test]
fn only_the_named_targets_are_built_and_a_cycle_is_named() {
    let lists = "add_executable(good good.c)\nadd_executable(bad bad.c)\nadd_test(NAME good COMMAND good)\nadd_test(NAME bad COMMAND bad)";
    let workspace = project("targets = ['good']", lists, &[("good.c", "int main() {}"), ("bad.c", "no C")]);
    workspace.forge("build :t").exits(0).ran(&["configure .", "compile good.c", "link good"]);
    workspace.forge("test :t").exits(3).judges(&[("good", "passed"), ("bad", "failed")]).says("among `targets`");
    project("", "sh(a true DEPENDS b)\nsh(b true DEPENDS a)", &[]).forge("test").exits(3).says("waits for itself");
}

#[test]
fn discovered_cases_that_share_processes_keep_their_own_verdicts() {
    let source = "#include <gtest/gtest.h>\n#include <unistd.h>\nstatic int runs;\nstruct Many : testing::TestWithParam<int> {};\n\
        TEST_P(Many, Case) { runs++; int n = GetParam(); if (n == 3) FAIL(); if (n == 5) abort(); if (n == 7) GTEST_SKIP();\n\
          if (n == 9) pause(); if (n == 400) EXPECT_EQ(runs, 1); if (n > 590) usleep(400000); }\n\
        INSTANTIATE_TEST_SUITE_P(Some, Many, testing::Range(0, 600));\nTEST(A, DISABLED_Slow) {}";
    let lists = "enable_language(CXX)\ninclude(GoogleTest)\nadd_executable(app t.cpp)\ntarget_link_libraries(app gtest gtest_main)\n\
        gtest_discover_tests(app PROPERTIES TIMEOUT 2 DISCOVERY_TIMEOUT 60)";
    let workspace = project("shards = 2, batch = True", lists, &[("t.cpp", source)]);
    let (mut expected, outcome) = (verdicts_of_ctest(&workspace), workspace.forge("test"));
    assert_eq!(expected.insert("Some/Many.Case/400".into(), "flaky".into()).unwrap(), "passed");
    assert_eq!(outcome.exits(3).cases([595, 3, 2, 0]).verdicts(), expected);
    assert_eq!(outcome.summary["ran"].as_array().unwrap().iter().filter(|it| it["kind"] == "test").count(), 2);
}

/// Both give these verdicts.
#[track_caller]
fn agrees_with_ctest(workspace: &Workspace, expected: &[(&str, &str)]) {
    assert_eq!(workspace.forge("test").judges(expected).verdicts(), verdicts_of_ctest(workspace));
}

#[test]
fn expressions_see_an_end_on_the_last_line() {
    let lists = r#"sh(error "printf ERROR" FAIL_REGULAR_EXPRESSION "ERROR[^_]")
        sh(answer "printf 42" PASS_REGULAR_EXPRESSION "^42\n$")
        sh(silent "true" PASS_REGULAR_EXPRESSION "^$")"#;
    agrees_with_ctest(&project("", lists, &[]), &[("error", "failed"), ("answer", "passed"), ("silent", "passed")]);
}

#[test]
fn noise_before_the_listing_is_ignored_and_a_bad_expression_never_matches() {
    let lists = r#"set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_SOURCE_DIR}/noise.cmake)
        sh(forbids "echo a" FAIL_REGULAR_EXPRESSION "(a")
        sh(wants "echo a" PASS_REGULAR_EXPRESSION "a+?")"#;
    let workspace = project("", lists, &[("noise.cmake", "execute_process(COMMAND echo {)")]);
    agrees_with_ctest(&workspace, &[("forbids", "passed"), ("wants", "failed")]);
}

#[test]
fn a_program_that_cannot_start_fails_whatever_is_unset() {
    let lists = "add_test(NAME a COMMAND ${CMAKE_SOURCE_DIR}/bad)\n\
        set_tests_properties(a PROPERTIES WILL_FAIL ON ENVIRONMENT_MODIFICATION LANG=unset:)";
    agrees_with_ctest(&project("", lists, &[("bad", "#!/no/such\n")]), &[("a", "failed")]);
}

#[test]
fn pwd_is_the_build_folder_whatever_the_working_folder() {
    let lists = "add_test(NAME a COMMAND printenv PWD WORKING_DIRECTORY ${CMAKE_SOURCE_DIR})\n\
        set_tests_properties(a PROPERTIES PASS_REGULAR_EXPRESSION \"^${CMAKE_BINARY_DIR}\n$\")";
    agrees_with_ctest(&project("", lists, &[]), &[("a", "passed")]);
}

#[test]
fn a_fixture_may_make_a_tests_program() {
    let lists = "sh(setup \"cp ${CMAKE_SOURCE_DIR}/seed made\" FIXTURES_SETUP f)\n\
        add_test(NAME user COMMAND ${CMAKE_BINARY_DIR}/made word)\nadd_test(NAME absent COMMAND ${CMAKE_BINARY_DIR}/no)\n\
        set_tests_properties(user absent PROPERTIES FIXTURES_REQUIRED f ENVIRONMENT PATH=/nowhere)";
    let workspace = project("", lists, &[("seed", "#!/bin/sh\ntest $1$PATH = word/nowhere")]);
    agrees_with_ctest(&workspace, &[("setup", "passed"), ("user", "passed"), ("absent", "failed")]);
    workspace.forge("test").says("has no program");
    workspace.replace("seed", "word", "other");
    workspace.forge("test").exits(3).cases([1, 2, 0, 0]);
}

/// Enough cases for a batch, which misbehave as the variable MODE says.
fn batched(attributes: &str) -> Workspace {
    let source = r#"#include <gtest/gtest.h>
        #include <unistd.h>
        static bool is(const char* mode) { return getenv("MODE") && std::string(getenv("MODE")) == mode; }
        static bool is_first = true;
        TEST(A, Leaks) { is_first = false; if (is("leak")) atexit([] { _exit(1); }); }
        TEST(A, Shy) { if (is("leak") || is("teardown")) EXPECT_TRUE(is_first); }
        TEST(A, Needy) { if (is("need")) EXPECT_FALSE(is_first); }
        TEST(A, D) {} TEST(A, E) {} TEST(A, F) {} TEST(A, G) {}
        struct B : testing::Test { static void TearDownTestSuite() { if (is("teardown")) FAIL(); } };
        TEST_F(B, Last) {}
        int main(int count, char** words) {
          if (is("own_report")) testing::GTEST_FLAG(output) = "xml:mine.xml";
          testing::InitGoogleTest(&count, words);
          return RUN_ALL_TESTS();
        }"#;
    let lists = "enable_language(CXX)\ninclude(GoogleTest)\nadd_executable(app t.cpp)\ntarget_link_libraries(app gtest)\n\
        gtest_discover_tests(app DISCOVERY_TIMEOUT 60)";
    project(attributes, lists, &[("t.cpp", source)])
}

#[test]
fn a_flaky_case_hides_no_other_failure_of_its_batch() {
    let workspace = batched("batch = True");
    for (mode, culprit) in [("leak", "A.Leaks"), ("teardown", "B.Last")] {
        let outcome = workspace.forge(&format!("test --test-env MODE={mode}"));
        let verdicts = outcome.exits(3).cases([6, 1, 0, 0]).verdicts();
        assert_eq!([&verdicts[culprit], &verdicts["A.Shy"]], ["failed", "flaky"]);
    }
}

#[test]
fn a_batched_program_may_choose_its_own_report() {
    batched("batch = True").forge("test --test-env MODE=own_report").exits(0).cases([8, 0, 0, 0]);
}

#[test]
fn by_default_a_batch_is_one_action_and_no_case_passes_thanks_to_another() {
    let outcome = batched("").forge("test --test-env MODE=need");
    outcome.exits(3).cases([7, 1, 0, 0]).says("test app, shard 1 of 1 failed A.Needy");
}

#[test]
fn the_projects_own_cmake_lists_and_installs() {
    let lists = "file(WRITE ${CMAKE_BINARY_DIR}/more \"cmake_minimum_required(VERSION ${CMAKE_VERSION})\")\n\
        set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_BINARY_DIR}/more)\n\
        install(SCRIPT ${CMAKE_BINARY_DIR}/more)\nsh(a true)";
    let workspace = project("", lists, &[]);
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', env = {'PATH': '/opt/forge-cmake/bin:/usr/bin'}");
    workspace.append("BUILD.forge", "\ncmake_install(name = 'install', project = ':p')");
    workspace.forge("test").exits(0).cases([1, 0, 0, 0]);
}

#[test]
fn the_rarer_properties_and_the_projects_timeout_are_ctests_too() {
    let lists = r#"
        set(DART_TESTING_TIMEOUT 1 CACHE STRING "")
        include(CTest)
        set(CTEST_RESOURCE_SPEC_FILE ${CMAKE_SOURCE_DIR}/spec.json)
        set_property(DIRECTORY PROPERTY TEST_INCLUDE_FILES ${CMAKE_SOURCE_DIR}/variable.cmake)
        sh(slow "sleep 9")
        sh(unlimited "sleep 1.5" TIMEOUT 0)
        sh(after_match "echo stopping && sleep 3" TIMEOUT 60 TIMEOUT_AFTER_MATCH "0.3;stopping")
        sh(allocated "test $CTEST_RESOURCE_GROUP_0_GPUS = id:7,slots:1" RESOURCE_GROUPS gpus:1)
        sh(greedy "true" RESOURCE_GROUPS gpus:2)
        sh(inherits "test $FROM_A_SCRIPT = yes")
        sh(long "seq 1500000" FAIL_REGULAR_EXPRESSION ERROR TIMEOUT 60)
        sh(straggler "(sleep 0.2 && echo ERROR) &" FAIL_REGULAR_EXPRESSION ERROR TIMEOUT 60)
        string(ASCII 252 latin)
        sh(latin "echo Pr${latin}fung" FAIL_REGULAR_EXPRESSION "Pr${latin}f")
        add_test(NAME words COMMAND sh -c "test \"$1$2$3\" = 'a\"\\]]$<SEMICOLON>'" sh "a\"\\" "" "]]$<SEMICOLON>")"#;
    let spec = r#"{"version": {"major": 1, "minor": 0}, "local": [{"gpus": [{"id": "7", "slots": 1}]}]}"#;
    let workspace = project("", lists, &[("spec.json", spec), ("variable.cmake", "set(ENV{FROM_A_SCRIPT} yes)")]);
    agrees_with_ctest(
        &workspace,
        &[
            ("slow", "failed"),
            ("unlimited", "passed"),
            ("after_match", "failed"),
            ("allocated", "passed"),
            ("greedy", "failed"),
            ("inherits", "passed"),
            ("long", "passed"),
            ("straggler", "failed"),
            ("latin", "failed"),
            ("words", "passed"),
        ],
    );
}

#[test]
fn ctests_options_are_honoured_or_refused() {
    let flags = "--timeout 1 --repeat until-fail:2 -E left";
    let lists = "sh(slow \"sleep 9\")\nsh(twice \"mkdir once\")\nsh(steady true)\nsh(left_out false)";
    let workspace = project(&format!("args = '{flags}'.split(' ')"), lists, &[]);
    let outcome = workspace.forge("test");
    outcome.exits(3).says("timed out").judges(&[("slow", "failed"), ("twice", "failed"), ("steady", "passed")]);
    assert_eq!(outcome.verdicts(), verdicts_of_ctest_with(&workspace, "Ninja", flags));
    for (arguments, complaint) in
        [("'-j4'", "`--jobs`"), ("'-T', 'memcheck'", "cannot honour"), ("'-R'", "needs a value")]
    {
        project(&format!("args = [{arguments}]"), lists, &[]).forge("test").exits(2).says(complaint);
    }
}

#[test]
fn the_projects_commands_run_before_and_after_all_its_tests() {
    let custom = "set(CTEST_CUSTOM_PRE_TEST \"touch prepared\")\nset(CTEST_CUSTOM_POST_TEST \"sh -c '! grep -s leak log'\")\n\
        set(CTEST_CUSTOM_TESTS_IGNORE ignored)";
    let lists = "configure_file(custom CTestCustom.cmake COPYONLY)\nsh(a \"test -f prepared\")\nsh(ignored false)\n\
        sh(b \"cp ${CMAKE_SOURCE_DIR}/report log\")";
    let workspace = project("", lists, &[("custom", custom), ("report", "clean")]);
    agrees_with_ctest(&workspace, &[("a", "passed"), ("b", "passed")]);
    workspace.forge("test").exits(0).ran(&[]);
    workspace.write("report", "leak");
    workspace.forge("test").exits(3).says("CTEST_CUSTOM_POST_TEST");
}

#[test]
fn tests_of_one_name_in_two_folders_keep_their_own_folders() {
    let lists = "add_subdirectory(a)\nadd_subdirectory(b)\nsh(last true DEPENDS same)";
    let files = ["a", "b"].map(|name| {
        (
            format!("{name}/CMakeLists.txt"),
            format!("file(TOUCH ${{CMAKE_CURRENT_BINARY_DIR}}/{name})\nadd_test(same ls {name})"),
        )
    });
    let workspace = project("", lists, &files.each_ref().map(|(path, text)| (path.as_str(), text.as_str())));
    workspace.forge("test").exits(0).cases([3, 0, 0, 0]);
}

#[test]
fn a_wrapper_and_a_debugger_get_the_test_and_not_ctest() {
    let workspace = project("", "add_executable(app a.c)\nadd_test(app app)", &[("a.c", "int main() { return 0; }")]);
    workspace.forge("test --run-under 'echo wrapped'").exits(0).shows("wrapped app");
    workspace.forge("test --run-under 'gdb -batch -ex run'").exits(0).shows("exited normally");
}
