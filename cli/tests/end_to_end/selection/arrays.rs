//! An edit to one embedded kernel reruns the cases that read it.

use std::collections::BTreeSet;

use super::fallbacks::{small_project, with_each_compiler};
use super::groups_run;
use crate::workspace::{REPOSITORY, Workspace, sandboxes};

const LISTS: &str = "configure_file(kernels.in kernels.cpp COPYONLY)
target_sources(parts PRIVATE ${CMAKE_BINARY_DIR}/kernels.cpp table.cpp)";
const KERNELS: &str = r#"extern const char first[] = "1 is the value of the first kernel";
extern const unsigned long first_size = sizeof first;
extern const char second[] = "2 is the value of the second kernel";
extern const unsigned long second_size = sizeof second;
extern const char third[9000] = "3 is the value of the third kernel";
extern const char imported[] = "4 is the value of the kernel that the program names";"#;
/// As in MIOpen, the first lookup makes a table of every kernel's address and length.
const TABLE: &str = "extern const char first[], second[], third[];
extern const unsigned long first_size, second_size;
const char *kernel(int number) {
    static const struct { const char *text; unsigned long size; } table[] = {{first, first_size}, {second, second_size}, {third, 9000}};
    return table[number - 1].size ? table[number - 1].text : nullptr;
}";
const CASES: &str = r#"const char *kernel(int number);
TEST(Reads, First) { EXPECT_EQ(*kernel(1), '1'); }
TEST(Reads, Second) { EXPECT_EQ(*kernel(2), '2'); }
TEST(Reads, Third) { EXPECT_EQ(*kernel(3), '3'); }
TEST(Reads, None) { EXPECT_TRUE(kernel(2) != nullptr); }
"#;

fn add_kernels(workspace: &Workspace) {
    workspace.write("kernels.in", KERNELS);
    workspace.write("table.cpp", TABLE);
}

#[test]
fn only_its_readers_rerun_unless_its_length_changes() {
    let flags = "separate_arguments(FLAGS)\ntarget_compile_options(parts PRIVATE ${FLAGS})\ntarget_link_options(parts PRIVATE ${FLAGS})";
    let lists = format!("{LISTS}\nset(FLAGS -O0)\n{flags}");
    for workspace in with_each_compiler(&lists, CASES) {
        add_kernels(&workspace);
        let mut last_flags = "-O0";
        for (flags, sandbox) in
            ["-O0", "-O2 -fuse-ld=gold", "-O2 -fuse-ld=lld"].into_iter().zip(sandboxes().iter().cycle())
        {
            workspace.replace("CMakeLists.txt", &format!("FLAGS {last_flags})"), &format!("FLAGS {flags})"));
            last_flags = flags;
            let test = format!("test :t --sandbox {sandbox}");
            workspace.write("kernels.in", KERNELS);
            workspace.forge(&format!("{test} --no-cache-tests")).exits(0);
            for (old, case) in [("1 is", "Reads.First"), ("2 is", "Reads.Second"), ("3 is", "Reads.Third")] {
                workspace.write("kernels.in", &KERNELS.replace(old, "0 is"));
                assert_eq!(groups_run(workspace.forge(&test).exits(3)), [case].into(), "{flags} in {sandbox}");
                workspace.write("kernels.in", KERNELS);
                workspace.forge(&test).exits(0);
            }
        }
        workspace.replace("kernels.in", "second kernel", "second KERNEL");
        workspace.forge("test :t").exits(0);
        workspace.forge("explain :t").shows("the array second changed\n  → test Reads.Second");
        workspace.replace("kernels.in", "second KERNEL", "second, longer kernel");
        assert_eq!(workspace.forge("test :t").exits(0).summary["cases_executed"], 4);
    }
}

