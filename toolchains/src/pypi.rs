//! Source releases from a Python package index, through the simple API of PEP 503, which every mirror speaks.

use std::io::BufReader;
use std::process::{Command, Stdio};

use forge_cache::{Batch, Digest, Key, Store, Table, Tree};
use url::Url;

use crate::{Downloader, Error, Pin, Result, archive};

/// `pip config` shows only what is set, while this also shows the default of the machine's pip.
const ASK_PIP: &str =
    "from pip._internal.commands import create_command as c; print(c('download').parse_args([])[0].index_url)";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Release {
    package: String,
    version: String,
}

impl Release {
    pub fn new(package: &str, version: &str) -> Self {
        Self { package: normalise(package), version: version.to_owned() }
    }

    pub(crate) fn is_pinned_by(&self, pin: &Pin) -> bool {
        pin.package == self.package && pin.version == self.version
    }

    fn is_in(&self, file: &str) -> bool {
        let package = file.strip_suffix(".tar.gz").and_then(|stem| stem.strip_suffix(&self.version)?.strip_suffix('-'));
        package.is_some_and(|package| normalise(package) == self.package)
    }
}

impl std::fmt::Display for Release {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} {}", self.package, self.version)
    }
}

fn normalise(package: &str) -> String {
    package.split(['-', '_', '.']).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("-").to_lowercase()
}

pub struct Pypi<'a> {
    /// From the user's settings. Without it, the index is the one that the machine's pip uses.
    pub mirror: Option<&'a str>,
    pub downloader: &'a Downloader,
    pub store: &'a Store,
}

impl Pypi<'_> {
    pub fn pin(&self, release: &Release) -> Result<Pin> {
        let (file, url) = self.find(release, |file| release.is_in(file))?;
        let sha256 = match url.fragment().and_then(|fragment| fragment.strip_prefix("sha256=")) {
            Some(stated) => stated.to_lowercase(),
            None => self.downloader.save(&url, &file, &mut tempfile::tempfile_in(self.store.scratch()?)?)?,
        };
        Ok(Pin { package: release.package.clone(), version: release.version.clone(), file, sha256 })
    }

    /// The files of an earlier [`Self::fetch`]. With `check`, only if none of them has been lost.
    pub fn cached(&self, pin: &Pin, check: bool) -> Result<Option<Tree>> {
        let Some(digest) = self.store.index.get::<Digest>(Table::Downloads, &Key::of(&pin.sha256))? else {
            return Ok(None);
        };
        let tree = Tree::load(&self.store.index, &digest).and_then(|tree| {
            tree.blobs().filter(|_| check).try_for_each(|blob| self.store.check_blob(blob))?;
            Ok(tree)
        });
        match tree {
            Err(forge_cache::Error::Lost(_)) => Ok(None),
            tree => Ok(Some(tree?)),
        }
    }

    pub fn fetch(&self, pin: &Pin) -> Result<Tree> {
        let (_, url) = self.find(&Release::new(&pin.package, &pin.version), |file| file == pin.file)?;
        let mut file = tempfile::tempfile_in(self.store.scratch()?)?;
        let found = self.downloader.save(&url, &pin.file, &mut file)?;
        if found != pin.sha256 {
            return Err(Error::Checksum { file: pin.file.clone(), expected: pin.sha256.clone(), found });
        }
        let tree = archive::unpack(flate2::bufread::MultiGzDecoder::new(BufReader::new(file)), &pin.file, self.store)?;
        let mut batch = Batch::default();
        let digest = tree.save(&mut batch);
        batch.put(Table::Downloads, Key::of(&pin.sha256), &digest);
        self.store.index.write(batch)?;
        Ok(tree)
    }

    fn find(&self, release: &Release, is_wanted: impl Fn(&str) -> bool) -> Result<(String, Url)> {
        let mut page = self.index()?;
        let not_a_base = |()| Error::BadIndex("it has no path".into());
        page.path_segments_mut().map_err(not_a_base)?.pop_if_empty().extend([&release.package, ""]);
        let (html, base) = self.downloader.page(&page, &format!("package {}", release.package))?;
        let found = links(&html, &base).into_iter().find(|(file, _)| is_wanted(file));
        found.ok_or_else(|| Error::NotPublished(format!("source release (.tar.gz) of {release}")))
    }

    fn index(&self) -> Result<Url> {
        let from_pip = || {
            // -I: a `pip` folder in the working directory is not pip.
            let answer = Command::new("python3").args(["-I", "-c", ASK_PIP]).stderr(Stdio::null()).output().ok()?;
            String::from_utf8(answer.stdout).ok().filter(|_| answer.status.success())
        };
        let text = self.mirror.map(str::to_owned).or_else(from_pip).ok_or(Error::NoIndex)?;
        Url::parse(text.trim()).map_err(|error| Error::BadIndex(error.to_string()))
    }
}

/// Each file's name and URL.
fn links(html: &str, base: &Url) -> Vec<(String, Url)> {
    let Ok(page) = tl::parse(html, tl::ParserOptions::default()) else { return Vec::new() };
    let anchors = page.nodes().iter().filter_map(tl::Node::as_tag).filter(|tag| tag.name() == "a");
    let link = |anchor: &tl::HTMLTag<'_>| {
        let target = anchor.attributes().get("href")??.as_utf8_str();
        let name = html_escape::decode_html_entities(anchor.inner_text(page.parser()).trim()).into_owned();
        Some((name, base.join(&html_escape::decode_html_entities(&target)).ok()?))
    };
    anchors.filter_map(link).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_source_release_is_known_by_any_spelling_of_its_name() {
        let release = Release::new("Apache.TVM-ffi", "0.1");
        assert!(release.is_in("apache_tvm_ffi-0.1.tar.gz"));
        assert!(!release.is_in("apache_tvm_ffi-10.1.tar.gz"));
        assert!(!release.is_in("apache_tvm_ffi-0.1-py3-none-any.whl"));
    }

    #[test]
    fn links_may_be_relative_and_escaped() {
        let base = Url::parse("http://localhost/simple/p/").unwrap();
        let found =
            links("<a data-x='&gt;=3' href=\"../../f/p-1.tar.gz?a=1&amp;b=2#sha256=00\"> p-1.tar.gz </a><br>", &base);
        assert_eq!(found[0].0, "p-1.tar.gz");
        assert_eq!(found[0].1.as_str(), "http://localhost/f/p-1.tar.gz?a=1&b=2#sha256=00");
    }
}
