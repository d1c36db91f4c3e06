//! A repository's `.git` as a view has it: history and references, and nothing that can hold a login.
//!
//! It is always a folder of its own, even where the real one is a file that points elsewhere, as in a submodule or a
//! linked worktree. No listing shows it or what is directly in it. Otherwise a recursive glob would depend on how this
//! clone happens to be packed.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use bstr::{BString, ByteSlice};
use forge_cache::{Key, Mode};
use forge_sandbox::{Error, ViewPath};

use super::GitAccess;
use super::reftable::is_a_file_of_references;
use crate::model::{RealPath, Sources};
use crate::view::{ActionView, Disk, ViewEntry};

/// The parts of a repository that are shown as they are, each with all that is under it. All worktrees share them.
const SHARED_PARTS: [&str; 6] = ["info/attributes", "info/grafts", "objects", "packed-refs", "refs", "shallow"];
/// The folders that a view has whether the repository does or not. Projects install their hooks when they configure.
const MADE_UP_FOLDERS: [&str; 5] = ["", "hooks", "info", "logs", "objects/info"];
/// The folder that holds, by number, the other repositories' objects which this one borrows (`git clone --reference`).
const BORROWED: &str = "borrowed";
/// Git's own limit for borrowing from a repository that borrows in turn.
const DEEPEST_BORROWING: usize = 5;

pub(super) struct Repository<'a> {
    pub view: &'a ActionView,
    /// Where the view has the work tree.
    pub place: ViewPath,
    pub work_tree: RealPath,
    /// The folder with this worktree's `HEAD` and index.
    pub own: RealPath,
    /// The folder with the objects and the references. It differs from `own` in a linked worktree.
    pub shared: RealPath,
}

impl ActionView {
    /// The repository whose `.git` is in the folder `place` of the view.
    pub(super) fn repository_of(&self, place: &ViewPath) -> Result<Option<Repository<'_>>, Error> {
        let work_tree = match (self.git, &self.sources) {
            (GitAccess::Hidden, _) | (GitAccess::Shown, Sources::Only(_)) => None,
            // A module that looks for `.git` in each folder above the sources comes here.
            (GitAccess::Shown, _) if *place == ViewPath::forge() => self.checkout_above()?,
            _ => self.real_path(place),
        };
        let Some(work_tree) = work_tree else { return Ok(None) };
        let disk = &self.generation.disk;
        let pointer = work_tree.join(".git");
        let own = match read_if_there(disk, &pointer)?.trim().strip_prefix(b"gitdir: ") {
            Some(elsewhere) => followed(&work_tree, elsewhere),
            None => pointer,
        };
        let Some(own) = real_folder(disk, &own)? else { return Ok(None) };
        let shared = followed(&own, read_if_there(disk, &own.join("commondir"))?.trim());
        let Some(shared) = real_folder(disk, &shared)? else { return Ok(None) };
        Ok(Some(Repository { view: self, place: place.clone(), work_tree, own, shared }))
    }
}

