//! `mounts` and `caches`.

use crate::tiny_root;
use crate::workspace::Workspace;

#[test]
fn a_mount_is_an_input_wherever_it_is_put() {
    for toolchain in ["host", ":tiny"] {
        let workspace = tiny_root::workspace(
            &format!(
                "genrule(name = 'made', outs = ['a', 'b'], cmd = 'echo made | tee $(OUTS)')
genrule(name = 'g', toolchain = '{toolchain}', outs = ['out'], cmd = 'cat /forge/build/f /opt/new/deep/d/f /lib/x/b ~/.rc > $@',
    mounts = {{'/forge/build/f': 'f', '/opt/new/deep/d': 'd', '/lib/x': ':made', '~/.rc': 'f'}})"
            ),
            &[("f", "file\n"), ("d/f", "folder\n"), ("d/unread", "")],
        );
        assert_eq!(workspace.made(), "file\nfolder\nmade\nfile\n");
        workspace.write("d/unread", "changed");
        workspace.forge("build :g").exits(0).ran(&[]);
        workspace.write("d/f", "edited\n");
        assert_eq!(workspace.made(), "file\nedited\nmade\nfile\n");
    }
}

#[test]
fn a_file_mounted_in_the_build_folder_configures_the_project() {
    let workspace = Workspace::c_project(
        "include(${CMAKE_BINARY_DIR}/config.cmake)\nadd_executable(app main.c)",
        &[("main.c", "int main(void) { return STATUS; }"), ("cpu.cmake", "add_compile_definitions(STATUS=7)")],
    );
    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', mounts = {'/forge/build/config.cmake': 'cpu.cmake'}");
    workspace.forge("run :app").exits(7);
    workspace.replace("cpu.cmake", "7", "8");
    workspace.forge("run :app").exits(8);
}

#[test]
fn a_cache_outlives_the_action_and_is_in_no_key() {
    for (toolchain, folder) in
        [("host", "~/.cache/jit"), ("host", "/var/jit"), (":tiny", "/var/jit"), (":tiny", "/forge/build/jit")]
    {
        let workspace = tiny_root::workspace(
            &format!(
                "genrule(name = 'g', toolchain = '{toolchain}', srcs = ['f'], outs = ['out'], caches = {{'jit': '{folder}'}},
    cmd = 'cat $< >> {folder}/log; cat {folder}/log > $@')"
            ),
            &[("f", "1")],
        );
        assert_eq!(workspace.made(), "1");
        workspace.write("f", "2");
        assert_eq!(workspace.made(), "12");
        workspace.write("f", "1");
        assert_eq!(workspace.made(), "1");
    }
}

#[test]
fn a_place_that_cannot_be_had_is_refused() {
    for (attributes, complaint) in [
        ("mounts = {'relative': 'f'}", "nothing can be put at `relative`"),
        ("mounts = {'/forge': 'f'}", "nothing can be put at `/forge`"),
        ("caches = {'c': '/proc/x'}", "nothing can be put at `/proc/x`"),
        ("caches = {'../c': '/c'}", "`../c` cannot be the name of a cache"),
        ("mounts = {'/a': 'f'}, caches = {'c': '/a/b'}", "/a/b overlaps /a"),
    ] {
        let workspace = Workspace::genrule(&format!("cmd = 'touch $@', {attributes}"), &[("f", "")]);
        workspace.forge("build :g").exits(2).says(complaint).says("BUILD.forge:1");
    }
}
