//! forge gives what a clean plain build gives. Each module is one way in which a sandbox could change a result.

mod git;
mod installs;
mod links;
mod modes;
mod order;
mod processor;
mod surroundings;
mod temporary_files;
mod times;

use crate::workspace::{Outcome, Workspace, sandboxes};

const BUILD_FILE: &str = "
cmake_project(name = 'p')
cmake_target(name = 'result', project = ':p', target = 'all', outs = ['result'])
";

/// `step(NAME AFTER...)` runs the script `NAME.sh` in the build folder, with the source folder as `$1`.
const START_OF_LISTS: &str = "
cmake_minimum_required(VERSION 3.20)
project(p NONE)
enable_testing()
function(step name)
  add_custom_target(${name} ALL COMMAND sh -e ${CMAKE_SOURCE_DIR}/${name}.sh ${CMAKE_SOURCE_DIR})
  if(ARGN)
    add_dependencies(${name} ${ARGN})
  endif()
endfunction()
";

/// A project without a compiler, which configures quickly. Its build is to leave the file `result`.
fn project(lists: &str, files: &[(&str, &str)]) -> Workspace {
    let lists = format!("{START_OF_LISTS}{lists}\n");
    let own_files = [("BUILD.forge", BUILD_FILE), ("CMakeLists.txt", &lists)];
    Workspace::new(&[&own_files, files].concat())
}

impl Workspace {
    /// The `result` of plain CMake and Ninja, on a copy of the checkout.
    #[track_caller]
    fn plain_result(&self) -> String {
        self.shell(
            "rm -rf ../copy ../plain; cp -a . ../copy; rm -rf ../copy/forge-out; umask 022
             (cd ../copy && cmake -G Ninja -B ../plain && ninja -j1 -C ../plain) >&2; cat ../plain/result",
        )
    }

    /// Builds `result`, which must be `expected`.
    #[track_caller]
    fn builds(&self, expected: &str) -> Outcome {
        self.builds_with("", expected)
    }

    #[track_caller]
    fn builds_with(&self, flags: &str, expected: &str) -> Outcome {
        let outcome = self.forge(&format!("build :result {flags}"));
        outcome.exits(0);
        assert_eq!(self.read("forge-out/result/result"), expected, "{flags}\n{}", outcome.stderr);
        outcome
    }

    /// The plain tools give `expected`, and so does forge in each sandbox, from an empty cache and then from a full one.
    #[track_caller]
    fn gives_as_plain(&self, expected: &str) {
        assert_eq!(self.plain_result(), expected, "the plain build");
        for sandbox in sandboxes() {
            self.forge("clean --cache").exits(0);
            self.builds_with(&format!("--sandbox {sandbox}"), expected);
            self.forge("clean").exits(0);
            self.builds(expected).ran(&[]);
        }
    }

    /// An empty workspace that shares this one's cache, and is filled by `script`. There `$first` is this checkout.
    fn sibling(&self, script: &str) -> Self {
        let mut sibling = Self::new(&[]);
        sibling.cache = self.cache.clone();
        sibling.shell(&format!("rm forge.toml; first='{}'; {script}", self.root.display()));
        sibling
    }
}
