//! AMD's cards, from the topology that the kernel's KFD driver shows in `/sys`.
//!
//! The names and numbers are those of `drivers/gpu/drm/amd/amdkfd/kfd_topology.c` and `kfd_sysfs.h` in Linux.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use super::card::{Access, Card, Vendor};

const HSA_CAP_SRAM_EDCSUPPORTED: u64 = 0x0400_0000;

/// `KFD_SUPPORT_XNACK_PER_PROCESS`.
const XNACK_PER_PROCESS: [&str; 5] = ["gfx90a", "gfx940", "gfx941", "gfx942", "gfx950"];

fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// Nothing for a processor, or for a card that a container may not use: reading that is refused.
pub(super) fn properties(node: &Path) -> Option<HashMap<String, u64>> {
    let text = read(node.join("properties"))?;
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    let properties: HashMap<_, _> =
        pairs.filter_map(|(name, value)| Some((name.to_owned(), value.parse().ok()?))).collect();
    (*properties.get("simd_count")? > 0).then_some(properties)
}

pub(super) fn cards(root: &Path) -> Vec<Result<Card, String>> {
    let nodes = root.join("sys/class/kfd/kfd/topology/nodes").read_dir().into_iter().flatten().flatten();
    let nodes: BTreeMap<u32, _> =
        nodes.filter_map(|node| Some((node.file_name().to_str()?.parse().ok()?, node.path()))).collect();
    let mut cards: Vec<Result<Card, String>> = Vec::new();
    for node in nodes.values() {
        let position = cards.iter().flatten().count();
        cards.extend(properties(node).map(|properties| card(root, node, &properties, position)));
    }
    cards
}

fn card(root: &Path, node: &Path, properties: &HashMap<String, u64>, position: usize) -> Result<Card, String> {
    let property = |name: &str| properties.get(name).copied().unwrap_or(0);
    let (name, version) = (format!("renderD{}", property("drm_render_minor")), property("gfx_target_version"));
    if version == 0 {
        return Err(format!("{name}, whose architecture only Linux 5.15 and later tell"));
    }
    let architecture = format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100);
    let devices = [format!("dev/dri/{name}"), "dev/kfd".to_owned()];
    if let Some(missing) = devices.iter().find(|device| !root.join(device).exists()) {
        return Err(format!("a {architecture} without its /{missing}"));
    }
    let (pci, module) = (root.join("sys/class/drm").join(&name).join("device"), root.join("sys/module/amdgpu"));
    let noretry = read(module.join("parameters/noretry")).unwrap_or_default();
    let xnack = (!XNACK_PER_PROCESS.contains(&architecture.as_str())).then_some(noretry == "0");
    let sramecc = Some(property("capability") & HSA_CAP_SRAM_EDCSUPPORTED != 0);
    // Only AMD's own build of the driver has a version. Otherwise it is the kernel's.
    let driver =
        read(module.join("version")).or_else(|| read(root.join("proc/sys/kernel/osrelease"))).unwrap_or_default();
    let files =
        devices.iter().map(String::as_str).chain(["sys"]).map(|path| (Path::new("/").join(path), root.join(path)));
    Ok(Card {
        model: format!(
            "{} [{:04x}]",
            read(pci.join("product_name")).as_deref().unwrap_or("AMD"),
            property("device_id")
        ),
        architecture,
        features: [("sramecc", sramecc), ("xnack", xnack)].into(),
        size: format!("{} compute units", property("simd_count") / property("simd_per_cu").max(1)),
        // `noretry` decides xnack for a process that does not choose.
        driver: format!("{driver} firmware {} noretry {noretry}", property("fw_version")),
        vendor: Vendor::Amd { node: node.to_owned(), pci_config: pci.join("config"), position },
        access: Access { files: files.collect(), ..Access::default() },
        devices: devices.iter().map(|device| root.join(device)).collect(),
        name,
    })
}
