//! The ByteStream service, which carries blobs of any size. An upload that broke off starts again from its beginning.

use std::io::Read;

use bazel_remote_apis::google::bytestream::byte_stream_server::ByteStream;
use bazel_remote_apis::google::bytestream::{
    QueryWriteStatusRequest, QueryWriteStatusResponse, ReadRequest, ReadResponse, WriteRequest, WriteResponse,
};
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use tonic::metadata::MetadataMap;
use tonic::{Request, Status, Streaming};

use super::access::Right;
use super::grpc::{Answer, Service, check_empty};
use super::refusal::{Refusal, Served};
use super::shelf::Name;
use super::transfer::{next_of, pieces_of};
use crate::sink::Check;
use crate::wire::Resource;

fn malformed(why: &str) -> Refusal {
    Refusal::Malformed(why.into())
}

impl Service {
    fn resource(&self, metadata: &MetadataMap, right: Right, name: &str) -> Served<Resource> {
        let resource =
            Resource::parse(name, right == Right::Write).ok_or_else(|| malformed("that is no blob's name"))?;
        self.admit(metadata, right, &resource.instance)?;
        check_empty(resource.function, resource.digest).map(|_| resource)
    }

    /// Gives the size that the specification calls committed.
    async fn receive(&self, metadata: &MetadataMap, mut pieces: Streaming<WriteRequest>) -> Served<i64> {
        let mut piece = next_of(&mut pieces).await?.ok_or_else(|| malformed("the upload has no message"))?;
        let name = piece.resource_name.clone();
        let Resource { is_compressed, function, digest, .. } = self.resource(metadata, Right::Write, &name)?;
        if tokio::task::block_in_place(|| self.0.shelf.has_undamaged(&digest)) {
            return Ok(if is_compressed { -1 } else { digest.size.cast_signed() });
        }
        let check = Check::digest(function, &digest);
        let (mut upload, mut received) =
            (self.0.upload(Name::Blob(digest.hash), check, digest.size, is_compressed)?, 0);
        loop {
            if piece.write_offset != received || !(piece.resource_name.is_empty() || piece.resource_name == name) {
                return Err(malformed("the message does not follow the one before it"));
            }
            upload.take(&piece.data)?;
            received += piece.data.len() as i64;
            if piece.finish_write {
                return upload.finish().map(|()| received);
            }
            piece = next_of(&mut pieces).await?.ok_or(Refusal::Unfinished)?;
        }
    }

    fn open(&self, resource: &Resource, offset: u64, limit: u64) -> Served<Box<dyn Read + Send>> {
        let content: Box<dyn Read + Send> = if resource.digest.size == 0 {
            Box::new(std::io::empty())
        } else {
            let mut download = self.0.download_blob(&resource.digest, Some(resource.function))?;
            download.skip(offset)?;
            Box::new(download.take(if limit == 0 { u64::MAX } else { limit }))
        };
        Ok(if resource.is_compressed { Box::new(zstd::stream::read::Encoder::new(content, 1)?) } else { content })
    }
}

#[tonic::async_trait]
impl ByteStream for Service {
    type ReadStream = BoxStream<'static, Result<ReadResponse, Status>>;

    async fn read(&self, request: Request<ReadRequest>) -> Answer<Self::ReadStream> {
        let (metadata, _, ReadRequest { resource_name, read_offset, read_limit }) = request.into_parts();
        self.serve("get_blobs", || {
            let resource = self.resource(&metadata, Right::Read, &resource_name)?;
            let offset = u64::try_from(read_offset).ok().filter(|offset| *offset <= resource.digest.size);
            let limit = u64::try_from(read_limit).ok().filter(|limit| *limit == 0 || !resource.is_compressed);
            let limit = limit.ok_or_else(|| malformed("a limit is not negative, and a compressed read has none"))?;
            let content = self.open(&resource, offset.ok_or(Refusal::OutOfRange)?, limit)?;
            Ok(pieces_of(content).map_ok(|data| ReadResponse { data }).map_err(Status::from).boxed())
        })
    }

    async fn write(&self, request: Request<Streaming<WriteRequest>>) -> Answer<WriteResponse> {
        let (metadata, _, pieces) = request.into_parts();
        let received = self.receive(&metadata, pieces).await;
        self.reply("put_blobs", received.map(|committed_size| WriteResponse { committed_size }))
    }

    async fn query_write_status(&self, request: Request<QueryWriteStatusRequest>) -> Answer<QueryWriteStatusResponse> {
        self.serve("find_blobs", || {
            let blob = self.resource(request.metadata(), Right::Write, &request.get_ref().resource_name)?.digest;
            let complete = self.0.shelf.has(&blob);
            Ok(QueryWriteStatusResponse {
                committed_size: if complete { blob.size.cast_signed() } else { 0 },
                complete,
            })
        })
    }
}
