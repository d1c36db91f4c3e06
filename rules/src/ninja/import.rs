//! Adds the edges of a configured project to the graph, as they are asked for.
//!
//! An edge is one `build` statement of a Ninja file. Here it is named by its index in [`Manifest::edges`].

use std::cell::{Cell, RefCell, RefMut};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use forge_cache::Key;
use forge_engine::{
    Action, ActionView, Dependency, Expanded, Graph, GraphContext, KeptGroup, KeptName, Layer, NodeId, Problem,
    Sources, ViewPath, Work, temporary,
};
use parking_lot::Mutex;
use rustc_hash::{FxHashMap, FxHashSet};

use super::dyndep::Dyndeps;
use super::indexed::{IndexedFile, Summary};
use super::manifest::Manifest;
use super::order::Order;
use super::reconfigure;

/// A project whose configure action leaves a Ninja file in the build folder.
pub(crate) struct Project {
    /// The node that is done once the Ninja file has been read. Its view holds what the configure action wrote.
    pub node: NodeId,
    /// The action that each action of the project is a changed copy of.
    template: Action,
    /// A compile is named by its source's path relative to this folder.
    pub source_folder: ViewPath,
    has_coverage: bool,
    /// Whether it is built for a test with `select = "functions"`. Analysis sets it.
    pub has_link_maps: Cell<bool>,
    /// Whether its embedded kernels get pages of their own. The import sets it.
    pub(super) pads_arrays: Cell<bool>,
    /// The variables that the project's programs need in order to run.
    pub run_variables: BTreeMap<String, String>,
    /// `None` until [`Self::node`] is done.
    imported: RefCell<Option<Imported>>,
}

