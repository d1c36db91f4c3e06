//! Which targets the changes since a commit may affect.
//!
//! Each target is looked up as the checkout is now, and nothing runs. It is unaffected only if all its actions are
//! hits, none of them has looked at a changed path, and it is declared as it was.

use std::collections::{BTreeSet, HashMap};
use std::process::{Command, Stdio};
use std::sync::Arc;

use bstr::ByteSlice;
use forge_cache::Store;
use forge_engine::{
    Account, Blame, Builds, Expansion, Learnt, Limits, Policy, Problem, RealPath, Results, ViewPath, Workspace, World,
};
use forge_rules::{Catalogue, Plan, Request};

use crate::session::{Session, bring_up_to_date};

struct Changes {
    commit: String,
    is_head: bool,
    /// As they are in the sandbox.
    edited: BTreeSet<ViewPath>,
    /// The files and folders that have come, gone or changed their kind.
    moved: BTreeSet<ViewPath>,
}

pub fn git(root: &RealPath, arguments: &[&str]) -> Result<Vec<u8>, Problem> {
    let output = Command::new("git").args(arguments).current_dir(root.as_path()).stdin(Stdio::null()).output();
    let output =
        output.map_err(|error| Problem::new(Blame::Machine, format!("cannot run git: {error}")).hint("install it"))?;
    let failure = || Problem::input(format!("git {}: {}", arguments[0], output.stderr.trim().as_bstr()));
    output
        .status
        .success()
        .then(|| output.stdout.clone())
        .ok_or_else(|| failure().hint("in a shallow clone, fetch that commit first"))
}

impl Changes {
    fn since(revision: &str, workspace: &Workspace) -> Result<Self, Problem> {
        let root = &workspace.root;
        let resolve =
            |name: &str| git(root, &["rev-parse", "--verify", "--end-of-options", &format!("{name}^{{commit}}")]);
        let commit = resolve(revision)
            .map_err(|problem| problem.about(format!("`{revision}` is no commit here")))?
            .trim()
            .as_bstr()
            .to_string();
        let paths = |arguments: &[&str]| {
            let listed = git(root, arguments)?;
            let names = listed.split_str("\0").filter(|name| !name.is_empty() && !workspace.excludes(&root.join(name)));
            Ok::<_, Problem>(BTreeSet::from_iter(names.map(|name| ViewPath::sources().join(name))))
        };
        let (mut edited, mut moved) = (BTreeSet::new(), paths(&["ls-files", "-z", "--others", "--exclude-standard"])?);
        let raw = git(
            root,
            &["diff", "-z", "--raw", "--relative", "--no-renames", "--ignore-submodules=none", &commit, "--"],
        )?;
        for pair in
            Vec::from_iter(raw.split_str("\0")).chunks_exact(2).filter(|pair| !workspace.excludes(&root.join(pair[1])))
        {
            let is_an_edit = [&b":100644 100644"[..], b":100755 100755"].iter().any(|modes| pair[0].starts_with(modes));
            if is_an_edit { &mut edited } else { &mut moved }.insert(ViewPath::sources().join(pair[1]));
        }
        let folders = paths(&["ls-tree", "-z", "-r", "-d", "--name-only", &commit])?;
        let above =
            BTreeSet::from_iter(moved.iter().flat_map(|path| std::iter::successors(path.parent(), ViewPath::parent)));
        for folder in above {
            let relative = folder.under(ViewPath::sources()).filter(|relative| !relative.is_empty());
            moved.extend(
                relative
                    .filter(|it| root.join(it).as_path().is_dir() != folders.contains(&folder))
                    .map(|_| folder.clone()),
            );
        }
        Ok(Self { is_head: resolve("HEAD")?.trim() == commit.as_bytes(), commit, edited, moved })
    }

    fn all(&self) -> impl Iterator<Item = &ViewPath> {
        self.edited.iter().chain(&self.moved)
    }

