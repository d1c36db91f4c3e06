//! What real CMake projects do.

use crate::workspace::Workspace;

const PRINT_VALUE: &str = "#include <stdio.h>\nint value();\nint main() { printf(\"%d\", value()); }\n";

#[test]
fn a_project_builds_against_the_install_trees_of_others() {
    let lists = |rest: &str| format!("cmake_minimum_required(VERSION 3.20)\nproject(p C)\n{rest}");
    let library = |name: &str, uses: &str| {
        lists(&format!(
            "add_library({name} SHARED {name}.c)\n{uses}\ninstall(TARGETS {name})\ninstall(FILES {name}.h TYPE INCLUDE)"
        ))
    };
    let uses = |user: &str, name: &str| {
        format!(
            "find_library(found {name} REQUIRED)\nfind_path(headers {name}.h REQUIRED)\n\
            target_link_libraries({user} PRIVATE ${{found}})\ntarget_include_directories({user} PRIVATE ${{headers}})"
        )
    };
    let workspace = Workspace::new(&[
        ("base/BUILD.forge", "cmake_project(name = 'p')\ncmake_install(name = 'install', project = ':p')"),
        ("base/CMakeLists.txt", &library("base", "")),
        ("base/base.h", "int base();"),
        ("base/base.c", "int base() { return 1; }"),
        (
            "blas/BUILD.forge",
            "cmake_project(name = 'p', deps = ['//base:install'])\ncmake_install(name = 'install', project = ':p', prefix = '/opt/blas')",
        ),
        ("blas/CMakeLists.txt", &library("blas", &uses("blas", "base"))),
        ("blas/blas.h", ""),
        ("blas/blas.c", "#include <base.h>\nint value() { return base() + 10; }"),
        (
            "BUILD.forge",
            "cmake_project(name = 'p', src = 'app', deps = ['//blas:install'])\ncmake_target(name = 'app', project = ':p')",
        ),
        ("app/CMakeLists.txt", &lists(&format!("add_executable(app main.c)\n{}", uses("app", "blas")))),
        ("app/main.c", PRINT_VALUE),
    ]);
    workspace.forge("run :app").prints("11");
    assert_eq!(workspace.listing("forge-out/app"), ["app", "libbase.so", "libblas.so"]);
    workspace.replace("base/base.c", "return 1", "return 2");
    let outcome = workspace.forge("run :app");
    outcome.prints("12");
    let compiles = outcome.summary["ran"].as_array().unwrap().iter().filter(|action| action["kind"] == "compile");
    assert_eq!(compiles.map(|action| &action["name"]).collect::<Vec<_>>(), ["base.c"]);
    workspace.forge("build //base:install").exits(0).ran(&[]);
    assert_eq!(workspace.listing("forge-out/base/install"), ["include", "include/base.h", "lib", "lib/libbase.so"]);
}

#[test]
fn a_program_runs_from_forge_out_and_as_a_tool_with_its_versioned_library() {
    let lists = "add_subdirectory(lib)\nadd_subdirectory(app)";
    let workspace = Workspace::c_project(
        lists,
        &[
            (
                "lib/CMakeLists.txt",
                "add_library(v SHARED v.c)\nset_target_properties(v PROPERTIES VERSION 1.2 SOVERSION 1)",
            ),
            ("lib/v.c", "int value() { return 7; }"),
            ("app/CMakeLists.txt", "add_executable(app \"the main é.c\")\ntarget_link_libraries(app v)"),
            ("app/the main é.c", PRINT_VALUE),
        ],
    );
    workspace
        .append("BUILD.forge", "genrule(name = 'g', tools = [':app'], outs = ['out'], cmd = '$(location :app) > $@')");
    workspace.forge("run :app").prints("7");
    assert_eq!(workspace.listing("forge-out/app"), ["app", "app/app", "lib", "lib/libv.so.1", "lib/libv.so.1.2"]);
    workspace.forge("build :g").exits(0).ran(&["genrule out"]);
    assert_eq!(workspace.read("forge-out/g/out"), "7");
}

