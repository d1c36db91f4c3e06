//! Git repositories, through the user's own `git`, and so with their credentials, proxies and `insteadOf` mirrors.
//!
//! Files are read from git's objects and never checked out, so no filter or line-ending setting can change them.

mod history;

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use bstr::{BString, ByteSlice};
use forge_cache::{Entry, Mode, Tree};
use tempfile::TempDir;

use crate::{Error, Fault, FetchContext, File, Result, request_log};

const DEEPEST_SUBMODULE: usize = 16;

pub(crate) fn pin(context: &FetchContext<'_>, remote: &str, reference: &str, submodules: bool) -> Result<Vec<File>> {
    let repository = Repository::new(context, remote, true)?;
    let commit = repository.fetch(reference)?.ok_or_else(|| {
        Fault::Request
            .error(format!("{} has no branch, tag or commit `{reference}`", repository.shown()), "check `ref`")
    })?;
    // It is here already, and the next build would fetch it again.
    context.store.remember_everywhere(&recipe(&commit, submodules), || repository.files(&commit, submodules, 0))?;
    Ok(vec![File { name: "commit".into(), version: commit, ..File::default() }])
}

pub(crate) fn tree(context: &FetchContext<'_>, remote: &str, commit: &str, submodules: bool) -> Result<Tree> {
    let fetched = context.store.remember_everywhere(&recipe(commit, submodules), || {
        Repository::new(context, remote, true)?.fetch_files(commit, submodules, 0)
    });
    // The first release stored a repository's files alone. They still serve every build that does not ask Git.
    fetched.or_else(|error| {
        let mut files: Tree = context.store.remember_everywhere(&("git tree", 1, commit, submodules), || Err(error))?;
        let digest = context.store.add_bytes(b"gitdir: /forge/git/unfetched\n")?;
        files.insert(b".git", Entry::File { digest, mode: Mode::FILE });
        Ok(files)
    })
}

fn recipe(commit: &str, submodules: bool) -> impl serde::Serialize {
    ("git tree", 2, commit, submodules)
}

/// An empty bare repository, to fetch `remote` into.
struct Repository<'a> {
    context: &'a FetchContext<'a>,
    folder: TempDir,
    remote: String,
    /// Whether the user chose `remote`, or something on this machine did. Git allows fewer protocols to strangers.
    is_trusted: bool,
}

fn is_local(remote: &str) -> bool {
    remote.starts_with("file://") || !remote.split('/').next().unwrap_or_default().contains(':')
}

impl<'a> Repository<'a> {
    fn new(context: &'a FetchContext<'a>, remote: &str, is_trusted: bool) -> Result<Self> {
        let is_path = is_local(remote) && !remote.starts_with("file://");
        let remote =
            if is_path { context.folder.join(remote).to_string_lossy().into_owned() } else { remote.to_owned() };
        let repository = Self { context, folder: context.store.scratch()?, remote, is_trusted };
        context.client.check_online(&repository.shown())?;
        repository.run(&["init", "--bare", "--quiet", "--template="])?.map_err(|why| repository.failed(&why))?;
        Ok(repository)
    }

    /// Without a password.
    fn shown(&self) -> String {
        match url::Url::parse(&self.remote) {
            Ok(url) if url.has_host() => format!("{}{}", crate::context::host_of(&url), url.path()),
            // A password with a `#` or a `/` in it makes the whole no URL.
            Err(_) if self.remote.contains("://") => self.remote.rsplit('@').next().unwrap_or_default().to_owned(),
            _ => self.remote.clone(),
        }
    }

    fn failed(&self, why: &str) -> Error {
        let message = format!("cannot fetch {}: {}", self.shown(), why.replace(&self.remote, &self.shown()));
        Fault::Machine.error(
            message,
            "forge uses your own git and its credentials: check that `git ls-remote` of it works without asking",
        )
    }

