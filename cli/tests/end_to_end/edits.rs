//! Exactly which actions an edit reruns.

use crate::workspace::Workspace;

const LISTS: &str = r#"
cmake_minimum_required(VERSION 3.20)
project(p CXX)
configure_file(config.h.in config.h)
include_directories(${PROJECT_BINARY_DIR})
find_package(GTest REQUIRED)
foreach(name conv pool)
  add_library(${name} SHARED src/${name}.cpp)
  add_executable(${name}_test ${name}_test.cpp)
  target_link_libraries(${name}_test ${name} GTest::gtest_main)
endforeach()
"#;

const BUILD: &str = r#"
def variant(name, width):
    cmake_project(name = name, defines = {"WIDTH": width}, tags = ["manual"])
    for part in ["conv", "pool"]:
        cmake_target(name = name + part + "_binary", project = ":" + name, target = part + "_test")
        gtest(name = name + "_" + part, binary = ":" + name + part + "_binary")

variant("narrow", 1)
variant("wide", 2)
"#;

const TEST_NARROW: &str = "test :narrow_conv :narrow_pool";

fn project() -> Workspace {
    let test = |name| {
        format!("#include <gtest/gtest.h>\nint {name}();\nTEST({name}, IsPositive) {{ EXPECT_GT({name}(), 0); }}\n")
    };
    Workspace::new(&[
        ("BUILD.forge", BUILD),
        ("CMakeLists.txt", LISTS),
        ("config.h.in", "#define WIDTH @WIDTH@\n"),
        ("src/conv.cpp", "int conv() { return 1; }\n"),
        ("src/pool.cpp", "#include \"config.h\"\nint pool() { return WIDTH; }\n"),
        ("conv_test.cpp", &test("conv")),
        ("pool_test.cpp", &test("pool")),
    ])
}

#[test]
fn each_edit_reruns_only_what_it_affects() {
    let workspace = project();
    workspace.forge(TEST_NARROW).exits(0).cases([2, 0, 0, 0]);
    let again = workspace.forge(TEST_NARROW);
    again.exits(0).ran(&[]).cases([2, 0, 0, 0]).says("nothing ran, 13 cached");
    assert_eq!(again.summary["cached"], 13);

    workspace.append("src/conv.cpp", "// A comment.\n");
    workspace.forge(TEST_NARROW).exits(0).ran(&["compile src/conv.cpp"]);

    workspace.replace("src/conv.cpp", "return 1", "return 1000");
    let relinked = ["compile src/conv.cpp", "link libconv.so", "list conv_test", "test conv_test"];
    workspace.forge(TEST_NARROW).exits(0).ran(&relinked).cases([2, 0, 0, 0]);

    workspace.replace("src/conv.cpp", "return 1000", "return 1");
    workspace.forge(TEST_NARROW).exits(0).ran(&[]);

    workspace.append("CMakeLists.txt", "# A comment.\n");
    workspace.forge(TEST_NARROW).exits(0).ran(&["configure ."]);

    workspace.write("notes.txt", "Nothing reads this.");
    workspace.append("BUILD.forge", "# A comment.\n");
    workspace.forge(TEST_NARROW).exits(0).ran(&[]);

    let differing = ["configure .", "compile src/pool.cpp", "link libpool.so"];
    workspace.forge("build :wide_conv :wide_pool").exits(0).ran(&differing).cases([0; 4]);
}

#[test]
fn a_second_checkout_at_another_path_runs_nothing() {
    let (first, mut second) = (project(), project());
    first.forge("test :narrow_conv").exits(0);
    second.cache.clone_from(&first.cache);
    second.forge("test :narrow_conv -j 1").exits(0).ran(&[]).cases([1, 0, 0, 0]);
    assert_eq!(second.listing("forge-out/narrow_conv"), ["conv_test", "libconv.so"]);
}

#[test]
fn variants_that_are_built_together_share_their_compiles() {
    let workspace = Workspace::c_project("add_executable(app main.c)", &[("main.c", "int main() {}")]);
    workspace.write("BUILD.forge", "[cmake_project(name = name, defines = {'UNUSED': name}) for name in ['a', 'b']]");
    workspace.forge("build -j 4").exits(0).ran(&["configure .", "configure .", "compile main.c", "link app"]);
}

#[test]
fn an_identical_output_stops_the_rebuild() {
    let workspace = Workspace::new(&[
        (
            "BUILD.forge",
            "genrule(name = 'a', srcs = ['in'], outs = ['sorted'], cmd = 'sort $< > $@')\n\
            genrule(name = 'b', srcs = [':a'], outs = ['first'], cmd = 'head -1 $< > $@')",
        ),
        ("in", "b\na\n"),
    ]);
    workspace.forge("build :b").exits(0).ran(&["genrule sorted", "genrule first"]);
    workspace.write("in", "a\nb\n");
    workspace.forge("build :b").exits(0).ran(&["genrule sorted"]);
    assert_eq!(workspace.read("forge-out/b/first"), "a\n");
}
