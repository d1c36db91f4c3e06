//! `--test-filter` builds only what the chosen tests need.

use crate::workspace::Workspace;

const LISTS: &str = r#"enable_testing()
    set(CMAKE_LIBRARY_OUTPUT_DIRECTORY plugins)
    add_executable(good good.c)
    add_executable(helper good.c)
    add_executable(mapped good.c)
    target_link_options(mapped PRIVATE -Wl,-Map=libmapped.so.map)
    add_library(listed STATIC good.c)
    target_compile_options(listed PRIVATE -Wa,-adhln=listing.txt)
    file(WRITE ${CMAKE_BINARY_DIR}/listing.txt "")
    add_library(among_sources MODULE good.c)
    set_target_properties(among_sources PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${CMAKE_SOURCE_DIR}/lib)
    add_library(plugin MODULE good.c)
    add_executable(broken broken.c)
    add_custom_target(data ALL COMMAND touch data.txt)
    add_test(NAME good COMMAND good)
    add_test(NAME broken COMMAND broken)
    add_test(NAME undeclared COMMAND sh -c "./helper && test -e data.txt")
    add_test(NAME by_product COMMAND sh -c "test -s libmapped.so.map && test -s listing.txt")
    add_test(NAME among_sources COMMAND test -s ${CMAKE_SOURCE_DIR}/lib/libamong_sources.so)
    add_test(NAME lists COMMAND sh -c "! ls plugins | grep plugin")"#;

fn project() -> Workspace {
    let workspace = Workspace::c_project(LISTS, &[("good.c", "int main() {}"), ("broken.c", "#error broken")]);
    workspace.write("BUILD.forge", "cmake_project(name = 'p', tags = ['manual'])\nctest(name = 't', project = ':p')");
    workspace
}

#[test]
fn a_broken_program_elsewhere_does_not_stop_the_chosen_test() {
    let workspace = project();
    let outcome = workspace.forge("test :t --test-filter ^good$");
    outcome.exits(0).judges(&[("good", "passed")]);
    assert!(!outcome.stderr.contains("link helper"), "{}", outcome.stderr);
    workspace.forge("test :t --test-filter ^broken$").exits(1).says("#error broken");
    workspace.forge("test :t").exits(1);
    workspace.forge("build :t --test-filter ^good$").exits(1);
}

#[test]
fn each_chosen_test_has_the_verdict_that_it_has_after_a_whole_build() {
    let workspace = project();
    let plain = workspace.shell(
        "(cmake -G Ninja -B ../plain; ninja -k0 -C ../plain) >&2 || true
        for name in undeclared by_product among_sources lists; do ctest --test-dir ../plain -R $name >&2 && echo passed || echo failed; done",
    );
    assert_eq!(plain, "passed\npassed\npassed\nfailed\n");
    workspace.write("lib/libamong_sources.so", "");
    for (name, verdict) in ["undeclared", "by_product", "among_sources", "lists"].into_iter().zip(plain.lines()) {
        let outcome = workspace.forge(&format!("test :t --test-filter {name}"));
        outcome.exits(if verdict == "passed" { 0 } else { 3 }).judges(&[(name, verdict)]);
    }
}

#[test]
fn a_discarded_failure_does_not_keep_the_build_from_starting_again_in_a_new_order() {
    let lists = r#"enable_testing()
        add_custom_target(header ALL COMMAND touch made.h)
        add_custom_target(later COMMAND true)
        add_executable(helper helper.c)
        add_dependencies(helper later)
        target_include_directories(helper PRIVATE ${CMAKE_BINARY_DIR})
        add_test(NAME undeclared COMMAND sh -c "./hel*")"#;
    let helper = "int main() {\n#if __has_include(\"made.h\")\nreturn 0;\n#endif\nreturn 1; }";
    let workspace = Workspace::c_project(lists, &[("helper.c", helper)]);
    workspace.write("BUILD.forge", "cmake_project(name = 'p', tags = ['manual'])\nctest(name = 't', project = ':p')");
    workspace.shell("cmake -G Ninja -B ../plain; ninja -j1 -C ../plain; ctest --test-dir ../plain");
    let outcome = workspace.forge("test :t --test-filter undeclared");
    outcome.exits(0).says("needs more of the build").says("made.h").judges(&[("undeclared", "passed")]);
}
