//! Takes out of a footprint the sizes and times that a [`ScriptRunner`] has seen and had no use for.
//!
//! CMake calls `stat` on each file that a recursive glob passes, only to learn whether it is a folder. `file(SIZE)` makes
//! the same call. So the scripts that it has read decide: if none of them asks for a size or a time, none was used.

use std::io::{self, Read};

use forge_sandbox::{Ask, Error, Item, View, ViewPath};
use regex::bytes::Regex;
use rustc_hash::FxHashMap;

use super::Execution;
use crate::model::{Action, ScriptRunner};
use crate::view::ActionView;

/// In bytes. A toolchain's larger files are programs and libraries.
const LARGEST_SCRIPT_OF_A_TOOLCHAIN: u64 = 512 << 10;
/// In bytes. So much of a file tells whether it is data, such as an unpacked database.
const START_OF_A_FILE: u64 = 4096;

pub(super) fn narrow(execution: &mut Execution, action: &Action, view: &ActionView) -> Result<(), Error> {
    let Some(runner) = action.conventions.script_runner else { return Ok(()) };
    let is_the_runner = action.arguments.first().is_some_and(|program| ViewPath::new(program).name() == runner.program);
    let mut files = std::mem::take(&mut execution.own_stats);
    // No sandbox sees a read of an empty file, so its size stands for its content.
    files.retain(|file| matches!(view.look_up(file), Ok(Some(Item::File { size: 1.., .. }))));
    if !is_the_runner || files.is_empty() {
        return Ok(());
    }
    let asks_for_sizes = Regex::new(runner.asks_for_sizes).map_err(io::Error::other)?;
    let copies = Regex::new(runner.copies).map_err(io::Error::other)?;
    let unpacks = Regex::new(runner.unpacks).map_err(io::Error::other)?;
    let removes = Regex::new(runner.removes).map_err(io::Error::other)?;
    let mut may_skip_a_copy = false;
    let mut may_use_sizes = false;
    let mut may_unpack = false;
    let mut may_remove = false;
    for_each_script(execution, runner, view, |text| {
        may_use_sizes |= asks_for_sizes.is_match(text);
        may_skip_a_copy |= copies.is_match(text);
        may_unpack |= unpacks.is_match(text);
        may_remove |= removes.is_match(text);
    })?;
    // A script that is unpacked, run and removed leaves no text to search.
    if may_use_sizes || (may_unpack && may_remove) {
        return Ok(());
    }
    if may_skip_a_copy {
        let counts = count_names(execution);
        files.retain(|file| counts.get(&file.name().to_vec()) == Some(&1));
    }
    for file in files {
        execution.footprint.insert(file, Ask::Kind);
    }
    Ok(())
}

/// Calls `visit` with the text of each file that the run may have taken for a script, among those that it read or wrote.
fn for_each_script(
    execution: &Execution,
    runner: &ScriptRunner,
    view: &ActionView,
    mut visit: impl FnMut(&[u8]),
) -> Result<(), Error> {
    let own_scripts = Regex::new(runner.own_scripts).map_err(io::Error::other)?;
    let start_of_a_script = Regex::new(runner.start_of_a_script).map_err(io::Error::other)?;
    for (path, _) in execution.footprint.iter().filter(|(_, ask)| **ask == Ask::Content) {
        let Ok(Some(Item::File { size, .. })) = view.look_up(path) else { continue };
        let is_a_tool_or_its_own = size > LARGEST_SCRIPT_OF_A_TOOLCHAIN || own_scripts.is_match(path.as_bytes());
        if path.under_forge().is_some() || !is_a_tool_or_its_own {
            visit(&view.read(path)?.unwrap_or_default());
        }
    }
    // No sandbox sees a command read its own files, such as those of an archive that it has unpacked.
    for (path, entry) in execution.layer.written.iter() {
        let Some(blob) = entry.blob().filter(|_| !own_scripts.is_match(path)) else { continue };
        let mut start = Vec::new();
        view.world.store.open_blob(blob)?.take(START_OF_A_FILE).read_to_end(&mut start)?;
        // A script may have a NUL in a comment.
        if !start.contains(&0) || start_of_a_script.is_match(&start) {
            visit(&view.world.store.read_blob(blob)?);
        }
    }
    Ok(())
}

/// How many of the files that the run has examined or written have each name.
fn count_names(execution: &Execution) -> FxHashMap<Vec<u8>, usize> {
    let examined = execution.footprint.iter().filter(|(_, ask)| **ask >= Ask::Size).map(|(path, _)| path.clone());
    let written = execution.layer.written.iter().map(|(path, _)| ViewPath::forge().join(path));
    let mut counts = FxHashMap::default();
    for path in examined.chain(written) {
        *counts.entry(path.name().to_vec()).or_default() += 1;
    }
    counts
}
