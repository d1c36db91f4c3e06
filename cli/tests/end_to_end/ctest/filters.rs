//! `--test-filter` builds only what the chosen tests need.

use crate::workspace::Workspace;

const LISTS: &str = r#"enable_testing()
    set(CMAKE_LIBRARY_OUTPUT_DIRECTORY plugins)
    add_executable(good good.c)
    add_executable(helper good.c)
    add_executable(mapped good.c)
    target_link_options(mapped PRIVATE -Wl,-Map=symbols.txt)
    add_library(plugin MODULE good.c)
    add_executable(broken broken.c)
    add_custom_target(data ALL COMMAND touch data.txt)
    add_test(NAME good COMMAND good)
    add_test(NAME broken COMMAND broken)
    add_test(NAME undeclared COMMAND sh -c "./helper && test -e data.txt")
    add_test(NAME by_product COMMAND test -s symbols.txt)
    add_test(NAME lists COMMAND sh -c "! ls plugins | grep plugin")"#;

fn project() -> Workspace {
    let workspace = Workspace::c_project(LISTS, &[("good.c", "int main() {}"), ("broken.c", "#error broken")]);
    workspace.write("BUILD.forge", "cmake_project(name = 'p', tags = ['manual'])\nctest(name = 't', project = ':p')");
    workspace
}

#[test]
fn a_broken_program_elsewhere_does_not_stop_the_chosen_test() {
    let workspace = project();
    let ran = ["configure .", "custom CMakeFiles/data", "list ctest", "compile good.c", "link good", "test good"];
    workspace.forge("test :t --test-filter ^good$").exits(0).ran(&ran).judges(&[("good", "passed")]);
    workspace.forge("test :t --test-filter ^broken$").exits(1).says("#error broken");
    workspace.forge("test :t").exits(1);
    workspace.forge("build :t --test-filter ^good$").exits(1);
}

#[test]
fn each_chosen_test_has_the_verdict_that_it_has_after_a_whole_build() {
    let workspace = project();
    let plain = workspace.shell(
        "(cmake -G Ninja -B ../plain; ninja -k0 -C ../plain) >&2 || true
        for name in undeclared by_product lists; do ctest --test-dir ../plain -R $name >&2 && echo passed || echo failed; done",
    );
    assert_eq!(plain, "passed\npassed\nfailed\n");
    for (name, verdict) in ["undeclared", "by_product", "lists"].into_iter().zip(plain.lines()) {
        let outcome = workspace.forge(&format!("test :t --test-filter {name}"));
        outcome.exits(if verdict == "passed" { 0 } else { 3 }).judges(&[(name, verdict)]);
    }
}
