//! AMD's cards, from the topology that the kernel's KFD driver shows in `/sys`.
//!
//! The names and numbers are those of `drivers/gpu/drm/amd/amdkfd/kfd_topology.c` and `kfd_sysfs.h` in Linux.
//!
//! A card has two features that code is compiled for: `sramecc` (error-correcting memory) and `xnack` (retrying a
//! memory access after a page fault). The driver's parameter `noretry` is the opposite of `xnack`.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};

use super::card::{Access, Card, Vendor};

const HSA_CAP_SRAM_EDCSUPPORTED: u64 = 0x0400_0000;

/// The architectures on which each process may choose xnack: the kernel's `KFD_SUPPORT_XNACK_PER_PROCESS`.
const XNACK_PER_PROCESS: [&str; 5] = ["gfx90a", "gfx940", "gfx941", "gfx942", "gfx950"];
/// The versions that can have xnack. The kernel ignores older cards when it decides on xnack, and refuses it if the
/// machine has a later one.
const XNACK_VERSIONS: std::ops::Range<u64> = 90_000..100_000;

/// A card, or one partition of it.
struct Node {
    path: PathBuf,
    properties: HashMap<String, u64>,
}

impl Node {
    fn property(&self, name: &str) -> u64 {
        self.properties.get(name).copied().unwrap_or(0)
    }

    fn name(&self) -> String {
        format!("renderD{}", self.property("drm_render_minor"))
    }

    fn version(&self) -> u64 {
        self.property("gfx_target_version")
    }

    fn architecture(&self) -> String {
        let version = self.version();
        format!("gfx{}{:x}{:x}", version / 10_000, version / 100 % 100, version % 100)
    }

    fn device(&self, root: &Path) -> PathBuf {
        root.join("sys/class/drm").join(self.name()).join("device")
    }

    /// The card's PCI slot. It is the same for all partitions of a card, whose numbers stand in the place of the PCI
    /// function.
    fn slot(&self) -> (u64, u64) {
        (self.property("domain"), self.property("location_id") & 0xfff8)
    }

    /// Whether xnack would be on if this were the only card, or `None` if a process may choose. The default of
    /// `noretry` differs between kernels, so only 0 counts as retry.
    fn xnack_if_alone(&self, noretry: &str) -> Option<bool> {
        if XNACK_PER_PROCESS.contains(&self.architecture().as_str()) {
            return None;
        }
        Some(XNACK_VERSIONS.contains(&self.version()) && noretry == "0")
    }
}

