//! A server of Bazel's Remote Execution API as a remote cache.
//!
//! A value is the output file `value` of an action that never runs, whose salt is the address. The blobs that it needs
//! are that action's output folder `parts`, so that a server keeps them for as long as the value.

use std::fs::File;
use std::io::Read;

use bazel_remote_apis::google::bytestream::byte_stream_client::ByteStreamClient;
use bazel_remote_apis::google::bytestream::{ReadRequest, WriteRequest};
use bazel_remote_apis::google::rpc;
use futures::SinkExt;
use parking_lot::Mutex;
use prost::Message;
use rustc_hash::{FxHashMap, FxHashSet};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint};
use tonic::{Code, Request, Response, Status};

use super::RemoteOptions;
use super::backend::{BATCH_BYTES, Backend, Fault, Fetched, Place, Tried, root_cause};
use super::line::Line;
use crate::seal::LARGEST_VALUE;
use crate::sink::{Check, Sink, decode};
use crate::wire::reapi::action_cache_client::ActionCacheClient;
use crate::wire::reapi::capabilities_client::CapabilitiesClient;
use crate::wire::reapi::content_addressable_storage_client::ContentAddressableStorageClient as StorageClient;
use crate::wire::{PIECE, Resource, ZSTD, from_message, reapi, to_message};
use crate::{Digest, Function, Key, Namespace};

const VALUE: &str = "value";
const PARTS: &str = "parts";
const DIGESTS_IN_A_QUESTION: usize = 2000;
/// Enough to fill a fast network that has 30 ms of delay.
const WINDOW: u32 = 4 << 20;

pub(super) struct Grpc {
    endpoint: Endpoint,
    /// By their lane, where `None` is for all but the streams that last as long as a command.
    channels: Mutex<FxHashMap<Option<usize>, Channel>>,
    pub line: Line,
    base_instance: String,
    authorization: Option<AsciiMetadataValue>,
    token_hint: String,
    is_persistent: bool,
    instances: Mutex<FxHashMap<Namespace, Instance>>,
}

#[derive(Clone)]
pub(super) struct Instance {
    pub name: String,
    functions: Vec<Function>,
    has_zstd: bool,
    has_zstd_in_batches: bool,
    pub executes: bool,
}

impl Grpc {
    pub fn new(options: &RemoteOptions, line: Line) -> Result<Self, String> {
        let RemoteOptions { address, token, authority, .. } = options;
        let url = format!("{}://{}", if address.has_tls() { "https" } else { "http" }, address.host());
        let mut endpoint = Endpoint::from_shared(url).map_err(|error| root_cause(&error))?;
        if address.has_tls() {
            let tls = match authority {
                Some(pem) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                None => ClientTlsConfig::new().with_native_roots(),
            };
            endpoint = endpoint.tls_config(tls).map_err(|error| root_cause(&error))?;
        }
        let endpoint = endpoint.initial_stream_window_size(WINDOW).initial_connection_window_size(4 * WINDOW);
        let authorization = token.as_ref().map(|token| AsciiMetadataValue::try_from(format!("Bearer {token}")));
        Ok(Self {
            endpoint,
            channels: Mutex::default(),
            line,
            base_instance: address.path().to_owned(),
            authorization: authorization.transpose().map_err(|_| "the token holds a character that cannot be sent")?,
            token_hint: if token.is_none() { format!(" ({})", options.token_hint) } else { String::new() },
            is_persistent: !options.persistence.is_zero(),
            instances: Mutex::default(),
        })
    }

    pub fn channel(&self, lane: Option<usize>) -> Channel {
        let _inside = self.line.runtime.enter();
        self.channels.lock().entry(lane).or_insert_with(|| self.endpoint.connect_lazy()).clone()
    }

    /// A connection can die without closing, as when a laptop changes networks. Calls under way keep theirs.
    pub fn connect_anew(&self) {
        self.channels.lock().clear();
    }

