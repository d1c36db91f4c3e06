//! Finds what `FetchContent` and `ExternalProject` want to download, from the scripts that they have written in a trial.
//!
//! `rules/src/analysis/downloads.rs` has the templates of those scripts.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use forge_engine::{Problem, ViewPath};

use super::privacy::has_a_login_in_a_url;
use super::trial::{Trial, read_text};
use crate::settings::Settings;

/// The ways to download that cannot be pinned, by the end of the name of the file in which CMake describes one.
const OTHER_METHODS: [(&str, &str); 4] = [
    ("-svninfo.txt", "Subversion"),
    ("-hginfo.txt", "Mercurial"),
    ("-cvsinfo.txt", "CVS"),
    ("-custominfo.txt", "a DOWNLOAD_COMMAND"),
];

#[derive(Clone)]
pub struct Download {
    /// Of its target in the BUILD file.
    pub name: String,
    /// Its key in the attribute `downloads`.
    pub address: String,
    pub origin: Origin,
}

#[derive(Clone)]
pub enum Origin {
    File { urls: Vec<String>, sha256: Option<String> },
    Repository { remote: String, reference: String, submodules: bool },
}

#[derive(Default)]
pub struct Downloads {
    pub pinned: Vec<Download>,
    pub warnings: Vec<String>,
}

impl Downloads {
    pub fn are_wanted(&self) -> bool {
        !self.pinned.is_empty() || !self.warnings.is_empty()
    }

    /// Takes each download that `trial` has asked for. Says whether any is new.
    pub fn take_those_wanted(&mut self, trial: &Trial, settings: &Settings) -> Result<bool, Problem> {
        let known = self.pinned.len();
        for path in &trial.written {
            let file_name = path.name().to_str_lossy();
            let of_a_file = file_name.strip_prefix("download-").and_then(|rest| rest.strip_suffix(".cmake"));
            let Some(project) = of_a_file.or(file_name.strip_suffix("-gitclone.cmake")) else { continue };
            let project = project.trim_end_matches("-populate");
            let script = read_text(&trial.view, path)?;
            let values = values_set_by(&script);
            if let Some(urls) = values.get("urls") {
                self.take_a_file(project, urls, &values);
            } else if let Some(remote) = values.get("remote") {
                self.take_a_repository(project, remote, &values, settings);
            }
        }
        Ok(self.pinned.len() > known)
    }

    fn take_a_file(&mut self, project: &str, list: &str, values: &BTreeMap<&str, &str>) {
        // Newer versions of CMake put each URL in brackets.
        let list = list.replace("]====] [====[", ";").replace("[====[", "").replace("]====]", "");
        let mut urls = Vec::from_iter(list.split(';').map(str::to_owned));
        urls.retain(|url| url.starts_with("https://") || url.starts_with("http://"));
        let Some(address) = urls.first().cloned() else {
            self.warnings.push(format!("{project} cannot be pinned, since forge downloads only over HTTP and HTTPS"));
            return;
        };
        let is_sha256 = values.get("algorithm") == Some(&"SHA256");
        let sha256 = values.get("hash").filter(|_| is_sha256).map(|hash| hash.to_string());
        self.add(project, &list, address, Origin::File { urls, sha256 });
    }

    fn take_a_repository(&mut self, project: &str, remote: &str, values: &BTreeMap<&str, &str>, settings: &Settings) {
        let tag = values.get("tag").copied().unwrap_or_default();
        let address = format!("{remote}#{tag}");
        // CMake checks the tag out in a clone, where a branch of the remote is also `origin/NAME`.
        let reference = if tag.is_empty() { "HEAD" } else { tag.strip_prefix("origin/").unwrap_or(tag) };
        let path = ViewPath::new(remote.trim_start_matches("file://"));
        let remote = match path.under(ViewPath::sources()) {
            Some(_) => path.relative_to(&ViewPath::sources().join(&settings.folder)).to_string(),
            None => remote.to_owned(),
        };
        let submodules = values.get("has_submodules") == Some(&"TRUE");
        if submodules && values.get("submodules").is_some_and(|chosen| !chosen.is_empty()) {
            self.warnings.push(format!("{project} is pinned with all its submodules, and not just its GIT_SUBMODULES"));
        }
        let origin = Origin::Repository { remote: remote.clone(), reference: reference.to_owned(), submodules };
        self.add(project, &remote, address, origin);
    }

    /// `urls` is all the text of `origin` that could hold a login.
    fn add(&mut self, project: &str, urls: &str, address: String, origin: Origin) {
        if has_a_login_in_a_url(urls) {
            self.warnings.push(format!(
                "{project} cannot be pinned, since its URL holds a login: move that to `[credentials]` in your \
                 settings, or to Git's"
            ));
            return;
        }
        if self.pinned.iter().any(|known| known.address == address) {
            return;
        }
        let stem = project.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
        let mut name = format!("{stem}_source");
        if self.pinned.iter().any(|known| known.name == name) {
            name = format!("{stem}_source_{}", self.pinned.len() + 1);
        }
        self.pinned.push(Download { name, address, origin });
    }
}

/// The values of a script's lines `set(forge_NAME [======[VALUE]======])`.
fn values_set_by(script: &str) -> BTreeMap<&str, &str> {
    let settings = script.lines().filter_map(|line| line.strip_prefix("set(forge_")?.strip_suffix("]======])"));
    settings.filter_map(|setting| setting.split_once(" [======[")).collect()
}

/// Warnings about the downloads that no action can do, and about those that may yet come.
pub fn what_cannot_be_pinned(trial: &Trial) -> Result<Vec<String>, Problem> {
    const CURE: &str = "An action has no network, unless the project has the tag `requires-network`";
    let mut warnings = Vec::new();
    for place in &trial.trace.downloads {
        warnings.push(format!("the `file(DOWNLOAD)` at {place} cannot be pinned. {CURE}"));
    }
    for path in &trial.written {
        let file_name = path.name().to_str_lossy();
        for (ending, method) in OTHER_METHODS {
            // `DOWNLOAD_COMMAND ""` is how a project says that there is nothing to download.
            if let Some(project) = file_name.strip_suffix(ending)
                && !read_text(&trial.view, path)?.lines().any(|line| line == "command=")
            {
                let project = project.trim_end_matches("-populate");
                warnings.push(format!("{project} is downloaded with {method}, which cannot be pinned. {CURE}"));
            }
        }
    }
    for step in trial.unconfigured_steps.lines() {
        warnings.push(format!(
            "the external project {} is configured only after a compile, so what it downloads itself is not pinned: \
             the build will name anything that it lacks",
            step.trim_end_matches("-configure")
        ));
    }
    Ok(warnings)
}
