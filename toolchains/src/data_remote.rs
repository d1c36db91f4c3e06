//! Where DVC and Git LFS keep the data behind a pointer: a folder, a web server, an S3 bucket or an LFS server.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use forge_cache::Digest;
use forge_network::{BucketOptions, Credentials, ObjectUrls};
use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use crate::context::host_of;
use crate::download::{Request, below, parse_url};
use crate::pointer::{Hash, Pointer};
use crate::{Error, Fault, FetchContext, Result};

const LFS_JSON: &str = "application/vnd.git-lfs+json";

pub(crate) enum DataRemote<'a> {
    Url(Url),
    S3 { bucket: &'a str, prefix: &'a str },
}

/// How an LFS server says that an object is to be downloaded.
#[derive(Deserialize)]
struct LfsAction {
    href: String,
    #[serde(default)]
    header: BTreeMap<String, String>,
}

impl<'a> DataRemote<'a> {
    pub fn parse(context: &FetchContext<'_>, remote: &'a str) -> Result<Self> {
        match remote.split_once("://") {
            None => Url::from_file_path(context.folder.join(remote))
                .map(Self::Url)
                .map_err(|()| Fault::Request.error("`remote` is no path", "")),
            Some(("s3", location)) => {
                let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
                Ok(Self::S3 { bucket, prefix: prefix.trim_matches('/') })
            }
            Some(_) => parse_url(remote, "`remote`").map(Self::Url),
        }
    }

    /// Calls `download` with the requests that may give the data of `pointer`.
    pub fn with_requests(
        &self,
        context: &FetchContext<'_>,
        pointer: &Pointer,
        download: impl FnOnce(Vec<Request<'_>>) -> Result<Digest>,
    ) -> Result<Digest> {
        let paths = match &pointer.hash {
            // Where DVC 3 keeps it, and where DVC 2 did.
            Hash::Md5(md5) => ["files/md5/", ""].map(|start| format!("{start}{}/{}", &md5[..2], &md5[2..])).to_vec(),
            Hash::Sha256(oid) => ["lfs/", ".git/lfs/", ""]
                .map(|start| format!("{start}objects/{}/{}/{oid}", &oid[..2], &oid[2..4]))
                .to_vec(),
        };
        match (self, &pointer.hash) {
            (Self::Url(server), Hash::Sha256(oid)) if server.scheme() != "file" => {
                let (url, credentials) = ask_lfs_server(context, server, oid, pointer.size)?;
                download(vec![Request { authorise: Some(&|| Ok(credentials.clone())), ..url.into() }])
            }
            (Self::Url(base), _) => download(paths.iter().map(|path| below(base, path).into()).collect()),
            (Self::S3 { bucket, prefix }, _) => {
                let failed = |why| {
                    Fault::Machine
                        .error(format!("cannot read {self}: {why}"), "check `remote`, and your settings for AWS")
                };
                let urls = bucket_named(context, bucket).map_err(failed)?;
                let mut requests = Vec::new();
                for path in paths {
                    for url in urls.of(&format!("{prefix}/{path}")).map_err(failed)? {
                        requests.push(Request { login_hint: Some(urls.bucket.login_hint()), ..url.into() });
                    }
                }
                download(requests)
            }
        }
    }
}

/// It shows no password.
impl fmt::Display for DataRemote<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Url(url) => write!(f, "{}://{}", url.scheme(), &url[url::Position::BeforeHost..]),
            Self::S3 { bucket, prefix } => write!(f, "s3://{}/{prefix}", bucket.rsplit('@').next().unwrap_or_default()),
        }
    }
}

/// A build opens each bucket once, since finding its keys may take requests.
fn bucket_named(context: &FetchContext<'_>, name: &str) -> Result<Arc<ObjectUrls>, String> {
    let mut buckets = context.client.buckets.lock();
    if let Some(urls) = buckets.get(name) {
        return Ok(urls.clone());
    }
    let options = BucketOptions { uses_instance_role: context.client.site.aws_instance_role, authority: None };
    let urls = Arc::new(ObjectUrls::open(name, &options)?);
    buckets.insert(name.to_owned(), urls.clone());
    Ok(urls)
}

/// The batch API of Git LFS. Gives the object's URL, and the credentials for it.
fn ask_lfs_server(
    context: &FetchContext<'_>,
    server: &Url,
    oid: &str,
    size: Option<u64>,
) -> Result<(Url, Credentials)> {
    let client = context.client;
    let failed = |why: &str| -> Error {
        Fault::Machine.error(format!("the Git LFS server {} fails: {why}", host_of(server)), "check `remote`")
    };
    let is_a_repository = server.path().trim_end_matches('/').ends_with(".git");
    let batch = below(server, if is_a_repository { "info/lfs/objects/batch" } else { "objects/batch" });
    let question = json!({"operation": "download", "transfers": ["basic"], "objects": [{"oid": oid, "size": size}]});
    let request = Request { accept: LFS_JSON, post: Some((LFS_JSON, question.to_string())), ..batch.into() };
    let answer = context.page("the address of a Git LFS object", &request);
    let (answer, _) = answer.map_err(|error| error.if_missing(|| failed("404 Not Found")))?;
    let answer: Value = serde_json::from_slice(&answer).map_err(|error| failed(&error.to_string()))?;
    let action = LfsAction::deserialize(&answer["objects"][0]["actions"]["download"]);
    let action = action.map_err(|_| Fault::Missing.error("it has no such object", ""))?;
    let url = parse_url(&action.href, "the server's answer")?;
    // A server must not make forge read this machine's files.
    if url.scheme() == "file" {
        return Err(failed("it names a local file"));
    }

    let mut credentials = client.credentials_for(&url).cloned().unwrap_or_default();
    // What the server gives in return for a login is as secret as the login, and is often the same.
    let has_logged_in = client.credentials_for(server).is_some() || !server.username().is_empty();
    if !has_logged_in || url.origin() == server.origin() || client.may_send_login(&url) {
        for (name, value) in &action.header {
            credentials.add_header(name, value).map_err(failed)?;
            if name.eq_ignore_ascii_case("authorization") {
                credentials.login = None;
            }
        }
    }
    Ok((url, credentials))
}
