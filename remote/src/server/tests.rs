//! The gRPC services against requests that no sound client makes.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bazel_remote_apis::google::bytestream::byte_stream_client::ByteStreamClient;
use bazel_remote_apis::google::bytestream::{ReadRequest, WriteRequest};
use futures::TryStreamExt;
use prost::Message;
use tonic::transport::Channel;
use tonic::{Code, Request};

use super::{Access, Options, Server};
use crate::wire::reapi::action_cache_client::ActionCacheClient;
use crate::wire::reapi::content_addressable_storage_client::ContentAddressableStorageClient;
use crate::wire::{reapi, to_message};
use forge_cache::{Digest, DigestFunction};

const SECRET: &str = "secret-of-pull-requests";

fn with_server(access: Access, test: impl AsyncFnOnce(Client)) {
    let folder = tempfile::tempdir().unwrap();
    let listen = "127.0.0.1:0".parse().unwrap();
    let options = Options { directory: folder.path().into(), listen, size_limit: 2 << 20, access, tls: None };
    let server = Server::open(options).unwrap();
    let address = server.address().unwrap();
    let stop = Arc::new(AtomicBool::new(false));
    let stopper = stop.clone();
    let serving = std::thread::spawn(move || server.run(&stop));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        test(Client(Channel::from_shared(format!("http://{address}")).unwrap().connect().await.unwrap())).await;
    });
    stopper.store(true, std::sync::atomic::Ordering::Relaxed);
    serving.join().unwrap().unwrap();
}

struct Client(Channel);

fn signed<T>(message: T) -> Request<T> {
    let mut request = Request::new(message);
    request.metadata_mut().insert("authorization", format!("Bearer {SECRET}").parse().unwrap());
    request
}

fn digest(bytes: &[u8]) -> Digest {
    DigestFunction::Sha256.digest(bytes)
}

fn folder(files: &[&[u8]], folders: &[&[u8]]) -> Vec<u8> {
    let named = |bytes: &[u8]| Some(to_message(&digest(bytes)));
    let files = files.iter().map(|it| reapi::FileNode { digest: named(it), ..Default::default() }).collect();
    let directories = folders.iter().map(|it| reapi::DirectoryNode { digest: named(it), name: "d".into() }).collect();
    reapi::Directory { files, directories, ..Default::default() }.encode_to_vec()
}

fn code<T>(answer: Result<T, tonic::Status>) -> Code {
    answer.map_or_else(|status| status.code(), |_| Code::Ok)
}

impl Client {
    async fn write(&self, name: &str, write_offset: i64, data: &[u8], finish_write: bool) -> Code {
        let piece = WriteRequest { resource_name: name.into(), write_offset, finish_write, data: data.into() };
        code(ByteStreamClient::new(self.0.clone()).write(signed(futures::stream::iter([piece]))).await)
    }

    async fn read(&self, name: &str, read_offset: i64) -> Result<Vec<u8>, Code> {
        let request = ReadRequest { resource_name: name.into(), read_offset, read_limit: 0 };
        let pieces = ByteStreamClient::new(self.0.clone()).read(signed(request)).await.map_err(|it| it.code())?;
        Ok(pieces.into_inner().message().await.map_err(|it| it.code())?.unwrap_or_default().data)
    }

    async fn write_batch(&self, instance: &str, digest: reapi::Digest, data: &[u8]) -> Code {
        let item =
            reapi::batch_update_blobs_request::Request { digest: Some(digest), data: data.into(), compressor: 0 };
        let batch =
            reapi::BatchUpdateBlobsRequest { instance_name: instance.into(), requests: vec![item], digest_function: 0 };
        match ContentAddressableStorageClient::new(self.0.clone()).batch_update_blobs(signed(batch)).await {
            Ok(answer) => answer.get_ref().responses[0].status.as_ref().unwrap().code.into(),
            Err(status) => status.code(),
        }
    }

