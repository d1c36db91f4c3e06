//! One index from each path to the nodes that wrote it. A view is this index, filtered by a set of nodes.

use bstr::BString;
use forge_cache::{Entry, Mode};
use forge_sandbox::{Layer, Stamp, ViewPath};
use rustc_hash::FxHashMap;

use super::Visible;
use super::clock::{Clock, Span};

/// The paths in a layer's tree are relative to this.
const FORGE: &[u8] = b"/forge/";

pub(crate) struct Layers {
    clock: Clock,
    /// Whether any layer has hard links. Nearly none has.
    has_hard_links: bool,
    paths: FxHashMap<ViewPath, PathHistory>,
    /// Each node that has a layer, by its index.
    writers: FxHashMap<usize, Writer>,
    /// For each folder, the nodes that deleted something under it. A layer need not hold the folders above a deletion.
    deleters: FxHashMap<ViewPath, Vec<usize>>,
}

struct Writer {
    name: String,
    /// The nodes whose layers were in the writer's view.
    visible: Visible,
    span: Span,
    /// The time of each file that does not have the start of `span`, and the path of the file that first had that time.
    times: FxHashMap<ViewPath, (Moment, ViewPath)>,
    hard_links: Vec<Vec<ViewPath>>,
}

/// When a file of a layer counts as modified.
#[derive(Clone, Copy)]
pub(super) enum Moment {
    /// Within the span of a layer.
    Written(i64),
    /// At a real time that an action has set.
    Set(i64),
    /// When the source was modified from which the file has its time.
    OfSource,
}

/// What all the layers together have done to one path.
#[derive(Default)]
struct PathHistory {
    versions: Vec<Version>,
    /// The names that any layer has in this folder.
    names: Vec<BString>,
}

/// One of the different things that were put at a path, with all the nodes that put it there.
struct Version {
    /// `None` is a deletion.
    entry: Option<Entry>,
    writers: Vec<usize>,
}

/// What a set of layers has at one path.
pub(crate) struct Resolved {
    /// `None` if the path was deleted.
    pub entry: Option<Entry>,
    /// The names of two writers that disagree, neither of which saw the other.
    pub rivals: Option<(String, String)>,
}

impl Layers {
    pub fn new(clock: Clock) -> Self {
        Self {
            clock,
            has_hard_links: false,
            paths: FxHashMap::default(),
            writers: FxHashMap::default(),
            deleters: FxHashMap::default(),
        }
    }

    /// Makes room for so many more layers of one file each. Growing step by step would take a good part of an edit's time.
    pub fn reserve(&mut self, layers: usize) {
        self.paths.reserve(layers + layers / 8);
        self.writers.reserve(layers);
    }

    /// Adds the layer of `node`, which saw the layers of the `visible` nodes.
    pub fn add(&mut self, node: usize, name: String, visible: Visible, layer: &Layer) {
        let after = visible.nodes().filter_map(|seen| self.writers.get(&seen)).map(|writer| writer.span.end).max();
        let span = self.clock.span(after, layer.written.iter().next_back().map_or(&[], |(path, _)| path));
        let times = self.place_in_time(layer, span, &visible);
        self.has_hard_links |= !layer.hard_links.is_empty();
        self.writers.insert(node, Writer { name, visible, span, times, hard_links: layer.hard_links.clone() });
        let mut path = FORGE.to_vec();
        for (relative, entry) in layer.written.iter() {
            path.truncate(FORGE.len());
            path.extend_from_slice(relative);
            self.add_version(node, &path, Some(entry));
        }
        for path in &layer.deleted {
            self.add_version(node, path.as_bytes(), None);
            self.add_deleter(node, path);
        }
    }

    /// Gives [`Writer::times`] for a layer that is not in the index yet.
    fn place_in_time(&self, layer: &Layer, span: Span, visible: &Visible) -> FxHashMap<ViewPath, (Moment, ViewPath)> {
        let ranks = layer.times.values().map(|stamp| if let Stamp::Written(rank) = stamp { *rank } else { 0 });
        let step = (span.end - span.begin) / (i64::from(ranks.max().unwrap_or(0)) + 1);
        let mut times = FxHashMap::default();
        for (path, stamp) in &layer.times {
            let time = match stamp {
                Stamp::Written(rank) => (Moment::Written(span.begin + step * i64::from(*rank)), path.clone()),
                Stamp::Set(time) => (Moment::Set(*time), path.clone()),
                Stamp::CopiedFrom(original) => {
                    self.time_of(original, visible).unwrap_or_else(|| (Moment::OfSource, original.clone()))
                }
            };
            times.insert(path.clone(), time);
        }
        times
    }

    /// The `visible` node that wrote `path` last.
    pub(super) fn last_writer_of(&self, path: &ViewPath, visible: &Visible) -> Option<usize> {
        self.last_writer(path, visible).map(|(node, _)| node)
    }

