//! The server's files, and the order in which they were used.
//!
//! Format 1 is the folder `server-1`. There is no index to lose: the files are all, and their times are the order.
//!
//! | In `server-1`     | Holds                                                                             |
//! |-------------------|-----------------------------------------------------------------------------------|
//! | `blobs/XX/HASH`   | Bytes that have that BLAKE3 or SHA-256. All namespaces share them: none can lie.  |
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

use crate::blobs::BLOCK;
use crate::uses::remove_if_there;
use crate::{Digest, Function, Key, Namespace};

/// A file's time is only for the next start, and is not worth a write at each use.
const TIME_PRECISION: Duration = Duration::from_secs(60);
/// Freeing a file this large takes long enough to be done outside the lock.
const LARGE: u64 = 16 << 20;
/// How the name of an unfinished upload starts.
const UPLOAD_PREFIX: &str = ".tmp";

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

/// A file as the server last left it.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Item {
    size: u64,
    dated: SystemTime,
}

impl Item {
    fn of(file: &Metadata) -> io::Result<Self> {
        Ok(Self { size: file.size(), dated: file.modified()? })
    }
}

#[derive(Clone, Copy, Default)]
pub(super) struct Totals {
    pub files: u64,
    pub bytes: u64,
    pub evicted: u64,
    pub damaged: u64,
}

struct Order {
    items: LruCache<Name, Item>,
    totals: Totals,
}

impl Order {
    fn add(&mut self, name: Name, item: Item) {
        self.forget(&name);
        self.totals.bytes += item.size.next_multiple_of(BLOCK).max(BLOCK);
        self.totals.files += 1;
        self.items.put(name, item);
    }

    fn forget(&mut self, name: &Name) -> Option<Item> {
        let item = self.items.pop(name)?;
        self.totals.bytes -= item.size.next_multiple_of(BLOCK).max(BLOCK);
        self.totals.files -= 1;
        Some(item)
    }
}

pub(super) struct Shelf {
    root: PathBuf,
    pub limit: u64,
    order: Mutex<Order>,
    _alone: fs_err::File,
}

impl Shelf {
    pub fn open(directory: &Path, limit: u64) -> io::Result<Self> {
        let root = directory.join("server-1");
        fs_err::create_dir_all(root.join("incoming"))?;
        let alone = fs_err::File::open(&root)?;
        if alone.file().try_lock().is_err() {
            return Err(io::Error::other(format!("another server is using {}", directory.display())));
        }
        for file in fs_err::read_dir(root.join("incoming"))? {
            let file = file?;
            if file.file_name().as_encoded_bytes().starts_with(UPLOAD_PREFIX.as_bytes()) {
                fs_err::remove_file(file.path())?;
            }
        }
        let mut found = Vec::new();
        for (kind, name) in [("blobs", Name::Blob as fn(Key) -> Name), ("entries", Name::Entry)] {
            for folder in (0..=u8::MAX).map(|start| root.join(kind).join(hex::encode([start]))) {
                fs_err::create_dir_all(&folder)?;
                for file in fs_err::read_dir(folder)? {
                    let file = file?;
                    let (metadata, key) = (file.metadata()?, file.file_name().to_str().and_then(Key::from_hex));
                    let item = Item::of(&metadata)?;
                    found.extend(key.filter(|_| metadata.is_file()).map(|key| (name(key), item)));
                }
            }
            fs_err::File::open(root.join(kind))?.sync_all()?;
        }
        alone.sync_all()?;
        found.sort_unstable_by_key(|(_, item)| item.dated);
        let mut order = Order { items: LruCache::unbounded(), totals: Totals::default() };
        found.into_iter().for_each(|(name, item)| order.add(name, item));
        let shelf = Self { root, limit, order: Mutex::new(order), _alone: alone };
        shelf.make_room(&mut shelf.order.lock())?;
        Ok(shelf)
    }

    /// One upload must not be able to push out everything else.
    pub fn largest(&self) -> u64 {
        self.limit / 2
    }

    pub fn totals(&self) -> Totals {
        self.order.lock().totals
    }

