//! Decides whether a result may be [kept](crate::KeptResults) for the next build.

use std::sync::Arc;

use forge_cache::EntryId;
use forge_sandbox::{Ask, ViewPath};

use crate::action_cache::Chunk;
use crate::model::{Action, Sources};
use crate::view::{ActionView, Fact, is_about_git};

/// What it takes to keep a result, beside the result and its footprint.
pub(crate) struct Keepable {
    pub entry: EntryId,
    /// Where the action's explicit inputs lead.
    pub inputs: Vec<ViewPath>,
}

impl Keepable {
    /// `None` unless the result's key follows from the view's layers and from the files that its footprint names. The order
    /// of times, Git's answers and the facts about the machine can change while those stay the same.
    pub(super) fn of(action: &Action, view: &ActionView, footprint: &[Arc<Chunk>], entry: EntryId) -> Option<Self> {
        let is_plain = !action.runs_any_tool
            && matches!(action.sources, Sources::Workspace)
            && action.secrets.is_empty()
            && action.resources.device.is_none();
        if !is_plain {
            return None;
        }
        for question in footprint.iter().flat_map(|chunk| &chunk.questions) {
            let is_made_up = question.path.under_forge().is_some()
                && (Fact::at(&question.path).is_some() || is_about_git(&question.path));
            if is_made_up || question.ask == Ask::Everything {
                return None;
            }
        }
        let inputs = action.inputs.iter().map(|input| view.resolve(input).ok().flatten()).collect::<Option<_>>()?;
        Some(Self { entry, inputs })
    }
}