    pub fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        self.authorization.iter().for_each(|value| _ = request.metadata_mut().insert("authorization", value.clone()));
        request
    }

    pub fn reason(status: &Status) -> String {
        let said = if status.message().is_empty() { status.code().description() } else { status.message() };
        std::error::Error::source(status).map_or_else(|| said.to_owned(), root_cause)
    }

    pub fn fault(&self, status: Status) -> Fault {
        let why = Self::reason(&status);
        match status.code() {
            Code::Unauthenticated | Code::PermissionDenied => Fault::Refused(why + &self.token_hint),
            Code::Unimplemented => Fault::Refused(format!("it is no cache of the Remote Execution API: {why}")),
            Code::Unavailable | Code::Unknown | Code::Internal | Code::Aborted | Code::Cancelled => Fault::Passing(why),
            // BuildGrid says so when all its threads are busy.
            Code::ResourceExhausted if self.is_persistent => Fault::Passing(why),
            Code::DeadlineExceeded => Fault::Silent(why),
            _ => Fault::Single(why),
        }
    }

    fn fault_in_batch(&self, status: rpc::Status) -> Fault {
        self.fault(Status::new(status.code.into(), status.message))
    }

    /// `None` if the server says one of the codes that mean `absent`.
    fn call<T: Message>(
        &self,
        bytes: u64,
        absent: &[Code],
        call: impl Future<Output = Result<Response<T>, Status>>,
    ) -> Tried<Option<T>> {
        let meter = self.line.meter(bytes);
        meter.wait_for(async {
            match call.await.map(Response::into_inner) {
                Ok(answer) => Ok(Some(answer).inspect(|answer| meter.received(answer.encoded_len()))),
                Err(status) if absent.contains(&status.code()) => Ok(None),
                Err(status) => Err(self.fault(status)),
            }
        })
    }

    fn capabilities(&self, name: String, absent: &[Code]) -> Tried<Option<Instance>> {
        let request = self.request(reapi::GetCapabilitiesRequest { instance_name: name.clone() });
        let answer = self.call(0, absent, CapabilitiesClient::new(self.channel(None)).get_capabilities(request));
        let answer =
            answer.map_err(|fault| if let Fault::Single(why) = fault { Fault::Refused(why) } else { fault })?;
        let executes = answer.iter().flat_map(|server| &server.execution_capabilities).any(|it| it.exec_enabled);
        Ok(answer.map(|server| server.cache_capabilities.unwrap_or_default()).map(|cache| Instance {
            name,
            executes,
            functions: Function::ALL.into_iter().filter(|it| cache.digest_functions.contains(&it.number())).collect(),
            has_zstd: cache.supported_compressors.contains(&ZSTD),
            has_zstd_in_batches: cache.supported_batch_update_compressors.contains(&ZSTD),
        }))
    }

    /// A namespace is an instance, on the servers that take any name for one. The others have it in addresses alone.
    fn instance_of(&self, namespace: &Namespace) -> Tried<Instance> {
        if let Some(known) = self.instances.lock().get(namespace) {
            return Ok(known.clone());
        }
        let instance = if namespace.is_trusted() {
            self.capabilities(self.base_instance.clone(), &[])?
        } else {
            let name = format!("{}/{namespace}", self.base_instance).trim_start_matches('/').to_owned();
            self.capabilities(name, &[Code::InvalidArgument, Code::NotFound])?
        };
        let instance = instance.map_or_else(|| self.instance_of(&Namespace::default()), Ok)?;
        Ok(self.instances.lock().entry(namespace.clone()).or_insert(instance).clone())
    }

    pub fn instance(&self, place: Place<'_>) -> Tried<Instance> {
        let instance = self.instance_of(place.namespace)?;
        if !instance.functions.contains(&place.function) {
            let name = place.function.name();
            return Err(Fault::Refused(format!("it takes no {name} digests (`--digest auto` asks what it takes)")));
        }
        Ok(instance)
    }

    fn resource(&self, place: Place<'_>, digest: &Digest) -> Tried<Resource> {
        let Instance { name, has_zstd, .. } = self.instance(place)?;
        Ok(Resource { instance: name, is_compressed: has_zstd, function: place.function, digest: *digest })
    }

    pub fn read_whole(&self, place: Place<'_>, blob: &Digest) -> Tried<Fetched<Vec<u8>>> {
        match blob.size {
            0 => Ok(Fetched::Found(Vec::new())),
            size if size <= BATCH_BYTES => Ok(self.read_batch(place, &[*blob])?.remove(0)),
            size if size < LARGEST_VALUE => self.read_stream(place, blob, Vec::new()),
            _ => Ok(Fetched::Wrong),
        }
    }

    fn read_stream<W: std::io::Write>(&self, place: Place<'_>, blob: &Digest, out: W) -> Tried<Fetched<W>> {
        let (resource, meter) = (self.resource(place, blob)?, self.line.meter(PIECE as u64));
        let request = self.request(ReadRequest { resource_name: resource.to_read(), ..ReadRequest::default() });
        let receive = async {
            let mut pieces = ByteStreamClient::new(self.channel(None)).read(request).await?.into_inner();
            let mut sink = Sink::new(out, Check::digest(place.function, blob), blob.size, resource.is_compressed);
            while let Ok(open) = &mut sink
                && let Some(piece) = pieces.message().await?
            {
                meter.received(piece.data.len());
                sink = open.take(&piece.data).and(sink);
            }
            Ok::<_, Status>(sink.and_then(Sink::finish))
        };
        meter.wait_for(async {
            match receive.await {
                Ok(received) => Fetched::of(received),
                Err(status) if status.code() == Code::NotFound => Ok(Fetched::Absent),
                Err(status) => Err(self.fault(status)),
            }
        })
    }

    fn write_stream(&self, place: Place<'_>, blob: &Digest, content: impl Read) -> Tried<()> {
        let (resource, meter) = (self.resource(place, blob)?, self.line.meter(WINDOW as u64 / 4));
        let mut content: Box<dyn Read> = match resource.is_compressed {
            true => Box::new(zstd::stream::read::Encoder::new(content, 1).map_err(Fault::Local)?),
            false => Box::new(content),
        };
        let (mut pieces, stream) = futures::channel::mpsc::channel(2);
        let feed = async {
            let (mut resource_name, mut write_offset) = (resource.to_write(), 0);
            loop {
                let mut data = Vec::with_capacity(PIECE);
                let length = content.by_ref().take(PIECE as u64).read_to_end(&mut data).map_err(Fault::Local)?;
                let (resource_name, finish_write) = (std::mem::take(&mut resource_name), length < PIECE);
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
                answer = client.write(self.request(stream)) => answer.map(drop).map_err(|status| self.fault(status)),
                failed = feed => failed,
            }
        })
    }
}

