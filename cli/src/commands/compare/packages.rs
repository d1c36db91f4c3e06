//! Compares two archives or packages by what is in them. `cmake -E tar` reads every format that CPack writes on Linux.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use bstr::{BString, ByteSlice};
use forge_engine::Problem;

use super::difference::Topic;
use super::files::{Comparer, Listing};

const ENDINGS: [&str; 10] = [".deb", ".ddeb", ".rpm", ".tar", ".tgz", ".zip", ".7z", ".jar", ".whl", ".nupkg"];
/// The last line of the script of CPack's `STGZ`, after which comes a `.tar.gz`.
const END_OF_SCRIPT: &str = "#      Start of TAR.GZ file\n";
const START_OF_GZIP: &[u8] = b"\x1f\x8b\x08";

pub fn is_a_package(path: &Path) -> io::Result<bool> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let is_a_compressed_tar = Path::new(path.file_stem().unwrap_or_default()).extension().is_some_and(|it| it == "tar")
        && [".gz", ".xz", ".zst", ".bz2", ".lzma", ".Z"].iter().any(|ending| name.ends_with(ending));
    Ok(is_a_compressed_tar || ENDINGS.iter().any(|ending| name.ends_with(ending)) || self_extracting(path)?.is_some())
}

/// The script and the archive of a self-extracting package.
fn self_extracting(path: &Path) -> io::Result<Option<(Vec<u8>, Vec<u8>)>> {
    if path.extension().is_none_or(|extension| extension != "sh") {
        return Ok(None);
    }
    let mut script = fs_err::read(path)?;
    let start = script.find(END_OF_SCRIPT).and_then(|end| Some(end + script[end..].find(START_OF_GZIP)?));
    let Some(start) = start else { return Ok(None) };
    let archive = script.split_off(start);
    Ok(Some((script, archive)))
}

pub fn compare(comparer: &mut Comparer<'_>, subject: &str, plain: &Path, forge: &Path) -> Result<(), Problem> {
    // The archives that a project only copies, such as the data of its tests, need not be sound.
    if fs_err::read(plain)? == fs_err::read(forge)? {
        return Ok(());
    }
    let unpacked = comparer.result.folder.join("unpacked");
    fs_err::create_dir_all(&unpacked)?;
    let folder = tempfile::Builder::new().prefix("").disable_cleanup(true).tempdir_in(unpacked)?;
    let plain = unpack(comparer, plain, &folder.path().join("plain"));
    let forge = unpack(comparer, forge, &folder.path().join("forge"));
    match (plain, forge) {
        (Ok(plain), Ok(forge)) => {
            let plain = plain.normalised(&comparer.plain.places);
            comparer.compare(Topic::Installed, &format!("{subject}!"), &plain, &forge)
        }
        (plain, forge) => {
            let [plain, forge] =
                [plain, forge].map(|side| side.map_or_else(|problem| problem.message, |_| "sound".into()));
            comparer.differences.add(
                Topic::Installed,
                subject,
                "other bytes, which cannot be unpacked",
                &plain,
                &forge,
            );
            Ok(())
        }
    }
}

fn unpack(comparer: &Comparer<'_>, package: &Path, folder: &Path) -> Result<Listing, Problem> {
    fs_err::create_dir(folder)?;
    if let Some((script, archive)) = self_extracting(package)? {
        fs_err::write(folder.join("script"), script)?;
        fs_err::write(folder.join("data.tar.gz"), archive)?;
        return Ok(Listing::of(folder)?);
    }
    let tar = |flags: &str| {
        let mut cmake = comparer.plain.tool("CMAKE_COMMAND", &comparer.result.project.setting)?;
        cmake.args(["-E", "tar", flags]).arg(package).current_dir(folder).env("LC_ALL", "C.UTF-8");
        comparer.plain.output_of(&mut cmake)
    };
    tar("xf")?;
    if package.file_name().is_some_and(|name| name.to_string_lossy().starts_with("control.tar")) {
        drop_what_follows_from_bytes(folder)?;
    }
    let modes = stored_modes(&tar("tf")?, &tar("tvf")?);
    let mut listing = Listing::of(folder)?;
    for (name, file) in &mut listing.0 {
        if let Some(mode) = modes.get(name) {
            file.mode = *mode;
        }
    }
    Ok(listing)
}

/// The mode of each member, from a short and a long listing. Unpacking loses what the umask covers, and setuid.
fn stored_modes(names: &[u8], details: &[u8]) -> BTreeMap<BString, u32> {
    let mut modes = BTreeMap::new();
    for (name, line) in names.lines().zip(details.lines()) {
        let mut mode = 0;
        // A line starts as in `ls -l`, with text such as `-rwsr-xr-x`.
        for (position, letter) in line.iter().skip(1).take(9).enumerate() {
            if letter.is_ascii_lowercase() {
                mode |= 0o400 >> position;
            }
            if b"sStT".contains(letter) {
                mode |= 0o4000 >> (position / 3);
            }
        }
        let name = name.strip_prefix(b"./").unwrap_or(name);
        modes.insert(name.strip_suffix(b"/").unwrap_or(name).into(), mode);
    }
    modes
}

/// A `.deb` lists the hashes and the size of its files, which hold the paths of the folders that they were built in.
fn drop_what_follows_from_bytes(control: &Path) -> io::Result<()> {
    if let Ok(sums) = fs_err::read(control.join("md5sums")) {
        let mut names =
            Vec::from_iter(sums.lines_with_terminator().filter_map(|line| Some(line.split_once_str("  ")?.1)));
        names.sort_unstable();
        fs_err::write(control.join("md5sums"), names.concat())?;
    }
    if let Ok(fields) = fs_err::read(control.join("control")) {
        let others =
            Vec::from_iter(fields.lines_with_terminator().filter(|line| !line.starts_with(b"Installed-Size:")));
        fs_err::write(control.join("control"), others.concat())?;
    }
    Ok(())
}
