//! An S3 bucket as a remote cache.
//!
//! Format 1 is `PREFIX/forge-1/NAMESPACE/`, with `blobs/HASH` in zstd and `values/ADDRESS`. So a bucket's policy can
//! give each namespace its own writers, and a lifecycle rule can expire it.

use std::fs::File;
use std::io::{Read, Write};

use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path;
use object_store::{Certificate, ClientOptions, Error, ObjectStoreExt, RetryConfig};
use tokio::sync::Semaphore;

use super::RemoteOptions;
use super::backend::{Backend, Fault, Fetched, Place, Tried, root_cause};
use super::line::Line;
use crate::seal::LARGEST_VALUE;
use crate::sink::{Check, Sink};
use crate::wire::PIECE;
use crate::{Digest, Function, Key};

/// Each takes a connection.
const MOST_REQUESTS: usize = 64;
/// S3 takes 10,000 parts of 5 MiB or more, which allows a blob of 78 GiB.
const PART: u64 = 8 << 20;

#[derive(Default)]
pub struct S3Access {
    pub endpoint: Option<String>,
    pub region: Option<String>,
    pub key_id: Option<String>,
    pub secret_key: Option<String>,
    pub session_token: Option<String>,
}

pub(super) struct S3 {
    bucket: AmazonS3,
    prefix: String,
    line: Line,
    connections: Semaphore,
}

fn code_of(error: &Error) -> Option<String> {
    Some(root_cause(error).split_once("<Code>")?.1.split_once("</Code>")?.0.to_owned())
}

fn cause_of(error: &Error) -> String {
    code_of(error).map_or_else(|| root_cause(error), |code| format!("it says {code}"))
}

fn fault(error: Error) -> Fault {
    let why = cause_of(&error);
    match error {
        Error::Generic { .. } => Fault::Passing(why),
        _ => Fault::Refused(why),
    }
}

/// A missing bucket has the status of a missing object, and a missing object may have that of a forbidden one.
fn unless_absent<T>(answer: Result<T, Error>) -> Tried<Option<T>> {
    match answer {
        Err(Error::NotFound { source, .. }) if !source.to_string().contains("NoSuchBucket") => Ok(None),
        // The answer to a HEAD has no code. Any other code is about the keys.
        Err(error @ Error::PermissionDenied { .. }) if code_of(&error).is_none_or(|code| code == "AccessDenied") => {
            let needs = "reading needs s3:GetObject, and s3:ListBucket to tell a miss from a refusal";
            Err(Fault::Refused(format!("{} ({needs})", cause_of(&error))))
        }
        answer => answer.map(Some).map_err(fault),
    }
}

impl S3 {
    pub fn new(options: &RemoteOptions, line: Line) -> Result<Self, String> {
        let S3Access { endpoint, region, key_id, secret_key, session_token } = &options.s3;
        let authorities = options.authority.as_deref().map(Certificate::from_pem_bundle).transpose();
        let authorities = authorities.map_err(|error| root_cause(&error))?.into_iter().flatten();
        let client = ClientOptions::new().with_allow_http(true).with_timeout_disabled();
        let mut builder = AmazonS3Builder::new()
            .with_client_options(authorities.fold(client, ClientOptions::with_root_certificate))
            .with_retry(RetryConfig { max_retries: 0, ..RetryConfig::default() })
            .with_bucket_name(options.address.host())
            .with_region(region.as_deref().unwrap_or("us-east-1"))
            // With no keys at all, the library would ask a cloud's metadata address for some.
            .with_access_key_id(key_id.as_deref().unwrap_or("none"))
            .with_secret_access_key(secret_key.as_deref().unwrap_or("none"))
            .with_skip_signature(key_id.is_none());
        if let Some(endpoint) = endpoint {
            builder = builder.with_endpoint(endpoint);
        }
        if let Some(token) = session_token {
            builder = builder.with_token(token);
        }
        let (bucket, prefix) = (builder.build().map_err(|error| root_cause(&error))?, options.address.path().into());
        Ok(Self { bucket, prefix, line, connections: Semaphore::new(MOST_REQUESTS) })
    }

    fn path(&self, place: Place<'_>, kind: &str, name: &Key) -> Path {
        Path::from(format!("{}/forge-1/{}/{kind}/{name}", self.prefix, place.namespace))
    }

    /// Answers in the order of the requests.
    fn all<T>(&self, requests: impl Iterator<Item = impl Future<Output = Tried<T>>>) -> Tried<Vec<T>> {
        self.line.runtime.block_on(futures::stream::iter(requests).buffered(MOST_REQUESTS / 4).try_collect())
    }

    async fn send<T>(&self, bytes: usize, request: impl Future<Output = Result<T, Error>>) -> Tried<T> {
        let (_connection, meter) = (self.connections.acquire().await, self.line.meter(bytes as u64));
        meter.watch(async { request.await.map_err(fault) }).await.inspect(|_| meter.sent(bytes))
    }

