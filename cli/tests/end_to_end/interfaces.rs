//! A program is linked again only if the interface of a shared library has changed, and is always what a real link gives.

use crate::workspace::Workspace;

const LIBRARY: &str = r#"#include <stdio.h>
int table[4] = {1};
int first = 1;
int second = 2;
const int limit = 3;
__thread int own;
__attribute__((weak)) int hook(void);
int body(int x) { puts("text"); return x + 1; }
int other(void) { return 2; }
"#;
const PROGRAM: &str = "extern int table[], first, second; extern const int limit; extern __thread int own;
int body(int), other(void), printf(const char *, ...);
int hook(void) { return 0; }
int main(void) { printf(\"%d %p\\n\", body(table[0] + first + second + limit + own), other); }";

/// Each replaces some text of the library, and says whether its interface stays the same.
const EDITS: [(&str, &str, bool); 12] = [
    ("x + 1", "x * x + 100 * x + 7", true),
    ("\"text\"", "\"a longer text\"", true),
    ("int first = 1", "int first = 9", true),
    ("int other(void) {", "static int helper(void) { return 1; }\nint other(void) { helper();", true),
    ("table[4]", "table[400]", false),
    ("int second = 2", "int second __attribute__((aligned(256))) = 2", false),
    ("const int limit", "int limit", false),
    (
        "int second __attribute__((aligned(256))) = 2",
        "extern int second __attribute__((weak, alias(\"first\")))",
        false,
    ),
    ("return x * x", "return hook() + x * x", false),
    ("int other(void) {", "__attribute__((weak)) int other(void) {", false),
    ("__thread int own;", "__thread int own; int added(void) { return 0; }", false),
    (
        "#include <stdio.h>",
        "#include <stdio.h>\nasm(\".section .gnu.warning.body; .string \\\"avoid it\\\"; .text\");",
        false,
    ),
];

fn project(lists: &str) -> Workspace {
    let lists = format!(
        "add_library(parts SHARED parts.c)\nadd_executable(app main.c)\ntarget_link_libraries(app parts)\n{lists}"
    );
    Workspace::c_project(&lists, &[("parts.c", LIBRARY), ("main.c", PROGRAM)])
}

#[track_caller]
fn assert_same_as_plain(workspace: &Workspace) {
    workspace.build_plainly();
    workspace.shell("cmp forge-out/app/app ../plain/app; cmp forge-out/app/libparts.so ../plain/libparts.so");
}

#[test]
fn a_skipped_link_would_have_given_the_same_bytes_with_every_linker() {
    for linker in ["bfd", "gold", "lld"] {
        // Without PIE, the program holds a copy of each variable that it uses.
        let workspace = project(&format!(
            "add_link_options(-fuse-ld={linker})
            target_link_options(parts PRIVATE -fuse-ld={linker})
            target_compile_options(app PRIVATE -fno-pie)
            target_link_options(app PRIVATE -fuse-ld={linker} -no-pie)"
        ));
        workspace.forge("build :app").exits(0);
        for (old, new, keeps_the_interface) in EDITS {
            workspace.replace("parts.c", old, new);
            let outcome = workspace.forge("build :app");
            assert_eq!(
                outcome.exits(0).stderr.contains("link app"),
                !keeps_the_interface,
                "{linker}, {new}: {}",
                outcome.stderr
            );
            assert_same_as_plain(&workspace);
        }
        workspace.forge("explain :app").shows("link libparts.so in //:p\n  → link app");
    }
}

#[test]
fn a_link_that_uses_more_than_the_interface_runs_again() {
    for lists in [
        "target_link_options(app PRIVATE -Wl,-z,noexecstack,-b,binary,libparts.so,-b,elf64-x86-64)",
        "add_custom_command(TARGET app POST_BUILD COMMAND cat libparts.so >> app)",
        "set_target_properties(app PROPERTIES RULE_LAUNCH_LINK \"sh '${CMAKE_SOURCE_DIR}/launch.sh'\")",
        "file(COPY ld DESTINATION tools)\ntarget_link_options(app PRIVATE -Btools)",
    ] {
        let workspace = project(lists);
        workspace.write("launch.sh", "\"$@\"; cat libparts.so >> app");
        workspace.write("ld", "#!/bin/sh\n/usr/bin/ld \"$@\" && cat libparts.so >> app");
        workspace.forge("build :app").exits(0);
        workspace.replace("parts.c", "x + 1", "x + 2");
        workspace.forge("build :app").exits(0).says("link app");
        assert_same_as_plain(&workspace);
    }
}

#[test]
fn a_link_that_compiles_bitcode_runs_again() {
    let workspace = project("target_compile_options(app PRIVATE -flto)\ntarget_link_options(app PRIVATE -fuse-ld=lld)");
    workspace.replace("CMakeLists.txt", "project(", "set(CMAKE_C_COMPILER clang)\nproject(");
    workspace.append("main.c", r#"asm(".section .rodata; .incbin \"libparts.so\"; .text");"#);
    // The compiler reads the library too, and leaves it out of the bitcode.
    workspace.append("CMakeLists.txt", "\nset_source_files_properties(main.c PROPERTIES OBJECT_DEPENDS parts)");
    workspace.forge("build :app").exits(0);
    workspace.replace("parts.c", "x + 1", "x + 2");
    workspace.forge("build :app").exits(0).says("link app");
    workspace.shell("python3 -c \"assert open('forge-out/app/libparts.so', 'rb').read() in open('forge-out/app/app', 'rb').read()\"");
}

#[test]
fn a_test_runs_again_with_a_library_that_it_was_not_linked_with_again() {
    let workspace = project(
        "enable_testing()\nadd_test(NAME sum COMMAND app)\nset_tests_properties(sum PROPERTIES PASS_REGULAR_EXPRESSION \"\\n8 \")",
    );
    workspace.append("BUILD.forge", "ctest(name = 't', project = ':p')");
    workspace.forge("test :t").exits(0);
    workspace.replace("parts.c", "x + 1", "x + 2");
    workspace.forge("test :t").exits(3).ran(&["compile parts.c", "link libparts.so", "test sum"]);
}
