//! Runs an action again if its first run shows that it needs one of the view's [`crate::view::Adjustments`].
//!
//! Each of those costs time or sharing, and only a footprint shows who needs it. The run that shows it may have seen
//! something that a plain build would not, so it counts for nothing, whether it has failed or not.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use bstr::BString;
use forge_sandbox::{Ask, Command, Console, Error, Question, ViewPath};

use super::{
    Execution, Executor, RunContext, device_query, idle_stats, plain_link, processor, selection, temporary_files,
};
use crate::model::Action;
use crate::view::{ActionView, Fact, loader_cache};

/// Takes pairs of paths up to a `--`, makes the second of each a hard link to the first, and runs the rest.
/// The first is then linked anew too, since an overlay would go on showing its old inode number.
const LINK_AND_RUN: &str = r#"while [ "$1" != -- ]; do
    ln -f "$1" "$2" && rm -f "$1" && ln "$2" "$1" || exit
    shift 2
done
shift; exec "$@""#;

/// Has `executor` run the action until the view needs no more adjustments.
pub(super) fn execute_adjusted(
    executor: &dyn Executor,
    action: &Action,
    view: &Arc<ActionView>,
    context: &RunContext<'_>,
) -> Result<Execution, Error> {
    loop {
        let saw_real_times = view.adjustments.shows_real_times.load(Ordering::Relaxed);
        let mut execution = executor.execute(action, view, context)?;
        idle_stats::narrow(&mut execution, action, view)?;
        let needs_times = !saw_real_times && turn_on_real_times(&execution, view)?;
        let needs_links = turn_on_hard_links(&execution, action, view);
        let needs_real_git = view.turn_on_real_git(execution.footprint.keys(), &execution.layer)?;
        // A person has typed into that run, and would not want it to start over.
        if (needs_times || needs_links || needs_real_git) && action.console != Console::Attached {
            tracing::debug!(action = %action.info, needs_times, needs_links, needs_real_git, "runs again in an adjusted view");
            continue;
        }
        view.check_real_git(&execution.footprint)?;
        if saw_real_times {
            execution.footprint.insert(Fact::RealTimes.path(), Ask::Kind);
        }
        processor::add_to_footprint(&mut execution, action)?;
        device_query::check(&mut execution, action, view)?;
        loader_cache::narrow(&mut execution.footprint, &action.arguments);
        plain_link::narrow(&mut execution.footprint, action, view)?;
        selection::narrow(&mut execution, view)?;
        temporary_files::settle_footprint(&mut execution, action, view);
        drop_unchanged_hard_links(&mut execution, view)?;
        return Ok(execution);
    }
}

fn turn_on_real_times(execution: &Execution, view: &ActionView) -> Result<bool, Error> {
    if view.compares_times {
        let asked = execution.footprint.iter().map(|(path, ask)| Question { path: path.clone(), ask: *ask });
        if view.needs_real_times(Vec::from_iter(asked).iter())? {
            view.adjustments.shows_real_times.store(true, Ordering::Relaxed);
        }
    }
    Ok(view.adjustments.shows_real_times.load(Ordering::Relaxed))
}

/// A view shows each name of a file as a file of its own. That shows if an action changes one, or examines two.
fn turn_on_hard_links(execution: &Execution, action: &Action, view: &ActionView) -> bool {
    if !action.runs_any_tool {
        return false;
    }
    let mut names_examined: BTreeMap<Vec<ViewPath>, usize> = BTreeMap::new();
    for path in execution.footprint.keys().filter(|path| path.under_forge().is_some()) {
        let names = view.hard_links_of(path);
        if !names.is_empty() {
            *names_examined.entry(names).or_default() += 1;
        }
    }
    let mut linked = view.adjustments.hard_links.lock();
    let count_before = linked.len();
    for (names, examined) in names_examined {
        let has_changed_one = names.iter().any(|name| execution.layer.get(name).is_some());
        if (examined > 1 || has_changed_one) && !linked.contains(&names) {
            linked.push(names);
        }
    }
    linked.len() > count_before
}

/// Makes `command` start by linking the files that need it.
pub(super) fn make_hard_links_first(command: &mut Command, view: &ActionView) {
    let groups = view.adjustments.hard_links.lock();
    if groups.is_empty() {
        return;
    }
    let mut words = Vec::from(["/bin/sh", "-c", LINK_AND_RUN, "sh"].map(BString::from));
    for (first, others) in groups.iter().filter_map(|names| names.split_first()) {
        for other in others {
            words.extend([first.as_bytes().into(), other.as_bytes().into()]);
        }
    }
    words.push("--".into());
    command.arguments.splice(..0, words);
}

/// Takes out of the layer the files that are in it only because forge has linked them.
fn drop_unchanged_hard_links(execution: &mut Execution, view: &ActionView) -> Result<(), Error> {
    let layer = &mut execution.layer;
    for names in view.adjustments.hard_links.lock().iter() {
        let Some(position) = layer.hard_links.iter().position(|written| written == names) else { continue };
        if layer.get(&names[0]) == view.entry(&names[0])?.as_ref() {
            layer.hard_links.remove(position);
            for name in names {
                layer.written.remove(name.under_forge().unwrap_or_default());
                layer.times.remove(name);
            }
        }
    }
    Ok(())
}
