//! Puts into the footprint of a run what it has learnt about the processor.

use forge_sandbox::{Ask, Error, Interference, Observer, PROCESSOR_MODEL};

use super::{Execution, hidden_faults};
use crate::model::{Action, DISABLED, Verdict};
use crate::view::Fact;

/// An error means that the run was on a farm, whose processor no key of this machine can hold.
pub(super) fn add_to_footprint(execution: &mut Execution, action: &Action) -> Result<(), Error> {
    // A machine without the card takes a verdict from any that has one, and a GPU's runtime always reads `cpuinfo`.
    if !action.runs_any_tool || action.resources.device.is_some() {
        return Ok(());
    }
    if action.has_test_runner() {
        add_model_of_test(execution, action);
    }
    let mut asked = execution.processor;
    let was_traced = matches!(execution.observer, Some(Observer::Trace | Observer::Rewrite))
        || execution.interference != Interference::NotWatched;
    if !was_traced {
        let mut files_read = execution.footprint.iter().filter(|(_, ask)| **ask == Ask::Content);
        asked.has_counted_cores |= files_read.any(|(path, _)| path.name() == "nproc" || path.name() == "getconf");
        // Nothing has seen which flags its compilers were given, or what its programs asked of the kernel.
        if hidden_faults::needs_watching(action) && execution.placement.is_none() {
            asked.has_asked_for_features = true;
            asked.has_asked_the_kernel_for_cores = true;
        }
    }
    // Any test of threads asks the kernel, and its verdict must serve machines of every size.
    let knows_the_cores =
        asked.has_counted_cores || (asked.has_asked_the_kernel_for_cores && hidden_faults::needs_watching(action));
    for (fact, was_asked) in [
        (Fact::Cpuinfo, asked.has_read_cpuinfo),
        (Fact::Cores, knows_the_cores && !action.holds_for_any_core_count),
        (Fact::Features, asked.has_asked_for_features),
    ] {
        if was_asked && execution.placement.is_some() {
            return Err(Error::RunLocallyInstead(format!("has a step that depends on {}", fact.name())));
        }
        if was_asked {
            execution.footprint.insert(fact.path(), Ask::Content);
        }
    }
    Ok(())
}

/// A test's program asks the processor what it can do, which nothing can observe. Most choose their code by its level. A
/// case may be skipped for the lack of any feature at all.
fn add_model_of_test(execution: &mut Execution, action: &Action) {
    let here = *PROCESSOR_MODEL;
    let there = execution.processor.remote_model.unwrap_or(here);
    let has_skipped = execution.cases.iter().any(|case| case.verdict == Verdict::Skipped && case.message != DISABLED);
    let (fact, is_the_same_here) = if has_skipped {
        (Fact::Features, there.features == here.features)
    } else if action.holds_for_any_level {
        return;
    } else {
        (Fact::Level, there.level == here.level)
    };
    execution.footprint.insert(if is_the_same_here { fact } else { Fact::OnAFarm }.path(), Ask::Content);
}
