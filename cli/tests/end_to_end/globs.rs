//! An edit to a file that a glob has passed configures again only if its size or its time can have been used.

use crate::workspace::{Workspace, sandboxes};

fn project(lists: &str) -> Workspace {
    let lists = format!(
        "file(GLOB_RECURSE kernels kernels/*.cl)
        set(kernel ${{CMAKE_SOURCE_DIR}}/kernels/a.cl)
        set(value 0)
        {lists}
        add_executable(app main.c)
        target_compile_definitions(app PRIVATE VALUE=${{value}})"
    );
    let main = "int printf(const char *, ...); int main() { printf(\"%d\", VALUE); }";
    Workspace::c_project(&lists, &[("main.c", main), ("kernels/a.cl", "a\n"), ("kernels/deep/b.cl", "b\n")])
}

#[test]
fn a_glob_alone_does_not_configure_again() {
    for sandbox in sandboxes() {
        let workspace = project(
            "list(LENGTH kernels value)\ninclude(GoogleTest)\nconfigure_file(\"${CMAKE_SOURCE_DIR}/main.c\" copy)",
        );
        let build = format!("build :app --sandbox {sandbox}");
        workspace.forge(&build).exits(0);
        workspace.append("kernels/a.cl", "more\n");
        workspace.forge(&build).exits(0).ran(&[]);
        workspace.write("kernels/deep/c.cl", "c\n");
        workspace.forge(&build).exits(0);
        assert_eq!(workspace.shell("forge-out/app/app"), "3");
    }
}

#[test]
fn whatever_uses_a_size_or_a_time_configures_again() {
    let uses = [
        "file(SIZE ${kernel} value)",
        "set(mode SIZE)\nFILE (${mode} ${kernel} value)",
        "cmake_language(CALL file SIZE ${kernel} value)",
        "file(;SIZE ${kernel} value)",
        "file(\"SI\\\nZE\" ${kernel} value)",
        "include(size.txt)",
        "set(start \"file(\")\ncmake_language(EVAL CODE \"${start}SIZE [[${kernel}]] value)\")",
        "file(ARCHIVE_EXTRACT INPUT ${CMAKE_SOURCE_DIR}/helper.tar)\ninclude(${CMAKE_BINARY_DIR}/helper.cmake)",
        "file(ARCHIVE_EXTRACT INPUT ${CMAKE_SOURCE_DIR}/helper.tar PATTERNS size)\ninclude(${CMAKE_BINARY_DIR}/size)",
        "execute_process(COMMAND tar -C ${CMAKE_BINARY_DIR} -xf ${CMAKE_SOURCE_DIR}/helper.tar)\ninclude(${CMAKE_BINARY_DIR}/size)
        file(REMOVE ${CMAKE_BINARY_DIR}/size ${CMAKE_BINARY_DIR}/helper.cmake)",
        "set(start \"file(\")\nset(script ${CMAKE_BINARY_DIR}/script)
        file(WRITE ${script} \"${start}SIZE [[${kernel}]] value)\")\ninclude(${script})\nfile(REMOVE ${script})",
        "file(ARCHIVE_EXTRACT INPUT ${CMAKE_SOURCE_DIR}/large.tar)\ninclude(${CMAKE_BINARY_DIR}/large)",
        "file(ARCHIVE_EXTRACT INPUT ${CMAKE_SOURCE_DIR}/nul.tar)\ninclude(${CMAKE_BINARY_DIR}/nul)",
        "file(ARCHIVE_EXTRACT INPUT ${CMAKE_SOURCE_DIR}/nul.tar)\ninclude(${CMAKE_BINARY_DIR}/long_nul)",
        "include(own/cmake_install.cmake)",
        "if(NOT ${CMAKE_SOURCE_DIR}/main.c IS_NEWER_THAN ${kernel})\nset(value 1)\nendif()",
        "execute_process(COMMAND stat --printf %s ${kernel} OUTPUT_VARIABLE value)",
        "file(GLOB_RECURSE all empty/*)\nfile(READ empty/file text)\nstring(LENGTH \"${text}\" value)",
    ];
    for (number, lists) in uses.into_iter().enumerate() {
        let all = sandboxes();
        // Only the cases with another process or an empty file depend on how the sandbox observes.
        for sandbox in if number < uses.len() - 2 { &all[..1] } else { &all } {
            let workspace = project(lists);
            for script in ["size.txt", "own/cmake_install.cmake"].into_iter().filter(|name| lists.contains(name)) {
                workspace.write(script, "file(SIZE ${kernel} value)");
            }
            if lists.contains("helper.tar") {
                workspace.write("../helper.cmake", "file(SIZE ${kernel} value)");
                workspace.shell("cp ../helper.cmake ../size; tar -czf helper.tar -C .. helper.cmake size");
            }
            if lists.contains("nul.tar") {
                let is_long = lists.contains("long_nul");
                let name = if is_long { "long_nul" } else { "nul" };
                let padding = "# padding\n".repeat(if is_long { 200_000 } else { 0 });
                workspace.write(&format!("../{name}"), &format!("#[[\0]]\n{padding}file(SIZE ${{kernel}} value)"));
                workspace.shell(&format!("tar -czf nul.tar -C .. {name}"));
            }
            if lists.contains("large.tar") {
                workspace.write("../large", &format!("{}file(SIZE ${{kernel}} value)", "# padding\n".repeat(2 << 20)));
                workspace.shell("tar -czf large.tar -C .. large");
            }
            workspace.write("empty/file", "");
            workspace.shell("touch -d '2 hours ago' kernels/a.cl; touch -d '1 hour ago' main.c");
            let build = format!("build :app --sandbox {sandbox}");
            workspace.forge(&build).exits(0);
            let before = workspace.shell("forge-out/app/app");
            workspace.append("kernels/a.cl", "more\n");
            workspace.write("empty/file", "text");
            workspace.forge(&build).exits(0);
            workspace.build_plainly();
            assert_eq!(workspace.shell("forge-out/app/app"), workspace.shell("../plain/app"), "{lists} in {sandbox}");
            assert_ne!(workspace.shell("../plain/app"), before, "{lists}");
        }
    }
}
