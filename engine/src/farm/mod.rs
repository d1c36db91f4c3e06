//! Sends commands to a farm, where forge's own runner sandboxes them. Lookups, keys and verdicts stay here, so a
//! result is the same wherever it was made.

mod errand;
mod order;
mod scope;
mod worker;

use std::sync::{Arc, OnceLock};

use forge_cache::{Entry, Farm, Folder, Key, NewFolder, Root, RootId, Signature, Source, Table};
use forge_sandbox::{Ask, Console, Error, Question, ViewPath};
use parking_lot::Mutex;
use rustc_hash::FxHashMap;

pub(crate) use self::errand::Errand;
pub use self::errand::Placement;
pub use self::order::RUNNER_ARGUMENT;
use self::order::{FILES, ROOT};
pub(crate) use self::scope::Scope;
pub use self::worker::Worker;
use crate::keys::is_for_this_processor;
use crate::view::Packed;
use crate::{Action, ActionView, World};

/// What the actions of one build that go to a farm have in common.
pub struct Dispatcher<'a> {
    world: &'a World,
    farm: &'a Farm,
    runner: OnceLock<Arc<Folder>>,
    toolchains: Mutex<FxHashMap<RootId, Arc<Folder>>>,
    scope: Mutex<Arc<Scope>>,
    packed: Packed,
}

impl<'a> Dispatcher<'a> {
    /// `None` if the store has no farm.
    pub fn of(world: &'a World) -> Option<Self> {
        let (farm, mut scope) = (world.store.farm.as_deref()?, Scope::default());
        // Without it, what was learnt is learnt again.
        scope.learnt = world.store.index.get(Table::Usage, &scope_key(world)).ok().flatten().unwrap_or_default();
        let (runner, toolchains, packed) = Default::default();
        Some(Self { world, farm, runner, toolchains, scope: Mutex::new(Arc::new(scope)), packed })
    }

    /// Why it cannot go, as the end of a sentence about its target. Its toolchain must be ready.
    pub(crate) fn obstacle(action: &Action) -> Option<&'static str> {
        let toolchain = action.toolchain.get();
        let obstacles = [
            (action.changes_root, "sets up a toolchain"),
            (toolchain.root.is_none(), "uses the `host` toolchain, and a farm needs a pinned one"),
            (!toolchain.host_paths.is_empty(), "uses paths of this machine"),
            (!action.shareable, "is tagged `no-remote`"),
            (is_for_this_processor(action, &toolchain), "says `=native`, which means this processor"),
            (action.console == Console::Attached, "needs the terminal"),
        ];
        action.stays_here.or(obstacles.into_iter().find_map(|(holds, why)| holds.then_some(why)))
    }

    pub(crate) fn note_project(&self, action: &Action) {
        if !action.likely_reads.is_empty() {
            self.widen(|scope| action.likely_reads.iter().for_each(|path| scope.add_project(path)));
        }
    }

    /// What a configure has read, its compiles may need too.
    pub(crate) fn note_reads<'b>(&self, footprint: impl Iterator<Item = &'b Question>, view: &ActionView) {
        let is_a_source = |path: &&ViewPath| path.under(ViewPath::sources()).is_some() && view.is_on_disk(path);
        let read = footprint.filter(|question| question.ask == Ask::Content).map(|question| &question.path);
        self.widen(|scope| read.filter(is_a_source).for_each(|file| scope.add_file(file)));
    }

    fn widen(&self, change: impl FnOnce(&mut Scope)) -> Arc<Scope> {
        let mut scope = self.scope.lock();
        let learnt_before = scope.learnt.len();
        change(Arc::make_mut(&mut scope));
        if scope.learnt.len() != learnt_before {
            // A broken index is reported by the next lookup.
            self.world.store.index.put(Table::Usage, scope_key(self.world), &scope.learnt).ok();
        }
        scope.clone()
    }

    fn runner(&self) -> Result<Arc<Folder>, Error> {
        if let Some(known) = self.runner.get() {
            return Ok(known.clone());
        }
        let (store, path, mut folder) =
            (&self.world.store, std::path::Path::new("/proc/self/exe"), NewFolder::default());
        let signature = Signature::of(&fs_err::metadata(path)?);
        folder.add_file(b"forge", store.digest_of_file(path, &signature)?, true, Source::Disk(path.into(), signature));
        Ok(self.runner.get_or_init(|| folder.finish(store.function)).clone())
    }

    fn toolchain(&self, id: RootId) -> Result<Arc<Folder>, Error> {
        let (mut known, function) = (self.toolchains.lock(), self.world.store.function);
        if let Some(known) = known.get(&id) {
            return Ok(known.clone());
        }
        let (root, mut folder) = (self.world.root(id)?, NewFolder::default());
        folder.add_folder(FILES.as_bytes(), files_of(&root, function));
        folder.add_bytes(ROOT, order::encode(&*root)?, function);
        Ok(known.entry(id).or_insert(folder.finish(function)).clone())
    }
}

fn scope_key(world: &World) -> Key {
    Key::of(&("what a farm is sent", &world.workspace.root))
}

fn files_of(root: &Root, function: forge_cache::Function) -> Arc<Folder> {
    let mut unfinished: FxHashMap<ViewPath, NewFolder> = FxHashMap::default();
    // Backwards, each folder comes after its entries.
    for (path, entry) in root.tree().iter().rev() {
        let path = ViewPath::new(path);
        let own = unfinished.remove(&path);
        let parent = unfinished.entry(path.parent().unwrap_or_else(ViewPath::root)).or_default();
        match entry {
            Entry::Folder => parent.add_folder(path.name(), own.unwrap_or_default().finish(function)),
            Entry::File { digest, executable } => parent.add_file(path.name(), *digest, *executable, Source::Stored),
            Entry::Link(_) => {}
        }
    }
    unfinished.remove(&ViewPath::root()).unwrap_or_default().finish(function)
}