#[test]
fn a_missing_dependency_on_a_generator_is_found_and_remembered() {
    let lists = "add_custom_command(OUTPUT made/value.h COMMAND cp ${PROJECT_SOURCE_DIR}/value.in made/value.h)\n\
        add_custom_target(headers DEPENDS made/value.h)\nadd_executable(app main.c)\n\
        target_include_directories(app PRIVATE ${PROJECT_BINARY_DIR}/made)";
    let main = format!("#include <value.h>\n{PRINT_VALUE}");
    let workspace = Workspace::c_project(lists, &[("main.c", &main), ("value.in", "int value() { return 3; }")]);
    let everything = ["configure .", "custom made/value.h", "compile main.c", "link app"];
    workspace
        .forge("run :app")
        .prints("3")
        .ran(&everything)
        .says("needs /forge/build/made/value.h, but does not depend");
    workspace.forge("build :p").exits(0).ran(&[]);
    workspace.replace("value.in", "3", "4");
    workspace.forge("run :app").prints("4").ran(&everything[1..]);
}

#[test]
fn a_compile_error_shows_the_command_and_the_checkouts_path() {
    let workspace = Workspace::c_project("add_executable(app main.c)", &[("main.c", "int main() {}")]);
    workspace.forge("build :app").exits(0);
    workspace.write("main.c", "int main() { return oops; }");
    let outcome = workspace.forge("build :app");
    outcome
        .exits(1)
        .ran(&["compile main.c"])
        .says("error: //:p compile main.c exited with status 1")
        .says("command: /usr/bin/cc");
    outcome.says(&format!("{}:1:21: error", workspace.path("main.c").display()));
    assert_eq!(outcome.summary["exit"], 1);
    assert!(!workspace.path("forge-out/app").exists(), "the old program must not pass for today's");
}

#[test]
fn a_warning_is_replayed_on_every_hit() {
    let workspace =
        Workspace::c_project("add_executable(app main.c)", &[("main.c", "#warning careful\nint main() {}")]);
    let warning = format!("{}:1:2: warning: #warning careful", workspace.path("main.c").display());
    workspace.forge("build :app").exits(0).says(&warning);
    for command in ["build :app", "build :p"] {
        let outcome = workspace.forge(command);
        assert!(!outcome.exits(0).ran(&[]).says(&warning).stderr.contains("Configuring done"));
    }
}

#[test]
fn undeclared_outputs_deletions_and_overwrites_reach_later_steps() {
    let lists = r#"
        add_custom_target(first COMMAND sh -c "mkdir -p d/sub e && touch d/sub/old e/old gone && echo 1 > shared" VERBATIM)
        add_custom_target(second COMMAND sh -c "rm -r d e gone && mkdir d && touch d/new && echo 2 >> shared" DEPENDS first VERBATIM)
        add_custom_target(app COMMAND sh -c "mkdir e && (find d e gone; cat shared) > seen.txt" DEPENDS second VERBATIM)"#;
    let workspace = Workspace::c_project(lists, &[]);
    workspace.replace("BUILD.forge", "project = ':p'", "project = ':p', outs = ['*.txt']");
    workspace.forge("build :app").exits(0);
    assert_eq!(workspace.read("forge-out/app/seen.txt"), "d\nd/new\ne\n1\n2\n");
}

#[test]
fn of_unordered_writers_that_disagree_the_later_in_ninjas_order_wins() {
    let lists = "add_custom_target(one COMMAND echo 1 > log)\nadd_custom_target(two COMMAND echo 2 > log)\n\
        add_custom_target(app COMMAND cat log || true DEPENDS one two)";
    let workspace = Workspace::c_project(lists, &[]);
    workspace.replace("BUILD.forge", "project = ':p'", "project = ':p', outs = ['log']");
    workspace
        .forge("build :app")
        .exits(0)
        .says("CMakeFiles/two uses /forge/build/log, but does not depend on CMakeFiles/one");
    assert_eq!(workspace.read("forge-out/app/log"), "2\n");
}

#[test]
fn response_files_pools_and_launchers_work() {
    let lists = "set(CMAKE_NINJA_FORCE_RESPONSE_FILE ON)\nset(CMAKE_C_COMPILER_LAUNCHER /nowhere/ccache)\n\
        set_property(GLOBAL PROPERTY JOB_POOLS one=1)\nset(CMAKE_JOB_POOL_COMPILE one)\n\
        add_library(v STATIC v.c)\nadd_executable(app main.c)\ntarget_link_libraries(app v)";
    let workspace = Workspace::c_project(lists, &[("main.c", PRINT_VALUE), ("v.c", "int value() { return 5; }")]);
    workspace.forge("run :app").prints("5").ran(&[
        "configure .",
        "compile main.c",
        "compile v.c",
        "link libv.a",
        "link app",
    ]);
}

