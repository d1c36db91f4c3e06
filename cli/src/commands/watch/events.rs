//! The changes to a workspace's files, as inotify reports them.

use std::collections::HashMap;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;

use forge_engine::{Blame, Problem, RealPath, Workspace};
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::inotify::{AddWatchFlags, InitFlags, Inotify, WatchDescriptor};
use walkdir::WalkDir;

/// An editor saves in several steps, and Git changes many files. A burst is over after so many quiet milliseconds.
const QUIET_MILLISECONDS: u8 = 4;
/// A burst that goes on and on is cut off after so many reads.
const MOST_READS_IN_A_BURST: usize = 200;

/// A write counts only once its file is closed, so that a growing log starts no build.
const CHANGES: AddWatchFlags = AddWatchFlags::IN_CLOSE_WRITE
    .union(AddWatchFlags::IN_ATTRIB)
    .union(AddWatchFlags::IN_CREATE)
    .union(AddWatchFlags::IN_DELETE)
    .union(AddWatchFlags::IN_MOVE);

pub(super) struct FileEvents {
    inotify: Inotify,
    workspace: Workspace,
    folders: HashMap<WatchDescriptor, RealPath>,
}

impl FileEvents {
    pub fn start(workspace: Workspace) -> Result<Self, Problem> {
        let inotify = Inotify::init(InitFlags::IN_CLOEXEC).map_err(cannot_watch)?;
        let mut events = Self { inotify, workspace, folders: HashMap::new() };
        events.watch_all_under(&events.workspace.root.clone())?;
        Ok(events)
    }

    fn watch_all_under(&mut self, top: &RealPath) -> Result<(), Problem> {
        let walk = WalkDir::new(top.as_path()).into_iter();
        let is_a_source_folder =
            |found: &walkdir::DirEntry| found.file_type().is_dir() && !self.workspace.excludes(&found.path().into());
        for folder in walk.filter_entry(is_a_source_folder).flatten() {
            match self.inotify.add_watch(folder.path(), CHANGES) {
                Ok(watch) => _ = self.folders.insert(watch, folder.path().into()),
                // No build can see what is in such a folder either.
                Err(Errno::ENOENT | Errno::ENOTDIR | Errno::EACCES) => {}
                Err(error) => return Err(cannot_watch(error)),
            }
        }
        Ok(())
    }

    /// Waits for a burst of changes, and gives their paths. The workspace's root stands for changes that were lost.
    pub fn next_burst(&mut self) -> Result<Vec<RealPath>, Problem> {
        let mut changed = Vec::new();
        for _ in 0..MOST_READS_IN_A_BURST {
            self.read_into(&mut changed)?;
            let mut waiting = [PollFd::new(self.inotify.as_fd(), PollFlags::POLLIN)];
            if poll(&mut waiting, QUIET_MILLISECONDS) != Ok(1) {
                break;
            }
        }
        changed.sort_unstable();
        changed.dedup();
        Ok(changed)
    }

    fn read_into(&mut self, changed: &mut Vec<RealPath>) -> Result<(), Problem> {
        let events = match self.inotify.read_events() {
            Err(Errno::EINTR) => return Ok(()),
            events => events.map_err(cannot_watch)?,
        };
        for event in events {
            let path = match (self.folders.get(&event.wd), &event.name) {
                _ if event.mask.contains(AddWatchFlags::IN_Q_OVERFLOW) => self.workspace.root.clone(),
                (Some(folder), Some(name)) => folder.join(name.as_bytes()),
                _ => continue,
            };
            if self.workspace.excludes(&path) {
                continue;
            }
            if event.mask.intersects(AddWatchFlags::IN_ISDIR | AddWatchFlags::IN_Q_OVERFLOW) {
                self.watch_all_under(&path)?;
            }
            changed.push(path);
        }
        Ok(())
    }
}

fn cannot_watch(error: Errno) -> Problem {
    let problem = Problem::new(Blame::Machine, format!("cannot watch the workspace: {}", error.desc()));
    match error {
        Errno::ENOSPC => problem
            .hint("raise the sysctl fs.inotify.max_user_watches, or list large folders under `exclude` in forge.toml"),
        Errno::EMFILE => problem.hint("raise the sysctl fs.inotify.max_user_instances"),
        _ => problem,
    }
}
