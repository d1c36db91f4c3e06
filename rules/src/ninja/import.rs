//! Turns the edges of a configured project into actions, as they are asked for.

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use bstr::{BString, ByteSlice};
use forge_cache::Entry;
use forge_engine::{
    Action, ActionView, Blame, Expanded, Expansion, Graph, Layer, Link, NodeId, Pool, Problem, Rescue, Show, Sources,
    ViewPath, Work,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::manifest::{Edge, Manifest};
use super::parser::parse;

/// The Ninja file that an action leaves in the build folder.
pub(crate) struct Project {
    /// Done once the file has been read. It sees the action that wrote it.
    pub node: NodeId,
    /// What every action of the project starts from.
    template: Action,
    /// Compiles are named by their paths from here.
    source_folder: ViewPath,
    imported: RefCell<Option<Imported>>,
}

pub(super) struct Imported {
    pub manifest: Manifest,
    /// Relative and absolute names of one file meet here.
    pub producers: BTreeMap<ViewPath, usize>,
    nodes: FxHashMap<usize, NodeId>,
    /// The dependencies that failures have revealed, by edge.
    discovered: FxHashMap<usize, Vec<usize>>,
    folder_nodes: FxHashMap<ViewPath, NodeId>,
}

pub(super) fn in_build_folder(path: &[u8]) -> ViewPath {
    ViewPath::build().join(path)
}

impl Project {
    pub fn new(graph: &mut Graph, configure: NodeId, template: Action, source_folder: ViewPath) -> Rc<Self> {
        Rc::new_cyclic(|project: &std::rc::Weak<Self>| {
            let project = project.clone();
            let import = Work::expand(move |context, _| {
                if let Some(project) = project.upgrade() {
                    project.import(&context.view_after(Some(configure), Sources::Workspace))?;
                }
                Ok(Expanded::Then(Work::Join))
            });
            Self {
                node: graph.add_with(import, Link::Sees, [configure]),
                template,
                source_folder,
                imported: RefCell::default(),
            }
        })
    }

    pub(super) fn label(&self) -> &str {
        &self.template.info.target
    }

    fn import(&self, view: &ActionView) -> Result<(), Problem> {
        let manifest = parse(b"build.ninja", &|name| Ok(view.read(&in_build_folder(name))?));
        let manifest = manifest.map_err(|problem| problem.about(self.label()))?;
        let mut producers = BTreeMap::new();
        for (index, edge) in manifest.edges.iter().enumerate() {
            for output in edge.all_outputs() {
                let producer = producers.entry(in_build_folder(output)).or_insert(index);
                if edge.rule.is_some() {
                    *producer = index;
                }
            }
        }
        let (nodes, discovered, folder_nodes) = Default::default();
        self.imported.replace(Some(Imported { manifest, producers, nodes, discovered, folder_nodes }));
        Ok(())
    }

    pub(super) fn imported(&self) -> RefMut<'_, Imported> {
        RefMut::map(self.imported.borrow_mut(), |imported| imported.as_mut().expect("its users wait for the import"))
    }

    /// The node of an edge, added to the graph with all that it depends on.
    pub(super) fn instantiate(self: &Rc<Self>, context: &mut Expansion<'_>, wanted: usize) -> NodeId {
        let (imported, view) = (&mut *self.imported(), context.view_after(Some(self.node), Sources::Workspace));
        let mut new_edges = imported.closure(wanted, |edge| !imported.nodes.contains_key(&edge));
        // Without timings the scheduler follows the order of the nodes, and Ninja the order of the file.
        new_edges.sort_unstable();
        for &index in &new_edges {
            let work = self.work(imported, &imported.manifest.edges[index], &view).unwrap_or_else(|problem| {
                let problem = problem.about(self.label());
                Work::expand(|_, _| Err(problem))
            });
            let node = context.graph.add_with(work, Link::Sees, [self.node]);
            context.graph.set_rescue(node, self.rescue(index));
            imported.nodes.insert(index, node);
        }
        for index in new_edges {
            for dependency in imported.dependencies(index) {
                context.graph.depend(imported.nodes[&index], Link::Sees, imported.nodes[&dependency]);
            }
        }
        imported.nodes[&wanted]
    }

    fn work(&self, imported: &Imported, edge: &Edge, view: &ActionView) -> Result<Work, Problem> {
        let Imported { manifest, producers, .. } = imported;
        let first_output = edge.all_outputs().next().map(BString::to_string).unwrap_or_default();
        let failure = |message: String| Problem::new(Blame::Action, format!("{first_output} {message}"));
        let variable =
            |name| manifest.variable(edge, name).map_err(|message| failure(format!("has no command: {message}")));
        // Configure's footprint does the job of the edges that check globs and regenerate.
        if !variable("generator")?.is_empty() {
            return Ok(Work::Join);
        }
        for input in
            edge.all_inputs().map(|input| in_build_folder(input)).filter(|input| !producers.contains_key(input))
        {
            if view.resolve(&input)?.is_none() {
                return Err(failure(format!("needs {input}, which is missing and which nothing makes")));
            }
        }
        if edge.rule.is_none() {
            return Ok(Work::Join);
        }
        if !variable("dyndep")?.is_empty() {
            return Err(failure("uses Ninja's `dyndep`, which forge does not support".into())
                .hint("C++ without modules builds with `defines = {\"CMAKE_CXX_SCAN_FOR_MODULES\": False}`"));
        }

        let (mut action, kind) = (self.template.clone(), imported.kind(edge));
        let is_a_file = |input: &ViewPath| producers.get(input).is_none_or(|&edge| manifest.edges[edge].rule.is_some());
        action.inputs = edge.inputs.iter().map(|input| in_build_folder(input)).filter(is_a_file).collect();
        if kind == "symlink" {
            // It needs only the library's name.
            action.inputs.clear();
        }
        action.outputs = edge.all_outputs().map(|output| in_build_folder(output)).collect();
        action.arguments = vec!["/bin/sh".into(), "-c".into(), without_launcher(&variable("command")?).into()];
        action.info.kind = kind.into();
        action.info.name = match action.inputs.first().filter(|_| kind == "compile") {
            Some(source) => [&self.source_folder, &ViewPath::build(), &ViewPath::sources()]
                .into_iter()
                .find_map(|folder| source.under(folder))
                .map_or_else(|| source.to_string(), ToString::to_string),
            None => first_output.clone(),
        };
        // A generator's chatter is no warning to repeat.
        action.show = if kind == "custom" { Show::WhenRun } else { Show::Always };

        let (response_file, depfile, pool) = (variable("rspfile")?, variable("depfile")?, variable("pool")?);
        if !response_file.is_empty() {
            action.files.push((in_build_folder(&response_file), variable("rspfile_content")?));
            action.discard.push(in_build_folder(&response_file));
        }
        if !depfile.is_empty() {
            action.folders.extend(in_build_folder(&depfile).parent());
            // As in Ninja, which takes such a file into its log.
            action.discard.extend((!variable("deps")?.is_empty()).then(|| in_build_folder(&depfile)));
        }
        if !pool.is_empty() {
            let depth =
                *manifest.pools.get(&pool).ok_or_else(|| failure(format!("names the unknown pool `{pool}`")))?;
            action.resources.pool = (depth > 0).then(|| Pool { name: format!("{} {pool}", self.label()), depth });
        }
        Ok(Work::Run(Arc::new(action)))
    }

    /// Looks in the whole file and not in the graph, so that the answer does not depend on what else is being built.
    fn rescue(self: &Rc<Self>, failed: usize) -> Rescue {
        let project = self.clone();
        Rc::new(move |context, absent| {
            let mut found = Vec::new();
            for path in absent {
                let producer = project.imported().discover(failed, path);
                let node = match producer {
                    Some(producer) => Some(project.instantiate(context, producer)),
                    None => project.imported().folders_under(context.graph, failed, path),
                };
                found.extend(node.map(|node| (path.clone(), node)));
            }
            Ok(found)
        })
    }
}

