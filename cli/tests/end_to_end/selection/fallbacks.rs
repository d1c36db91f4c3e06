//! What selection does not understand counts as a whole file, and has the verdicts that it has without selection.

use super::{COMPILERS, TARGETS, groups_run};
use crate::workspace::Workspace;

const LIBRARY: &str = "int used() { return 1; }\nint unused() { return 2; }\n";
const TESTS: &str =
    "#include <gtest/gtest.h>\n#include <csignal>\n#include <fstream>\n#include <thread>\n#include <unistd.h>
int used();
TEST(Plain, Passes) { EXPECT_EQ(used(), 1); }\n";

/// A shared library `parts` and a program `tests`, whose CMakeLists.txt goes on with `lists`.
pub(super) fn small_project(lists: &str, more_tests: &str) -> Workspace {
    let lists = format!(
        "cmake_minimum_required(VERSION 3.20)\nproject(p CXX)\nfind_package(GTest REQUIRED)
        add_library(parts SHARED parts.cpp)\nadd_executable(tests tests.cpp)
        target_link_libraries(tests parts GTest::gtest_main)\n{lists}\n"
    );
    let tests = TESTS.to_owned() + more_tests;
    let build = format!("cmake_project(name = 'p')\n{TARGETS}");
    Workspace::new(&[
        ("BUILD.forge", &build),
        ("CMakeLists.txt", &lists),
        ("parts.cpp", LIBRARY),
        ("tests.cpp", &tests),
    ])
}

/// A [`small_project`] for each compiler.
pub(super) fn with_each_compiler(lists: &str, more_tests: &str) -> impl Iterator<Item = Workspace> {
    COMPILERS.into_iter().map(move |compiler| {
        let workspace = small_project(lists, more_tests);
        workspace.replace("CMakeLists.txt", "project(", &format!("{compiler}\nproject("));
        workspace
    })
}

