//! Steps pass files through `/tmp`, the home folder and `/dev/shm`, as they can in a plain build.

use super::project;
use crate::workspace::{Workspace, sandboxes};

/// A name in `/tmp` or `/dev/shm` that no other test's plain build uses. Its file is removed when this is dropped.
struct Unique(tempfile::TempPath);

impl Unique {
    fn under(folder: &str) -> Self {
        let path = tempfile::Builder::new().prefix("passed_on_").tempfile_in(folder).unwrap().into_temp_path();
        std::fs::remove_file(&path).unwrap();
        Self(path)
    }

    fn path(&self) -> &str {
        self.0.to_str().unwrap()
    }
}

fn passing_through(path: &str, lists: &str) -> Workspace {
    let write = format!("cat \"$1/value\" > {path}");
    let read = format!("cat {path} > result || echo fallback > result");
    project(lists, &[("value", "real\n"), ("write.sh", &write), ("read.sh", &read), ("other.sh", "echo x | sort")])
}

#[test]
fn a_step_reads_what_an_earlier_one_left_in_a_temporary_folder() {
    let [in_tmp, in_memory] = ["/tmp", "/dev/shm"].map(Unique::under);
    for path in [in_tmp.path(), in_memory.path(), "$HOME/.passed"] {
        let workspace = passing_through(path, "step(write)\nstep(read write)\nstep(other write)");
        workspace.gives_as_plain("real\n");
        workspace.write("value", "other\n");
        workspace.builds("other\n").ran(&["custom CMakeFiles/read", "custom CMakeFiles/write"]);
    }
}

#[test]
fn a_missing_dependency_is_found_through_a_temporary_file() {
    let file = Unique::under("/tmp");
    passing_through(file.path(), "step(write)\nstep(read)").gives_as_plain("real\n");
    // This name could be a random one of Python's.
    passing_through("/tmp/tmp_version.h", "step(write)\nstep(read)").builds("real\n");
}

#[test]
fn a_step_reruns_when_a_temporary_file_that_it_missed_appears_or_goes() {
    let workspace = passing_through("/tmp/tmp12345678", "step(first)\nstep(second first)\nstep(read second)");
    workspace.write("first.sh", "");
    workspace.write("second.sh", "");
    workspace.builds("fallback\n");
    workspace.write("first.sh", "echo real > /tmp/tmp12345678");
    workspace.builds("real\n");
    workspace.write("second.sh", "rm /tmp/tmp12345678");
    workspace.builds("fallback\n");
}

#[test]
fn compiles_and_tests_find_what_configure_and_a_link_left_in_tmp() {
    let lists = "
        enable_language(C)
        file(WRITE /tmp/made/value.h \"#define VALUE 0\")
        file(WRITE /tmp/made/main.c \"#include <value.h>\\nint main(void) { return VALUE; }\")
        add_executable(app /tmp/made/main.c)
        target_include_directories(app PRIVATE /tmp/made)
        add_test(NAME app COMMAND app)
        add_test(NAME header COMMAND grep VALUE /tmp/made/value.h)";
    let with_a_map = "
        enable_language(C)
        add_executable(app main.c)
        target_link_options(app PRIVATE -Wl,-Map=/tmp/app.map)
        add_test(NAME app COMMAND app)
        add_test(NAME map COMMAND grep main /tmp/app.map)";
    for lists in [lists, with_a_map] {
        let workspace = project(lists, &[("main.c", "int main(void) { return 0; }")]);
        workspace.append("BUILD.forge", "ctest(name = 'test', project = ':p')");
        for sandbox in sandboxes() {
            workspace.forge("clean --cache").exits(0);
            workspace.forge(&format!("test :test --sandbox {sandbox}")).exits(0).cases([2, 0, 0, 0]);
        }
    }
}

#[test]
fn the_caches_and_scratch_files_of_tools_put_no_steps_in_order() {
    let script = "mkdir -p ~/.cache/comgr; ls ~/.cache/comgr > result; touch ~/.cache/comgr/$$; rm \"$(mktemp)\"";
    let workspace = project("step(a)\nstep(b)", &[("a.sh", script), ("b.sh", &script.replace("result", "other"))]);
    for sandbox in sandboxes() {
        workspace.forge("clean --cache").exits(0);
        let outcome = workspace.builds_with(&format!("--sandbox {sandbox}"), "");
        assert!(!outcome.stderr.contains("does not depend on"), "{}", outcome.stderr);
    }
}
