//! A server of Bazel's Remote Execution API as a remote cache.
//!
//! A value is the output file `value` of an action that never runs, whose salt is the address. The blobs that it needs
//! are that action's output folder `parts`, so that a server keeps them for as long as the value.

use std::fs::File;
use std::io::Read;

use bazel_remote_apis::google::bytestream::byte_stream_client::ByteStreamClient;
use bazel_remote_apis::google::bytestream::{ReadRequest, WriteRequest};
use bazel_remote_apis::google::rpc;
use forge_network::root_cause;
use futures::SinkExt;
use parking_lot::Mutex;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;
use tonic::{Code, Extensions, Request, Response, Status};

use super::RemoteOptions;
use super::backend::{BATCH_BYTES, Backend, Fetched, Keyspace, RequestError, RequestResult};
use super::connection::{Connector, WINDOW};
use super::transport::Transport;
use crate::sink::{Check, Sink, decode};
use crate::wire::reapi::action_cache_client::ActionCacheClient;
use crate::wire::reapi::capabilities_client::CapabilitiesClient;
use crate::wire::reapi::content_addressable_storage_client::ContentAddressableStorageClient as StorageClient;
use crate::wire::{PIECE, Resource, ZSTD, compress_for_batch, from_message, number_of, reapi, to_message};
use forge_cache::checksummed::LARGEST_VALUE;
use forge_cache::{Digest, DigestFunction, Key, Namespace};

const VALUE: &str = "value";
const PARTS: &str = "parts";
const DIGESTS_PER_REQUEST: usize = 2000;
/// What a TLS library or a web server in front of a gRPC server says of a missing or wrong login.
const SIGNS_OF_A_REFUSED_LOGIN: [&str; 7] = [
    "alert: BadCertificate",
    "alert: CertificateRequired",
    "alert: CertificateExpired",
    "alert: UnknownCA",
    "while receiving response with status: 400",
    "while receiving response with status: 401",
    "while receiving response with status: 403",
];

pub(crate) struct Grpc {
    connector: Connector,
    /// The open connections. The numbered ones carry the streams that last as long as a command, and `None` carries
    /// every other call.
    channels: Mutex<FxHashMap<Option<usize>, Channel>>,
    pub transport: Transport,
    base_instance: String,
    login: MetadataMap,
    login_hint: String,
    /// Whether requests are retried for a while, as they are for a farm.
    has_retry_window: bool,
    instances: Mutex<FxHashMap<Namespace, Instance>>,
}

/// An instance of the server, with the capabilities that it announces.
#[derive(Clone)]
pub(crate) struct Instance {
    pub name: String,
    functions: Vec<DigestFunction>,
    has_zstd: bool,
    has_zstd_in_batches: bool,
    /// Whether the instance runs commands, and is not only a cache.
    pub executes: bool,
}

impl Grpc {
    pub fn new(options: &RemoteOptions, transport: Transport) -> Result<Self, String> {
        Ok(Self {
            connector: Connector::new(options)?,
            channels: Mutex::default(),
            transport,
            base_instance: options.address.path().to_owned(),
            login: MetadataMap::from_headers(options.credentials.headers()?),
            login_hint: format!("forge sent {}; {}", options.credentials.methods(), options.login_hint),
            has_retry_window: !options.retry_window.is_zero(),
            instances: Mutex::default(),
        })
    }

    /// The connection with that number, or the general one. It is opened by its first call.
    pub fn channel(&self, connection: Option<usize>) -> Channel {
        let _runtime = self.transport.runtime.enter();
        self.channels.lock().entry(connection).or_insert_with(|| self.connector.channel()).clone()
    }

    /// Makes later calls open new connections, since one can die without closing, as when a laptop changes networks.
    /// Calls under way keep theirs.
    pub fn reconnect(&self) {
        self.channels.lock().clear();
    }

    /// Wraps `message` in a request that carries the login.
    pub fn request<T>(&self, message: T) -> Request<T> {
        Request::from_parts(self.login.clone(), Extensions::default(), message)
    }

    /// What went wrong, for the user: the network's error if there is one, or else the server's message.
    pub fn reason(status: &Status) -> String {
        let said = if status.message().is_empty() { status.code().description() } else { status.message() };
        std::error::Error::source(status).map_or_else(|| said.to_owned(), root_cause)
    }

