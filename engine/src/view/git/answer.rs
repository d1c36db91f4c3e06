//! Answers an action's Git command by running it on the checkout.
//!
//! The command may come from a shared cache, and Git's flags can make it do anything. So it runs in a sandbox, whose view
//! has only the checkout. If it turns out to write, to read its input or to look elsewhere, it was no question. The answer
//! then tells the wrapper to run real Git inside the action.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::view::Visible;
use bstr::{BString, ByteSlice};
use forge_cache::{Entry, Key, Tree};
use forge_sandbox::{Ask, Command, Error, Exit, Layer, Mount, Question, Run, ViewPath};
use parking_lot::RwLock;

use super::repository::read_if_there;
use super::{GitAccess, GitQuestion, WHOLE_CHECKOUT, split_at_git};
use crate::model::{FIXED_ENVIRONMENT, Sources};
use crate::view::ActionView;
use crate::view::layers::Layers;

const RUN_REAL_GIT: &[u8] = b"run_real_git \"$@\"\n";
/// Where [`SCRIPT`] leaves what Git has said.
const RESULTS: &str = "/forge/answer";
/// Git's input is one line, and `unread` shows whether Git has taken it.
const SCRIPT: &str = r#"echo | {
    git "$@" >/forge/answer/output 2>/forge/answer/errors; status=$?
    read -r line && : >/forge/answer/unread; exit $status
}"#;
/// The commands that write the index only to note the times of files, which changes no later answer.
const REFRESHING: [&str; 4] = ["describe", "diff", "status", "--refresh"];
const TIMEOUT: Duration = Duration::from_secs(300);
const DEEPEST_SUBMODULE: usize = 8;

