//! NVIDIA's cards, from the driver's files in `/proc` (`nv-procfs.c` in its kernel module) and from `nvidia-smi`.
//!
//! Unlike AMD's, this driver has libraries that must match its kernel module, so no toolchain can hold them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use super::card::{Access, Card, Vendor};
use super::health::run_with_timeout;

/// Where a sandbox sees the driver's libraries.
const LIBRARIES: &str = "/run/gpu/lib";
/// Where a sandbox sees `nvidia-smi`.
const PROGRAMS: &str = "/run/gpu/bin";

/// Each NVIDIA card, or why it cannot be used.
pub(super) fn cards(root: &Path) -> Vec<Result<Card, String>> {
    let folders = root.join("proc/driver/nvidia/gpus").read_dir().into_iter().flatten().flatten();
    let mut folders: Vec<_> = folders.map(|folder| folder.path()).collect();
    folders.sort();
    // Each card is queried alone, since one broken card makes `nvidia-smi` fail for all that it was asked about.
    std::thread::scope(|scope| {
        let asked: Vec<_> = folders.iter().map(|folder| scope.spawn(move || card(root, folder))).collect();
        asked.into_iter().filter_map(|asked| asked.join().ok()).collect()
    })
}

/// The values of some of the fields that `nvidia-smi --help-query-gpu` lists.
pub(super) fn query(bus: &str, fields: &str) -> Result<Vec<String>, String> {
    let arguments = [format!("--id={bus}"), format!("--query-gpu={fields}"), "--format=csv,noheader".into()];
    let answer = run_with_timeout(Command::new("nvidia-smi").args(arguments))?;
    // For a card that it finds but cannot query, `nvidia-smi` exits with 0 and prints the error in brackets.
    let is_error = |value: &str| value.starts_with('[') && !["[N/A]", "[Not Supported]"].contains(&value);
    match answer.split(',').map(str::trim).find(|value| is_error(value)) {
        Some(error) => Err(format!("nvidia-smi says {error}")),
        None => Ok(answer.splitn(fields.split(',').count(), ',').map(|value| value.trim().to_owned()).collect()),
    }
}

fn card(root: &Path, folder: &Path) -> Result<Card, String> {
    let information = std::fs::read_to_string(folder.join("information")).unwrap_or_default();
    let field = |name| {
        information.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().trim()
    };
    let name = format!("nvidia{}", field("Device Minor"));
    let bus = field("Bus Location");
    let unusable = |why: &str| format!("{name} ({}), which cannot be used: {why}", field("Model"));
    if !root.join("dev").join(&name).exists() && root.join("dev/nvidiactl").exists() {
        return Err(unusable("its device file is missing"));
    }
    let answer = query(bus, "uuid,compute_cap,driver_version,pci.device_id,memory.total,mig.mode.current,name");
    let Ok([uuid, capability, driver, chip, memory, mig, model]) =
        <[_; 7]>::try_from(answer.map_err(|why| unusable(&why))?)
    else {
        return Err(unusable("nvidia-smi gives no full answer"));
    };
    if mig == "Enabled" {
        return Err(unusable("it is split with MIG"));
    }
    let devices = [name.as_str(), "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"].map(|device| format!("dev/{device}"));
    let present = devices.iter().map(String::as_str).chain(["sys"]).filter(|path| root.join(path).exists());
    let mut files: BTreeMap<_, _> = present.map(|path| (Path::new("/").join(path), root.join(path))).collect();
    files.extend(libraries(root, &driver));
    if let Some(program) = on_the_path("nvidia-smi") {
        files.insert(Path::new(PROGRAMS).join("nvidia-smi"), program);
    }
    Ok(Card {
        model,
        architecture: format!("sm_{}", capability.replace('.', "")),
        features: BTreeMap::new(),
        // `nvidia-smi` does not count multiprocessors, but the chip's PCI id fixes their number.
        size: format!("chip {chip} with {memory}"),
        driver,
        vendor: Vendor::Nvidia { bus: bus.to_owned(), uuid },
        // CUDA needs `nvidia-uvm` too, and a sandbox cannot load the module that makes it.
        devices: devices[..3].iter().map(|device| root.join(device)).collect(),
        access: Access {
            files,
            search_paths: [("LD_LIBRARY_PATH", LIBRARIES), ("PATH", PROGRAMS)].into(),
            ..Access::default()
        },
        name,
    })
}

fn on_the_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    std::env::split_paths(&path).find_map(|folder| folder.join(program).canonicalize().ok())
}

/// The driver's libraries, by their path in a sandbox. Each file is named for the driver's version, and is loaded
/// through links with shorter names.
fn libraries(root: &Path, version: &str) -> BTreeMap<PathBuf, PathBuf> {
    let multiarch = format!("usr/lib/{}-linux-gnu", std::env::consts::ARCH);
    let folders =
        ["usr/lib", "usr/lib64", "usr/local/nvidia/lib64", &multiarch, &format!("{multiarch}/nvidia/current")];
    let entries = folders.iter().flat_map(|folder| root.join(folder).read_dir()).flatten().flatten();
    let mut libraries = BTreeMap::new();
    for entry in entries {
        if let Ok(name) = entry.file_name().into_string()
            && (name.starts_with("libcuda") || name.starts_with("libnv"))
            && let Ok(real) = entry.path().canonicalize()
            && real.to_string_lossy().ends_with(&format!(".so.{version}"))
        {
            libraries.insert(Path::new(LIBRARIES).join(name), real);
        }
    }
    libraries
}
