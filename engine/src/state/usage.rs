//! What an action took when it last ran on this machine. It decides the order of work, and how a sandbox is set up.

use forge_cache::{Batch, Store, Table};
use forge_sandbox::ViewPath;
use serde::{Deserialize, Serialize};

use crate::model::Action;

/// Format 1 is this in postcard, in the index's table of usage, under the action's identity.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Usage {
    pub seconds: f64,
    /// Its peak, in bytes.
    pub memory: u64,
    /// The bytes of its layer.
    pub written: u64,
    /// The suite and the name of each case that failed.
    pub failed: Vec<(String, String)>,
    /// See [`forge_sandbox::Command::large_tools`].
    pub large_tools: Vec<ViewPath>,
}

impl Usage {
    /// An index that is broken gives `None` here, and is reported by the next lookup.
    pub fn load(store: &Store, action: &Action) -> Option<Self> {
        store.index.get(Table::Usage, &action.identity()).ok().flatten()
    }

    pub fn save(&self, action: &Action, batch: &mut Batch) {
        batch.put(Table::Usage, action.identity(), self);
    }
}
