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

/// Where a CUDA toolkit has the driver's libraries of its own time, for use with an older kernel module.
pub const COMPAT_FOLDER: &str = "/usr/local/cuda/compat";
/// The version of every driver starts with at least this number, and that of a library's own interface is far below it.
const OLDEST_DRIVER: u32 = 100;

/// Where a card is, and the number of its device file.
struct Address {
    bus: String,
    minor: String,
}

/// Each NVIDIA card, or why it cannot be used.
pub(super) fn cards(root: &Path) -> Vec<Result<Card, String>> {
    let mut addresses = addresses_in_proc(root);
    // Some containers hide that folder.
    if addresses.is_empty() && root.join("dev/nvidiactl").exists() {
        match run_with_timeout(Command::new("nvidia-smi").arg("--query")) {
            Ok(report) => addresses = addresses_in_report(&report),
            Err(why) => return vec![Err(format!("NVIDIA's driver, but {why}"))],
        }
    }
    addresses.sort_by(|a, b| a.bus.cmp(&b.bus));
    // After a boot, CUDA's first user has this program load the module that makes the file. A sandbox cannot.
    if !addresses.is_empty() && !root.join("dev/nvidia-uvm").exists() {
        run_with_timeout(Command::new("nvidia-modprobe").args(["-u", "-c=0"])).ok();
    }
    // Each card is queried alone, since one broken card makes `nvidia-smi` fail for all that it was asked about.
    std::thread::scope(|scope| {
        let asked: Vec<_> = addresses.iter().map(|address| scope.spawn(move || card(root, address))).collect();
        asked.into_iter().filter_map(|asked| asked.join().ok()).collect()
    })
}

/// The values of the lines of `text` that have the form `name : value`.
fn values_of<'a>(text: &'a str, name: &'a str) -> impl Iterator<Item = String> {
    let fields = text.lines().filter_map(|line| line.split_once(':'));
    fields.filter(move |(own, _)| own.trim() == name).map(|(_, value)| value.trim().to_owned())
}

fn addresses_in_proc(root: &Path) -> Vec<Address> {
    let mut addresses = Vec::new();
    for folder in root.join("proc/driver/nvidia/gpus").read_dir().into_iter().flatten().flatten() {
        let information = std::fs::read_to_string(folder.path().join("information")).unwrap_or_default();
        let both = values_of(&information, "Bus Location").zip(values_of(&information, "Device Minor"));
        addresses.extend(both.map(|(bus, minor)| Address { bus, minor }));
    }
    addresses
}

/// `report` is what `nvidia-smi --query` prints. `--query-gpu` has no field for the minor number.
fn addresses_in_report(report: &str) -> Vec<Address> {
    let both = values_of(report, "Bus Id").zip(values_of(report, "Minor Number"));
    both.map(|(bus, minor)| Address { bus, minor }).collect()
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

fn card(root: &Path, Address { bus, minor }: &Address) -> Result<Card, String> {
    let name = format!("nvidia{minor}");
    let unusable = |why: &str| format!("{name}, which cannot be used: {why}");
    let answer = query(bus, "uuid,compute_cap,driver_version,pci.device_id,memory.total,mig.mode.current,name");
    let Ok([uuid, capability, driver, chip, memory, mig, model]) =
        <[_; 7]>::try_from(answer.map_err(|why| unusable(&why))?)
    else {
        return Err(unusable("nvidia-smi gives no full answer"));
    };
    if mig == "Enabled" {
        return Err(unusable("it is split with MIG"));
    }
    // This comes after the query, since `nvidia-smi` makes a missing device file where it may.
    if !root.join("dev").join(&name).exists() {
        return Err(unusable("its device file is missing"));
    }
    if !root.join("dev/nvidia-uvm").exists() {
        return Err(unusable("/dev/nvidia-uvm is missing: run `nvidia-modprobe -u -c=0` as root"));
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
        vendor: Vendor::Nvidia { bus: bus.to_owned(), uuid },
        devices: devices[..3].iter().map(|device| root.join(device)).collect(),
        access: Access {
            files,
            devices: devices[..3].iter().map(|device| Path::new("/").join(device)).collect(),
            nvidia_driver: major_version(&driver),
            search_paths: [("LD_LIBRARY_PATH", LIBRARIES), ("PATH", PROGRAMS)].into(),
            ..Access::default()
        },
        driver,
        name,
    })
}

fn on_the_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin".into());
    std::env::split_paths(&path).find_map(|folder| folder.join(program).canonicalize().ok())
}

/// The driver's libraries, by their path in a sandbox. Most are named for the driver's version, and are loaded
/// through links with shorter names. A few, such as `libnvidia-nvvm70.so.4`, have a version of their own.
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
            && let Some((_, own)) = real.to_string_lossy().rsplit_once(".so.")
            && (own == version || (name.starts_with("libnvidia-") && major_version(own) < Some(OLDEST_DRIVER)))
        {
            libraries.insert(Path::new(LIBRARIES).join(name), real);
        }
    }
    libraries
}

fn major_version(version: &str) -> Option<u32> {
    version.split('.').next()?.parse().ok()
}

/// Whether a file in [`COMPAT_FOLDER`] shows that its libraries must come before those of a driver with this major version.
///
/// It follows the hook `enable-cuda-compat` of NVIDIA's container toolkit.
pub fn is_newer_driver(file_name: &str, driver: u32) -> bool {
    file_name.strip_prefix("libcuda.so.").and_then(major_version) > Some(driver)
}
