//! File contents on disk, at `blobs/XX/HASH`, where `XX` is the start of the hash.
//!
//! A blob is read-only, arrives by a rename, and shares its inode with nothing. It is not synced to disk; instead
//! each process checks a blob before its first use, which covers a power cut and every other damage alike.

use std::fs::{File, Permissions};
use std::io::{self, Read, Seek};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering;

use crate::{Digest, Error, Result, Signature, Store};

/// The block size of most disks. A file takes a whole number of blocks.
pub const BLOCK: u64 = 4096;

impl Store {
    pub fn add_bytes(&self, bytes: &[u8]) -> Result<Digest> {
        self.add_reader(bytes)
    }

    pub fn add_reader(&self, mut reader: impl Read) -> Result<Digest> {
        let mut temporary = self.temporary_file()?;
        io::copy(&mut reader, temporary.as_file_mut())?;
        temporary.as_file().set_permissions(Permissions::from_mode(0o444))?;
        temporary.rewind()?;
        let digest = self.function.digest_of_reader(temporary.as_file())?;
        self.place_blob(temporary.path(), &digest)?;
        Ok(digest)
    }

    /// Makes a blob of a file in a scratch folder, by moving it if it can. Nothing may write to the file any more.
    pub fn add_file(&self, path: &Path) -> Result<Digest> {
        fs_err::set_permissions(path, Permissions::from_mode(0o444))?;
        let file = fs_err::File::open(path)?;
        // A file is copied if it has a second name, or is outside the store and so on another filesystem.
        if file.metadata()?.nlink() > 1 || !path.starts_with(&self.root) {
            return self.add_reader(file);
        }
        let digest = self.function.digest_of_reader(file)?;
        self.place_blob(path, &digest)?;
        Ok(digest)
    }

    /// Copies a file that holds a secret. The blob serves this process like any other, but stays in its scratch folder
    /// and ends with it. So no entry may refer to it.
    pub fn add_private_file(&self, path: &Path) -> Result<Digest> {
        let copy = self.temporary_file()?.into_temp_path();
        fs_err::copy(path, &copy)?;
        let digest = self.function.digest_of_reader(fs_err::File::open(&copy)?)?;
        self.private_blobs.lock().entry(digest).or_insert(copy);
        Ok(digest)
    }

    pub fn is_private(&self, digest: &Digest) -> bool {
        self.private_blobs.lock().contains_key(digest)
    }

    /// Moves a read-only file from a scratch folder into the store. The caller has checked that it has that digest.
    pub fn place_blob(&self, path: &Path, digest: &Digest) -> Result<()> {
        let destination = self.blob_path(digest);
        let is_there = destination.exists();
        if !is_there || !self.checked_blobs.lock().contains(digest) {
            // A blob that is there already is replaced, since it may be a damaged one.
            if std::fs::rename(path, &destination).is_err() {
                fs_err::create_dir_all(destination.parent().unwrap_or(&self.root))?;
                fs_err::rename(path, &destination)?;
            }
            self.checked_blobs.lock().insert(*digest);
        }
        if !is_there {
            self.grown.fetch_add(digest.size.next_multiple_of(BLOCK), Ordering::Relaxed);
        }
        Ok(())
    }

    /// Gives [`Error::Lost`] unless the blob is on this machine and has the right bytes.
    pub fn check_blob(&self, digest: &Digest) -> Result<()> {
        if self.checked_blobs.lock().contains(digest) || self.is_private(digest) {
            return Ok(());
        }
        let path = self.blob_path(digest);
        let found = match path.metadata() {
            Ok(metadata) if metadata.is_file() => self.digest_of_file(&path, &Signature::of(&metadata)),
            _ => return Err(Error::Lost(*digest)),
        };
        match found {
            Ok(found) if found == *digest => {
                self.checked_blobs.lock().insert(found);
                Ok(())
            }
            Ok(_) => Err(Error::Lost(*digest)),
            // Another process has just put its own copy there.
            Err(Error::Changed(_)) => self.check_blob(digest),
            Err(error) => Err(error),
        }
    }

    /// Whether opening the blob would wait for a download from the remote tier.
    pub fn is_remote(&self, digest: &Digest) -> bool {
        self.may_lack_blobs() && !self.lazy_blobs.lock().contains_key(digest) && self.check_blob(digest).is_err()
    }

    /// Opens a blob, after fetching it if it is lazy or only in the remote tier.
    pub fn open_blob(&self, digest: &Digest) -> Result<File> {
        if let Some(path) = self.private_blobs.lock().get(digest) {
            return Ok(fs_err::File::open(path.to_path_buf())?.into());
        }
        let digest = &self.real_digest(digest)?;
        self.fetch_blobs(&[*digest])?;
        self.check_blob(digest)?;
        match fs_err::File::open(self.blob_path(digest)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Err(Error::Lost(*digest)),
            opened => Ok(opened?.into()),
        }
    }

    pub fn read_blob(&self, digest: &Digest) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.open_blob(digest)?.read_to_end(&mut bytes)?;
        Ok(bytes)
    }

    pub(crate) fn blob_path(&self, digest: &Digest) -> PathBuf {
        let name = digest.hash.to_string();
        self.root.join("blobs").join(&name[..2]).join(name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DigestFunction;

    #[test]
    fn a_damaged_blob_is_lost_until_it_is_added_again() {
        let folder = tempfile::tempdir().unwrap();
        let digest = Store::open(folder.path(), DigestFunction::Blake3).unwrap().add_bytes(b"right").unwrap();
        let store = Store::open(folder.path(), DigestFunction::Blake3).unwrap();
        std::fs::remove_file(store.blob_path(&digest)).unwrap();
        assert!(matches!(store.read_blob(&digest), Err(Error::Lost(_))));
        std::fs::write(store.blob_path(&digest), b"wrong").unwrap();
        assert!(matches!(store.read_blob(&digest), Err(Error::Lost(_))));
        store.add_bytes(b"right").unwrap();
        assert_eq!(Store::open(folder.path(), DigestFunction::Blake3).unwrap().read_blob(&digest).unwrap(), b"right");
    }

    #[test]
    fn a_file_with_a_second_name_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), DigestFunction::Blake3).unwrap();
        let first = folder.path().join("first");
        let second = folder.path().join("second");
        std::fs::write(&first, b"bytes").unwrap();
        std::fs::hard_link(&first, &second).unwrap();
        let digest = store.add_file(&first).unwrap();
        assert_eq!(store.open_blob(&digest).unwrap().metadata().unwrap().nlink(), 1);
    }
}
