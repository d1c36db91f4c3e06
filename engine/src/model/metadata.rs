//! Facts about a run that are in no key: where it happened, what it took, and what ties it to other runs.

use forge_cache::{Digest, Key};
use forge_sandbox::Observer;
use serde::{Deserialize, Serialize};

/// What ties a finished action to other actions and to its earlier runs. A checkout's history stores it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ActionMetadata {
    /// See [`crate::Action::identity`].
    pub identity: Key,
    /// The [`crate::ExecutionRecord`] of the run that gave the result, here or elsewhere.
    pub record: Option<Digest>,
    /// If it ran: a short hash of each path that it wrote, and of each content. `forge explain` finds the action that
    /// caused a change by looking for [`crate::Change::clues`] here.
    pub wrote: Vec<u64>,
    /// If it ran on a device: that device's identity.
    pub device: Option<String>,
    /// If it ran: what recorded its footprint.
    pub observer: Option<Observer>,
    /// If it ran on a farm: where.
    pub placement: Option<Placement>,
    pub is_cacheable: bool,
    /// For a hit: how long the run took that made the result.
    pub seconds_saved: f64,
    /// The id of the last action to run among those that this one had to wait for.
    pub after: Option<usize>,
}

impl ActionMetadata {
    pub(crate) fn new(identity: Key, is_cacheable: bool) -> Self {
        Self {
            identity,
            record: None,
            wrote: Vec::new(),
            device: None,
            observer: None,
            placement: None,
            is_cacheable,
            seconds_saved: 0.0,
            after: None,
        }
    }
}

/// Where on a farm an action ran.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Placement {
    /// The worker of its last command.
    pub worker: String,
    pub queued_seconds: f64,
}

/// Where a result was made. It is stored beside the result.
///
/// It is only what the maker said of itself, so whoever shows it must treat it as a stranger's text.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    pub host: String,
    pub commit: Option<String>,
    /// The address of the CI job.
    pub link: Option<String>,
    /// The identity of the device that the action ran on.
    pub device: Option<String>,
}

/// The memory that an action took while it ran, in bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MemoryUse {
    /// That of its largest process, or of all together if it was sampled.
    pub peak: u64,
    /// If it was sampled: seconds from its start, and the memory of all its processes together.
    pub samples: Vec<(f64, u64)>,
}
