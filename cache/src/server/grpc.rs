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
use super::folders::pages_of;
use super::refusal::{Refusal, Served};
use super::results::name_of_result;
use super::shelf::Name;
use crate::sink::{Check, decode};
use crate::wire::reapi::action_cache_server::{ActionCache, ActionCacheServer};
use crate::wire::reapi::capabilities_server::{Capabilities, CapabilitiesServer};
use crate::wire::reapi::content_addressable_storage_server::{
    ContentAddressableStorage, ContentAddressableStorageServer,
};
use crate::wire::reapi::{batch_read_blobs_response, batch_update_blobs_request, batch_update_blobs_response};
use crate::wire::{LARGEST_MESSAGE, ZSTD, from_message, reapi, to_message};
use crate::{Digest, Function, Namespace};

/// It leaves room in a message for the names and the framing.
const LARGEST_BATCH: u64 = LARGEST_MESSAGE as u64 - (512 << 10);

pub(super) type Answer<T> = Result<Response<T>, Status>;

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

fn function_of(number: i32) -> Served<Function> {
    Function::numbered(number).ok_or_else(|| Refusal::Malformed("the digest function is BLAKE3 or SHA-256".into()))
}

pub(super) fn check_empty(function: Function, digest: Digest) -> Served<Digest> {
    if digest.size == 0 && digest != function.digest(b"") { Err(Refusal::WrongDigest) } else { Ok(digest) }
}

fn digest_of(function: Function, message: Option<&reapi::Digest>) -> Served<Digest> {
    let malformed = || Refusal::Malformed("a digest is 64 hex digits and a size that is not negative".into());
    check_empty(function, from_message(message).ok_or_else(malformed)?)
}

fn status_of<T>(outcome: &Served<T>) -> Option<rpc::Status> {
    let refused =
        |why: &Refusal| rpc::Status { code: why.names().0 as i32, message: why.to_string(), details: Vec::new() };
    Some(outcome.as_ref().err().map(refused).unwrap_or_default())
}

fn check_batch<'a>(digests: impl Iterator<Item = &'a reapi::Digest>) -> Served<()> {
    let bytes = digests.fold(0, |sum: u64, digest| sum.saturating_add(digest.size_bytes.try_into().unwrap_or(0)));
    if bytes > LARGEST_BATCH { Err(Refusal::TooLarge(LARGEST_BATCH)) } else { Ok(()) }
}

impl Service {
    pub fn admit(&self, metadata: &MetadataMap, right: Right, instance: &str) -> Served<Namespace> {
        let namespace = Namespace::of_instance(instance).map_err(Refusal::Malformed)?;
        self.0.access.check(authorization(metadata), right, &namespace).map(|()| namespace)
    }

    pub fn reply<T>(&self, operation: &'static str, outcome: Served<T>) -> Answer<T> {
        self.0.metrics.count("grpc", operation, outcome.as_ref().err());
        Ok(Response::new(outcome?))
    }

    pub fn serve<T>(&self, operation: &'static str, work: impl FnOnce() -> Served<T>) -> Answer<T> {
        self.reply(operation, block_in_place(work))
    }

    fn store(&self, name: Name, bytes: &[u8]) -> Served<()> {
        let mut upload = self.0.upload(name, Check::nothing(), bytes.len() as u64, false)?;
        upload.take(bytes).and_then(|()| upload.finish())
    }

    fn store_from_batch(&self, function: Function, item: &batch_update_blobs_request::Request) -> Served<()> {
        let blob = digest_of(function, item.digest.as_ref())?;
        if ![0, ZSTD].contains(&item.compressor) {
            return Err(Refusal::Malformed("the only compressor is zstd".into()));
        }
        let bytes = decode(function, &blob, &item.data, item.compressor == ZSTD).ok_or(Refusal::WrongDigest)?;
        if self.0.shelf.has_undamaged(&blob) { Ok(()) } else { self.store(Name::Blob(blob.hash), &bytes) }
    }
}

#[tonic::async_trait]
impl Capabilities for Service {
    async fn get_capabilities(
        &self,
        request: Request<reapi::GetCapabilitiesRequest>,
    ) -> Answer<reapi::ServerCapabilities> {
        let admit = |right| self.admit(request.metadata(), right, &request.get_ref().instance_name);
        let cache = reapi::CacheCapabilities {
            digest_functions: Function::ALL.map(Function::number).into(),
            action_cache_update_capabilities: Some(reapi::ActionCacheUpdateCapabilities {
                update_enabled: admit(Right::Write).is_ok(),
            }),
            max_batch_total_size_bytes: LARGEST_BATCH.cast_signed(),
            max_cas_blob_size_bytes: self.0.shelf.largest().cast_signed(),
            symlink_absolute_path_strategy: reapi::symlink_absolute_path_strategy::Value::Allowed as i32,
            supported_compressors: vec![ZSTD],
            supported_batch_update_compressors: vec![ZSTD],
            ..Default::default()
        };
        let [low_api_version, high_api_version] =
            [0, 3].map(|minor| Some(SemVer { major: 2, minor, ..SemVer::default() }));
        let server = reapi::ServerCapabilities {
            cache_capabilities: Some(cache),
            low_api_version,
            high_api_version,
            ..Default::default()
        };
        self.reply("capabilities", admit(Right::Read).map(|_| server))
    }
}

