//! `--file`: one source's object, and nothing that follows from it.

use std::sync::Arc;

use forge_engine::{Event, Expansion, Gatherer, OutputFolder, Problem, ViewPath, World};
use forge_rules::Plan;

use crate::report::Report;
use crate::session::{Goal, Session};

/// The folder of a project under one of forge's own in `forge-out`.
pub fn folder_in(own: &str, project: &str) -> String {
    format!("{own}/{}", project.replace(':', "/").trim_start_matches('/'))
}

pub fn compile_alone(
    session: &Session<'_>,
    plan: &mut Plan,
    world: &Arc<World>,
    outputs: &mut OutputFolder,
    report: &mut Report,
) -> Result<(), Problem> {
    let Session { settings, options, .. } = session;
    // Exit status 0 from any other command would say that its tests had passed, or its program run.
    if session.goal != Goal::Build {
        return Err(Problem::input("`--file` only compiles, and runs nothing").hint("use it with `forge build`"));
    }
    let files = Vec::from_iter(options.files.iter().map(|file| settings.path_in_view(file)));
    let all =
        Vec::from_iter(plan.projects.iter().map(|project| project.compiles(&mut plan.graph, Some(files.clone()))));
    if !session.reach(&mut plan.graph, world, &Vec::from_iter(all.iter().map(|it| it.node)), report)? {
        return Ok(());
    }
    let is_compiled = |file: &ViewPath| all.iter().any(|it| it.commands.borrow().iter().any(|it| it.source == *file));
    if let Some((typed, _)) = options.files.iter().zip(&files).find(|(_, file)| !is_compiled(file)) {
        return Err(Problem::input(format!(
            "no project of {} compiles {}",
            session.patterns.join(" "),
            typed.display()
        ))
        .hint("name a source, and not a header; `forge query --reads FILE` says who reads one"));
    }
    let context = Expansion { graph: &mut plan.graph, world, events: &mut |_| {} };
    for (project, compiles) in plan.projects.iter().zip(&all) {
        let (view, folder) = (project.view_after(&context, compiles.node), folder_in(".objects", project.label()));
        let mut gatherer = Gatherer::new(&view, ViewPath::build());
        for command in compiles.commands.borrow().iter() {
            gatherer.add(&command.object)?;
            report.take(Event::Note(
                world
                    .workspace
                    .outputs
                    .join(&folder)
                    .join(gatherer.place_of(&command.object))
                    .relative_to(&world.workspace.root)
                    .to_string(),
            ));
        }
        outputs.publish(&[(folder.into(), Some(gatherer.finish()))])?;
    }
    Ok(())
}
