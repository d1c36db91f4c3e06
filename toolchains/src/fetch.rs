//! Pins and fetches a [`Source`], by handing each kind to the module that knows it.

use forge_cache::{Digest, Tree};

use crate::download::{Request, parse_url};
use crate::source::is_hex;
use crate::{Error, Fault, FetchContext, File, Image, PackedImage, Result, Source, archive, debian, git, oci, pypi};

fn requests(urls: &[String]) -> Result<Vec<Request<'static>>> {
    urls.iter().map(|url| parse_url(url, "an entry of `urls`").map(Request::from)).collect()
}

impl FetchContext<'_> {
    /// Finds the files that `source` stands for today, for the lock file.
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
            Source::DockerfileToolchain { .. } | Source::GitRepository { .. } => {}
            _ => self.client.check_online(&name)?,
        }
        match source {
            Source::DebianSource { suite, package, version, components } => {
                debian::pin_source(self, suite, package, version, components)
            }
            Source::DebianToolchain { suite, architecture, components, packages, repositories } => {
                debian::pin_packages(self, suite, architecture, components, packages, repositories)
            }
            Source::DockerfileToolchain { .. } => {
                let version = chrono::Utc::now().to_rfc3339_opts(chrono::SecondsFormat::Millis, true);
                Ok(vec![File { name: "pinned at".into(), version, ..File::default() }])
            }
            Source::GitRepository { remote, r#ref, submodules } => git::pin(self, remote, r#ref, *submodules),
            Source::HttpArchive { urls, .. } => {
                let sha256 = self.download_unpinned(&name, requests(urls)?)?;
                Ok(vec![File { sha256, name, ..File::default() }])
            }
            Source::OciToolchain { image, architecture } => oci::pin(self, image, architecture),
            Source::PypiSource { package, version } => pypi::pin_source(self, package, version),
            Source::PipPackages { .. } => Err(wrong_use(source)),
        }
    }

    /// The unpacked contents of a source that is no toolchain, given the `files` that pin it.
    pub fn tree(&self, source: &Source, files: &[File]) -> Result<Tree> {
        let first = files.first().cloned().unwrap_or_default();
        if let Source::GitRepository { remote, submodules, .. } = source {
            return git::tree(self, remote, &first.version, *submodules);
        }
        let is_wheels = matches!(source, Source::PipPackages { .. });
        let key = ("source", archive::VERSION, is_wheels, files);
        self.store.remember_everywhere(&key, || self.download_and_unpack(source, files, &first))
    }

    /// Does the work of [`Self::tree`] when no cache has the result. `first` is the first of `files`.
    fn download_and_unpack(&self, source: &Source, files: &[File], first: &File) -> Result<Tree> {
        self.observer.note(format!("fetching {source}"));
        let blob = match source {
            Source::DebianSource { suite, .. } => return debian::source_tree(self, suite, files),
            Source::PipPackages { .. } => return pypi::wheels(self, files),
            Source::PypiSource { .. } => pypi::download(self, first)?,
            _ => self.download(source, first)?,
        };
        archive::unpack(self.store, &blob, first.shown_name())
    }

    /// The file at a source's URLs, as it was downloaded.
    pub fn file(&self, source: &Source, files: &[File]) -> Result<Digest> {
        let first = files.first().cloned().unwrap_or_default();
        self.store.remember_everywhere(&("downloaded file", &first.sha256), || {
            self.observer.note(format!("fetching {source}"));
            self.download(source, &first)
        })
    }

    fn download(&self, source: &Source, pin: &File) -> Result<Digest> {
        let Source::HttpArchive { urls, sha256 } = source else { return Err(wrong_use(source)) };
        match self.pinned(pin, || requests(urls)) {
            // The hash is the rule's own, so the usual hint to update the lock file would not help.
            Err(Error::Other { fault: Fault::Content, message, .. }) if !sha256.is_empty() => {
                Err(Fault::Content.error(message, "if you trust that file, put its hash in `sha256`"))
            }
            blob => blob,
        }
    }

    /// A registry's image with its own layers, for making another from it or for pushing it.
    pub fn packed_image(&self, source: &Source, files: &[File]) -> Result<PackedImage> {
        let Source::OciToolchain { image, .. } = source else { return Err(wrong_use(source)) };
        self.store.remember_everywhere(&("pulled image", image, files), || oci::pull_packed(self, image, files))
    }

    /// The root filesystem of a toolchain, less the paths that match `exclude`.
    pub fn image(&self, source: &Source, files: &[File], exclude: &[String]) -> Result<Image> {
        let exclude = archive::Exclude::new(exclude)?;
        self.observer.note(format!("fetching {} files for {}", files.len(), self.label));
        match source {
            Source::DebianToolchain { suite, repositories, .. } => Ok(Image {
                root: debian::root(self, suite, files, repositories, &exclude)?,
                environment: Default::default(),
            }),
            Source::OciToolchain { image, .. } => oci::pull(self, image, files, &exclude),
            _ => Err(wrong_use(source)),
        }
    }
}

fn wrong_use(source: &Source) -> Error {
    Fault::Request.error(format!("{source} cannot be used in this way"), "see `fetch` in docs/writing-rules.md")
}
