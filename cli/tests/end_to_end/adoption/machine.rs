//! `forge init` takes the variables, the tools and the prefixes that plain CMake would use, and no more.

use super::{forge_result, forge_with, home, plain_result, project, result_of};
use crate::workspace::{PATH, Workspace};

#[test]
fn the_shell_s_compiler_and_flags_are_those_of_the_build() {
    let workspace = project(
        &format!("enable_language(C)\nadd_executable(app main.c)\n{}", result_of("app")),
        &[
            ("main.c", "#include <stdio.h>\n#include <late.h>\nint main() { printf(\"%d %d %d\", CC, FLAG, LATE); }"),
            ("../compiler/bin/my-cc", "#!/bin/sh\nexec cc -DCC=1 \"$@\""),
            ("../headers/late.h", "#define LATE 3"),
        ],
    );
    let home = home(&workspace);
    let compiler = format!("{home}/compiler/bin/my-cc");
    let flags = format!("-DFLAG=2 -I{home}/headers");
    let shell = [("CC", compiler.as_str()), ("CFLAGS", &flags), ("CMAKE_BUILD_TYPE", "Release")];
    forge_with(&workspace, &shell, "init").exits(0).says(&format!("declared {home}/compiler,"));
    assert_eq!(forge_result(&workspace), plain_result(&workspace, &shell, ""));
}

#[test]
fn only_the_prefixes_that_configure_uses_are_declared() {
    let lists = "find_package(A QUIET)\nfind_package(B QUIET)\nfind_package(C QUIET)\nfind_package(D QUIET)
        find_package(PkgConfig)\npkg_get_variable(e e word)\n";
    let workspace = project(
        &format!("{lists}{}", result_of("echo ${A_DIR} ${B_DIR} ${C_DIR} ${D_DIR} ${e} $ENV{OWN_OPTION}")),
        &[
            ("../an sdk/lib/cmake/A/AConfig.cmake", ""),
            ("../b-1.2/BConfig.cmake", ""),
            ("../c/share/C/CConfig.cmake", ""),
            ("../d/lib/cmake/D/DConfig.cmake", ""),
            ("../e/e.pc", "word=found\nName: e\nDescription: e\nVersion: 1\n"),
            ("../unused/bin/tool", "#!/bin/sh"),
        ],
    );
    workspace.shell("ln -s b-1.2 ../b");
    let home = home(&workspace);
    let shell = [
        ("CMAKE_PREFIX_PATH", format!("{home}/unused:{home}/an sdk")),
        ("C_ROOT", format!("{home}/c")),
        ("OTHER_ROOT", format!("{home}/unused")),
        ("PATH", format!("{home}/unused/bin:{home}/d/bin:{PATH}")),
        ("PKG_CONFIG_PATH", format!("{home}/e")),
        ("OWN_OPTION", "chosen".into()),
        ("UNREAD_OPTION", "chosen".into()),
    ];
    let shell = Vec::from_iter(shell.iter().map(|(name, value)| (*name, value.as_str())));
    let flags = format!("-DCMAKE_PREFIX_PATH={home}/b");
    let outcome = forge_with(&workspace, &shell, &format!("init {flags}"));
    let declared = outcome.exits(0).stderr.lines().filter_map(|line| line.split_once(&format!("declared {home}/")));
    let declared = Vec::from_iter(declared.map(|(_, rest)| rest.split(',').next().unwrap()));
    assert_eq!(declared, ["an sdk", "b", "b-1.2", "c", "d", "e"]);
    let file = workspace.read("BUILD.forge");
    assert!(!file.contains("UNREAD_OPTION") && !file.contains("OTHER_ROOT") && !file.contains("unused/bin"), "{file}");
    assert_eq!(forge_result(&workspace), plain_result(&workspace, &shell, &flags));
}

#[test]
fn tools_on_the_user_s_path_work_with_what_they_need() {
    let workspace = project(
        &format!(
            "find_program(FOUND found REQUIRED)\n{}",
            result_of("${FOUND} && by-name && ${CMAKE_SOURCE_DIR}/script")
        ),
        &[("script", "#!/usr/bin/env interpreter\n"), ("../bin/interpreter", "#!/bin/sh\necho interpreted")],
    );
    let home = home(&workspace);
    workspace.write("../bin/found", "#!/bin/sh\n");
    workspace.write("../bin/by-name", &format!("#!/bin/sh\nexec {home}/real/libexec/by-name"));
    workspace.write("../real/libexec/by-name", "#!/bin/sh\n");
    workspace.write("../bin/cmake", "#!/bin/sh\nexec /usr/bin/cmake \"$@\"");
    workspace.write("../bin/unrelated", "#!/bin/sh\n");
    let path = format!("{home}/bin:{PATH}");
    forge_with(&workspace, &[("PATH", &path)], "init").exits(0).says(&format!("declared {home}/bin/cmake,"));
    assert!(!workspace.read("BUILD.forge").contains("unrelated"));
    assert_eq!(forge_result(&workspace), plain_result(&workspace, &[("PATH", &path)], ""));
}

