//! The small files that DVC and Git LFS keep in a repository in place of large ones, and the data behind them.

use std::io::{self, BufReader};

use forge_cache::Digest;
use md5::{Digest as _, Md5};
use serde::{Deserialize, Serialize};

use crate::data_remote::DataRemote;
use crate::download::{Request, first_success};
use crate::{Fault, FetchContext, Result};

/// Git LFS allows 1 KiB, and a DVC file may have comments.
pub const LARGEST_POINTER: u64 = 1 << 20;
const LFS_START: &str = "version https://git-lfs.github.com/spec/v1";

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
            let remote = DataRemote::parse(self, remote)?;
            let download = |requests: Vec<Request<'_>>| self.download_data(pointer, name, requests);
            remote.with_requests(self, pointer, download).map_err(|error| {
                error.if_missing(|| {
                    let hint = "whoever changed the pointer may not have run `dvc push` or `git lfs push`";
                    Fault::Content.error(format!("the data of {name} is not in the remote {remote}"), hint)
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

    /// Downloads the data from the first of `requests` that has it, and checks it against the pointer's hash.
    fn download_data(&self, pointer: &Pointer, name: &str, requests: Vec<Request<'_>>) -> Result<Digest> {
        first_success(requests, |request| {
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
}
