//! Adds the edges of a configured project to the graph, as they are asked for.

use std::cell::{OnceCell, RefCell, RefMut};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use forge_engine::{Action, ActionView, Expanded, Expansion, Graph, Link, NodeId, Problem, Sources, ViewPath, Work};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Manifests;
use super::dyndep::Dynamic;
use super::manifest::Manifest;

/// The Ninja file that an action leaves in the build folder.
pub(crate) struct Project {
    /// Done once the file has been read. It sees the action that wrote it.
    pub node: NodeId,
    /// What every action of the project starts from.
    template: Action,
    /// Compiles are named by their paths from here.
    pub source_folder: ViewPath,
    has_coverage: bool,
    imported: RefCell<Option<Imported>>,
}

pub(super) struct Imported {
    pub manifest: Manifest,
    /// Relative and absolute names of one file meet here.
    pub producers: FxHashMap<ViewPath, usize>,
    /// The outputs of generators that exist before the build, such as a header that is also checked in.
    pub regenerated: Arc<BTreeSet<ViewPath>>,
    nodes: FxHashMap<usize, NodeId>,
    /// The edges that make each edge's inputs, once they have been asked for.
    declared: Vec<OnceCell<Vec<usize>>>,
    /// The dependencies that failures have revealed, by edge.
    pub discovered: FxHashMap<usize, Vec<usize>>,
    pub folder_nodes: FxHashMap<ViewPath, NodeId>,
    pub dyndep_files: BTreeSet<ViewPath>,
    pub dynamic: Dynamic,
}

pub(super) fn in_build_folder(path: &[u8]) -> ViewPath {
    ViewPath::build().join(path)
}

impl Project {
    pub fn new(
        graph: &mut Graph,
        configure: NodeId,
        mut template: Action,
        source_folder: ViewPath,
        has_coverage: bool,
        manifests: Rc<Manifests>,
    ) -> Rc<Self> {
        if has_coverage {
            // What the build's own generators count is no test's doing.
            Arc::make_mut(&mut template.environment).insert("GCOV_PREFIX".into(), "/tmp".into());
        }
        Rc::new_cyclic(|project: &std::rc::Weak<Self>| {
            let project = project.clone();
            let import = Work::expand(move |context, _| {
                if let Some(project) = project.upgrade() {
                    project.import(&project.view_after(context, configure), &manifests)?;
                }
                Ok(Expanded::Then(Work::Join))
            });
            Self {
                node: graph.add_with(import, Link::Sees, [configure]),
                template,
                source_folder,
                has_coverage,
                imported: RefCell::default(),
            }
        })
    }

    pub fn label(&self) -> &str {
        &self.template.info.target
    }

    pub fn toolchain(&self) -> Arc<forge_engine::Toolchain> {
        self.template.toolchain.get()
    }

    pub fn lend_toolchain(&self, action: &mut Action) {
        (action.toolchain, action.environment) = (self.template.toolchain.clone(), self.template.environment.clone());
    }

    pub fn view_after(&self, context: &Expansion<'_>, node: NodeId) -> ActionView {
        context.view_after(Some(node), Sources::Workspace).in_toolchain(&self.template.toolchain)
    }

    fn import(&self, view: &ActionView, manifests: &Manifests) -> Result<(), Problem> {
        let mut manifest = manifests.take(view).map_err(|problem| problem.about(self.label()))?;
        if self.has_coverage {
            super::compiles::instrument(&mut manifest);
        }
        let mut producers = FxHashMap::default();
        for (index, edge) in manifest.edges.iter().enumerate() {
            for output in edge.all_outputs() {
                let producer = producers.entry(in_build_folder(output)).or_insert(index);
                if edge.rule.is_some() {
                    *producer = index;
                }
            }
        }
        let dyndeps = manifest.edges.iter().filter_map(|edge| manifest.variable(edge, "dyndep").ok());
        let dyndep_files = dyndeps.filter(|file| !file.is_empty()).map(|file| in_build_folder(&file)).collect();
        let (regenerated, nodes, discovered, folder_nodes, dynamic) = Default::default();
        let mut imported = Imported {
            declared: vec![OnceCell::new(); manifest.edges.len()],
            manifest,
            producers,
            regenerated,
            nodes,
            discovered,
            folder_nodes,
            dyndep_files,
            dynamic,
        };
        imported.regenerated = Arc::new(imported.existing_outputs(view)?);
        self.imported.replace(Some(imported));
        Ok(())
    }

    pub(super) fn imported(&self) -> RefMut<'_, Imported> {
        RefMut::map(self.imported.borrow_mut(), |imported| imported.as_mut().expect("its users wait for the import"))
    }

    /// The node of an edge, added to the graph with all that it depends on.
    pub(super) fn instantiate(self: &Rc<Self>, context: &mut Expansion<'_>, wanted: usize) -> NodeId {
        let (imported, view) = (&mut *self.imported(), self.view_after(context, self.node));
        let mut new_edges = imported.closure(wanted, |edge| !imported.nodes.contains_key(&edge));
        // Without timings the scheduler follows the order of the nodes, and Ninja the order of the file.
        new_edges.sort_unstable();
        for &index in &new_edges {
            let node = self.add_node(context.graph, imported, index, &self.template, &view);
            imported.nodes.insert(index, node);
        }
        for index in new_edges {
            for dependency in imported.dependencies(index) {
                context.graph.depend(imported.nodes[&index], Link::Sees, imported.nodes[&dependency]);
            }
        }
        imported.nodes[&wanted]
    }

    /// Nodes for `edges` that nothing else shares, so that they can run with a target's own attributes.
    pub(super) fn instantiate_for(
        self: &Rc<Self>,
        context: &mut Expansion<'_>,
        edges: &[usize],
        own: &Action,
    ) -> Vec<NodeId> {
        let mut environment = (*self.template.environment).clone();
        environment.extend((*own.environment).clone());
        let template = Action {
            environment: Arc::new(environment),
            timeout: own.timeout.or(self.template.timeout),
            network: own.network || self.template.network,
            cacheable: own.cacheable && self.template.cacheable,
            shareable: own.shareable && self.template.shareable,
            ..own.clone()
        };
        let view = self.view_after(context, self.node);
        let add = |&edge| self.add_node(context.graph, &self.imported(), edge, &template, &view);
        let nodes: Vec<_> = edges.iter().map(add).collect();
        for (&edge, &node) in edges.iter().zip(&nodes) {
            let dependencies: Vec<_> = self.imported().dependencies(edge).collect();
            for dependency in dependencies {
                let own = edges.iter().position(|&other| other == dependency).map(|position| nodes[position]);
                let dependency = own.unwrap_or_else(|| self.instantiate(context, dependency));
                context.graph.depend(node, Link::Sees, dependency);
            }
        }
        nodes
    }

    fn add_node(
        self: &Rc<Self>,
        graph: &mut Graph,
        imported: &Imported,
        edge: usize,
        template: &Action,
        view: &ActionView,
    ) -> NodeId {
        let work = self.work(imported, edge, template, view).unwrap_or_else(|problem| {
            let problem = problem.about(self.label());
            Work::expand(|_, _| Err(problem))
        });
        let node = graph.add_with(work, Link::Sees, [self.node]);
        graph.set_rescue(node, self.rescue(edge));
        node
    }
}

impl Imported {
    pub fn dependencies(&self, index: usize) -> impl Iterator<Item = usize> {
        let inputs = self.manifest.edges[index].all_inputs();
        let find = || inputs.filter_map(|input| self.producers.get(&in_build_folder(input)).copied()).collect();
        let declared = self.declared[index].get_or_init(find).iter().copied();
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
}
