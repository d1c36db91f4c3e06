//! The server's disk store: its files, of which the least recently used are evicted to stay under a size limit.
//!
//! Format 1 is the folder `server-1`. There is no index that could be lost: the files are the whole state, and their
//! modification times give the order of use.
//!
//! | In `server-1`     | Holds                                                                             |
//! |-------------------|-----------------------------------------------------------------------------------|
//! | `blobs/XX/HASH`   | Bytes that have that BLAKE3 or SHA-256. Shared, since no client can forge one.    |
//! | `entries/XX/HASH` | What a client put under a name. The hash is of the namespace and that name.       |
//! | `incoming/`       | Uploads that have not ended                                                       |
//!
//! A file is synced, renamed and its folder synced before its upload is acknowledged.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use lru::LruCache;
use parking_lot::Mutex;
use tempfile::NamedTempFile;

use forge_cache::{BLOCK, Digest, DigestFunction, Key, Namespace, remove_if_there};

/// How stale a file's modification time may get. It matters only for the order of use at the next start, so it is not
/// worth a write at each use.
const TIME_PRECISION: Duration = Duration::from_secs(60);
/// Freeing a file this large takes long enough to be done outside the lock.
const LARGE: u64 = 16 << 20;
/// How the name of an unfinished upload starts.
const UPLOAD_PREFIX: &str = ".tmp";

/// The name of a file in the disk store.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Name {
    Blob(Key),
    Entry(Key),
}

impl Name {
    pub fn entry(namespace: &Namespace, name: &str) -> Self {
        Self::Entry(Key::of(&(namespace, name)))
    }
}

/// A file's size and time as the server last left them. If they differ on disk, something else has changed the file.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Item {
    size: u64,
    modified: SystemTime,
}

impl Item {
    fn of(file: &Metadata) -> io::Result<Self> {
        Ok(Self { size: file.size(), modified: file.modified()? })
    }

    /// About how much of the disk the file takes.
    fn space(&self) -> u64 {
        self.size.next_multiple_of(BLOCK).max(BLOCK)
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub files: u64,
    pub bytes: u64,
    pub evicted: u64,
    pub damaged: u64,
}

/// Every file, in the order of its last use.
struct Lru {
    items: LruCache<Name, Item>,
    totals: Totals,
}

impl Lru {
    fn add(&mut self, name: Name, item: Item) {
        self.forget(&name);
        self.totals.bytes += item.space();
        self.totals.files += 1;
        self.items.put(name, item);
    }

    fn forget(&mut self, name: &Name) -> Option<Item> {
        let item = self.items.pop(name)?;
        self.totals.bytes -= item.space();
        self.totals.files -= 1;
        Some(item)
    }
}

pub(super) struct DiskStore {
    root: PathBuf,
    pub limit: u64,
    lru: Mutex<Lru>,
    /// An exclusive lock on the folder, which keeps a second server out.
    _lock: fs_err::File,
}

fn remove_unfinished_uploads(incoming: &Path) -> io::Result<()> {
    for file in fs_err::read_dir(incoming)? {
        let file = file?;
        if file.file_name().as_encoded_bytes().starts_with(UPLOAD_PREFIX.as_bytes()) {
            fs_err::remove_file(file.path())?;
        }
    }
    Ok(())
}

/// Lists the files at `XX/HASH` in `parent`, and makes each of the 256 folders `XX` that is missing.
fn scan(parent: &Path, name_of: fn(Key) -> Name) -> io::Result<Vec<(Name, Item)>> {
    let mut found = Vec::new();
    for first_byte in 0..=u8::MAX {
        let folder = parent.join(hex::encode([first_byte]));
        fs_err::create_dir_all(&folder)?;
        for file in fs_err::read_dir(folder)? {
            let file = file?;
            let metadata = file.metadata()?;
            let item = Item::of(&metadata)?;
            if let Some(key) = file.file_name().to_str().and_then(Key::from_hex)
                && metadata.is_file()
            {
                found.push((name_of(key), item));
            }
        }
    }
    fs_err::File::open(parent)?.sync_all()?;
    Ok(found)
}

impl DiskStore {
    pub fn open(directory: &Path, limit: u64) -> io::Result<Self> {
        let root = directory.join("server-1");
        fs_err::create_dir_all(root.join("incoming"))?;
        let lock = fs_err::File::open(&root)?;
        if lock.file().try_lock().is_err() {
            return Err(io::Error::other(format!("another server is using {}", directory.display())));
        }
        remove_unfinished_uploads(&root.join("incoming"))?;
        let mut found = scan(&root.join("blobs"), Name::Blob)?;
        found.extend(scan(&root.join("entries"), Name::Entry)?);
        lock.sync_all()?;
        found.sort_unstable_by_key(|(_, item)| item.modified);
        let mut lru = Lru { items: LruCache::unbounded(), totals: Totals::default() };
        for (name, item) in found {
            lru.add(name, item);
        }
        let disk_store = Self { root, limit, lru: Mutex::new(lru), _lock: lock };
        disk_store.make_room(&mut disk_store.lru.lock())?;
        Ok(disk_store)
    }

