//! Which distribution a suite belongs to, and where this site has its mirrors and its keys.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use crate::Client;
use crate::download::parse_url;
use crate::settings::USER_SETTINGS;

const UBUNTU_SUITES: [&str; 8] = ["bionic", "focal", "jammy", "noble", "oracular", "plucky", "questing", "resolute"];
/// Marks a suite of Ubuntu that is not in that list.
pub(super) const UBUNTU_PREFIX: &str = "ubuntu/";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Distribution {
    Debian,
    Ubuntu,
}

impl Distribution {
    pub fn of_suite(suite: &str) -> Self {
        let codename = suite.split('-').next().unwrap_or_default();
        if suite.starts_with(UBUNTU_PREFIX) || UBUNTU_SUITES.contains(&codename) { Self::Ubuntu } else { Self::Debian }
    }

    /// Its own setting, or else `debian`, which serves any suite, or else the mirrors of the machine's apt.
    pub fn mirrors(self, client: &Client) -> Vec<String> {
        let mirrors = &client.site.mirrors;
        let own = mirrors.ubuntu.as_ref().filter(|_| self == Self::Ubuntu);
        match own.or(mirrors.debian.as_ref()) {
            Some(urls) => urls.to_vec(),
            None => client.apts_mirrors.get_or_init(ask_apt).clone(),
        }
    }

    /// The keys for [`Self::mirrors`], if the settings name any.
    pub fn keyring(self, client: &Client) -> Option<PathBuf> {
        let mirrors = &client.site.mirrors;
        let has_its_own = self == Self::Ubuntu && (mirrors.ubuntu.is_some() || mirrors.ubuntu_keyring.is_some());
        if has_its_own { mirrors.ubuntu_keyring.clone() } else { mirrors.debian_keyring.clone() }
    }

    pub fn mirror_hint(self) -> String {
        let setting = if self == Self::Ubuntu { "ubuntu" } else { "debian" };
        format!("set `{setting} = \"URL\"` under `[mirrors]` in {USER_SETTINGS}")
    }
}

/// The mirrors from which the machine's apt takes the machine's own release.
fn ask_apt() -> Vec<String> {
    let os = std::fs::read_to_string("/etc/os-release").unwrap_or_default();
    let codename =
        os.lines().find_map(|line| line.strip_prefix("VERSION_CODENAME=")).unwrap_or_default().trim_matches('"');
    let arguments = ["indextargets", "--no-release-info", "--format", "$(RELEASE) $(COMPONENT) $(REPO_URI)"];
    let answer = Command::new("apt-get").args(arguments).stderr(Stdio::null()).output().map(|output| output.stdout);
    let mut mirrors = Vec::new();
    for line in String::from_utf8_lossy(&answer.unwrap_or_default()).lines() {
        if let [suite, "main", url] = line.split(' ').collect::<Vec<_>>()[..]
            && [codename, "stable", "testing", "unstable", "sid"].contains(&suite)
            && parse_url(url, "").is_ok()
            && !mirrors.iter().any(|known| known == url)
        {
            mirrors.push(url.to_owned());
        }
    }
    mirrors
}
