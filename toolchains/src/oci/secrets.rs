//! Keeps the secrets of a Dockerfile's build out of its image.

use std::io::{self, Read};

use aho_corasick::AhoCorasick;
use bstr::{BString, ByteSlice};
use serde_json::Value;

use crate::archive::decompressed;

/// Replaces the secrets in a text, and what looks like a part of one.
pub type Mask<'a> = &'a (dyn Fn(&[u8]) -> Vec<u8> + Sync);

/// The variables that builders hand to every `RUN` line, in either case.
const PROXY_VARIABLES: [&str; 4] = ["all_proxy", "ftp_proxy", "http_proxy", "https_proxy"];

/// The `USER:PASSWORD@` of each proxy that has one.
pub(super) fn proxy_logins() -> Vec<Vec<u8>> {
    let mut logins = Vec::new();
    for name in PROXY_VARIABLES.iter().flat_map(|name| [(*name).to_owned(), name.to_uppercase()]) {
        let url = std::env::var(name).unwrap_or_default();
        let address = url.split_once("://").map_or(url.as_str(), |(_, rest)| rest);
        if let Some((login, _)) = address.rsplit_once('@').filter(|(login, _)| login.contains(':')) {
            logins.push(format!("{login}@").into_bytes());
        }
    }
    logins
}

/// Finds only whole values. A part of one, such as the first line of a key, is in many programs.
pub(super) struct Finder(AhoCorasick);

impl Finder {
    pub fn new(values: &[Vec<u8>]) -> io::Result<Self> {
        let values = values.iter().map(|value| value.trim()).filter(|value| !value.is_empty());
        Ok(Self(AhoCorasick::new(values).map_err(io::Error::other)?))
    }

    /// The first file of a layer that has a secret in its path or in its content.
    pub fn file_in(&self, layer: impl Read) -> io::Result<Option<BString>> {
        for member in tar::Archive::new(decompressed(layer)?).entries()? {
            let member = member?;
            let path = BString::from(member.path_bytes().into_owned());
            let is_in_a_name = self.0.is_match(&path) || self.0.is_match(&member.link_name_bytes().unwrap_or_default());
            if is_in_a_name || self.0.stream_find_iter(member).next().transpose()?.is_some() {
                return Ok(Some(path));
            }
        }
        Ok(None)
    }

    pub fn is_in(&self, json: &Value) -> bool {
        match json {
            Value::String(text) => self.0.is_match(text),
            Value::Array(items) => items.iter().any(|item| self.is_in(item)),
            Value::Object(fields) => fields.iter().any(|(name, value)| self.0.is_match(name) || self.is_in(value)),
            _ => false,
        }
    }
}

/// The history in an image's configuration has the arguments of each step.
pub(super) fn mask_history(config: &mut Value, mask: Mask<'_>) {
    for step in config.get_mut("history").and_then(Value::as_array_mut).into_iter().flatten() {
        if let Some(Value::String(command)) = step.get_mut("created_by") {
            *command = mask(command.as_bytes()).to_str_lossy().into_owned();
        }
    }
}