/// Stands in for CMake, for what CMake's own Ninja files seldom hold.
fn with_ninja_file(text: &str) -> Workspace {
    let rule = "def _ninja(ctx):\n    \
        step = ctx.actions.run_shell('cp $1 /forge/build/build.ninja', [ctx.file.src], inputs = [ctx.file.src], mnemonic = 'copy')\n    \
        return DefaultInfo(files = [ctx.actions.build_ninja(ctx.actions.import_ninja(step, ctx.file.src), 'app').file])\n\
        ninja = rule(_ninja, attrs = {'src': attr.label(allow_single_file = True)})";
    let text = format!("rule sh\n  command = $script\n{text}");
    Workspace::new(&[
        ("n.star", rule),
        ("BUILD.forge", "load(':n.star', 'ninja')\nninja(name = 'n', src = 'file')"),
        ("file", &text),
    ])
}

#[test]
fn a_failed_validation_fails_the_build() {
    with_ninja_file("build app: sh |@ check\n  script = touch app\nbuild check: sh app\n  script = test ! -e app\n")
        .forge("build")
        .exits(1)
        .says("custom check exited with status 1");
}

#[test]
fn edges_that_ninja_would_not_run_are_refused() {
    for (text, status, message) in [
        ("build app: sh gone\n  script = touch app\n", 1, "app needs /forge/build/gone, which is missing"),
        ("build app: sh\n  script = true\n  dyndep = dd\n", 1, "is not in its dyndep file"),
        (
            "build app: sh b\n  script = true\nbuild b: sh app\n  script = true\n",
            2,
            "custom app → //:n custom b → //:n custom app",
        ),
    ] {
        with_ninja_file(text).forge("build").exits(status).says(message);
    }
}

#[test]
fn an_unknown_cmake_target_suggests_the_nearest() {
    let workspace = Workspace::c_project("add_custom_target(apps)", &[]);
    workspace.forge("build :app").exits(2).says("BUILD.forge:2").says("did you mean `apps`?");
}

#[test]
fn fetch_answers_fetch_content() {
    let lists = "include(FetchContent)\nFetchContent_Declare(Value GIT_REPOSITORY file:///nowhere)\n\
        FetchContent_MakeAvailable(Value)\nadd_executable(app main.c)\ntarget_link_libraries(app v)";
    let files = [
        ("main.c", PRINT_VALUE),
        ("vendor/CMakeLists.txt", "add_library(v v.c)"),
        ("vendor/v.c", "int value() { return 9; }"),
    ];
    let workspace = Workspace::c_project(lists, &files);
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', fetch = {'value': 'vendor'}");
    workspace.forge("run :app").prints("9");
}

#[test]
fn a_targets_own_attributes_apply_to_its_last_step() {
    let lists = r#"
        add_custom_target(before COMMAND sh -c "echo $OWN$SHARED > before.txt" VERBATIM)
        add_custom_target(app COMMAND sh -c "(cat before.txt; echo $OWN$SHARED) > app.txt" BYPRODUCTS app.txt DEPENDS before VERBATIM)"#;
    let workspace = Workspace::c_project(lists, &[]);
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', env = {'SHARED': 's'}");
    workspace.replace("BUILD.forge", "project = ':p'", "project = ':p', env = {'OWN': 'o'}, tags = ['no-cache']");
    workspace.forge("build :app").exits(0);
    assert_eq!(workspace.read("forge-out/app/app.txt"), "s\nos\n");
    workspace.forge("build :app").exits(0).ran(&["custom CMakeFiles/app"]);
}

#[test]
fn editing_a_globbed_source_does_not_configure_again() {
    let workspace = Workspace::c_project(
        "file(GLOB all CONFIGURE_DEPENDS *.c)\nadd_executable(app ${all})",
        &[("main.c", "int main() {}")],
    );
    workspace.forge("build :app").exits(0);
    workspace.append("main.c", "// Longer.");
    workspace.forge("build :app").exits(0).ran(&["compile main.c"]);
}

