//! The Remote Execution API's cache services. An instance name is a namespace.

use std::sync::Arc;

use bazel_remote_apis::build::bazel::semver::SemVer;
use bazel_remote_apis::google::bytestream::byte_stream_server::ByteStreamServer;
use bazel_remote_apis::google::rpc;
use futures::StreamExt;
use futures::stream::BoxStream;
use prost::Message;
use tokio::task::block_in_place;
use tonic::metadata::MetadataMap;
use tonic::service::Routes;
use tonic::{Request, Response, Status, Streaming};

use super::Shared;
use super::access::Right;
use super::disk_store::Name;
use super::error::{ServeError, ServeResult};
use super::folders::pages_of;
use super::results::name_of_result;
use crate::sink::{Check, decode};
use crate::wire::reapi::action_cache_server::{ActionCache, ActionCacheServer};
use crate::wire::reapi::capabilities_server::{Capabilities, CapabilitiesServer};
use crate::wire::reapi::content_addressable_storage_server::{
    ContentAddressableStorage, ContentAddressableStorageServer,
};
use crate::wire::reapi::{batch_read_blobs_response, batch_update_blobs_request, batch_update_blobs_response};
use crate::wire::{
    LARGEST_MESSAGE, ZSTD, compress_for_batch, from_message, function_numbered, number_of, reapi, to_message,
};
use forge_cache::{Digest, DigestFunction, Namespace};

/// The most bytes of blobs in one batch. It leaves room in a message for their names and the framing.
const LARGEST_BATCH: u64 = LARGEST_MESSAGE as u64 - (512 << 10);

pub(super) type Answer<T> = Result<Response<T>, Status>;

/// Implements every gRPC service of the server.
#[derive(Clone)]
pub(super) struct Service(pub Arc<Shared>);

pub(super) fn routes(shared: &Arc<Shared>) -> Routes {
    let service = Service(shared.clone());
    Routes::new(CapabilitiesServer::new(service.clone()))
        .add_service(ActionCacheServer::new(service.clone()))
        .add_service(ContentAddressableStorageServer::new(service.clone()))
        .add_service(ByteStreamServer::new(service))
        .prepare()
}

fn authorization(metadata: &MetadataMap) -> Option<&[u8]> {
    metadata.get("authorization").map(|value| value.as_bytes())
}

fn function_of(number: i32) -> ServeResult<DigestFunction> {
    function_numbered(number).ok_or_else(|| ServeError::Malformed("the digest function is BLAKE3 or SHA-256".into()))
}

/// Rejects a digest of size 0 with the wrong hash. The empty blob is never stored, so nothing else would check it.
pub(super) fn check_empty(function: DigestFunction, digest: Digest) -> ServeResult<Digest> {
    if digest.size == 0 && digest != function.digest(b"") { Err(ServeError::WrongDigest) } else { Ok(digest) }
}

fn digest_of(function: DigestFunction, message: Option<&reapi::Digest>) -> ServeResult<Digest> {
    let malformed = || ServeError::Malformed("a digest is 64 hex digits and a size that is not negative".into());
    check_empty(function, from_message(message).ok_or_else(malformed)?)
}

/// The status of one item of a batch.
fn status_of<T>(outcome: &ServeResult<T>) -> Option<rpc::Status> {
    Some(match outcome {
        Ok(_) => rpc::Status::default(),
        Err(error) => rpc::Status { code: error.grpc_code() as i32, message: error.to_string(), details: Vec::new() },
    })
}

fn check_batch<'a>(digests: impl Iterator<Item = &'a reapi::Digest>) -> ServeResult<()> {
    let bytes = digests.fold(0, |sum: u64, digest| sum.saturating_add(digest.size_bytes.try_into().unwrap_or(0)));
    if bytes > LARGEST_BATCH { Err(ServeError::TooLarge(LARGEST_BATCH)) } else { Ok(()) }
}

impl Service {
    /// Checks that the request's token has `right` in the namespace that `instance` names, and returns that namespace.
    pub fn authorize(&self, metadata: &MetadataMap, right: Right, instance: &str) -> ServeResult<Namespace> {
        let namespace = Namespace::of_instance(instance).map_err(ServeError::Malformed)?;
        self.0.access.check(authorization(metadata), right, &namespace)?;
        Ok(namespace)
    }

