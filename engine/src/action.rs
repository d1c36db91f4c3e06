//! One command, with all that is known about it before it runs.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_sandbox::{Console, ResourceLimits, Secrets, ViewPath};
use serde::{Deserialize, Serialize};

use crate::{Case, DeviceRequest, FutureToolchain, Judge, RealPath, secrets};

/// Tells a command how many cores it holds. It is in no key, unless the action sets it itself.
pub const JOBS_VARIABLE: &str = "FORGE_JOBS";

#[derive(Clone)]
pub struct Action {
    pub info: Info,
    pub arguments: Vec<BString>,
    pub toolchain: FutureToolchain,
    /// Whether it runs as root, and may write to its pinned toolchain: see [`crate::Toolchain::changed_by`].
    pub changes_root: bool,
    /// Laid over the fixed environment of every action, and over that of its toolchain.
    pub environment: Arc<BTreeMap<String, String>>,
    /// The values in its environment that must reach no cache and no report.
    pub secrets: Secrets,
    pub working_folder: ViewPath,
    pub sources: Sources,
    /// Their content is in the recipe key, which keeps the list of footprints under each key short.
    pub inputs: Vec<ViewPath>,
    /// The sources that it and the actions after it are likely to read, beside their inputs. A farm is sent those.
    pub likely_reads: Vec<ViewPath>,
    /// Their parent folders exist when the command starts.
    pub outputs: Vec<ViewPath>,
    /// Whether it is a failure to leave one of `outputs` unwritten.
    pub outputs_required: bool,
    /// Files that exist from the start, and that another action replaces. Reading one calls for the node's rescue.
    pub regenerated: Arc<BTreeSet<ViewPath>>,
    /// Made before the command starts.
    pub folders: Vec<ViewPath>,
    /// Written before the command starts.
    pub files: Vec<(ViewPath, BString)>,
    /// Left out of the layer.
    pub discard: Vec<ViewPath>,
    /// See [`forge_sandbox::Command::exact_sizes`].
    pub exact_sizes: bool,
    /// See [`forge_sandbox::Command::writes_little`].
    pub writes_little: bool,
    /// See [`forge_sandbox::Command::is_serial`].
    pub is_serial: bool,
    /// Whether the times of the programs and libraries that it runs mean nothing to it, so that they may be
    /// [mounted](forge_sandbox::Command::large_tools).
    pub ignores_times_of_tools: bool,
    /// Whether it may carry on and succeed after one of its processes has failed, as a configure does.
    pub may_hide_faults: bool,
    pub network: bool,
    pub cacheable: bool,
    /// Whether its result may come from another machine, or go to one.
    pub shareable: bool,
    /// Why not even its command may leave this machine, as the end of a sentence about its target.
    pub stays_here: Option<&'static str>,
    pub timeout: Option<Duration>,
    pub limits: ResourceLimits,
    pub resources: Resources,
    pub show: Show,
    pub console: Console,
    /// If it fails with one of these texts in its output, the hint that goes with it.
    pub failure_hints: Vec<(String, String)>,
    /// Makes the action a test, whose success is more than its exit status.
    pub judge: Option<Arc<dyn Judge>>,
}

impl Action {
    pub fn new(info: Info, arguments: Vec<BString>) -> Self {
        Self {
            info,
            arguments,
            toolchain: FutureToolchain::default(),
            changes_root: false,
            environment: Arc::default(),
            secrets: Secrets::default(),
            working_folder: ViewPath::build(),
            sources: Sources::Workspace,
            inputs: Vec::new(),
            likely_reads: Vec::new(),
            outputs: Vec::new(),
            outputs_required: false,
            regenerated: Arc::default(),
            folders: Vec::new(),
            files: Vec::new(),
            discard: Vec::new(),
            exact_sizes: false,
            writes_little: false,
            is_serial: false,
            ignores_times_of_tools: false,
            may_hide_faults: true,
            network: false,
            cacheable: true,
            shareable: true,
            stays_here: None,
            timeout: None,
            limits: ResourceLimits::new(),
            resources: Resources::default(),
            show: Show::Always,
            console: Console::Silent,
            failure_hints: Vec::new(),
            judge: None,
        }
    }

    /// The cases of a test that cannot run, each with the reason.
    pub fn cases_not_run(&self, why: &str) -> Vec<Case> {
        let mut cases = self.judge.as_ref().map(|judge| judge.unrun(why)).unwrap_or_default();
        secrets::mask_cases(&mut cases, &self.secrets);
        cases
    }
}

/// How people know an action. None of it is in a key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Info {
    pub target: String,
    pub kind: String,
    pub name: String,
}

impl Info {
    /// Whether `part` is in its name as a build shows it, with its target and its kind.
    pub fn matches(&self, part: &str) -> bool {
        self.to_string().contains(part)
    }
}

impl fmt::Display for Info {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.target, self.kind, self.name)
    }
}

/// The part of the workspace that is in a view.
#[derive(Clone)]
pub enum Sources {
    Workspace,
    /// Files and whole folders: where each appears, and where it really is.
    Only(Arc<BTreeMap<ViewPath, RealPath>>),
}

#[derive(Clone, Default)]
pub struct Resources {
    /// The number that it has asked for.
    pub cores: Option<usize>,
    /// Whether it holds every core, whatever it has asked for.
    pub is_exclusive: bool,
    /// In bytes. If unset, the peak of the last run.
    pub memory: Option<u64>,
    pub pools: Vec<Pool>,
    pub device: Option<Arc<dyn DeviceRequest>>,
}

impl Resources {
    /// How many of the `available` cores it holds while it runs.
    pub(crate) fn cores_held(&self, available: usize) -> usize {
        if self.is_exclusive { available } else { self.cores.unwrap_or(1).clamp(1, available) }
    }
}

/// At most `depth` actions of a pool run at once.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Pool {
    pub name: String,
    pub depth: usize,
}

/// When the output of an action that succeeds is shown.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Show {
    /// On a hit too: a warning stays until it is mended.
    Always,
    WhenRun,
    Never,
}