/// The trimmed text of a file. `None` if it is empty or cannot be read.
fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(std::fs::read_to_string(path).ok()?.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The properties of a node of the topology. `None` for a CPU, and for a card that a container may not use, whose file
/// cannot be read.
pub(super) fn properties(node: &Path) -> Option<HashMap<String, u64>> {
    let text = read(node.join("properties"))?;
    let pairs = text.lines().filter_map(|line| line.split_once(' '));
    let properties: HashMap<_, _> =
        pairs.filter_map(|(name, value)| Some((name.to_owned(), value.parse().ok()?))).collect();
    (*properties.get("simd_count")? > 0).then_some(properties)
}

/// The nodes of the cards that this process may use, in the order in which ROCm counts them.
fn nodes(root: &Path) -> Vec<Node> {
    let nodes = root.join("sys/class/kfd/kfd/topology/nodes").read_dir().into_iter().flatten().flatten();
    let nodes: BTreeMap<u32, _> =
        nodes.filter_map(|node| Some((node.file_name().to_str()?.parse().ok()?, node.path()))).collect();
    nodes.into_values().filter_map(|path| Some(Node { properties: properties(&path)?, path })).collect()
}

/// The properties of each card but the `leased` ones, with no architecture, by their paths in a sandbox.
///
/// `rocm_agent_enumerator` reads the whole topology, and passes over such a node. ROCm's runtime needs the rest of the text.
pub(super) fn without_other_cards(root: &Path, leased: &[&Card]) -> BTreeMap<PathBuf, String> {
    let mut texts = BTreeMap::new();
    for node in nodes(root).iter().filter(|node| leased.iter().all(|card| card.name != node.name())) {
        let file = node.path.join("properties");
        // `/sys/class/kfd/kfd` is a link, and nothing is mounted through one.
        if let (Ok(file), Ok(root), Some(text)) = (file.canonicalize(), root.canonicalize(), read(&file))
            && let Ok(inside) = file.strip_prefix(root)
        {
            let text = text.replace(&format!("gfx_target_version {}", node.version()), "gfx_target_version 0");
            texts.insert(Path::new("/").join(inside), text + "\n");
        }
    }
    texts
}

/// Each AMD card, or why it cannot be used.
pub(super) fn cards(root: &Path) -> Vec<Result<Card, String>> {
    let nodes = nodes(root);
    let mut cards: Vec<Result<Card, String>> = Vec::new();
    for node in &nodes {
        cards.push(card(root, node, &nodes, cards.iter().flatten().count()));
    }
    cards
}

/// Whether xnack is on for `node`, or `None` if a process may choose. One card that cannot have it turns it off for
/// all: `kfd_process_xnack_mode` asks every card that a process may use, even one whose device file it does not see.
fn xnack_of(node: &Node, all: &[Node], noretry: &str) -> Option<bool> {
    let blocks = |other: &Node| other.version() >= XNACK_VERSIONS.start && other.xnack_if_alone(noretry) == Some(false);
    if all.iter().any(blocks) { Some(false) } else { node.xnack_if_alone(noretry) }
}

/// Looks at every partition of the card, since only the first is the PCI device, which has the name.
fn product_name(root: &Path, node: &Node, all: &[Node]) -> Option<String> {
    let mut partitions = [node].into_iter().chain(all.iter().filter(|other| other.slot() == node.slot()));
    partitions.find_map(|partition| read(partition.device(root).join("product_name")))
}

fn card(root: &Path, node: &Node, all: &[Node], position: usize) -> Result<Card, String> {
    let name = node.name();
    let architecture = node.architecture();
    if node.version() == 0 {
        return Err(format!("{name}, whose architecture only Linux 5.15 and later tell"));
    }
    let devices = [format!("dev/dri/{name}"), "dev/kfd".to_owned()];
    if let Some(missing) = devices.iter().find(|device| !root.join(device).exists()) {
        return Err(format!("a {architecture} without its /{missing}"));
    }
    let module = root.join("sys/module/amdgpu");
    let noretry = read(module.join("parameters/noretry")).unwrap_or_default();
    let xnack = xnack_of(node, all, &noretry);
    let product = product_name(root, node, all);
    let sramecc = Some(node.property("capability") & HSA_CAP_SRAM_EDCSUPPORTED != 0);
    // Only AMD's own build of the driver has a version. Otherwise it is the kernel's.
    let driver =
        read(module.join("version")).or_else(|| read(root.join("proc/sys/kernel/osrelease"))).unwrap_or_default();
    let files =
        devices.iter().map(String::as_str).chain(["sys"]).map(|path| (Path::new("/").join(path), root.join(path)));
    Ok(Card {
        model: format!("{} [{:04x}]", product.as_deref().unwrap_or("AMD"), node.property("device_id")),
        architecture,
        features: [("sramecc", sramecc), ("xnack", xnack)].into(),
        size: format!("{} compute units", node.property("simd_count") / node.property("simd_per_cu").max(1)),
        // `noretry` decides xnack for a process that does not choose.
        driver: format!("{driver} firmware {} noretry {noretry}", node.property("fw_version")),
        vendor: Vendor::Amd {
            node: node.path.clone(),
            pci_config: node.device(root).join("config"),
            position,
            uuid: format!("GPU-{:016x}", node.property("unique_id")),
        },
        access: Access {
            files: files.collect(),
            devices: devices.iter().map(|device| Path::new("/").join(device)).collect(),
            ..Access::default()
        },
        devices: devices.iter().map(|device| root.join(device)).collect(),
        name,
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Need;

    /// Each node is a version, more properties, and the name of the product.
    fn machine(noretry: &str, nodes: &[(u32, &str, &str)]) -> Vec<Card> {
        let root = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
        };
        write("dev/kfd", "");
        write("sys/module/amdgpu/parameters/noretry", noretry);
        for (minor, (version, more, product)) in (128..).zip(nodes) {
            let properties = format!("simd_count 4\ngfx_target_version {version}\ndrm_render_minor {minor}\n{more}");
            write(&format!("sys/class/kfd/kfd/topology/nodes/{minor}/properties"), &properties);
            write(&format!("sys/class/drm/renderD{minor}/device/product_name"), product);
            write(&format!("dev/dri/renderD{minor}"), "");
        }
        cards(root.path()).into_iter().map(Result::unwrap).collect()
    }

    #[test]
    fn one_card_that_cannot_have_xnack_turns_it_off_for_all() {
        let gfx803 = 80_003;
        let gfx906 = 90_006;
        let gfx942 = 90_402;
        let gfx1030 = 100_300;
        let on = Some(true);
        let off = Some(false);
        let free = None;
        for (noretry, versions, expected) in [
            ("-1", [gfx942, gfx942], [free, free]),
            ("-1", [gfx942, gfx1030], [off, off]),
            ("0", [gfx1030, gfx942], [off, off]),
            ("0", [gfx906, gfx1030], [off, off]),
            ("-1", [gfx942, gfx906], [off, off]),
            ("1", [gfx942, gfx906], [off, off]),
            ("0", [gfx942, gfx906], [free, on]),
            ("-1", [gfx942, gfx803], [free, off]),
        ] {
            let cards = machine(noretry, &versions.map(|version| (version, "", "")));
            assert_eq!([0, 1].map(|it| cards[it].features["xnack"]), expected, "{noretry} {versions:?}");
        }
    }

    #[test]
    fn a_card_that_is_said_to_have_xnack_off_runs_with_it_off() {
        let cards = machine("-1", &[(90_012, "", "")]);
        let need = Need::new(&[], 1.0).unwrap();
        assert!(need.identity_on(&cards[0]).unwrap().contains("gfx90c:sramecc-:xnack-"));
        assert_eq!(need.access_to(&[&cards[0]]).variables["HSA_XNACK"], "0");
    }

    #[test]
    fn the_partitions_of_a_card_have_its_name_and_other_cards_do_not() {
        let nodes = [
            (90_402, "domain 0\nlocation_id 1280", "MI300X"),
            (90_402, "domain 0\nlocation_id 1287", ""),
            (90_402, "domain 1\nlocation_id 1281", ""),
            (90_402, "domain 0\nlocation_id 1288", ""),
        ];
        let models: Vec<_> = machine("-1", &nodes).into_iter().map(|card| card.model).collect();
        assert_eq!(models, ["MI300X [0000]", "MI300X [0000]", "AMD [0000]", "AMD [0000]"]);
    }
}
