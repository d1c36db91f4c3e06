//! Gives a user's program a pinned toolchain's system folders, or a `/forge`, by rewriting its paths, where `helper/enter.rs` may not mount
//! them. Nothing is observed, hidden or confined.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use bstr::BString;
use forge_cache::Key;
use nix::sched::CloneFlags;
use nix::sys::prctl;
use nix::sys::wait::waitpid;
use nix::unistd;
use parking_lot::Mutex;

use super::handler::Rewriter;
use super::layout::Layout;
use crate::places::{Place, Places};
use crate::protocol::Tracing;
use crate::ptrace::{filter, session};
use crate::recorder::Recorder;
use crate::system_folders::{FROM_THE_TOOLCHAIN, files_from_the_machine};
use crate::trace::Mirror;
use crate::trace::stage::Stage;
use crate::{Command, Content, Error, ForgeFolders, Item, Kind, Mount, PinnedRoot, View, ViewPath, system_calls};

/// From now on this process, which must have one thread, has the system folders of `root`, and a `/forge`.
///
/// It stays the one that its caller knows, with its terminal, its signals and its exit status. The tracer is an orphan, so
/// that the program finds no child of which it knows nothing.
pub(crate) fn enter(root: Option<&Path>, forge: Option<ForgeFolders<'_>>) -> io::Result<()> {
    let program = std::process::id().cast_signed();
    let (mut attached, mut tell_attached) = io::pipe()?;
    system_calls::allow_any_tracer();
    let Some(child) = system_calls::fork_into(CloneFlags::empty())? else {
        if let Ok(None) = system_calls::fork_into(CloneFlags::empty()) {
            // Ctrl-C is for the program.
            unistd::setsid().ok();
            if let Err(error) = trace(root, forge, program, move || _ = tell_attached.write_all(b"!")) {
                eprintln!("error: without user namespaces, the program cannot get its folders: {error}");
            }
        }
        system_calls::exit_at_once(0)
    };
    drop(tell_attached);
    waitpid(child, None)?;
    attached.read_exact(&mut [0]).map_err(|_| io::Error::other("it has no tracer"))?;
    prctl::set_no_new_privs()?;
    filter::install(Tracing { paths: true, rewrites: true, faults: false })
}

fn trace(
    root: Option<&Path>,
    forge: Option<ForgeFolders<'_>>,
    program: i32,
    attached: impl FnOnce(),
) -> Result<(), Error> {
    let scratch = tempfile::tempdir()?;
    let folder = ViewPath::from(fs_err::canonicalize(&scratch)?.as_path());
    let mut places = Places::default();
    places.add("/", "/", true)?;
    if let Some(root) = root {
        add_system_folders(&mut places, &fs_err::canonicalize(root)?)?;
    }
    if let Some(ForgeFolders { top, checkout }) = forge {
        places.add("/forge", top, true)?;
        places.add(ViewPath::sources(), checkout, true)?;
    }
    let programs = folder.join("programs");
    fs_err::create_dir(programs.as_path())?;
    places.program_folders.push(programs.clone());
    let layout = Layout {
        places: Arc::new(places),
        small_files: folder.as_path().to_owned(),
        own_programs: programs.clone(),
        shared_programs: programs,
    };

    // All is mounted, so the stage only walks paths, and its mirrors stay empty.
    let command = Command {
        network: true,
        root: Some(PinnedRoot { folder: root.unwrap_or(Path::new("/")).into(), writable: false }),
        mounts: vec![(ViewPath::root(), Mount::Bind { real: ViewPath::root(), writable: true })],
        ..Command::new(Vec::new(), ViewPath::root())
    };
    let recorder = Recorder::new(Arc::new(EmptyView));
    let toolchain = Mutex::new(Mirror::new(ViewPath::root(), scratch.path().join("root"))?);
    let mut stage = Stage::new(&command, &recorder, &toolchain, scratch.path().join("forge"))?;
    stage.places = layout.places.clone();
    let mut rewriter = Rewriter::new(&command, &recorder, &mut stage, &layout, None);
    rewriter.identity = None;
    match session::follow_alone(program, attached, &mut rewriter, &layout.places, &recorder).map_err(io::Error::from)? {
        Some(reason) => Err(io::Error::other(format!("it {reason}")).into()),
        None => recorder.take_error().map_or(Ok(()), Err),
    }
}

fn add_system_folders(places: &mut Places, root: &Path) -> io::Result<()> {
    let mut from_the_toolchain = Vec::from(FROM_THE_TOOLCHAIN.map(|name| ViewPath::root().join(name)));
    for entry in root.join("opt").read_dir().into_iter().flatten() {
        from_the_toolchain.push(ViewPath::new("/opt").join(entry?.file_name().as_bytes()));
    }
    for at in from_the_toolchain {
        // It may be a link, which has to stay one.
        let real = ViewPath::from(root).join(&at.as_bytes()[1..]);
        places.list.push(Place { at, real, is_writable: false });
    }
    for file in files_from_the_machine(root) {
        places.add(file, Path::new("/").join(file), false)?;
    }
    Ok(())
}

struct EmptyView;

impl View for EmptyView {
    fn look_up(&self, _: &ViewPath) -> Result<Option<Item>, Error> {
        Ok(None)
    }

    fn modified(&self, _: &ViewPath) -> Result<i64, Error> {
        Err(io::Error::from(io::ErrorKind::NotFound).into())
    }

    fn open(&self, _: &ViewPath) -> Result<Content, Error> {
        Err(io::Error::from(io::ErrorKind::NotFound).into())
    }

    fn list(&self, _: &ViewPath) -> Result<Vec<(BString, Kind)>, Error> {
        Ok(Vec::new())
    }

    fn toolchain_identity(&self) -> Key {
        Key::of(&())
    }

    fn may_mount_from_host(&self, _: &ViewPath) -> Result<bool, Error> {
        Ok(false)
    }
}
