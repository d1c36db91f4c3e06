//! Shows a project the name of its checkout, if it takes a name from that, as in `project(${folder})`.
//!
//! The checkout is at `/forge/src` whatever it is called, so that clones share results. Such a project is configured
//! through a link that has the real name. Only the top `CMakeLists.txt` is known before configure. If another file takes
//! the name, the build stores a lesson and starts again.

mod search;

use std::collections::BTreeSet;

use bstr::ByteSlice;
use forge_cache::{Entry, Key};
use forge_engine::{
    Blame, Dependency, Expanded, GraphContext, Knowledge, Layer, NodeId, Problem, Sources, ViewPath, Work, World,
};
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::none::NoneType;

use self::search::{LISTS, file_that_takes_the_name, file_that_takes_the_resolved_name};
use super::expanders::step;
use super::values::{FileValue, NinjaValue, StepValue};
use super::{Registry, analysing};
use crate::lessons;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// The path by which CMake is to know the project in `folder`, and the steps that make it.
    fn _cmake_source_path(folder: &FileValue, eval: &mut Evaluator) -> anyhow::Result<(String, Vec<StepValue>)> {
        let context = analysing(eval)?;
        let world = context.world;
        if ViewPath::new(&folder.path) != ViewPath::sources() || !is_known_to_take_its_name(world)? {
            return Ok((folder.path.clone(), Vec::new()));
        }
        let link = ViewPath::named_sources(world.workspace.root.name());
        let mut layer = Layer::default();
        layer.insert(&link, Entry::Link(ViewPath::sources().as_bytes().into()));
        let make_link = Work::expand(|_, _| Ok(Expanded::Layer { name: "the checkout's name".into(), layer }));
        let node = context.registry.borrow_mut().graph.add(make_link);
        Ok((link.to_string(), vec![step(node)]))
    }

    /// Makes the project wait for a check that `configure`, which was given `source_path`, has not missed the name.
    fn _check_source_path(
        ninja: &NinjaValue,
        configure: &StepValue,
        source_path: &str,
        eval: &mut Evaluator,
    ) -> anyhow::Result<NoneType> {
        let source_path = ViewPath::new(source_path);
        let is_named = source_path != ViewPath::sources();
        if source_path.without_checkout_name() == ViewPath::sources() {
            let context = analysing(eval)?;
            let is_shareable = context.template.borrow().shareable;
            let Registry { graph, projects, .. } = &mut *context.registry.borrow_mut();
            let configure = NodeId::from(configure.0);
            let check = Work::expand(move |context, _| check(context, configure, is_named, is_shareable));
            let check = graph.add_with(check, Dependency::OrderOnly, [configure]);
            graph.depend(projects[ninja.0 as usize].node, Dependency::OrderOnly, check);
        }
        Ok(NoneType)
    }
}

/// The text of the top `CMakeLists.txt`, which is empty if there is none.
fn top_file(world: &World) -> forge_cache::Result<Vec<u8>> {
    let disk = world.disk();
    match disk.resolve(&world.workspace.root.join(LISTS))? {
        Some(lists) if lists.signature.is_file() => disk.read(&lists),
        _ => Ok(Vec::new()),
    }
}

/// The key covers the top file, so that a project which stops taking its name does not keep the lesson for ever.
fn key_of_lesson(top_file: &[u8]) -> Key {
    Key::of(&("files that take the checkout's name", top_file.as_bstr()))
}

fn is_known_to_take_its_name(world: &World) -> Result<bool, Problem> {
    let text = top_file(world)?;
    let lesson = key_of_lesson(&text);
    Ok(file_that_takes_the_name(&[(ViewPath::sources().join(LISTS), text)]).is_some()
        || !lessons::load::<ViewPath>(&world.store, &lesson)?.is_empty())
}

fn check(
    context: &GraphContext<'_>,
    configure: NodeId,
    is_named: bool,
    is_shareable: bool,
) -> Result<Expanded, Problem> {
    let view = context.view_after(Some(configure), Sources::Workspace);
    let mut files = Vec::new();
    for (path, knowledge) in context.questions_of(configure) {
        let is_code = path.name() == LISTS || path.name().ends_with(b".cmake");
        if is_code
            && knowledge == Knowledge::Content
            && let Some(text) = view.read(path)?
        {
            files.push((path.clone(), text));
        }
    }
    if let Some(file) =
        file_that_takes_the_resolved_name(&files).filter(|_| context.world.workspace.root.name() != "src")
    {
        let message = format!("{file} takes the name of the checkout's real path, where forge can only show `src`");
        return Err(
            Problem::input(message).hint("resolve no links there: use `get_filename_component` with `ABSOLUTE`")
        );
    }
    let Some(file) = file_that_takes_the_name(&files).filter(|_| !is_named) else {
        return Ok(Expanded::Then(Work::Join));
    };
    let lesson = key_of_lesson(&top_file(context.world)?);
    lessons::save(&context.world.store, lesson, &BTreeSet::from([file]), is_shareable)?;
    Err(Problem::new(Blame::Lesson, format!("{file} takes the name of the checkout's folder")))
}