    /// The same, with what is known of that node.
    fn last_writer(&self, path: &ViewPath, visible: &Visible) -> Option<(usize, &Writer)> {
        let writes = visible_writes(&self.paths.get(path)?.versions, visible);
        writes.map(|(_, node)| (node, &self.writers[&node])).max_by_key(|(_, writer)| writer.span.begin)
    }

    /// The time of a file of the `visible` layers, and the path of the file that first had that time.
    pub(super) fn time_of(&self, file: &ViewPath, visible: &Visible) -> Option<(Moment, ViewPath)> {
        let (_, writer) = self.last_writer(file, visible)?;
        Some(writer.times.get(file).cloned().unwrap_or_else(|| (Moment::Written(writer.span.begin), file.clone())))
    }

    /// When the `visible` nodes made `folder`, or last gave it a new entry. `None` if they have not touched it.
    pub(super) fn time_of_folder(&self, folder: &ViewPath, visible: &Visible) -> Option<i64> {
        let first_written = |path: &ViewPath| {
            let writes = visible_writes(&self.paths.get(path)?.versions, visible);
            let (entry, node) = writes.min_by_key(|(_, node)| self.writers[node].span.begin)?;
            let writer = &self.writers[&node];
            Some(match (entry, writer.times.get(path)) {
                (_, Some((Moment::Written(time), _))) => *time,
                (Some(Entry::File { .. }), None) => writer.span.begin,
                // A layer does not say when this entry was made, so it counts as made last.
                _ => writer.span.end - 1,
            })
        };
        let entries = self.names_in(folder).iter().filter_map(|name| first_written(&folder.join(name)));
        entries.max().or_else(|| first_written(folder))
    }

    /// All the names of the file at `path`, or none if it has only one.
    pub fn hard_links_of(&self, path: &ViewPath, visible: &Visible) -> Vec<ViewPath> {
        if !self.has_hard_links {
            return Vec::new();
        }
        let Some((node, writer)) = self.last_writer(path, visible) else { return Vec::new() };
        let mut names = writer.hard_links.iter().find(|names| names.contains(path)).cloned().unwrap_or_default();
        names.retain(|name| self.last_writer(name, visible).is_some_and(|(last, _)| last == node));
        if names.len() > 1 { names } else { Vec::new() }
    }

    /// `path` is given as bytes, since most are folders that the index already has.
    fn add_version(&mut self, node: usize, path: &[u8], entry: Option<&Entry>) {
        let new_version = || Version { entry: entry.cloned(), writers: vec![node] };
        if let Some(PathHistory { versions, .. }) = self.paths.get_mut(path)
            && !versions.is_empty()
        {
            match versions.iter_mut().find(|version| version.entry.as_ref() == entry) {
                Some(version) => version.writers.push(node),
                None => versions.push(new_version()),
            }
            return;
        }
        let path = ViewPath::new(path);
        if let Some(parent) = path.parent() {
            self.paths.entry(parent).or_default().names.push(path.name().into());
        }
        self.paths.entry(path).or_default().versions = vec![new_version()];
    }

    /// Whether no node has put anything but a folder at `path`.
    pub fn has_only_folders_at(&self, path: &ViewPath) -> bool {
        let mut versions = self.paths.get(path).into_iter().flat_map(|history| &history.versions);
        versions.all(|version| version.entry.as_ref().is_some_and(Entry::is_folder))
    }

    fn add_deleter(&mut self, node: usize, deleted: &ViewPath) {
        for folder in std::iter::successors(deleted.parent(), ViewPath::parent) {
            let deleters = self.deleters.entry(folder).or_default();
            if deleters.last() != Some(&node) {
                deleters.push(node);
            }
        }
    }

    /// What the `visible` nodes left at `path`, or `None` if none of them touched it.
    pub fn resolve(&self, path: &ViewPath, visible: &Visible) -> Option<Resolved> {
        let versions = &self.paths.get(path)?.versions;
        let is_visible = |version: &&Version| version.writers.iter().any(|&writer| visible.contains(writer));
        let mut visible_versions = versions.iter().filter(is_visible);
        let first = visible_versions.next()?;
        if visible_versions.next().is_none() {
            return Some(Resolved { entry: first.entry.clone(), rivals: None });
        }
        self.choose_version(versions, visible)
    }

    /// Chooses among several visible versions. A write replaces each different write that its writer saw.
    fn choose_version(&self, versions: &[Version], visible: &Visible) -> Option<Resolved> {
        let is_replaced = |entry: &Option<Entry>, writer: usize| {
            visible_writes(versions, visible).any(|(other_entry, other_writer)| {
                other_entry != entry && self.writers[&other_writer].visible.contains(writer)
            })
        };
        let mut latest = Vec::new();
        for (entry, writer) in visible_writes(versions, visible) {
            if !is_replaced(entry, writer) {
                latest.push((entry, &self.writers[&writer].name));
            }
        }
        // The writes are sorted by content, so that the order in which the writers finished cannot show.
        latest.sort_unstable();
        latest.dedup_by_key(|(entry, _)| *entry);
        // A layer repeats the mode of each folder that it wrote in, so only an unusual one can be a change.
        if latest.iter().any(|(entry, _)| matches!(entry, Some(Entry::Folder(mode)) if *mode != Mode::FOLDER)) {
            latest.retain(|(entry, _)| **entry != Some(Entry::FOLDER));
        }
        let (entry, name) = latest.pop()?;
        let rivals = match latest.pop() {
            // A folder that one node emptied and removed still holds what another node put there.
            Some((None, _)) if entry.as_ref().is_some_and(Entry::is_folder) => None,
            Some((_, other_name)) => Some((other_name.clone(), name.clone())),
            None => None,
        };
        Some(Resolved { entry: entry.clone(), rivals })
    }