/// A project's parsed Ninja file, and what the build has learnt about its edges so far.
pub(super) struct Imported {
    pub manifest: Manifest,
    /// See [`IndexedFile::producers`].
    pub producers: FxHashMap<ViewPath, usize>,
    pub summary: Summary,
    /// The outputs of generators that exist before the build, such as a header that is also checked in.
    pub regenerated: Arc<BTreeSet<ViewPath>>,
    /// The node of each edge that is in the graph.
    pub nodes: FxHashMap<usize, NodeId>,
    /// The group under which the results of the edges are kept. It is `None` until the first edge is added.
    kept_group: Option<KeptGroup>,
    /// For each edge, the undeclared dependencies that have been found after a failure, or by `order.rs`.
    pub discovered: FxHashMap<usize, Vec<usize>>,
    /// For each missing folder, the node that dependency discovery has added to create it.
    pub folder_nodes: FxHashMap<ViewPath, NodeId>,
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
    ) -> Rc<Self> {
        template.change_variables(&run_variables);
        template.leaves_temporary_files = true;
        if has_coverage {
            // A generator that the build runs writes coverage counters too. They are no test's, so they are dropped.
            Arc::make_mut(&mut template.environment).insert("GCOV_PREFIX".into(), temporary::FORGES_OWN.into());
        }
        // The last build's Ninja file is read while configure is looked up.
        let earlier = Arc::new(Mutex::new(None));
        let read_ahead = graph.add(Work::background(template.info.target.clone(), {
            let earlier = earlier.clone();
            let label = template.info.target.clone();
            move |background| {
                *earlier.lock() = IndexedFile::load(background.world, &label);
                Ok(Layer::default())
            }
        }));
        Rc::new_cyclic(|project: &std::rc::Weak<Self>| {
            let project = project.clone();
            let import = Work::expand(move |context, node| match project.upgrade() {
                Some(project) => project.import_after(context, configure, node, earlier.lock().take()),
                None => Ok(Expanded::Then(Work::Join)),
            });
            let node = graph.add_with(import, Dependency::Input, [configure]);
            graph.depend(node, Dependency::OrderOnly, read_ahead);
            Self {
                node,
                template,
                source_folder,
                has_coverage,
                has_link_maps: Cell::new(false),
                pads_arrays: Cell::new(false),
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
        earlier: Option<IndexedFile>,
    ) -> Result<Expanded, Problem> {
        let view = self.view_after(context, node);
        let imported = self.read_ninja_file(&view, earlier)?;
        if let Some(action) = context.action_of(configure)
            && let Some(written) = context.layer(configure)
            && reconfigure::may_be_needed(&imported, written, &view)?
        {
            let again = Work::Run(Arc::new(reconfigure::action_after(action)));
            let again = context.graph.add_with(again, Dependency::Input, [configure]);
            context.graph.depend(node, Dependency::Input, again);
            return Ok(Expanded::Then(Work::expand(move |context, node| {
                let earlier = IndexedFile::load(context.world, self.label());
                let imported = self.read_ninja_file(&self.view_after(context, node), earlier)?;
                Ok(self.start_using(imported, context.graph))
            })));
        }
        Ok(self.start_using(imported, context.graph))
    }

    fn read_ninja_file(&self, view: &ActionView, earlier: Option<IndexedFile>) -> Result<Imported, Problem> {
        let _phase = tracing::debug_span!("read the Ninja file").entered();
        let mut file = IndexedFile::of(view, self.label(), earlier).map_err(|problem| problem.about(self.label()))?;
        if self.has_coverage {
            super::compiles::instrument(&mut file.manifest);
        }
        if self.has_link_maps.get() {
            super::link_maps::add_flags(&mut file.manifest, view)?;
            self.pads_arrays.set(!super::link_maps::has_a_linker_script(&file.manifest));
        }
        Imported::new(file, Order::load(&view.world().store, &self.key_of_lessons())?, view)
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
        if imported.kept_group.is_none() {
            let added_flags = (self.has_coverage, self.has_link_maps.get());
            let details = Key::of(&(&imported.summary.files, &imported.regenerated, &self.source_folder, added_flags));
            // Without a group no result is kept. If the toolchain cannot be read, each lookup says so.
            imported.kept_group = context.kept_group(&self.template, self.node, details).ok();
        }
        let mut new_edges = imported.closure(wanted, |edge| !imported.nodes.contains_key(&edge));
        // Without timings the scheduler follows the nodes' order. Sorting makes that the file's order, as in Ninja.
        new_edges.sort_unstable();
        context.graph.reserve(new_edges.len());
        imported.nodes.reserve(new_edges.len());
        imported.order.edges.reserve(new_edges.len());
        for &index in &new_edges {
            let name = imported.kept_group.map(|group| group.name(index));
            let node = self.add_node(context.graph, imported, index, &self.template, name, &view);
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
        let add = |&edge| self.add_node(context.graph, &mut self.imported(), edge, &template, None, &view);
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
    ///
    /// Its result is kept for the next build if it has a `name`. `template` must then be the project's.
    fn add_node(
        self: &Rc<Self>,
        graph: &mut Graph,
        imported: &mut Imported,
        edge: usize,
        template: &Action,
        name: Option<KeptName>,
        view: &ActionView,
    ) -> NodeId {
        let has_a_result = name.is_some_and(|name| graph.kept.has(name));
        let work = if has_a_result {
            let project = self.clone();
            Work::expand(move |context, _| project.shared_work(&project.imported(), edge, context).map(Expanded::Then))
        } else {
            self.work_for_edge(imported, edge, template, view).unwrap_or_else(|problem| {
                let problem = problem.about(self.label());
                Work::expand(|_, _| Err(problem))
            })
        };
        let folders = imported.order.folders_for(edge, graph);
        let may_be_kept = has_a_result || matches!(work, Work::Run(_));
        // `Graph::add` makes an action depend on its toolchain's node. The fingerprint must be the same without the action.
        let toolchain = if has_a_result { template.toolchain.node } else { None };
        let node = graph.add_with(work, Dependency::Input, [self.node].into_iter().chain(folders).chain(toolchain));
        if let Some(name) = name.filter(|_| may_be_kept) {
            graph.keep_result(node, name);
        }
        imported.order.edges.insert(node, edge);
        graph.set_discovery(node, self.discovery(edge));
        node
    }

    /// The work of `edge` as all targets share it.
    pub(super) fn shared_work(
        self: &Rc<Self>,
        imported: &Imported,
        edge: usize,
        context: &GraphContext<'_>,
    ) -> Result<Work, Problem> {
        let view = self.view_after(context, self.node);
        self.work_for_edge(imported, edge, &self.template, &view).map_err(|problem| problem.about(self.label()))
    }
}

impl Imported {
    fn new(file: IndexedFile, order: Order, view: &ActionView) -> Result<Self, Problem> {
        let IndexedFile { manifest, producers, summary } = file;
        let mut imported = Self {
            producers,
            summary,
            regenerated: Arc::default(),
            nodes: FxHashMap::default(),
            kept_group: None,
            discovered: FxHashMap::default(),
            folder_nodes: FxHashMap::default(),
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
        self.summary.declared[index].iter().copied()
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
