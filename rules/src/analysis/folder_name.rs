//! Shows a project the name of its checkout, if it takes a name from that, as in `project(${folder})`.
//!
//! The checkout is at `/forge/src` whatever it is called, so that clones share results. Such a project is configured
//! through a link that has the real name. Only the top `CMakeLists.txt` is known before configure. If another file takes
//! the name, the build stores a lesson and starts again.

use std::collections::BTreeSet;
use std::sync::LazyLock;

use bstr::{BString, ByteSlice};
use forge_cache::{Entry, Key};
use forge_engine::{
    Blame, Dependency, Expanded, GraphContext, Knowledge, Layer, NodeId, Problem, Sources, ViewPath, Work, World,
};
use regex::bytes::{Regex, RegexBuilder};
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::none::NoneType;

use super::expanders::step;
use super::values::{FileValue, NinjaValue, StepValue};
use super::{Registry, analysing};
use crate::lessons;

const LISTS: &str = "CMakeLists.txt";

/// The ways in which CMake code takes the last name of a folder. The only group of each is the variable with that folder.
const WAYS_TO_TAKE_THE_NAME: [&str; 4] = [
    r#"get_filename_component\s*\(\s*\S+\s+"?\$\{(\w+)\}/?"?\s+NAME"#,
    r"cmake_path\s*\(\s*GET\s+(\w+)\s+(?:FILENAME|STEM)",
    r#"string\s*\(\s*REGEX\s+\w+\s+"[^"]*(?:\.[*+]\)?/|\[\^/\])[^"]*".*\$\{(\w+)\}"?\s*\)"#,
    r#"basename\s+"?\$\{(\w+)\}"?[\s)]"#,
];

/// Sets the variable `copy` to the folder in `original`, or with `up` or `how` to one above that.
const COPY: &str = r#"(?x) (?:set|get_filename_component) \s*\(\s* (?<copy>\w+) \s+ "?\$\{(?<original>\w+)\} (?<up>/\.\.)* /?"?
    \s* (?: \) | CACHE | PARENT_SCOPE | ABSOLUTE | REALPATH | (?<how>DIRECTORY|PATH) )"#;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// The path by which CMake is to know the project in `folder`, and the steps that make it.
    fn _cmake_source_path(folder: &FileValue, eval: &mut Evaluator) -> anyhow::Result<(String, Vec<StepValue>)> {
        let context = analysing(eval)?;
        let world = &context.manifests.world;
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
        if ViewPath::new(source_path) == ViewPath::sources() {
            let context = analysing(eval)?;
            let is_shareable = context.template.borrow().shareable;
            let Registry { graph, projects, .. } = &mut *context.registry.borrow_mut();
            let configure = NodeId::from(configure.0);
            let check = Work::expand(move |context, _| check(context, configure, is_shareable));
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

fn check(context: &GraphContext<'_>, configure: NodeId, is_shareable: bool) -> Result<Expanded, Problem> {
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
    let Some(file) = file_that_takes_the_name(&files) else { return Ok(Expanded::Then(Work::Join)) };
    let lesson = key_of_lesson(&top_file(context.world)?);
    lessons::save(&context.world.store, lesson, &BTreeSet::from([file]), is_shareable)?;
    Err(Problem::new(Blame::Misordered, format!("{file} takes the name of the checkout's folder")))
}

/// The first of the `files`, which come with their text, that may take the name of the top folder.
fn file_that_takes_the_name(files: &[(ViewPath, Vec<u8>)]) -> Option<&ViewPath> {
    fn compile(pattern: &str) -> Regex {
        RegexBuilder::new(pattern).unicode(false).case_insensitive(true).build().expect("the patterns are valid")
    }
    static TAKING: LazyLock<Regex> = LazyLock::new(|| compile(&WAYS_TO_TAKE_THE_NAME.join("|")));
    static COPYING: LazyLock<Regex> = LazyLock::new(|| compile(COPY));

    let mut takings = Vec::new();
    for (file, text) in files {
        for taking in TAKING.captures_iter(text) {
            takings.extend(taking.iter().skip(1).flatten().map(|variable| (file, variable.as_bytes())));
        }
    }
    if takings.is_empty() {
        return None;
    }

    // A copy may be made of a copy, in any file.
    let mut copies = BTreeSet::<BString>::new();
    loop {
        let known = copies.len();
        for (file, text) in files {
            for copying in COPYING.captures_iter(text) {
                let original = &copying["original"];
                let goes_up = copying.name("up").is_some() || copying.name("how").is_some();
                let may_be_the_top = if goes_up {
                    original.starts_with(b"CMAKE_CURRENT_")
                } else {
                    copies.contains(original.as_bstr()) || may_hold_the_top_folder(original, file)
                };
                if may_be_the_top {
                    copies.insert(copying["copy"].into());
                }
            }
        }
        if copies.len() == known {
            break;
        }
    }
    let is_of_the_top =
        |file, variable: &[u8]| copies.contains(variable.as_bstr()) || may_hold_the_top_folder(variable, file);
    takings.into_iter().find(|(file, variable)| is_of_the_top(file, variable)).map(|(file, _)| file)
}

/// Whether a `variable` that CMake itself sets may be the top folder in `file`.
fn may_hold_the_top_folder(variable: &[u8], file: &ViewPath) -> bool {
    let is_at_the_top = file.parent() == Some(ViewPath::sources());
    match variable {
        b"CMAKE_CURRENT_LIST_DIR" => is_at_the_top,
        // An included file runs in the folder of the one that includes it.
        b"CMAKE_CURRENT_SOURCE_DIR" => is_at_the_top || file.name() != LISTS,
        _ => variable == b"CMAKE_HOME_DIRECTORY" || variable.ends_with(b"_SOURCE_DIR"),
    }
}