#[test]
fn no_way_to_read_one_is_missed() {
    let cases = r#"#include <fcntl.h>
        #include <sys/wait.h>
        extern const char imported[];
        static void check() { if (*kernel(2) != '2') _exit(1); }
        static void check_in_a_child(bool waits) {
            int ends[2];
            char seen = 0;
            ASSERT_EQ(pipe(ends), 0);
            if (fork() == 0) { seen = *kernel(2); _exit(write(ends[1], &seen, 1) != 1); }
            ASSERT_EQ(read(ends[0], &seen, 1), 1);
            if (waits) wait(nullptr);
            EXPECT_EQ(seen, '2');
        }
        TEST(Also, ThroughTheKernel) {
            int ends[2];
            char seen = 0;
            ASSERT_TRUE(pipe(ends) == 0 && write(ends[1], kernel(2), 1) == 1 && read(ends[0], &seen, 1) == 1);
            EXPECT_EQ(seen, '2');
        }
        TEST(Also, OnAThread) { std::thread(check).join(); }
        TEST(Also, InADeathTest) { EXPECT_EXIT({ check(); exit(0); }, testing::ExitedWithCode(0), ""); }
        TEST(Also, InAChild) { check_in_a_child(true); }
        TEST(Also, InAChildThatIsLeft) { check_in_a_child(false); }
        TEST(Also, InAChildThatIsIgnored) { signal(SIGCHLD, SIG_IGN); check_in_a_child(true); }
        TEST(Also, AtTheEnd) { atexit(check); }
        TEST(Also, BeforeAnAbruptEnd) { check(); atexit([] { fflush(stdout); _exit(0); }); }
        TEST(Also, InACopy) { EXPECT_EQ(*imported, '4'); }"#;
    let workspace = small_project(LISTS, &format!("{CASES}{cases}"));
    add_kernels(&workspace);
    workspace.forge("test :t").exits(0).cases([14, 0, 0, 0]);
    workspace.write("kernels.in", &KERNELS.replace("2 is", "0 is").replace("4 is", "0 is"));
    workspace.build_plainly();
    let each_alone = r#"for case in $(sed -En 's/^ *TEST\((\w+), (\w+).*/\1.\2/p' tests.cpp); do
        ../plain/tests --gtest_filter=$case >/dev/null || echo $case; done"#;
    let broken = workspace.shell(each_alone);
    assert_eq!(broken.lines().count(), 10, "{broken}");
    let outcome = workspace.forge("test :t");
    assert_eq!(groups_run(outcome.exits(3)), BTreeSet::from_iter(broken.lines()));
}

#[test]
fn the_padding_hides_no_end_of_an_array_and_leaves_a_table_of_sections_alone() {
    let text = r#"extern const int table[256] = {1, 2, 3};
        extern const char text[] = {'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h', 'i', 'j', 'k', 'l', 'm', 'n', 'o', 'p', 0};
        __attribute__((section(".rodata.commands"), aligned(16))) extern const char command[16] = "one";"#;
    let cases = r#"extern const int table[];
        extern const char text[];
        TEST(End, OfATable) { volatile int last = 255; EXPECT_EQ(table[last], 0); }
        TEST(End, OfAText) { EXPECT_EQ(strlen(text), 16u); }"#;
    let lists =
        "configure_file(kernels.in kernels.cpp COPYONLY)\ntarget_sources(tests PRIVATE ${CMAKE_BINARY_DIR}/kernels.cpp)
        add_library(commands STATIC ${CMAKE_BINARY_DIR}/kernels.cpp)";
    let workspace = small_project(lists, cases);
    workspace.append("BUILD.forge", "cmake_target(name = 'commands', project = ':p')");
    workspace.write("kernels.in", text);
    workspace.forge("test :t").exits(0);
    workspace.forge("build :commands").exits(0);
    let size = workspace.shell("size -A forge-out/commands/libcommands.a | awk '/.rodata.commands/ { print $2 }'");
    assert_eq!(size.trim(), "16");

    workspace.write("kernels.in", &text.replace("[256]", "[252]").replace(", 0}", "}"));
    let verdicts = [("End.OfATable", "failed"), ("End.OfAText", "failed"), ("Plain.Passes", "passed")];
    workspace.forge("test :t").exits(3).judges(&verdicts);
}

#[test]
fn a_table_that_a_linker_script_gathers_stays_whole() {
    let lists = "configure_file(kernels.in kernels.cpp COPYONLY)
        target_sources(tests PRIVATE ${CMAKE_BINARY_DIR}/kernels.cpp)
        target_link_options(tests PRIVATE -T${CMAKE_SOURCE_DIR}/table.ld)";
    let cases = "extern const int table_start[], table_end[];
        TEST(Table, IsWhole) { EXPECT_EQ(table_end - table_start, 4); EXPECT_EQ(table_start[0], 1); }";
    let workspace = small_project(lists, cases);
    workspace
        .write("kernels.in", "__attribute__((section(\".rodata.table\"))) extern const int table[4] = {1, 2, 3, 4};");
    let script =
        "SECTIONS { .table : ALIGN(16) { table_start = .; *(.rodata.table) table_end = .; } } INSERT AFTER .rodata;";
    workspace.write("table.ld", script);
    workspace.build_plainly();
    workspace.shell("../plain/tests");
    workspace.forge("test :t").exits(0).cases([2, 0, 0, 0]);
}