impl Imported {
    fn kind(&self, edge: &Edge) -> &'static str {
        let name = edge.rule.map_or(&[][..], |rule| &self.manifest.rules[rule].name);
        let (kind, _target) = name.split_once_str("__").unwrap_or((name, b""));
        match kind {
            _ if kind.ends_with(b"_COMPILER") => "compile",
            _ if kind.contains_str("_LINK") => "link",
            _ if kind.starts_with(b"CMAKE_SYMLINK") => "symlink",
            _ => "custom",
        }
    }

    fn dependencies(&self, index: usize) -> impl Iterator<Item = usize> {
        let inputs = self.manifest.edges[index].all_inputs();
        let declared = inputs.filter_map(|input| self.producers.get(&in_build_folder(input)).copied());
        declared.filter(move |&other| other != index).chain(self.discovered.get(&index).into_iter().flatten().copied())
    }

    /// An edge and all that it depends on, as far as `enter` allows.
    pub fn closure(&self, start: usize, enter: impl Fn(usize) -> bool) -> Vec<usize> {
        let (mut found, mut seen, mut to_visit) = (Vec::new(), FxHashSet::default(), vec![start]);
        while let Some(index) = to_visit.pop() {
            if enter(index) && seen.insert(index) {
                found.push(index);
                to_visit.extend(self.dependencies(index));
            }
        }
        found
    }

    fn could_supply(&self, producer: usize, failed: usize) -> bool {
        let [made, needing] = [producer, failed].map(|edge| &self.manifest.edges[edge]);
        // `#include <random>` probes a program of that name, and is not asking for it.
        let is_coincidence = self.kind(needing) == "compile" && self.kind(made) != "custom";
        made.rule.is_some() && !is_coincidence && !self.closure(producer, |_| true).contains(&failed)
    }

    fn discover(&mut self, failed: usize, path: &ViewPath) -> Option<usize> {
        let producer = self.producers.get(path).copied().filter(|&producer| self.could_supply(producer, failed))?;
        self.discovered.entry(failed).or_default().push(producer);
        Some(producer)
    }

    /// The kernel gives up at a missing folder, before the file is named. A node that makes only the folders of the
    /// outputs under it lets the next attempt say which file it wants.
    fn folders_under(&mut self, graph: &mut Graph, failed: usize, folder: &ViewPath) -> Option<NodeId> {
        let outputs = (self.producers.range(folder..))
            .take_while(|(output, _)| output.as_bytes().starts_with(folder.as_bytes()))
            .filter(|(output, _)| output.under(folder).is_some_and(|rest| !rest.is_empty()));
        outputs.clone().find(|(_, producer)| self.could_supply(**producer, failed))?;
        let mut layer = Layer::default();
        outputs.filter_map(|(output, _)| output.parent()).for_each(|parent| layer.insert(&parent, Entry::Folder));
        let work = Work::expand(|_, _| Ok(Expanded::Layer { name: "the folders of outputs".into(), layer }));
        Some(*self.folder_nodes.entry(folder.clone()).or_insert_with(|| graph.add(work)))
    }
}

/// forge does the job of ccache and sccache, and a hit of theirs would hide what the compiler reads.
fn without_launcher(command: &[u8]) -> &[u8] {
    match command.split_once_str(" ") {
        Some((first, rest)) if matches!(first.rsplit_str("/").next(), Some(b"ccache" | b"sccache")) => {
            without_launcher(rest.trim_start())
        }
        _ => command,
    }
}
