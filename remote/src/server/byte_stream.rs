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
use super::disk_store::Name;
use super::error::{ServeError, ServeResult};
use super::grpc::{Answer, Service, check_empty};
use super::transfer::{next_piece, pieces_of};
use crate::sink::Check;
use crate::wire::Resource;

fn malformed(why: &str) -> ServeError {
    ServeError::Malformed(why.into())
}

impl Service {
    /// Parses a resource name, and checks that the request has `right` to it.
    fn resource(&self, metadata: &MetadataMap, right: Right, name: &str) -> ServeResult<Resource> {
        let resource =
            Resource::parse(name, right == Right::Write).ok_or_else(|| malformed("that is no blob's name"))?;
        self.authorize(metadata, right, &resource.instance)?;
        check_empty(resource.function, resource.digest)?;
        Ok(resource)
    }

    /// Stores an uploaded blob, and returns the specification's `committed_size`. For a compressed upload of a blob
    /// that is here already, that is -1.
    async fn receive(&self, metadata: &MetadataMap, mut pieces: Streaming<WriteRequest>) -> ServeResult<i64> {
        let mut piece = next_piece(&mut pieces).await?.ok_or_else(|| malformed("the upload has no message"))?;
        let name = piece.resource_name.clone();
        let Resource { is_compressed, function, digest, .. } = self.resource(metadata, Right::Write, &name)?;
        if tokio::task::block_in_place(|| self.0.disk_store.has_undamaged(&digest)) {
            return Ok(if is_compressed { -1 } else { digest.size.cast_signed() });
        }
        let check = Check::digest(function, &digest);
        let mut upload = self.0.upload(Name::Blob(digest.hash), check, digest.size, is_compressed)?;
        let mut received = 0;
        loop {
            if piece.write_offset != received || !(piece.resource_name.is_empty() || piece.resource_name == name) {
                return Err(malformed("the message does not follow the one before it"));
            }
            upload.write_piece(&piece.data)?;
            received += piece.data.len() as i64;
            if piece.finish_write {
                return upload.finish().map(|()| received);
            }
            piece = next_piece(&mut pieces).await?.ok_or(ServeError::Unfinished)?;
        }
    }

    /// A reader of the blob from `offset`, compressed if the resource name asks for that. A `limit` of 0 means none.
    fn open(&self, resource: &Resource, offset: u64, limit: u64) -> ServeResult<Box<dyn Read + Send>> {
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
            let content = self.open(&resource, offset.ok_or(ServeError::OutOfRange)?, limit)?;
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
            let complete = self.0.disk_store.has(&blob);
            Ok(QueryWriteStatusResponse {
                committed_size: if complete { blob.size.cast_signed() } else { 0 },
                complete,
            })
        })
    }
}
