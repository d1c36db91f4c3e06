//! Names the sources that a failed action looked for and had not declared.

use std::collections::BTreeSet;

use bstr::ByteSlice;
use forge_sandbox::ViewPath;

use crate::{Action, Sources, World};

const MOST_NAMED: usize = 5;

pub(crate) fn hint(action: &Action, world: &World, absent: &[ViewPath], output: &[u8]) -> Option<String> {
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
