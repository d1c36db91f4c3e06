//! The variables and the machine's configuration that a step finds.

use super::project;
use crate::workspace::Workspace;

#[test]
fn the_date_is_todays_unless_the_build_file_fixes_it() {
    let workspace = project("string(TIMESTAMP year %Y UTC)\nfile(WRITE ${CMAKE_BINARY_DIR}/result ${year})", &[]);
    workspace.gives_as_plain(workspace.shell("date -u +%Y").trim());
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', env = {'SOURCE_DATE_EPOCH': '1000000000'}");
    workspace.builds("2001");
}

#[test]
fn env_unsets_and_extends_a_variable_on_every_rule() {
    let rules = "
host_toolchain(name = 'machine', env = {'FLAGS': '-a', 'GONE': 'set'})
ENV = {'FLAGS': '$FLAGS -b', 'GONE': None, 'TZ': None, 'NEW': '/new:${NEW}'}
COMMON = {'toolchain': ':machine', 'env': ENV}
cmake_project(name = 'p', **COMMON)
cmake_target(name = 'result', project = ':p', target = 'all', outs = ['result'])
genrule(name = 'g', srcs = ['show.sh'], outs = ['out'], cmd = './$$(basename $<) > $@', **COMMON)
sh_test(name = 'test', src = 'check.sh', data = ['show.sh'], **COMMON)
";
    let show = "#!/bin/sh\necho \"$FLAGS|${GONE-unset}|${TZ-unset}|$NEW\"\n";
    let expected = "-a -b|unset|unset|/new\n";
    let check = format!("#!/bin/sh\n[ \"$(./show.sh)\" = '{}' ]\n", expected.trim());
    let workspace =
        project("step(keep)", &[("show.sh", show), ("check.sh", &check), ("keep.sh", "\"$1/show.sh\" > result")]);
    workspace.write("BUILD.forge", rules);
    workspace.builds(expected);
    assert_eq!(workspace.made(), expected);
    workspace.forge("test :test").exits(0);
    for flags in ["", "--json"] {
        let shown = workspace.forge(&format!("query :g {flags}")).exits(0).stdout.clone();
        assert!(!shown.contains('\0') && !shown.contains("u0000"), "{shown}");
    }
}

#[test]
fn openssl_finds_its_configuration() {
    let script = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -keyout key -out certificate
        openssl x509 -in certificate -noout -ext basicConstraints | grep -o CA:TRUE > result";
    project("step(sign)", &[("sign.sh", script)]).gives_as_plain("CA:TRUE\n");
}

#[test]
fn the_machines_configuration_is_observed_and_its_logins_are_hidden() {
    let files = "/etc/maven/m2.conf /etc/maven/settings.xml /etc/ssl/private/key /etc/pip.conf";
    let workspace = Workspace::genrule(&format!("cmd = 'cat {files} > $@ 2>&1 || true'"), &[]);
    workspace.shell(
        "mkdir -p ../etc/maven ../etc/ssl/private; cd ../etc; cp -a /etc/{alternatives,ld.so.cache,passwd} .
         echo first > maven/m2.conf; echo hunter2 | tee maven/settings.xml ssl/private/key pip.conf",
    );
    let seen = || {
        workspace.on_a_changed_machine("mount --bind ../etc /etc; forge build :g").exits(0);
        workspace.read("forge-out/g/out")
    };
    assert!(seen().starts_with("first\n") && !seen().contains("hunter2"), "{}", seen());
    workspace.write("../etc/maven/m2.conf", "second\n");
    assert!(seen().starts_with("second\n"));
}

#[test]
fn a_project_that_is_named_after_its_folder_gets_the_checkouts_name() {
    for taking in [
        "get_filename_component(name ${CMAKE_CURRENT_SOURCE_DIR} NAME)",
        "cmake_path(GET CMAKE_SOURCE_DIR FILENAME name)",
        "string(REGEX REPLACE \".*/\" \"\" name \"${CMAKE_CURRENT_LIST_DIR}\")",
    ] {
        let lists = format!("{taking}\nfile(WRITE ${{CMAKE_BINARY_DIR}}/result ${{name}})\nstep(other)");
        let mut workspace = project(&lists, &[("other.sh", "")]);
        workspace.builds(workspace.root.file_name().unwrap().to_str().unwrap());

        let renamed = workspace.root.with_file_name("copy");
        std::fs::rename(&workspace.root, &renamed).unwrap();
        workspace.root = renamed;
        workspace.builds("copy");
        workspace.forge("compare").exits(0);
    }
}

#[test]
fn any_cmake_file_gets_the_checkouts_name_and_a_subfolders_name_costs_nothing() {
    let write = "file(WRITE ${CMAKE_BINARY_DIR}/result ${name})";
    for (lists, file, taking) in [
        ("include(cmake/name.cmake)", "cmake/name.cmake", "get_filename_component(name ${CMAKE_SOURCE_DIR} NAME)"),
        ("add_subdirectory(sub)", "sub/CMakeLists.txt", "cmake_path(GET PROJECT_SOURCE_DIR FILENAME name)"),
        (
            "include(cmake/name.cmake)",
            "cmake/name.cmake",
            "set(here ${CMAKE_CURRENT_LIST_DIR})\nget_filename_component(up ${here} DIRECTORY)\nset(top \"${up}\")\n\
            get_filename_component(name ${top} NAME)",
        ),
    ] {
        let workspace =
            project(&format!("{lists}\nstep(other)"), &[(file, &format!("{taking}\n{write}")), ("other.sh", "")]);
        workspace.builds(workspace.root.file_name().unwrap().to_str().unwrap());
    }

    let own_name = format!("get_filename_component(name ${{CMAKE_CURRENT_SOURCE_DIR}} NAME)\n{write}");
    let mut workspace =
        project("add_subdirectory(sub)\nstep(other)", &[("sub/CMakeLists.txt", &own_name), ("other.sh", "")]);
    workspace.builds("sub");
    let renamed = workspace.root.with_file_name("copy");
    std::fs::rename(&workspace.root, &renamed).unwrap();
    workspace.root = renamed;
    workspace.forge("build").exits(0).ran(&[]);
}

#[test]
fn the_name_of_the_checkouts_real_path_is_refused() {
    for resolving in
        ["get_filename_component(real ${CMAKE_SOURCE_DIR} REALPATH)", "file(REAL_PATH ${PROJECT_SOURCE_DIR} real)"]
    {
        let lists = format!("{resolving}\ncmake_path(GET real FILENAME name)\nstep(other)");
        project(&lists, &[("other.sh", "")]).forge("build").exits(2).says("takes the name of the checkout's real path");
    }
}

#[test]
fn a_named_checkout_has_one_path_in_configure_in_compiles_and_in_gits_answers() {
    let lists = r#"
        get_filename_component(name ${CMAKE_SOURCE_DIR} NAME)
        enable_language(C)
        execute_process(COMMAND git rev-parse --show-toplevel OUTPUT_VARIABLE top OUTPUT_STRIP_TRAILING_WHITESPACE)
        string(LENGTH "${top}/" length)
        add_executable(app main.c)
        target_compile_definitions(app PRIVATE LENGTH=${length})
        add_custom_target(run ALL app > result)"#;
    let workspace = project(lists, &[("main.c", "#include <stdio.h>\nint main(void) { puts(&__FILE__[LENGTH]); }")]);
    workspace.commit();
    workspace.gives_as_plain("main.c\n");
}
