//! Hashes each section together with all whose content it refers to, such as vtables, jump tables and cold parts.

use petgraph::graph::{DiGraph, NodeIndex};
use rustc_hash::FxHashMap;

use crate::sections::{Names, Reference, Section, Target};

pub(crate) type Hash = u128;

/// Gathers the parts of one hash after another. A single call of BLAKE3 for all the parts is quicker than one for each.
#[derive(Default)]
pub(crate) struct Hasher(Vec<u8>);

impl Hasher {
    pub fn bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.number(bytes.len() as u64);
        self.0.extend_from_slice(bytes);
        self
    }

    pub fn number(&mut self, number: impl Into<u64>) -> &mut Self {
        self.0.extend_from_slice(&number.into().to_le_bytes());
        self
    }

    pub fn hash(&mut self, hash: Hash) -> &mut Self {
        self.0.extend_from_slice(&hash.to_le_bytes());
        self
    }

    /// Gives the hash of the parts so far, and forgets them.
    pub fn finish(&mut self) -> Hash {
        let hash = blake3::hash(&self.0);
        self.0.clear();
        Hash::from_le_bytes(hash.as_bytes().as_chunks().0[0])
    }
}

/// The hash of a set, in whatever order its members come.
pub(crate) fn sum(hashes: impl IntoIterator<Item = Hash>) -> Hash {
    hashes.into_iter().fold(0, Hash::wrapping_add)
}

/// The sets of sections that refer to each other's content in a cycle. Each comes after the sets that it refers to.
pub(crate) fn cycles(sections: &[Section]) -> Vec<Vec<NodeIndex>> {
    let mut graph = DiGraph::<(), ()>::with_capacity(sections.len(), sections.len());
    for _ in sections {
        graph.add_node(());
    }
    for (number, section) in sections.iter().enumerate() {
        for reference in &section.references {
            if let Target::Content(target) = reference.target {
                graph.add_edge(NodeIndex::new(number), target.into(), ());
            }
        }
    }
    petgraph::algo::kosaraju_scc(&graph)
}

/// The hash of each section. A section's *salt* stands for what the start-up does to it. That counts for the section itself,
/// and for all that refer to it, even by its entry.
pub(crate) fn hash_all(
    sections: &[Section],
    names: &Names,
    cycles: &[Vec<NodeIndex>],
    salts: &FxHashMap<u32, Hash>,
) -> Vec<Hash> {
    // Until its turn comes, a section has only its own hash. That is what the others in its cycle use.
    let mut hashes = Vec::from_iter(sections.iter().map(|section| section.own));
    let salt_of = |section: u32| salts.get(&section).copied().unwrap_or(0);
    let mut hasher = Hasher::default();
    for cycle in cycles {
        let mut members = Vec::with_capacity(cycle.len());
        for member in cycle {
            let section = &sections[member.index()];
            hasher.hash(section.own).hash(salt_of(member.index() as u32));
            for reference in &section.references {
                add_reference(&mut hasher, reference, sections, names, &hashes, salt_of);
            }
            members.push(hasher.finish());
        }
        let of_all = sum(members.iter().copied());
        for (member, own) in cycle.iter().zip(members) {
            hashes[member.index()] = if cycle.len() == 1 { own } else { hasher.hash(own).hash(of_all).finish() };
        }
    }
    hashes
}

pub(crate) fn add_reference(
    hasher: &mut Hasher,
    reference: &Reference,
    sections: &[Section],
    names: &Names,
    hashes: &[Hash],
    salt_of: impl Fn(u32) -> Hash,
) {
    match reference.target {
        Target::Content(target) => hasher.number(0u8).hash(hashes[target as usize]),
        Target::Entry(target) => hasher.number(1u8).hash(sections[target as usize].id).hash(salt_of(target)),
        Target::Symbol { .. } => hasher.number(2u8).bytes(reference.symbol.map_or(&[], |name| names.text(name))),
    };
    hasher.number(reference.offset);
}