    fn git(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new("git");
        command.arg("--git-dir").arg(self.folder.path()).args(["-c", "gc.auto=0", "-c", "maintenance.auto=false"]);
        // A hook that calls forge has these set for its own repository.
        for variable in
            ["GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_OBJECT_DIRECTORY", "GIT_COMMON_DIR", "GIT_DEFAULT_HASH"]
        {
            command.env_remove(variable);
        }
        command.env("GIT_TERMINAL_PROMPT", "0").env("GIT_PROTOCOL_FROM_USER", if self.is_trusted { "1" } else { "0" });
        command.args(arguments).current_dir(Path::new("/")).stdin(Stdio::null());
        command
    }

    /// What git printed, or what it complained of.
    fn run(&self, arguments: &[&str]) -> Result<Result<BString, String>> {
        let output = self.git(arguments).output();
        let output = output.map_err(|error| Fault::Machine.error(format!("cannot run git: {error}"), "install git"))?;
        Ok(if output.status.success() {
            Ok(output.stdout.into())
        } else {
            Err(output.stderr.trim().to_str_lossy().into())
        })
    }

    /// As [`Self::run`], for a `git fetch`, which goes into the debug log.
    fn run_fetch(&self, arguments: &[&str]) -> Result<Result<BString, String>> {
        let started = Instant::now();
        let outcome = self.run(arguments);
        request_log::git_fetch(&self.remote, matches!(outcome, Ok(Ok(_))), started);
        outcome
    }

    /// The commit that `reference` names, if the remote has one.
    fn fetch(&self, reference: &str) -> Result<Option<String>> {
        let name = self.shown();
        self.context.observer.progress(&name, 0, None);
        let fetch = || {
            let shallow =
                self.run_fetch(&["fetch", "--quiet", "--no-tags", "--depth=1", "--", &self.remote, reference])?;
            if shallow.is_ok() {
                return Ok("FETCH_HEAD");
            }
            // Some servers give only what a branch or a tag names, and none knows a commit by its first digits.
            let everything =
                ["fetch", "--quiet", "--", &self.remote, "+refs/heads/*:refs/heads/*", "+refs/tags/*:refs/tags/*"];
            self.run_fetch(&everything)?.map(|_| reference).map_err(|why| self.failed(&why))
        };
        let fetched = fetch();
        self.context.observer.ended(&name);
        let commit = self.run(&["rev-parse", "--verify", "--end-of-options", &format!("{}^{{commit}}", fetched?)])?;
        Ok(commit.ok().map(|commit| commit.trim().to_str_lossy().into_owned()))
    }

    fn fetch_files(&self, commit: &str, submodules: bool, depth: usize) -> Result<Tree> {
        self.context.observer.note(format!("fetching {}", self.shown()));
        let gone =
            || Fault::Request.error(format!("{} has no commit {commit}", self.shown()), self.context.update_hint());
        self.fetch(commit)?.filter(|found| found == commit).ok_or_else(gone)?;
        self.files(commit, submodules, depth)
    }

    fn files(&self, commit: &str, submodules: bool, depth: usize) -> Result<Tree> {
        let listing = self.run(&["ls-tree", "-r", "-z", "--full-tree", commit])?.map_err(|why| self.failed(&why))?;
        let (mut blobs, mut tree) = (Vec::new(), Tree::default());
        for line in listing.split_str("\0").filter(|line| !line.is_empty()) {
            let (about, path) = line.split_once_str("\t").unwrap_or_default();
            let [mode, _, id] = about.fields().collect::<Vec<_>>()[..] else { continue };
            if path.split_str("/").any(|name| matches!(name, b"" | b"." | b".." | b".git")) {
                return Err(Fault::Content.error(
                    format!("the path {} leads out of {}", path.as_bstr(), self.shown()),
                    "do not trust that repository",
                ));
            } else if mode != b"160000" {
                blobs.push((path, mode, id));
                continue;
            }
            tree.insert(path, Entry::FOLDER);
            if submodules && let Some(inner) = self.submodule(commit, path, &id.to_str_lossy(), depth)? {
                inner.iter().for_each(|(rest, entry)| tree.insert(&[path, b"/", rest].concat(), entry.clone()));
            }
        }
        self.read_blobs(&blobs, &mut tree)?;
        self.add_history(commit, &mut tree)?;
        Ok(tree)
    }

