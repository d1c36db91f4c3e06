//! What `cmake_install` needs in order to serve `forge install`.

use forge_engine::{NodeId, ViewPath};
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::none::NoneType;

use super::analysing;
use super::values::StepValue;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// The prefix that the command line gives this target, or an empty string.
    fn _requested_prefix(eval: &mut Evaluator) -> anyhow::Result<String> {
        Ok(analysing(eval)?.install_prefix.unwrap_or_default().to_owned())
    }

    /// Says that `action` installs the target, with `stage` as its `DESTDIR`.
    fn _offer_to_install(action: &StepValue, stage: &str, eval: &mut Evaluator) -> anyhow::Result<NoneType> {
        let context = analysing(eval)?;
        let install = (NodeId::from(action.0), ViewPath::new(stage));
        context.registry.borrow_mut().installs.insert(context.target.label.clone(), install);
        Ok(NoneType)
    }
}
