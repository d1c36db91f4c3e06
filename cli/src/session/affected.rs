//! Which targets the changes since a commit may affect.
//!
//! Each target is looked up as the checkout is now, and nothing runs. A target is unaffected only if all its actions are
//! hits, none of them has looked at a changed path, and it is declared as it was.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::{Digest, Store};
use forge_engine::{
    BuildPolicy, ExecutionRecord, Knowledge, NodeId, Policy, Problem, RealPath, ViewPath, Workspace, World,
    is_about_git,
};
use forge_rules::{Catalogue, Plan, Request, Requested};

use super::Session;
use crate::driver::Driver;
use crate::git::{git, list_paths};

/// The labels of those among the session's targets that may be affected.
pub fn since(revision: &str, session: &Session<'_>, store: &Arc<Store>) -> Result<BTreeSet<String>, Problem> {
    let world = &World::new(store.clone(), session.settings.workspace());
    let request = session.request()?;
    let changes = Changes::since(revision, &world.workspace)?;
    let mut plan = Plan::new(world, &request)?;

    let roots = Vec::from_iter(plan.targets.iter().flat_map(nodes_of));
    let mut driver = Driver::new(world, session.settings, Policy::without_tests(BuildPolicy::Skip));
    driver.limits.keep_going = true;
    // Whatever goes wrong here leaves its targets unknown, and is reported when they are built.
    driver.run(&mut plan.graph, &roots, &mut |_| {})?;

    let mut catalogue = Catalogue::new(world, &request)?;
    let labels = catalogue.closure(plan.targets.iter().map(|target| target.label.to_string()))?;
    let redeclared = changes.redeclared(&mut catalogue, &labels, world, &request)?;
    // Targets share most of their actions, so each record is read once.
    let mut known = HashMap::new();
    let mut is_touched = |record| *known.entry(record).or_insert_with(|| changes.touch_run(&record, store));
    let mut affected = BTreeSet::new();
    for target in &plan.targets {
        let label = target.label.to_string();
        let has_a_touched_action = match plan.graph.records_under(nodes_of(target)) {
            Some(records) => records.into_iter().any(&mut is_touched),
            None => true,
        };
        if has_a_touched_action || !catalogue.closure([label.clone()])?.is_disjoint(&redeclared) {
            affected.insert(label);
        }
    }
    Ok(affected)
}

fn asks_git(path: &ViewPath, learnt: Knowledge) -> bool {
    is_about_git(path) && learnt == Knowledge::Content && path.under(ViewPath::build()).is_none()
}

fn nodes_of(target: &Requested) -> Vec<NodeId> {
    target.nodes().chain(target.tests.iter().copied()).collect()
}

/// How the checkout differs from a commit. The paths are those in a sandbox.
struct Changes {
    commit: String,
    is_head: bool,
    /// The files whose content has changed.
    edited: BTreeSet<ViewPath>,
    /// The files and folders that have come, gone or changed their kind.
    moved: BTreeSet<ViewPath>,
}

fn resolve(name: &str, root: &RealPath) -> Result<String, Problem> {
    let printed = git(root, &["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{commit}}")])?;
    Ok(printed.trim().as_bstr().to_string())
}

fn listed_by_git(arguments: &[&str], workspace: &Workspace) -> Result<BTreeSet<ViewPath>, Problem> {
    Ok(list_paths(workspace, arguments)?.iter().map(|name| ViewPath::sources().join(name)).collect())
}

impl Changes {
    fn since(revision: &str, workspace: &Workspace) -> Result<Self, Problem> {
        let root = &workspace.root;
        let commit =
            resolve(revision, root).map_err(|problem| problem.about(format!("`{revision}` is no commit here")))?;
        let mut edited = BTreeSet::new();
        let mut moved = listed_by_git(&["ls-files", "-z", "--others", "--exclude-standard"], workspace)?;

        // For each path Git prints a field that starts with its old and its new mode, and then the path.
        let diff = ["diff", "-z", "--raw", "--relative", "--no-renames", "--ignore-submodules=none", &commit, "--"];
        let printed = git(root, &diff)?;
        let mut fields = printed.split_str("\0");
        while let (Some(modes), Some(name)) = (fields.next(), fields.next()) {
            if workspace.excludes(&root.join(name)) {
                continue;
            }
            if modes.starts_with(b":100644 100644") || modes.starts_with(b":100755 100755") {
                edited.insert(ViewPath::sources().join(name));
            } else {
                moved.insert(ViewPath::sources().join(name));
            }
        }

        // Git lists no folders, so those that have come or gone are found from the files in them.
        let old_folders = listed_by_git(&["ls-tree", "-z", "-r", "-d", "--name-only", &commit], workspace)?;
        let above = moved.iter().flat_map(|path| std::iter::successors(path.parent(), ViewPath::parent));
        for folder in BTreeSet::from_iter(above) {
            if let Some(relative) = folder.under(ViewPath::sources())
                && !relative.is_empty()
                && root.join(relative).as_path().is_dir() != old_folders.contains(&folder)
            {
                moved.insert(folder);
            }
        }
        Ok(Self { is_head: resolve("HEAD", root)? == commit, commit, edited, moved })
    }

