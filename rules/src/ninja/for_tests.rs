//! The edges that a test runs: those of a test that builds a target, and those that list a program's cases.

use std::collections::BTreeSet;
use std::rc::Rc;

use bstr::{BString, ByteSlice, ByteVec};
use forge_engine::{ActionView, GraphContext, NodeId, Problem, View, ViewPath};

use super::edge::without_launcher;
use super::edges::Edge;
use super::import::{Imported, Project, in_build_folder};
use super::target::last_steps;

/// The end of the name of the script that lists cases after a link, for GoogleTest, Catch2 and doctest.
const LISTING_SCRIPT: &str = "AddTests.cmake";

/// What a test that builds a target has to say about compiling it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Compiling {
    MustWork,
    /// The test matches what is printed. Unless the target has a command of its own, that is the compiler's output.
    MayBeMatched,
    MustFail,
}

/// The build of some targets, divided between forge and the test that asks for it.
#[derive(Default)]
pub(crate) struct BuildInTest {
    /// The nodes that build what the test's own edges need.
    pub nodes: Vec<NodeId>,
    /// The files that those nodes add to the build folder, apart from object files.
    pub outputs: Vec<ViewPath>,
    /// The node of every step that leads to the targets, and is not the test's own.
    pub steps: Vec<NodeId>,
    /// A Ninja file with just the test's own edges.
    pub ninja_file: BString,
    pub targets: Vec<BString>,
}

impl Project {
    /// `view` is the one that all tests start with. `None` if the project lacks one of the `targets`.
    pub fn build_in_test(
        self: &Rc<Self>,
        context: &mut GraphContext<'_>,
        view: &ActionView,
        targets: &[BString],
        compiling: Compiling,
    ) -> Result<Option<BuildInTest>, Problem> {
        let mut build = BuildInTest { targets: targets.to_vec(), ..BuildInTest::default() };
        let mut for_forge = BTreeSet::new();
        {
            let imported = &mut *self.imported();
            let mut own = BTreeSet::new();
            for target in targets {
                let Some(&edge) = imported.producers.get(&in_build_folder(target)) else { return Ok(None) };
                let (own_edges, others) = imported.divide(edge, view, compiling);
                own.extend(own_edges);
                for_forge.extend(others);
            }
            for &edge in &for_forge {
                imported.order.want(edge);
                for needed in imported.closure(edge, |edge| !imported.is_built(edge, view)) {
                    let needed = &imported.manifest.edges[needed];
                    if needed.rule.is_some() && imported.kind(needed) != "compile" {
                        build.outputs.extend(needed.all_outputs().map(|output| in_build_folder(output)));
                    }
                }
            }
            imported.apply_lessons();
            build.ninja_file = imported.ninja_file_of(&own).map_err(Problem::input)?;
        }
        build.nodes = for_forge.into_iter().map(|edge| self.instantiate(context, edge)).collect();
        let imported = self.imported();
        for target in targets {
            let edges = imported.closure(imported.producers[&in_build_folder(target)], |_| true);
            build.steps.extend(edges.iter().filter_map(|edge| imported.nodes.get(edge)));
        }
        Ok(Some(build))
    }

    /// The shell commands with which the links in `view` have listed their programs' cases.
    pub fn listings_after_links(&self, view: &ActionView) -> Vec<BString> {
        let imported = self.imported();
        let mut listings = Vec::new();
        for (index, edge) in imported.manifest.edges.iter().enumerate() {
            let mut going_there = &b":"[..];
            for command in commands_after_link(edge) {
                if command.starts_with(b"cd ") {
                    going_there = command;
                } else if command.contains_str(LISTING_SCRIPT) && imported.is_built(index, view) {
                    listings.push([going_there, b" && ", command].concat().into());
                }
            }
        }
        listings
    }
}

