//! Keeps the [secrets](Action::secrets) of an action out of all that is stored or reported of its run.

use std::collections::BTreeMap;
use std::io::Write;

use bstr::BString;
use forge_cache::{Entry, Store, Tree};
use forge_sandbox::{Ask, Error, Layer, Secrets, View, ViewPath};

use super::Execution;
use crate::model::Action;
use crate::view::ActionView;

/// Masks all of an execution but its layer, which later actions need as it is. Its output was masked as it came.
pub(super) fn mask_execution(execution: &mut Execution, action: &Action, view: &ActionView) -> Result<(), Error> {
    let secrets = &action.secrets;
    if secrets.is_empty() {
        return Ok(());
    }
    for case in &mut execution.cases {
        case.mask(secrets);
    }
    execution.failure_reason = execution.failure_reason.as_deref().map(|text| secrets.mask_text(text));
    // A masked filter would select nothing.
    execution.filter.take_if(|filter| secrets.mask_name(filter) != *filter);
    execution.test_outputs = masked_copy(&execution.test_outputs, secrets, &view.world.store)?;
    hide_in_footprint(&mut execution.footprint, secrets, view)
}

fn masked_copy(files: &Tree, secrets: &Secrets, store: &Store) -> Result<Tree, Error> {
    let mut copy = Tree::default();
    for (path, entry) in files.iter() {
        let masked = match entry {
            Entry::File { digest, mode } if store.is_private(digest) => {
                let mut file = store.temporary_file()?;
                secrets.copy_masked(store.open_blob(digest)?, &mut file)?;
                file.flush()?;
                Entry::File { digest: store.add_file(file.path())?, mode: *mode }
            }
            Entry::Link(target) => Entry::Link(secrets.mask(target).into()),
            other => other.clone(),
        };
        copy.insert(&secrets.mask(path), masked);
    }
    Ok(copy)
}

/// The paths in `layer`, from `/forge`, that have a secret in their name, their link or their content.
pub(crate) fn paths_with_secrets(layer: &Layer, secrets: &Secrets, store: &Store) -> Vec<BString> {
    let mut found = Vec::new();
    if secrets.is_empty() {
        return found;
    }
    for (path, entry) in layer.written.iter() {
        let holds_one = match entry {
            Entry::File { digest, .. } => store.is_private(digest),
            Entry::Link(target) => secrets.occur_in(target),
            Entry::Folder(_) => false,
        };
        if holds_one || secrets.occur_in(path) {
            found.push(path.clone());
        }
    }
    found
}

/// Takes out of a footprint each absent path that has a secret in it, as when a shell looks for a command of that name.
/// The listing of the folder above takes its place, and shows just as well that the path is absent.
fn hide_in_footprint(asked: &mut BTreeMap<ViewPath, Ask>, secrets: &Secrets, view: &ActionView) -> Result<(), Error> {
    for path in Vec::from_iter(asked.keys().filter(|path| secrets.occur_in(path.as_bytes())).cloned()) {
        let mut existing = path.clone();
        while view.look_up(&existing)?.is_none() {
            existing = existing.parent().unwrap_or_else(ViewPath::root);
        }
        // The name of something in the view, such as a folder of LD_LIBRARY_PATH, is known to all who have that view.
        if !secrets.occur_in(existing.as_bytes()) {
            asked.remove(&path);
            let ask = asked.entry(existing).or_insert(Ask::Content);
            *ask = Ask::Content.max(*ask);
        }
    }
    Ok(())
}