    /// Decides from a gRPC status whether a retry may help.
    pub fn classify(&self, status: Status) -> RequestError {
        let mut why = Self::reason(&status);
        if let Some(proxy) = self.connector.proxy.as_ref().filter(|_| std::error::Error::source(&status).is_some()) {
            why += &format!(", through {proxy}");
        }
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => RequestError::LoginRefused(why),
            _ if SIGNS_OF_A_REFUSED_LOGIN.iter().any(|sign| why.contains(sign)) => RequestError::LoginRefused(why),
            Code::Unimplemented => RequestError::Refused(format!("it is no cache of the Remote Execution API: {why}")),
            Code::Unavailable | Code::Unknown | Code::Internal | Code::Aborted | Code::Cancelled => {
                RequestError::Transient(why)
            }
            // BuildGrid answers with this code when all its threads are busy.
            Code::ResourceExhausted if self.has_retry_window => RequestError::Transient(why),
            Code::DeadlineExceeded => RequestError::TimedOut(why),
            _ => RequestError::Failed(why),
        }
    }

    fn classify_in_batch(&self, status: rpc::Status) -> RequestError {
        self.classify(Status::new(status.code.into(), status.message))
    }

    /// Waits for a call that moves about `bytes` bytes. Returns `None` if it fails with one of the codes in `absent`.
    fn call<T: Message>(
        &self,
        bytes: u64,
        absent: &[Code],
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> RequestResult<Option<T>> {
        let meter = self.transport.meter(bytes);
        meter.wait_for(async {
            match call.await.map(Response::into_inner) {
                Ok(answer) => {
                    meter.received(answer.encoded_len());
                    Ok(Some(answer))
                }
                Err(status) if absent.contains(&status.code()) => Ok(None),
                Err(status) => Err(self.classify(status)),
            }
        })
    }

    fn capabilities(&self, name: String, absent: &[Code]) -> RequestResult<Option<Instance>> {
        let request = self.request(reapi::GetCapabilitiesRequest { instance_name: name.clone() });
        let server = match self.call(0, absent, CapabilitiesClient::new(self.channel(None)).get_capabilities(request)) {
            Ok(Some(server)) => server,
            Ok(None) => return Ok(None),
            // Every other request needs this answer, so none of them can succeed.
            Err(RequestError::Failed(why)) => return Err(RequestError::Refused(why)),
            Err(error) => return Err(error),
        };
        let cache = server.cache_capabilities.unwrap_or_default();
        let is_supported = |function: &DigestFunction| cache.digest_functions.contains(&number_of(*function));
        Ok(Some(Instance {
            name,
            executes: server.execution_capabilities.is_some_and(|execution| execution.exec_enabled),
            functions: DigestFunction::ALL.into_iter().filter(is_supported).collect(),
            has_zstd: cache.supported_compressors.contains(&ZSTD),
            has_zstd_in_batches: cache.supported_batch_update_compressors.contains(&ZSTD),
        }))
    }

    /// The instance that holds `namespace`. Each namespace has its own on a server that accepts any instance name. On
    /// other servers all share the base instance, and only their addresses keep them apart.
    fn instance_of(&self, namespace: &Namespace) -> RequestResult<Instance> {
        if let Some(known) = self.instances.lock().get(namespace) {
            return Ok(known.clone());
        }
        let instance = if namespace.is_trusted() {
            self.capabilities(self.base_instance.clone(), &[])?
        } else {
            let name = format!("{}/{namespace}", self.base_instance).trim_start_matches('/').to_owned();
            match self.capabilities(name, &[Code::InvalidArgument, Code::NotFound])? {
                Some(instance) if self.has_action_cache(&instance)? => Some(instance),
                _ => None,
            }
        };
        let instance = match instance {
            Some(instance) => instance,
            None => self.instance_of(&Namespace::default())?,
        };
        Ok(self.instances.lock().entry(namespace.clone()).or_insert(instance).clone())
    }

    /// NativeLink gives its capabilities for any instance name, and refuses an unknown one only when it is used.
    fn has_action_cache(&self, instance: &Instance) -> RequestResult<bool> {
        let Some(&function) = instance.functions.first() else { return Ok(false) };
        let request = self.request(reapi::GetActionResultRequest {
            instance_name: instance.name.clone(),
            action_digest: Some(to_message(&action_for(function, &Key::of(&"absent")).1)),
            digest_function: number_of(function),
            ..Default::default()
        });
        let mut client = ActionCacheClient::new(self.channel(None));
        self.transport.meter(0).wait_for(async {
            match client.get_action_result(request).await {
                Ok(_) => Ok(true),
                Err(status) if status.code() == Code::NotFound => Ok(true),
                Err(status) if matches!(status.code(), Code::Internal | Code::InvalidArgument) => Ok(false),
                Err(status) => Err(self.classify(status)),
            }
        })
    }

    /// The instance for `keyspace`. Fails if it does not support the keyspace's digest function.
    pub fn instance(&self, keyspace: Keyspace<'_>) -> RequestResult<Instance> {
        let instance = self.instance_of(keyspace.namespace)?;
        if !instance.functions.contains(&keyspace.function) {
            let name = keyspace.function.name();
            return Err(RequestError::Refused(format!(
                "it takes no {name} digests (`--digest auto` asks what it takes)"
            )));
        }
        Ok(instance)
    }

    fn resource(&self, keyspace: Keyspace<'_>, digest: &Digest) -> RequestResult<Resource> {
        let Instance { name, has_zstd, .. } = self.instance(keyspace)?;
        Ok(Resource { instance: name, is_compressed: has_zstd, function: keyspace.function, digest: *digest })
    }

    /// Reads a blob into memory, by the call that suits its size.
    pub fn read_whole(&self, keyspace: Keyspace<'_>, blob: &Digest) -> RequestResult<Fetched<Vec<u8>>> {
        match blob.size {
            0 => Ok(Fetched::Found(Vec::new())),
            size if size <= BATCH_BYTES => Ok(self.read_batch(keyspace, &[*blob])?.remove(0)),
            size if size < LARGEST_VALUE => self.read_stream(keyspace, blob, Vec::new()),
            _ => Ok(Fetched::Corrupt),
        }
    }

    fn read_stream<W: std::io::Write>(
        &self,
        keyspace: Keyspace<'_>,
        blob: &Digest,
        out: W,
    ) -> RequestResult<Fetched<W>> {
        let resource = self.resource(keyspace, blob)?;
        let meter = self.transport.meter(PIECE as u64);
        let request = self.request(ReadRequest { resource_name: resource.to_read(), ..ReadRequest::default() });
        let receive = async {
            let mut pieces = ByteStreamClient::new(self.channel(None)).read(request).await?.into_inner();
            let mut sink = Sink::new(out, Check::digest(keyspace.function, blob), blob.size, resource.is_compressed);
            while let Ok(open) = &mut sink
                && let Some(piece) = pieces.message().await?
            {
                meter.received(piece.data.len());
                sink = open.write_piece(&piece.data).and(sink);
            }
            Ok::<_, Status>(sink.and_then(Sink::finish))
        };
        meter.wait_for(async {
            match receive.await {
                Ok(received) => Fetched::of(received),
                Err(status) if status.code() == Code::NotFound => Ok(Fetched::Absent),
                Err(status) => Err(self.classify(status)),
            }
        })
    }

    fn write_stream(&self, keyspace: Keyspace<'_>, blob: &Digest, content: impl Read) -> RequestResult<()> {
        let resource = self.resource(keyspace, blob)?;
        let meter = self.transport.meter(WINDOW as u64 / 4);
        let mut content: Box<dyn Read> = if resource.is_compressed {
            Box::new(zstd::stream::read::Encoder::new(content, 1).map_err(RequestError::Local)?)
        } else {
            Box::new(content)
        };
        let (mut pieces, stream) = futures::channel::mpsc::channel(2);
        // This future ends only if reading fails. Otherwise the server's answer ends the upload.
        let feed = async {
            let mut resource_name = resource.to_write();
            let mut write_offset = 0;
            loop {
                let mut data = Vec::with_capacity(PIECE);
                let length = content.by_ref().take(PIECE as u64).read_to_end(&mut data).map_err(RequestError::Local)?;
                // Only the first message names the resource.
                let resource_name = std::mem::take(&mut resource_name);
                let finish_write = length < PIECE;
                // A server that has the blob already answers early, and takes no more.
                let is_taken =
                    pieces.send(WriteRequest { resource_name, write_offset, finish_write, data }).await.is_ok();
                meter.sent(length);
                write_offset += length as i64;
                if finish_write || !is_taken {
                    pieces.close_channel();
                    return std::future::pending().await;
                }
            }
        };
        let mut client = ByteStreamClient::new(self.channel(None));
        meter.wait_for(async {
            tokio::select! {
                answer = client.write(self.request(stream)) => answer.map(drop).map_err(|status| self.classify(status)),
                failed = feed => failed,
            }
        })
    }
}

