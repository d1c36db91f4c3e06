//! Tests of the form `cmake --build DIR --target X`.

use super::{project, verdicts_of_ctest, verdicts_of_ctest_with};

const BUILDS: &str = "function(builds name)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} --build ${CMAKE_CURRENT_BINARY_DIR} --target ${name})
endfunction()\n";

#[test]
fn forge_builds_what_such_a_test_needs_and_the_test_runs_only_its_command() {
    let lists = "add_library(part SHARED part.c)\nadd_subdirectory(test)";
    let in_subfolder = "add_executable(app EXCLUDE_FROM_ALL main.c)\ntarget_link_libraries(app part)\n\
        add_custom_target(good app)\nadd_custom_target(bad app 1)\nbuilds(good)\nbuilds(bad)";
    let files = [
        ("part.c", "int part(void) { return 1; }"),
        ("test/main.c", "int part(void); int main(int count, char** words) { return count - part(); }"),
        ("test/CMakeLists.txt", in_subfolder),
    ];
    let workspace = project("", &format!("{BUILDS}{lists}"), &files);
    workspace.forge("build").exits(0);
    let outcome = workspace.forge("test --test-output all");
    outcome.exits(3).judges(&[("good", "passed"), ("bad", "failed")]);
    outcome.ran(&["list ctest", "compile test/main.c", "link test/app", "test good", "test bad"]);
    assert!(!outcome.stderr.contains("Building C object"), "{}", outcome.stderr);
    assert_eq!(outcome.verdicts(), verdicts_of_ctest_with(&workspace, "Unix Makefiles", ""));
    workspace.forge("compare").exits(0).shows("2 verdicts");

    workspace.replace("part.c", "1", "2");
    workspace.forge("test").exits(3).judges(&[("good", "failed"), ("bad", "passed")]);
}

#[test]
fn a_test_of_a_compilers_verdict_compiles_and_a_later_test_finds_what_was_built() {
    let lists = r#"
        foreach(name bad matched warns tool)
          add_executable(${name} EXCLUDE_FROM_ALL ${name}.c)
          builds(${name})
        endforeach()
        set_tests_properties(bad PROPERTIES WILL_FAIL ON)
        set_tests_properties(matched PROPERTIES PASS_REGULAR_EXPRESSION "too big")
        set_tests_properties(warns PROPERTIES FAIL_REGULAR_EXPRESSION "careful")
        add_test(NAME uses_tool COMMAND tool)"#;
    let files = [
        ("bad.c", "no C"),
        ("matched.c", "#error too big"),
        ("warns.c", "#warning careful\nint main() {}"),
        ("tool.c", "int main() {}"),
    ];
    let workspace = project("", &format!("{BUILDS}{lists}"), &files);
    let outcome = workspace.forge("test");
    assert_eq!(outcome.exits(3).cases([4, 1, 0, 0]).verdicts(), verdicts_of_ctest(&workspace));
}

#[test]
fn a_build_in_a_test_sees_an_earlier_tests_edit_and_its_own_variables() {
    let lists = r#"
        file(WRITE ${CMAKE_BINARY_DIR}/value.h 0)
        add_executable(app main.c)
        target_include_directories(app PRIVATE ${CMAKE_BINARY_DIR})
        add_custom_target(check COMMAND sh -c "test $STRICT != 1" VERBATIM)
        add_custom_target(strict COMMAND true)
        add_dependencies(strict check)
        add_custom_target(before app)
        add_custom_target(after app)
        builds(strict)
        set_tests_properties(strict PROPERTIES ENVIRONMENT STRICT=0)
        builds(before)
        sh(edit "sleep 0.1 && echo 1 > value.h")
        builds(after)"#;
    let workspace =
        project("", &format!("{BUILDS}{lists}"), &[("main.c", "int main() { return\n#include <value.h>\n; }")]);
    let expected = [("strict", "passed"), ("before", "passed"), ("edit", "passed"), ("after", "failed")];
    for _ in 0..2 {
        super::agrees_with_ctest(&workspace, &expected);
    }
}
