//! Lets a test's result depend on the code that it has run, in place of the whole files that hold that code.

use std::fs::File;

use forge_cache::Key;
use forge_sandbox::ViewPath;

/// What the rules know about one build of a test's program. `exec/selection.rs` puts it to use.
pub trait Selection: Send + Sync {
    /// The program, and those of its libraries whose functions are recorded.
    fn modules(&self) -> &[ViewPath];

    /// A hash of all in those files that a run has depended on. `code_run` is its [`crate::TestOutcome::code_run`], and may
    /// be of another build of the program.
    fn answer(&self, code_run: &[u8]) -> Option<Key>;

    /// A hash of what another file that a run has read takes from those files. `None` if that is no shared library.
    fn bindings_of(&self, path: &ViewPath, file: File) -> Option<Key>;

    /// Why the answer is not what it was for the run of `code_run`, each reason as a sentence.
    fn changes_since(&self, code_run: &[u8]) -> Vec<String>;
}