    fn touch(&self, path: &ViewPath, learnt: Learnt) -> bool {
        let is_listed = || {
            self.moved
                .range(path..)
                .take_while(|it| it.as_bytes().starts_with(path.as_bytes()))
                .any(|it| it.parent().as_ref() == Some(path))
        };
        // A submodule is one path to Git, and anything in it may be what changed.
        std::iter::successors(Some(path.clone()), ViewPath::parent).any(|path| self.moved.contains(&path))
            || (learnt >= Learnt::Size && self.edited.contains(path))
            || (learnt == Learnt::Content && is_listed())
    }

    /// The targets that are declared in another way than they were, or name a changed source.
    fn redeclared(
        &self,
        now: &mut Catalogue,
        labels: &BTreeSet<String>,
        store: &Arc<Store>,
        root: &RealPath,
        request: &Request,
    ) -> Result<BTreeSet<String>, Problem> {
        // These change what a rule does with the same attributes.
        if self
            .all()
            .any(|path| [".star", "/forge.lock", "/forge.toml"].iter().any(|end| path.as_bytes().ends_with_str(end)))
        {
            return Ok(labels.clone());
        }
        let (scratch, mut before) = (store.scratch()?, None);
        if !self.moved.is_empty() || self.all().any(|path| path.name() == "BUILD.forge") {
            let (old_root, tar) = (RealPath::from(scratch.path()), scratch.path().join("old.tar"));
            git(root, &["archive", "--output", &tar.to_string_lossy(), &self.commit, "."])?;
            tar::Archive::new(fs_err::File::open(&tar)?).unpack(scratch.path())?;
            fs_err::remove_file(tar)?;
            before =
                Some(Catalogue::new(&World::new(store.clone(), Workspace::new(old_root, Vec::new()), None), request)?);
        }
        let mut found = BTreeSet::new();
        for label in labels {
            let declared = now.get(label)?;
            let names = |source: &String| self.all().any(|path| path.under(ViewPath::sources().join(source)).is_some());
            let is_other = before
                .as_mut()
                .is_some_and(|before| !before.get(label).is_ok_and(|old| old.fingerprint == declared.fingerprint));
            found.extend(
                (is_other || declared.whole_sources.iter().any(names) || (declared.is_stamped && !self.is_head))
                    .then(|| label.clone()),
            );
        }
        Ok(found)
    }
}

/// Among the session's targets.
pub fn since(revision: &str, session: &Session<'_>, store: &Arc<Store>) -> Result<BTreeSet<String>, Problem> {
    let (world, request) = (&World::new(store.clone(), session.settings.workspace(), None), session.request()?);
    let (changes, mut plan) = (Changes::since(revision, &world.workspace)?, Plan::new(world, &request)?);
    let nodes_of = |target: &forge_rules::Requested| Vec::from_iter(target.nodes().chain(target.tests.iter().copied()));
    let policy = Policy::without_tests(Builds::Skip, session.settings.sandbox_choice());
    let (roots, limits) =
        (Vec::from_iter(plan.targets.iter().flat_map(nodes_of)), Limits { keep_going: true, ..session.limits(store) });
    // Whatever goes wrong here leaves its targets unknown, and is reported when they are built.
    let context = Expansion { graph: &mut plan.graph, world, events: &mut |_| {} };
    bring_up_to_date(context, &roots, &Results::new(store.clone(), None), policy, None, &limits)?;

    let mut catalogue = Catalogue::new(world, &request)?;
    let labels = catalogue.closure(plan.targets.iter().map(|target| target.label.to_string()))?;
    let redeclared = changes.redeclared(&mut catalogue, &labels, store, &world.workspace.root, &request)?;
    let (mut known, mut affected) = (HashMap::new(), BTreeSet::new());
    let mut is_touched = |account| {
        *known.entry(account).or_insert_with(|| {
            let questions = Account::load(store, &account).and_then(|account| account.questions(store));
            questions.is_none_or(|all| {
                all.iter().any(|(path, learnt)| path.under("/forge/src").is_some() && changes.touch(path, *learnt))
            })
        })
    };
    for target in &plan.targets {
        let label = target.label.to_string();
        let accounts = plan.graph.accounts_under(nodes_of(target));
        if accounts.is_none_or(|all| all.into_iter().any(&mut is_touched))
            || !catalogue.closure([label.clone()])?.is_disjoint(&redeclared)
        {
            affected.insert(label);
        }
    }
    Ok(affected)
}
