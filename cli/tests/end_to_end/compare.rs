//! `forge compare`.
//!
//! A test plants a difference through the variable `PLANT`, which the plain build has from the shell and forge's has not.

use crate::workspace::{Outcome, Workspace};

const MAIN: (&str, &str) = ("main.c", "int main(void) { return 0; }\n");

const ALL_TARGETS: &str = "
cmake_project(name = 'p', defines = {'GREETING': 'a b', 'DATA': '/forge/src/main.c'}, env = {'COLOUR': 'red'})
cmake_install(name = 'install', project = ':p', tags = ['manual'])
cmake_target(name = 'deb', project = ':p', target = 'package', outs = ['*.deb'])
ctest(name = 'test', project = ':p')
";

const DEB: &str = "
set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT someone)
set(CPACK_PACKAGE_FILE_NAME p)
include(CPack)
";

/// A project without a compiler, which configures quickly.
fn script_project(build_file: &str, lists: &str) -> Workspace {
    let lists = format!("cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\n{lists}\n");
    Workspace::new(&[("BUILD.forge", build_file), ("CMakeLists.txt", &lists)])
}

fn compare_with_a_plant(workspace: &Workspace, arguments: &str) -> Outcome {
    workspace.run(workspace.command(&format!("compare {arguments}")).env("PLANT", "1"))
}

#[track_caller]
fn reports(outcome: &Outcome, heading: &str, plain: &str, forge: &str) {
    outcome.exits(1).shows(&format!("//:p {heading}\n  plain: {plain}\n  forge: {forge}\n"));
}

#[test]
fn builds_that_differ_only_in_their_folders_and_their_times_match() {
    let lists = r#"
        add_library(shared SHARED shared.c)
        set_target_properties(shared PROPERTIES VERSION 1.2 SOVERSION 1)
        add_executable(app main.c)
        target_link_libraries(app shared)
        target_include_directories(app PRIVATE ${CMAKE_SOURCE_DIR}/include ${CMAKE_BINARY_DIR})
        file(RELATIVE_PATH back ${CMAKE_BINARY_DIR} ${CMAKE_SOURCE_DIR})
        file(RELATIVE_PATH up ${CMAKE_BINARY_DIR} /usr)
        execute_process(COMMAND date "+%F %T" OUTPUT_VARIABLE now)
        file(WRITE ${CMAKE_BINARY_DIR}/about.txt "${GREETING} $ENV{COLOUR} ${DATA} ${back} ${up} ${CMAKE_BINARY_DIR} ${now}")
        file(WRITE ${CMAKE_SOURCE_DIR}/in_source.txt ${CMAKE_SOURCE_DIR})
        file(REMOVE ${CMAKE_SOURCE_DIR}/stale.txt)
        install(TARGETS app shared)
        install(FILES ${CMAKE_BINARY_DIR}/about.txt DESTINATION share)
        include(CTest)
        add_test(NAME passes COMMAND app)
        add_test(NAME fails COMMAND false)
        add_test(NAME skips COMMAND false)
        add_test(NAME disabled COMMAND false)
        add_test(NAME missing COMMAND no-such-program)
        add_test(NAME blocked COMMAND true)
        set_tests_properties(skips PROPERTIES SKIP_RETURN_CODE 1)
        set_tests_properties(disabled PROPERTIES DISABLED ON)
        set_tests_properties(fails PROPERTIES FIXTURES_SETUP broken)
        set_tests_properties(blocked PROPERTIES FIXTURES_REQUIRED broken)
    "#;
    let packages = DEB.replace("GENERATOR DEB", "GENERATOR DEB STGZ TZ ZIP");
    let files = [MAIN, ("shared.c", "int shared;\n"), ("stale.txt", ""), ("BUILD.forge", ALL_TARGETS)];
    let workspace = Workspace::c_project(&format!("{lists}{packages}"), &files);
    let before = workspace.listing("");
    workspace.forge("compare").exits(0).shows("no difference: 4 commands, ").shows(", 6 verdicts\n");
    assert_eq!(workspace.listing(""), before);
}

