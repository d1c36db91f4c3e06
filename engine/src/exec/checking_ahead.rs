//! Verifies the digests of a link's inputs while the linker starts. The linker would otherwise wait for that at each file.

use std::sync::atomic::{AtomicBool, Ordering};

use bstr::ByteSlice;

use crate::model::Action;
use crate::view::{ActionView, ViewEntry};

/// A command that names fewer files than this is not worth a thread.
const FEWEST_INPUTS: usize = 16;

/// Calls `run`, and meanwhile checks the inputs of `action` on another thread, if it is a compile or a link with many.
pub(super) fn checking_inputs_ahead<T>(action: &Action, view: &ActionView, run: impl FnOnce() -> T) -> T {
    let inputs = if action.is_compile_or_link { words_that_may_be_files(action) } else { Vec::new() };
    if inputs.len() < FEWEST_INPUTS {
        return run();
    }
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for input in inputs.iter().take_while(|_| !has_ended.load(Ordering::Relaxed)) {
                // The linker may be pinned to this thread's core.
                forge_sandbox::step_aside();
                // The store remembers each good blob. An error is ignored, since the linker gets it too when it opens the file.
                if let Ok(Some(ViewEntry::Blob { digest, .. })) = view.find(&action.working_folder.join(input)) {
                    view.world.store.check_blob(&digest).ok();
                }
            }
        });
        let outcome = run();
        has_ended.store(true, Ordering::Relaxed);
        outcome
    })
}

/// The words of the command and of its response file, without the flags. [`Action::inputs`] lacks a link's libraries.
fn words_that_may_be_files(action: &Action) -> Vec<&[u8]> {
    let texts = action.arguments.iter().chain(action.files.iter().map(|(_, content)| content));
    texts.flat_map(|text| text.split_str(" ")).filter(|word| !word.is_empty() && !word.starts_with(b"-")).collect()
}
