//! One GPU, whoever made it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

pub(super) struct Card {
    /// That of its device file, such as `renderD128`.
    pub name: String,
    pub model: String,
    /// `gfx942`, `sm_90`.
    pub architecture: String,
    /// Each is on, off, or `None` if a process may choose.
    pub features: BTreeMap<&'static str, Option<bool>>,
    /// How many compute units it has, or what stands for that.
    pub size: String,
    pub driver: String,
    pub vendor: Vendor,
    /// The first is its own, and the others are shared with the vendor's other cards.
    pub devices: Vec<PathBuf>,
    pub access: Access,
}

pub(super) enum Vendor {
    Amd {
        /// Its folder in the KFD topology.
        node: PathBuf,
        pci_config: PathBuf,
        /// Among the cards that this machine can open, which is how ROCm counts.
        position: usize,
    },
    Nvidia {
        bus: String,
        uuid: String,
    },
}

/// What a sandbox needs for a command to use some cards.
#[derive(Clone, Default)]
pub struct Access {
    /// The machine's file or folder for each path in the sandbox.
    pub files: BTreeMap<PathBuf, PathBuf>,
    pub variables: BTreeMap<&'static str, String>,
    /// A folder to add to the end of each of these variables.
    pub search_paths: BTreeMap<&'static str, &'static str>,
}

impl Card {
    /// `chosen` gives the state of a feature that a process may choose, if it does.
    pub fn identity(&self, chosen: impl Fn(&str) -> Option<bool>) -> String {
        let Self { model, architecture, size, driver, .. } = self;
        let state = |(name, fixed): (&&str, &Option<bool>)| {
            Some(format!(":{name}{}", if fixed.or(chosen(name))? { '+' } else { '-' }))
        };
        let features: String = self.features.iter().filter_map(state).collect();
        format!("{architecture}{features}, {model}, {size}, driver {driver}")
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.identity(|_| None))
    }
}