/// The action that stands for `address`: its encoded `Command` and `Action` messages, and the digest of the latter.
fn action_for(function: DigestFunction, address: &Key) -> ([Vec<u8>; 2], Digest) {
    let command = reapi::Command {
        arguments: vec!["false".into()],
        output_paths: vec![PARTS.into(), VALUE.into()],
        ..Default::default()
    };
    let command = command.encode_to_vec();
    let command_digest = Some(to_message(&function.digest(&command)));
    let input_root_digest = Some(to_message(&function.digest(&[])));
    let action = reapi::Action { command_digest, input_root_digest, salt: address.0.into(), ..Default::default() };
    let action = action.encode_to_vec();
    let digest = function.digest(&action);
    ([command, action], digest)
}

/// An encoded `Tree` message of one folder, which has each of `blobs` as a numbered file.
fn tree_of(blobs: &[Digest]) -> Vec<u8> {
    let mut root = reapi::Directory::default();
    for (number, blob) in blobs.iter().enumerate() {
        let name = format!("{number:08}");
        root.files.push(reapi::FileNode { name, digest: Some(to_message(blob)), ..Default::default() });
    }
    reapi::Tree { root: Some(root), children: Vec::new() }.encode_to_vec()
}

impl Backend for Grpc {
    fn login_hint(&self) -> String {
        self.login_hint.clone()
    }