    /// Counts a request in the metrics, and turns its outcome into a gRPC answer.
    pub fn reply<T>(&self, operation: &'static str, outcome: ServeResult<T>) -> Answer<T> {
        self.0.metrics.count("grpc", operation, outcome.as_ref().err());
        Ok(Response::new(outcome?))
    }

    /// As [`Self::reply`], for `work` that blocks on the disk.
    pub fn serve<T>(&self, operation: &'static str, work: impl FnOnce() -> ServeResult<T>) -> Answer<T> {
        self.reply(operation, block_in_place(work))
    }

    fn store(&self, name: Name, bytes: &[u8]) -> ServeResult<()> {
        let mut upload = self.0.upload(name, Check::nothing(), bytes.len() as u64, false)?;
        upload.write_piece(bytes)?;
        upload.finish()
    }

    fn store_from_batch(
        &self,
        function: DigestFunction,
        item: &batch_update_blobs_request::Request,
    ) -> ServeResult<()> {
        let blob = digest_of(function, item.digest.as_ref())?;
        if ![0, ZSTD].contains(&item.compressor) {
            return Err(ServeError::Malformed("the only compressor is zstd".into()));
        }
        let bytes = decode(function, &blob, &item.data, item.compressor == ZSTD).ok_or(ServeError::WrongDigest)?;
        if self.0.disk_store.has_undamaged(&blob) { Ok(()) } else { self.store(Name::Blob(blob.hash), &bytes) }
    }
}

#[tonic::async_trait]
impl Capabilities for Service {
    async fn get_capabilities(
        &self,
        request: Request<reapi::GetCapabilitiesRequest>,
    ) -> Answer<reapi::ServerCapabilities> {
        let authorize = |right| self.authorize(request.metadata(), right, &request.get_ref().instance_name);
        let cache = reapi::CacheCapabilities {
            digest_functions: DigestFunction::ALL.map(number_of).into(),
            action_cache_update_capabilities: Some(reapi::ActionCacheUpdateCapabilities {
                update_enabled: authorize(Right::Write).is_ok(),
            }),
            max_batch_total_size_bytes: LARGEST_BATCH.cast_signed(),
            max_cas_blob_size_bytes: self.0.disk_store.largest().cast_signed(),
            symlink_absolute_path_strategy: reapi::symlink_absolute_path_strategy::Value::Allowed as i32,
            supported_compressors: vec![ZSTD],
            supported_batch_update_compressors: vec![ZSTD],
            ..Default::default()
        };
        let low_api_version = Some(SemVer { major: 2, minor: 0, ..SemVer::default() });
        let high_api_version = Some(SemVer { major: 2, minor: 3, ..SemVer::default() });
        let server = reapi::ServerCapabilities {
            cache_capabilities: Some(cache),
            low_api_version,
            high_api_version,
            ..Default::default()
        };
        self.reply("capabilities", authorize(Right::Read).map(|_| server))
    }
}