    /// The size of the largest file that is accepted. One upload must not be able to evict everything else.
    pub fn largest(&self) -> u64 {
        self.limit / 2
    }

    pub fn totals(&self) -> Totals {
        self.lru.lock().totals
    }

    fn path(&self, name: &Name) -> PathBuf {
        let (kind, key) = match name {
            Name::Blob(key) => ("blobs", key.to_string()),
            Name::Entry(key) => ("entries", key.to_string()),
        };
        self.root.join(kind).join(&key[..2]).join(key)
    }

    /// Marks a file as used, and returns its size. `None` if it is absent.
    ///
    /// A blob that something else has changed is checked, and removed if it is damaged. Otherwise it would never be
    /// repaired, since a client uploads only what the server says that it lacks.
    pub fn touch(&self, name: &Name) -> Option<u64> {
        let known = *self.lru.lock().items.get(name)?;
        let on_disk = self.path(name).metadata().and_then(|file| Item::of(&file)).ok();
        let is_unchanged = on_disk == Some(known);
        if is_unchanged && known.modified.elapsed().is_ok_and(|age| age < TIME_PRECISION) {
            return Some(known.size);
        }
        if let Name::Blob(hash) = name
            && !is_unchanged
        {
            self.remove_if_damaged(*hash).ok()?;
        }
        let file = self.open_file(name).ok()?;
        // If this fails, the file only seems older at the next start.
        file.set_modified(SystemTime::now()).ok();
        let item = Item::of(&file.metadata().ok()?).ok()?;
        let mut lru = self.lru.lock();
        lru.forget(name)?;
        lru.add(*name, item);
        Some(item.size)
    }

    /// Reads a blob, and removes it unless one of the digest functions gives its name.
    pub fn remove_if_damaged(&self, hash: Key) -> io::Result<()> {
        let name = Name::Blob(hash);
        for function in DigestFunction::ALL {
            if function.digest_of_reader(self.open_file(&name)?)?.hash == hash {
                return Ok(());
            }
        }
        self.lru.lock().totals.damaged += 1;
        self.remove(&name)
    }

    /// As [`Self::has`], but hashes the blob too. It is for a client that uploads a blob which the server has, since
    /// that client may have been served damaged bytes.
    pub fn has_undamaged(&self, blob: &Digest) -> bool {
        blob.size == 0 || (self.has(blob) && self.remove_if_damaged(blob.hash).is_ok() && self.has(blob))
    }

    /// Whether the blob is here, which counts as a use of it. Every cache has the empty blob.
    pub fn has(&self, blob: &Digest) -> bool {
        blob.size == 0 || self.touch(&Name::Blob(blob.hash)) == Some(blob.size)
    }

    /// Opens a file. It stays whole for its reader, even if it is evicted meanwhile.
    pub fn open_file(&self, name: &Name) -> io::Result<File> {
        File::open(self.path(name)).inspect_err(|_| {
            // Somebody may have removed the file by hand.
            let mut lru = self.lru.lock();
            if self.path(name).try_exists().is_ok_and(|exists| !exists) {
                lru.forget(name);
            }
        })
    }

    /// A temporary file for an upload. A missing folder is not reported as `NotFound`, which would reach the client as
    /// a miss.
    pub fn incoming(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(UPLOAD_PREFIX, self.root.join("incoming")).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::ErrorKind::NotADirectory.into(),
            _ => error,
        })
    }

    /// Stores a finished upload durably under `name`, and evicts other files to make room for it.
    pub fn keep(&self, name: Name, upload: NamedTempFile) -> io::Result<()> {
        let path = self.path(&name);
        upload.as_file().sync_data()?;
        let item = Item::of(&upload.as_file().metadata()?)?;
        let mut lru = self.lru.lock();
        upload.persist(&path)?;
        lru.add(name, item);
        let evicted = self.make_room(&mut lru);
        drop(lru);
        evicted?;
        File::open(path.with_file_name(""))?.sync_all()
    }

    pub fn remove(&self, name: &Name) -> io::Result<()> {
        let mut lru = self.lru.lock();
        lru.forget(name).ok_or(io::ErrorKind::NotFound)?;
        remove_if_there(&self.path(name))
    }

    /// Evicts files until the store is under its limit. Returns the large ones still open: their space is freed when
    /// they are dropped, which the caller can do outside the lock.
    fn make_room(&self, lru: &mut Lru) -> io::Result<Vec<File>> {
        let mut large = Vec::new();
        while lru.totals.bytes > self.limit
            && let Some((&name, item)) = lru.items.peek_lru()
        {
            let path = self.path(&name);
            if item.size > LARGE
                && let Ok(file) = File::open(&path)
            {
                large.push(file);
            }
            remove_if_there(&path)?;
            lru.forget(&name);
            lru.totals.evicted += 1;
        }
        Ok(large)
    }
}
