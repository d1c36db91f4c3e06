//! Lets a process that builds again and again, as `forge watch` does, decode its state files while it is idle.
//!
//! A preloaded value serves one build, and only if its file has the same signature. A change that a signature misses costs
//! only time, since a build checks each of these values against the disk.

use std::any::Any;
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use forge_cache::Signature;
use parking_lot::Mutex;

type Value = Box<dyn Any + Send>;

/// A file that a build of this process has asked for.
struct StateFile {
    read: fn(&Path) -> Option<Value>,
    /// Its value, and the signature that it had before that was read.
    preloaded: Option<(Signature, Value)>,
}

static FILES: Mutex<BTreeMap<PathBuf, StateFile>> = Mutex::new(BTreeMap::new());

/// What a build decodes from one file that an earlier build has left.
pub trait StateValue: Sized + Send + 'static {
    /// `None` if the file is missing or damaged.
    fn read(path: &Path) -> Option<Self>;
}

/// As [`StateValue::read`], unless [`preload_state`] has done that already.
pub fn load_state<T: StateValue>(path: &Path) -> Option<T> {
    let file = StateFile { read: |path| Some(Box::new(T::read(path)?)), preloaded: None };
    // This both lists the path for the next preload, and takes out the value of the last.
    let earlier = FILES.lock().insert(path.to_owned(), file);
    if let Some(StateFile { preloaded: Some((signature, value)), .. }) = earlier
        && signature_of(path) == Some(signature)
    {
        return value.downcast().ok().map(|value| *value);
    }
    T::read(path)
}

/// Reads each file that [`load_state`] has been asked for, so that the next build finds it decoded.
pub fn preload_state() {
    for (path, file) in FILES.lock().iter_mut() {
        if file.preloaded.is_none() {
            file.preloaded = signature_of(path).and_then(|signature| Some((signature, (file.read)(path)?)));
        }
    }
}

fn signature_of(path: &Path) -> Option<Signature> {
    path.metadata().ok().map(|metadata| Signature::of(&metadata))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A file's text, and the thread that has read it.
    struct Text(String, std::thread::ThreadId);

    impl StateValue for Text {
        fn read(path: &Path) -> Option<Self> {
            Some(Self(std::fs::read_to_string(path).ok()?, std::thread::current().id()))
        }
    }

    #[test]
    fn a_preloaded_value_serves_once_and_only_while_its_file_is_the_same() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("state");
        let load = || load_state(&path).map(|Text(text, reader)| (text, reader != std::thread::current().id()));
        let preload = || std::thread::spawn(preload_state).join().unwrap();
        assert_eq!(load(), None);
        std::fs::write(&path, "one").unwrap();
        preload();
        assert_eq!(load(), Some(("one".into(), true)));
        assert_eq!(load(), Some(("one".into(), false)));
        preload();
        std::fs::write(&path, "another").unwrap();
        assert_eq!(load(), Some(("another".into(), false)));
        preload();
        std::fs::remove_file(&path).unwrap();
        assert_eq!(load(), None);
    }
}
