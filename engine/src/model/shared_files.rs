//! The files that one partition's tests have changed and used, by which a merge finds a test that has missed another's.

use std::collections::BTreeMap;

use forge_cache::Key;
use forge_sandbox::ViewPath;
use serde::{Deserialize, Serialize};

/// Both maps are by a hash of a path, or of a folder's listing.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct SharedFiles {
    /// The earliest change, and the path.
    changed: BTreeMap<String, (Access, String)>,
    /// The latest use.
    used: BTreeMap<String, Access>,
}

/// When the tests would have come to a file in a serial run, and the number of their shard.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Access(usize, usize);

fn hash(path: &ViewPath, is_a_listing: bool) -> String {
    format!("{:.16}", Key::of(&(path, is_a_listing)).to_string())
}

impl SharedFiles {
    pub fn note_change(&mut self, path: &ViewPath, is_a_listing: bool, shard: usize, turn: usize) {
        let access = Access(turn, shard);
        let (earliest, _) = self.changed.entry(hash(path, is_a_listing)).or_insert_with(|| (access, path.to_string()));
        *earliest = access.min(*earliest);
    }

    pub fn note_use(&mut self, path: &ViewPath, is_a_listing: bool, shard: usize, turn: usize) {
        let access = Access(turn, shard);
        let latest = self.used.entry(hash(path, is_a_listing)).or_insert(access);
        *latest = access.max(*latest);
    }

    /// A path that this partition's tests have changed before those of `other` used it.
    pub fn missed_by(&self, other: &Self) -> Option<&str> {
        for (hash, (Access(turn, shard), path)) in &self.changed {
            // Two partitions both run a shard whose tests are known to share a file.
            if other.used.get(hash).is_some_and(|Access(later, user)| later > turn && user != shard) {
                return Some(path);
            }
        }
        None
    }
}