/// CMake joins a target's `POST_BUILD` commands with `&&`.
fn commands_after_link(edge: &Edge) -> impl Iterator<Item = &[u8]> {
    edge.own_variable(b"POST_BUILD").into_iter().flat_map(|commands| commands.split_str(" && "))
}

/// Whether `edge` is a link whose only commands of its own list the program's cases.
pub(super) fn only_lists_tests(edge: &Edge) -> bool {
    let is_part_of_it = |command: &[u8]| command.starts_with(b"cd ") || command.contains_str(LISTING_SCRIPT);
    edge.own_variable(b"PRE_LINK").is_some_and(|commands| commands == ":")
        && commands_after_link(edge).all(is_part_of_it)
}

impl Imported {
    /// Whether `edge` has a command, and `view` has its file. A custom target makes none, so it is never built.
    fn is_built(&self, edge: usize, view: &ActionView) -> bool {
        let edge = &self.manifest.edges[edge];
        let exists = |output: &BString| matches!(view.look_up(&in_build_folder(output)), Ok(Some(_)));
        edge.rule.is_some() && edge.all_outputs().next().is_some_and(exists)
    }

    /// The edges that a test which builds `target` runs itself, and those that forge builds for it.
    fn divide(&self, target: usize, view: &ActionView, compiling: Compiling) -> (Vec<usize>, Vec<usize>) {
        let edges = &self.manifest.edges;
        let is_custom = |edge: usize| edges[edge].rule.is_some() && self.kind(&edges[edge]) == "custom";
        let has_a_command = last_steps(self, target).into_iter().any(is_custom);
        if compiling == Compiling::MustFail || (compiling == Compiling::MayBeMatched && !has_a_command) {
            return (self.closure(target, |edge| !self.is_built(edge, view)), Vec::new());
        }
        // The test's variables and expressions apply to every custom command that no compile or link waits for.
        let mut own =
            self.closure(target, |edge| edges[edge].rule.is_none() || (is_custom(edge) && !self.is_built(edge, view)));
        let mut others = Vec::from_iter(own.iter().flat_map(|edge| self.dependencies(*edge)).chain([target]));
        others.retain(|edge| !own.contains(edge));
        let mut needed_by_others = BTreeSet::new();
        for &other in &others {
            let more = self.closure(other, |edge| !needed_by_others.contains(&edge));
            needed_by_others.extend(more);
        }
        own.retain(|edge| !needed_by_others.contains(edge));
        (own, others)
    }

    /// A Ninja file that runs `edges`, and takes all else as built.
    fn ninja_file_of(&self, edges: &BTreeSet<usize>) -> Result<BString, String> {
        let path = |name: &BString| name.replace("$", "$$").replace(" ", "$ ").replace(":", "$:");
        let mut text = BString::from("builddir = /forge/test\nbuild forge_nothing: phony\n");
        for (number, &index) in edges.iter().enumerate() {
            let edge = &self.manifest.edges[index];
            let rule = if edge.rule.is_some() { format!("rule_{number}") } else { "phony".to_owned() };
            if edge.rule.is_some() {
                text.push_str(format!("rule {rule}\n"));
                for name in ["command", "description", "rspfile", "rspfile_content"] {
                    let value = self.manifest.variable(edge, name)?;
                    if !value.is_empty() {
                        let value = without_launcher(&value).replace("$", "$$").replace("\n", " ");
                        text.push_str([b"  ", name.as_bytes(), b" = ", &value, b"\n"].concat());
                    }
                }
            }
            text.push_str("build");
            for output in edge.all_outputs().take(1) {
                text.push_str([b" ", &path(output)[..]].concat());
            }
            text.push_str(format!(": {rule}"));
            for before in self.dependencies(index).filter(|other| edges.contains(other)) {
                for output in self.manifest.edges[before].all_outputs().take(1) {
                    text.push_str([b" ", &path(output)[..]].concat());
                }
            }
            text.push_str("\n");
        }
        Ok(text)
    }
}
