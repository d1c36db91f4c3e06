//! A step sees what `ninja -j1` would have made before it, and ends when Ninja's would.

use super::project;

#[test]
fn a_step_that_succeeds_without_an_undeclared_input_still_gets_it() {
    let lists = "
        add_custom_command(OUTPUT a.txt COMMAND echo a > a.txt)
        add_custom_command(OUTPUT b.txt COMMAND echo b > b.txt)
        add_custom_command(OUTPUT result COMMAND cat a.txt b.txt | sort > result DEPENDS b.txt)
        add_custom_target(all_three ALL DEPENDS a.txt result)";
    let workspace = project(lists, &[]);
    workspace.builds("a\nb\n").says("result uses /forge/build/a.txt, but does not depend on a.txt, which writes it");
    workspace.gives_as_plain("a\nb\n");
    workspace.replace("CMakeLists.txt", "echo a", "echo c");
    workspace.builds("b\nc\n");
}

#[test]
fn a_listing_has_the_files_of_earlier_steps_and_not_those_of_later_ones() {
    let files = [("a.sh", "touch a.part"), ("b.sh", "ls *.part > result"), ("c.sh", "touch c.part")];
    project("step(a)\nstep(b)\nstep(c)", &files).gives_as_plain("a.part\n");
}

#[test]
fn unordered_steps_that_append_to_one_file_are_put_in_order() {
    let files = [("a.sh", "echo a >> result"), ("b.sh", "echo a >> result"), ("c.sh", "echo c >> result")];
    project("step(a)\nstep(b)\nstep(c)", &files).gives_as_plain("a\na\nc\n");
}

#[test]
fn unordered_steps_that_fill_one_new_folder_see_each_others_files() {
    let files = [("a.sh", "mkdir -p out; touch out/a"), ("b.sh", "mkdir -p out; touch out/b; ls out > result")];
    project("step(a)\nstep(b)", &files).gives_as_plain("a\nb\n");
}

#[test]
fn a_compile_finds_an_optional_header_that_an_earlier_step_has_made() {
    let lists =
        "enable_language(C)\nstep(a)\nstep(b)\nadd_executable(app main.c)\nadd_dependencies(app b)\nstep(run app)
        target_include_directories(app PRIVATE ${CMAKE_BINARY_DIR})";
    let main = "#if __has_include(\"made.h\")\n#include \"made.h\"\n#else\n#define TEXT \"default\"\n#endif
        int puts(const char *);\nint main(void) { puts(TEXT); }\n";
    let files = [
        ("a.sh", "echo '#define TEXT \"made\"' > made.h"),
        ("b.sh", ""),
        ("main.c", main),
        ("run.sh", "./app > result"),
    ];
    project(lists, &files).gives_as_plain("made\n");
}

#[test]
fn a_glob_that_configure_itself_changes_configures_again() {
    let lists = "
        file(GENERATE OUTPUT cases/one CONTENT x)
        file(GLOB cases CONFIGURE_DEPENDS RELATIVE ${CMAKE_BINARY_DIR} ${CMAKE_BINARY_DIR}/cases/*)
        file(WRITE ${CMAKE_BINARY_DIR}/result \"${cases}\")";
    project(lists, &[]).gives_as_plain("cases/one");
}

#[test]
fn a_step_is_over_when_its_output_is_closed() {
    let script = "(sleep 0.3; echo late >> result) & echo early > result; sleep 5 >/dev/null 2>&1 &";
    project("step(write)", &[("write.sh", script)]).gives_as_plain("early\nlate\n");
}

#[test]
fn a_step_that_keeps_its_output_open_times_out() {
    let workspace = project("step(write)", &[("write.sh", "touch result; sleep 600 &")]);
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', timeout = 5");
    workspace.forge("build :result").exits(1).says("timed out");
}

#[test]
fn an_input_of_configure_that_a_rule_makes_configures_again() {
    let lists = "
        if(NOT EXISTS ${CMAKE_BINARY_DIR}/input)
          file(WRITE ${CMAKE_BINARY_DIR}/input first)
        endif()
        add_custom_command(OUTPUT input COMMAND sleep 0.05 COMMAND echo second > input)
        add_custom_target(make_input DEPENDS input)
        configure_file(${CMAKE_BINARY_DIR}/input result COPYONLY)";
    project(lists, &[]).gives_as_plain("second\n");
}
