//! `forge.lock`, format 1: TOML, sorted so that a change is easy to review. It names no mirror, so that one lock
//! file serves every site.

use serde::{Deserialize, Serialize};

use crate::{Error, Release, Result};

pub const LOCK_FILE: &str = "forge.lock";
const VERSION: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lock {
    pypi: Vec<Pin>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Pin {
    pub package: String,
    pub version: String,
    pub file: String,
    pub sha256: String,
}

#[derive(Deserialize)]
struct Versioned {
    version: toml::Spanned<u32>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Format {
    version: u32,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pypi: Vec<Pin>,
}

impl Lock {
    pub fn parse(text: &str) -> Result<Self> {
        let malformed = |error: toml::de::Error| Error::BadLock {
            message: error.message().to_owned(),
            span: error.span().unwrap_or_default(),
        };
        let Versioned { version } = toml::from_str(text).map_err(malformed)?;
        if *version.get_ref() != VERSION {
            let message = format!("this forge reads lock format {VERSION}, not {}", version.get_ref());
            return Err(Error::BadLock { message, span: version.span() });
        }
        Ok(Self { pypi: toml::from_str::<Format>(text).map_err(malformed)?.pypi })
    }

    pub fn to_text(&self) -> String {
        let mut pypi = self.pypi.clone();
        pypi.sort();
        let body = toml::to_string(&Format { version: VERSION, pypi }).expect("TOML holds any strings");
        format!("# Written by `forge lock`.\n{body}")
    }

    pub fn find(&self, release: &Release) -> Option<&Pin> {
        self.pypi.iter().find(|pin| release.is_pinned_by(pin))
    }

    pub fn add(&mut self, pin: Pin) {
        self.pypi.push(pin);
    }

    pub fn keep_only(&mut self, releases: &[Release]) {
        self.pypi.retain(|pin| releases.iter().any(|release| release.is_pinned_by(pin)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = "# Written by `forge lock`.\nversion = 1\n\n[[pypi]]\npackage = \"a-b\"\nversion = \"1.0\"\n\
        file = \"a_b-1.0.tar.gz\"\nsha256 = \"00\"\n";

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        let lock = Lock::parse(FORMAT_1).unwrap();
        assert_eq!(lock.find(&Release::new("A_b", "1.0")).unwrap().file, "a_b-1.0.tar.gz");
        assert_eq!(lock.to_text(), FORMAT_1);
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        let error = Lock::parse("version = 2\n[[unheard_of]]\n").unwrap_err();
        assert_eq!(error.to_string(), "this forge reads lock format 1, not 2");
    }
}