    /// Whether one of the `visible` nodes changed `path`, or anything under it.
    pub fn touches(&self, path: &ViewPath, visible: &Visible) -> bool {
        self.resolve(path, visible).is_some()
            || self.deleters.get(path).is_some_and(|nodes| nodes.iter().any(|&node| visible.contains(node)))
    }

    /// Each path under `folder` that any node has changed, after the folder that holds it.
    pub fn paths_under(&self, folder: &ViewPath) -> Vec<ViewPath> {
        let mut paths = Vec::new();
        let mut folders = vec![folder.clone()];
        while let Some(folder) = folders.pop() {
            for name in self.names_in(&folder) {
                paths.push(folder.join(name));
                folders.push(folder.join(name));
            }
        }
        paths
    }

    /// All that the `visible` nodes have done under `folder`, as one layer.
    pub fn changes_under(&self, folder: &ViewPath, visible: &Visible) -> Layer {
        let mut changes = Layer::default();
        for path in self.paths_under(folder) {
            match self.resolve(&path, visible).map(|resolved| resolved.entry) {
                Some(Some(entry)) => changes.insert(&path, entry),
                Some(None) => changes.deleted.push(path),
                None => {}
            }
        }
        changes.deleted.sort_unstable();
        changes
    }

    /// The nodes that are not `visible`, and have put something else at `path` than the visible ones. Each comes with what
    /// it put there, which is `None` for a deletion.
    pub fn unseen_writers(&self, path: &ViewPath, visible: &Visible) -> Vec<(usize, Option<Entry>)> {
        let mut writers = Vec::new();
        let Some(history) = self.paths.get(path) else { return writers };
        let seen = self.resolve(path, visible).map(|resolved| resolved.entry);
        for version in history.versions.iter().filter(|version| seen.as_ref() != Some(&version.entry)) {
            for &writer in version.writers.iter().filter(|&&writer| !visible.contains(writer)) {
                writers.push((writer, version.entry.clone()));
            }
        }
        writers
    }

    /// Every name that [`Self::resolve`] might find in `folder`, for any set of nodes.
    pub fn names_in(&self, folder: &ViewPath) -> &[BString] {
        self.paths.get(folder).map_or(&[], |history| &history.names)
    }
}

/// Each write by a `visible` node: what was written, and by which node.
fn visible_writes<'a>(versions: &'a [Version], visible: &Visible) -> impl Iterator<Item = (&'a Option<Entry>, usize)> {
    let writes = versions.iter().flat_map(|version| version.writers.iter().map(|&writer| (&version.entry, writer)));
    writes.filter(|(_, writer)| visible.contains(*writer))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn no_layers() -> Layers {
        Layers::new(Clock::starting_at(forge_cache::FileTime::now()))
    }

    fn link(target: &str) -> Option<Entry> {
        Some(Entry::Link(target.into()))
    }

    /// Node `n` writes `writes[n].0` at one path, and sees the nodes `writes[n].1`.
    fn resolve(writes: &[(Option<Entry>, &[usize])], visible: &[usize]) -> Option<Resolved> {
        let mut layers = no_layers();
        let path = ViewPath::build();
        for (node, (entry, sees)) in writes.iter().enumerate() {
            let mut layer = Layer::default();
            match entry {
                Some(entry) => layer.insert(&path, entry.clone()),
                None => layer.deleted.push(path.clone()),
            }
            layers.add(node, node.to_string(), sees.iter().copied().collect(), &layer);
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
        let mut layers = no_layers();
        let folder = ViewPath::sources().join("a");
        layers.add(0, "0".into(), Visible::default(), &Layer { deleted: vec![folder.join("b/c")], ..Layer::default() });
        let visible = Visible::from_iter([0]);
        assert!(layers.touches(&folder, &visible) && layers.touches(&folder.join("b"), &visible));
        assert!(!layers.touches(&folder.join("other"), &visible) && !layers.touches(&folder, &Visible::default()));
    }

    #[test]
    fn unordered_writers_are_rivals_only_if_they_disagree() {
        let rivals = |first, second| resolve(&[(first, &[]), (second, &[])], &[0, 1]).unwrap().rivals;
        assert_eq!(rivals(link("a"), link("b")), Some(("0".into(), "1".into())));
        assert_eq!(rivals(link("a"), link("a")), None);
        assert_eq!(rivals(None, Some(Entry::FOLDER)), None);
    }
}
