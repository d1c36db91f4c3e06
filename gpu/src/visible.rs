//! The variables by which a scheduler such as Slurm tells a job which cards are its own.
//!
//! Their rules are those of CUDA's programming guide, and of ROCm's `amd_filter_device.cpp` and `rocdevice.cpp`.

use super::card::{Card, Vendor};

pub(super) const VARIABLES: [&str; 4] = [ROCR, HIP, CUDA, OPENCL];
const ROCR: &str = "ROCR_VISIBLE_DEVICES";
const HIP: &str = "HIP_VISIBLE_DEVICES";
const CUDA: &str = "CUDA_VISIBLE_DEVICES";
const OPENCL: &str = "GPU_DEVICE_ORDINAL";

/// Keeps those of one vendor's `cards` that the caller's variables allow. Gives a description of each other one.
pub(super) fn keep_the_callers(cards: &mut Vec<Card>) -> Vec<String> {
    let value_of = |name: &str| Some(std::env::var_os(name)?.to_string_lossy().into_owned());
    let mut others = Vec::new();
    // HIP counts among the cards that ROCm's runtime has left, and takes CUDA's variable if it lacks its own.
    let variables = match cards.first().map(|card| &card.vendor) {
        Some(Vendor::Amd { .. }) => [Some(ROCR), [HIP, CUDA, OPENCL].into_iter().find(|name| value_of(name).is_some())],
        _ => [Some(CUDA), None],
    };
    for name in variables.into_iter().flatten() {
        let Some(list) = value_of(name) else { continue };
        let mut left = Vec::from_iter(std::mem::take(cards).into_iter().map(Some));
        // A list ends at its first entry that names no card.
        for entry in list.split(',').map(str::trim) {
            let is_named = |card: &Option<Card>| card.as_ref().is_some_and(|card| has_uuid(card, entry));
            let position = entry.parse().ok().or_else(|| left.iter().position(is_named));
            let Some(card) = position.and_then(|position| left.get_mut(position)?.take()) else { break };
            cards.push(card);
        }
        for card in left.into_iter().flatten() {
            others.push(format!("{} ({}), which {name}={list:?} leaves out", card.name, card.architecture));
        }
    }
    others
}

/// A UUID may be cut short.
fn has_uuid(card: &Card, start: &str) -> bool {
    let (Vendor::Amd { uuid, .. } | Vendor::Nvidia { uuid, .. }) = &card.vendor;
    start.len() > "GPU-".len() && uuid.to_lowercase().starts_with(&start.to_lowercase())
}
