//! What `cmake_install` tells `forge install`.

use forge_engine::NodeId;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::none::NoneType;

use super::analysing;
use super::values::{NinjaValue, StepValue};

/// A project that `cmake --install` can install.
#[derive(Clone)]
pub struct Install {
    pub(crate) project: u32,
    /// Its view has all of the project built.
    pub node: NodeId,
    /// If this is empty, the project's own prefix holds.
    pub prefix: String,
}

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    fn _offer_to_install(
        ninja: &NinjaValue,
        built: &StepValue,
        prefix: String,
        eval: &mut Evaluator,
    ) -> anyhow::Result<NoneType> {
        let context = analysing(eval)?;
        let install = Install { project: ninja.0, node: built.0.into(), prefix };
        context.registry.borrow_mut().installs.insert(context.target.label.clone(), install);
        Ok(NoneType)
    }
}