/// The command, the action that stands for `address`, and the digest of that action.
fn action_for(function: Function, address: &Key) -> ([Vec<u8>; 2], Digest) {
    let (arguments, output_paths) = (vec!["false".into()], vec![PARTS.into(), VALUE.into()]);
    let command = reapi::Command { arguments, output_paths, ..Default::default() }.encode_to_vec();
    let [command_digest, input_root_digest] =
        [&command[..], &[]].map(|bytes| Some(to_message(&function.digest(bytes))));
    let action = reapi::Action { command_digest, input_root_digest, salt: address.0.into(), ..Default::default() };
    let action = action.encode_to_vec();
    let digest = function.digest(&action);
    ([command, action], digest)
}

fn tree_of(blobs: &[Digest]) -> Vec<u8> {
    let file = |(number, blob)| reapi::FileNode {
        name: format!("{number:08}"),
        digest: Some(to_message(blob)),
        ..Default::default()
    };
    let root = reapi::Directory { files: blobs.iter().enumerate().map(file).collect(), ..Default::default() };
    reapi::Tree { root: Some(root), children: Vec::new() }.encode_to_vec()
}

impl Backend for Grpc {
    fn functions(&self) -> Tried<Vec<Function>> {
        Ok(self.instance_of(&Namespace::default())?.functions)
    }

    fn get(&self, place: Place<'_>, address: &Key) -> Tried<Fetched<Vec<u8>>> {
        let request = self.request(reapi::GetActionResultRequest {
            instance_name: self.instance(place)?.name,
            action_digest: Some(to_message(&action_for(place.function, address).1)),
            inline_output_files: vec![VALUE.into()],
            digest_function: place.function.number(),
            ..Default::default()
        });
        let mut client = ActionCacheClient::new(self.channel(None));
        let Some(result) = self.call(0, &[Code::NotFound], client.get_action_result(request))? else {
            return Ok(Fetched::Absent);
        };
        let file = result.output_files.into_iter().next().unwrap_or_default();
        match from_message(file.digest.as_ref()) {
            // Its seal is checked, which says more than its digest.
            _ if !file.contents.is_empty() => Ok(Fetched::Found(file.contents)),
            Some(value) => self.read_whole(place, &value),
            None => Ok(Fetched::Wrong),
        }
    }

    fn put(&self, place: Place<'_>, address: &Key, value: &[u8], blobs: &[Digest]) -> Tried<()> {
        let (function, tree) = (place.function, (!blobs.is_empty()).then(|| tree_of(blobs)));
        let digest = |bytes: &[u8]| Some(to_message(&function.digest(bytes)));
        let folder =
            |tree| reapi::OutputDirectory { path: PARTS.into(), tree_digest: digest(tree), ..Default::default() };
        let result = reapi::ActionResult {
            output_files: vec![reapi::OutputFile { path: VALUE.into(), digest: digest(value), ..Default::default() }],
            output_directories: tree.as_deref().into_iter().map(folder).collect(),
            ..Default::default()
        };
        let (messages, action) = action_for(function, address);
        let all =
            messages.into_iter().chain(tree).chain([value.to_vec()]).map(|bytes| (function.digest(&bytes), bytes));
        let (large, small): (Vec<_>, Vec<_>) = all.partition(|(digest, _)| digest.size > BATCH_BYTES);
        large.iter().try_for_each(|(digest, bytes)| self.write_stream(place, digest, bytes.as_slice()))?;
        self.write_batch(place, &small)?;
        let request = self.request(reapi::UpdateActionResultRequest {
            instance_name: self.instance(place)?.name,
            action_digest: Some(to_message(&action)),
            action_result: Some(result),
            results_cache_policy: None,
            digest_function: function.number(),
        });
        self.call(0, &[], ActionCacheClient::new(self.channel(None)).update_action_result(request)).map(drop)
    }

