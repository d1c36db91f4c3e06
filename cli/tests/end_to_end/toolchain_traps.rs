//! Compilers that change, and compilers' habits that have given other caches wrong results.

use crate::workspace::{Workspace, sandboxes};

const MAIN: &str = "int printf(const char *, ...);\nint main(void) { printf(\"%d\", VALUE); }\n";

#[test]
fn a_replaced_compiler_compiles_again_even_with_the_same_size_and_time() {
    for sandbox in sandboxes() {
        let workspace = Workspace::c_project("add_executable(app main.c)", &[("main.c", MAIN)]);
        workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', env = {'CC': '/opt/cc'}");
        for value in ["1", "2"] {
            workspace.write("../machine/cc", &format!("#!/bin/sh\nexec gcc -DVALUE={value} \"$@\""));
            let script =
                format!("touch -d @1 ../machine/cc; mount --bind ../machine /opt; forge run :app --sandbox {sandbox}");
            workspace.on_a_changed_machine(&script).prints(value);
        }
    }
}

#[test]
fn a_compile_for_the_native_processor_does_not_hit_on_another() {
    let lists = "add_executable(app main.c other.c)\nset_source_files_properties(main.c PROPERTIES COMPILE_OPTIONS -march=native)";
    let workspace = Workspace::c_project(lists, &[("main.c", "int main(void) {}"), ("other.c", "int other;")]);
    workspace.forge("build :app").exits(0);
    // Another machine has its own snapshots.
    let script = "rm -r ../the*cache/v1/snapshots; sed 's/^flags.*/& more/' /proc/cpuinfo > ../cpuinfo
        mount --bind ../cpuinfo /proc/cpuinfo; forge build :app --summary-json ../summary.json";
    workspace.on_a_changed_machine(script).exits(0).ran(&["compile main.c"]);
}

#[test]
fn split_dwarf_comes_from_the_cache_to_what_packs_it() {
    let lists = "add_compile_options(-g -gdwarf-4 -gsplit-dwarf)\nadd_executable(program main.c)
        add_custom_command(OUTPUT packed.dwp COMMAND dwp -e program -o packed.dwp DEPENDS program)
        add_custom_target(app DEPENDS packed.dwp)";
    for sandbox in sandboxes() {
        let workspace = Workspace::c_project(lists, &[("main.c", "")]);
        // Only the .dwo file holds the name of a local variable.
        for (name, is_new) in [("first", true), ("other", true), ("first", false)] {
            workspace.write("main.c", &format!("int main(void) {{ int {name}_name = 0; return {name}_name; }}"));
            let outcome = workspace.forge(&format!("build :app --sandbox {sandbox}"));
            assert_eq!(outcome.exits(0).summary["ran"].as_array().unwrap().is_empty(), !is_new);
            assert_eq!(workspace.shell("grep -ao '[a-z]*_name' forge-out/app/packed.dwp"), format!("{name}_name\n"));
        }
    }
}

#[test]
fn clangs_precompiled_header_follows_an_edit_and_serves_from_the_cache() {
    let lists = "add_executable(app main.c)\ntarget_precompile_headers(app PRIVATE <stdio.h> all.h)";
    let workspace = Workspace::c_project(lists, &[("main.c", MAIN), ("all.h", "#include \"inner.h\"")]);
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', env = {'CC': 'clang'}");
    for (value, sandbox) in ["1", "2"].into_iter().zip(sandboxes().iter().cycle()) {
        workspace.write("inner.h", &format!("#define VALUE {value}"));
        workspace.forge(&format!("run :app --sandbox {sandbox}")).prints(value);
    }
    for sandbox in sandboxes() {
        workspace.append("main.c", &format!("int {sandbox};\n"));
        workspace.forge(&format!("run :app --sandbox {sandbox}")).prints("2").ran(&["compile main.c", "link app"]);
    }
}

#[test]
fn clangs_precompiled_header_outlasts_a_configure_that_changes_only_times() {
    let lists = "include(a.cmake)\nadd_executable(app main.c)\ntarget_precompile_headers(app PRIVATE all.h)";
    let workspace = Workspace::c_project(lists, &[("main.c", MAIN), ("all.h", "#define VALUE 1"), ("a.cmake", "\n")]);
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', env = {'CC': 'clang'}");
    workspace.shell("touch -d 2020-01-01 all.h a.cmake");
    workspace.forge("run :app").prints("1");
    // CMake dates its own header like `all.h`, which then no longer shares its time with another file.
    workspace.shell("echo >> a.cmake; echo 'int more;' >> main.c");
    workspace.forge("run :app").prints("1").ran(&["compile main.c", "configure .", "link app"]);
}

#[test]
fn a_compile_follows_the_time_that_an_archive_gives_its_source() {
    let lists =
        "file(ARCHIVE_EXTRACT INPUT ${CMAKE_SOURCE_DIR}/main.tar)\nadd_executable(app ${CMAKE_BINARY_DIR}/main.c)";
    let main = "int printf(const char *, ...); int main() { printf(\"%s\", __TIMESTAMP__ + 20); }";
    let workspace = Workspace::c_project(lists, &[("../main.c", main)]);
    for year in ["2021", "2022"] {
        workspace.shell(&format!("tar -cf main.tar -C .. --mtime={year}-06-01 main.c"));
        workspace.forge("run :app").prints(year);
    }
}

#[test]
fn an_empty_folder_is_an_output_like_any_other() {
    let rules = "genrule(name = 'empty', out_dirs = ['d'], cmd = 'mkdir -p $(OUTS)')
genrule(name = 'g', srcs = [':empty', 'in'], outs = ['out'], cmd = 'find $(location :empty) -type d -empty > $@')";
    for sandbox in sandboxes() {
        let workspace = Workspace::new(&[("BUILD.forge", rules), ("in", "1")]);
        workspace.forge(&format!("build --sandbox {sandbox}")).exits(0);
        workspace.shell("rm -r forge-out ../the*cache/v1/snapshots; echo 2 > in");
        workspace.forge(&format!("build --sandbox {sandbox}")).exits(0).ran(&["genrule out"]);
        assert_eq!(workspace.read("forge-out/g/out"), "/forge/out/empty/d\n");
        assert_eq!(workspace.listing("forge-out/empty"), ["d"]);
    }
}
