//! The folders and files that exist before a command starts, although its view may lack them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use bstr::BString;
use forge_cache::{Key, Mode};

use crate::{Command, Content, Error, Item, Kind, View, ViewPath, temporary};

/// The folders that exist before the command starts, each after those above it.
pub(crate) fn folders(command: &Command) -> Vec<ViewPath> {
    let named = command.folders.iter().cloned().chain(command.files.iter().filter_map(|(path, _)| path.parent()));
    let named = named.chain(temporary::initial_folders(command));
    let all = named.flat_map(|folder| std::iter::successors(Some(folder), ViewPath::parent));
    let mut folders = Vec::from_iter(all.chain([ViewPath::forge()]).filter(|folder| folder.under_forge().is_some()));
    folders.sort_unstable();
    folders.dedup();
    folders
}

/// Creates in `upper` the folders and files that `command` starts with. A folder that is there already is left alone.
pub(crate) fn create(upper: &Path, command: &Command, view: &dyn View) -> Result<(), Error> {
    let on_disk = |path: &ViewPath| path.under_forge().map(|relative| upper.join(OsStr::from_bytes(relative)));
    let mut created = Vec::new();
    for folder in folders(command) {
        if let Some(place) = on_disk(&folder)
            && !place.is_dir()
        {
            fs_err::create_dir(&place)?;
            // The caller's umask must not show.
            fs_err::set_permissions(&place, Mode::FOLDER.permissions())?;
            created.push((folder, place));
        }
    }
    for (path, bytes) in &command.files {
        if let Some(file) = on_disk(path) {
            fs_err::write(&file, bytes)?;
            fs_err::set_permissions(&file, Mode::FILE.permissions())?;
        }
    }
    // The view's modes come last, and from the inside out, since they may forbid the steps above.
    for (folder, place) in created.iter().rev() {
        if let Ok(Some(Item::Folder(mode))) = view.look_up(folder)
            && mode != Mode::FOLDER
        {
            fs_err::set_permissions(place, mode.permissions())?;
        }
    }
    Ok(())
}

/// A view that also has the initial folders in the build folder and in the temporary folders.
///
/// The kernel asks nothing about the inside of a folder that the view lacks. The footprint would then not show that the
/// command has looked there for a file of another action.
pub(crate) struct WithInitialFolders {
    view: Arc<dyn View>,
    folders: Vec<ViewPath>,
}

impl WithInitialFolders {
    pub fn around(view: Arc<dyn View>, command: &Command) -> Arc<dyn View> {
        let mut folders = folders(command);
        let is_in_the_build = |folder: &ViewPath| folder.under(ViewPath::build()).is_some_and(|rest| !rest.is_empty());
        folders.retain(|folder| is_in_the_build(folder) || folder.under(temporary::IN_VIEW).is_some());
        folders.retain(|folder| matches!(view.look_up(folder), Ok(None)));
        if folders.is_empty() { view } else { Arc::new(Self { view, folders }) }
    }
}

impl View for WithInitialFolders {
    fn look_up(&self, path: &ViewPath) -> Result<Option<Item>, Error> {
        if self.folders.contains(path) { Ok(Some(Item::Folder(Mode::FOLDER))) } else { self.view.look_up(path) }
    }

    fn modified(&self, file: &ViewPath) -> Result<i64, Error> {
        self.view.modified(file)
    }

    fn folder_modified(&self, folder: &ViewPath) -> i64 {
        self.view.folder_modified(folder)
    }

    fn open(&self, file: &ViewPath) -> Result<Content, Error> {
        self.view.open(file)
    }

    fn list(&self, folder: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        if self.folders.contains(folder) { Ok(Vec::new()) } else { self.view.list(folder) }
    }

    fn toolchain_identity(&self) -> Key {
        self.view.toolchain_identity()
    }

    fn may_mount_from_host(&self, path: &ViewPath) -> Result<bool, Error> {
        self.view.may_mount_from_host(path)
    }

    fn root_folder(&self) -> Result<Option<PathBuf>, Error> {
        self.view.root_folder()
    }

    fn time_spent_fetching(&self) -> Duration {
        self.view.time_spent_fetching()
    }
}
