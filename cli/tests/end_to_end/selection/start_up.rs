//! Ways in which an initialiser of one file reaches a case of another.

use super::fallbacks::small_project;
use super::groups_run;

const CASES: &str = r#"extern int (*router)();
extern "C" int stream_mode();
template <class T> struct Id { static constexpr char tag = 0; };
const char *tag_of_the_library();
struct Shared : testing::Test {};
TEST(Start, Pointer) { EXPECT_EQ(router(), 1); }
TEST(Start, Library) { EXPECT_EQ(stream_mode(), 1); }
TEST(Start, Stream) { EXPECT_DEATH({ std::cerr << 3.14159; abort(); }, "3.14159"); }
TEST(Start, Rounding) { volatile double one = 1; EXPECT_EQ(one + 1e-30, 1.0); }
TEST(Start, Registry) { EXPECT_LT(testing::UnitTest::GetInstance()->total_test_suite_count(), 4); }
TEST(Start, Binding) { EXPECT_EQ(tag_of_the_library(), &Id<int>::tag); }
TEST_F(Shared, Fixture) {}"#;
const LIBRARY: &str = "int (*router)() = used;
template <class T> struct Id { static constexpr char tag = 0; };
const char *tag_of_the_library() { return &Id<int>::tag; }";
const LISTS: &str = "add_library(streams SHARED streams.cpp)
target_link_options(streams PRIVATE -s)
target_link_libraries(tests streams)
set_property(TARGET tests PROPERTY SOURCES early.cpp tests.cpp)
set_target_properties(tests parts PROPERTIES CXX_STANDARD 17)
target_link_options(parts PRIVATE -Wl,--version-script=${CMAKE_SOURCE_DIR}/exports)
set_property(TARGET parts PROPERTY LINK_DEPENDS ${CMAKE_SOURCE_DIR}/exports)";
const EARLY: &str =
    "#include <gtest/gtest.h>\nextern int (*router)();\nint unused();\nextern \"C\" int stream_set_mode(int);\n";

#[test]
fn each_breaks_the_same_case_as_without_selection() {
    let workspace = small_project(LISTS, CASES);
    workspace.append("parts.cpp", LIBRARY);
    let streams = "static int mode = 1;
        extern \"C\" { int stream_mode() { return mode; } int stream_set_mode(int value) { return mode = value; } }";
    workspace.write("streams.cpp", streams);
    let start_anew = || {
        workspace.write("early.cpp", EARLY);
        workspace.write("exports", "{ global: *; };");
    };
    start_anew();
    workspace.forge("test :t").exits(0);
    for (file, text, case) in [
        ("early.cpp", "auto set = router = unused;", "Start.Pointer"),
        ("early.cpp", "int set = stream_set_mode(2);", "Start.Library"),
        ("early.cpp", "auto set = std::cerr.precision(2);", "Start.Stream"),
        ("early.cpp", "int set = (__builtin_ia32_ldmxcsr(0x5f80), 0);", "Start.Rounding"),
        ("early.cpp", "TEST(Fourth, Suite) {}", "Start.Registry"),
        ("early.cpp", "TEST(Shared, WithoutIt) {}", "Shared.Fixture"),
        ("exports", "{ global: *used*; *tag_of*; router; local: *; };", "Start.Binding"),
    ] {
        workspace.write(file, &if file == "exports" { text.to_owned() } else { format!("{EARLY}{text}") });
        workspace.build_plainly();
        workspace.shell(&format!("! ../plain/tests --gtest_filter={case}"));
        let outcome = workspace.forge("test :t");
        assert_eq!(outcome.verdicts()[case], "failed", "{}", outcome.stderr);
        start_anew();
    }
}

#[test]
fn another_fixture_for_the_first_case_of_a_suite_breaks_the_others() {
    let start = "#include <gtest/gtest.h>\nstruct Suite : testing::Test {};\n";
    let lists = "set_property(TARGET tests PROPERTY SOURCES templates.cpp other.cpp tests.cpp)
        enable_testing()\ninclude(GoogleTest)\ngtest_discover_tests(tests)";
    let workspace = small_project(lists, &format!("{start}TEST_F(Suite, Later) {{}}"));
    // The first object supplies the templates that the others use too.
    workspace
        .write("templates.cpp", &format!("{start}using Alias = Suite;\nTEST_F(Alias, A) {{}}\nTEST(Other, B) {{}}"));
    workspace.replace("BUILD.forge", "binary = ':tests'", "binary = ':tests', filter = '-*First'");
    let passes_until = |file: &str, old: &str, new: &str| {
        workspace.forge("test :t :c").exits(0);
        workspace.replace(file, old, new);
        workspace.build_plainly();
        workspace.shell("! ../plain/tests --gtest_filter=Suite.Later");
        let outcome = workspace.forge("test :t :c --keep-going");
        outcome
            .exits(3)
            .says("//:t test Suite.Later")
            .says("//:c test Suite.Later")
            .says("FAILED  //:t")
            .says("FAILED  //:c");
        outcome
    };
    workspace.write("other.cpp", &format!("{start}TEST_F(Suite, DISABLED_First) {{}}"));
    assert_eq!(groups_run(&passes_until("other.cpp", "TEST_F", "TEST")), ["Suite.Later"].into());

    workspace.replace("CMakeLists.txt", "other.cpp tests.cpp", "tests.cpp other.cpp");
    passes_until("CMakeLists.txt", "tests.cpp other.cpp", "other.cpp tests.cpp");

    let by_a_call = r#"struct Derived : Suite { void TestBody() override {} };
        auto *first = testing::RegisterTest("Suite", "DISABLED_First", 0, 0, "", 1, []() -> Suite * { return new Derived; });"#;
    workspace.write("other.cpp", &format!("{start}{by_a_call}"));
    passes_until("other.cpp", "-> Suite", "-> Derived");
}

#[test]
fn parameterised_suites_may_share_a_fixture() {
    let cases = "int unused();
        struct Fixture : testing::TestWithParam<int> {};
        using First = Fixture;
        using Second = Fixture;
        TEST_P(First, Runs) {}
        TEST_P(Second, Runs) { EXPECT_EQ(unused(), 2); }
        INSTANTIATE_TEST_SUITE_P(All, First, testing::Values(1));
        INSTANTIATE_TEST_SUITE_P(All, Second, testing::Values(1));";
    let workspace = small_project("", cases);
    workspace.forge("test :t").exits(0).cases([3, 0, 0, 0]);
    workspace.replace("parts.cpp", "return 2", "return 20");
    assert_eq!(groups_run(workspace.forge("test :t").exits(3)), ["All/Second.Runs/0"].into());
}
