//! The set of nodes whose layers are in a view.

use std::sync::Arc;

use fixedbitset::FixedBitSet;

/// A node, and all the nodes that it sees. The node's own number is kept apart, so that the compiles of one library can
/// share the rest.
#[derive(Clone, Default)]
pub(crate) struct Visible {
    shared: Arc<FixedBitSet>,
    own: Option<usize>,
}

impl Visible {
    /// Of `node`, which sees all that its `dependencies` see. Each of those comes with its number.
    pub fn of<'a>(node: usize, dependencies: impl Iterator<Item = (usize, &'a Self)> + Clone) -> Self {
        for (_, candidate) in dependencies.clone() {
            if candidate.own.is_none() && dependencies.clone().all(|(other, _)| candidate.contains(other)) {
                return Self { shared: candidate.shared.clone(), own: Some(node) };
            }
        }
        let mut all = FixedBitSet::new();
        let mut last_added = None;
        for (_, visible) in dependencies {
            if !last_added.is_some_and(|last| Arc::ptr_eq(last, &visible.shared)) {
                all.union_with(&visible.shared);
                last_added = Some(&visible.shared);
            }
            all.extend(visible.own);
        }
        Self { shared: Arc::new(all), own: Some(node) }
    }

    /// The same set, in the form that its node's dependents can share.
    pub fn for_sharing(mut self) -> Self {
        Arc::make_mut(&mut self.shared).extend(self.own.take());
        self
    }

    /// What an action's node saw before it wrote its own layer.
    pub fn without_own_layer(&self) -> Self {
        Self { shared: self.shared.clone(), own: None }
    }

    pub fn contains(&self, node: usize) -> bool {
        self.own == Some(node) || self.shared.contains(node)
    }

    pub fn nodes(&self) -> impl Iterator<Item = usize> {
        self.shared.ones().chain(self.own)
    }
}

impl FromIterator<usize> for Visible {
    fn from_iter<T: IntoIterator<Item = usize>>(nodes: T) -> Self {
        Self { shared: Arc::new(FixedBitSet::from_iter(nodes)), own: None }
    }
}