    fn functions(&self) -> RequestResult<Vec<DigestFunction>> {
        Ok(self.instance_of(&Namespace::default())?.functions)
    }

    fn get(&self, keyspace: Keyspace<'_>, address: &Key) -> RequestResult<Fetched<Vec<u8>>> {
        let request = self.request(reapi::GetActionResultRequest {
            instance_name: self.instance(keyspace)?.name,
            action_digest: Some(to_message(&action_for(keyspace.function, address).1)),
            inline_output_files: vec![VALUE.into()],
            digest_function: number_of(keyspace.function),
            ..Default::default()
        });
        let mut client = ActionCacheClient::new(self.channel(None));
        let Some(result) = self.call(0, &[Code::NotFound], client.get_action_result(request))? else {
            return Ok(Fetched::Absent);
        };
        let file = result.output_files.into_iter().next().unwrap_or_default();
        if !file.contents.is_empty() {
            // The caller checks the value's checksum, which covers the address too and so proves more than the digest.
            return Ok(Fetched::Found(file.contents));
        }
        match from_message(file.digest.as_ref()) {
            Some(value) => self.read_whole(keyspace, &value),
            None => Ok(Fetched::Corrupt),
        }
    }

    fn put(&self, keyspace: Keyspace<'_>, address: &Key, value: &[u8], blobs: &[Digest]) -> RequestResult<()> {
        let function = keyspace.function;
        let digest_of = |bytes: &[u8]| Some(to_message(&function.digest(bytes)));
        let mut result = reapi::ActionResult {
            output_files: vec![reapi::OutputFile {
                path: VALUE.into(),
                digest: digest_of(value),
                ..Default::default()
            }],
            ..Default::default()
        };
        let (messages, action) = action_for(function, address);
        let mut uploads = Vec::from(messages);
        if !blobs.is_empty() {
            let tree = tree_of(blobs);
            let folder =
                reapi::OutputDirectory { path: PARTS.into(), tree_digest: digest_of(&tree), ..Default::default() };
            result.output_directories.push(folder);
            uploads.push(tree);
        }
        uploads.push(value.to_vec());

        let mut small = Vec::new();
        for bytes in uploads {
            let digest = function.digest(&bytes);
            if digest.size > BATCH_BYTES {
                self.write_stream(keyspace, &digest, bytes.as_slice())?;
            } else {
                small.push((digest, bytes));
            }
        }
        self.write_batch(keyspace, &small)?;
        let request = self.request(reapi::UpdateActionResultRequest {
            instance_name: self.instance(keyspace)?.name,
            action_digest: Some(to_message(&action)),
            action_result: Some(result),
            results_cache_policy: None,
            digest_function: number_of(function),
        });
        self.call(0, &[], ActionCacheClient::new(self.channel(None)).update_action_result(request)).map(drop)
    }

