//! `--file`: compiles single sources, and nothing that follows from them.

use std::sync::Arc;

use forge_engine::{Event, Gatherer, GraphContext, OutputFolder, Problem, ViewPath, World};
use forge_rules::{Compiles, Plan};

use super::{Goal, Session};
use crate::report::Report;

/// The folder for a project under `parent`, which is one of forge's own folders in `forge-out`.
pub fn folder_in(parent: &str, project: &str) -> String {
    format!("{parent}/{}", project.replace(':', "/").trim_start_matches('/'))
}

pub fn compile_alone(
    session: &Session<'_>,
    plan: &mut Plan,
    world: &Arc<World>,
    outputs: &mut OutputFolder,
    report: &mut Report,
) -> Result<(), Problem> {
    // Exit status 0 from any other command would say that its tests had passed, or its program run.
    if session.goal != Goal::Build {
        return Err(Problem::input("`--file` only compiles, and runs nothing").hint("use it with `forge build`"));
    }
    let files = Vec::from_iter(session.options.files.iter().map(|file| session.settings.path_in_view(file)));
    let mut compiles_by_project = Vec::new();
    for project in &plan.projects {
        compiles_by_project.push(project.compiles(&mut plan.graph, Some(files.clone())));
    }
    let nodes = Vec::from_iter(compiles_by_project.iter().map(|compiles| compiles.node));
    if !session.build_nodes(&mut plan.graph, world, &nodes, report)? {
        return Ok(());
    }
    check_that_all_are_compiled(session, &files, &compiles_by_project)?;

    let context = GraphContext { graph: &mut plan.graph, world, events: &mut |_| {} };
    for (project, compiles) in plan.projects.iter().zip(&compiles_by_project) {
        let view = project.view_after(&context, compiles.node);
        let folder = folder_in(".objects", project.label());
        let mut gatherer = Gatherer::new(&view, ViewPath::build());
        for command in compiles.commands.borrow().iter() {
            gatherer.add(&command.object)?;
            let object = world.workspace.outputs.join(&folder).join(gatherer.place_of(&command.object));
            report.take(Event::Note(object.relative_to(&world.workspace.root).to_string()));
        }
        outputs.publish(&[(folder.into(), Some(gatherer.finish()))])?;
    }
    Ok(())
}

fn check_that_all_are_compiled(
    session: &Session<'_>,
    files: &[ViewPath],
    compiles: &[Compiles],
) -> Result<(), Problem> {
    for (typed, file) in session.options.files.iter().zip(files) {
        let has_the_file = |project: &Compiles| project.commands.borrow().iter().any(|command| command.source == *file);
        if !compiles.iter().any(has_the_file) {
            let message = format!("no project of {} compiles {}", session.patterns.join(" "), typed.display());
            return Err(Problem::input(message)
                .hint("name a source, and not a header; `forge query --reads FILE` says who reads one"));
        }
    }
    Ok(())
}