    fn missing(&self, place: Place<'_>, blobs: &[Digest]) -> Tried<Vec<Digest>> {
        let (mut client, mut missing) = (StorageClient::new(self.channel(None)), FxHashSet::default());
        for some in blobs.chunks(DIGESTS_IN_A_QUESTION) {
            let question = reapi::FindMissingBlobsRequest {
                instance_name: self.instance(place)?.name,
                blob_digests: some.iter().map(to_message).collect(),
                digest_function: place.function.number(),
            };
            let answer =
                self.call(question.encoded_len() as u64, &[], client.find_missing_blobs(self.request(question)));
            missing.extend(answer?.unwrap_or_default().missing_blob_digests.iter().map(Some).filter_map(from_message));
        }
        Ok(blobs.iter().copied().filter(|blob| missing.contains(blob)).collect())
    }

    fn read_batch(&self, place: Place<'_>, batch: &[Digest]) -> Tried<Vec<Fetched<Vec<u8>>>> {
        let instance = self.instance(place)?;
        let request = self.request(reapi::BatchReadBlobsRequest {
            instance_name: instance.name,
            digests: batch.iter().map(to_message).collect(),
            acceptable_compressors: Vec::from_iter(instance.has_zstd.then_some(ZSTD)),
            digest_function: place.function.number(),
        });
        let bytes = batch.iter().map(|blob| blob.size).sum();
        let answer = self.call(bytes, &[], StorageClient::new(self.channel(None)).batch_read_blobs(request))?;
        let answers = answer.unwrap_or_default().responses.into_iter();
        let mut answers = FxHashMap::from_iter(answers.map(|answer| (from_message(answer.digest.as_ref()), answer)));
        let check = |blob: &Digest| {
            let Some(answer) = answers.remove(&Some(*blob)) else { return Ok(Fetched::Absent) };
            let status = answer.status.unwrap_or_default();
            match Code::from(status.code) {
                Code::Ok => Ok(decode(place.function, blob, &answer.data, answer.compressor == ZSTD)
                    .map_or(Fetched::Wrong, Fetched::Found)),
                Code::NotFound => Ok(Fetched::Absent),
                _ => Err(self.fault_in_batch(status)),
            }
        };
        batch.iter().map(check).collect()
    }

    fn read_large(&self, place: Place<'_>, blob: &Digest, out: &File) -> Tried<Fetched<()>> {
        self.read_stream(place, blob, out).map(Fetched::without_content)
    }

    fn write_batch(&self, place: Place<'_>, batch: &[(Digest, Vec<u8>)]) -> Tried<()> {
        let instance = self.instance(place)?;
        let item = |(digest, bytes): &(Digest, Vec<u8>)| {
            let packed = instance.has_zstd_in_batches.then(|| zstd::bulk::compress(bytes, 1).ok()).flatten();
            let packed = packed.filter(|packed| packed.len() < bytes.len());
            let (compressor, data) = packed.map_or_else(|| (0, bytes.clone()), |packed| (ZSTD, packed));
            reapi::batch_update_blobs_request::Request { digest: Some(to_message(digest)), data, compressor }
        };
        let requests = batch.iter().map(item).collect();
        let digest_function = place.function.number();
        let message = reapi::BatchUpdateBlobsRequest { instance_name: instance.name, requests, digest_function };
        let (bytes, mut client) = (message.encoded_len(), StorageClient::new(self.channel(None)));
        let answer = self.call(bytes as u64, &[], client.batch_update_blobs(self.request(message)))?;
        self.line.meter(0).sent(bytes);
        let mut statuses = answer.unwrap_or_default().responses.into_iter().filter_map(|answer| answer.status);
        statuses.find(|status| status.code != Code::Ok as i32).map_or(Ok(()), |status| Err(self.fault_in_batch(status)))
    }

    fn write_large(&self, place: Place<'_>, blob: &Digest, content: &File) -> Tried<()> {
        self.write_stream(place, blob, content)
    }

    fn grpc(&self) -> Option<&Grpc> {
        Some(self)
    }
}
