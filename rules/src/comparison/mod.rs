//! The plan of `forge compare`: for each CMake project, what its BUILD file asks for, and the nodes of forge's result.
//!
//! What a plain build is told comes from the attributes as the user wrote them, and never from forge's own actions. So
//! whatever the rules add by themselves shows as a difference.

mod attributes;
mod selection;

use std::collections::BTreeSet;
use std::sync::Arc;

use bstr::BString;
use forge_cache::Tree;
use forge_engine::{ActionView, FutureToolchain, Graph, GraphContext, NodeId, Problem, ViewPath, World};

use crate::analysis::{Artifact, gather};
use crate::{Configured, Request};

/// The `DESTDIR` of [`ComparedProject::staged`].
pub const STAGE: &str = "/forge/stage";

pub struct ComparisonPlan {
    pub graph: Graph,
    /// Each comes after the projects that it is built against.
    pub projects: Vec<ComparedProject>,
    /// The targets that a wildcard selects and that plain CMake has no counterpart of.
    pub left_out: Vec<String>,
}

pub struct ComparedProject {
    pub configured: Configured,
    pub source_folder: ViewPath,
    /// The `-D` flags.
    pub definitions: Vec<String>,
    pub setting: Setting,
    pub has_deps: bool,
    pub hides_git: bool,
    /// The Ninja targets to build, each with the setting of the forge target that asks for it.
    pub targets: Vec<(String, Setting)>,
    pub installs: Vec<ComparedInstall>,
    pub tests: Vec<ComparedTest>,
    /// The node whose view has the build folder with all of `targets` built.
    pub built: NodeId,
    /// If `all` is built: the node whose view has the project installed under [`STAGE`].
    pub staged: Option<NodeId>,
    /// What other targets make for the project: its `src`, `fetch` and `data`.
    inputs: Vec<Artifact>,
}

/// The toolchain and the `env` of a target.
#[derive(Clone)]
pub struct Setting {
    pub toolchain: FutureToolchain,
    /// The changes to make, in order. See [`forge_engine::variables`].
    pub variables: Vec<(String, String)>,
}

/// A `cmake_install`.
pub struct ComparedInstall {
    /// Its folder in `forge-out`.
    pub folder: String,
    pub prefix: Option<String>,
    pub setting: Setting,
    files: Vec<Artifact>,
}

/// A `ctest`.
pub struct ComparedTest {
    pub label: String,
    /// Those of plain CTest.
    pub arguments: Vec<String>,
    pub setting: Setting,
    /// Done when the test has passed.
    pub node: NodeId,
}

impl ComparisonPlan {
    pub fn new(world: &Arc<World>, request: &Request, with_tests: bool) -> Result<Self, Problem> {
        selection::plan(world, request, with_tests)
    }
}

impl ComparedProject {
    /// The nodes of all that is compared, but for the verdicts.
    pub fn build_nodes(&self) -> Vec<NodeId> {
        let mut nodes = vec![self.built];
        nodes.extend(self.staged);
        for install in &self.installs {
            nodes.extend(install.files.iter().filter_map(Artifact::node));
        }
        nodes
    }

    /// The node that is done once the project is configured.
    pub fn configure_node(&self) -> NodeId {
        self.configured.0.node
    }

    /// The path of each input that another target makes, with a view that holds it. `None` if one has not been made.
    pub fn made_inputs(&self, context: &GraphContext<'_>) -> Option<Vec<(ViewPath, ActionView)>> {
        let mut inputs = Vec::new();
        for input in &self.inputs {
            let Some(node) = input.node() else { continue };
            if !context.graph.is_done(node) {
                return None;
            }
            inputs.push((input.contents.clone(), input.view(context)));
            inputs.push((input.path.clone(), input.view(context)));
        }
        Some(inputs)
    }

    /// The first output and the command of each compile and link. The project must be configured.
    pub fn command_lines(&self) -> Result<Vec<(BString, BString)>, Problem> {
        self.configured.0.command_lines()
    }

    /// The files that its custom commands declare. The project must be configured.
    pub fn custom_outputs(&self) -> BTreeSet<ViewPath> {
        self.configured.0.custom_outputs()
    }
}

impl ComparedInstall {
    /// What a user gets in its folder of `forge-out`.
    pub fn outputs(&self, context: &GraphContext<'_>) -> Result<Tree, Problem> {
        gather(&self.files, context)
    }
}
