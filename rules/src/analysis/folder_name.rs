//! Shows a project the name of its checkout, if it takes a name from that, as in `project(${folder})`.
//!
//! The checkout is at `/forge/src` whatever it is called, so that clones share results. Such a project is configured
//! through a link that has the real name.

use std::sync::LazyLock;

use forge_cache::Entry;
use forge_engine::{Expanded, Layer, ViewPath, Work, World};
use regex::bytes::{Regex, RegexBuilder};
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;

use super::analysing;
use super::expanders::step;
use super::values::{FileValue, StepValue};

/// The ways in which a `CMakeLists.txt` takes the last name of its folder. `FOLDER` is a variable that holds the folder.
const WAYS_TO_TAKE_THE_NAME: [&str; 4] = [
    r#"get_filename_component\s*\(\s*\S+\s+"?\$\{FOLDER\}/?"?\s+NAME"#,
    r"cmake_path\s*\(\s*GET\s+FOLDER\s+(FILENAME|STEM)",
    r#"string\s*\(\s*REGEX\s+\w+\s+"[^"]*(\.[*+]\)?/|\[\^/\])[^"]*".*\$\{FOLDER\}"?\s*\)"#,
    r#"basename\s+"?\$\{FOLDER\}"?[\s)]"#,
];

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// The path by which CMake is to know the project in `folder`, and the steps that make it.
    fn _cmake_source_path(folder: &FileValue, eval: &mut Evaluator) -> anyhow::Result<(String, Vec<StepValue>)> {
        let context = analysing(eval)?;
        let world = &context.manifests.world;
        if ViewPath::new(&folder.path) != ViewPath::sources() || !takes_its_name(world)? {
            return Ok((folder.path.clone(), Vec::new()));
        }
        let link = ViewPath::named_sources(world.workspace.root.name());
        let mut layer = Layer::default();
        layer.insert(&link, Entry::Link(ViewPath::sources().as_bytes().into()));
        let make_link = Work::expand(|_, _| Ok(Expanded::Layer { name: "the checkout's name".into(), layer }));
        let node = context.registry.borrow_mut().graph.add(make_link);
        Ok((link.to_string(), vec![step(node)]))
    }
}

fn takes_its_name(world: &World) -> forge_cache::Result<bool> {
    static PATTERN: LazyLock<Regex> = LazyLock::new(|| {
        let pattern = WAYS_TO_TAKE_THE_NAME.join("|").replace("FOLDER", r"\w+_(SOURCE|LIST)_DIR");
        RegexBuilder::new(&pattern).unicode(false).case_insensitive(true).build().expect("the patterns are valid")
    });
    let disk = world.disk();
    match disk.resolve(&world.workspace.root.join("CMakeLists.txt"))? {
        Some(lists) if lists.signature.is_file() => Ok(PATTERN.is_match(&disk.read(&lists)?)),
        _ => Ok(false),
    }
}
