//! The digests of files outside the cache, remembered by signature so that each is hashed once.

use std::fs::File;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use crate::{Digest, Error, Key, Result, Signature, Store, Table};

/// Below this, hashing a file is quicker than writing its record.
const SMALLEST_TO_REMEMBER: u64 = 32 * 1024;

impl Store {
    /// The digest of the file that had `signature`, or [`Error::Changed`] if the file is another by now.
    pub fn digest_of_file(&self, path: &Path, signature: &Signature) -> Result<Digest> {
        let key = if signature.size >= SMALLEST_TO_REMEMBER {
            Some(Key::of(&("digest", path.as_os_str().as_bytes())))
        } else {
            None
        };
        if let Some(key) = &key
            && let Some((recorded, digest)) = self.index.get::<(Signature, Digest)>(Table::Stats, key)?
            && recorded == *signature
        {
            return Ok(digest);
        }
        let is_settled = signature.settle();
        let file = open_unchanged(path, signature)?;
        let digest = self.function.digest_of_reader(&file)?;
        if Signature::of(&file.metadata()?) != *signature {
            return Err(Error::Changed(path.to_owned()));
        }
        if let Some(key) = key
            && is_settled
        {
            self.index.put(Table::Stats, key, &(signature, digest))?;
        }
        Ok(digest)
    }
}

/// Opens the file that had `signature`, or gives [`Error::Changed`].
pub fn open_unchanged(path: &Path, signature: &Signature) -> Result<File> {
    // O_NONBLOCK: a FIFO that has taken the file's place must not hang the build.
    let mut options = File::options();
    options.read(true).custom_flags(nix::libc::O_NONBLOCK);
    match fs_err::OpenOptions::from_options(options).open(path) {
        Ok(file) if Signature::of(&file.metadata()?) == *signature => Ok(file.into()),
        Err(error) if !matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => {
            Err(error.into())
        }
        _ => Err(Error::Changed(path.to_owned())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edit_that_keeps_size_and_mtime_is_hashed_again() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), crate::DigestFunction::Blake3).unwrap();
        let path = folder.path().join("file");
        let mut signatures = vec![];
        for byte in [1, 2] {
            let bytes = vec![byte; SMALLEST_TO_REMEMBER as usize];
            std::fs::write(&path, &bytes).unwrap();
            File::open(&path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
            signatures.push(Signature::of(&path.metadata().unwrap()));
            assert_eq!(store.digest_of_file(&path, signatures.last().unwrap()).unwrap(), store.function.digest(&bytes));
        }
        assert!(matches!(store.digest_of_file(&path, &signatures[0]), Err(Error::Changed(_))));
    }
}
