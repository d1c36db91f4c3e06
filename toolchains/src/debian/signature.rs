//! Checks the OpenPGP signature of a Release file, with `gpgv`.

use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use bstr::ByteSlice;
use forge_cache::Store;

use super::repository::Trust;
use crate::settings::USER_SETTINGS;
use crate::{Fault, Result};

/// The numbers of SHA-2 and SHA-3 in RFC 9580, section 9.5.
const STRONG_DIGESTS: [&str; 6] = ["8", "9", "10", "11", "12", "14"];

/// The text that a trusted key has signed, and nothing that stood around it.
pub(super) fn verify(
    store: &Store,
    name: &str,
    trust: &Trust,
    text: &[u8],
    detached: Option<&[u8]>,
) -> Result<Vec<u8>> {
    let scratch = store.scratch()?;
    let write =
        |file: &str, bytes: &[u8]| fs_err::write(scratch.path().join(file), bytes).map(|()| scratch.path().join(file));
    let mut gpgv = Command::new("gpgv");
    gpgv.current_dir(scratch.path()).args(["--homedir", ".", "--status-fd", "1"]);
    for (number, path) in key_files(trust).iter().enumerate() {
        let unreadable = |error: std::io::Error| {
            Fault::Request
                .error(format!("cannot read the key for {name}: {error}"), "a relative path starts at the package")
        };
        gpgv.arg("--keyring")
            .arg(write(&format!("{number}.gpg"), &unarmoured(fs_err::read(path).map_err(unreadable)?))?);
    }
    match detached {
        Some(signature) => gpgv.arg(write("signature", signature)?).arg(write("text", text)?),
        None => gpgv.args(["--output", "text"]).arg(write("signed", text)?),
    };
    let answer = gpgv
        .output()
        .map_err(|error| Fault::Machine.error(format!("cannot run gpgv to check {name}: {error}"), "install gpgv"))?;

    // Its exit status is no guide: Debian signs with several keys, and one is enough.
    let reports =
        |word: &str| answer.stdout.lines().find_map(|line| line.strip_prefix(format!("[GNUPG:] {word} ").as_bytes()));
    if reports("GOODSIG").is_some() && reports("BADSIG").is_none() {
        if !answer.stdout.split_str("[GNUPG:] NEWSIG").any(is_good_and_strong) {
            let hint = "SHA-1 can be forged: ask its owner to sign it with SHA-256";
            return Err(Fault::Content.error(format!("{name} has no good signature: its digest is too weak"), hint));
        }
        return Ok(fs_err::read(scratch.path().join("text"))?);
    }
    Err(match reports("NO_PUBKEY").filter(|_| reports("BADSIG").is_none()) {
        Some(key) => Fault::Content.error(
            format!("{name} is signed by the unknown key {}", key.as_bstr()),
            format!("name the key's file: `[signed-by=FILE]` in `repositories`, or for the suite itself `debian_keyring` or `ubuntu_keyring` under `[mirrors]` in {USER_SETTINGS}"),
        ),
        None => Fault::Content.error(
            format!("{name} has no good signature: {}", answer.stderr.lines().next_back().unwrap_or_default().as_bstr()),
            "the file is damaged or forged, or its key has expired: check the mirror",
        ),
    })
}

/// Whether gpgv's `status` lines for one signature say that it is good, and has a strong digest.
///
/// `--weak-digest SHA1` would also refuse a key whose signature of itself uses SHA-1, as AMD's and NVIDIA's do.
fn is_good_and_strong(status: &[u8]) -> bool {
    let details = status.lines().find_map(|line| line.strip_prefix(b"[GNUPG:] VALIDSIG "));
    // The fields are listed in GnuPG's doc/DETAILS.
    let digest = details.and_then(|details| details.fields().nth(7)).unwrap_or_default();
    status.contains_str("[GNUPG:] GOODSIG ") && STRONG_DIGESTS.iter().any(|number| number.as_bytes() == digest)
}

fn key_files(trust: &Trust) -> Vec<PathBuf> {
    if let Trust::Keys(path) = trust {
        return vec![path.clone()];
    }
    let archives =
        ["debian", "ubuntu"].map(|name| PathBuf::from(format!("/usr/share/keyrings/{name}-archive-keyring.gpg")));
    let added =
        Path::new("/etc/apt/trusted.gpg.d").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    archives.into_iter().chain(added).filter(|path| path.is_file()).collect()
}

/// Vendors publish their keys as text (RFC 9580, section 6.2), which `gpgv` does not read.
fn unarmoured(keys: Vec<u8>) -> Vec<u8> {
    let decode = |block: &[u8]| {
        let lines = block.lines().skip(1).map(<[u8]>::trim_ascii).skip_while(|line| line.contains(&b':'));
        BASE64_STANDARD
            .decode(bstr::concat(lines.take_while(|line| !line.starts_with(b"=") && !line.starts_with(b"-"))))
            .ok()
    };
    let blocks: Vec<_> = keys.split_str("-----BEGIN PGP PUBLIC KEY BLOCK").skip(1).filter_map(decode).collect();
    if blocks.is_empty() { keys } else { blocks.concat() }
}
