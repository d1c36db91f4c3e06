//! Namespaces keep the results of untrusted builds, such as those of pull requests, apart from the trusted ones.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

const TRUSTED: &str = "trusted";
const LONGEST: usize = 200;
/// No namespace may hold these words, since the Remote Execution API finds the end of an instance name by them.
const KEYWORDS: [&str; 7] =
    ["blobs", "uploads", "actions", "actionResults", "operations", "capabilities", "compressed-blobs"];

/// A name that is safe as a part of a URL, of an instance name and of an S3 key. The default is the trusted namespace.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize)]
pub struct Namespace(String);

impl Namespace {
    pub fn is_trusted(&self) -> bool {
        self.0.is_empty()
    }

    pub fn name(&self) -> &str {
        if self.is_trusted() { TRUSTED } else { &self.0 }
    }

    /// The namespace for an instance name of the Remote Execution API. Such a name may have several parts, and is empty
    /// for the trusted namespace.
    pub fn of_instance(instance: &str) -> Result<Self, String> {
        let is_valid = |part: &str| {
            part.starts_with(|first: char| first.is_ascii_alphanumeric())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "._-".contains(c))
                && !KEYWORDS.contains(&part)
        };
        match instance {
            "" | TRUSTED => Ok(Self::default()),
            _ if instance.len() <= LONGEST && instance.split('/').all(is_valid) => Ok(Self(instance.to_owned())),
            _ => Err(rule()),
        }
    }
}

fn rule() -> String {
    format!(
        "a namespace is up to {LONGEST} letters, digits, `.`, `_` and `-`, starts with a letter or a digit, \
         and is no keyword of the protocol, such as `blobs`"
    )
}

impl FromStr for Namespace {
    type Err = String;

    /// The empty name is refused: it is what a CI variable that was not set looks like.
    fn from_str(name: &str) -> Result<Self, String> {
        if name.is_empty() || name.contains('/') { Err(rule()) } else { Self::of_instance(name) }
    }
}

impl fmt::Display for Namespace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