    fn missing(&self, keyspace: Keyspace<'_>, blobs: &[Digest]) -> RequestResult<Vec<Digest>> {
        let mut client = StorageClient::new(self.channel(None));
        let mut missing = FxHashSet::default();
        for chunk in blobs.chunks(DIGESTS_PER_REQUEST) {
            let message = reapi::FindMissingBlobsRequest {
                instance_name: self.instance(keyspace)?.name,
                blob_digests: chunk.iter().map(to_message).collect(),
                digest_function: number_of(keyspace.function),
            };
            let answer =
                self.call(message.encoded_len() as u64, &[], client.find_missing_blobs(self.request(message)))?;
            let digests = answer.unwrap_or_default().missing_blob_digests;
            missing.extend(digests.iter().filter_map(|digest| from_message(Some(digest))));
        }
        Ok(blobs.iter().copied().filter(|blob| missing.contains(blob)).collect())
    }

    fn read_batch(&self, keyspace: Keyspace<'_>, batch: &[Digest]) -> RequestResult<Vec<Fetched<Vec<u8>>>> {
        let instance = self.instance(keyspace)?;
        let request = self.request(reapi::BatchReadBlobsRequest {
            instance_name: instance.name,
            digests: batch.iter().map(to_message).collect(),
            acceptable_compressors: if instance.has_zstd { vec![ZSTD] } else { Vec::new() },
            digest_function: number_of(keyspace.function),
        });
        let bytes = batch.iter().map(|blob| blob.size).sum();
        let answer = self.call(bytes, &[], StorageClient::new(self.channel(None)).batch_read_blobs(request))?;
        let answers = answer.unwrap_or_default().responses.into_iter();
        let mut answers = FxHashMap::from_iter(answers.map(|answer| (from_message(answer.digest.as_ref()), answer)));
        let check = |blob: &Digest| {
            let Some(answer) = answers.remove(&Some(*blob)) else { return Ok(Fetched::Absent) };
            let status = answer.status.unwrap_or_default();
            match Code::from(status.code) {
                Code::Ok => Ok(decode(keyspace.function, blob, &answer.data, answer.compressor == ZSTD)
                    .map_or(Fetched::Corrupt, Fetched::Found)),
                Code::NotFound => Ok(Fetched::Absent),
                _ => Err(self.classify_in_batch(status)),
            }
        };
        batch.iter().map(check).collect()
    }

    fn read_large(&self, keyspace: Keyspace<'_>, blob: &Digest, out: &File) -> RequestResult<Fetched<()>> {
        self.read_stream(keyspace, blob, out).map(Fetched::without_content)
    }

    fn write_batch(&self, keyspace: Keyspace<'_>, batch: &[(Digest, Vec<u8>)]) -> RequestResult<()> {
        let instance = self.instance(keyspace)?;
        let mut requests = Vec::new();
        for (digest, bytes) in batch {
            let (compressor, data) = compress_for_batch(bytes.clone(), instance.has_zstd_in_batches);
            requests.push(reapi::batch_update_blobs_request::Request {
                digest: Some(to_message(digest)),
                data,
                compressor,
            });
        }
        let digest_function = number_of(keyspace.function);
        let message = reapi::BatchUpdateBlobsRequest { instance_name: instance.name, requests, digest_function };
        let bytes = message.encoded_len();
        let mut client = StorageClient::new(self.channel(None));
        let answer = self.call(bytes as u64, &[], client.batch_update_blobs(self.request(message)))?;
        self.transport.meter(0).sent(bytes);
        for response in answer.unwrap_or_default().responses {
            if let Some(status) = response.status
                && status.code != Code::Ok as i32
            {
                return Err(self.classify_in_batch(status));
            }
        }
        Ok(())
    }

    fn write_large(&self, keyspace: Keyspace<'_>, blob: &Digest, content: &File) -> RequestResult<()> {
        self.write_stream(keyspace, blob, content)
    }

    fn grpc(&self) -> Option<&Grpc> {
        Some(self)
    }
}

#[cfg(test)]
mod tests;
