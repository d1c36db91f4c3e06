//! An S3 bucket as a remote cache.
//!
//! Format 1 is `PREFIX/forge-1/NAMESPACE/`, with `blobs/HASH` in zstd and `values/ADDRESS`. So a bucket's policy can
//! give each namespace its own writers, and a lifecycle rule can expire it.

use std::fs::File;
use std::io::{Read, Write};

use forge_network::{Bucket, root_cause};
use futures::{StreamExt, TryStreamExt};
use object_store::path::Path;
use object_store::{Error, ObjectStoreExt};
use tokio::sync::Semaphore;

use super::RemoteOptions;
use super::backend::{Backend, Fetched, Keyspace, RequestError, RequestResult};
use super::transport::Transport;
use crate::sink::{Check, Sink};
use crate::wire::PIECE;
use forge_cache::checksummed::LARGEST_VALUE;
use forge_cache::{Digest, DigestFunction, Key};

/// How many requests may be under way at once. Each takes a connection.
const MOST_REQUESTS: usize = 64;
/// The size of one part of a multipart upload. S3 takes 10,000 parts of 5 MiB or more, so this allows a blob of 78 GiB.
const PART: u64 = 8 << 20;

pub(crate) struct S3 {
    bucket: Bucket,
    prefix: String,
    transport: Transport,
    connections: Semaphore,
}

/// The error code in S3's XML answer, such as `AccessDenied`.
fn code_of(error: &Error) -> Option<String> {
    Some(root_cause(error).split_once("<Code>")?.1.split_once("</Code>")?.0.to_owned())
}

fn cause_of(error: &Error) -> String {
    code_of(error).map_or_else(|| root_cause(error), |code| format!("it says {code}"))
}

/// Decides from the library's error whether a retry may help.
fn classify(error: Error) -> RequestError {
    let why = cause_of(&error);
    match error {
        Error::Generic { .. } => RequestError::Transient(why),
        Error::PermissionDenied { .. } | Error::Unauthenticated { .. } => RequestError::LoginRefused(why),
        _ => RequestError::Refused(why),
    }
}

/// Turns the answer for a missing object into `None`. The HTTP status is not enough to tell: a missing bucket has the
/// status of a missing object, and a missing object may have that of a forbidden one.
fn unless_absent<T>(answer: Result<T, Error>) -> RequestResult<Option<T>> {
    match answer {
        Err(Error::NotFound { source, .. }) if !source.to_string().contains("NoSuchBucket") => Ok(None),
        // The answer to a HEAD has no code. Any other code is about the credentials.
        Err(error @ Error::PermissionDenied { .. }) if code_of(&error).is_none_or(|code| code == "AccessDenied") => {
            let needs = "reading needs s3:GetObject, and s3:ListBucket to tell a miss from a refusal";
            Err(RequestError::LoginRefused(format!("{} ({needs})", cause_of(&error))))
        }
        answer => answer.map(Some).map_err(classify),
    }
}

impl S3 {
    pub fn new(options: &RemoteOptions, transport: Transport) -> Result<Self, String> {
        let bucket = transport.runtime.block_on(Bucket::open(options.address.host(), &options.bucket))?;
        let prefix = options.address.path().into();
        Ok(Self { bucket, prefix, transport, connections: Semaphore::new(MOST_REQUESTS) })
    }

    fn path(&self, keyspace: Keyspace<'_>, kind: &str, name: &Key) -> Path {
        Path::from(format!("{}/forge-1/{}/{kind}/{name}", self.prefix, keyspace.namespace))
    }

    /// Runs several requests at once. The answers are in the order of the requests.
    fn all<T>(&self, requests: impl Iterator<Item = impl Future<Output = RequestResult<T>>>) -> RequestResult<Vec<T>> {
        self.transport.runtime.block_on(futures::stream::iter(requests).buffered(MOST_REQUESTS / 4).try_collect())
    }

    /// Runs a request that uploads `bytes` bytes.
    async fn send<T>(&self, bytes: usize, request: impl Future<Output = Result<T, Error>>) -> RequestResult<T> {
        let _connection = self.connections.acquire().await;
        let meter = self.transport.meter(bytes as u64);
        let answer = meter.watch(async { request.await.map_err(classify) }).await?;
        meter.sent(bytes);
        Ok(answer)
    }

    /// Downloads an object into `out`. With `blob`, it is decompressed and checked against that digest. Without, it is
    /// a value, whose checksum the caller checks.
    async fn receive<W: Write>(
        &self,
        path: Path,
        blob: Option<(DigestFunction, &Digest)>,
        out: W,
    ) -> RequestResult<Fetched<W>> {
        let _connection = self.connections.acquire().await;
        let meter = self.transport.meter(PIECE as u64);
        let receive = async {
            let Some(object) = unless_absent(self.bucket.client.get(&path).await)? else { return Ok(Fetched::Absent) };
            let mut sink = match blob {
                Some((function, blob)) => Sink::new(out, Check::digest(function, blob), blob.size, true),
                None => Sink::new(out, Check::nothing(), LARGEST_VALUE, false),
            };
            let mut pieces = object.into_stream();
            while let Ok(open) = &mut sink
                && let Some(piece) = pieces.try_next().await.map_err(classify)?
            {
                meter.received(piece.len());
                sink = open.write_piece(&piece).and(sink);
            }
            Fetched::of(sink.and_then(Sink::finish))
        };
        meter.watch(receive).await
    }

