//! Ninja's `dyndep`: an edge learns more inputs and outputs from a file that the build makes, as modules need.

use std::rc::Rc;
use std::sync::Arc;

use forge_engine::{Action, ActionView, Blame, Dependency, Expanded, Problem, ViewPath, Work};
use rustc_hash::{FxHashMap, FxHashSet};

use super::import::{Imported, Project, in_build_folder};
use super::parser::parse;

/// What the files read so far say.
#[derive(Default)]
pub(super) struct Dyndeps {
    read: FxHashSet<ViewPath>,
    /// By edge: its further inputs, and outputs.
    edges: FxHashMap<usize, (Vec<ViewPath>, Vec<ViewPath>)>,
    producers: FxHashMap<ViewPath, usize>,
}

impl Project {
    /// Runs `action` once the edge's file has been read, and what that names has been made.
    pub(super) fn after_dyndep(self: &Rc<Self>, edge: usize, mut action: Action, file: ViewPath) -> Work {
        let project = self.clone();
        Work::expand(move |context, node| {
            let (view, failure) = (project.view_after(context, node), |why| {
                Problem::new(Blame::Action, format!("{} {why}", action.info))
            });
            project.imported().read_dyndeps(&view).map_err(|problem| problem.about(project.label()))?;
            let found = project.imported().dyndeps.edges.get(&edge).cloned();
            let (inputs, outputs) = found.ok_or_else(|| failure(format!("is not in its dyndep file {file}")))?;
            for input in inputs {
                let producer = project.imported().producer_of(&input);
                match producer.filter(|producer| *producer != edge) {
                    Some(producer) => {
                        let producer = project.instantiate(context, producer);
                        context.graph.depend(node, Dependency::Input, producer);
                    }
                    None if producer.is_some() || view.resolve(&input)?.is_some() => {}
                    None => return Err(failure(format!("needs {input}, which is missing and which nothing makes"))),
                }
            }
            action
                .toolchain
                .node
                .into_iter()
                .for_each(|toolchain| context.graph.depend(node, Dependency::Input, toolchain));
            action.outputs.extend(outputs);
            Ok(Expanded::Then(Work::Run(Arc::new(action))))
        })
    }
}

impl Imported {
    fn producer_of(&self, path: &ViewPath) -> Option<usize> {
        self.dyndeps.producers.get(path).or(self.producers.get(path)).copied()
    }

    /// A module of another target is in that target's file, which an edge that uses the module has in its view.
    fn read_dyndeps(&mut self, view: &ActionView) -> Result<(), Problem> {
        for file in &self.summary.dyndep_files {
            let Some(text) = (!self.dyndeps.read.contains(file)).then(|| view.read(file)).transpose()?.flatten() else {
                continue;
            };
            // It is a Ninja file in which this one rule is taken for granted.
            let text = [&b"rule dyndep\n command = none\n"[..], &text].concat();
            for told in parse(file.as_bytes(), &|_| Ok(Some(text.clone())))?.edges.iter() {
                let Some(&edge) = told.outputs.first().and_then(|output| self.producers.get(&in_build_folder(output)))
                else {
                    continue;
                };
                let [inputs, outputs] = [&told.implicit_inputs, &told.implicit_outputs]
                    .map(|paths| Vec::from_iter(paths.iter().map(|it| in_build_folder(it))));
                self.dyndeps.producers.extend(outputs.iter().map(|output| (output.clone(), edge)));
                self.dyndeps.edges.insert(edge, (inputs, outputs));
            }
            self.dyndeps.read.insert(file.clone());
        }
        Ok(())
    }
}