#[tonic::async_trait]
impl ActionCache for Service {
    async fn get_action_result(&self, request: Request<reapi::GetActionResultRequest>) -> Answer<reapi::ActionResult> {
        let (metadata, _, message) = request.into_parts();
        self.serve("get_entry", || {
            let namespace = self.admit(&metadata, Right::Read, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            let name = name_of_result(&digest_of(function, message.action_digest.as_ref())?.hash);
            let entry = self.0.find_entry(&self.0.access.to_search(authorization(&metadata), namespace), &name)?;
            let mut result = self.0.read_result(&entry)?.ok_or(Refusal::Absent)?;
            self.0.inline(&mut result, &message.inline_output_files, function).map(|()| result)
        })
    }

    async fn update_action_result(
        &self,
        request: Request<reapi::UpdateActionResultRequest>,
    ) -> Answer<reapi::ActionResult> {
        let (metadata, _, message) = request.into_parts();
        self.serve("put_entry", || {
            let namespace = self.admit(&metadata, Right::Write, &message.instance_name)?;
            let action = digest_of(function_of(message.digest_function)?, message.action_digest.as_ref())?;
            let result = message.action_result.ok_or_else(|| Refusal::Malformed("there is no result".into()))?;
            self.store(Name::entry(&namespace, &name_of_result(&action.hash)), &result.encode_to_vec())?;
            // Used after their result, its blobs outlive it. Any that are missing may still come.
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
            self.admit(&metadata, Right::Read, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            let blobs =
                message.blob_digests.iter().map(|blob| digest_of(function, Some(blob))).collect::<Served<Vec<_>>>()?;
            let missing = blobs.iter().filter(|blob| !self.0.shelf.has(blob));
            Ok(reapi::FindMissingBlobsResponse { missing_blob_digests: missing.map(to_message).collect() })
        })
    }

    async fn batch_update_blobs(
        &self,
        request: Request<reapi::BatchUpdateBlobsRequest>,
    ) -> Answer<reapi::BatchUpdateBlobsResponse> {
        let (metadata, _, message) = request.into_parts();
        self.serve("put_blobs", || {
            self.admit(&metadata, Right::Write, &message.instance_name)?;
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
            self.admit(&metadata, Right::Read, &message.instance_name)?;
            let (function, has_zstd) =
                (function_of(message.digest_function)?, message.acceptable_compressors.contains(&ZSTD));
            check_batch(message.digests.iter())?;
            let responses = message.digests.into_iter().map(|digest| {
                let read = digest_of(function, Some(&digest)).and_then(|blob| self.0.read_blob(&blob, Some(function)));
                let (status, bytes) = (status_of(&read), read.unwrap_or_default());
                let packed = has_zstd.then(|| zstd::bulk::compress(&bytes, 1).ok()).flatten();
                let packed = packed.filter(|packed| packed.len() < bytes.len());
                let (compressor, data) = packed.map_or((0, bytes), |packed| (ZSTD, packed));
                batch_read_blobs_response::Response { digest: Some(digest), data, compressor, status }
            });
            Ok(reapi::BatchReadBlobsResponse { responses: responses.collect() })
        })
    }

    type GetTreeStream = BoxStream<'static, Result<reapi::GetTreeResponse, Status>>;

    async fn get_tree(&self, request: Request<reapi::GetTreeRequest>) -> Answer<Self::GetTreeStream> {
        let (metadata, _, message) = request.into_parts();
        self.serve("get_tree", || {
            self.admit(&metadata, Right::Read, &message.instance_name)?;
            let function = function_of(message.digest_function)?;
            let root = Some(digest_of(function, message.root_digest.as_ref())?).filter(|root| self.0.shelf.has(root));
            // The protocol leaves out a folder that is missing.
            let folders = self.0.folders_under(root.ok_or(Refusal::Absent)?, Some(function), LARGEST_BATCH).flatten();
            Ok(futures::stream::iter(pages_of(folders, &message, LARGEST_BATCH)?.map(Ok)).boxed())
        })
    }

    // The capabilities say that the server keeps no chunks.

    async fn split_blob(&self, _: Request<reapi::SplitBlobRequest>) -> Answer<reapi::SplitBlobResponse> {
        Err(Refusal::Unsupported.into())
    }

    async fn splice_blob(&self, _: Request<reapi::SpliceBlobRequest>) -> Answer<reapi::SpliceBlobResponse> {
        Err(Refusal::Unsupported.into())
    }

    type GetChunkMappingStream = BoxStream<'static, Result<reapi::GetChunkMappingResponse, Status>>;

    async fn get_chunk_mapping(
        &self,
        _: Request<reapi::GetChunkMappingRequest>,
    ) -> Answer<Self::GetChunkMappingStream> {
        Err(Refusal::Unsupported.into())
    }

    async fn register_chunk_mapping(
        &self,
        _: Request<Streaming<reapi::RegisterChunkMappingRequest>>,
    ) -> Answer<reapi::RegisterChunkMappingResponse> {
        Err(Refusal::Unsupported.into())
    }
}