#[test]
fn a_shell_with_nothing_that_the_project_uses_gives_no_toolchain() {
    let workspace = project("", &[("../tools/bin/tool", "#!/bin/sh")]);
    let tools = format!("{}/tools", home(&workspace));
    let path = format!("{tools}/bin:/usr/local/sbin:/usr/local/bin:{PATH}");
    forge_with(&workspace, &[("PATH", &path), ("TOOLS_HOME", &tools), ("LD_LIBRARY_PATH", &tools)], "init").exits(0);
    assert!(!workspace.read("BUILD.forge").contains("toolchain"), "{}", workspace.read("BUILD.forge"));
}

#[test]
fn no_secret_is_written_and_no_login_is_declared() {
    let workspace = project(
        &format!(
            "find_package(A REQUIRED)\nfind_package(B REQUIRED)\nset(token $ENV{{HUB_TOKEN}})\n{}",
            result_of("find ${CMAKE_PREFIX_PATH} -type f")
        ),
        &[
            ("../lib/cmake/A/AConfig.cmake", ""),
            ("../sdk/lib/cmake/B/BConfig.cmake", ""),
            ("../sdk/.netrc", "password hunter2"),
            ("../.ssh/id_rsa", "private"),
        ],
    );
    let home = home(&workspace);
    let shell = [("HUB_TOKEN", "hunter2"), ("CFLAGS", "-DURL=https://me:hunter2@localhost/")];
    let outcome =
        forge_with(&workspace, &shell, &format!("init '-DCMAKE_PREFIX_PATH={home};{home}/sdk' -DAPI_KEY=hunter2"));
    outcome.exits(0).says("HUB_TOKEN").says("CFLAGS").says("API_KEY").says("is a home folder");
    assert!(!outcome.stderr.contains("hunter2") && !workspace.read("BUILD.forge").contains("hunter2"));
    let seen = forge_result(&workspace);
    assert!(seen.contains("AConfig") && !seen.contains("id_rsa") && !seen.contains(".netrc"), "{seen}");
}

#[test]
fn a_build_says_once_for_each_value_that_it_ignores_a_variable() {
    let workspace = project("", &[]);
    let include = format!("-I{}", workspace.root.display());
    forge_with(&workspace, &[("CFLAGS", &include)], "init").exits(0);
    let notes = |workspace: &Workspace, shell: &[(&str, &str)]| {
        let outcome = forge_with(workspace, shell, "build");
        assert!(!outcome.exits(0).stderr.contains("hunter2"));
        outcome.stderr.matches("your shell sets").count()
    };
    // The later ones of these builds are replayed.
    for _ in 0..3 {
        assert_eq!(notes(&workspace, &[("CFLAGS", &include)]), 0);
        assert_eq!(notes(&workspace, &[]), 0);
    }
    assert_eq!(notes(&workspace, &[("CFLAGS", "-Dhunter2")]), 1);
    assert_eq!(notes(&workspace, &[("CFLAGS", "-Dhunter2")]), 0);
    assert_eq!(notes(&workspace, &[("CFLAGS", "-Dhunter2"), ("CXX", "clang++")]), 1);
    assert_eq!(notes(&workspace, &[("CFLAGS", "-O1")]), 1);
    workspace.append("CMakeLists.txt", "# edited");
    assert_eq!(notes(&workspace, &[("CFLAGS", "-O1")]), 0);
}

#[test]
fn what_only_scripts_and_templates_take_from_the_shell_is_taken_too() {
    let lists = format!(
        "set(name INDIRECT)\nset(indirect $ENV{{${{name}}}})\nconfigure_file(template.in made)\n{}",
        result_of("sh ${CMAKE_SOURCE_DIR}/step.sh")
    );
    let files = [
        ("template.in", "${indirect} $ENV{OF_A_TEMPLATE}\n"),
        ("step.sh", "cat made; command -v generate > /dev/null && generate; echo ${FLAVOUR:-basic}"),
        ("../tools/bin/generate", "#!/bin/sh\necho generated"),
    ];
    let workspace = project(&lists, &files);
    let path = format!("{}/tools/bin:/usr/bin:/bin", home(&workspace));
    let variables = [("INDIRECT", "a"), ("OF_A_TEMPLATE", "b"), ("FLAVOUR", "pro"), ("UNREAD", "c"), ("PATH", &path)];
    forge_with(&workspace, &variables, "init").exits(0);
    assert!(!workspace.read("BUILD.forge").contains("UNREAD"));
    assert_eq!(plain_result(&workspace, &variables, ""), "a b\ngenerated\npro\n");
    assert_eq!(forge_result(&workspace), "a b\ngenerated\npro\n");
}
