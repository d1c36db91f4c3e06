//! Says what a failed action may have missed in its sandbox.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use forge_sandbox::{Exit, ViewPath};

use crate::{Action, Sources, World};

const MOST_NAMED: usize = 5;

const COMMAND_NOT_FOUND: Exit = Exit::Status(127);

/// What glibc, curl, git and CMake say.
const SIGNS_OF_NO_NETWORK: [&str; 5] = [
    "not resolve host",
    "n't resolve host",
    "failure in name resolution",
    "Name or service not known",
    "Network is unreachable",
];

/// `absent` are the paths under `/forge` that it looked for in vain.
pub(crate) fn for_failure(
    action: &Action,
    world: &World,
    absent: &[ViewPath],
    output: &[u8],
    exit: Option<Exit>,
) -> Vec<String> {
    let says = |text: &str| output.contains_str(text);
    let own = action.failure_hints.iter().filter(|(text, _)| says(text)).map(|(_, hint)| hint.clone());
    let mut hints: Vec<_> = own.chain(undeclared(action, world, absent, output)).collect();
    if !action.network && SIGNS_OF_NO_NETWORK.into_iter().any(says) {
        hints.push(
            "an action has no network: pin what it downloads as a source, or add the tag `requires-network`".into(),
        );
    }
    if says("not a git repository") || absent.iter().any(|path| path.name() == ".git") {
        hints.push("it looked for `.git`, which no action sees: pass the version in `defines` or `env`".into());
    }
    if says("Too many open files") {
        hints.push("an action's resource limits are fixed: raise this one with `limits = {\"open_files\": N}`".into());
    }
    if exit == Some(COMMAND_NOT_FOUND) {
        hints.push(String::from(match action.toolchain.get().root {
            Some(_) => "an action finds only the tools of its toolchain: add the package that holds this one",
            None => {
                "an action finds only tools under /usr and /opt, and does not get your PATH: set PATH in `env`, and \
                 name any other folder in a `host_toolchain`"
            }
        }));
    }
    hints
}

fn undeclared(action: &Action, world: &World, absent: &[ViewPath], output: &[u8]) -> Option<String> {
    let Sources::Only(_) = action.sources else { return None };
    let (disk, sources) = (world.disk(), ViewPath::sources());
    let in_workspace = |path: &ViewPath| {
        let real = world.workspace.root.join(path.under(&sources)?);
        disk.resolve(&real).ok().flatten().filter(|_| !world.workspace.excludes(&real))
    };
    let mut missed = BTreeSet::new();
    for path in absent {
        let Some(seen) = in_workspace(path) else { continue };
        let mut files = Vec::new();
        if seen.signature.is_folder() {
            // The kernel gives up at a missing folder, so the file's name is only in what the action said.
            let start = [path.name().as_bytes(), b"/"].concat();
            let texts = action.arguments.iter().map(|argument| argument.as_slice()).chain([output]);
            let words = texts.flat_map(|text| text.fields_with(|c| c.is_whitespace() || "'\"`:;,()<>|‘’".contains(c)));
            let named = words.filter_map(|word| Some(path.join(&word[word.find(&start)? + start.len()..])));
            files.extend(named.filter(|file| in_workspace(file).is_some()));
        }
        if files.is_empty() {
            files.push(path.clone());
        }
        missed.extend(files.iter().map(|file| format!("`{}`", file.relative_to(&sources))));
    }
    let named: Vec<_> = missed.into_iter().take(MOST_NAMED).collect();
    (!named.is_empty()).then(|| format!("it looked for {}, which it cannot see: add that to `srcs`", named.join(", ")))
}
