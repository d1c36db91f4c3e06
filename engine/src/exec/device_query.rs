//! Stops a compiler that asks which GPU the machine has, as for `-arch=native`.
//!
//! It sees none in its sandbox, and then compiles for a default architecture. That is right only on a machine with none.

use forge_sandbox::{Ask, COMPILERS_FINDERS, Error};

use super::Execution;
use crate::model::Action;
use crate::view::{ActionView, Fact};

const HINT: &str = "name the architecture in `defines`, as with CMAKE_CUDA_ARCHITECTURES or GPU_TARGETS; hipcc also takes \
    HCC_AMDGPU_TARGET from `env`. `forge doctor` shows this machine's";

/// Fails on a machine with a GPU. On any other, it keeps the result from machines that have one.
pub(super) fn check(execution: &mut Execution, action: &Action, view: &ActionView) -> Result<(), Error> {
    // A configure asks in order to identify its compiler, whatever architectures the project names.
    if !action.project_paths.is_empty() || action.has_test_runner() || action.resources.device.is_some() {
        return Ok(());
    }
    // A compiler is not traced, and reads a program only to run it. Another tool may just copy one.
    if !action.is_compile_or_link && !execution.has_run_a_compilers_finder {
        return Ok(());
    }
    let mut files_read = execution.footprint.iter().filter(|(_, ask)| **ask == Ask::Content).map(|(path, _)| path);
    let Some(finder) = files_read.find(|path| COMPILERS_FINDERS.iter().any(|name| path.name() == name)) else {
        return Ok(());
    };
    if view.world.has_a_device() {
        let why = format!("it ran `{}` to compile for this machine's GPU, which it cannot see", finder.name());
        return Err(Error::Unanswerable { why, hint: HINT.into() });
    }
    execution.footprint.insert(Fact::Devices.path(), Ask::Content);
    Ok(())
}
