//! Source releases and wheels from a Python package index, through the simple API of PEP 503, which every mirror speaks.

use std::process::{Command, Stdio};

use forge_cache::{Digest, Entry, Mode, Tree};
use serde::Deserialize;
use url::Url;

use crate::download::{Request, below, parse_url};
use crate::settings::USER_SETTINGS;
use crate::source::{is_hex, normalise_pypi_name};
use crate::{Client, Fault, FetchContext, File, Result};

/// `pip config` shows only what is set, while this also shows the default of the machine's pip.
const ASK_PIP: &str =
    "from pip._internal.commands import create_command as c; print(c('download').parse_args([])[0].index_url)";

fn is_release(file: &str, package: &str, version: &str) -> bool {
    let stem = file.strip_suffix(".tar.gz").or_else(|| file.strip_suffix(".zip"));
    let name = stem.and_then(|stem| stem.strip_suffix(version)?.strip_suffix('-'));
    name.is_some_and(|name| normalise_pypi_name(name) == normalise_pypi_name(package))
}

impl Client {
    /// From the settings, or else the one that the machine's pip uses. It holds the user's password, if there is one.
    pub fn python_index(&self) -> Result<Url> {
        let ask_pip = || {
            // -I: a `pip` folder in the working directory is not pip.
            let answer = Command::new("python3").args(["-I", "-c", ASK_PIP]).stderr(Stdio::null()).output().ok()?;
            String::from_utf8(answer.stdout).ok().filter(|_| answer.status.success())
        };
        let text =
            self.site.mirrors.pypi.as_ref().or_else(|| self.pips_index.get_or_init(ask_pip).as_ref()).ok_or_else(
                || {
                    let hint = format!("set `pypi = \"URL\"` under `[mirrors]` in {USER_SETTINGS}, or set up pip");
                    Fault::Machine.error("no Python package index is set up", hint)
                },
            )?;
        let mut url = parse_url(text, "the Python package index")?;
        let login = self.credentials_for(&url).and_then(|credentials| credentials.login.as_ref());
        if let Some(forge_network::Login::Password { username, password }) = login {
            url.set_username(username).and_then(|()| url.set_password(Some(password))).ok();
        }
        Ok(url)
    }
}

pub(crate) fn pin_source(context: &FetchContext<'_>, package: &str, version: &str) -> Result<Vec<File>> {
    let name = normalise_pypi_name(package);
    let (path, url) = find(context, &name, |file| is_release(file, package, version))?.ok_or_else(|| {
        Fault::Request
            .error(format!("the package index has no source release of {name} {version}"), "check the version")
    })?;
    let stated = url.fragment().and_then(|fragment| fragment.strip_prefix("sha256=")).map(str::to_lowercase);
    let sha256 = match stated.filter(|stated| is_hex(stated, 64)) {
        Some(stated) => stated,
        None => context.download_unpinned(&path, vec![url.into()])?,
    };
    Ok(vec![File { name, version: version.to_owned(), repository: None, path, sha256 }])
}

pub(crate) fn download(context: &FetchContext<'_>, file: &File) -> Result<Digest> {
    context.pinned(file, || {
        let gone =
            || Fault::Request.error(format!("the package index no longer has {}", file.path), context.update_hint());
        Ok(vec![find(context, &file.name, |name| name == file.path)?.ok_or_else(gone)?.1.into()])
    })
}

/// A folder of the wheels, still packed.
pub(crate) fn wheels(context: &FetchContext<'_>, files: &[File]) -> Result<Tree> {
    let mut tree = Tree::default();
    for (file, digest) in files.iter().zip(context.in_parallel(files, |file| download(context, file))?) {
        tree.insert(file.shown_name().as_bytes(), Entry::File { digest, mode: Mode::FILE });
    }
    Ok(tree)
}

/// The pins for the output of `pip install --report`, version 1.
pub fn wheels_in_report(json: &[u8]) -> Result<Vec<File>> {
    #[derive(Deserialize)]
    struct Report {
        install: Vec<serde_json::Value>,
    }
    let wheel = |item: &serde_json::Value| {
        let text = |pointer| item.pointer(pointer)?.as_str();
        let url = Url::parse(text("/download_info/url")?).ok().filter(|_| item["is_direct"] != true)?;
        let path =
            percent_encoding::percent_decode_str(url.path_segments()?.next_back()?).decode_utf8().ok()?.into_owned();
        let sha256 = text("/download_info/archive_info/hash")?.strip_prefix("sha256=")?.to_owned();
        Some(File {
            name: normalise_pypi_name(text("/metadata/name")?),
            version: text("/metadata/version")?.to_owned(),
            repository: None,
            path,
            sha256,
        })
    };
    let wrong =
        |what: String| Fault::Request.error(what, "each requirement must be a wheel in the package index, by name");
    let report: Report =
        serde_json::from_slice(json).map_err(|error| wrong(format!("pip's report cannot be read: {error}")))?;
    let pin = |item| wheel(item).ok_or_else(|| wrong(format!("{} cannot be pinned", item["metadata"]["name"])));
    let mut files = report.install.iter().map(pin).collect::<Result<Vec<_>>>()?;
    files.sort();
    Ok(files)
}

fn find(context: &FetchContext<'_>, package: &str, is_wanted: impl Fn(&str) -> bool) -> Result<Option<(String, Url)>> {
    let index = context.client.python_index()?;
    let request = Request { accept: "text/html", ..below(&index, &format!("{package}/")).into() };
    let unknown = || Fault::Request.error(format!("the package index has no package {package}"), "check its name");
    let (html, base) =
        context.page(&format!("the page of {package}"), &request).map_err(|error| error.if_missing(unknown))?;
    Ok(links(&String::from_utf8_lossy(&html), &base).into_iter().find(|(file, _)| is_wanted(file)))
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
        let matches = |file| is_release(file, "Apache.TVM-ffi", "0.1");
        assert!(matches("apache_tvm_ffi-0.1.tar.gz"));
        assert!(!matches("apache_tvm_ffi-10.1.tar.gz"));
        assert!(!matches("apache_tvm_ffi-0.1-py3-none-any.whl"));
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
