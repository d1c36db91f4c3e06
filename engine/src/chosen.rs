//! Actions that the user has picked: to open a shell in the place of one, or to see whether they repeat themselves.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};

use bstr::BString;
use forge_cache::Entry;
use forge_sandbox::{Exit, Layer, ViewPath};

use crate::{Action, Blame, Info, Problem};

const MOST_NAMED: usize = 10;

pub struct Chosen<'a> {
    pub matches: &'a (dyn Fn(&Info) -> bool + Sync),
    /// The command that takes the place of the first one's. Without it they run again.
    pub shell: Option<Vec<BString>>,
    /// Whether any has matched, and for a shell, that it has the terminal now.
    pub has_begun: AtomicBool,
    pub shell_exit: OnceLock<Exit>,
}

impl Chosen<'_> {
    pub(crate) fn wants_a_shell(&self, action: &Action) -> bool {
        self.shell.is_some() && (self.matches)(&action.info)
    }

    /// A test writes its times, and nothing reads what it leaves.
    pub(crate) fn wants_to_repeat(&self, action: &Action) -> bool {
        self.shell.is_none() && action.judge.is_none() && action.cacheable && (self.matches)(&action.info)
    }

    /// Says whether this is the first.
    pub(crate) fn begin(&self) -> bool {
        !self.has_begun.swap(true, Ordering::Relaxed)
    }
}

/// What differs among the declared outputs, or among all that was written if it has none.
pub(crate) fn compare(action: &Action, cached: &Layer, again: &Layer) -> Option<Problem> {
    let is_declared = |path: &ViewPath| action.outputs.iter().any(|output| path.under(output).is_some());
    // CMake's own logs name its temporary folders.
    let is_a_log = |path: &ViewPath| {
        ["CMakeConfigureLog.yaml", "CMakeOutput.log", "CMakeError.log"].iter().any(|it| path.name() == *it)
    };
    let paths = cached.written.iter().chain(again.written.iter()).map(|(path, _)| ViewPath::forge().join(path));
    let paths = paths.filter(|path| if action.outputs.is_empty() { !is_a_log(path) } else { is_declared(path) });
    let differing = std::collections::BTreeSet::from_iter(paths.filter(|path| cached.get(path) != again.get(path)));
    let describe = |entry: Option<&Entry>| match entry {
        Some(Entry::File { digest, .. }) => format!("{:.12} ({} bytes)", digest.hash.to_string(), digest.size),
        Some(Entry::Link(target)) => format!("a link to {target}"),
        Some(Entry::Folder) => "a folder".into(),
        None => "absent".into(),
    };
    let lines = differing.iter().take(MOST_NAMED);
    let lines = lines
        .map(|path| format!("\n  {path} was {}, and is {}", describe(cached.get(path)), describe(again.get(path))));
    let more = differing.len().checked_sub(MOST_NAMED + 1).map(|more| format!("\n  and {} more", more + 1));
    let message = format!("{} is not deterministic:{}", action.info, String::from_iter(lines.chain(more)));
    (!differing.is_empty())
        .then(|| Problem::new(Blame::Action, message).hint("look for a time, a random name or an unsorted list"))
}