#[test]
fn the_padding_hides_no_lost_alignment() {
    // One of two small neighbours is sure to lose its alignment in a plain build. The cases read neither.
    let kernels = r#"alignas(ALIGNMENT) extern const char first[24] = "first";
        alignas(ALIGNMENT) extern const char second[24] = "second";
        alignas(ALIGNMENT) static const char third[24] = "third";
        alignas(ALIGNMENT) static const char fourth[24] = "fourth";
        const char *exported(int number) { return number ? first : second; }
        const char *hidden(int number) { return number ? third : fourth; }"#;
    let cases = r#"const char *exported(int number), *hidden(int number);
        static bool is_aligned(const char *text) { return (uintptr_t)text % 256 == 0; }
        TEST(Aligned, Exported) { EXPECT_TRUE(is_aligned(exported(0)) && is_aligned(exported(1))); }
        TEST(Aligned, Hidden) { EXPECT_TRUE(is_aligned(hidden(0)) && is_aligned(hidden(1))); }
        TEST(Reads, Both) { EXPECT_STREQ(exported(1), "first"); EXPECT_STREQ(hidden(0), "fourth"); }"#;
    let lists = "configure_file(kernels.in kernels.cpp COPYONLY)\ntarget_sources(parts PRIVATE ${CMAKE_BINARY_DIR}/kernels.cpp)";
    for workspace in with_each_compiler(lists, cases) {
        for alignment in ["8192", "256"] {
            workspace.write("kernels.in", &kernels.replace("ALIGNMENT", alignment));
            workspace.forge("test :t").exits(0);
        }
        workspace.write("kernels.in", &kernels.replace("ALIGNMENT", "16"));
        workspace.build_plainly();
        let plain = workspace.shell("../plain/tests --gtest_brief=1 || true");
        assert!(plain.contains("FAILED  ] Aligned.Exported") && plain.contains("FAILED  ] Aligned.Hidden"), "{plain}");
        workspace.forge("test :t").exits(3).judges(&[
            ("Aligned.Exported", "failed"),
            ("Aligned.Hidden", "failed"),
            ("Reads.Both", "passed"),
            ("Plain.Passes", "passed"),
        ]);
    }
}

#[test]
fn a_read_by_a_late_handler_or_from_the_file_by_the_hip_runtime_counts() {
    let runtime = r#"#include <fcntl.h>
        #include <link.h>
        #include <stdlib.h>
        #include <string.h>
        #include <unistd.h>
        char from_the_file(const char *text) {
            link_map *library = _r_debug.r_map;
            while (!strstr(library->l_name, "libparts")) library = library->l_next;
            char first = 0;
            pread(open(library->l_name, O_RDONLY), &first, 1, text - (char *)library->l_addr);
            return first;
        }
        const char *read_last;
        static int registered = getenv("LATE") && on_exit([](int, void *) { if (read_last && *read_last != '2') _exit(1); }, 0);"#;
    let cases = r#"const char *kernel(int number);
        char from_the_file(const char *text);
        extern const char *read_last;
        TEST(Read, FromTheFile) { EXPECT_EQ(from_the_file(kernel(2)), '2'); }
        TEST(Read, Last) { read_last = kernel(2); }"#;
    let lists = format!("{LISTS}\nadd_library(amdhip64 SHARED runtime.cpp)\ntarget_link_libraries(tests amdhip64)");
    let workspace = small_project(&lists, cases);
    add_kernels(&workspace);
    workspace.write("runtime.cpp", runtime);
    workspace.append(
        "BUILD.forge",
        "gtest(name = 'late', binary = ':tests', select = 'functions', filter = '*Last', env = {'LATE': '1'})",
    );
    assert!(!workspace.forge("test :t :late").exits(0).stderr.contains("whole"));
    workspace.replace("kernels.in", "2 is", "0 is");
    assert_eq!(groups_run(workspace.forge("test :t").exits(3)), ["Read.FromTheFile"].into());
    workspace.forge("test :late").exits(3);
}

#[test]
fn without_locked_memory_every_kernel_counts_as_read() {
    let workspace = small_project(LISTS, CASES);
    add_kernels(&workspace);
    workspace.replace("BUILD.forge", "binary = ':tests'", "binary = ':tests', limits = {'locked_memory': 1}");
    workspace.forge("test :t").exits(0);
    workspace.replace("kernels.in", "2 is", "0 is");
    let outcome = workspace.forge("test :t");
    assert_eq!(outcome.exits(3).verdicts()["Reads.Second"], "failed");
    assert!(groups_run(&outcome).contains("Reads.None"));
}

#[test]
fn the_example_reruns_the_cases_of_one_kernel() {
    let workspace = Workspace::new(&[]);
    workspace.shell(&format!(
        "cd '{REPOSITORY}/examples/kernels' && cp -r CMakeLists.txt include kernels src test tools \"$OLDPWD\""
    ));
    workspace.write(
        "BUILD.forge",
        "cmake_project(name = 'p')\ncmake_target(name = 'tests', project = ':p', target = 'kernels_gtest')
gtest(name = 't', binary = ':tests', select = 'functions', group_size = 1)",
    );
    workspace.forge("test :t").exits(0).cases([17, 0, 0, 0]);
    workspace.append("kernels/sigmoid.kernel", "# A comment.\n");
    let outcome = workspace.forge("test :t");
    let rerun = groups_run(outcome.exits(0));
    assert!(rerun.len() == 5 && rerun.iter().all(|case| case.contains("Sigmoid")), "{rerun:?}");
}
