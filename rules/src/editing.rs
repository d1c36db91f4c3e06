//! What an editor wants of a project: the commands of its compiles, the headers that they need, and one object alone.

use std::cell::RefCell;
use std::rc::Rc;

use forge_engine::{
    Action, ActionView, Dependency, Expanded, Graph, GraphContext, Info, NodeId, Problem, ViewPath, Work,
};

use crate::ninja::Project;

/// A configured project of a plan.
#[derive(Clone)]
pub struct Configured(pub(crate) Rc<Project>);

pub struct CompileCommand {
    pub source: ViewPath,
    pub object: ViewPath,
    pub arguments: Vec<String>,
}

/// Filled in while the build runs.
pub struct Compiles {
    /// Done when they are known, and what was asked for is built.
    pub node: NodeId,
    pub commands: Rc<RefCell<Vec<CompileCommand>>>,
}

impl Configured {
    pub fn label(&self) -> &str {
        self.0.label()
    }

    pub fn view_after(&self, context: &GraphContext<'_>, node: NodeId) -> ActionView {
        self.0.view_after(context, node)
    }

    pub fn toolchain(&self) -> std::sync::Arc<forge_engine::Toolchain> {
        self.0.toolchain()
    }

    /// The value that its configure has for each of `names`. `None` if the build did not get as far as its toolchain.
    pub fn variables(&self, graph: &Graph, names: &[&str]) -> Option<Vec<Option<String>>> {
        let info = Info { target: String::new(), kind: String::new(), name: String::new() };
        let mut action = Action::new(info, Vec::new());
        self.0.apply_toolchain(&mut action);
        if action.toolchain.node.is_some_and(|node| !graph.is_done(node)) {
            return None;
        }
        Some(names.iter().map(|name| action.variable(name)).collect())
    }

    /// With `only`, it compiles those sources.
    /// Without, it makes all that any compile needs, and compiles nothing for that.
    pub fn compiles(&self, graph: &mut Graph, only: Option<Vec<ViewPath>>) -> Compiles {
        let (project, commands) = (self.0.clone(), Rc::<RefCell<Vec<_>>>::default());
        let found = commands.clone();
        let add = Work::expand(move |context, node| {
            for (source, compile) in project.compiles()? {
                let needs = match &only {
                    Some(only) if !only.contains(&source) => continue,
                    Some(_) => vec![project.node_of(context, &compile)],
                    None => project.dependencies_of(context, &compile),
                };
                needs.into_iter().for_each(|need| context.graph.depend(node, Dependency::Input, need));
                let (object, arguments) = project.command_of(&compile)?;
                found.borrow_mut().push(CompileCommand { source, object, arguments });
            }
            Ok::<_, Problem>(Expanded::Then(Work::Join))
        });
        Compiles { node: graph.add_with(add, Dependency::Input, [self.0.node]), commands }
    }
}