#[test]
fn a_planted_difference_of_each_kind_is_reported() {
    let lists = r#"
        if(DEFINED ENV{PLANT})
          set(side plain)
          set(mode OWNER_READ OWNER_WRITE)
          install(FILES main.c DESTINATION share RENAME extra)
          install(DIRECTORY DESTINATION share/kind)
          file(REMOVE ${CMAKE_SOURCE_DIR}/stale.txt)
          set(CMAKE_INSTALL_RPATH /opt/plain)
          string(TIMESTAMP day %Y-%m-%d)
        else()
          set(side forge)
          set(mode OWNER_READ OWNER_WRITE GROUP_READ WORLD_READ)
          install(FILES main.c DESTINATION share RENAME kind)
          set(CMAKE_INSTALL_RPATH /opt/forge)
          set(day 2000-01-01)
        endif()
        add_executable(app main.c)
        target_compile_definitions(app PRIVATE SIDE=${side})
        target_link_options(app PRIVATE -Wl,-rpath,/${side})
        execute_process(COMMAND printf "\\0${side}" OUTPUT_FILE ${CMAKE_BINARY_DIR}/table.bin)
        file(WRITE ${CMAKE_BINARY_DIR}/configured.h "same\n${side}\n")
        file(WRITE ${CMAKE_BINARY_DIR}/dated.h "${day}\n")
        file(CREATE_LINK ${side} ${CMAKE_BINARY_DIR}/link SYMBOLIC)
        add_custom_command(OUTPUT made.txt COMMAND echo ${side} > made.txt COMMAND echo ${side} > ${CMAKE_SOURCE_DIR}/beside.txt)
        add_custom_target(made ALL DEPENDS made.txt)
        install(TARGETS app)
        install(FILES ${CMAKE_BINARY_DIR}/configured.h ${CMAKE_BINARY_DIR}/link DESTINATION share)
        install(FILES main.c DESTINATION share RENAME key PERMISSIONS ${mode})
        enable_testing()
        add_test(NAME sides COMMAND test ${side} = forge)
        set(CPACK_DEBIAN_PACKAGE_DEPENDS ${side})
    "#;
    let files = [MAIN, ("stale.txt", ""), ("BUILD.forge", ALL_TARGETS)];
    let workspace = Workspace::c_project(&format!("{lists}{DEB}"), &files);
    let outcome = compare_with_a_plant(&workspace, "--keep ../kept");

    reports(&outcome, "command for CMakeFiles/app.dir/main.c.o: the words that differ", "-DSIDE=plain", "-DSIDE=forge");
    reports(&outcome, "command for app: the words that differ", "-Wl,-rpath,/plain", "-Wl,-rpath,/forge");
    reports(&outcome, "generated build/table.bin: other bytes from offset 1", "6 bytes", "6 bytes");
    reports(&outcome, "generated build/configured.h: line 2", "plain", "forge");
    reports(&outcome, "generated build/made.txt: line 1", "plain", "forge");
    reports(&outcome, "generated src/beside.txt: line 1", "plain", "forge");
    reports(&outcome, "generated src/stale.txt: on one side only", "absent", "a file");
    outcome.shows("generated build/dated.h: line 1");
    for prefix in ["/usr/local", "forge-out/install", "build/p.deb!data.tar.gz!usr"] {
        reports(&outcome, &format!("installed {prefix}/share/extra: on one side only"), "a file", "absent");
        reports(&outcome, &format!("installed {prefix}/share/kind: kind"), "a folder", "a file");
        reports(&outcome, &format!("installed {prefix}/share/link: link target"), "plain", "forge");
        reports(&outcome, &format!("installed {prefix}/share/configured.h: line 2"), "plain", "forge");
        reports(&outcome, &format!("installed {prefix}/share/key: mode"), "600", "644");
        reports(&outcome, &format!("installed {prefix}/bin/app: RUNPATH"), "/plain:/opt/plain", "/forge:/opt/forge");
    }
    outcome.shows("  plain: Depends: plain\n  forge: Depends: forge\n");
    reports(&outcome, "verdict sides: in //:test", "failed", "passed");

    assert_eq!(workspace.read("../kept/p/plain/build/made.txt"), "plain\n");
    assert_eq!(workspace.read("../kept/p/forge/build/made.txt"), "forge\n");
    assert!(workspace.path("stale.txt").exists() && !workspace.path("beside.txt").exists());
}

