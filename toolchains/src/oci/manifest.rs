//! The JSON that describes an image.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::download::sha256_of;
use crate::source::{is_hex, this_architecture};
use crate::{Error, Fault, Result};

const DEEPEST_INDEX: usize = 8;

/// An index has `manifests`, and an image has the rest.
#[derive(Deserialize)]
pub(super) struct Manifest {
    #[serde(default)]
    manifests: Vec<Descriptor>,
    pub config: Option<Descriptor>,
    #[serde(default)]
    pub layers: Vec<Descriptor>,
}

#[derive(Default, Deserialize)]
pub(super) struct Descriptor {
    digest: String,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
}

#[derive(Deserialize)]
pub(super) struct Config {
    architecture: Option<String>,
    config: Option<Process>,
}

#[derive(Deserialize)]
struct Process {
    #[serde(rename = "Env")]
    variables: Option<Vec<String>>,
}

pub(super) fn malformed(image: &str, why: impl std::fmt::Display) -> Error {
    Fault::Content.error(
        format!("{image} is no image that forge can use: {why}"),
        "`image` is a name in a registry, an OCI layout, or a file from `docker save`",
    )
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8], image: &str) -> Result<T> {
    serde_json::from_slice(json).map_err(|error| malformed(image, error))
}

impl Descriptor {
    pub fn sha256(&self, image: &str) -> Result<&str> {
        let sha256 = self.digest.strip_prefix("sha256:").filter(|hash| is_hex(hash, 64));
        sha256.ok_or_else(|| malformed(image, format!("`{}` is no SHA-256 digest", self.digest)))
    }
}

impl Config {
    pub fn parse(json: &[u8], image: &str) -> Result<Self> {
        let config: Self = parse(json, image)?;
        match config.architecture.as_ref().filter(|its| **its != this_architecture()) {
            Some(other) => {
                Err(malformed(image, format!("it is for {other}, and this machine is {}", this_architecture())))
            }
            None => Ok(config),
        }
    }

    /// Less those that every action has for itself.
    pub fn environment(self) -> BTreeMap<String, String> {
        let variables = self.config.and_then(|process| process.variables).unwrap_or_default();
        let pairs = variables
            .iter()
            .filter(|variable| !variable.contains('\0'))
            .filter_map(|variable| variable.split_once('='));
        let kept = pairs.filter(|(name, _)| !["", "HOME", "TMPDIR", "USER"].contains(name));
        kept.map(|(name, value)| (name.to_owned(), value.to_owned())).collect()
    }
}

/// Follows indexes from the tag or digest `start` down to the image for `architecture`, and gives its SHA-256 too.
pub(super) fn choose(
    start: &str,
    architecture: &str,
    image: &str,
    get: impl Fn(&str) -> Result<Vec<u8>>,
) -> Result<(String, Manifest)> {
    let mut reference = start.to_owned();
    for _ in 0..DEEPEST_INDEX {
        let json = get(&reference)?;
        let sha256 = sha256_of(json.as_slice())?;
        if reference.strip_prefix("sha256:").is_some_and(|expected| expected != sha256) {
            let message = format!("the manifest {reference} of {image} has the SHA-256 {sha256}");
            return Err(Fault::Content.error(message, "do not trust that copy of the image"));
        }
        let manifest: Manifest = parse(&json, image)?;
        if manifest.config.is_some() {
            return Ok((sha256, manifest));
        }
        let fits = |platform: &Platform| platform.os == "linux" && platform.architecture == architecture;
        let fitting: Vec<_> =
            manifest.manifests.iter().filter(|entry| entry.platform.as_ref().is_none_or(fits)).collect();
        reference = match fitting.as_slice() {
            [] => return Err(malformed(image, format!("it has nothing for linux/{architecture}"))),
            [first, others @ ..]
                if first.platform.is_some() || others.iter().all(|other| other.digest == first.digest) =>
            {
                format!("sha256:{}", first.sha256(image)?)
            }
            several => return Err(malformed(image, format!("it holds {} images, and must hold one", several.len()))),
        };
    }
    Err(malformed(image, format!("its indexes are nested more than {DEEPEST_INDEX} deep")))
}
