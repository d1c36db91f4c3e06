//! Adds the edges of a configured project to the graph, as they are asked for.
//!
//! An edge is one `build` statement of a Ninja file. Here it is named by its index in [`Manifest::edges`].

use std::cell::{OnceCell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use forge_engine::{
    Action, ActionView, Dependency, Expanded, Graph, GraphContext, NodeId, Problem, Sources, ViewPath, Work, temporary,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::dyndep::Dyndeps;
use super::manifest::Manifest;
use super::order::Order;
use super::{Manifests, reconfigure};

/// A project whose configure action leaves a Ninja file in the build folder.
pub(crate) struct Project {
    /// The node that is done once the Ninja file has been read. Its view holds what the configure action wrote.
    pub node: NodeId,
    /// The action that each action of the project is a changed copy of.
    template: Action,
    /// A compile is named by its source's path relative to this folder.
    pub source_folder: ViewPath,
    has_coverage: bool,
    /// The variables that the project's programs need in order to run.
    pub run_variables: BTreeMap<String, String>,
    /// `None` until [`Self::node`] is done.
    imported: RefCell<Option<Imported>>,
}

/// A project's parsed Ninja file, and what the build has learnt about its edges so far.
pub(super) struct Imported {
    pub manifest: Manifest,
    /// The edge that makes each output. Paths are absolute, so that two spellings of one file find the same edge.
    pub producers: FxHashMap<ViewPath, usize>,
    /// The outputs of generators that exist before the build, such as a header that is also checked in.
    pub regenerated: Arc<BTreeSet<ViewPath>>,
    /// The node of each edge that is in the graph.
    pub nodes: FxHashMap<usize, NodeId>,
    /// For each edge, the edges that make its declared inputs. An entry is filled in on first use.
    declared: Vec<OnceCell<Vec<usize>>>,
    /// For each edge, the undeclared dependencies that have been found after a failure, or by `order.rs`.
    pub discovered: FxHashMap<usize, Vec<usize>>,
    /// For each missing folder, the node that dependency discovery has added to create it.
    pub folder_nodes: FxHashMap<ViewPath, NodeId>,
    pub dyndep_files: BTreeSet<ViewPath>,
    pub dyndeps: Dyndeps,
    pub order: Order,
}

/// Resolves a path of the Ninja file, which is absolute or relative to the build folder.
pub(super) fn in_build_folder(path: &[u8]) -> ViewPath {
    ViewPath::build().join(path).without_checkout_name()
}

impl Project {
    /// Adds the node that reads the Ninja file once `configure` is done.
    pub fn new(
        graph: &mut Graph,
        configure: NodeId,
        mut template: Action,
        source_folder: ViewPath,
        has_coverage: bool,
        run_variables: BTreeMap<String, String>,
        manifests: Rc<Manifests>,
    ) -> Rc<Self> {
        template.change_variables(&run_variables);
        template.leaves_temporary_files = true;
        if has_coverage {
            // A generator that the build runs writes coverage counters too. They are no test's, so they are dropped.
            Arc::make_mut(&mut template.environment).insert("GCOV_PREFIX".into(), temporary::FORGES_OWN.into());
        }
        Rc::new_cyclic(|project: &std::rc::Weak<Self>| {
            let project = project.clone();
            let import = Work::expand(move |context, node| match project.upgrade() {
                Some(project) => project.import_after(context, configure, node, manifests),
                None => Ok(Expanded::Then(Work::Join)),
            });
            Self {
                node: graph.add_with(import, Dependency::Input, [configure]),
                template,
                source_folder,
                has_coverage,
                run_variables,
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

    /// Gives `action` the project's toolchain and environment.
    pub fn apply_toolchain(&self, action: &mut Action) {
        action.toolchain = self.template.toolchain.clone();
        action.environment = self.template.environment.clone();
        action.sees_git = self.template.sees_git;
    }

    pub fn view_after(&self, context: &GraphContext<'_>, node: NodeId) -> ActionView {
        context.view_after(Some(node), Sources::Workspace).in_toolchain(&self.template.toolchain)
    }

    pub fn sees_git(&self) -> bool {
        self.template.sees_git
    }

    pub(super) fn is_shareable(&self) -> bool {
        self.template.shareable
    }

    /// Expands the project's `node`, once `configure` is done.
    fn import_after(
        self: Rc<Self>,
        context: &mut GraphContext<'_>,
        configure: NodeId,
        node: NodeId,
        manifests: Rc<Manifests>,
    ) -> Result<Expanded, Problem> {
        let view = self.view_after(context, node);
        let imported = self.read_ninja_file(&view, &manifests)?;
        if let Some(action) = context.action_of(configure)
            && let Some(written) = context.layer(configure)
            && reconfigure::may_be_needed(&imported, written, &view)?
        {
            let again = Work::Run(Arc::new(reconfigure::action_after(action)));
            let again = context.graph.add_with(again, Dependency::Input, [configure]);
            context.graph.depend(node, Dependency::Input, again);
            return Ok(Expanded::Then(Work::expand(move |context, node| {
                let imported = self.read_ninja_file(&self.view_after(context, node), &manifests)?;
                Ok(self.start_using(imported, context.graph))
            })));
        }
        Ok(self.start_using(imported, context.graph))
    }

    fn read_ninja_file(&self, view: &ActionView, manifests: &Manifests) -> Result<Imported, Problem> {
        let mut manifest = manifests.take(view).map_err(|problem| problem.about(self.label()))?;
        if self.has_coverage {
            super::compiles::instrument(&mut manifest);
        }
        Imported::new(manifest, Order::load(&view.world().store, &self.key_of_lessons())?, view)
    }

    fn start_using(self: Rc<Self>, imported: Imported, graph: &mut Graph) -> Expanded {
        self.imported.replace(Some(imported));
        let project = self.clone();
        graph.wait_after_a_failure(move |failed| project.imported().custom_commands_before(failed));
        graph.check_at_the_end(move |context| self.check_order(context));
        Expanded::Then(Work::Join)
    }

    pub(super) fn imported(&self) -> RefMut<'_, Imported> {
        RefMut::map(self.imported.borrow_mut(), |imported| imported.as_mut().expect("its users wait for the import"))
    }

    /// Returns the node of the edge `wanted`, after adding it and all that it depends on to the graph if need be.
    pub(super) fn instantiate(self: &Rc<Self>, context: &mut GraphContext<'_>, wanted: usize) -> NodeId {
        let imported = &mut *self.imported();
        let view = self.view_after(context, self.node);
        let mut new_edges = imported.closure(wanted, |edge| !imported.nodes.contains_key(&edge));
        // Without timings the scheduler follows the nodes' order. Sorting makes that the file's order, as in Ninja.
        new_edges.sort_unstable();
        for &index in &new_edges {
            let node = self.add_node(context.graph, imported, index, &self.template, &view);
            imported.nodes.insert(index, node);
        }
        for index in new_edges {
            for dependency in imported.dependencies(index) {
                context.graph.depend(imported.nodes[&index], Dependency::Input, imported.nodes[&dependency]);
            }
        }
        imported.nodes[&wanted]
    }

    /// Adds nodes for `edges` that nothing else shares, so that they can run with a target's attributes, from `own`.
    pub(super) fn instantiate_unshared(
        self: &Rc<Self>,
        context: &mut GraphContext<'_>,
        edges: &[usize],
        own: &Action,
    ) -> Vec<NodeId> {
        let mut template = Action {
            environment: self.template.environment.clone(),
            sees_git: self.template.sees_git,
            leaves_temporary_files: true,
            holds_for_any_core_count: own.holds_for_any_core_count || self.template.holds_for_any_core_count,
            timeout: own.timeout.or(self.template.timeout),
            network: own.network || self.template.network,
            cacheable: own.cacheable && self.template.cacheable,
            shareable: own.shareable && self.template.shareable,
            ..own.clone()
        };
        template.change_variables(&*own.environment);
        let view = self.view_after(context, self.node);
        let add = |&edge| self.add_node(context.graph, &mut self.imported(), edge, &template, &view);
        let nodes: Vec<_> = edges.iter().map(add).collect();
        for (&edge, &node) in edges.iter().zip(&nodes) {
            let dependencies: Vec<_> = self.imported().dependencies(edge).collect();
            for dependency in dependencies {
                let dependency_node = match edges.iter().position(|&other| other == dependency) {
                    Some(position) => nodes[position],
                    None => self.instantiate(context, dependency),
                };
                context.graph.depend(node, Dependency::Input, dependency_node);
            }
        }
        nodes
    }

    /// Adds the node of one edge, without its dependencies on other edges. A faulty edge gets a node that fails.
    fn add_node(
        self: &Rc<Self>,
        graph: &mut Graph,
        imported: &mut Imported,
        edge: usize,
        template: &Action,
        view: &ActionView,
    ) -> NodeId {
        let work = self.work_for_edge(imported, edge, template, view).unwrap_or_else(|problem| {
            let problem = problem.about(self.label());
            Work::expand(|_, _| Err(problem))
        });
        let folders = imported.order.folders_for(edge, graph);
        let node = graph.add_with(work, Dependency::Input, [self.node].into_iter().chain(folders));
        imported.order.edges.insert(node, edge);
        graph.set_discovery(node, self.discovery(edge));
        node
    }
}

/// The edge that makes each output. An edge with a command wins over a phony edge for the same file.
fn index_producers(manifest: &Manifest) -> FxHashMap<ViewPath, usize> {
    let mut producers = FxHashMap::default();
    for (index, edge) in manifest.edges.iter().enumerate() {
        for output in edge.all_outputs() {
            let producer = producers.entry(in_build_folder(output)).or_insert(index);
            if edge.rule.is_some() {
                *producer = index;
            }
        }
    }
    producers
}

/// The files that edges name in their `dyndep` variable.
fn dyndep_files(manifest: &Manifest) -> BTreeSet<ViewPath> {
    let files = manifest.edges.iter().filter_map(|edge| manifest.variable(edge, "dyndep").ok());
    files.filter(|file| !file.is_empty()).map(|file| in_build_folder(&file)).collect()
}

impl Imported {
    fn new(manifest: Manifest, order: Order, view: &ActionView) -> Result<Self, Problem> {
        let mut imported = Self {
            producers: index_producers(&manifest),
            regenerated: Arc::default(),
            nodes: FxHashMap::default(),
            declared: vec![OnceCell::new(); manifest.edges.len()],
            discovered: FxHashMap::default(),
            folder_nodes: FxHashMap::default(),
            dyndep_files: dyndep_files(&manifest),
            dyndeps: Dyndeps::default(),
            order,
            manifest,
        };
        imported.regenerated = Arc::new(imported.existing_outputs(view)?);
        Ok(imported)
    }

    /// The edges that the edge `index` depends on directly: the declared ones, and then the discovered ones.
    pub fn dependencies(&self, index: usize) -> impl Iterator<Item = usize> {
        self.declared_dependencies(index).chain(self.discovered.get(&index).into_iter().flatten().copied())
    }

    pub fn declared_dependencies(&self, index: usize) -> impl Iterator<Item = usize> {
        let inputs = self.manifest.edges[index].all_inputs();
        let find = || inputs.filter_map(|input| self.producers.get(&in_build_folder(input)).copied()).collect();
        self.declared[index].get_or_init(find).iter().copied().filter(move |&other| other != index)
    }

    /// The edge `start` and all that it depends on. The walk stops at each edge that `enter` refuses.
    pub fn closure(&self, start: usize, enter: impl Fn(usize) -> bool) -> Vec<usize> {
        let mut found = Vec::new();
        let mut seen = FxHashSet::default();
        let mut to_visit = vec![start];
        while let Some(index) = to_visit.pop() {
            if enter(index) && seen.insert(index) {
                found.push(index);
                to_visit.extend(self.dependencies(index));
            }
        }
        found
    }
}
