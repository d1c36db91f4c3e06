//! An install has the project's own prefix, RPATH and modes, and another project can still build against it.

use crate::workspace::Workspace;

const LIBRARY: &str = r#"
    cmake_minimum_required(VERSION 3.20)
    project(base C)
    if(CMAKE_INSTALL_PREFIX_INITIALIZED_TO_DEFAULT)
      set(CMAKE_INSTALL_PREFIX /opt/base CACHE PATH "" FORCE)
    endif()
    add_library(base SHARED base.c)
    add_executable(tool tool.c)
    target_link_libraries(tool base)
    file(WRITE ${CMAKE_BINARY_DIR}/base.pc
         "prefix=${CMAKE_INSTALL_PREFIX}\nName: base\nDescription:\nVersion: 1\nLibs: -L\${prefix}/lib -lbase\n")
    install(TARGETS base tool EXPORT base-config)
    install(EXPORT base-config DESTINATION lib/cmake/base)
    install(FILES ${CMAKE_BINARY_DIR}/base.pc DESTINATION lib/pkgconfig)
    install(FILES base.c DESTINATION /etc/base RENAME key PERMISSIONS OWNER_READ OWNER_WRITE)
"#;
const PRINT: &str = "int base(void); int printf(const char *, ...); int main(void) { printf(\"%d\\n\", base()); }";

fn with_library(lists: &str) -> Workspace {
    let build_file = "
cmake_project(name = 'base', src = 'lib')
cmake_install(name = 'install', project = ':base')
cmake_project(name = 'p', deps = [':install'])
cmake_target(name = 'app', project = ':p')
ctest(name = 'test', project = ':p')
";
    let files = [
        ("BUILD.forge", build_file),
        ("lib/CMakeLists.txt", LIBRARY),
        ("lib/base.c", "int base(void) { return 42; }"),
        ("lib/tool.c", PRINT),
        ("main.c", PRINT),
    ];
    Workspace::c_project(lists, &files)
}

#[test]
fn an_install_is_the_plain_one() {
    let workspace = with_library("");
    workspace.forge("build :install").exits(0);
    workspace.shell("cmake -G Ninja -S lib -B ../plain; DESTDIR=$PWD/../stage ninja -C ../plain install");
    let describe = |prefix: &str, root: &str| {
        workspace.shell(&format!(
            "stat -c %a {root}/etc/base/key; cd {prefix}; find bin lib -printf '%p %m\\n' | sort
             cat lib/pkgconfig/base.pc; readelf -d bin/tool | grep -E 'NEEDED|PATH'"
        ))
    };
    let plain = describe("../stage/opt/base", "../stage");
    assert!(plain.starts_with("600\n") && plain.contains("prefix=/opt/base\n") && !plain.contains("PATH"), "{plain}");
    assert_eq!(describe("forge-out/install", "forge-out/install"), plain);
}

#[test]
fn a_dependency_works_without_an_rpath_through_its_package_its_tool_and_its_pc_file() {
    let lists = "
        find_package(base REQUIRED)
        find_package(PkgConfig REQUIRED)
        pkg_check_modules(BASE REQUIRED base)
        add_executable(app main.c)
        target_link_libraries(app base)
        add_executable(by_flags main.c)
        target_link_libraries(by_flags ${BASE_LDFLAGS})
        add_custom_target(generate ALL COMMAND tool)
        enable_testing()
        add_test(NAME app COMMAND app)
        add_test(NAME by_flags COMMAND by_flags)
        add_test(NAME tool COMMAND tool)";
    let workspace = with_library(lists);
    workspace.forge("test :test").exits(0).cases([3, 0, 0, 0]);
    workspace.forge("run :app").prints("42\n");

    workspace.replace(
        "lib/CMakeLists.txt",
        "EXPORT base-config)",
        "EXPORT base-config LIBRARY DESTINATION lib/x86_64-linux-gnu)",
    );
    workspace.replace("lib/CMakeLists.txt", "/lib -lbase", "/lib/x86_64-linux-gnu -lbase");
    workspace.forge("test :test").exits(0).cases([3, 0, 0, 0]);
}
