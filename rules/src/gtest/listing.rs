//! The cases that a binary says it has.

use bstr::ByteSlice;
use forge_engine::{Case, Verdict};
use serde::Serialize;

use super::report;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
pub(super) struct Name {
    pub suite: String,
    pub case: String,
}

impl Name {
    pub fn is_disabled(&self) -> bool {
        [&self.suite, &self.case].iter().any(|name| name.starts_with("DISABLED_") || name.contains("/DISABLED_"))
    }

    pub fn with(&self, verdict: Verdict, message: &str) -> Case {
        Case { suite: self.suite.clone(), name: self.case.clone(), verdict, seconds: 0.0, message: message.to_owned() }
    }
}

impl std::fmt::Display for Name {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}", self.suite, self.case)
    }
}

/// Since 1.8.1 GoogleTest also writes its listing as XML, which no banner can confuse.
pub(super) fn names(xml: Option<&[u8]>, printed: &[u8]) -> Result<Vec<Name>, String> {
    match xml {
        Some(xml) => Ok(report::parse(xml)?.into_iter().map(|(name, _)| name).collect()),
        None => Ok(from_text(&printed.to_str_lossy())),
    }
}

fn from_text(text: &str) -> Vec<Name> {
    let (mut names, mut suite) = (Vec::new(), None);
    for line in text.lines().map(|line| line.split("  # ").next().unwrap_or(line).trim_end()) {
        let is_one_word = |word: &&str| !word.is_empty() && !word.contains(' ');
        match (line.strip_prefix("  ").filter(is_one_word), suite) {
            (Some(case), Some(suite)) => names.push(Name { suite: String::from(suite), case: case.to_owned() }),
            _ => suite = line.strip_suffix('.').filter(is_one_word),
        }
    }
    names
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn banners_and_comments_are_not_cases() {
        let text = "Running main() from x.cc\nPRNG seed: 5.\n  indented\nSmoke/Conv.  # TypeParam = float\n  \
            Run/0  # GetParam() = 0x55d0\n  DISABLED_Slow/0\nPlain.\n  One\n";
        let names = from_text(text);
        let found: Vec<_> = names.iter().map(|name| (name.to_string(), name.is_disabled())).collect();
        assert_eq!(
            found,
            [
                ("Smoke/Conv.Run/0".into(), false),
                ("Smoke/Conv.DISABLED_Slow/0".into(), true),
                ("Plain.One".into(), false)
            ]
        );
    }
}
