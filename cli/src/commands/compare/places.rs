//! The folders in which one project is compared, and the names that forge's sandbox has for them.
//!
//! ```text
//! PACKAGE/NAME/plain/copy/...      the workspace's copy, at the workspace's own path below `copy`
//! PACKAGE/NAME/plain/build         as /forge/build, and likewise stage, deps and out
//! PACKAGE/NAME/plain.log           what the plain tools have printed
//! PACKAGE/NAME/forge/...           forge's result
//! ```

use std::ffi::OsString;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use bstr::{BString, ByteSlice};
use forge_engine::ViewPath;

const SOURCES: &str = "/forge/src";
const FORGES_GIT: &str = "/forge/git/bin/git";

pub struct Places {
    /// What stands for `/forge` in the plain build.
    pub plain: PathBuf,
    /// What stands for `/forge/src`.
    pub sources: PathBuf,
    /// Each text that the plain build writes for a folder, with the text that forge writes for it. Longer ones come first.
    spellings: Vec<(BString, BString)>,
    /// The Git that the plain build finds.
    git: Option<PathBuf>,
}

impl Places {
    pub fn new(plain: PathBuf, sources: PathBuf, git: Option<PathBuf>) -> Self {
        let bytes = |path: &Path| BString::from(path.as_os_str().as_bytes());
        let copy = ViewPath::from(sources.as_path());
        let build = ViewPath::from(plain.as_path()).join("build");
        let spellings = vec![
            (bytes(&sources), SOURCES.into()),
            // What lies beside the copy is a link to the machine's own.
            (bytes(&plain.join("copy/")), "/".into()),
            (bytes(&plain), "/forge".into()),
            (copy.relative_to(&build), "../src".into()),
            (build.relative_to(&copy), "../build".into()),
            // The way up to the root, as in a package file that finds its prefix from the build folder.
            ("../".repeat(plain.components().count()).into(), "../../".into()),
        ];
        Self { plain, sources, spellings, git }
    }

    pub fn build(&self) -> PathBuf {
        self.plain.join("build")
    }

    /// A text of a BUILD file, with the sandbox's folders replaced by those of the plain build.
    pub fn for_the_plain_build(&self, text: &[u8]) -> OsString {
        let mut result = Vec::new();
        let mut rest = text;
        while let Some(start) = rest.find("/forge/") {
            result.extend_from_slice(&rest[..start]);
            rest = &rest[start..];
            let name_length = rest["/forge/".len()..].iter().take_while(|byte| is_in_a_name(**byte)).count();
            let (folder, after) = rest.split_at("/forge/".len() + name_length);
            let real = match &folder["/forge/".len()..] {
                _ if !starts_a_path(&result) => None,
                b"src" => Some(self.sources.clone()),
                name @ (b"build" | b"deps" | b"links" | b"out") => Some(self.plain.join(name.to_path_lossy())),
                _ => None,
            };
            result.extend_from_slice(real.as_ref().map_or(folder, |real| real.as_os_str().as_bytes()));
            rest = after;
        }
        result.extend_from_slice(rest);
        OsString::from_vec(result)
    }

    /// Whether the folder `name` is above the plain build's own. A project that installs to its build folder makes
    /// these under `DESTDIR`, and forge's side has nothing for them.
    pub fn leads_to_a_place(&self, name: &[u8]) -> bool {
        let mut above = self.sources.ancestors().skip(1).filter(|folder| *folder != self.plain);
        above.any(|folder| name == folder.as_os_str().as_bytes())
    }

    /// A text of the plain build, with its folders named as in forge's sandbox.
    pub fn normalise_plain(&self, text: &[u8]) -> BString {
        let mut text = text.to_vec();
        for (plain, forge) in &self.spellings {
            text = text.replace(plain, forge);
        }
        text.into()
    }

    /// A text of forge's build, with its stand-in for Git named as the real one, and one name for the sources.
    pub fn normalise_forge(&self, text: &[u8]) -> BString {
        let link = ViewPath::named_sources(self.sources.file_name().unwrap_or_default().as_bytes());
        let text = text.replace(link, SOURCES);
        match &self.git {
            Some(git) => text.replace(FORGES_GIT, git.as_os_str().as_bytes()).into(),
            None => text.into(),
        }
    }
}

fn is_in_a_name(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_-.".contains(&byte)
}

/// Whether a path that follows `before` is a whole one, as after `-I`, and not the end of one such as `/home/forge/src`.
fn starts_a_path(before: &[u8]) -> bool {
    let word = before.rsplit(|byte| !is_in_a_name(*byte) && *byte != b'/').next().unwrap_or_default();
    word.iter().all(|byte| *byte == b'/') || !word.contains(&b'/')
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_paths_of_the_sandbox_are_replaced() {
        let places = Places::new("/t/plain".into(), "/t/plain/copy/p".into(), None);
        let text = "-I/forge/src/a:/forge/deps;/home/forge/src /forge/src2 file:///forge/out/x";
        let plain = "-I/t/plain/copy/p/a:/t/plain/deps;/home/forge/src /forge/src2 file:///t/plain/out/x";
        assert_eq!(places.for_the_plain_build(text.as_bytes()), plain);
        assert_eq!(places.normalise_plain(plain.as_bytes()), text);
    }
}