    async fn put_result(&self, instance: &str, output: &Digest) -> Code {
        let result = reapi::ActionResult { stdout_digest: Some(to_message(output)), ..Default::default() };
        self.put(instance, result).await
    }

    async fn put(&self, instance: &str, result: reapi::ActionResult) -> Code {
        let request = reapi::UpdateActionResultRequest {
            instance_name: instance.into(),
            action_digest: Some(to_message(&digest(b"action"))),
            action_result: Some(result),
            ..Default::default()
        };
        code(ActionCacheClient::new(self.0.clone()).update_action_result(signed(request)).await)
    }

    async fn store(&self, bytes: &[u8]) {
        assert_eq!(self.write_batch("", to_message(&digest(bytes)), bytes).await, Code::Ok);
    }

    async fn pages(&self, root: &[u8], page_size: i32, token: &str) -> Result<Vec<reapi::GetTreeResponse>, Code> {
        let root_digest = Some(to_message(&digest(root)));
        let request = reapi::GetTreeRequest { root_digest, page_size, page_token: token.into(), ..Default::default() };
        let pages = ContentAddressableStorageClient::new(self.0.clone()).get_tree(signed(request)).await;
        pages.map_err(|it| it.code())?.into_inner().try_collect().await.map_err(|it| it.code())
    }

    async fn get_result(&self, instance: &str) -> Code {
        let action_digest = Some(to_message(&digest(b"action")));
        let request =
            reapi::GetActionResultRequest { instance_name: instance.into(), action_digest, ..Default::default() };
        code(ActionCacheClient::new(self.0.clone()).get_action_result(signed(request)).await)
    }
}

#[test]
fn wrong_digests_sizes_and_names_are_refused_and_the_server_goes_on() {
    with_server(Access::default(), async |client| {
        let right = digest(b"right");
        let upload = format!("uploads/u/blobs/{right}");
        let download = format!("blobs/{right}");
        let big = vec![0; 3 << 19];
        let bomb = zstd::bulk::compress(&vec![0; 50 << 20], 1).unwrap();
        for (name, offset, data) in [
            (upload.clone(), 0, &b"wrong"[..]),
            (upload.clone(), 0, b"righ"),
            (upload.clone(), 0, b"right and more"),
            (upload.clone(), 1, b"right"),
            (download.clone(), 0, b"right"),
            (format!("uploads/u/blobs/{}/-5", right.hash), 0, b"right"),
            (format!("uploads/u/blobs/{}/0", right.hash), 0, b""),
            (format!("../uploads/u/blobs/{right}"), 0, b"right"),
            (format!("uploads/u/blobs/{}", digest(&big)), 0, &big),
            (format!("uploads/u/compressed-blobs/zstd/{right}"), 0, b"right"),
            (format!("uploads/u/compressed-blobs/zstd/{right}"), 0, &bomb),
        ] {
            assert_eq!(client.write(&name, offset, data, true).await, Code::InvalidArgument, "{name}");
        }
        assert_eq!(client.write(&upload, 0, b"right", false).await, Code::Aborted);
        let sized = |size_bytes| reapi::Digest { size_bytes, ..to_message(&right) };
        for wrong in [to_message(&digest(b"other")), sized(-1), sized(i64::MAX), reapi::Digest::default()] {
            assert_eq!(client.write_batch("", wrong, b"right").await, Code::InvalidArgument);
        }
        assert_eq!(client.write_batch("", sized(5), &vec![0; 5 << 20]).await, Code::OutOfRange);
        assert_eq!(client.read(&download, 0).await, Err(Code::NotFound));

        assert_eq!(client.write(&upload, 0, b"right", true).await, Code::Ok);
        assert_eq!(client.read(&download, 2).await.unwrap(), b"ght");
        assert_eq!(client.read(&download, 6).await, Err(Code::OutOfRange));
    });
}

