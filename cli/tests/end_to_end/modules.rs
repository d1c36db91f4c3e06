//! Ninja's `dyndep`, as Fortran and C++ modules use it.

use crate::workspace::{PATH, Workspace};

fn compiled(workspace: &Workspace, prints: &str) -> Vec<String> {
    let outcome = workspace.forge("run :app");
    let ran = outcome.prints(prints).summary["ran"].as_array().unwrap().iter().filter(|it| it["kind"] == "compile");
    let mut names = Vec::from_iter(
        ran.map(|it| it["name"].as_str().unwrap().trim_end_matches("-pp.f90").rsplit('/').next().unwrap().to_owned()),
    );
    names.sort();
    names
}

#[test]
fn fortran_modules_build_in_order_across_targets() {
    let module = |name: &str, body: &str| format!("module {name}\n{body}\nend module\n");
    let workspace = Workspace::c_project(
        "enable_language(Fortran)\nadd_library(base user.f90 base.f90 apart.f90)\nadd_executable(app main.f90)\ntarget_link_libraries(app base)",
        &[
            ("base.f90", &module("base", "integer, parameter :: one = 1")),
            ("user.f90", &module("user", "use base\ninteger, parameter :: two = one + 1")),
            ("apart.f90", &module("apart", "integer, parameter :: ten = 10")),
            ("main.f90", "use user\nprint '(i0)', two\nend\n"),
        ],
    );
    assert_eq!(compiled(&workspace, "2\n").len(), 4);
    workspace.replace("base.f90", "= 1", "= 5");
    assert_eq!(compiled(&workspace, "6\n"), ["base.f90", "main.f90", "user.f90"]);
    workspace.replace(
        "user.f90",
        "use base\ninteger, parameter :: two = one",
        "use apart\ninteger, parameter :: two = ten",
    );
    assert_eq!(compiled(&workspace, "11\n"), ["main.f90", "user.f90"]);
}

#[test]
fn cxx_modules_build_on_a_current_cmake() {
    let lists = "cmake_minimum_required(VERSION 3.28)\nproject(p CXX)\nset(CMAKE_CXX_STANDARD 20)\nset(CMAKE_CXX_EXTENSIONS OFF)\nadd_library(maths)\n\
        target_sources(maths PUBLIC FILE_SET CXX_MODULES FILES outer.cppm inner.cppm)\n\
        add_executable(app main.cpp plain.cpp)\ntarget_link_libraries(app maths)";
    let rules = format!(
        "cmake_project(name = 'p', env = {{'PATH': '/opt/forge-cmake/bin:{PATH}', 'CXX': 'clang++-16'}})\ncmake_target(name = 'app', project = ':p')"
    );
    let workspace = Workspace::new(&[
        ("CMakeLists.txt", lists),
        ("BUILD.forge", &rules),
        ("inner.cppm", "export module inner;\nexport constexpr int one = 1;"),
        ("outer.cppm", "export module outer;\nimport inner;\nexport constexpr int two = one + 1;"),
        ("main.cpp", "#include <stdio.h>\nimport outer;\nint main() { printf(\"%d\", two); }"),
        ("plain.cpp", "int plain;"),
    ]);
    assert_eq!(compiled(&workspace, "2").len(), 4);
    workspace.replace("inner.cppm", "= 1", "= 5");
    assert_eq!(compiled(&workspace, "6"), ["inner.cppm", "main.cpp", "outer.cppm"]);
    workspace.append("plain.cpp", "int more;");
    assert_eq!(compiled(&workspace, "6"), ["plain.cpp"]);
}
