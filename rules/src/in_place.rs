//! `forge run` for a CMake program. It may have its source and build folders compiled in, so it runs where it was built.

use std::collections::btree_map::Entry as MapEntry;

use bstr::{BString, ByteSlice};
use forge_cache::{Entry, Tree};
use forge_engine::{ActionView, GraphContext, Kind, Problem, Program, RunError, View, ViewPath};

use crate::analysis::InPlace;
use crate::ninja::Project;

/// The endings of what only the build itself reads. Such files are most of a build folder.
const INTERMEDIATE: [&str; 4] = [".o", ".o.d", ".gch", ".pch"];

/// Moves `program` to its place in the build folder. Gives what is to be in `folder`, which it will see as `/forge`.
pub(crate) fn move_to_its_place(
    program: &mut Program,
    place: &InPlace,
    project: &Project,
    folder: BString,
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
    program.forge_folder = Some(folder);
    for (name, value) in &project.run_variables {
        match program.toolchain.environment.entry(name.clone()) {
            // `forge run` then extends the value in the user's shell.
            MapEntry::Vacant(variable) => _ = variable.insert(value.clone()),
            MapEntry::Occupied(_) => program.toolchain.set_variable(name, value),
        }
    }
    let mut tree = surroundings(&view)?;
    context.world.store.fetch_lazy_blobs(&mut tree)?;
    Ok(Some(tree))
}

/// All that the view has under `/forge`, with an empty folder on which the checkout is mounted.
fn surroundings(view: &ActionView) -> Result<Tree, Problem> {
    let mut tree = Tree::default();
    tree.insert(b"src", Entry::FOLDER);
    let mut folders = vec![ViewPath::forge()];
    while let Some(folder) = folders.pop() {
        for (name, kind) in view.list(&folder)? {
            let path = folder.join(name);
            if path == ViewPath::sources() || (kind == Kind::File && is_intermediate(&path)) {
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
    Ok(tree)
}

fn is_intermediate(path: &ViewPath) -> bool {
    let path = path.as_bytes();
    let is_of_a_compile = path.contains_str("/CMakeFiles/") && INTERMEDIATE.iter().any(|end| path.ends_with_str(end));
    is_of_a_compile || path.ends_with(b".a")
}
