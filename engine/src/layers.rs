//! One index from each path to the nodes that wrote it. A view is this index, filtered by a set of nodes.

use std::sync::Arc;

use bstr::BString;
use fixedbitset::FixedBitSet;
use forge_cache::Entry;
use forge_sandbox::{Layer, ViewPath};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(crate) struct Layers {
    paths: FxHashMap<ViewPath, Written>,
    writers: FxHashMap<usize, Writer>,
    /// For each folder, who deleted something under it. A layer need not hold the folders above a deletion.
    deleters: FxHashMap<ViewPath, Vec<usize>>,
}

struct Writer {
    name: String,
    sees: Arc<FixedBitSet>,
}

#[derive(Default)]
struct Written {
    /// Each different thing that was put at the path, with all who put it there. `None` is a deletion.
    versions: Vec<(Option<Entry>, Vec<usize>)>,
    /// The names that any layer has in this folder.
    names: Vec<BString>,
}

pub(crate) struct Resolved {
    /// `None` if the path was deleted.
    pub entry: Option<Entry>,
    /// Two writers that disagree, neither of which saw the other.
    pub rivals: Option<(String, String)>,
}

impl Layers {
    pub fn add(&mut self, node: usize, name: String, sees: Arc<FixedBitSet>, layer: &Layer) {
        self.writers.insert(node, Writer { name, sees });
        for folder in layer.deleted.iter().flat_map(|path| std::iter::successors(path.parent(), ViewPath::parent)) {
            let deleters = self.deleters.entry(folder).or_default();
            deleters.extend((deleters.last() != Some(&node)).then_some(node));
        }
        let forge = ViewPath::forge();
        let written = layer.written.iter().map(|(path, entry)| (forge.join(path), Some(entry)));
        for (path, entry) in written.chain(layer.deleted.iter().map(|path| (path.clone(), None))) {
            let versions = &mut self.paths.entry(path.clone()).or_default().versions;
            let is_new = versions.is_empty();
            match versions.iter_mut().find(|(version, _)| version.as_ref() == entry) {
                Some((_, writers)) => writers.push(node),
                None => versions.push((entry.cloned(), vec![node])),
            }
            if is_new && let Some(parent) = path.parent() {
                self.paths.entry(parent).or_default().names.push(path.name().into());
            }
        }
    }

    /// What the `visible` nodes left at `path`, or `None` if none of them touched it.
    pub fn resolve(&self, path: &ViewPath, visible: &FixedBitSet) -> Option<Resolved> {
        let versions = &self.paths.get(path)?.versions;
        let mut seen = versions.iter().filter(|(_, writers)| writers.iter().any(|&writer| visible.contains(writer)));
        let (first, _) = seen.next()?;
        if seen.next().is_none() {
            return Some(Resolved { entry: first.clone(), rivals: None });
        }
        let writes = || {
            let all = versions.iter().flat_map(|(entry, writers)| writers.iter().map(move |&writer| (entry, writer)));
            all.filter(|(_, writer)| visible.contains(*writer))
        };
        let is_replaced = |entry: &Option<Entry>, writer: usize| {
            writes().any(|(other, later)| other != entry && self.writers[&later].sees.contains(writer))
        };
        let mut latest: Vec<_> = writes()
            .filter(|(entry, writer)| !is_replaced(entry, *writer))
            .map(|(entry, writer)| (entry, &self.writers[&writer].name))
            .collect();
        // Sorted by content, so that the order in which the writers finished cannot show.
        latest.sort_unstable();
        latest.dedup_by_key(|(entry, _)| *entry);
        let (entry, name) = latest.pop()?;
        // A folder that one node emptied and removed still holds what another node put there.
        let rival = latest.pop().filter(|(other, _)| !(other.is_none() && *entry == Some(Entry::Folder)));
        Some(Resolved { entry: entry.clone(), rivals: rival.map(|(_, other)| (other.clone(), name.clone())) })
    }

    /// Whether one of the `visible` nodes changed `path`, or anything under it.
    pub fn touch(&self, path: &ViewPath, visible: &FixedBitSet) -> bool {
        self.resolve(path, visible).is_some()
            || self.deleters.get(path).is_some_and(|nodes| nodes.iter().any(|&node| visible.contains(node)))
    }

    /// Every name that [`Self::resolve`] might find in `folder`, for any set of nodes.
    pub fn names_in(&self, folder: &ViewPath) -> &[BString] {
        self.paths.get(folder).map_or(&[], |written| &written.names)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn link(target: &str) -> Option<Entry> {
        Some(Entry::Link(target.into()))
    }

    /// Node `n` writes `writes[n].0` at one path, and sees the nodes `writes[n].1`.
    fn resolve(writes: &[(Option<Entry>, &[usize])], visible: &[usize]) -> Option<Resolved> {
        let (mut layers, path) = (Layers::default(), ViewPath::build());
        for (node, (entry, sees)) in writes.iter().enumerate() {
            let mut layer = Layer::default();
            match entry {
                Some(entry) => layer.insert(&path, entry.clone()),
                None => layer.deleted.push(path.clone()),
            }
            layers.add(node, node.to_string(), Arc::new(sees.iter().copied().collect()), &layer);
        }
        layers.resolve(&path, &visible.iter().copied().collect())
    }

    #[test]
    fn only_ancestors_show() {
        assert!(resolve(&[(link("a"), &[])], &[]).is_none());
        assert_eq!(resolve(&[(link("a"), &[]), (link("b"), &[])], &[0]).unwrap().entry, link("a"));
    }

    #[test]
    fn a_descendant_wins_even_if_it_deletes_or_restores() {
        let writes: [(_, &[_]); 3] = [(link("z"), &[]), (None, &[0]), (link("z"), &[0, 1])];
        for (visible, expected) in [(&[0, 1][..], None), (&[0, 1, 2], link("z"))] {
            let resolved = resolve(&writes, visible).unwrap();
            assert_eq!((resolved.entry, resolved.rivals), (expected, None));
        }
    }

    #[test]
    fn a_deletion_touches_each_folder_above_it() {
        let (mut layers, folder) = (Layers::default(), ViewPath::sources().join("a"));
        layers.add(0, "0".into(), Arc::default(), &Layer { deleted: vec![folder.join("b/c")], ..Layer::default() });
        let visible = FixedBitSet::from_iter([0]);
        assert!(layers.touch(&folder, &visible) && layers.touch(&folder.join("b"), &visible));
        assert!(!layers.touch(&folder.join("other"), &visible) && !layers.touch(&folder, &FixedBitSet::new()));
    }

    #[test]
    fn unordered_writers_are_rivals_only_if_they_disagree() {
        let rivals = |first, second| resolve(&[(first, &[]), (second, &[])], &[0, 1]).unwrap().rivals;
        assert_eq!(rivals(link("a"), link("b")), Some(("0".into(), "1".into())));
        assert_eq!(rivals(link("a"), link("a")), None);
        assert_eq!(rivals(None, Some(Entry::Folder)), None);
    }
}