    /// Each is a path, a mode and an object's id.
    fn read_blobs(&self, blobs: &[(&[u8], &[u8], &[u8])], tree: &mut Tree) -> Result<()> {
        let (store, mut ids) = (self.context.store, self.context.store.temporary_file()?);
        ids.write_all(&bstr::concat(blobs.iter().flat_map(|&(_, _, id)| [id, b"\n"])))?;
        let (answers, pipe) = std::io::pipe()?;
        let mut git = self.git(&["cat-file", "--batch=%(objectsize)"]).stdin(ids.reopen()?).stdout(pipe).spawn()?;
        let mut answers = BufReader::new(answers);
        let read = blobs.iter().try_for_each(|&(path, mode, _)| {
            let (mut header, incomplete) =
                (String::new(), || self.failed(&format!("git did not give {}", path.as_bstr())));
            answers.read_line(&mut header)?;
            let digest = store.add_reader(answers.by_ref().take(header.trim().parse().map_err(|_| incomplete())?))?;
            answers.read_exact(&mut [0]).map_err(|_| incomplete())?;
            let entry = match mode {
                b"120000" => Entry::Link(store.read_blob(&digest)?.into()),
                _ => Entry::File { digest, mode: Mode::usual(mode == b"100755") },
            };
            tree.insert(path, entry);
            Ok(())
        });
        drop(answers);
        git.wait()?;
        read
    }

    /// `None` for one that git would leave empty too.
    fn submodule(&self, commit: &str, path: &[u8], its_commit: &str, depth: usize) -> Result<Option<Tree>> {
        if depth == DEEPEST_SUBMODULE {
            return Err(Fault::Content.error(
                format!("submodules are nested more than {DEEPEST_SUBMODULE} deep"),
                "set `submodules = False`",
            ));
        }
        let listed =
            self.run(&["config", "-z", "--list", "--blob", &format!("{commit}:.gitmodules")])?.unwrap_or_default();
        let settings = || listed.split_str("\0").filter_map(|setting| setting.split_once_str("\n"));
        let section = settings().find_map(|(key, value)| key.strip_suffix(b".path").filter(|_| value == path));
        let setting = |name: &[u8]| {
            settings().find(|(key, _)| section.and_then(|section| key.strip_prefix(section)) == Some(name))
        };
        let is_switched_off = setting(b".update").is_some_and(|(_, value)| value == b"none");
        let Some((_, url)) = setting(b".url").filter(|_| !is_switched_off) else { return Ok(None) };
        let remote = beside(&self.remote, &url.to_str_lossy());
        let fetch = || {
            Repository::new(self.context, &remote, self.is_trusted && is_local(&self.remote))?.fetch_files(
                its_commit,
                true,
                depth + 1,
            )
        };
        self.context.store.remember(&recipe(its_commit, true), fetch).map(Some)
    }
}

/// A submodule's URL may start from that of its parent.
fn beside(parent: &str, url: &str) -> String {
    if !url.starts_with("./") && !url.starts_with("../") {
        return url.to_owned();
    }
    let mut joined = format!("{}/", parent.trim_end_matches('/'));
    for name in url.split('/').filter(|name| !matches!(*name, "" | ".")) {
        match name {
            ".." => {
                joined.truncate(joined.trim_end_matches('/').rfind(['/', ':']).map_or(0, |separator| separator + 1))
            }
            _ => joined += &format!("{name}/"),
        }
    }
    joined.trim_end_matches('/').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_relative_submodule_is_found_from_any_kind_of_remote() {
        assert_eq!(beside("https://example.com/team/a.git/", "../b.git"), "https://example.com/team/b.git");
        assert_eq!(beside("git@example.com:team/a", "../../other/b"), "git@example.com:other/b");
        assert_eq!(beside("/srv/a", "./b"), "/srv/a/b");
        assert_eq!(beside("/srv/a", "https://example.com/b"), "https://example.com/b");
    }
}
