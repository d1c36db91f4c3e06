//! Digests and resource names as the Remote Execution API writes them.

pub(crate) use bazel_remote_apis::build::bazel::remote::execution::v2 as reapi;

use crate::{Digest, Function, Key};

pub(crate) const ZSTD: i32 = reapi::compressor::Value::Zstd as i32;
/// What gRPC libraries accept unless they are told otherwise.
pub(crate) const LARGEST_MESSAGE: usize = 4 << 20;
/// How much of a blob goes in one message of a stream.
pub(crate) const PIECE: usize = 128 << 10;

pub(crate) fn to_message(digest: &Digest) -> reapi::Digest {
    reapi::Digest { hash: digest.hash.to_string(), size_bytes: digest.size.cast_signed() }
}

pub(crate) fn from_message(digest: Option<&reapi::Digest>) -> Option<Digest> {
    let digest = digest?;
    Some(Digest { hash: Key::from_hex(&digest.hash)?, size: digest.size_bytes.try_into().ok()? })
}

impl Function {
    pub(crate) fn number(self) -> i32 {
        match self {
            Self::Blake3 => reapi::digest_function::Value::Blake3 as i32,
            Self::Sha256 => reapi::digest_function::Value::Sha256 as i32,
        }
    }

    /// Clients that are older than the field leave it at 0.
    pub(crate) fn numbered(number: i32) -> Option<Self> {
        Self::ALL.into_iter().find(|function| function.number() == number).or((number == 0).then_some(Self::Sha256))
    }
}

/// A blob's name in the ByteStream service.
#[derive(Debug, PartialEq)]
pub(crate) struct Resource {
    pub instance: String,
    pub is_compressed: bool,
    pub function: Function,
    pub digest: Digest,
}

impl Resource {
    pub fn to_read(&self) -> String {
        self.name("")
    }

    pub fn to_write(&self) -> String {
        self.name(&format!("uploads/{}/", uuid::Uuid::new_v4()))
    }

    fn name(&self, upload: &str) -> String {
        let kind = if self.is_compressed { "compressed-blobs/zstd" } else { "blobs" };
        let function = if self.function == Function::Blake3 { "blake3/" } else { "" };
        format!("{}/{upload}{kind}/{function}{}", self.instance, self.digest).trim_start_matches('/').to_owned()
    }

    pub fn parse(name: &str, is_upload: bool) -> Option<Self> {
        let parts: Vec<_> = name.trim_start_matches('/').split('/').collect();
        let end = parts.iter().position(|part| matches!(*part, "uploads" | "blobs" | "compressed-blobs"))?;
        let rest = match (&parts[end..], is_upload) {
            (["uploads", _, rest @ ..], true) | (rest, false) => rest,
            _ => return None,
        };
        let (is_compressed, rest) = match rest {
            ["blobs", rest @ ..] => (false, rest),
            ["compressed-blobs", "zstd", rest @ ..] => (true, rest),
            _ => return None,
        };
        let named = Function::named(rest.first()?);
        let [hash, size, metadata @ ..] = &rest[usize::from(named.is_some())..] else { return None };
        let digest = Digest { hash: Key::from_hex(hash)?, size: size.parse::<i64>().ok()?.try_into().ok()? };
        let (instance, function) = (parts[..end].join("/"), named.unwrap_or(Function::Sha256));
        (is_upload || metadata.is_empty()).then_some(Self { instance, is_compressed, function, digest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_those_of_the_specification() {
        let digest = Function::Sha256.digest(b"abc");
        let plain = Resource { instance: String::new(), is_compressed: false, function: Function::Sha256, digest };
        let full = Resource { instance: "a/b".into(), is_compressed: true, function: Function::Blake3, digest };
        assert_eq!(plain.to_read(), format!("blobs/{}/3", digest.hash));
        assert_eq!(full.to_read(), format!("a/b/compressed-blobs/zstd/blake3/{}/3", digest.hash));
        for resource in [plain, full] {
            assert_eq!(Resource::parse(&resource.to_read(), true), None);
            assert_eq!(Resource::parse(&resource.to_write(), false), None);
            assert_eq!(Resource::parse(&resource.to_read(), false).as_ref(), Some(&resource));
            assert_eq!(Resource::parse(&(resource.to_write() + "/a/note"), true), Some(resource));
        }
    }
}
