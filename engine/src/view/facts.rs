//! What an action can learn of its surroundings other than by a file of its view.
//!
//! A footprint holds such a question as a made-up path, so it is stored, shared and explained like any other.

use std::sync::LazyLock;

use forge_cache::Key;
use forge_sandbox::{CPUINFO, PROCESSOR_MODEL, ViewPath, allowed_cores};
use serde::{Deserialize, Serialize};

const FOLDER: &str = "/forge/facts";

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fact {
    /// The run saw the real order of all times, and not that of a fresh clone.
    RealTimes,
    Cpuinfo,
    Cores,
    /// The processor's model and features, which a program learns from an instruction that no sandbox can observe.
    Features,
    /// The processor's x86-64 level, by which most programs choose among their versions of a routine.
    Level,
    /// The run was on a farm's worker whose processor is unlike this machine's. It holds while the action would go there.
    OnAFarm,
    /// A process of the run has opened the device that it was lent.
    OpenedDevice,
    /// Whether the machine has a GPU. See `exec/device_query.rs`.
    Devices,
}

impl Fact {
    const ALL: [Self; 8] = [
        Self::RealTimes,
        Self::Cpuinfo,
        Self::Cores,
        Self::Features,
        Self::Level,
        Self::OnAFarm,
        Self::OpenedDevice,
        Self::Devices,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::RealTimes => "the use of real times",
            Self::Cpuinfo => "the text of cpuinfo",
            Self::Cores => "the number of cores",
            Self::Features => "the processor's model",
            Self::Level => "the processor's x86-64 level",
            Self::OnAFarm => "the use of a farm",
            Self::OpenedDevice => "the use of the device",
            Self::Devices => "the presence of a GPU",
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
    pub level: u8,
}

pub(crate) static THIS_PROCESSOR: LazyLock<Processor> = LazyLock::new(|| {
    let cores_online = CPUINFO.lines().filter(|line| line.starts_with("processor")).count();
    Processor {
        cpuinfo: Key::of(&*CPUINFO),
        cores: Key::of(&(allowed_cores(), cores_online)),
        features: PROCESSOR_MODEL.features,
        level: PROCESSOR_MODEL.level,
    }
});
