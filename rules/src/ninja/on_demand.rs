//! Builds only the programs and libraries that some tests turn out to need.
//!
//! The files of a compile or a link are known beforehand, so a test that lacks one shows that in its footprint. A custom
//! command may write anything, so each of those runs before the first test. So does an edge that writes outside the build
//! folder or replaces a file, where a test could find an old copy.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bstr::ByteSlice;
use forge_engine::{GraphContext, Knowledge, NodeId, Problem, ViewPath};

use super::import::{Project, in_build_folder};
use super::target::find_edge;

/// The part of some targets that has not been built so far.
pub(crate) struct Unbuilt {
    project: Rc<Project>,
    /// The edge that makes each missing file.
    outputs: BTreeMap<ViewPath, usize>,
}

impl Unbuilt {
    /// Adds the edges of `targets` that run before the first test to the graph, and gives their nodes.
    pub fn start(
        project: &Rc<Project>,
        targets: &[String],
        context: &mut GraphContext<'_>,
    ) -> Result<(Self, Vec<NodeId>), Problem> {
        let mut unbuilt = Self { project: project.clone(), outputs: BTreeMap::new() };
        let view = project.view_after(context, project.node);
        let is_new_in_the_build_folder = |output: &ViewPath| {
            output.under(ViewPath::build()).is_some()
                && view.place_of(output).is_ok_and(|place| place == *output)
                && matches!(view.find(output), Ok(None))
        };
        let mut first = BTreeSet::new();
        for target in targets {
            let target = find_edge(project, target)?;
            let imported = project.imported();
            for index in imported.closure(target, |_| true) {
                let edge = &imported.manifest.edges[index];
                if edge.rule.is_none() {
                    continue;
                }
                let outputs = Vec::from_iter(edge.all_outputs().map(|output| in_build_folder(output)));
                if imported.runs_any_tool(edge) || !outputs.iter().all(is_new_in_the_build_folder) {
                    first.insert(index);
                } else {
                    unbuilt.outputs.extend(outputs.into_iter().map(|output| (output, index)));
                }
            }
        }
        let nodes = unbuilt.build(first, context);
        Ok((unbuilt, nodes))
    }

    /// Adds `edges` to the graph with all that they need, and gives their nodes.
    pub fn build(&mut self, edges: BTreeSet<usize>, context: &mut GraphContext<'_>) -> Vec<NodeId> {
        let mut built = BTreeSet::new();
        for &edge in &edges {
            let imported = &mut *self.project.imported();
            imported.order.want(edge);
            let more = imported.closure(edge, |edge| !built.contains(&edge));
            built.extend(more);
        }
        self.outputs.retain(|_, edge| !built.contains(edge));
        self.project.imported().apply_lessons();
        edges.into_iter().map(|edge| self.project.instantiate(context, edge)).collect()
    }

    /// The edges whose files are named by their full paths in one of `texts`.
    pub fn named_in<'a>(&self, texts: impl Iterator<Item = &'a [u8]>) -> BTreeSet<usize> {
        let words = texts.flat_map(|text| text.split(|byte| b"=;:".contains(byte)));
        words.filter_map(|word| self.outputs.get(word).copied()).collect()
    }

    /// The edges that would have changed an answer which the action of `node` has had.
    pub fn missed_by(&self, node: NodeId, context: &GraphContext<'_>) -> BTreeSet<usize> {
        let view = self.project.view_after(context, node);
        let mut missed = BTreeSet::new();
        for (path, knowledge) in context.questions_of(node).filter(|(path, _)| path.under(ViewPath::build()).is_some())
        {
            let is_absent = matches!(view.find(path), Ok(None));
            if is_absent || knowledge == Knowledge::Content {
                let is_new = |output: &ViewPath| match output.under(path).and_then(|rest| rest.split_str("/").next()) {
                    Some(name) => is_absent || matches!(view.find(&path.join(name)), Ok(None)),
                    None => false,
                };
                let near = self.outputs.range::<ViewPath, _>(path..);
                let near = near.take_while(|(output, _)| output.as_bytes().starts_with(path.as_bytes()));
                missed.extend(near.filter(|(output, _)| is_new(output)).map(|(_, edge)| *edge));
            }
            if is_absent {
                missed.extend(self.makers_of_by_product(path));
            }
        }
        missed
    }

    /// A flag may have a tool write an undeclared file, such as `app.map` or `main.c.dwo`. It is then named after the
    /// output, or in the flag.
    fn makers_of_by_product(&self, path: &ViewPath) -> Vec<usize> {
        let stem = path.name().rsplit_once_str(".").map(|(stem, _)| path.join("..").join(stem));
        let is_its_name = |word: &[u8]| word.rsplit_str("/").next() == Some(path.name());
        let imported = self.project.imported();
        let mut makers = Vec::new();
        for (output, &edge) in &self.outputs {
            let rest = stem.as_ref().and_then(|stem| output.as_bytes().strip_prefix(stem.as_bytes()));
            let has_the_stem = matches!(rest, Some(b"" | b".o"));
            let is_in_a_flag = || {
                let variables =
                    imported.manifest.edges[edge].variables.iter().filter(|(name, _)| name.starts_with(b"LINK_"));
                let flags = variables.flat_map(|(_, value)| value.fields()).filter(|word| word.starts_with(b"-"));
                flags.flat_map(|flag| flag.split(|byte| b"=,".contains(byte)).skip(1)).any(is_its_name)
            };
            if has_the_stem || (!imported.summary.is_compile[edge] && is_in_a_flag()) {
                makers.push(edge);
            }
        }
        makers
    }
}
