//! The small files that DVC and Git LFS keep in a repository in place of large ones, and the data behind them.

use std::collections::BTreeMap;
use std::io::{self, BufReader};

use forge_cache::Digest;
use md5::{Digest as _, Md5};
use serde::{Deserialize, Serialize};
use serde_json::json;
use url::Url;

use crate::context::host_of;
use crate::download::{Request, below, first_success, parse_url};
use crate::{Credentials, Error, Fault, FetchContext, Result, request_log};

/// Git LFS allows 1 KiB, and a DVC file may have comments.
pub const LARGEST_POINTER: u64 = 1 << 20;
const LFS_START: &str = "version https://git-lfs.github.com/spec/v1";
const LFS_JSON: &str = "application/vnd.git-lfs+json";

#[derive(Clone, Serialize)]
pub enum Hash {
    Md5(String),
    Sha256(String),
}

#[derive(Clone)]
pub struct Pointer {
    /// From the pointer's folder. `None` is the pointer's own place.
    pub path: Option<String>,
    pub hash: Hash,
    pub size: Option<u64>,
    pub executable: bool,
    pub is_folder: bool,
}

#[derive(Deserialize)]
struct DvcFile {
    outs: Vec<DvcOutput>,
}

#[derive(Deserialize)]
struct DvcOutput {
    #[serde(alias = "relpath")]
    path: String,
    md5: String,
    size: Option<u64>,
    #[serde(default)]
    isexec: bool,
}

