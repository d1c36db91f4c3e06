//! Where outside bytes come from at one site. None of it is in the lock file or in a key.

use std::path::PathBuf;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;

pub(crate) const USER_SETTINGS: &str = "~/.config/forge/config.toml";

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Mirrors {
    pub(crate) pypi: Option<String>,
    pub(crate) debian: Option<OneOrMore>,
    pub debian_keyring: Option<PathBuf>,
    /// For an image whose name has no registry.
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
        let mut users_own = own.debian.as_ref().map(OneOrMore::to_vec).unwrap_or_default();
        users_own.extend(own.pypi.iter().chain(&own.oci).cloned());
        Self {
            pypi: own.pypi.or(checkouts.pypi),
            debian: own.debian.or(checkouts.debian),
            debian_keyring: own.debian_keyring.or(checkouts.debian_keyring),
            oci: own.oci.or(checkouts.oci),
            users_own,
        }
    }
}

#[derive(Clone, Deserialize)]
#[serde(untagged, deny_unknown_fields, expecting = "credentials are a `token`, or a `username` and a `password`")]
pub enum Credentials {
    Password { username: String, password: String },
    Token { token: String },
}

impl Credentials {
    /// The value of an `Authorization` header.
    pub(crate) fn header(&self) -> String {
        match self {
            Self::Password { username, password } => {
                format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{password}")))
            }
            Self::Token { token } => format!("Bearer {token}"),
        }
    }
}
