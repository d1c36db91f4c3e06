//! One GPU, of any vendor.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::PathBuf;

pub(super) struct Card {
    /// The name of the card's device file, such as `renderD128`.
    pub name: String,
    pub model: String,
    /// Such as `gfx942` or `sm_90`.
    pub architecture: String,
    /// AMD's target features, such as `xnack`. Each is on, off, or `None` if a process may choose.
    pub features: BTreeMap<&'static str, Option<bool>>,
    /// The number of compute units, or a text that determines it.
    pub size: String,
    pub driver: String,
    pub vendor: Vendor,
    /// The device files that the card needs. The first is its own, and the vendor's other cards share the rest.
    pub devices: Vec<PathBuf>,
    pub access: Access,
}

pub(super) enum Vendor {
    Amd {
        /// The card's folder in the topology that the kernel's KFD driver shows in `/sys`.
        node: PathBuf,
        pci_config: PathBuf,
        /// The card's number among those that this machine can open, which is how ROCm counts.
        position: usize,
        /// `GPU-` and the card's unique id.
        uuid: String,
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
    /// The device files among `files`.
    pub devices: BTreeSet<PathBuf>,
    /// The text to show at each of these paths, in place of the machine's.
    pub texts: BTreeMap<PathBuf, String>,
    /// The first number of the version of NVIDIA's driver.
    pub nvidia_driver: Option<u32>,
    /// Environment variables to set.
    pub variables: BTreeMap<&'static str, String>,
    /// A folder to add to the end of each of these variables.
    pub search_paths: BTreeMap<&'static str, &'static str>,
}

impl Card {
    /// All about the card that may change a result, as a text. For a feature that a process may choose, `chosen` gives
    /// the choice, if one is made.
    pub fn identity(&self, chosen: impl Fn(&str) -> Option<bool>) -> String {
        let Self { model, architecture, size, driver, .. } = self;
        let mut features = String::new();
        for (name, fixed) in &self.features {
            if let Some(is_on) = fixed.or(chosen(name)) {
                features += &format!(":{name}{}", if is_on { '+' } else { '-' });
            }
        }
        format!("{architecture}{features}, {model}, {size}, driver {driver}")
    }
}

impl fmt::Display for Card {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name, self.identity(|_| None))
    }
}
