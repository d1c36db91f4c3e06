//! A path as an action sees it.

use std::borrow::Borrow;
use std::ffi::OsStr;
use std::fmt;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use bstr::{BStr, BString, ByteSlice};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

const NAMED_SOURCES: &str = "/forge/named";

/// A path in a view. It is absolute, with no `.`, `..` or empty part, so each path has one spelling.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ViewPath(Arc<[u8]>);

impl ViewPath {
    pub fn root() -> Self {
        Self(Arc::from(*b"/"))
    }

    /// The folder that holds everything but the toolchain. Layers lie under it.
    pub fn forge() -> Self {
        static PATH: LazyLock<ViewPath> = LazyLock::new(|| ViewPath::new("/forge"));
        PATH.clone()
    }

    pub fn sources() -> Self {
        static PATH: LazyLock<ViewPath> = LazyLock::new(|| ViewPath::new("/forge/src"));
        PATH.clone()
    }

    /// A link to the sources that has the name of their checkout. Only a project that uses that name has one.
    pub fn named_sources(name: impl AsRef<[u8]>) -> Self {
        Self::new(NAMED_SOURCES).join(name)
    }

    /// This path, with [`Self::sources`] in place of [`Self::named_sources`].
    pub fn without_checkout_name(self) -> Self {
        match self.under(NAMED_SOURCES) {
            Some(rest) => Self::sources().join(rest.split_once_str("/").map_or(&[][..], |(_, inside)| inside)),
            None => self,
        }
    }

    pub fn build() -> Self {
        static PATH: LazyLock<ViewPath> = LazyLock::new(|| ViewPath::new("/forge/build"));
        PATH.clone()
    }

    pub fn new(path: impl AsRef<[u8]>) -> Self {
        Self::normalise(b"", path.as_ref())
    }

    /// Appends `path`, and resolves `..` by the text alone, without following links. An absolute `path` replaces this
    /// one.
    pub fn join(&self, path: impl AsRef<[u8]>) -> Self {
        let path = path.as_ref();
        let base: &[u8] = if path.starts_with(b"/") || self.is_root() { b"" } else { &self.0 };
        Self::normalise(base, path)
    }

    fn normalise(base: &[u8], rest: &[u8]) -> Self {
        // Nearly every path is in normal form already. The test for that has no branch, so it is compiled to vector
        // instructions.
        let rest = rest.strip_prefix(b"/").unwrap_or(rest);
        let pairs = rest.iter().zip(rest.get(1..).unwrap_or_default());
        let may_be_odd = pairs.fold(false, |found, (a, b)| found | ((*a == b'/') & matches!(b, b'/' | b'.')));
        let mut bytes = Vec::with_capacity(base.len() + rest.len() + 1);
        bytes.extend_from_slice(base);
        if !may_be_odd && !matches!(rest, [] | [b'.' | b'/', ..] | [.., b'/']) {
            bytes.push(b'/');
            bytes.extend_from_slice(rest);
            return Self(bytes.into());
        }
        for part in rest.split(|&byte| byte == b'/') {
            match part {
                b"" | b"." => {}
                b".." => bytes.truncate(bytes.rfind_byte(b'/').unwrap_or(0)),
                name => {
                    bytes.push(b'/');
                    bytes.extend_from_slice(name);
                }
            }
        }
        if bytes.is_empty() { Self::root() } else { Self(bytes.into()) }
    }

    pub fn is_root(&self) -> bool {
        self.0.len() == 1
    }

    pub fn parent(&self) -> Option<Self> {
        if self.is_root() {
            return None;
        }
        let slash = self.0.rfind_byte(b'/')?;
        Some(Self(self.0[..slash.max(1)].into()))
    }

    pub fn name(&self) -> &BStr {
        self.0[self.0.rfind_byte(b'/').map_or(0, |slash| slash + 1)..].as_bstr()
    }

    /// The rest of the path after `folder`, which is empty for the folder itself.
    pub fn under(&self, folder: impl AsRef<[u8]>) -> Option<&BStr> {
        let folder = folder.as_ref();
        match self.0.strip_prefix(folder.strip_suffix(b"/").unwrap_or(folder))? {
            [b'/', rest @ ..] | rest @ [] => Some(rest.as_bstr()),
            _ => None,
        }
    }

    pub fn under_forge(&self) -> Option<&BStr> {
        self.under("/forge")
    }

    /// The relative path that leads from `folder` to here.
    pub fn relative_to(&self, folder: &Self) -> BString {
        let mut base = folder.clone();
        let mut path = Vec::new();
        loop {
            if let Some(rest) = self.under(&base) {
                path.extend_from_slice(if rest.is_empty() { b"." } else { rest });
                return path.into();
            }
            path.extend_from_slice(b"../");
            base = base.parent().unwrap_or_else(Self::root);
        }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    pub fn as_path(&self) -> &Path {
        Path::new(OsStr::from_bytes(&self.0))
    }
}

impl From<&Path> for ViewPath {
    fn from(path: &Path) -> Self {
        Self::new(path.as_os_str().as_bytes())
    }
}

impl AsRef<[u8]> for ViewPath {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Borrow<[u8]> for ViewPath {
    fn borrow(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Display for ViewPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_bstr().fmt(f)
    }
}

impl fmt::Debug for ViewPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.as_bstr().fmt(f)
    }
}

impl Serialize for ViewPath {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_bytes(&self.0)
    }
}

impl<'de> Deserialize<'de> for ViewPath {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&[u8]>::deserialize(deserializer).map(Self::new)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_path_is_one_value() {
        let path = ViewPath::new("/a/b");
        for other in ["a/b", "/a//b/", "/a/./c/../b", "/../a/b", "//a/b", "./a/b", "a/b/", "a/b/."] {
            assert_eq!(ViewPath::new(other), path);
        }
        assert_eq!(ViewPath::new("/x").join("../a/b"), path);
        assert_eq!(ViewPath::new("/x").join("/a/b"), path);
        assert_eq!(ViewPath::new("/a").parent(), Some(ViewPath::root()));
        assert_eq!(ViewPath::root().parent(), None);
    }

    #[test]
    fn a_folder_holds_only_whole_names() {
        let path = ViewPath::new("/forge/src2/a");
        assert_eq!(path.under("/forge/src"), None);
        assert_eq!(path.under("/forge/src2").unwrap(), "a");
        assert_eq!(path.under("/").unwrap(), "forge/src2/a");
        assert_eq!(path.under(&path).unwrap(), "");
        assert_eq!(path.relative_to(&ViewPath::new("/forge/build/lib")), "../../src2/a");
    }
}
