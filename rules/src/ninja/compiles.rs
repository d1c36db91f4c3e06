//! A project's compile edges: their commands, for editors and for checks that run on each source, and coverage flags.

use std::collections::BTreeMap;
use std::rc::Rc;

use bstr::ByteSlice;
use forge_engine::{Action, Blame, DependencyDiscovery, GraphContext, NodeId, Problem, ViewPath};

use super::edge::without_launcher;
use super::edges::Edge;
use super::import::{Project, in_build_folder};
use super::links::is_a_link;
use super::manifest::Manifest;

/// The edge that compiles one source.
pub(crate) struct Compile {
    edge: usize,
    /// The words of `DEFINES`, `INCLUDES` and `FLAGS`, in that order.
    pub flags: Vec<String>,
}

/// The name of an edge's rule, without the `__` and the target's name that CMake adds. It is empty for a phony edge.
pub(super) fn rule_of<'a>(manifest: &'a Manifest, edge: &Edge) -> &'a [u8] {
    let name = edge.rule.map_or(&[][..], |rule| &manifest.rules[rule].name);
    &name[..name.windows(2).position(|pair| pair == b"__").unwrap_or(name.len())]
}

/// What `edge` does, going by the names that CMake gives its rules.
pub(super) fn kind_of(manifest: &Manifest, edge: &Edge) -> &'static str {
    let rule = rule_of(manifest, edge);
    match rule {
        _ if rule.ends_with(b"_COMPILER") => "compile",
        _ if rule.ends_with(b"_SCAN") || rule.ends_with(b"_DYNDEP") => "scan",
        _ if rule.contains_str("_LINK") => "link",
        _ if rule.starts_with(b"CMAKE_SYMLINK") => "symlink",
        _ => "custom",
    }
}

fn is_c_or_cxx(rule: &[u8]) -> bool {
    matches!(rule, b"C_COMPILER" | b"CXX_COMPILER")
}

/// Adds coverage flags to the C and C++ compiles, and to the links. They go into the parsed file, so that the configure
/// action stays the one that builds without coverage have.
pub(super) fn instrument(manifest: &mut Manifest) {
    for index in 0..manifest.edges.len() {
        let edge = &manifest.edges[index];
        let rule = rule_of(manifest, edge);
        let (name, flags) = if is_c_or_cxx(rule) {
            ("FLAGS", " --coverage -fprofile-update=atomic")
        } else if is_a_link(rule) {
            ("LINK_FLAGS", " --coverage")
        } else {
            continue;
        };
        let value = [edge.own_variable(name.as_bytes()).map_or(&[][..], |own| own), flags.as_bytes()].concat();
        manifest.edges.add_variable(index, name.into(), value.into());
    }
}

impl Project {
    /// A variable of `edge`, split as the shell would split it, without ccache or sccache.
    fn words(&self, manifest: &Manifest, edge: &Edge, variable: &str) -> Result<Vec<String>, Problem> {
        let value = manifest.variable(edge, variable).ok();
        let words = value.and_then(|value| shlex::split(&without_launcher(&value).to_str_lossy()));
        words.ok_or_else(|| {
            Problem::new(Blame::Action, format!("{}: a compile's `{variable}` cannot be read", self.label()))
        })
    }

    /// The project's compiles, by source. If several edges compile one source, the first counts.
    pub(crate) fn compiles(&self) -> Result<BTreeMap<ViewPath, Compile>, Problem> {
        let imported = self.imported();
        let mut compiles = BTreeMap::new();
        // The loop runs backwards, so that an earlier edge replaces a later one.
        for (index, edge) in imported.manifest.edges.iter().enumerate().rev() {
            if imported.kind(edge) != "compile" {
                continue;
            }
            let mut flags = Vec::new();
            for variable in ["DEFINES", "INCLUDES", "FLAGS"] {
                flags.extend(self.words(&imported.manifest, edge, variable)?);
            }
            if let Some(source) = edge.inputs.first() {
                compiles.insert(in_build_folder(source), Compile { edge: index, flags });
            }
        }
        Ok(compiles)
    }

    /// The compiler of the project's first C or C++ compile, if it has one.
    pub(crate) fn compiler(&self) -> Result<Option<String>, Problem> {
        let manifest = &self.imported().manifest;
        let Some(edge) = manifest.edges.iter().find(|edge| is_c_or_cxx(rule_of(manifest, edge))) else {
            return Ok(None);
        };
        Ok(self.words(manifest, edge, "command")?.into_iter().next())
    }

    /// Sets `action` up to run as `compile` would, in the build folder. Returns the nodes whose files it must see, and
    /// the dependency discovery that finds what the project has not declared.
    pub(crate) fn substitute_for(
        self: &Rc<Self>,
        context: &mut GraphContext<'_>,
        compile: &Compile,
        action: &mut Action,
    ) -> (Vec<NodeId>, Option<DependencyDiscovery>) {
        action.working_folder = ViewPath::build();
        action.regenerated = self.imported().regenerated.clone();
        (self.dependencies_of(context, compile), Some(self.discovery(compile.edge)))
    }

    /// Adds what `compile` depends on to the graph, and returns the nodes of its direct dependencies.
    pub(crate) fn dependencies_of(self: &Rc<Self>, context: &mut GraphContext<'_>, compile: &Compile) -> Vec<NodeId> {
        let edges = Vec::from_iter(self.imported().dependencies(compile.edge));
        edges.into_iter().map(|edge| self.instantiate(context, edge)).collect()
    }

    /// Adds `compile` itself to the graph, and returns its node.
    pub(crate) fn node_of(self: &Rc<Self>, context: &mut GraphContext<'_>, compile: &Compile) -> NodeId {
        self.instantiate(context, compile.edge)
    }

    /// The object file of `compile`, and the compiler with its flags.
    pub(crate) fn command_of(&self, compile: &Compile) -> Result<(ViewPath, Vec<String>), Problem> {
        let manifest = &self.imported().manifest;
        let edge = &manifest.edges[compile.edge];
        let compiler = self.words(manifest, edge, "command")?.into_iter().take(1);
        let object = in_build_folder(edge.all_outputs().next().map_or(&[], |output| output));
        Ok((object, compiler.chain(compile.flags.iter().cloned()).collect()))
    }
}
