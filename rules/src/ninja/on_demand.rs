//! Builds only the programs and libraries that some tests turn out to need.
//!
//! The files of a compile or a link are known beforehand, so a test that lacks one shows that in its footprint. A custom
//! command may write anything, so each of those runs before the first test. So does an edge that writes outside the build
//! folder or replaces a file, where a test could find an old copy.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use bstr::{BString, ByteSlice};
use forge_engine::{GraphContext, Knowledge, NodeId, Problem, ViewEntry, ViewPath};
use rustc_hash::FxHashMap;

use super::edges::Edge;
use super::import::{Project, in_build_folder};
use super::target::find_edge;

/// Parts of the flags with which a compiler writes files under names of its own choice.
const MAKE_UP_NAMES: [&str; 4] = ["save-temps", "-fdump-", "-dumpdir", "-keep"];

/// The part of some targets that has not been built so far.
pub(crate) struct Unbuilt {
    project: Rc<Project>,
    /// The edge that makes each missing file.
    outputs: BTreeMap<ViewPath, usize>,
    /// The edges whose flags hold each name of a file.
    named_in_flags: FxHashMap<BString, BTreeSet<usize>>,
}

impl Unbuilt {
    /// Adds the edges of `targets` that run before the first test to the graph, and gives their nodes.
    pub fn start(
        project: &Rc<Project>,
        targets: &[String],
        context: &mut GraphContext<'_>,
    ) -> Result<(Self, Vec<NodeId>), Problem> {
        let mut unbuilt =
            Self { project: project.clone(), outputs: BTreeMap::new(), named_in_flags: FxHashMap::default() };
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
                let has_unknown_files =
                    flags_of(edge).any(|flag| MAKE_UP_NAMES.iter().any(|part| flag.contains_str(part)));
                if imported.runs_any_tool(edge) || has_unknown_files || !outputs.iter().all(is_new_in_the_build_folder)
                {
                    first.insert(index);
                } else {
                    unbuilt.outputs.extend(outputs.into_iter().map(|output| (output, index)));
                    for name in flags_of(edge).flat_map(names_in) {
                        unbuilt.named_in_flags.entry(name).or_default().insert(index);
                    }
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
        for edges in self.named_in_flags.values_mut() {
            edges.retain(|edge| !built.contains(edge));
        }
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
            if !matches!(view.find(path), Ok(Some(ViewEntry::Folder(_)))) {
                missed.extend(self.named_in_flags.get(path.name()).into_iter().flatten());
            }
            if is_absent {
                missed.extend(self.makers_of_by_product(path));
            }
        }
        missed
    }

    /// The edges that may write the undeclared file at `path` under a name like their output's, as with `main.c.dwo`.
    fn makers_of_by_product(&self, path: &ViewPath) -> Vec<usize> {
        let Some((stem, _)) = path.name().rsplit_once_str(".") else { return Vec::new() };
        let outputs = [&b""[..], b".o"].map(|ending| path.join("..").join([stem, ending].concat()));
        outputs.iter().filter_map(|output| self.outputs.get(output).copied()).collect()
    }
}

/// The words of the flags that a project has chosen for `edge`. Its libraries are not among them.
fn flags_of(edge: &Edge) -> impl Iterator<Item = &[u8]> {
    let words_of = |name: &str| edge.own_variable(name.as_bytes()).into_iter().flat_map(|value| value.fields());
    let among_libraries = words_of("LINK_LIBRARIES").filter(|word| word.starts_with(b"-"));
    words_of("FLAGS").chain(words_of("LINK_FLAGS")).chain(among_libraries)
}

/// The name of each file that `flag` may have a tool write, as `-Wl,-Map=app.map` does.
fn names_in(flag: &[u8]) -> impl Iterator<Item = BString> {
    let values = flag.split(|byte| b"=,\"'".contains(byte)).filter(|part| !part.starts_with(b"-"));
    values.filter_map(|value| value.rsplit_str("/").next()).map(BString::from)
}
