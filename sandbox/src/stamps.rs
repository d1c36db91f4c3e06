//! Turns what `stat` says of a command's files into the times and hard links of its layer.

use std::collections::{BTreeMap, BTreeSet};
use std::os::unix::fs::MetadataExt;

use bstr::BString;
use forge_cache::{FileTime, NANOS, Signature};
use rustc_hash::FxHashMap;

use crate::recorder::Recorder;
use crate::upper::UpperEntry;
use crate::{Error, Item, Layer, Stamp, ViewPath};

/// Fills [`Layer::times`] and [`Layer::hard_links`] from the entries that a command has `written`.
pub(crate) fn add_to(layer: &mut Layer, written: &[UpperEntry], recorder: &Recorder) -> Result<(), Error> {
    let files = Vec::from_iter(written.iter().filter(|entry| entry.metadata.is_file()));
    layer.hard_links = hard_links(&files);

    // The kernel may stamp a file from a finer clock than that of `FileTime`.
    let during_the_run = recorder.started.0..=FileTime::now().0 + NANOS;
    let time_of = |file: &UpperEntry| Signature::of(&file.metadata).modified;
    let moments = BTreeSet::from_iter(files.iter().map(|file| time_of(file)));
    let moments = Vec::from_iter(moments.range(during_the_run).copied());
    let mut originals = None;
    for file in files {
        let time = time_of(file);
        let stamp = match moments.binary_search(&time) {
            Ok(0) => continue,
            Ok(rank) => Stamp::Written(rank as u32),
            Err(_) => {
                let originals = match &mut originals {
                    Some(originals) => originals,
                    none => none.insert(Originals::seen_by(recorder)?),
                };
                originals.find(file, time).map_or(Stamp::Set(time), Stamp::CopiedFrom)
            }
        };
        layer.times.insert(file.path.clone(), stamp);
    }
    Ok(())
}

fn hard_links(files: &[&UpperEntry]) -> Vec<Vec<ViewPath>> {
    let mut names_by_inode: BTreeMap<u64, Vec<ViewPath>> = BTreeMap::new();
    for file in files.iter().filter(|file| file.metadata.nlink() > 1) {
        names_by_inode.entry(file.metadata.ino()).or_default().push(file.path.clone());
    }
    let mut groups = Vec::from_iter(names_by_inode.into_values().filter(|names| names.len() > 1));
    groups.sort_unstable();
    groups
}

/// The files of the view that a command has seen, by their times, with or without their sizes and names.
#[derive(Default)]
struct Originals(FxHashMap<(i64, Option<u64>, Option<BString>), ViewPath>);

impl Originals {
    fn seen_by(recorder: &Recorder) -> Result<Self, Error> {
        let mut originals = Self::default();
        for path in recorder.paths_under_forge() {
            let Ok(Some(Item::File { size, .. })) = recorder.view.look_up(&path) else { continue };
            let exact = recorder.view.modified(&path)?;
            // CMake's `file(COPY)` and `tar` keep only the whole seconds.
            for time in [exact, exact - exact.rem_euclid(NANOS)] {
                for key in [(time, Some(size), Some(path.name().into())), (time, Some(size), None), (time, None, None)]
                {
                    originals.0.entry(key).or_insert_with(|| path.clone());
                }
            }
        }
        Ok(originals)
    }

    /// The file from which `copy` is most likely to have taken its `time`.
    fn find(&self, copy: &UpperEntry, time: i64) -> Option<ViewPath> {
        let size = Some(copy.metadata.len());
        let keys = [(time, size, Some(copy.path.name().into())), (time, size, None), (time, None, None)];
        keys.iter().find_map(|key| self.0.get(key)).cloned()
    }
}
