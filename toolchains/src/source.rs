//! What a rule can ask for from outside the workspace, and the files that pin it. `fetch.rs` acts on both.

use std::fmt;

use forge_cache::Key;
use serde::{Deserialize, Serialize};

/// Something that a rule wants fetched. The names of the variants and their fields are those in the lock file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "rule", rename_all = "snake_case", deny_unknown_fields)]
pub enum Source {
    DebianSource {
        suite: String,
        package: String,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        version: String,
        /// The further tarballs to take. Mirrors do not always have them.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        components: Vec<String>,
    },
    DebianToolchain {
        suite: String,
        #[serde(default = "this_architecture")]
        architecture: String,
        components: Vec<String>,
        packages: Vec<String>,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        repositories: Vec<String>,
    },
    /// No hash can pin what a Dockerfile fetches. Its pin is a time, which is in the key of the image.
    DockerfileToolchain {
        label: String,
    },
    GitRepository {
        remote: String,
        r#ref: String,
        submodules: bool,
    },
    HttpArchive {
        urls: Vec<String>,
        #[serde(default, skip_serializing_if = "String::is_empty")]
        sha256: String,
    },
    OciToolchain {
        image: String,
        #[serde(default = "this_architecture")]
        architecture: String,
    },
    PipPackages {
        /// The interpreter's ABI tag.
        #[serde(default)]
        python: String,
        requirements: Vec<String>,
    },
    PypiSource {
        package: String,
        version: String,
    },
}

/// One pinned file of a source. The names of the fields are those in the lock file.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct File {
    pub name: String,
    /// The package's version. For git it is the commit, for a Dockerfile a time, and for an image's manifest its index.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub version: String,
    /// Which of a rule's `repositories` holds the file, counted from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repository: Option<usize>,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub path: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub sha256: String,
}

impl File {
    /// What messages call this file.
    pub(crate) fn shown_name(&self) -> &str {
        self.path.rsplit('/').find(|name| !name.is_empty()).unwrap_or(&self.name)
    }
}

/// This machine's architecture, by the name that Debian and OCI both use.
pub(crate) fn this_architecture() -> String {
    String::from(match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    })
}

pub(crate) fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// Splits an image's name into its registry and the rest. As for Docker, the first part is a registry only if it looks
/// like a host.
pub(crate) fn split_registry(image: &str) -> (Option<&str>, &str) {
    match image.split_once('/') {
        Some((first, rest)) if first.contains(['.', ':']) || first == "localhost" => (Some(first), rest),
        _ => (None, image),
    }
}

/// The one spelling of a Python package's name, as PEP 503 has it.
pub(crate) fn normalise_pypi_name(package: &str) -> String {
    package.split(['-', '_', '.']).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-").to_lowercase()
}

/// The last name in the path of a URL or a git remote, which shows neither the host nor a password.
pub(crate) fn last_name(url: &str) -> &str {
    let path = url.split(['?', '#']).next().unwrap_or_default();
    let path = path.split_once("://").map_or(path, |(_, rest)| rest.split_once('/').map_or("", |(_, path)| path));
    path.rsplit(['/', ':']).find(|name| !name.is_empty()).unwrap_or("download")
}

/// Appends a hash of `address` to `shown`. That tells two addresses apart without showing their hosts or passwords.
fn with_address_hash(shown: &str, address: &str) -> String {
    format!("{shown} #{}", hex::encode(&Key::of(&address).0[..8]))
}

impl Source {
    /// This source as the lock file has it: without hosts, and with one spelling for each meaning. A pin holds for as
    /// long as this stays the same.
    pub fn for_the_lock(&self) -> Self {
        let mut source = self.clone();
        match &mut source {
            Self::DebianSource { .. } | Self::DockerfileToolchain { .. } => {}
            Self::DebianToolchain { packages, repositories, .. } => {
                packages.sort();
                packages.dedup();
                for line in repositories {
                    let words = line.split_whitespace().skip_while(|word| !word.contains("://"));
                    let shown: Vec<_> =
                        words.map(|word| if word.contains("://") { last_name(word) } else { word }).collect();
                    *line = with_address_hash(&shown.join(" "), line);
                }
            }
            Self::GitRepository { remote, .. } => *remote = with_address_hash(last_name(remote), remote),
            Self::HttpArchive { urls, sha256 } if sha256.is_empty() => {
                for url in urls {
                    *url = with_address_hash(last_name(url), url);
                }
            }
            Self::HttpArchive { urls, .. } => {
                *urls = urls.iter().take(1).map(|url| last_name(url).to_owned()).collect()
            }
            Self::OciToolchain { image, .. } => {
                if let (Some(_), name) = split_registry(image) {
                    *image = with_address_hash(name, image);
                }
            }
            Self::PipPackages { requirements, .. } => requirements.sort(),
            Self::PypiSource { package, .. } => *package = normalise_pypi_name(package),
        }
        source
    }

    /// Whether `file` has a well-formed hash of the kind that pins this source, and the one that the rule names, if
    /// any.
    pub(crate) fn is_pinned_soundly_by(&self, file: &File) -> bool {
        match self {
            Self::DockerfileToolchain { .. } => !file.version.is_empty(),
            Self::GitRepository { .. } => is_hex(&file.version, 40),
            Self::HttpArchive { sha256, .. } if !sha256.is_empty() => *sha256 == file.sha256,
            _ => is_hex(&file.sha256, 64),
        }
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::DebianSource { suite, package, .. } => write!(f, "the source of {package} in {suite}"),
            Self::DebianToolchain { suite, .. } => write!(f, "this set of packages from {suite}"),
            Self::DockerfileToolchain { label } => write!(f, "the Dockerfile of {label}"),
            Self::GitRepository { remote, r#ref, .. } => write!(f, "`{ref}` of {}", last_name(remote)),
            Self::HttpArchive { urls, .. } => f.write_str(last_name(urls.first().map_or("", String::as_str))),
            Self::OciToolchain { image, .. } => write!(f, "the image {image}"),
            Self::PipPackages { .. } => f.write_str("this set of Python packages"),
            Self::PypiSource { package, version } => write!(f, "{} {version}", normalise_pypi_name(package)),
        }
    }
}
