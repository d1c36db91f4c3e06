//! Where outside bytes come from at one site. None of it is in the lock file or in a key.

use std::collections::BTreeMap;
use std::path::PathBuf;

use forge_network::Credentials;
use serde::Deserialize;

pub(crate) const USER_SETTINGS: &str = "~/.config/forge/config.toml";

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mirrors {
    pub(crate) pypi: Option<String>,
    pub(crate) debian: Option<OneOrMore>,
    pub debian_keyring: Option<PathBuf>,
    pub(crate) ubuntu: Option<OneOrMore>,
    pub ubuntu_keyring: Option<PathBuf>,
    /// In place of Docker Hub.
    pub(crate) oci: Option<String>,
    /// The URLs that are from the user's own settings, in which a checkout has had no say.
    #[serde(skip)]
    pub(crate) users_own: Vec<String>,
}

#[derive(Clone, Deserialize)]
#[serde(untagged, expecting = "this must be a URL or a list of URLs")]
pub(crate) enum OneOrMore {
    One(String),
    More(Vec<String>),
}

impl OneOrMore {
    pub fn to_vec(&self) -> Vec<String> {
        match self {
            Self::One(one) => vec![one.clone()],
            Self::More(more) => more.clone(),
        }
    }
}

impl Mirrors {
    /// The user's `own`, and those of the checkout where the user's say nothing.
    pub fn merged(own: Self, checkouts: Self) -> Self {
        let mut users_own = Vec::from_iter(own.debian.iter().chain(&own.ubuntu).flat_map(OneOrMore::to_vec));
        users_own.extend(own.pypi.iter().chain(&own.oci).cloned());
        Self {
            pypi: own.pypi.or(checkouts.pypi),
            debian: own.debian.or(checkouts.debian),
            debian_keyring: own.debian_keyring.or(checkouts.debian_keyring),
            ubuntu: own.ubuntu.or(checkouts.ubuntu),
            ubuntu_keyring: own.ubuntu_keyring.or(checkouts.ubuntu_keyring),
            oci: own.oci.or(checkouts.oci),
            users_own,
        }
    }
}

/// All that the settings say about downloads.
#[derive(Clone, Default)]
pub struct Site {
    pub mirrors: Mirrors,
    /// The logins by host, with its port if the URL has one. A key `http://HOST` also allows sending them without TLS.
    pub credentials: BTreeMap<String, Credentials>,
    /// See [`forge_network::BucketOptions::uses_instance_role`].
    pub aws_instance_role: bool,
}
