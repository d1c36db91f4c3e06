//! One command, with all that is known about it before it runs.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_cache::Key;
use forge_sandbox::{Console, ResourceLimits, Secrets, ViewPath};
use serde::{Deserialize, Serialize};

use super::{
    ActionMetadata, Case, DeviceRequest, FutureToolchain, RealPath, Selection, TestRunner, ToolConventions, variables,
};

/// Tells a command how many cores it holds. It is in no key, unless the action sets it itself.
pub const JOBS_VARIABLE: &str = "FORGE_JOBS";

#[derive(Clone)]
pub struct Action {
    pub info: Info,
    /// The program, and its arguments.
    pub arguments: Vec<BString>,
    pub toolchain: FutureToolchain,
    /// Whether it runs as root, and may write to its pinned toolchain: see [`crate::Toolchain::changed_by`].
    pub changes_root: bool,
    /// Variables that override the fixed ones of every action, and those of its toolchain. See [`variables`].
    pub environment: Arc<BTreeMap<String, String>>,
    /// The values in its environment that must reach no cache and no report.
    pub secrets: Secrets,
    pub conventions: &'static ToolConventions,
    pub working_folder: ViewPath,
    pub sources: Sources,
    /// The files that it is known to read. Their content is in the recipe key, so that an edit to one gives a new key
    /// and the list of footprints under each key stays short.
    pub inputs: Vec<ViewPath>,
    /// For an action that configures a project: the project's files and folders. A farm is sent those whole, and also
    /// whatever else this action reads, since the actions after it are likely to need the same.
    pub project_paths: Vec<ViewPath>,
    /// The files that it is expected to write. Their folders exist when the command starts.
    pub outputs: Vec<ViewPath>,
    /// Whether it is a failure to leave one of `outputs` unwritten.
    pub outputs_required: bool,
    /// Sources that another action replaces with generated ones. If this action reads one, it needs that action as a
    /// dependency, which the node's [`crate::DependencyDiscovery`] finds.
    pub regenerated: Arc<BTreeSet<ViewPath>>,
    /// Folders that are made before the command starts.
    pub folders: Vec<ViewPath>,
    /// Files that are written before the command starts.
    pub files: Vec<(ViewPath, BString)>,
    pub output_edit: Option<&'static OutputEdit>,
    /// Files that are left out of its layer.
    pub discard: Vec<ViewPath>,
    /// Whether later actions find what it leaves in `/tmp` and `/dev/shm`. See `exec/temporary_files.rs`.
    pub leaves_temporary_files: bool,
    /// Whether its result holds for any number of cores, even if it has counted them.
    pub holds_for_any_core_count: bool,
    /// Whether a test's passes hold for processors of every x86-64 level.
    pub holds_for_any_level: bool,
    /// Whether it runs as the user, outside the sandbox. It must then be neither cached nor sent to a farm.
    pub is_unconfined: bool,
    /// Whether it depends on a file's size only if it has really asked for that, and not whenever it has looked the file
    /// up. See [`forge_sandbox::Command::exact_sizes`].
    pub exact_sizes: bool,
    /// See [`forge_sandbox::Command::writes_little`].
    pub writes_little: bool,
    /// See [`forge_sandbox::Command::is_serial`].
    pub is_serial: bool,
    /// Such an action is tuned from its last run, and gets its large tools [mounted](forge_sandbox::Command::large_tools).
    pub is_compile_or_link: bool,
    /// Whether its command is only a compiler that links, with no flag that uses the code or the addresses of a shared
    /// library. See `exec/plain_link.rs`.
    pub is_a_plain_link: bool,
    /// Whether it may run any tool, and not just a compiler or a linker. Only then may it compare the times of files, as
    /// `make` does, or ask about Git or the processor.
    pub runs_any_tool: bool,
    /// Whether it finds the workspace's repositories, if it sees the whole workspace. See `view/git/mod.rs`.
    pub sees_git: bool,
    /// See [`forge_sandbox::Command::waits_for_output`].
    pub waits_for_output: bool,
    /// Whether it may carry on and succeed after one of its processes has failed, as a configure does.
    pub may_hide_faults: bool,
    /// Whether it has the machine's network.
    pub network: bool,
    pub cacheable: bool,
    /// Whether its result may come from another machine, or go to one.
    pub shareable: bool,
    /// Why its command must not be sent to a farm, as the end of a sentence about its target.
    pub must_run_locally: Option<&'static str>,
    pub timeout: Option<Duration>,
    pub limits: ResourceLimits,
    pub resources: Resources,
    pub show: Show,
    pub console: Console,
    /// Pairs of a text and a hint. If the action fails with that text in its output, the hint is shown.
    pub failure_hints: Vec<(String, String)>,
    /// Makes the action a test's shard, or the listing of its cases. Their success is more than an exit status.
    pub test_runner: Option<Arc<dyn TestRunner>>,
    /// For a shard whose runner records the functions that it runs.
    pub selection: Option<Arc<dyn Selection>>,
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
            conventions: &ToolConventions::NONE,
            working_folder: ViewPath::build(),
            sources: Sources::Workspace,
            inputs: Vec::new(),
            project_paths: Vec::new(),
            outputs: Vec::new(),
            outputs_required: false,
            regenerated: Arc::default(),
            folders: Vec::new(),
            files: Vec::new(),
            output_edit: None,
            discard: Vec::new(),
            leaves_temporary_files: false,
            holds_for_any_core_count: false,
            holds_for_any_level: false,
            is_unconfined: false,
            exact_sizes: false,
            writes_little: false,
            is_serial: false,
            is_compile_or_link: false,
            is_a_plain_link: false,
            runs_any_tool: true,
            sees_git: true,
            waits_for_output: false,
            may_hide_faults: true,
            network: false,
            cacheable: true,
            shareable: true,
            must_run_locally: None,
            timeout: None,
            limits: ResourceLimits::new(),
            resources: Resources::default(),
            show: Show::Always,
            console: Console::Silent,
            failure_hints: Vec::new(),
            test_runner: None,
            selection: None,
        }
    }

    /// The same for each run of what people would call one action, whatever its inputs are. It is in no result's key.
    pub fn identity(&self) -> Key {
        Key::of(&(&self.info, self.outputs.first()))
    }

    /// The value that its command gets for the variable `name`. Its toolchain's node must be done.
    pub fn variable(&self, name: &str) -> Option<String> {
        let toolchain = self.toolchain.get();
        match self.environment.get(name) {
            Some(value) => variables::resolve(value, toolchain.variable(name)),
            None => toolchain.variable(name).map(str::to_owned),
        }
    }

    /// Applies `changes` on top of its variables.
    pub fn change_variables<'a>(&mut self, changes: impl IntoIterator<Item = (&'a String, &'a String)>) {
        for (name, value) in changes {
            variables::change(Arc::make_mut(&mut self.environment), name, value);
        }
    }

    pub(crate) fn has_test_runner(&self) -> bool {
        self.test_runner.is_some()
    }

    /// Whether it is a test's shard. A listing has a test runner too, but gives no verdicts.
    pub(crate) fn gives_verdicts(&self) -> bool {
        self.test_runner.as_ref().is_some_and(|runner| runner.test_identity().is_some())
    }

    /// The metadata that is known before it runs.
    pub(crate) fn metadata(&self) -> ActionMetadata {
        ActionMetadata::new(self.identity(), self.cacheable)
    }

    /// The cases of a test that cannot run, each with the reason.
    pub fn cases_not_run(&self, why: &str) -> Vec<Case> {
        let Some(test_runner) = &self.test_runner else { return Vec::new() };
        let mut cases = test_runner.cases_not_run(why);
        for case in &mut cases {
            case.mask(&self.secrets);
        }
        cases
    }

    /// Its command as it may be shown or stored.
    pub(crate) fn masked_arguments(&self) -> Cow<'_, [BString]> {
        if self.secrets.is_empty() {
            return Cow::Borrowed(&self.arguments);
        }
        self.arguments.iter().map(|word| self.secrets.mask(word).into()).collect()
    }
}

/// A change that forge makes to an action's first output, once the command has succeeded.
pub struct OutputEdit {
    /// What `forge explain` says of an action that has it.
    pub name: &'static str,
    /// It stands for `apply` in the recipe key.
    pub version: u32,
    /// Gives the new content, or `None` to leave the file alone.
    pub apply: fn(&[u8]) -> Option<Vec<u8>>,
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

/// What an action holds while it runs.
#[derive(Clone, Default)]
pub struct Resources {
    /// The number that it has asked for.
    pub cores: Option<usize>,
    /// Whether it holds every core, whatever it has asked for.
    pub is_exclusive: bool,
    /// In bytes. Without it, the action is taken to need the peak of its last run.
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