    /// A blob, or without `blob` a value.
    async fn receive<W: Write>(&self, path: Path, blob: Option<(Function, &Digest)>, out: W) -> Tried<Fetched<W>> {
        let (_connection, meter) = (self.connections.acquire().await, self.line.meter(PIECE as u64));
        let receive = async {
            let Some(object) = unless_absent(self.bucket.get(&path).await)? else { return Ok(Fetched::Absent) };
            let mut sink = match blob {
                Some((function, blob)) => Sink::new(out, Check::digest(function, blob), blob.size, true),
                None => Sink::new(out, Check::nothing(), LARGEST_VALUE, false),
            };
            let mut pieces = object.into_stream();
            while let Ok(open) = &mut sink
                && let Some(piece) = pieces.try_next().await.map_err(fault)?
            {
                meter.received(piece.len());
                sink = open.take(&piece).and(sink);
            }
            Fetched::of(sink.and_then(Sink::finish))
        };
        meter.watch(receive).await
    }

    async fn send_whole(&self, path: Path, bytes: Vec<u8>) -> Tried<()> {
        self.send(bytes.len(), self.bucket.put(&path, bytes.into())).await.map(drop)
    }

    async fn send_in_parts(&self, path: Path, mut content: impl Read) -> Tried<()> {
        let mut next = || {
            let mut part = Vec::new();
            content.by_ref().take(PART).read_to_end(&mut part).map(|_| part).map_err(Fault::Local)
        };
        let mut part = next()?;
        if part.len() < PART as usize {
            return self.send_whole(path, part).await;
        }
        let mut upload = self.send(0, self.bucket.put_multipart(&path)).await?;
        let sent = async {
            while !part.is_empty() {
                self.send(part.len(), upload.put_part(std::mem::take(&mut part).into())).await?;
                part = next()?;
            }
            self.line.meter(PART).watch(async { upload.complete().await.map(drop).map_err(fault) }).await
        };
        let sent = sent.await;
        if sent.as_ref().is_err_and(|fault| !matches!(fault, Fault::Silent(_))) {
            // Its parts would be kept, and billed.
            self.send(0, upload.abort()).await.ok();
        }
        sent
    }
}

impl Backend for S3 {
    fn functions(&self) -> Tried<Vec<Function>> {
        Ok(Function::ALL.into())
    }

    fn get(&self, place: Place<'_>, address: &Key) -> Tried<Fetched<Vec<u8>>> {
        self.line.runtime.block_on(self.receive(self.path(place, "values", address), None, Vec::new()))
    }

    fn put(&self, place: Place<'_>, address: &Key, value: &[u8], _: &[Digest]) -> Tried<()> {
        self.line.runtime.block_on(self.send_whole(self.path(place, "values", address), value.to_vec()))
    }

    fn missing(&self, place: Place<'_>, blobs: &[Digest]) -> Tried<Vec<Digest>> {
        let missing = self.all(blobs.iter().map(async |blob| {
            let (_connection, path) = (self.connections.acquire().await, self.path(place, "blobs", &blob.hash));
            let found = self.line.meter(0).watch(async { unless_absent(self.bucket.head(&path).await) }).await?;
            Ok(found.is_none().then_some(*blob))
        }));
        Ok(missing?.into_iter().flatten().collect())
    }

    fn read_batch(&self, place: Place<'_>, batch: &[Digest]) -> Tried<Vec<Fetched<Vec<u8>>>> {
        let path = |blob: &Digest| self.path(place, "blobs", &blob.hash);
        self.all(batch.iter().map(|blob| self.receive(path(blob), Some((place.function, blob)), Vec::new())))
    }

    fn read_large(&self, place: Place<'_>, blob: &Digest, out: &File) -> Tried<Fetched<()>> {
        let receive = self.receive(self.path(place, "blobs", &blob.hash), Some((place.function, blob)), out);
        self.line.runtime.block_on(receive).map(Fetched::without_content)
    }

    fn write_batch(&self, place: Place<'_>, batch: &[(Digest, Vec<u8>)]) -> Tried<()> {
        let sent = self.all(batch.iter().map(async |(blob, bytes)| {
            let packed = zstd::bulk::compress(bytes, 1).map_err(Fault::Local)?;
            self.send_whole(self.path(place, "blobs", &blob.hash), packed).await
        }));
        sent.map(drop)
    }

    fn write_large(&self, place: Place<'_>, blob: &Digest, content: &File) -> Tried<()> {
        let packed = zstd::stream::read::Encoder::new(content, 1).map_err(Fault::Local)?;
        self.line.runtime.block_on(self.send_in_parts(self.path(place, "blobs", &blob.hash), packed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_forbidden_read_names_the_permission_that_a_miss_needs() {
        let warning = |answer: &str| {
            let forbidden = Error::PermissionDenied { path: "key".into(), source: answer.into() };
            let Err(Fault::Refused(why)) = unless_absent::<()>(Err(forbidden)) else { panic!("it is not refused") };
            why
        };
        assert!(warning("403 Forbidden: <Code>AccessDenied</Code>").contains("s3:ListBucket"));
        assert!(warning("403 Forbidden").contains("s3:ListBucket"));
        assert_eq!(warning("403 Forbidden: <Code>InvalidAccessKeyId</Code>"), "it says InvalidAccessKeyId");
    }
}
