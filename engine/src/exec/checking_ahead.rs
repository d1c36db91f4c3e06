//! Verifies the digests of a link's inputs while the linker starts. The linker would otherwise wait for that at each file.

use std::sync::atomic::{AtomicBool, Ordering};

use crate::model::Action;
use crate::view::{ActionView, ViewEntry};

/// Checking fewer inputs than this is not worth a thread.
const FEWEST_INPUTS: usize = 16;

/// Calls `run`, and meanwhile checks the inputs of `action` on another thread, if it is a compile or a link with many.
pub(super) fn checking_inputs_ahead<T>(action: &Action, view: &ActionView, run: impl FnOnce() -> T) -> T {
    if !action.is_compile_or_link || action.inputs.len() < FEWEST_INPUTS {
        return run();
    }
    let has_ended = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for input in action.inputs.iter().take_while(|_| !has_ended.load(Ordering::Relaxed)) {
                forge_sandbox::step_aside();
                // The store remembers each good blob. An error is ignored, since the linker gets it too when it opens the file.
                if let Ok(Some(ViewEntry::Blob { digest, .. })) = view.find(input) {
                    view.world.store.check_blob(&digest).ok();
                }
            }
        });
        let outcome = run();
        has_ended.store(true, Ordering::Relaxed);
        outcome
    })
}