#[test]
fn a_result_is_served_only_with_its_blobs() {
    with_server(Access::default(), async |client| {
        assert_eq!(client.put_result("", &digest(b"output")).await, Code::Ok);
        assert_eq!(client.get_result("").await, Code::NotFound);
        assert_eq!(client.write_batch("", to_message(&digest(b"output")), b"output").await, Code::Ok);
        assert_eq!(client.get_result("").await, Code::Ok);
    });
}

#[test]
fn a_result_that_names_only_the_root_of_a_folder_is_served_only_with_all_below_it() {
    let inner = folder(&[b"deep"], &[]);
    let root = folder(&[b"top"], &[&inner, &folder(&[], &[])]);
    let blobs = [&root[..], b"top", &inner, b"deep"];
    for late in blobs {
        with_server(Access::default(), async |client| {
            let root_directory_digest = Some(to_message(&digest(&root)));
            let output_directories = vec![reapi::OutputDirectory { root_directory_digest, ..Default::default() }];
            client.put("", reapi::ActionResult { output_directories, ..Default::default() }).await;
            for blob in blobs.into_iter().filter(|blob| *blob != late) {
                client.store(blob).await;
            }
            assert_eq!(client.get_result("").await, Code::NotFound);
            client.store(late).await;
            assert_eq!(client.get_result("").await, Code::Ok);
        });
    }
}

#[test]
fn every_page_of_a_tree_but_the_last_has_a_token_that_leads_to_the_rest() {
    with_server(Access::default(), async |client| {
        let [a, b, c, d, missing] = [b"a", b"b", b"c", b"d", b"m"].map(|file| folder(&[file], &[]));
        let root = folder(&[], &[&a, &b, &missing, &a, &c, &d]);
        for blob in [&root, &a, &b, &c, &d] {
            client.store(blob).await;
        }
        let shape = |pages: &[reapi::GetTreeResponse]| -> Vec<_> {
            pages.iter().map(|page| (page.directories.len(), page.next_page_token.is_empty())).collect()
        };
        let whole = client.pages(&root, 0, "").await.unwrap();
        let pages = client.pages(&root, 2, "").await.unwrap();
        assert_eq!(shape(&whole), [(5, true)]);
        assert_eq!(shape(&pages), [(2, false), (2, false), (1, true)]);
        assert!(pages.iter().flat_map(|page| &page.directories).eq(&whole[0].directories));
        assert_eq!(client.pages(&root, 2, &pages[0].next_page_token).await.unwrap(), pages[1..]);
        assert_eq!(client.pages(&root, 2, "other").await, Err(Code::InvalidArgument));

        let leaves = whole[0].directories[1..].iter().cloned();
        let by_bytes = super::folders::pages_of(leaves, &reapi::GetTreeRequest::default(), 4 * a.len() as u64);
        assert_eq!(shape(&Vec::from_iter(by_bytes.unwrap())), [(3, false), (1, true)]);
    });
}

#[test]
fn no_call_lets_a_pull_request_write_the_trusted_namespace() {
    let tokens = format!("[[token]]\nsecret = '{SECRET}'\nread = ['trusted']\nwrite = ['*']");
    with_server(Access::new(toml::from_str(&tokens).unwrap()).unwrap(), async |client| {
        let blob = digest(b"poison");
        for instance in ["", "trusted", "pr-1/..", "/", "trusted/"] {
            let name = format!("{instance}/uploads/u/blobs/{blob}");
            for code in [
                client.put_result(instance, &digest(b"")).await,
                client.write_batch(instance, to_message(&blob), b"poison").await,
                client.write(name.trim_start_matches('/'), 0, b"poison", true).await,
            ] {
                assert!(matches!(code, Code::PermissionDenied | Code::InvalidArgument), "{instance}: {code}");
            }
        }
        assert_eq!(client.put_result("pr-1", &digest(b"")).await, Code::Ok);
        assert_eq!([client.get_result("pr-1").await, client.get_result("").await], [Code::Ok, Code::NotFound]);
    });
}
