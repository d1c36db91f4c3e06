//! Runs a command as the user, with no namespace, for the few tests of the kernel's own errors.
//!
//! Without a mount there can be no `/forge`. So that part of the view is copied to a scratch folder, whose path replaces
//! `/forge` in all that the command is given. Nothing is observed, so the result must not be cached.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{self, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use bstr::{BString, ByteSlice};
use forge_cache::Store;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::console::{CommandEnds, Streams};
use crate::devices::DeviceUse;
use crate::recorder::Recorder;
use crate::trace::Mirror;
use crate::{
    Command, Error, Exit, Interference, Item, Observer, Output, ProcessorUse, Run, Sandbox, View, ViewPath, initial,
    system_calls, temporary,
};

/// How often the command is checked for its end, its timeout and the wish to stop, in milliseconds.
const CHECK_INTERVAL: u8 = 20;

/// In bytes. A generated text file up to this size may be a script, and so gets the new path too.
const LARGEST_SCRIPT: u64 = 1 << 20;

pub struct Unconfined;

impl Sandbox for Unconfined {
    fn run(&self, command: &Command, view: Arc<dyn View>, store: &Store, stop: &AtomicBool) -> Result<Run, Error> {
        if view.root_folder()?.is_some() || !command.mounts.is_empty() {
            return Err(Error::Unanswerable {
                why: "outside the sandbox it can have no pinned toolchain, no GPU, and no mount outside /forge".into(),
                hint: "remove those, or the tag `no-sandbox`".into(),
            });
        }
        let scratch = store.scratch()?;
        let recorder = Recorder::new(view);
        let mut mirror = Mirror::new(ViewPath::forge(), scratch.path().join("forge"))?;
        copy_view(&*recorder.view, &mut mirror, stop)?;

        let mut moved = command.clone();
        moved.temporary_from_view.clear();
        for (_, text) in &mut moved.files {
            *text = relocated(text, &mirror.folder);
        }
        initial::create(&mirror.folder, &moved, &*recorder.view)?;
        let home = scratch.path().join("home");
        fs_err::create_dir(&home)?;

        let (mut streams, ends) = Streams::open(command.console, &command.secrets)?;
        let started = Instant::now();
        let mut output = Output::default();
        let exit = match start(command, &mirror.folder, &home, ends) {
            Ok(child) => wait(child, command.timeout, &mut streams, &mut output, stop)?,
            Err(error) => {
                output.push(format!("cannot run it: {error}\n").as_bytes());
                Exit::Status(127)
            }
        };
        Ok(Run {
            own_stats: Vec::new(),
            exit,
            time: started.elapsed(),
            is_output_whole: output.is_whole(),
            output: output.finish(),
            layer: mirror.collect(&recorder, command, store)?,
            footprint: Vec::new(),
            peak_memory: 0,
            memory: Vec::new(),
            observer: Observer::Unobserved,
            processor: ProcessorUse::default(),
            devices: DeviceUse::default(),
            memory_ran_out: false,
            interference: Interference::NotWatched,
            lowered_limits: Vec::new(),
            notes: Vec::new(),
        })
    }
}

/// `text` with `top` in place of each `/forge` that starts a path.
fn relocated(text: &[u8], top: &Path) -> BString {
    let is_in_a_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.".contains(byte);
    let mut result = Vec::new();
    let mut copied = 0;
    for start in text.find_iter("/forge") {
        let end = start + "/forge".len();
        if !text[..start].last().is_some_and(is_in_a_name) && !text.get(end).is_some_and(is_in_a_name) {
            result.extend_from_slice(&text[copied..start]);
            result.extend_from_slice(top.as_os_str().as_bytes());
            copied = end;
        }
    }
    result.extend_from_slice(&text[copied..]);
    result.into()
}

fn relocate_text(file: &Path, top: &Path) -> io::Result<()> {
    let text = fs_err::read(file)?;
    if !text.contains(&0) && text.contains_str("/forge/") {
        let permissions = fs_err::metadata(file)?.permissions();
        fs_err::remove_file(file)?;
        fs_err::write(file, relocated(&text, top))?;
        fs_err::set_permissions(file, permissions)?;
    }
    Ok(())
}

fn copy_view(view: &dyn View, mirror: &mut Mirror, stop: &AtomicBool) -> Result<(), Error> {
    let mut folders = vec![ViewPath::forge()];
    while let Some(folder) = folders.pop() {
        if stop.load(Ordering::Relaxed) {
            return Err(Error::Stopped);
        }
        mirror.populate(view, &folder)?;
        for (name, _) in view.list(&folder)? {
            let path = folder.join(name);
            match mirror.item(&path).cloned() {
                Some(Item::Folder(_)) => folders.push(path),
                Some(Item::File { size, .. }) => {
                    mirror.fill(&path, || view.open(&path))?;
                    if size <= LARGEST_SCRIPT && path.under(ViewPath::sources()).is_none() {
                        relocate_text(&mirror.on_disk(&path), &mirror.folder)?;
                    }
                }
                Some(Item::Link(target)) if target.starts_with(b"/forge/") => {
                    let link = mirror.on_disk(&path);
                    fs_err::remove_file(&link)?;
                    fs_err::os::unix::fs::symlink(OsStr::from_bytes(&relocated(&target, &mirror.folder)), link)?;
                }
                _ => {}
            }
        }
    }
    mirror.settle();
    Ok(())
}

fn start(command: &Command, top: &Path, home: &Path, ends: CommandEnds) -> io::Result<process::Child> {
    let real = |text: &[u8]| OsStr::from_bytes(&relocated(text, top)).to_owned();
    let mut words = command.arguments.iter().map(|word| real(word));
    let mut child = process::Command::new(words.next().unwrap_or_default());
    child.args(words).current_dir(real(command.working_folder.as_bytes())).env_clear().process_group(0);
    for (name, value) in &command.environment {
        // The machine's own `/tmp/home` may be another user's.
        child.env(name, if value == temporary::HOME { home.into() } else { real(value.as_bytes()) });
    }
    child.stdin(ends.input.map_or_else(Stdio::null, Stdio::from)).stdout(ends.output.try_clone()?).stderr(ends.output);
    system_calls::start_with_limits(&mut child, command.limits.clone());
    child.spawn()
}

/// Reads the output of `child` until that has ended, and then ends its process group.
fn wait(
    mut child: process::Child,
    timeout: Option<Duration>,
    streams: &mut Streams,
    output: &mut Output,
    stop: &AtomicBool,
) -> Result<Exit, Error> {
    let started = Instant::now();
    let mut buffer = vec![0; 64 * 1024];
    let exit = loop {
        match streams.read(&mut buffer, CHECK_INTERVAL)? {
            Some(0) => std::thread::sleep(Duration::from_millis(1)),
            length => output.push(&buffer[..length.unwrap_or(0)]),
        }
        if let Some(status) = child.try_wait()? {
            break Ok(status.signal().map_or(Exit::Status(status.code().unwrap_or(1)), Exit::Signal));
        }
        if stop.load(Ordering::Relaxed) {
            break Err(Error::Stopped);
        }
        if let Some(limit) = timeout.filter(|limit| started.elapsed() > *limit) {
            break Ok(Exit::TimedOut(limit));
        }
    };
    killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL).ok();
    child.wait()?;
    while let Some(length @ 1..) = streams.read(&mut buffer, 0)? {
        output.push(&buffer[..length]);
    }
    exit
}