#[test]
fn a_failed_build_is_no_match_on_either_side_or_on_both() {
    let failing = |condition: &str| {
        let lists = format!("if({condition})\nadd_custom_target(broken ALL COMMAND false)\nendif()");
        compare_with_a_plant(&script_project("cmake_project(name = 'p')", &lists), "")
    };
    failing("TRUE").exits(1).shows("plain: `ninja all` fails").shows("forge: fails");
    failing("DEFINED ENV{PLANT}").exits(1).shows("plain: `ninja all` fails").shows("forge: succeeds");
    failing("NOT DEFINED ENV{PLANT}").exits(1).shows("plain: succeeds").shows("forge: fails");

    let workspace = script_project("cmake_project(name = 'p')", "message(FATAL_ERROR no)");
    workspace.forge("compare").exits(1).shows("plain: `cmake` fails").shows("forge: fails");
}

#[test]
fn a_test_that_fails_only_in_a_user_namespace_is_reported_with_that_cause() {
    // In a user namespace another user's id is no id at all, and outside one `chown` succeeds or is not permitted.
    let lists = r#"
        enable_testing()
        add_test(NAME c++.owner COMMAND sh -c "touch f; ! LC_ALL=C chown 12345 f 2>&1 | grep Invalid")
        add_test(NAME other COMMAND printenv PLANT)
        add_test(NAME once COMMAND sh -c "printenv PLANT && mkdir once")
    "#;
    let workspace = script_project("cmake_project(name = 'p')\nctest(name = 'test', project = ':p')", lists);
    let outcome = compare_with_a_plant(&workspace, "");
    let cause = "failed\n         it also fails under plain CTest in a user namespace";
    outcome.exits(1).shows(&format!("c++.owner: in //:test\n  plain: passed\n  forge: {cause}"));
    outcome.says("hint: the sandbox has one user").says("put the tests that need other users in a `ctest`");
    reports(&outcome, "verdict other: in //:test", "passed", "failed");
    reports(&outcome, "verdict once: in //:test", "passed", "failed");
    assert_eq!(outcome.stdout.matches(cause).count(), 1, "{}", outcome.stdout);
}

#[test]
fn verdicts_can_be_left_out() {
    let lists = "enable_testing()\nadd_test(NAME t COMMAND printenv PLANT)";
    let workspace = script_project("cmake_project(name = 'p')\nctest(name = 'test', project = ':p')", lists);
    reports(&compare_with_a_plant(&workspace, ""), "verdict t: in //:test", "passed", "failed");
    compare_with_a_plant(&workspace, "--no-verdicts").exits(0).shows("verdicts left out");
}

#[test]
fn the_copy_has_the_checkouts_git_links_modes_and_times_and_none_of_its_writes_get_out() {
    let lists = r#"
        if(DEFINED ENV{PLANT})
          execute_process(COMMAND sh look.sh WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} COMMAND_ERROR_IS_FATAL ANY)
        endif()
    "#;
    let look = "set -e
        { git describe --dirty; git diff-index HEAD; cat outside; stat -c '%a %Y' old; ls; } > \"$HOME/seen\"
        echo changed > absolute; git tag by-the-build";
    let workspace = script_project("cmake_project(name = 'p')", lists);
    workspace.write("look.sh", look);
    workspace.write("forge.toml", "exclude = ['big']");
    workspace.write("big/tracked", "");
    workspace.write("old", "old\n");
    workspace.write("../sibling", "from outside\n");
    workspace.shell("ln -s ../sibling outside");
    workspace.commit();
    // The `.git` of a linked worktree is a file that leads to another checkout.
    workspace.shell(
        "git worktree add -q ../linked; cd ../linked; ln -s \"$PWD/old\" absolute; git add absolute
         git config user.name t; git config user.email t@localhost; git commit -qm link; git tag -am . v1
         chmod 640 old; touch -d @1000000000 old; mkdir forge-out",
    );
    let mut command = workspace.command("compare");
    let outcome = workspace.run(command.current_dir(workspace.path("../linked")).env("PLANT", "1"));

    reports(&outcome, "generated src/old: line 1", "changed", "old");
    let files = "BUILD.forge\nCMakeLists.txt\nabsolute\nforge.toml\nlook.sh\nold\noutside\n";
    assert_eq!(workspace.read("../seen"), format!("v1\nfrom outside\n640 1000000000\n{files}"));
    assert_eq!(workspace.shell("cat ../linked/old; git tag"), "old\nv1\n");
}