    fn path(&self, name: &Name) -> PathBuf {
        let (kind, key) = match name {
            Name::Blob(key) => ("blobs", key.to_string()),
            Name::Entry(key) => ("entries", key.to_string()),
        };
        self.root.join(kind).join(&key[..2]).join(key)
    }

    /// Its size, if it is here. It counts as a use.
    ///
    /// A client uploads only what the server says that it lacks. So a blob that something else has changed is checked,
    /// and removed if it is damaged.
    pub fn touch(&self, name: &Name) -> Option<u64> {
        let known = *self.order.lock().items.get(name)?;
        let on_disk = self.path(name).metadata().and_then(|file| Item::of(&file)).ok();
        let is_unchanged = on_disk == Some(known);
        if is_unchanged && known.dated.elapsed().is_ok_and(|age| age < TIME_PRECISION) {
            return Some(known.size);
        }
        if let Name::Blob(hash) = name
            && !is_unchanged
        {
            self.remove_if_damaged(*hash).ok()?;
        }
        let file = self.open_file(name).ok()?;
        // Without it the file only seems older at the next start.
        file.set_modified(SystemTime::now()).ok();
        let item = Item::of(&file.metadata().ok()?).ok()?;
        let mut order = self.order.lock();
        order.forget(name)?;
        order.add(*name, item);
        Some(item.size)
    }

    /// Reads a blob, and removes it unless one of the digest functions gives its name.
    pub fn remove_if_damaged(&self, hash: Key) -> io::Result<()> {
        let name = Name::Blob(hash);
        for function in Function::ALL {
            if function.digest_of_reader(self.open_file(&name)?)?.hash == hash {
                return Ok(());
            }
        }
        self.order.lock().totals.damaged += 1;
        self.remove(&name)
    }

    /// As [`Self::has`], for a client that offers the blob all the same. It may have been served wrong bytes.
    pub fn has_undamaged(&self, blob: &Digest) -> bool {
        blob.size == 0 || (self.has(blob) && self.remove_if_damaged(blob.hash).is_ok() && self.has(blob))
    }

    /// Every cache has the empty blob.
    pub fn has(&self, blob: &Digest) -> bool {
        blob.size == 0 || self.touch(&Name::Blob(blob.hash)) == Some(blob.size)
    }

    /// It stays whole for its reader, even if it is evicted meanwhile.
    pub fn open_file(&self, name: &Name) -> io::Result<File> {
        File::open(self.path(name)).inspect_err(|_| {
            // Somebody has removed it by hand.
            let mut order = self.order.lock();
            if self.path(name).try_exists().is_ok_and(|exists| !exists) {
                order.forget(name);
            }
        })
    }

    pub fn incoming(&self) -> io::Result<NamedTempFile> {
        NamedTempFile::with_prefix_in(UPLOAD_PREFIX, self.root.join("incoming")).map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => io::ErrorKind::NotADirectory.into(),
            _ => error,
        })
    }

    pub fn keep(&self, name: Name, upload: NamedTempFile) -> io::Result<()> {
        let path = self.path(&name);
        upload.as_file().sync_data()?;
        let item = Item::of(&upload.as_file().metadata()?)?;
        let mut order = self.order.lock();
        upload.persist(&path)?;
        order.add(name, item);
        let evicted = self.make_room(&mut order);
        drop(order);
        evicted?;
        File::open(path.with_file_name(""))?.sync_all()
    }

    pub fn remove(&self, name: &Name) -> io::Result<()> {
        let mut order = self.order.lock();
        order.forget(name).ok_or(io::ErrorKind::NotFound)?;
        remove_if_there(&self.path(name))
    }

    /// The space of a large file is freed when what this gives is dropped.
    fn make_room(&self, order: &mut Order) -> io::Result<Vec<File>> {
        let mut large = Vec::new();
        while order.totals.bytes > self.limit
            && let Some((&name, item)) = order.items.peek_lru()
        {
            let path = self.path(&name);
            large.extend((item.size > LARGE).then(|| File::open(&path).ok()).flatten());
            remove_if_there(&path)?;
            order.forget(&name);
            order.totals.evicted += 1;
        }
        Ok(large)
    }
}