#[test]
fn a_module_that_is_not_understood_counts_whole() {
    for workspace in with_each_compiler("# here", "") {
        let lists = workspace.read("CMakeLists.txt");
        workspace.forge("test :t").exits(0);
        workspace.replace("parts.cpp", "return 2", "return 20");
        assert_eq!(workspace.forge("test :t").exits(0).summary["cases_executed"], 0);
        let patch = "sed -i s/marker-one/marker-two/ libparts.so";
        for (change, note) in [
            ("target_link_options(parts PRIVATE -s)", "libparts.so counts as a whole file, since it is stripped"),
            ("target_link_options(tests PRIVATE -s)", "tests counts as a whole file, since it is stripped"),
            (
                "target_compile_options(parts PRIVATE -flto)\ntarget_link_options(parts PRIVATE -flto -fuse-ld=gold)",
                "as with LTO",
            ),
            ("target_sources(parts PRIVATE sized.cpp)", "has a relocation of type 33"),
            ("target_link_options(parts PRIVATE -Wl,--wrap=used)", "forge has no map of its link"),
            ("target_link_options(parts PRIVATE -Wl,-Map=own.map)", "forge has no map of its link"),
            ("target_sources(parts PRIVATE chosen.cpp)", "is chosen when it is loaded"),
            (
                &format!(
                    "target_sources(parts PRIVATE text.cpp)\nadd_custom_command(TARGET parts POST_BUILD COMMAND {patch})"
                ),
                "it is changed after its link",
            ),
        ] {
            workspace
                .write("chosen.cpp", "__attribute__((target_clones(\"avx2\", \"default\"))) int wide() { return 1; }");
            workspace
                .write("sized.cpp", r#"asm(".data\n.globl one\n.hidden one\none: .quad one@SIZE\n.size one, 8");"#);
            workspace.write("text.cpp", "const char *text() { return \"marker-one\"; }");
            workspace.write("CMakeLists.txt", &lists.replace("# here", change));
            workspace.forge("test :t").exits(0).says(note);
            workspace.replace("parts.cpp", "unused() { ", "unused() { used(); ");
            assert_eq!(workspace.forge("test :t").exits(0).summary["cases_executed"], 1, "{change}");
        }
    }
}

#[test]
fn a_prebuilt_program_and_a_shared_cache_folder_run_as_without_selection() {
    for (workspace, compiler) in with_each_compiler("", "TEST(Plain, Other) {}").zip(["g++", "clang++"]) {
        workspace.shell(&format!("{compiler} tests.cpp parts.cpp -lgtest -lgtest_main -o prebuilt"));
        workspace.append(
            "BUILD.forge",
            "gtest(name = 'prebuilt_test', binary = 'prebuilt', select = 'functions')
gtest(name = 'cached', binary = ':tests', select = 'functions', caches = {'kernels': '~/.cache/kernels'})",
        );
        let outcome = workspace.forge("test :prebuilt_test :cached");
        outcome.exits(0).cases([4, 0, 0, 0]).says("prebuilt counts as a whole file").says("a folder of `caches`");
        assert_eq!(groups_run(&outcome), ["prebuilt", "tests"].into());
    }
}

#[test]
fn coverage_runs_every_case_and_counts_as_without_selection() {
    for workspace in with_each_compiler("", "int unused();\nTEST(Plain, Other) { EXPECT_GT(unused(), 1); }") {
        workspace.append("BUILD.forge", "gtest(name = 'whole', binary = ':tests')");
        workspace.forge("test :t").exits(0);
        workspace.replace("parts.cpp", "return 2", "return 20");
        let outcome = workspace.forge("coverage :t");
        assert_eq!(outcome.exits(0).summary["cases_executed"], 2);
        let with_selection = workspace.read(outcome.stdout.trim());
        let without = workspace.read(workspace.forge("coverage :whole").exits(0).stdout.trim());
        assert!(with_selection.contains("parts.cpp"), "{with_selection}");
        assert_eq!(with_selection, without);
    }
}

#[test]
fn a_case_that_the_recorder_cannot_follow_passes_and_depends_on_the_whole_program() {
    let cases = r#"static volatile int traps;
        TEST(Odd, HandlesTraps) { signal(SIGTRAP, [](int) { traps = traps + 1; }); raise(SIGTRAP); EXPECT_EQ(traps, used()); }
        TEST(Odd, DiesOfATrap) { EXPECT_EXIT(asm("int3"), testing::KilledBySignal(SIGTRAP), ""); }
        TEST(Odd, BlocksTraps) { long all = -1; syscall(14, SIG_BLOCK, &all, 0, 8); EXPECT_EQ(used(), 1); }
        TEST(Odd, ReadsItsMask) { sigset_t all; sigfillset(&all); sigprocmask(SIG_BLOCK, &all, 0);
                                  sigprocmask(SIG_BLOCK, 0, &all); EXPECT_TRUE(sigismember(&all, SIGTRAP)); }
        TEST(Odd, ReadsItself) { EXPECT_EQ(std::ifstream("/forge/build/libparts.so").get(), 127); }
        TEST(Odd, StartsAProgram) { EXPECT_EQ(system("true"), 0); }
        TEST(Odd, SpoilsItsRecord) { std::fstream("/forge/test/functions/record") << "nonsense"; }"#;
    let lists = "enable_testing()\ninclude(GoogleTest)\ngtest_discover_tests(tests)";
    for (workspace, target) in with_each_compiler(lists, cases).zip([":t", ":c"]) {
        let outcome = workspace.forge(&format!("test {target}"));
        outcome.exits(0).cases([8, 0, 0, 0]);
        for why in ["it uses SIGTRAP itself", "it reads its own file", "it starts another program", "its record is"] {
            outcome.says(&format!("depends on its program as a whole, since {why}"));
        }
        workspace.replace("parts.cpp", "return 2", "return 20");
        let outcome = workspace.forge(&format!("test {target}"));
        assert_eq!(groups_run(outcome.exits(0)).len(), 7, "{}", outcome.stderr);
        assert!(!groups_run(&outcome).contains("Plain.Passes"));
    }
}

#[test]
fn the_recorder_turns_no_failure_into_a_pass() {
    let cases = r#"static void survives() { long all = -1; syscall(14, SIG_BLOCK, &all, 0, 8); used(); }
        TEST(Death, DoesNotCome) { EXPECT_DEATH(survives(), ""); }
        static void spoil_the_stack() { volatile int values[1000]; for (auto &value : values) value = 7; }
        static int sum_of_the_stack() { volatile int values[1000]; int sum = 0; for (int at = 100; at < 900; at++) sum += values[at]; return sum; }
        TEST(Stack, IsUninitialised) { spoil_the_stack(); int sum = sum_of_the_stack(); EXPECT_NE(sum, 7 * 800); }"#;
    let workspace = small_project("", cases);
    workspace.build_plainly();
    workspace.shell("! ../plain/tests --gtest_filter='Death.*' && ! ../plain/tests --gtest_filter='Stack.*'");
    workspace.forge("test :t").exits(3).says("failed to die").cases([1, 2, 0, 0]);

    // This case fails on its first try and on its third. It counts its tries through the machine's own network.
    let counter = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = counter.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for (number, stream) in counter.incoming().enumerate() {
            std::io::Write::write_all(&mut stream.unwrap(), &[number as u8]).unwrap();
        }
    });
    let case = format!(
        "#include <netinet/in.h>
        TEST(Flaky, Twice) {{
            sockaddr_in address{{AF_INET, htons({port}), {{htonl(INADDR_LOOPBACK)}}}};
            char tries = 0, file = socket(AF_INET, SOCK_STREAM, 0);
            connect(file, (sockaddr *)&address, sizeof address);
            ASSERT_EQ(read(file, &tries, 1), 1);
            EXPECT_TRUE(tries != 0 && tries != 2);
        }}"
    );
    workspace.replace("tests.cpp", cases, &case);
    workspace.replace("BUILD.forge", "binary = ':tests'", "binary = ':tests', tags = ['requires-network']");
    workspace.forge("test :t").exits(3).judges(&[("Flaky.Twice", "failed"), ("Plain.Passes", "passed")]);
}