#[test]
fn a_workspace_below_the_top_of_a_checkout_keeps_its_git() {
    let lists = r#"
        if(DEFINED ENV{PLANT})
          execute_process(COMMAND git status --short --branch WORKING_DIRECTORY ${CMAKE_SOURCE_DIR} OUTPUT_FILE $ENV{HOME}/seen)
          file(WRITE ${CMAKE_SOURCE_DIR}/../other/file changed)
        endif()
    "#;
    let workspace = script_project("cmake_project(name = 'p')", lists);
    workspace.write("other/file", "as it was");
    workspace.shell("mkdir inner; mv BUILD.forge CMakeLists.txt forge.toml inner");
    workspace.commit();
    workspace.run(workspace.command("compare").current_dir(workspace.path("inner")).env("PLANT", "1")).exits(0);
    assert_eq!(workspace.read("../seen"), workspace.shell("git status --short --branch"));
    assert_eq!(workspace.read("other/file"), "as it was");
}

#[test]
fn deps_and_made_sources_reach_the_plain_build() {
    let build_file = "
cmake_project(name = 'base', src = 'lib')
cmake_install(name = 'base_install', project = ':base')
genrule(name = 'extra', outs = ['note.txt'], cmd = 'echo made > $@')
cmake_project(name = 'p', deps = [':base_install'], data = [':extra'], defines = {'NOTE': '/forge/out/extra/note.txt'})
";
    let lists = "
        find_package(base REQUIRED)
        file(READ ${NOTE} note)
        file(WRITE ${CMAKE_BINARY_DIR}/found.txt \"${base_DIR} ${BASE_SIDE} ${note}\")";
    let workspace = script_project(build_file, lists);
    workspace.write("lib/base-config.cmake", "set(BASE_SIDE base)");
    workspace.write(
        "lib/CMakeLists.txt",
        "cmake_minimum_required(VERSION 3.20)\nproject(base NONE)\ninstall(FILES base-config.cmake DESTINATION share/base)",
    );
    workspace.forge("compare --keep ../kept").exits(0).shows("has nothing like it: //:extra (genrule)");
    assert!(workspace.read("../kept/p/plain/build/found.txt").ends_with("/plain/deps/share/base base made\n"));
}

#[test]
fn what_cannot_be_compared_is_an_error() {
    let build_file = "
cmake_project(name = 'p')
cmake_project(name = 'mounted', mounts = {'/tmp/data': 'forge.toml'})
genrule(name = 'g', outs = ['out'], cmd = 'touch $@')
";
    let workspace = script_project(build_file, "");
    workspace.forge("compare :g").exits(2).says("//:g cannot be compared: plain CMake has no `genrule`");
    workspace.forge("compare :mounted").exits(2).says("a plain build has no `mounts`");
    workspace.forge("compare :p --test-filter x").exits(2).says("does not take `--test-filter`");
    workspace.forge("compare :p --keep here").exits(2).says("inside the workspace");
    workspace.write("../full/mine", "");
    workspace.forge("compare :p --keep ../full").exits(2).says("is not empty");
    Workspace::genrule("cmd = 'touch $@'", &[]).forge("compare").exits(2).says("has no CMake project to compare");
}

#[test]
fn a_secret_of_the_shell_is_not_shown() {
    let workspace =
        script_project("cmake_project(name = 'p')", "file(WRITE ${CMAKE_BINARY_DIR}/x \"<$ENV{CI_TOKEN}>\n\")");
    let outcome = workspace.run(workspace.command("compare").env("CI_TOKEN", "hunter2hunter2"));
    reports(&outcome, "generated build/x: line 1", "<***>", "<>");
}