impl Repository<'_> {
    pub fn disk(&self) -> &Disk {
        &self.view.generation.disk
    }

    /// What is at the path `inside` of `.git`.
    pub fn find(&self, inside: &[u8]) -> Result<Option<ViewEntry>, Error> {
        if MADE_UP_FOLDERS.iter().chain([&BORROWED]).any(|folder| folder.as_bytes() == inside) {
            return Ok(Some(ViewEntry::FOLDER));
        }
        if is_a_file_of_references(inside) && self.has_a_reftable()? {
            return self.find_in_place_of_a_reftable(inside);
        }
        let state = &self.view.generation.git;
        let made_up = match inside {
            b"config" => state.made_once(Key::of(&("config", &self.shared)), || self.config())?,
            b"index" if self.disk().resolve(&self.own.join("index"))?.is_none() => return Ok(None),
            b"index" => self.index()?,
            // Projects name the log only to be rebuilt after a commit, and it can hold the address of a `git pull`.
            b"logs/HEAD" => [].into(),
            b"info/exclude" => state.made_once(Key::of(&("ignored", &self.shared)), || self.ignored())?,
            b"objects/info/alternates" => {
                let lines = (0..self.borrowed()?.len()).map(|number| format!("../{BORROWED}/{number}\n"));
                String::from_iter(lines).into_bytes().into()
            }
            _ => {
                let Some(real) = self.real_path(inside)? else { return Ok(None) };
                return Ok(self.disk().resolve(&real)?.map(ViewEntry::from));
            }
        };
        Ok(Some(ViewEntry::MadeUp(made_up, Mode::FILE)))
    }

    /// The user's own patterns for ignored files, and then this clone's. Without them an editor's files would make the
    /// checkout seem dirty.
    fn ignored(&self) -> Result<Vec<u8>, Error> {
        let mut usual = std::env::var_os("XDG_CONFIG_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        usual = usual.or_else(|| Some(std::env::home_dir()?.join(".config")));
        let usual = usual.unwrap_or_default().join("git/ignore");
        let named = self
            .run_git(&["config", "--type=path", "--default", &usual.to_string_lossy(), "core.excludesFile"], |_| {})?;
        let of_the_user = read_if_there(self.disk(), &followed(&self.work_tree, named.trim()))?;
        let of_the_clone = read_if_there(self.disk(), &self.shared.join("info/exclude"))?;
        Ok(if of_the_user.is_empty() { of_the_clone } else { bstr::join("\n", [of_the_user, of_the_clone]) })
    }

    /// The names that the folder `inside` of `.git` may have.
    pub fn names_in(&self, inside: &[u8]) -> Result<Vec<BString>, Error> {
        let Some(real) = self.real_path(inside)? else { return Ok(Vec::new()) };
        match self.disk().resolve(&real)? {
            Some(folder) => Ok(self.disk().list(&folder)?.iter().map(|(name, _)| name.clone()).collect()),
            None => Ok(Vec::new()),
        }
    }

    /// Where the path `inside` of `.git` is on the disk, if it is shown.
    fn real_path(&self, inside: &[u8]) -> Result<Option<RealPath>, Error> {
        let path = ViewPath::new(inside);
        if inside == b"HEAD" {
            return Ok(Some(self.own.join(inside)));
        }
        for (number, objects) in self.borrowed()?.iter().enumerate() {
            if let Some(rest) = path.under(format!("/{BORROWED}/{number}")) {
                return Ok(if rest.starts_with(b"info") { None } else { Some(objects.join(rest)) });
            }
        }
        let is_shown = SHARED_PARTS.iter().any(|part| path.under(format!("/{part}")).is_some());
        Ok((is_shown && path.under("/objects/info").is_none()).then(|| self.shared.join(inside)))
    }

    /// The folders of objects that this repository borrows.
    fn borrowed(&self) -> Result<Vec<RealPath>, Error> {
        let mut borrowed = Vec::new();
        let mut borrowers = vec![self.shared.join("objects")];
        for _ in 0..DEEPEST_BORROWING {
            for objects in std::mem::take(&mut borrowers) {
                let list = read_if_there(self.disk(), &objects.join("info/alternates"))?;
                for line in list.lines().filter(|line| !line.is_empty() && !line.starts_with(b"#")) {
                    borrowers.extend(real_folder(self.disk(), &followed(&objects, line))?);
                }
            }
            borrowed.extend_from_slice(&borrowers);
        }
        Ok(borrowed)
    }

    /// Each folder of packs: where the view has it, and where it really is.
    pub fn pack_folders(&self) -> Result<Vec<(ViewPath, RealPath)>, Error> {
        let mut folders = Vec::new();
        let borrowed = (0..self.borrowed()?.len()).map(|number| format!("{BORROWED}/{number}/pack"));
        for inside in borrowed.chain(["objects/pack".to_owned()]) {
            if let Some(path) = self.real_path(inside.as_bytes())?
                && let Some(real) = real_folder(self.disk(), &path)?
            {
                folders.push((self.place.join(".git").join(inside), real));
            }
        }
        Ok(folders)
    }

    /// Runs this machine's Git on the real repository, and gives what it prints. `arguments` are forge's own.
    pub fn run_git(&self, arguments: &[&str], prepare: impl FnOnce(&mut Command)) -> Result<Vec<u8>, Error> {
        let mut git = git_in(&self.work_tree);
        git.arg("--git-dir").arg(self.own.as_path()).arg("--work-tree").arg(self.work_tree.as_path());
        prepare(git.args(arguments));
        let why = match git.output() {
            Ok(output) if output.status.success() => return Ok(output.stdout),
            Ok(output) => output.stderr.trim().to_str_lossy().into_owned(),
            Err(error) => error.to_string(),
        };
        Err(Error::Unanswerable {
            why: format!("it asks about the repository in {}, and `git {}` fails: {why}", self.work_tree, arguments[0]),
            hint: "make `git status` work there, or set `git = False` on the `cmake_project`".into(),
        })
    }
}

/// This machine's Git in `folder`, set up so that it starts no hook or daemon, and writes a plain index.
pub(in crate::view) fn git_in(folder: &RealPath) -> Command {
    let mut git = Command::new("git");
    for setting in ["core.fsmonitor", "core.splitIndex", "core.untrackedCache", "index.sparse", "index.skipHash"] {
        git.args(["-c", &format!("{setting}=false")]);
    }
    // In many CI containers the checkout belongs to another user.
    git.args(["-c", "core.hooksPath=/dev/null", "-c", "safe.directory=*"]);
    // A hook that calls forge has these set for its own repository.
    for name in ["GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"] {
        git.env_remove(name);
    }
    git.current_dir(folder.as_path()).stdin(Stdio::null());
    git
}

/// A path that one of Git's files names, which may be relative to `folder`.
fn followed(folder: &RealPath, path: &[u8]) -> RealPath {
    if path.starts_with(b"/") { RealPath::new(path) } else { folder.join(path) }
}

fn real_folder(disk: &Disk, path: &RealPath) -> Result<Option<RealPath>, Error> {
    Ok(disk.resolve(path)?.filter(|seen| seen.signature.is_folder()).map(|seen| seen.path.clone()))
}

/// No bytes if `path` leads to no file.
pub(super) fn read_if_there(disk: &Disk, path: &RealPath) -> Result<Vec<u8>, Error> {
    match disk.resolve(path)? {
        Some(file) if file.signature.is_file() => Ok(disk.read(&file)?),
        _ => Ok(Vec::new()),
    }
}
