//! What a rule can ask for from outside, and which code answers each kind.

use std::fmt;

use forge_cache::{Key, Tree};
use serde::{Deserialize, Serialize};

use crate::download::{Request, parse_url};
use crate::{Fault, File, Image, Outside, Result, archive, debian, git, oci, pypi};

/// Its names are those of the lock file.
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

/// As Debian and OCI both call it.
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

fn last_name(url: &str) -> &str {
    let path = url.split(['?', '#']).next().unwrap_or_default();
    let path = path.split_once("://").map_or(path, |(_, rest)| rest.split_once('/').map_or("", |(_, path)| path));
    path.rsplit(['/', ':']).find(|name| !name.is_empty()).unwrap_or("download")
}

/// Tells two addresses apart without showing their hosts or passwords.
fn veiled(shown: &str, address: &str) -> String {
    format!("{shown} #{}", hex::encode(&Key::of(&address).0[..8]))
}

impl Source {
    /// Without hosts, and with one spelling for each meaning. A pin holds for as long as this stays the same.
    pub fn for_the_lock(&self) -> Self {
        let mut source = self.clone();
        match &mut source {
            Self::DebianSource { .. } => {}
            Self::DebianToolchain { packages, repositories, .. } => {
                packages.sort();
                packages.dedup();
                for line in repositories {
                    let words = line.split_whitespace().skip_while(|word| !word.contains("://"));
                    let shown: Vec<_> =
                        words.map(|word| if word.contains("://") { last_name(word) } else { word }).collect();
                    *line = veiled(&shown.join(" "), line);
                }
            }
            Self::GitRepository { remote, .. } => *remote = veiled(last_name(remote), remote),
            Self::HttpArchive { urls, sha256 } if sha256.is_empty() => {
                urls.iter_mut().for_each(|url| *url = veiled(last_name(url), url))
            }
            Self::HttpArchive { urls, .. } => {
                *urls = urls.iter().take(1).map(|url| last_name(url).to_owned()).collect()
            }
            Self::OciToolchain { image, .. } => {
                if let (Some(_), name) = oci::split_registry(image) {
                    *image = veiled(name, image);
                }
            }
            Self::PipPackages { requirements, .. } => requirements.sort(),
            Self::PypiSource { package, .. } => *package = pypi::normalise(package),
        }
        source
    }

    pub(crate) fn is_pinned_soundly_by(&self, file: &File) -> bool {
        match self {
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
            Self::GitRepository { remote, r#ref, .. } => write!(f, "`{ref}` of {}", last_name(remote)),
            Self::HttpArchive { urls, .. } => f.write_str(last_name(urls.first().map_or("", String::as_str))),
            Self::OciToolchain { image, .. } => write!(f, "the image {image}"),
            Self::PipPackages { .. } => f.write_str("this set of Python packages"),
            Self::PypiSource { package, version } => write!(f, "{} {version}", pypi::normalise(package)),
        }
    }
}

fn requests(urls: &[String]) -> Result<Vec<Request<'static>>> {
    urls.iter().map(|url| parse_url(url, "an entry of `urls`").map(Request::from)).collect()
}

impl Outside<'_> {
    /// The files that `source` stands for today.
    pub fn pin(&self, source: &Source) -> Result<Vec<File>> {
        let name = source.to_string();
        match source {
            Source::HttpArchive { urls, sha256 } if !sha256.is_empty() => {
                requests(urls)?;
                if !is_hex(sha256, 64) {
                    return Err(Fault::Request.error(
                        format!("`{sha256}` is no SHA-256"),
                        "that is 64 hex digits; leave it out to have forge pin it",
                    ));
                }
                return Ok(vec![File { name, sha256: sha256.clone(), ..File::default() }]);
            }
            Source::GitRepository { .. } => {}
            _ => self.client.check_online(&name)?,
        }
        match source {
            Source::DebianSource { suite, package, version, components } => {
                debian::pin_source(self, suite, package, version, components)
            }
            Source::DebianToolchain { suite, architecture, components, packages, repositories } => {
                debian::pin_packages(self, suite, architecture, components, packages, repositories)
            }
            Source::GitRepository { remote, r#ref, submodules } => git::pin(self, remote, r#ref, *submodules),
            Source::HttpArchive { urls, .. } => {
                Ok(vec![File { sha256: self.first_sight(&name, requests(urls)?)?, name, ..File::default() }])
            }
            Source::OciToolchain { image, architecture } => oci::pin(self, image, architecture),
            Source::PypiSource { package, version } => pypi::pin_source(self, package, version),
            Source::PipPackages { .. } => Err(wrong_use(source)),
        }
    }

    /// The files of a source that is no toolchain.
    pub fn tree(&self, source: &Source, files: &[File]) -> Result<Tree> {
        let (first, store) = (files.first().cloned().unwrap_or_default(), self.store);
        if let Source::GitRepository { remote, submodules, .. } = source {
            return git::tree(self, remote, &first.version, *submodules);
        }
        store.remember_everywhere(
            &("source", archive::VERSION, matches!(source, Source::PipPackages { .. }), files),
            || {
                self.observer.note(format!("fetching {source}"));
                let blob = match source {
                    Source::DebianSource { .. } => return debian::source_tree(self, files),
                    Source::PipPackages { .. } => return pypi::wheels(self, files),
                    Source::PypiSource { .. } => pypi::download(self, &first)?,
                    Source::HttpArchive { urls, sha256 } => {
                        self.pinned(&first, || requests(urls)).map_err(|error| match error {
                            crate::Error::Other { fault: Fault::Content, message, .. } if !sha256.is_empty() => {
                                Fault::Content.error(message, "if you trust that file, put its hash in `sha256`")
                            }
                            other => other,
                        })?
                    }
                    _ => return Err(wrong_use(source)),
                };
                archive::unpack(store, &blob, first.shown_name())
            },
        )
    }

    /// The root filesystem of a toolchain, less the paths that match `exclude`.
    pub fn image(&self, source: &Source, files: &[File], exclude: &[String]) -> Result<Image> {
        let exclude = archive::Exclude::new(exclude)?;
        self.observer.note(format!("fetching {} files for {}", files.len(), self.label));
        match source {
            Source::DebianToolchain { repositories, .. } => {
                Ok(Image { root: debian::root(self, files, repositories, &exclude)?, environment: Default::default() })
            }
            Source::OciToolchain { image, .. } => oci::pull(self, image, files, &exclude),
            _ => Err(wrong_use(source)),
        }
    }
}

fn wrong_use(source: &Source) -> crate::Error {
    Fault::Request.error(format!("{source} cannot be used in this way"), "see `fetch` in docs/writing-rules.md")
}
