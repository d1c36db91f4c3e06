//! Running and installing what was built.

use crate::workspace::Workspace;

const LISTS: &str = r#"cmake_minimum_required(VERSION 3.20)
project(p C)
add_library(plugin MODULE plugin.c)
add_executable(app app.c)
add_dependencies(app plugin)
target_compile_definitions(app PRIVATE SOURCES="${CMAKE_SOURCE_DIR}" BUILD="${CMAKE_BINARY_DIR}")
file(WRITE ${CMAKE_BINARY_DIR}/data/built.txt "built ")
install(TARGETS app)
install(DIRECTORY data DESTINATION share DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)
install(CODE [[file(APPEND "$ENV{DESTDIR}${CMAKE_INSTALL_PREFIX}/log" "installed\n")]])
"#;
const PROGRAM: &str = r#"#include <dlfcn.h>
#include <stdio.h>
void show(const char *path) { FILE *file = fopen(path, "r"); for (int c; file && (c = getc(file)) != EOF;) putchar(c); }
int main(int count, char **arguments) {
    show(SOURCES "/data/source.txt"); show(BUILD "/data/built.txt"); show(arguments[1]);
    fclose(fopen(SOURCES "/saving", "w")); rename(SOURCES "/saving", SOURCES "/saved");
    puts(dlsym(dlopen(BUILD "/libplugin.so", RTLD_NOW), "name"));
}"#;

pub fn workspace() -> Workspace {
    let rules = "cmake_project(name = 'p')\ncmake_target(name = 'app', project = ':p')\ncmake_install(name = 'install', project = ':p')";
    Workspace::new(&[
        ("BUILD.forge", rules),
        ("CMakeLists.txt", LISTS),
        ("app.c", PROGRAM),
        ("plugin.c", "const char name[] = \"plugin\";"),
        ("data/source.txt", "source "),
        ("mine.txt", "mine "),
    ])
}

#[test]
fn a_program_finds_its_sources_data_and_plugins_and_the_users_folder() {
    let workspace = workspace();
    let plain = workspace.shell(
        "cp -r . ../copy; cmake -G Ninja -S ../copy -B ../plain > /dev/null; ninja -C ../plain > /dev/null; ../plain/app mine.txt",
    );
    assert_eq!(plain, "source built mine plugin\n");
    workspace.forge("run :app -- mine.txt").prints(&plain);
    workspace.forge("run :app -- mine.txt").prints(&plain).ran(&[]);
    workspace.write("data/source.txt", "edited ");
    workspace.replace("plugin.c", "plugin", "new plugin");
    workspace.forge("run :app -- mine.txt").prints("edited built mine new plugin\n");
    workspace.forge("run :app --run-under 'echo under' -- a").prints("under /forge/build/app a\n");
    workspace.forge("clean").exits(0);
    assert_eq!(workspace.shell("cat data/source.txt; ls sav*"), "edited saved\n");
}

#[test]
fn an_install_is_cmakes_and_replaces_only_its_own_files() {
    let workspace = workspace();
    workspace
        .shell("ln -s source.txt data/link; cp -r . ../copy; cmake -G Ninja -S ../copy -B ../plain; ninja -C ../plain");
    let prepare = "rm -rf '../my prefix'; mkdir -p '../my prefix/bin'; cd '../my prefix'; echo old | tee bin/app bin/other log; touch -d @1 bin/app";
    let list = "cd '../my prefix'; find . -printf '%p %y %m %l\\n' | sort; cat bin/other log; head -c4 bin/app";
    workspace.shell(prepare);
    workspace.shell("cmake --install ../plain --prefix \"$PWD/../my prefix\"");
    let plain = workspace.shell(list);
    workspace.shell(prepare);
    workspace.forge("install :install --prefix '../my prefix'").exits(0);
    assert_eq!(workspace.shell(list), plain);

    workspace.run(workspace.command("install :install").env("DESTDIR", "../staged")).exits(0);
    assert_eq!(workspace.read("../staged/usr/local/log"), "installed\n");

    for (line, cause) in [
        ("file(WRITE ${CMAKE_SOURCE_DIR}/data/generated.txt text)", "writes among the sources"),
        ("set_target_properties(app PROPERTIES INSTALL_RPATH /forge/deps/lib)", "libraries under /forge"),
    ] {
        workspace.write("CMakeLists.txt", &format!("{LISTS}{line}"));
        workspace.forge("install :install --prefix ../refused").exits(2).says(cause);
    }
    workspace.forge("install :app").exits(2).says("name a `cmake_install`");
}

#[test]
fn a_link_among_the_outputs_can_become_a_folder() {
    let workspace = workspace();
    let files = "file(WRITE ${CMAKE_BINARY_DIR}/old/deep/file old)\n";
    let link = "file(CREATE_LINK old ${CMAKE_BINARY_DIR}/new SYMBOLIC)";
    for (last_line, text) in [(link, "old"), ("file(WRITE ${CMAKE_BINARY_DIR}/new/deep/file new)", "new")] {
        workspace.write("CMakeLists.txt", &format!("{LISTS}{files}{last_line}"));
        workspace.forge("run :app --run-under 'sh -c \"cat /forge/build/new/deep/file\"'").prints(text);
    }
}

#[test]
fn what_a_program_could_not_keep_in_its_namespace_is_refused() {
    workspace().forge("run :app --run-under 'sh -c \"test ! -w /\"'").exits(0);
}
