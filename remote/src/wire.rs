//! Digests and resource names as the Remote Execution API writes them.

pub(crate) use bazel_remote_apis::build::bazel::remote::execution::v2 as reapi;

use forge_cache::{Digest, DigestFunction, Key};

pub(crate) const ZSTD: i32 = reapi::compressor::Value::Zstd as i32;
/// The largest message that gRPC libraries accept unless they are told otherwise.
pub(crate) const LARGEST_MESSAGE: usize = 4 << 20;
/// How much of a blob goes in one message of a stream.
pub(crate) const PIECE: usize = 128 << 10;

pub(crate) fn to_message(digest: &Digest) -> reapi::Digest {
    reapi::Digest { hash: digest.hash.to_string(), size_bytes: digest.size.cast_signed() }
}

/// `None` if the message is absent or is no valid digest.
pub(crate) fn from_message(digest: Option<&reapi::Digest>) -> Option<Digest> {
    let digest = digest?;
    Some(Digest { hash: Key::from_hex(&digest.hash)?, size: digest.size_bytes.try_into().ok()? })
}

/// The protocol's number for a digest function.
pub(crate) fn number_of(function: DigestFunction) -> i32 {
    match function {
        DigestFunction::Blake3 => reapi::digest_function::Value::Blake3 as i32,
        DigestFunction::Sha256 => reapi::digest_function::Value::Sha256 as i32,
    }
}

/// The digest function with that number in the protocol. Clients that are older than the field leave it at 0, and mean
/// SHA-256.
pub(crate) fn function_numbered(number: i32) -> Option<DigestFunction> {
    if number == 0 {
        return Some(DigestFunction::Sha256);
    }
    DigestFunction::ALL.into_iter().find(|function| number_of(*function) == number)
}

/// A blob's bytes for a batch, and the protocol's number for their compressor. zstd is used only if it saves space.
pub(crate) fn compress_for_batch(bytes: Vec<u8>, may_use_zstd: bool) -> (i32, Vec<u8>) {
    if may_use_zstd
        && let Ok(compressed) = zstd::bulk::compress(&bytes, 1)
        && compressed.len() < bytes.len()
    {
        return (ZSTD, compressed);
    }
    (reapi::compressor::Value::Identity as i32, bytes)
}

/// A blob's name in the ByteStream service.
#[derive(Debug, PartialEq)]
pub(crate) struct Resource {
    pub instance: String,
    pub is_compressed: bool,
    pub function: DigestFunction,
    pub digest: Digest,
}

impl Resource {
    /// The resource name for downloading the blob.
    pub fn to_read(&self) -> String {
        self.name("")
    }

    /// The resource name for one upload of the blob.
    pub fn to_write(&self) -> String {
        self.name(&format!("uploads/{}/", uuid::Uuid::new_v4()))
    }

    fn name(&self, upload: &str) -> String {
        let kind = if self.is_compressed { "compressed-blobs/zstd" } else { "blobs" };
        let function = if self.function == DigestFunction::Blake3 { "blake3/" } else { "" };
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
        let named = DigestFunction::named(rest.first()?);
        let [hash, size, metadata @ ..] = &rest[usize::from(named.is_some())..] else { return None };
        let digest = Digest { hash: Key::from_hex(hash)?, size: size.parse::<i64>().ok()?.try_into().ok()? };
        // The specification lets only an upload's name end with metadata.
        if !is_upload && !metadata.is_empty() {
            return None;
        }
        let function = named.unwrap_or(DigestFunction::Sha256);
        Some(Self { instance: parts[..end].join("/"), is_compressed, function, digest })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_those_of_the_specification() {
        let digest = DigestFunction::Sha256.digest(b"abc");
        let plain =
            Resource { instance: String::new(), is_compressed: false, function: DigestFunction::Sha256, digest };
        let full = Resource { instance: "a/b".into(), is_compressed: true, function: DigestFunction::Blake3, digest };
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
