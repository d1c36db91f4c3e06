//! `forge init --from` takes what was chosen for a build folder, and not what CMake has worked out.

use super::{forge_result, home, project, result_of};

#[test]
fn the_choices_of_an_old_build_folder_are_taken() {
    let lists = r#"enable_language(C)
        option(FAST "" OFF)
        option(UNTOUCHED "" ON)
        if(FAST)
          set(LEVEL 1 CACHE STRING "")
        endif()
        find_package(Sdk REQUIRED)
        string(RANDOM LENGTH 20 random)
        set(STAMP ${random} CACHE STRING "" FORCE)
        set(OUTPUT ${CMAKE_BINARY_DIR}/output CACHE PATH "")
        "#;
    let shown = "echo ${FAST} ${LEVEL} ${UNDECLARED} ${Sdk_DIR} ${CMAKE_C_COMPILER} ${CMAKE_C_FLAGS} \
        ${CMAKE_BUILD_TYPE} ${CMAKE_INSTALL_PREFIX} ${CMAKE_INSTALL_LIBDIR}";
    let workspace = project(&format!("{lists}{}", result_of(shown)), &[("../sdk/lib/cmake/Sdk/SdkConfig.cmake", "")]);
    workspace.shell(
        "CC=gcc CFLAGS=-O1 CMAKE_PREFIX_PATH=~/sdk cmake -G 'Unix Makefiles' -B old -DFAST=ON -DLEVEL=3 \
        -DUNDECLARED=yes -DCMAKE_BUILD_TYPE=Debug -DCMAKE_INSTALL_PREFIX=/opt/p; make -C old",
    );
    workspace.forge("init --from absent").exits(2).says("absent is no build folder");
    workspace.forge("init --from old").exits(0).says(&format!("declared {}/sdk,", home(&workspace)));
    assert_eq!(forge_result(&workspace), workspace.read("old/result.txt"));
    let file = workspace.read("BUILD.forge");
    for worked_out in ["UNTOUCHED", "STAMP", "OUTPUT", "CMAKE_AR", "CMAKE_MAKE_PROGRAM", "FLAGS_DEBUG"] {
        assert!(!file.contains(worked_out), "{file}");
    }
}

#[test]
fn the_build_folder_of_another_project_is_refused() {
    let workspace = project("", &[("../other/CMakeLists.txt", "project(other NONE)")]);
    workspace.shell("cmake -S ../other -B ../old");
    workspace.forge("init --from ../old").exits(2).says("is a build of");
    assert!(!workspace.path("BUILD.forge").exists());
}
