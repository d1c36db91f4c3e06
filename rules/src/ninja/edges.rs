//! The edges of a Ninja file. Each stays encoded until it is needed, since a build after an edit needs few of them.

use std::cell::OnceCell;
use std::ops::Index;

use bstr::BString;
use forge_cache::encode;
use serde::{Deserialize, Serialize};

/// One `build` statement.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Edge {
    /// `None` for `phony`.
    pub rule: Option<usize>,
    pub scope: usize,
    pub variables: Vec<(BString, BString)>,
    pub outputs: Vec<BString>,
    pub implicit_outputs: Vec<BString>,
    pub inputs: Vec<BString>,
    pub implicit_inputs: Vec<BString>,
    pub order_only_inputs: Vec<BString>,
    pub validations: Vec<BString>,
}

impl Edge {
    pub fn all_outputs(&self) -> impl Iterator<Item = &BString> {
        self.outputs.iter().chain(&self.implicit_outputs)
    }

    pub fn all_inputs(&self) -> impl Iterator<Item = &BString> {
        self.inputs.iter().chain(&self.implicit_inputs).chain(&self.order_only_inputs)
    }

    pub fn own_variable(&self, name: &[u8]) -> Option<&BString> {
        self.variables.iter().rfind(|(own, _)| own == name).map(|(_, value)| value)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Edges {
    /// All the edges in postcard, one after another.
    encoded: BString,
    slots: Vec<Slot>,
}

#[derive(Serialize, Deserialize)]
struct Slot {
    /// Where the edge starts in [`Edges::encoded`].
    start: usize,
    #[serde(skip)]
    decoded: OnceCell<Box<Edge>>,
}

impl Edges {
    pub fn push(&mut self, edge: Edge) {
        let start = self.encoded.len();
        self.encoded.extend_from_slice(&encode(&edge));
        self.slots.push(Slot { start, decoded: OnceCell::from(Box::new(edge)) });
    }

    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Edge> + ExactSizeIterator {
        (0..self.len()).map(|index| &self[index])
    }

    /// Gives an edge one more variable, for this build only.
    pub fn add_variable(&mut self, index: usize, name: BString, value: BString) {
        let mut edge = self.slots[index].decoded.take().unwrap_or_else(|| self.decode(index));
        edge.variables.push((name, value));
        self.slots[index].decoded = OnceCell::from(edge);
    }

    fn decode(&self, index: usize) -> Box<Edge> {
        let bytes = &self.encoded[self.slots[index].start..];
        postcard::from_bytes(bytes).expect("this program has encoded the edge, and its file has a checksum")
    }
}

impl Index<usize> for Edges {
    type Output = Edge;

    fn index(&self, index: usize) -> &Edge {
        self.slots[index].decoded.get_or_init(|| self.decode(index))
    }
}
