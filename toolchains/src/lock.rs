//! `forge.lock`, format 1: TOML, sorted and with one line for each file, so that a change is easy to review.
//!
//! A `[[pin]]` repeats what a rule asked for, and lists the files that answered. It names no host, so that one lock
//! file serves every site.

use serde::{Deserialize, Serialize};

use crate::{Error, File, Result, Source};

pub const LOCK_FILE: &str = "forge.lock";
const VERSION: u32 = 1;

/// The contents of a lock file.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Lock {
    pub pins: Vec<Pin>,
}

/// A source, with the files that it stood for when it was pinned.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Pin {
    /// What the rule asked for, as [`Source::for_the_lock`] gives it.
    #[serde(flatten)]
    pub source: Source,
    /// The `--param` flags under which the pin was made. Only `forge lock` with the same ones may find it unused.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub parameters: Vec<String>,
    #[serde(skip_serializing)]
    pub files: Vec<File>,
}

/// The version alone. It is read first, so that a later format is refused by its number and not by an unknown field.
#[derive(Deserialize)]
struct Versioned {
    version: toml::Spanned<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Format {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    pin: Vec<toml::Spanned<Pin>>,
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
        let pins = toml::from_str::<Format>(text).map_err(malformed)?.pin;
        for (position, pin) in pins.iter().enumerate() {
            let Pin { source, files, .. } = pin.get_ref();
            let flaw = if pins[..position].iter().any(|earlier| earlier.get_ref().source == *source) {
                "twice"
            } else if files.is_empty() && !matches!(source, Source::PipPackages { .. }) {
                "to no file"
            } else if !files.iter().all(|file| source.is_pinned_soundly_by(file)) {
                "to a file whose hash is missing or malformed"
            } else {
                continue;
            };
            return Err(Error::BadLock { message: format!("{source} is pinned {flaw}"), span: pin.span() });
        }
        Ok(Self { pins: pins.into_iter().map(toml::Spanned::into_inner).collect() })
    }

    pub fn to_text(&self) -> String {
        let mut pins: Vec<_> = self.pins.iter().collect();
        pins.sort();
        let mut text = format!("# Written by `forge lock`.\nversion = {VERSION}\n");
        for pin in pins {
            text += &format!("\n[[pin]]\n{}files = [\n", toml::to_string(pin).expect("TOML holds any strings"));
            for file in &pin.files {
                text += "  ";
                file.serialize(toml::ser::ValueSerializer::new(&mut text)).expect("TOML holds any strings");
                text += ",\n";
            }
            text += "]\n";
        }
        text
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FORMAT_1: &str = include_str!("lock_format_1.toml");

    #[test]
    fn format_1_is_read_and_written_unchanged() {
        assert_eq!(Lock::parse(FORMAT_1).unwrap().to_text(), FORMAT_1);
    }

    #[test]
    fn a_later_format_is_refused_by_its_number() {
        let error = Lock::parse("version = 2\n[[unheard_of]]\n").unwrap_err();
        assert_eq!(error.to_string(), "this forge reads lock format 1, not 2");
    }

    #[test]
    fn a_bad_merge_is_refused() {
        let (_, pins) = FORMAT_1.split_once("\n\n").unwrap();
        assert!(Lock::parse(&format!("{FORMAT_1}{pins}")).unwrap_err().to_string().ends_with("pinned twice"));
        let shortened = FORMAT_1.replace("sha256 = \"11", "sha256 = \"");
        assert!(Lock::parse(&shortened).unwrap_err().to_string().ends_with("missing or malformed"));
    }
}
