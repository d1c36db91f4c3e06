//! Gives `/forge` to what runs outside the sandbox and has its paths built in: a CMake program, and `cmake --install`.

use std::collections::btree_map::Entry as MapEntry;

use bstr::{BString, ByteSlice};
use forge_cache::{Entry, Tree};
use forge_engine::{ActionView, GraphContext, Kind, Problem, Program, RunError, View, ViewPath};

use crate::Label;
use crate::analysis::{InPlace, Install};
use crate::ninja::Project;

/// The endings of what only the build itself reads. Such files are most of a build folder.
const INTERMEDIATE: [&str; 4] = [".o", ".o.d", ".gch", ".pch"];

/// The folder of `forge-out` that is a target's `/forge`.
pub(crate) fn folder_of(label: &Label) -> BString {
    format!(".run/{}", label.path()).into()
}

/// Moves `program` to its place in the build folder. Gives what is to be in `folder`, which it will see as `/forge`.
pub(crate) fn move_to_its_place(
    program: &mut Program,
    place: &InPlace,
    project: &Project,
    folder: &[u8],
    context: &GraphContext<'_>,
) -> Result<Option<Tree>, Problem> {
    let view = project.view_after(context, place.node);
    let Some(path) = view.resolve(&place.link)? else { return Ok(None) };
    // The link leads to the build folder if only the target's `outs` name the program.
    let is_undeclared = path == ViewPath::build();
    let would_hide_the_checkout = context.world.workspace.root.under("/forge").is_some();
    if is_undeclared || would_hide_the_checkout {
        return Ok(None);
    }
    program.path = path.as_bytes().into();
    program.forge_folder = Some(context.world.workspace.outputs.join(folder).as_bytes().into());
    for (name, value) in &project.run_variables {
        match program.toolchain.environment.entry(name.clone()) {
            // `forge run` then extends the value in the user's shell.
            MapEntry::Vacant(variable) => _ = variable.insert(value.clone()),
            MapEntry::Occupied(_) => program.toolchain.set_variable(name, value),
        }
    }
    Ok(Some(surroundings(&view, is_intermediate)?))
}

/// The project's own CMake, with all that it needs in order to install the project.
pub struct Installer {
    pub cmake: Program,
    /// The folder of `forge-out` that is its `/forge`, and what is to be in it.
    pub folder: BString,
    pub files: Tree,
    /// The prefix that configure knew.
    pub own_prefix: BString,
}

impl Installer {
    pub(crate) fn new(
        install: &Install,
        project: &Project,
        folder: BString,
        context: &GraphContext<'_>,
    ) -> Result<Self, Problem> {
        let view = project.view_after(context, install.node);
        let hint = "`forge build` puts its install tree in forge-out, from where you can copy it";
        if view.is_in_a_layer(&ViewPath::sources()) {
            return Err(
                Problem::input("its build writes among the sources, and the checkout lacks those files").hint(hint)
            );
        }
        let files = surroundings(&view, |_| false)?;
        for (path, _) in files.iter().filter(|(path, _)| path.ends_with(b"/cmake_install.cmake")) {
            let script = view.read(&ViewPath::forge().join(path))?.unwrap_or_default();
            if script.lines().any(|line| line.contains_str("NEW_RPATH") && line.contains_str("/forge/")) {
                return Err(Problem::input("its installed programs would look for their libraries under /forge")
                    .hint("turn CMAKE_INSTALL_RPATH_USE_LINK_PATH off, and set CMAKE_INSTALL_RPATH"));
            }
        }
        let cache = view.read(&ViewPath::build().join("CMakeCache.txt"))?.unwrap_or_default();
        let value_of = |name: &str| {
            let line = cache.lines().find(|line| line.starts_with(format!("{name}:").as_bytes()));
            BString::from(line.and_then(|line| line.split_once_str("=")).map_or(&[][..], |(_, value)| value))
        };
        let cmake = Program {
            path: value_of("CMAKE_COMMAND"),
            toolchain: (*project.toolchain()).clone(),
            forge_folder: Some(context.world.workspace.outputs.join(&folder).as_bytes().into()),
            effect: None,
        };
        Ok(Self { cmake, folder, files, own_prefix: value_of("CMAKE_INSTALL_PREFIX") })
    }
}

/// All that the view has under `/forge`, with an empty folder on which the checkout is mounted.
fn surroundings(view: &ActionView, is_left_out: fn(&ViewPath) -> bool) -> Result<Tree, Problem> {
    let mut tree = Tree::default();
    tree.insert(b"src", Entry::FOLDER);
    let mut folders = vec![ViewPath::forge()];
    while let Some(folder) = folders.pop() {
        for (name, kind) in view.list(&folder)? {
            let path = folder.join(name);
            if path == ViewPath::sources() || (kind == Kind::File && is_left_out(&path)) {
                continue;
            }
            match view.entry(&path) {
                Ok(Some(entry)) => tree.insert(path.under_forge().unwrap_or_default(), entry),
                // No test could read a file with two unordered writers either.
                Ok(None) | Err(RunError::Ambiguous { .. }) => continue,
                Err(error) => return Err(error.into()),
            }
            if kind == Kind::Folder {
                folders.push(path);
            }
        }
    }
    view.world().store.fetch_lazy_blobs(&mut tree)?;
    Ok(tree)
}

fn is_intermediate(path: &ViewPath) -> bool {
    let is_a_static_library = path.name().starts_with(b"lib") && path.name().ends_with(b".a");
    let path = path.as_bytes();
    let is_of_a_compile = path.contains_str("/CMakeFiles/") && INTERMEDIATE.iter().any(|end| path.ends_with_str(end));
    is_of_a_compile || is_a_static_library
}