fn is_hex(text: &str, length: usize) -> bool {
    text.len() == length && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<DvcOutput> for Pointer {
    type Error = String;

    fn try_from(DvcOutput { path, md5, size, isexec }: DvcOutput) -> Result<Self, String> {
        if !is_hex(md5.trim_end_matches(".dir"), 32) {
            return Err(format!("`{md5}` is no MD5"));
        } else if path.split('/').any(|name| matches!(name, "" | "." | "..") || name.contains('\0')) {
            return Err(format!("the path `{path}` does not stay in its folder"));
        }
        let is_folder = md5.ends_with(".dir");
        Ok(Self {
            path: Some(path),
            hash: Hash::Md5(md5),
            size: size.filter(|_| !is_folder),
            executable: isexec,
            is_folder,
        })
    }
}

pub fn parse_dvc(text: &str) -> Result<Vec<Pointer>, String> {
    let file: DvcFile = serde_norway::from_str(text).map_err(|error| error.to_string())?;
    file.outs.into_iter().map(Pointer::try_from).collect()
}

/// `None` for any other file, which is what Git LFS leaves once it has fetched the data itself.
pub fn parse_lfs(text: &str) -> Result<Option<Pointer>, String> {
    let Some(fields) = text.strip_prefix(LFS_START) else { return Ok(None) };
    let field = |name| fields.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
    let hash = field("oid sha256:").filter(|hash| is_hex(hash, 64)).ok_or("it has no `oid sha256:`")?;
    let size = field("size ").and_then(|size| size.parse().ok()).ok_or("it has no `size`")?;
    Ok(Some(Pointer {
        path: None,
        hash: Hash::Sha256(hash.into()),
        size: Some(size),
        executable: false,
        is_folder: false,
    }))
}

impl FetchContext<'_> {
    /// `name` is that of the pointer's file.
    pub fn data_of(&self, pointer: &Pointer, name: &str, remote: &str) -> Result<Digest> {
        let data = self.store.remember(&("pointer", &pointer.hash), || {
            self.client.check_online(&format!("the data of {name}"))?;
            let base = self.remote_url(remote)?;
            let mut shown = base.clone();
            shown.set_password(None).and_then(|()| shown.set_username("")).ok();
            self.download_data(pointer, name, &base).map_err(|error| {
                error.if_missing(|| {
                    let hint = "whoever changed the pointer may not have run `dvc push` or `git lfs push`";
                    Fault::Content.error(format!("the data of {name} is not in the remote {shown}"), hint)
                })
            })
        })?;
        match pointer.size.filter(|size| *size != data.size) {
            Some(size) => Err(Fault::Content
                .error(format!("{name} says {size} bytes, and its data has {}", data.size), "make the pointer again")),
            None => Ok(data),
        }
    }

    /// The files of a folder that DVC tracks as a whole.
    pub fn members_of(&self, folder: &Pointer, name: &str, remote: &str) -> Result<Vec<Pointer>> {
        let listing = self.store.read_blob(&self.data_of(folder, name, remote)?)?;
        let members = serde_json::from_slice::<Vec<DvcOutput>>(&listing).map_err(|error| error.to_string());
        (members.and_then(|members| members.into_iter().map(Pointer::try_from).collect())).map_err(|why| {
            Fault::Content.error(format!("the listing of {name} cannot be read: {why}"), "run `dvc push` again")
        })
    }

    fn remote_url(&self, remote: &str) -> Result<Url> {
        match remote.split_once("://") {
            None => Url::from_file_path(self.folder.join(remote))
                .map_err(|()| Fault::Request.error("`remote` is no path", "")),
            Some(("s3", location)) => {
                let (bucket, prefix) = location.split_once('/').unwrap_or((location, ""));
                let server = std::env::var("AWS_ENDPOINT_URL")
                    .map(|server| format!("{}/{bucket}", server.trim_end_matches('/')));
                let bucket = server.unwrap_or_else(|_| format!("https://{bucket}.s3.amazonaws.com"));
                parse_url(&format!("{bucket}/{prefix}"), "`remote`")
            }
            Some(_) => parse_url(remote, "`remote`"),
        }
    }

    fn download_data(&self, pointer: &Pointer, name: &str, base: &Url) -> Result<Digest> {
        let (places, authorization) = match &pointer.hash {
            // Where DVC 3 keeps it, and where DVC 2 did.
            Hash::Md5(md5) => (
                ["files/md5/", ""].map(|start| below(base, &format!("{start}{}/{}", &md5[..2], &md5[2..]))).into(),
                None,
            ),
            Hash::Sha256(oid) if base.scheme() == "file" => {
                let object_url = |start| below(base, &format!("{start}objects/{}/{}/{oid}", &oid[..2], &oid[2..4]));
                (["lfs/", ".git/lfs/", ""].map(object_url).into(), None)
            }
            Hash::Sha256(oid) => {
                self.ask_lfs_server(base, oid, pointer.size).map(|(url, header)| (vec![url], header))?
            }
        };
        let given = || Ok(authorization.clone());
        first_success(places, |url: Url| {
            let request = Request { authorise: authorization.as_ref().map(|_| &given as _), ..url.into() };
            let (sha256, download) = self.save(name, &request)?;
            let (found, expected) = match &pointer.hash {
                Hash::Sha256(expected) => (sha256, expected.as_str()),
                Hash::Md5(expected) => {
                    let mut hasher = Md5::new();
                    io::copy(&mut BufReader::new(download.reopen()?), &mut hasher)?;
                    (hex::encode(hasher.finalize()), expected.trim_end_matches(".dir"))
                }
            };
            if found != expected {
                let message =
                    format!("the data of {name} in its remote has the hash {found}, and the pointer says {expected}");
                return Err(Fault::Content.error(message, "the remote's copy is damaged: push it again"));
            }
            Ok(self.store.add_file(download.path())?)
        })
    }

    /// The batch API of Git LFS. Gives the object's URL, and the `Authorization` header for it.
    fn ask_lfs_server(&self, base: &Url, oid: &str, size: Option<u64>) -> Result<(Url, Option<String>)> {
        #[derive(Deserialize)]
        struct Download {
            href: String,
            #[serde(default)]
            header: BTreeMap<String, String>,
        }
        let is_a_repository = base.path().trim_end_matches('/').ends_with(".git");
        let url = below(base, if is_a_repository { "info/lfs/objects/batch" } else { "objects/batch" });
        let failed = |why: String| -> Error {
            Fault::Machine.error(
                format!("the Git LFS server {} fails: {why}", host_of(base)),
                format!("check `remote`, or {}", self.client.login_hint(base)),
            )
        };
        let mut call =
            self.client.agent().post(url.as_str()).header("Accept", LFS_JSON).header("Content-Type", LFS_JSON);
        let credentials = self.client.credentials_for(base);
        if let Some(header) = credentials.map(Credentials::header) {
            call = call.header("Authorization", header);
        }
        let question =
            json!({"operation": "download", "transfers": ["basic"], "objects": [{"oid": oid, "size": size}]});
        let response = request_log::http(&url, "the address of a Git LFS object", || call.send(question.to_string()));
        let mut response = response.map_err(|error| failed(error.to_string()))?;
        if !response.status().is_success() {
            return Err(failed(response.status().to_string()));
        }
        let answer = response.body_mut().read_to_vec().map_err(|error| failed(error.to_string()))?;
        let answer: serde_json::Value = serde_json::from_slice(&answer).map_err(|error| failed(error.to_string()))?;
        let download = Download::deserialize(&answer["objects"][0]["actions"]["download"]);
        let Download { href, header } = download.map_err(|_| Fault::Missing.error("it has no such object", ""))?;
        // A server must not make forge read this machine's files.
        let url = Some(parse_url(&href, "the server's answer")?).filter(|url| url.scheme() != "file");
        let url = url.ok_or_else(|| failed("it names a local file".into()))?;
        let header = header.into_iter().find(|(name, _)| name.eq_ignore_ascii_case("authorization"));
        // What the server gives in return for a login is as secret as the login, and is often the same.
        let has_logged_in = credentials.is_some() || !base.username().is_empty();
        let header =
            header.filter(|_| !has_logged_in || url.origin() == base.origin() || self.client.may_send_login(&url));
        Ok((url, header.map(|(_, value)| value)))
    }
}