impl ActionView {
    /// The script that does what `question` would. With `own_writes`, it is the answer once the action has written those.
    pub(super) fn answer_git(&self, question: &GitQuestion, own_writes: Option<&Layer>) -> Result<Arc<[u8]>, Error> {
        if !self.may_be_about_the_checkout(question) {
            return Ok(RUN_REAL_GIT.into());
        }
        let mut layers = vec![self.layers.read().changes_under(&ViewPath::sources(), &self.visible)];
        layers.extend(own_writes.cloned());
        self.generation.git.made_once(Key::of(&(question, &layers, self.network, self.path_of_sources())), || {
            tracing::debug!("asking `{question}`");
            // The caller may be a tracer, which waits for every child of its thread.
            let answer = std::thread::scope(|scope| scope.spawn(|| self.ask(question, &layers)).join());
            answer.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// The wrapper's answers do not show what the action itself has written. If that would change one of them, this makes
    /// the next run use real Git, and says so.
    pub(crate) fn turn_on_real_git<'a>(
        &self,
        footprint: impl Iterator<Item = &'a ViewPath>,
        written: &Layer,
    ) -> Result<bool, Error> {
        let questions = Vec::from_iter(footprint.filter_map(GitQuestion::at));
        if questions.is_empty() || self.adjustments.runs_real_git.load(Ordering::Relaxed) {
            return Ok(false);
        }
        let own_writes = moved(written, &ViewPath::sources());
        if own_writes == Layer::default() {
            return Ok(false);
        }
        for question in questions {
            let answer = self.answer_git(&question, None)?;
            if *answer != *RUN_REAL_GIT && answer != self.answer_git(&question, Some(&own_writes))? {
                self.adjustments.runs_real_git.store(true, Ordering::Relaxed);
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The path by which the project knows its sources, and which it may compare with Git's top folder.
    fn path_of_sources(&self) -> ViewPath {
        let named = ViewPath::named_sources(self.world.workspace.root.name());
        if self.is_in_a_layer(&named) { named } else { ViewPath::sources() }
    }

    fn may_be_about_the_checkout(&self, question: &GitQuestion) -> bool {
        let folder = &question.working_folder;
        let reaches_the_sources =
            folder.under(ViewPath::sources()).is_some() || question.mentions("/forge/src") || question.mentions("..");
        // The view for answers lacks the action's `/tmp`, where its home is.
        let needs_tmp = question.mentions("/tmp") || question.has_any_of(&["--global", "--system"]);
        let mut folders = std::iter::successors(Some(folder.clone()), ViewPath::parent);
        let is_in_a_built_repository = folders.any(|folder| self.is_in_a_layer(&folder.join(".git/HEAD")));
        reaches_the_sources && folder.under_forge().is_some() && !needs_tmp && !is_in_a_built_repository
    }

    /// `layers` are the changes that actions have made to the sources, in order.
    fn ask(&self, question: &GitQuestion, layers: &[Layer]) -> Result<Vec<u8>, Error> {
        let (view, top, workspace) = self.view_for_answers(layers, &question.working_folder)?;
        if view.real_git()?.is_none() {
            return Ok(RUN_REAL_GIT.into());
        }
        let command = view.command_that_answers(question, &top, &workspace)?;
        let sandbox = self.world.sandbox().ok_or(Error::Stopped)?;
        let view = Arc::new(view);
        let run = sandbox.run(&command, view.clone(), &self.world.store, &AtomicBool::new(false))?;
        view.check_opened_files()?;

        let Exit::Status(status) = run.exit else { return Ok(RUN_REAL_GIT.into()) };
        let may_have_needed_the_network = self.network && status != 0;
        if may_have_needed_the_network || !was_a_question(&run, question, &command.working_folder, &top) {
            return Ok(RUN_REAL_GIT.into());
        }
        let mut script = String::new();
        for (file, redirection) in [("output", ""), ("errors", " >&2")] {
            if let Some(Entry::File { digest, .. }) = run.layer.get(&ViewPath::new(RESULTS).join(file)) {
                let printed = self.world.store.read_blob(digest)?.replace(workspace.as_bytes(), self.path_of_sources());
                let printed = printed.replace(format!("{WHOLE_CHECKOUT}/.git"), "/forge/.git");
                script += &format!("printf -- '{}'{redirection}\n", as_a_format(&printed));
            }
        }
        Ok(format!("{script}exit {status}\n").into_bytes())
    }

    /// Also gives where that view has the top of the checkout, and the workspace.
    fn view_for_answers(
        &self,
        layers: &[Layer],
        working_folder: &ViewPath,
    ) -> Result<(Self, ViewPath, ViewPath), Error> {
        let (sources, top, workspace) = match self.checkout_above()? {
            None => (Sources::Workspace, ViewPath::sources(), ViewPath::sources()),
            Some(checkout) => {
                let top = ViewPath::new(WHOLE_CHECKOUT);
                let workspace = top.join(self.world.workspace.root.under(&checkout).unwrap_or_default());
                (Sources::Only(Arc::new([(top.clone(), checkout)].into())), top, workspace)
            }
        };
        let mut index = Layers::new(self.world.clock);
        let mut layers = Vec::from_iter(layers.iter().map(|layer| moved(layer, &workspace)));
        // The footprint shows what Git looks for in a folder only if the view has that folder.
        if working_folder.under(ViewPath::sources()).is_none() {
            layers.push(Layer::placing(&Tree::default(), working_folder));
        }
        for (number, layer) in layers.iter().enumerate() {
            index.add(number, String::new(), Visible::from_iter(0..=number), layer);
        }
        let view = Self {
            generation: self.generation.clone(),
            layers: Arc::new(RwLock::new(index)),
            git: GitAccess::Answering,
            compares_times: false,
            ..Self::new(&self.world, Visible::from_iter(0..layers.len()), sources, false)
        };
        Ok((view, top, workspace))
    }

    fn command_that_answers(
        &self,
        question: &GitQuestion,
        top: &ViewPath,
        workspace: &ViewPath,
    ) -> Result<Command, Error> {
        let relocated = |text: &[u8]| BString::from(text.replace("/forge/src", workspace.as_bytes()));
        let mut arguments = Vec::from(["/bin/sh", "-c", SCRIPT, "git"].map(BString::from));
        arguments.extend(question.arguments.iter().map(|argument| relocated(argument)));
        let working_folder = ViewPath::new(relocated(question.working_folder.as_bytes()));
        let mut command = Command::new(arguments, working_folder.clone());

        let own =
            [("TZ", question.time_zone.as_str()), ("GIT_OPTIONAL_LOCKS", "0"), ("GIT_CEILING_DIRECTORIES", "/forge")];
        for (name, value) in FIXED_ENVIRONMENT.into_iter().chain(own) {
            command.environment.insert(name.to_owned(), value.to_owned());
        }
        command.folders = vec![ViewPath::new(RESULTS), working_folder];
        command.timeout = Some(TIMEOUT);
        command.writes_little = true;
        self.mount_packs(top, &mut command, DEEPEST_SUBMODULE)?;
        Ok(command)
    }

    /// Mounts the packs of a repository and of its submodules, which the `trace` sandbox would otherwise copy.
    fn mount_packs(&self, work_tree: &ViewPath, command: &mut Command, depth: usize) -> Result<(), Error> {
        let Some(repository) = self.repository_of(work_tree)? else { return Ok(()) };
        for (place, real) in repository.pack_folders()? {
            command.mounts.push((place, Mount::Bind { real, writable: false }));
        }
        // A submodule that this reading misses is only slower.
        for line in read_if_there(repository.disk(), &repository.work_tree.join(".gitmodules"))?.lines() {
            if let Some(path) = line.trim().strip_prefix(b"path = ")
                && depth > 0
                && !path.contains_str("..")
            {
                self.mount_packs(&work_tree.join(path), command, depth - 1)?;
            }
        }
        Ok(())
    }
}

/// Whether the run has only read, and only in the checkout at `top`.
fn was_a_question(run: &Run, question: &GitQuestion, working_folder: &ViewPath, top: &ViewPath) -> bool {
    let is_expected = |Question { path, ask }: &Question| {
        path.under_forge().is_none()
            || path.under(top).is_some()
            || top.under(path).is_some()
            || (working_folder.under(path).is_some() && *ask != Ask::Content)
            || path.under(RESULTS).is_some()
    };
    let mut changed = run.layer.deleted.clone();
    for (path, _) in run.layer.written.iter().filter(|(_, entry)| !entry.is_folder()) {
        changed.push(ViewPath::forge().join(path));
    }
    let is_an_index = |path: &ViewPath| split_at_git(path).is_some_and(|(_, inside)| inside == b"index");
    let is_harmless =
        |path: &ViewPath| path.under(RESULTS).is_some() || (is_an_index(path) && question.has_any_of(&REFRESHING));

    run.layer.get(&ViewPath::new(RESULTS).join("unread")).is_some()
        && run.footprint.iter().all(is_expected)
        && changed.iter().all(is_harmless)
}

/// What `layer` has under `/forge/src`, put under `folder`.
fn moved(layer: &Layer, folder: &ViewPath) -> Layer {
    let new_place =
        |path: &ViewPath| Some(folder.join(path.under(ViewPath::sources()).filter(|rest| !rest.is_empty())?));
    let mut moved = Layer { deleted: layer.deleted.iter().filter_map(new_place).collect(), ..Layer::default() };
    for (path, entry) in layer.written.iter() {
        if let Some(place) = new_place(&ViewPath::forge().join(path)) {
            moved.insert(&place, entry.clone());
        }
    }
    moved
}

/// The format with which `printf` prints these bytes. It can stand in single quotes.
fn as_a_format(bytes: &[u8]) -> String {
    let mut format = String::new();
    for &byte in bytes {
        match byte {
            b'%' => format += "%%",
            b' '..=b'~' if byte != b'\'' && byte != b'\\' => format.push(char::from(byte)),
            _ => format += &format!("\\{byte:03o}"),
        }
    }
    format
}