    fn all(&self) -> impl Iterator<Item = &ViewPath> {
        self.edited.iter().chain(&self.moved)
    }

    /// Whether the run with this execution record has looked at anything that changed. So it has if the record is lost.
    fn touch_run(&self, record: &Digest, store: &Store) -> bool {
        let Some(questions) = ExecutionRecord::load(store, record).and_then(|record| record.questions(store)) else {
            return true;
        };
        questions.iter().any(|(path, learnt)| path.under("/forge/src").is_some() && self.touch(path, *learnt))
            || (self.may_change_git_answers() && questions.iter().any(|(path, learnt)| asks_git(path, *learnt)))
    }

    fn may_change_git_answers(&self) -> bool {
        !self.is_head || self.all().next().is_some()
    }

    /// Whether an action that has learnt this much about a path would have learnt something else at the commit.
    fn touch(&self, path: &ViewPath, learnt: Knowledge) -> bool {
        let has_another_listing = || {
            let mut near = self
                .moved
                .range::<ViewPath, _>(path..)
                .take_while(|moved| moved.as_bytes().starts_with(path.as_bytes()));
            near.any(|moved| moved.parent().as_ref() == Some(path))
        };
        // A submodule is one path to Git, and anything in it may be what changed.
        std::iter::successors(Some(path.clone()), ViewPath::parent).any(|path| self.moved.contains(&path))
            || (learnt >= Knowledge::Size && self.edited.contains(path))
            || (learnt == Knowledge::Content && has_another_listing())
    }

    /// The targets that are declared in another way than they were, or name a changed source.
    fn redeclared(
        &self,
        now: &mut Catalogue,
        labels: &BTreeSet<String>,
        world: &World,
        request: &Request,
    ) -> Result<BTreeSet<String>, Problem> {
        // These files change what a rule does with the same attributes.
        let ends = [".star", "/forge.lock", "/forge.toml"];
        if self.all().any(|path| ends.iter().any(|end| path.as_bytes().ends_with_str(end))) {
            return Ok(labels.clone());
        }
        let scratch = world.store.scratch()?;
        let mut before = None;
        if !self.moved.is_empty() || self.all().any(|path| path.name() == "BUILD.forge") {
            before = Some(self.load_the_commit(scratch.path().into(), world, request)?);
        }

        let mut redeclared = BTreeSet::new();
        for label in labels {
            let declared = now.get(label)?;
            let has_other_attributes = match &mut before {
                Some(before) => !before.get(label).is_ok_and(|old| old.fingerprint == declared.fingerprint),
                None => false,
            };
            let has_changed =
                |source: &String| self.all().any(|path| path.under(ViewPath::sources().join(source)).is_some());
            let has_another_stamp = declared.is_stamped && !self.is_head;
            if has_other_attributes || declared.whole_sources.iter().any(has_changed) || has_another_stamp {
                redeclared.insert(label.clone());
            }
        }
        Ok(redeclared)
    }

    /// Unpacks the commit into the empty `folder`, and gives its targets.
    fn load_the_commit(&self, folder: RealPath, world: &World, request: &Request) -> Result<Catalogue, Problem> {
        let tar = folder.as_path().join("old.tar");
        git(&world.workspace.root, &["archive", "--output", &tar.to_string_lossy(), &self.commit, "."])?;
        tar::Archive::new(fs_err::File::open(&tar)?).unpack(folder.as_path())?;
        fs_err::remove_file(tar)?;
        Catalogue::new(&World::new(world.store.clone(), Workspace::new(folder, Vec::new())), request)
    }
}
