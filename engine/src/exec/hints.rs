//! Says what a failed action may have missed in its sandbox.

use std::collections::BTreeSet;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_sandbox::{Exit, ViewPath};

use crate::model::{Action, Sources};
use crate::view::{Disk, Seen, World};

/// How many undeclared sources one hint names at most.
const MAX_NAMED_SOURCES: usize = 5;

const COMMAND_NOT_FOUND: Exit = Exit::Status(127);

/// Parts of the messages that glibc, curl and git print when there is no network.
const SIGNS_OF_NO_NETWORK: [&str; 5] = [
    "not resolve host",
    "n't resolve host",
    "failure in name resolution",
    "Name or service not known",
    "Network is unreachable",
];

/// What a failed test prints if it has tried to act as another user, or has expected a refusal of that.
const SIGNS_OF_OTHER_USERS: [&str; 4] = ["EPERM", "chown", "setuid", "setgid"];

/// The hints for a failed action. `absent` are the paths under `/forge` that the action looked for in vain.
pub(crate) fn for_failure(
    action: &Action,
    world: &World,
    absent: &[ViewPath],
    output: &[u8],
    exit: Option<Exit>,
) -> Vec<String> {
    let output_contains = |text: &str| output.contains_str(text);
    let mut hints = Vec::new();
    for (text, hint) in action.failure_hints.iter() {
        if output_contains(text) {
            hints.push(hint.clone());
        }
    }
    if let Some(hint) = for_undeclared_sources(action, world, absent, output) {
        hints.push(hint);
    }
    if !action.network && SIGNS_OF_NO_NETWORK.into_iter().any(output_contains) {
        hints.push(
            "an action has no network: pin what it downloads as a source, or add the tag `requires-network`".into(),
        );
    }
    if action.has_test_runner() && !action.is_unconfined && SIGNS_OF_OTHER_USERS.into_iter().any(output_contains) {
        hints.push(
            "the sandbox has one user, so `setuid` and `chown` to any other fail with EINVAL: if the test needs other \
             users, add the tag `no-sandbox` and pass `--allow-no-sandbox`"
                .into(),
        );
    }
    if output_contains("not a git repository") && world.workspace.root.join(".git").as_path().exists() {
        if matches!(action.sources, Sources::Only(_)) {
            hints.push(
                "it sees only its declared sources, and so no repository: `stamp = True` gives it the commit".into(),
            );
        } else if !action.sees_git {
            hints.push("`git = False` hides the repository from it".into());
        }
    }
    if output_contains("Too many open files") {
        hints.push("an action's resource limits are fixed: raise this one with `limits = {\"open_files\": N}`".into());
    }
    if exit == Some(COMMAND_NOT_FOUND) {
        hints.push(for_missing_command(action).into());
    }
    hints
}

fn for_missing_command(action: &Action) -> &'static str {
    match action.toolchain.get().root {
        Some(_) => "an action finds only the tools of its toolchain: add the package that holds this one",
        None => {
            "an action finds only tools under /usr and /opt, and does not get your PATH: set PATH in `env`, and \
             name any other folder in a `host_toolchain`"
        }
    }
}

/// Names the files that the action looked for and that are in the workspace, but not among its declared sources.
fn for_undeclared_sources(action: &Action, world: &World, absent: &[ViewPath], output: &[u8]) -> Option<String> {
    let Sources::Only(_) = action.sources else { return None };
    let disk = world.disk();
    let sources = ViewPath::sources();
    let mut undeclared = BTreeSet::new();
    for path in absent {
        let Some(seen) = find_in_workspace(world, &disk, &sources, path) else { continue };
        let mut files = Vec::new();
        if seen.signature.is_folder() {
            // The kernel gives up at a missing folder, so the file's name is only in the action's arguments or output.
            files = paths_mentioned_under(path, action, output);
            files.retain(|file| find_in_workspace(world, &disk, &sources, file).is_some());
        }
        if files.is_empty() {
            files.push(path.clone());
        }
        for file in files {
            undeclared.insert(format!("`{}`", file.relative_to(&sources)));
        }
    }
    if undeclared.is_empty() {
        return None;
    }
    let named: Vec<_> = undeclared.into_iter().take(MAX_NAMED_SOURCES).collect();
    Some(format!("it looked for {}, which it cannot see: add that to `srcs`", named.join(", ")))
}

/// What `path` would lead to if the action saw the whole workspace at `sources`.
fn find_in_workspace(world: &World, disk: &Disk, sources: &ViewPath, path: &ViewPath) -> Option<Arc<Seen>> {
    let real = world.workspace.root.join(path.under(sources)?);
    let seen = disk.resolve(&real).ok()??;
    if world.workspace.excludes(&real) { None } else { Some(seen) }
}

/// The paths under `folder` that the action's arguments and output mention: each word with the folder's name and a
/// slash in it gives one.
fn paths_mentioned_under(folder: &ViewPath, action: &Action, output: &[u8]) -> Vec<ViewPath> {
    let prefix = [folder.name().as_bytes(), b"/"].concat();
    let is_separator = |character: char| character.is_whitespace() || "'\"`:;,()<>|‘’".contains(character);
    let texts = action.arguments.iter().map(|argument| argument.as_slice()).chain([output]);
    let mut paths = Vec::new();
    for text in texts {
        for word in text.fields_with(is_separator) {
            if let Some(start) = word.find(&prefix) {
                paths.push(folder.join(&word[start + prefix.len()..]));
            }
        }
    }
    paths
}
