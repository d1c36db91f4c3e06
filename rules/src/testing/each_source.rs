//! A test with one action and one case for each file.

use std::collections::BTreeMap;
use std::rc::Rc;

use forge_engine::{Expanded, GraphContext, NodeId, Problem, ViewPath};

use super::script::Script;
use super::{Name, Shard, Tester};
use crate::ninja::{Compile, Project};

pub(crate) struct Check {
    /// With none, all that the project compiles from its source folder.
    pub files: Vec<ViewPath>,
    pub project: Option<Rc<Project>>,
    /// Gives the shell command for a file and its compiler's flags.
    pub command: Box<CommandFor>,
}

type CommandFor = dyn Fn(&ViewPath, &[String]) -> Result<String, Problem>;

pub(crate) fn run(
    tester: Tester,
    context: &mut GraphContext<'_>,
    node: NodeId,
    check: &Check,
) -> Result<Expanded, Problem> {
    let Check { files, project, command } = check;
    let compiles = project.as_ref().map(|project| project.compiles()).transpose()?.unwrap_or_default();
    let top = project.as_ref().map(|project| &project.source_folder);
    let own = compiles.keys().filter(|file| files.is_empty() && top.is_some_and(|top| file.under(top).is_some()));
    let files = Vec::from_iter(files.iter().chain(own));
    if files.is_empty() {
        return Err(tester.no_cases_problem("its `srcs` are empty"));
    }
    let mut shards = Vec::new();
    for file in files {
        let name = [Some(&ViewPath::sources()), top].into_iter().flatten().find_map(|folder| file.under(folder));
        let name = name.map_or_else(|| file.to_string(), ToString::to_string);
        if tester.options.filter.as_ref().is_some_and(|filter| !name.contains(filter)) {
            continue;
        }
        let (mut action, compile) = (tester.template.clone(), nearest(&compiles, file));
        let script = command(file, compile.map_or(&[], |compile| &compile.flags))?;
        action.arguments = ["/bin/bash", "-euo", "pipefail", "-c", &script].map(Into::into).into();
        action.inputs.push(file.clone());
        action.info.name.clone_from(&name);
        let mut shard =
            Shard::new(action, shards.len(), Script { whole: Name::alone(&name), is_selectable_by_name: true });
        if let Some((project, compile)) = project.as_ref().zip(compile) {
            (shard.inputs, shard.discovery) = project.substitute_for(context, compile, &mut shard.action);
        }
        shards.push(shard);
    }
    Ok(tester.run(context, node, shards))
}

/// A header has no compile of its own, and takes that of the file whose path starts most like its own.
fn nearest<'a>(compiles: &'a BTreeMap<ViewPath, Compile>, file: &ViewPath) -> Option<&'a Compile> {
    let likeness = |other: &ViewPath| other.as_bytes().iter().zip(file.as_bytes()).take_while(|(a, b)| a == b).count();
    let neighbours =
        compiles.range(..file.clone()).next_back().into_iter().chain(compiles.range(file.clone()..).next());
    neighbours.max_by_key(|(other, _)| likeness(other)).map(|(_, compile)| compile)
}
