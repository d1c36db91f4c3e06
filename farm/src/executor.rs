//! The executor that sends the commands of actions to a farm.

use std::path::Path;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use forge_cache::{DigestFunction, Entry, Key, Root, RootId, Signature, Table};
use forge_engine::{
    Action, ActionView, Case, Execution, Executor, RunContext, Verdict, World, command_for, is_for_this_processor,
    run_commands,
};
use forge_remote::{Farm, Folder, NewFolder, Source};
use forge_sandbox::{Console, Error, ViewPath};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::input_root::SharedFolders;
use crate::input_set::InputSet;
use crate::protocol::{self, TOOLCHAIN_FILES, TOOLCHAIN_ROOT};
use crate::remote_sandbox::RemoteSandbox;

/// One for each build. It keeps what many actions send, so that each such tree is put together once.
pub struct RemoteExecutor<'a> {
    world: &'a World,
    pub(crate) farm: &'a Farm,
    program_folder: OnceLock<Arc<Folder>>,
    toolchain_folders: Mutex<FxHashMap<RootId, Arc<Folder>>>,
    input_set: Mutex<Arc<InputSet>>,
    pub(crate) shared_folders: SharedFolders,
}

impl Executor for RemoteExecutor<'_> {
    fn execute(&self, action: &Action, view: &Arc<ActionView>, context: &RunContext<'_>) -> Result<Execution, Error> {
        let started = Instant::now();
        self.add_project_of(action);
        let RunContext { id, events, .. } = *context;
        let sandbox = RemoteSandbox { executor: self, action, view, id, events, runs: Mutex::default() };
        let command = command_for(action, view, context.grant.cores);
        let mut execution = run_commands(action, command, view, &sandbox, context)?;

        let mut runs = sandbox.runs.into_inner();
        // A pass that took several kinds of device holds for none of them.
        let devices_wanted = usize::from(action.resources.device.is_some());
        execution.is_uncacheable |= runs.devices.len() != devices_wanted;
        if let Some(message) = runs.failure_on_a_sick_device
            && !execution.cases.is_empty()
        {
            let name = action.info.name.clone();
            let failed = Case { suite: String::new(), name, verdict: Verdict::Failed, seconds: 0.0, message };
            failed.mark_flaky_in(&mut execution.cases);
        }
        execution.seconds = (started.elapsed().as_secs_f64() - runs.placement.queued_seconds).max(0.0);
        execution.device = runs.devices.pop();
        execution.placement = Some(runs.placement);
        Ok(execution)
    }

    fn refusal(&self, action: &Action) -> Option<&'static str> {
        let toolchain = action.toolchain.get();
        if action.must_run_locally.is_some() {
            action.must_run_locally
        } else if action.changes_root {
            Some("sets up a toolchain")
        } else if toolchain.root.is_none() {
            Some("uses the `host` toolchain, and a farm needs a pinned one")
        } else if !toolchain.host_paths.is_empty() {
            Some("uses paths of this machine")
        } else if !action.shareable {
            Some("is tagged `no-remote`")
        } else if is_for_this_processor(action, &toolchain) {
            Some("says `=native`, which means this processor")
        } else if action.console == Console::Attached {
            Some("needs the terminal")
        } else {
            None
        }
    }

    /// What a configure has read, its compiles may need too.
    fn note_reads(&self, action: &Action, view: &ActionView, files: &[ViewPath]) {
        self.add_project_of(action);
        self.widen_input_set(|input_set| {
            for file in files {
                if file.under(ViewPath::sources()).is_some() && view.is_on_disk(file) {
                    input_set.add_file(file);
                }
            }
        });
    }
}

impl<'a> RemoteExecutor<'a> {
    pub fn new(world: &'a World, farm: &'a Farm) -> Self {
        // If the index cannot give what earlier builds have learnt, it is learnt again.
        let learnt = world.store.index.get(Table::Usage, &input_set_key(world)).ok().flatten().unwrap_or_default();
        Self {
            world,
            farm,
            program_folder: OnceLock::new(),
            toolchain_folders: Mutex::default(),
            input_set: Mutex::new(Arc::new(InputSet::new(learnt))),
            shared_folders: SharedFolders::default(),
        }
    }

    fn add_project_of(&self, action: &Action) {
        if action.project_paths.is_empty() {
            return;
        }
        self.widen_input_set(|input_set| {
            for folder in &action.project_paths {
                input_set.add_project(folder);
            }
        });
    }

    /// Changes the input set for the rest of this build and for later ones, and gives it as it is now.
    pub(crate) fn widen_input_set(&self, change: impl FnOnce(&mut InputSet)) -> Arc<InputSet> {
        let mut input_set = self.input_set.lock();
        let learnt_before = input_set.learnt.len();
        change(Arc::make_mut(&mut input_set));
        if input_set.learnt.len() != learnt_before {
            // A broken index is reported by the next lookup.
            self.world.store.index.put(Table::Usage, input_set_key(self.world), &input_set.learnt).ok();
        }
        input_set.clone()
    }

    /// A folder that holds this very program, for the worker to run.
    pub(crate) fn program_folder(&self) -> Result<Arc<Folder>, Error> {
        if let Some(known) = self.program_folder.get() {
            return Ok(known.clone());
        }
        let store = &self.world.store;
        let path = Path::new("/proc/self/exe");
        let signature = Signature::of(&fs_err::metadata(path)?);
        let mut folder = NewFolder::default();
        folder.add_file(b"forge", store.digest_of_file(path, &signature)?, true, Source::Disk(path.into(), signature));
        Ok(self.program_folder.get_or_init(|| folder.finish(store.function)).clone())
    }

    pub(crate) fn toolchain_folder(&self, id: RootId) -> Result<Arc<Folder>, Error> {
        let mut known = self.toolchain_folders.lock();
        if let Some(known) = known.get(&id) {
            return Ok(known.clone());
        }
        let function = self.world.store.function;
        let root = self.world.root(id)?;
        let mut folder = NewFolder::default();
        folder.add_folder(TOOLCHAIN_FILES.as_bytes(), files_of(&root, function));
        folder.add_bytes(TOOLCHAIN_ROOT, protocol::encode(&*root)?, function);
        Ok(known.entry(id).or_insert(folder.finish(function)).clone())
    }
}

fn input_set_key(world: &World) -> Key {
    Key::of(&("what a farm is sent", &world.workspace.root))
}

/// The files and folders of a toolchain. Its links travel in the encoded [`Root`], since a server may refuse absolute ones.
fn files_of(root: &Root, function: DigestFunction) -> Arc<Folder> {
    let mut unfinished: FxHashMap<ViewPath, NewFolder> = FxHashMap::default();
    // Backwards, each folder comes after its entries.
    for (path, entry) in root.tree().iter().rev() {
        let path = ViewPath::new(path);
        let own = unfinished.remove(&path);
        let parent = unfinished.entry(path.parent().unwrap_or_else(ViewPath::root)).or_default();
        match entry {
            Entry::Folder(_) => parent.add_folder(path.name(), own.unwrap_or_default().finish(function)),
            Entry::File { digest, mode } => parent.add_file(path.name(), *digest, mode.is_executable(), Source::Stored),
            Entry::Link(_) => {}
        }
    }
    unfinished.remove(&ViewPath::root()).unwrap_or_default().finish(function)
}
