//! A project's compiles, for checks that take their place and for coverage.

use std::collections::BTreeMap;
use std::rc::Rc;

use bstr::ByteSlice;
use forge_engine::{Action, Blame, Expansion, NodeId, Problem, Rescue, ViewPath};

use super::edge::without_launcher;
use super::import::{Project, in_build_folder};
use super::manifest::{Edge, Manifest};

pub(crate) struct Compile {
    edge: usize,
    pub flags: Vec<String>,
}

pub(super) fn rule_of<'a>(manifest: &'a Manifest, edge: &Edge) -> &'a [u8] {
    let name = edge.rule.map_or(&[][..], |rule| &manifest.rules[rule].name);
    &name[..name.windows(2).position(|pair| pair == b"__").unwrap_or(name.len())]
}

fn is_c_or_cxx(rule: &[u8]) -> bool {
    matches!(rule, b"C_COMPILER" | b"CXX_COMPILER")
}

/// Makes the C and C++ code count what runs. Configure stays the one that other builds have.
pub(super) fn instrument(manifest: &mut Manifest) {
    for index in 0..manifest.edges.len() {
        let (edge, rule) = (&manifest.edges[index], rule_of(manifest, &manifest.edges[index]));
        let is_linked = ["_EXECUTABLE_LINKER", "_SHARED_LIBRARY_LINKER", "_MODULE_LIBRARY_LINKER"]
            .iter()
            .any(|end| rule.ends_with_str(end));
        let (name, flags) = match (is_c_or_cxx(rule), is_linked) {
            (true, _) => ("FLAGS", " --coverage -fprofile-update=atomic"),
            (_, true) => ("LINK_FLAGS", " --coverage"),
            _ => continue,
        };
        let value = [edge.own_variable(name.as_bytes()).map_or(&[][..], |own| own), flags.as_bytes()].concat();
        manifest.edges[index].variables.push((name.into(), value.into()));
    }
}

impl Project {
    fn words(&self, manifest: &Manifest, edge: &Edge, variable: &str) -> Result<Vec<String>, Problem> {
        let value = manifest.variable(edge, variable).ok();
        let words = value.and_then(|value| shlex::split(&without_launcher(&value).to_str_lossy()));
        words.ok_or_else(|| {
            Problem::new(Blame::Action, format!("{}: a compile's `{variable}` cannot be read", self.label()))
        })
    }

    /// By source. Of several for one source, the first.
    pub(crate) fn compiles(&self) -> Result<BTreeMap<ViewPath, Compile>, Problem> {
        let (imported, mut compiles) = (self.imported(), BTreeMap::new());
        let edges = imported.manifest.edges.iter().enumerate().rev();
        for (index, edge) in edges.filter(|(_, edge)| imported.kind(edge) == "compile") {
            let flags = ["DEFINES", "INCLUDES", "FLAGS"].map(|name| self.words(&imported.manifest, edge, name));
            let flags = flags.into_iter().collect::<Result<Vec<_>, _>>()?.concat();
            compiles
                .extend(edge.inputs.first().map(|source| (in_build_folder(source), Compile { edge: index, flags })));
        }
        Ok(compiles)
    }

    /// That of its C or C++ code.
    pub(crate) fn compiler(&self) -> Result<Option<String>, Problem> {
        let manifest = &self.imported().manifest;
        let edge = manifest.edges.iter().find(|edge| is_c_or_cxx(rule_of(manifest, edge)));
        Ok(edge
            .map(|edge| self.words(manifest, edge, "command"))
            .transpose()?
            .and_then(|words| words.into_iter().next()))
    }

    /// Makes `action` start where a compile does. Gives what it must see, and how to find what the project left out.
    pub(crate) fn put_in_place_of(
        self: &Rc<Self>,
        context: &mut Expansion<'_>,
        compile: &Compile,
        action: &mut Action,
    ) -> (Vec<NodeId>, Option<Rescue>) {
        (action.working_folder, action.regenerated) = (ViewPath::build(), self.imported().regenerated.clone());
        (self.needs_of(context, compile), Some(self.rescue(compile.edge)))
    }

    pub(crate) fn needs_of(self: &Rc<Self>, context: &mut Expansion<'_>, compile: &Compile) -> Vec<NodeId> {
        let edges = Vec::from_iter(self.imported().dependencies(compile.edge));
        edges.into_iter().map(|edge| self.instantiate(context, edge)).collect()
    }

    pub(crate) fn node_of(self: &Rc<Self>, context: &mut Expansion<'_>, compile: &Compile) -> NodeId {
        self.instantiate(context, compile.edge)
    }

    /// Its object, and the compiler with its flags.
    pub(crate) fn command_of(&self, compile: &Compile) -> Result<(ViewPath, Vec<String>), Problem> {
        let manifest = &self.imported().manifest;
        let edge = &manifest.edges[compile.edge];
        let compiler = self.words(manifest, edge, "command")?.into_iter().take(1);
        let object = in_build_folder(edge.all_outputs().next().map_or(&[], |output| output));
        Ok((object, compiler.chain(compile.flags.iter().cloned()).collect()))
    }
}