#[tonic::async_trait]
impl ActionCache for Service {
    async fn get_action_result(&self, request: Request<reapi::GetActionResultRequest>) -> Answer<reapi::ActionResult> {
        let (metadata, _, message) = request.into_parts();
        self.serve("get_entry", || {
            let namespace = self.authorize(&metadata, Right::Read, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            let name = name_of_result(&digest_of(function, message.action_digest.as_ref())?.hash);
            let entry =
                self.0.find_entry(&self.0.access.namespaces_to_search(authorization(&metadata), namespace), &name)?;
            let mut result = self.0.read_result(&entry)?.ok_or(ServeError::Absent)?;
            self.0.inline(&mut result, &message.inline_output_files, function)?;
            Ok(result)
        })
    }

    async fn update_action_result(
        &self,
        request: Request<reapi::UpdateActionResultRequest>,
    ) -> Answer<reapi::ActionResult> {
        let (metadata, _, message) = request.into_parts();
        self.serve("put_entry", || {
            let namespace = self.authorize(&metadata, Right::Write, &message.instance_name)?;
            let action = digest_of(function_of(message.digest_function)?, message.action_digest.as_ref())?;
            let result = message.action_result.ok_or_else(|| ServeError::Malformed("there is no result".into()))?;
            self.store(Name::entry(&namespace, &name_of_result(&action.hash)), &result.encode_to_vec())?;
            // Checking the blobs marks them as used after their result, so they are evicted after it. A missing one is
            // no error, since its upload may still come.
            self.0.check_blobs_of(&result).ok();
            Ok(result)
        })
    }
}

#[tonic::async_trait]
impl ContentAddressableStorage for Service {
    async fn find_missing_blobs(
        &self,
        request: Request<reapi::FindMissingBlobsRequest>,
    ) -> Answer<reapi::FindMissingBlobsResponse> {
        let (metadata, _, message) = request.into_parts();
        self.serve("find_blobs", || {
            self.authorize(&metadata, Right::Read, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            let blobs = message
                .blob_digests
                .iter()
                .map(|blob| digest_of(function, Some(blob)))
                .collect::<ServeResult<Vec<_>>>()?;
            let missing = blobs.iter().filter(|blob| !self.0.disk_store.has(blob));
            Ok(reapi::FindMissingBlobsResponse { missing_blob_digests: missing.map(to_message).collect() })
        })
    }

    async fn batch_update_blobs(
        &self,
        request: Request<reapi::BatchUpdateBlobsRequest>,
    ) -> Answer<reapi::BatchUpdateBlobsResponse> {
        let (metadata, _, message) = request.into_parts();
        self.serve("put_blobs", || {
            self.authorize(&metadata, Right::Write, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            check_batch(message.requests.iter().filter_map(|item| item.digest.as_ref()))?;
            let responses = message.requests.into_iter().map(|item| batch_update_blobs_response::Response {
                status: status_of(&self.store_from_batch(function, &item)),
                digest: item.digest,
            });
            Ok(reapi::BatchUpdateBlobsResponse { responses: responses.collect() })
        })
    }

    async fn batch_read_blobs(
        &self,
        request: Request<reapi::BatchReadBlobsRequest>,
    ) -> Answer<reapi::BatchReadBlobsResponse> {
        let (metadata, _, message) = request.into_parts();
        self.serve("get_blobs", || {
            self.authorize(&metadata, Right::Read, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            let has_zstd = message.acceptable_compressors.contains(&ZSTD);
            check_batch(message.digests.iter())?;
            let responses = message.digests.into_iter().map(|digest| {
                let read = digest_of(function, Some(&digest)).and_then(|blob| self.0.read_blob(&blob, Some(function)));
                let status = status_of(&read);
                let (compressor, data) = compress_for_batch(read.unwrap_or_default(), has_zstd);
                batch_read_blobs_response::Response { digest: Some(digest), data, compressor, status }
            });
            Ok(reapi::BatchReadBlobsResponse { responses: responses.collect() })
        })
    }

    type GetTreeStream = BoxStream<'static, Result<reapi::GetTreeResponse, Status>>;

    async fn get_tree(&self, request: Request<reapi::GetTreeRequest>) -> Answer<Self::GetTreeStream> {
        let (metadata, _, message) = request.into_parts();
        self.serve("get_tree", || {
            self.authorize(&metadata, Right::Read, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            let root = digest_of(function, message.root_digest.as_ref())?;
            if !self.0.disk_store.has(&root) {
                return Err(ServeError::Absent);
            }
            // The protocol leaves out a folder that is missing.
            let folders = self.0.folders_under(root, Some(function), LARGEST_BATCH).flatten();
            Ok(futures::stream::iter(pages_of(folders, &message, LARGEST_BATCH)?.map(Ok)).boxed())
        })
    }

    // The capabilities say that the server keeps no chunks.

    async fn split_blob(&self, _: Request<reapi::SplitBlobRequest>) -> Answer<reapi::SplitBlobResponse> {
        Err(ServeError::Unsupported.into())
    }

    async fn splice_blob(&self, _: Request<reapi::SpliceBlobRequest>) -> Answer<reapi::SpliceBlobResponse> {
        Err(ServeError::Unsupported.into())
    }

    type GetChunkMappingStream = BoxStream<'static, Result<reapi::GetChunkMappingResponse, Status>>;

    async fn get_chunk_mapping(
        &self,
        _: Request<reapi::GetChunkMappingRequest>,
    ) -> Answer<Self::GetChunkMappingStream> {
        Err(ServeError::Unsupported.into())
    }

    async fn register_chunk_mapping(
        &self,
        _: Request<Streaming<reapi::RegisterChunkMappingRequest>>,
    ) -> Answer<reapi::RegisterChunkMappingResponse> {
        Err(ServeError::Unsupported.into())
    }
}
