//! What an action can learn of its surroundings other than by a file of its view.
//!
//! A footprint holds such a question as a made-up path, so it is stored, shared and explained like any other.

use std::sync::LazyLock;

use forge_cache::Key;
use forge_sandbox::{CPUINFO, ViewPath, allowed_cores};
use serde::{Deserialize, Serialize};

const FOLDER: &str = "/forge/facts";
/// The lines of `/proc/cpuinfo` that decide what `-march=native` means.
const MODEL_FIELDS: [&str; 8] =
    ["vendor_id", "cpu family", "model", "cache size", "flags", "Features", "CPU implementer", "CPU part"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fact {
    /// The run saw the real order of all times, and not that of a fresh clone.
    RealTimes,
    Cpuinfo,
    Cores,
    /// The processor's model and features, which a program learns from an instruction that no sandbox can observe.
    Features,
}

impl Fact {
    const ALL: [Self; 4] = [Self::RealTimes, Self::Cpuinfo, Self::Cores, Self::Features];

    pub fn name(self) -> &'static str {
        match self {
            Self::RealTimes => "the use of real times",
            Self::Cpuinfo => "the text of cpuinfo",
            Self::Cores => "the number of cores",
            Self::Features => "the processor's model",
        }
    }

    pub fn path(self) -> ViewPath {
        ViewPath::new(FOLDER).join(self.name())
    }

    pub fn at(path: &ViewPath) -> Option<Self> {
        let name = path.under(FOLDER)?;
        Self::ALL.into_iter().find(|fact| name == fact.name())
    }
}

/// A hash of each answer that one machine gives about its processor. The cache lists these beside results.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Processor {
    pub cpuinfo: Key,
    pub cores: Key,
    pub features: Key,
}

pub(crate) static THIS_PROCESSOR: LazyLock<Processor> = LazyLock::new(|| {
    let first_core = CPUINFO.lines().take_while(|line| !line.is_empty());
    let model: String = first_core.filter(|line| MODEL_FIELDS.iter().any(|field| line.starts_with(field))).collect();
    let cores_online = CPUINFO.lines().filter(|line| line.starts_with("processor")).count();
    Processor {
        cpuinfo: Key::of(&*CPUINFO),
        cores: Key::of(&(allowed_cores(), cores_online)),
        features: Key::of(&model),
    }
});