#[test]
fn what_a_loaded_plugin_or_the_standard_library_takes_from_the_program_counts() {
    let cases = r#"#include <dlfcn.h>
        TEST(Plugin, Reads) { EXPECT_EQ(((int (*)())dlsym(dlopen("/forge/build/libplugin.so", RTLD_NOW), "read_it"))(), 5); }"#;
    let lists = "add_library(plugin MODULE plugin.cpp)\nadd_dependencies(tests plugin)";
    let workspace = small_project(lists, cases);
    workspace.write("plugin.cpp", "extern int setting;\nextern \"C\" int read_it() { return setting; }");
    workspace.append("parts.cpp", "int setting = 5;\n");
    workspace.forge("test :t").exits(0);
    workspace.replace("parts.cpp", "setting = 5", "setting = 6");
    assert_eq!(groups_run(workspace.forge("test :t").exits(3)), ["Plugin.Reads"].into());

    // Only the C++ library calls this, and only for a case.
    workspace.replace("parts.cpp", "setting = 6", "setting = 5");
    workspace.append("tests.cpp", "\nTEST(Library, Calls) { std::thread([] {}).join(); }");
    workspace.forge("test :t").exits(0);
    workspace.append("parts.cpp", "extern \"C\" int pthread_join(unsigned long, void **) { return 22; }\n");
    workspace.forge("test :t").exits(3).says("test Library.Calls its process");
}

#[test]
fn archive_members_of_one_name_are_told_apart() {
    let lists = "add_library(twins STATIC a/twin.cpp b/twin.cpp c/twin.cpp)\ntarget_link_libraries(tests twins)";
    let cases = "int a(), b();\nTEST(Twin, A) { EXPECT_EQ(a(), 1); }\nTEST(Twin, B) { EXPECT_EQ(b(), 1); }";
    let workspace = small_project(lists, cases);
    for name in ["a", "b", "c"] {
        let text = format!("#include <iostream>\nint {name}_value = 1;\nint {name}() {{ return {name}_value; }}");
        workspace.write(&format!("{name}/twin.cpp"), &text);
    }
    workspace.forge("test :t").exits(0);
    workspace.replace("b/twin.cpp", "= 1", "= 2");
    assert_eq!(groups_run(workspace.forge("test :t").exits(3)), ["Twin.B"].into());
}

#[test]
fn the_audit_catches_a_fault_that_depends_on_the_layout_of_memory() {
    let cases = "char *place(int);\nTEST(Layout, Matters) { EXPECT_LT(place(1) - place(0), 200); }";
    let workspace = small_project("", cases);
    workspace.append("parts.cpp", "char first[8] = {1};\nchar between[8] = {1};\nchar last[8] = {1};\n");
    workspace.append("parts.cpp", "char *place(int which) { return which ? last : first; }\n");
    workspace.forge("test :t").exits(0);
    workspace.forge("test :t --audit-selection").exits(0).cases([2, 0, 0, 0]);
    workspace.replace("parts.cpp", "between[8]", "between[800]");
    assert_eq!(workspace.forge("test :t").exits(0).summary["cases_executed"], 0);
    workspace
        .forge("test :t --audit-selection")
        .exits(3)
        .says("selection has missed a failure: //:t test Layout.Matters");
    // Without this machine's memory of the failure, the pass is still revoked.
    workspace.shell("rm -r ../the,*/v1/failures");
    assert_eq!(groups_run(workspace.forge("test :t").exits(3)), ["Layout.Matters"].into());
}

#[test]
fn a_group_size_needs_selection() {
    let workspace = Workspace::new(&[("BUILD.forge", "gtest(name = 't', binary = '/bin/true', group_size = 1)")]);
    workspace.forge("test :t").exits(2).says("needs `select = \"functions\"`");
    workspace.replace("BUILD.forge", "group_size = 1", "select = 'function'");
    workspace.forge("test :t").exits(2).says("functions");
}

#[test]
fn namesakes_that_change_places_rerun_their_users() {
    let lists = "add_library(twins STATIC a/twin.cpp b/twin.cpp)\ntarget_link_libraries(tests twins)";
    let workspace = small_project(lists, "int a(), b();\nTEST(Twin, Differ) { EXPECT_LT(a(), b()); }");
    for (values, status) in [([1, 2], 0), ([2, 1], 3)] {
        for (name, value) in ["a", "b"].into_iter().zip(values) {
            let text = format!("static int own() {{ return {value}; }}\nint {name}() {{ return own(); }}");
            workspace.write(&format!("{name}/twin.cpp"), &text);
        }
        workspace.forge("test :t").exits(status);
    }
}

#[test]
fn a_new_function_leaves_the_exception_tables_after_it_alone() {
    for workspace in with_each_compiler("", "int guarded();\nTEST(Guarded, Passes) { EXPECT_EQ(guarded(), 1); }") {
        workspace.append("parts.cpp", "int guarded() { try { throw 1; } catch (int value) { return value; } }\n");
        workspace.forge("test :t").exits(0);
        workspace.replace("parts.cpp", "int unused", "int added() { return 3; }\nint unused");
        assert_eq!(workspace.forge("test :t").exits(0).summary["cases_executed"], 0);
    }
}