    async fn send_whole(&self, path: Path, bytes: Vec<u8>) -> RequestResult<()> {
        self.send(bytes.len(), self.bucket.client.put(&path, bytes.into())).await.map(drop)
    }

    async fn send_in_parts(&self, path: Path, mut content: impl Read) -> RequestResult<()> {
        let mut next = || {
            let mut part = Vec::new();
            content.by_ref().take(PART).read_to_end(&mut part).map(|_| part).map_err(RequestError::Local)
        };
        let mut part = next()?;
        if part.len() < PART as usize {
            return self.send_whole(path, part).await;
        }
        let mut upload = self.send(0, self.bucket.client.put_multipart(&path)).await?;
        let sent = async {
            while !part.is_empty() {
                self.send(part.len(), upload.put_part(std::mem::take(&mut part).into())).await?;
                part = next()?;
            }
            self.transport.meter(PART).watch(async { upload.complete().await.map(drop).map_err(classify) }).await
        };
        let sent = sent.await;
        if sent.as_ref().is_err_and(|error| !matches!(error, RequestError::TimedOut(_))) {
            // S3 keeps the parts of an unfinished upload, and bills for them.
            self.send(0, upload.abort()).await.ok();
        }
        sent
    }
}

impl Backend for S3 {
    fn secrets(&self) -> Vec<String> {
        self.bucket.secrets()
    }

    fn login_hint(&self) -> String {
        self.bucket.login_hint()
    }

    fn functions(&self) -> RequestResult<Vec<DigestFunction>> {
        Ok(DigestFunction::ALL.into())
    }

    fn get(&self, keyspace: Keyspace<'_>, address: &Key) -> RequestResult<Fetched<Vec<u8>>> {
        self.transport.runtime.block_on(self.receive(self.path(keyspace, "values", address), None, Vec::new()))
    }

    fn put(&self, keyspace: Keyspace<'_>, address: &Key, value: &[u8], _: &[Digest]) -> RequestResult<()> {
        self.transport.runtime.block_on(self.send_whole(self.path(keyspace, "values", address), value.to_vec()))
    }

    fn missing(&self, keyspace: Keyspace<'_>, blobs: &[Digest]) -> RequestResult<Vec<Digest>> {
        let missing = self.all(blobs.iter().map(async |blob| {
            let _connection = self.connections.acquire().await;
            let path = self.path(keyspace, "blobs", &blob.hash);
            let found =
                self.transport.meter(0).watch(async { unless_absent(self.bucket.client.head(&path).await) }).await?;
            Ok(found.is_none().then_some(*blob))
        }));
        Ok(missing?.into_iter().flatten().collect())
    }

    fn read_batch(&self, keyspace: Keyspace<'_>, batch: &[Digest]) -> RequestResult<Vec<Fetched<Vec<u8>>>> {
        let path = |blob: &Digest| self.path(keyspace, "blobs", &blob.hash);
        self.all(batch.iter().map(|blob| self.receive(path(blob), Some((keyspace.function, blob)), Vec::new())))
    }

    fn read_large(&self, keyspace: Keyspace<'_>, blob: &Digest, out: &File) -> RequestResult<Fetched<()>> {
        let receive = self.receive(self.path(keyspace, "blobs", &blob.hash), Some((keyspace.function, blob)), out);
        self.transport.runtime.block_on(receive).map(Fetched::without_content)
    }

    fn write_batch(&self, keyspace: Keyspace<'_>, batch: &[(Digest, Vec<u8>)]) -> RequestResult<()> {
        let sent = self.all(batch.iter().map(async |(blob, bytes)| {
            let packed = zstd::bulk::compress(bytes, 1).map_err(RequestError::Local)?;
            self.send_whole(self.path(keyspace, "blobs", &blob.hash), packed).await
        }));
        sent.map(drop)
    }

    fn write_large(&self, keyspace: Keyspace<'_>, blob: &Digest, content: &File) -> RequestResult<()> {
        let packed = zstd::stream::read::Encoder::new(content, 1).map_err(RequestError::Local)?;
        self.transport.runtime.block_on(self.send_in_parts(self.path(keyspace, "blobs", &blob.hash), packed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forbidden_read_names_the_permission_that_a_miss_needs() {
        let warning = |answer: &str| {
            let forbidden = Error::PermissionDenied { path: "key".into(), source: answer.into() };
            let Err(RequestError::LoginRefused(why)) = unless_absent::<()>(Err(forbidden)) else {
                panic!("it is not refused")
            };
            why
        };
        assert!(warning("403 Forbidden: <Code>AccessDenied</Code>").contains("s3:ListBucket"));
        assert!(warning("403 Forbidden").contains("s3:ListBucket"));
        assert_eq!(warning("403 Forbidden: <Code>InvalidAccessKeyId</Code>"), "it says InvalidAccessKeyId");
    }
}
