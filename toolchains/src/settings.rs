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
    /// These, and the `others` where these say nothing.
    pub fn or(self, others: Self) -> Self {
        Self {
            pypi: self.pypi.or(others.pypi),
            debian: self.debian.or(others.debian),
            debian_keyring: self.debian_keyring.or(others.debian_keyring),
            oci: self.oci.or(others.oci),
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