#[test]
fn a_compile_never_reads_the_old_checked_in_copy_of_a_generated_header() {
    let lists = "add_custom_command(OUTPUT ${PROJECT_SOURCE_DIR}/value.h COMMAND cp value.in value.h WORKING_DIRECTORY ${PROJECT_SOURCE_DIR})\n\
        add_custom_target(headers DEPENDS ${PROJECT_SOURCE_DIR}/value.h)\nadd_executable(app main.c)";
    let (main, header) = (format!("#include \"value.h\"\n{PRINT_VALUE}"), "int value() { return 1; }");
    let workspace = Workspace::c_project(lists, &[("main.c", &main), ("value.in", header), ("value.h", header)]);
    workspace.forge("run :app").prints("1").says("does not depend on what makes it");
    workspace.replace("value.in", "1", "2");
    workspace.forge("run :app").prints("2");
    workspace.forge("build :p").exits(0).ran(&[]);
    assert_eq!(workspace.read("value.h"), header);
}

#[test]
fn a_command_with_a_depfile_never_reads_the_old_checked_in_copy_of_a_generated_file() {
    let lists = "set(S ${PROJECT_SOURCE_DIR})\nadd_custom_command(OUTPUT ${S}/made COMMAND cp ${S}/seed ${S}/made)\n\
        add_custom_command(OUTPUT used COMMAND cp ${S}/made used\n\
          COMMAND echo used: ${S}/made > used.d DEPFILE used.d)\n\
        add_custom_target(app COMMAND cmp used ${S}/seed DEPENDS ${S}/made used)";
    let workspace = Workspace::c_project(lists, &[("seed", "new"), ("made", "old")]);
    workspace.forge("build :app").exits(0).says("does not depend on what makes it");
}

#[test]
fn an_install_keeps_files_with_absolute_destinations() {
    let lists = "install(FILES a DESTINATION lib)\ninstall(FILES b DESTINATION ${CMAKE_INSTALL_PREFIX}/include)\ninstall(FILES c DESTINATION /etc)";
    for (project, install) in
        [("", "prefix = '/opt/rocm'"), ("", "prefix = '/'"), ("defines = {'CMAKE_INSTALL_PREFIX': '/opt/x'}", "")]
    {
        let workspace = Workspace::c_project(lists, &[("a", ""), ("b", ""), ("c", "")]);
        workspace.write(
            "BUILD.forge",
            &format!("cmake_project(name = 'p', {project})\ncmake_install(name = 'i', project = ':p', {install})"),
        );
        workspace.forge("build :i").exits(0);
        let expected = ["etc", "etc/c", "include", "include/b", "lib", "lib/a"];
        assert_eq!(workspace.listing("forge-out/i"), expected, "{project}{install}");
    }
}

#[test]
fn own_attributes_reach_the_link_of_a_versioned_library_and_every_own_command() {
    let lists = r#"
        add_library(v SHARED v.c)
        set_target_properties(v PROPERTIES VERSION 1.2)
        add_custom_command(TARGET v PRE_LINK COMMAND printenv OWN)
        add_custom_command(OUTPUT one COMMAND printenv OWN > one)
        add_custom_command(OUTPUT two COMMAND printenv OWN > two)
        add_custom_target(app DEPENDS one two)"#;
    let workspace = Workspace::c_project(lists, &[("v.c", "")]);
    workspace.write(
        "BUILD.forge",
        "cmake_project(name = 'p')\n[cmake_target(name = n, project = ':p', env = {'OWN': '1'}) for n in ['v', 'app']]",
    );
    workspace.forge("build :v :app").exits(0);
    assert_eq!(workspace.listing("forge-out/app"), ["one", "two"]);
}

#[test]
fn outs_replace_the_dependencies_of_a_custom_target_and_must_match() {
    let lists = "add_executable(tool main.c)\nadd_custom_target(app COMMAND echo report > report.txt DEPENDS tool)";
    let workspace = Workspace::c_project(lists, &[("main.c", "int main() {}")]);
    workspace.replace("BUILD.forge", "project = ':p'", "project = ':p', outs = ['report.txt']");
    workspace.append("BUILD.forge", "genrule(name = 'g', srcs = [':app'], outs = ['out'], cmd = 'cp $< $@')");
    workspace.forge("build :g :app").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "report\n");
    assert_eq!(workspace.listing("forge-out/app"), ["report.txt"]);
    workspace.replace("BUILD.forge", "report.txt", "reprot.txt");
    workspace.forge("build :app").exits(1).says("made nothing that matches `reprot.txt`");
}
