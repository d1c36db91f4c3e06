//! The system calls that name a path, or give one.
//!
//! The stage has walked each path to its end, so the kernel gets a real path with no link to follow. The errors that only
//! mounts would cause are given here.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use bstr::{BString, ByteSlice};
use nix::errno::Errno;

use super::layout::{Layout, is_a_device};
use crate::places::Places;
use crate::ptrace::calls::{Call, PathArgument, PathUse};
use crate::ptrace::edits::{Argument, Edit, Reply};
use crate::ptrace::tracer::{CallError, read_numbers, write_bytes};
use crate::ptrace::x86_64;
use crate::recorder::Recorder;
use crate::trace::interceptor::{StagedPath, StoppedCall};
use crate::trace::stage::ResolvedPath;
use crate::{Ask, Command, Error, Kind, ProcessorUse, ViewPath, temporary};

pub(super) struct Paths<'a> {
    command: &'a Command,
    recorder: &'a Recorder,
    layout: &'a Layout,
    pub processor: ProcessorUse,
    pub has_opened_a_device: bool,
}

impl<'a> Paths<'a> {
    pub fn new(command: &'a Command, recorder: &'a Recorder, layout: &'a Layout) -> Self {
        Self { command, recorder, layout, processor: ProcessorUse::default(), has_opened_a_device: false }
    }

    pub fn rewrite(&mut self, call: &mut StoppedCall<'_, '_>, described: Call) -> Result<Reply, CallError> {
        let places = &*self.layout.places;
        let number = call.request.number as i64;
        let opens = matches!(described, Call::Open { .. } | Call::OpenHow) || number == x86_64::SYS_CREAT;
        // `openat2` may limit the way that the kernel takes, which is not the command's. Programs then use `openat`.
        if matches!(described, Call::OpenHow) && read_numbers::<3>(call.thread, call.request.arguments[2])?[2] != 0 {
            return Ok(Errno::ENOSYS.into());
        }
        let mut edit = Edit::default();
        let mut mount_points = Vec::new();
        for argument in call.path_arguments(described)? {
            let Some(staged) = call.stage_argument(argument)? else { continue };
            let resolved = match &staged.walk {
                Ok(resolved) => resolved,
                // The kernel knows what is wrong with a descriptor.
                Err(_) if staged.text.is_empty() => continue,
                Err(errno) => return Ok((*errno).into()),
            };
            self.note_use(resolved, opens && argument.purpose != PathUse::Stat);
            if let Some(errno) = refusal(places, call, argument, resolved, opens) {
                return Ok(errno.into());
            }
            if matches!(number, x86_64::SYS_READLINK | libc::SYS_readlinkat)
                && let Some(reply) = read_link(call, argument, resolved)?
            {
                return Ok(reply);
            }
            // As between mounts, no link or rename may lead from one place to another. A file without a name is linked
            // from `/proc`, which says nothing of its place.
            if resolved.path.under("/proc").is_none() {
                mount_points.extend(places.holding(&resolved.path).map(|place| place.at.clone()));
            }
            if opens && resolved.path.under("/proc").is_some() && resolved.path.name() == "maps" {
                edit.arguments.push((argument.path, Argument::Bytes(self.translated_maps(call.thread, resolved)?)));
            } else if !leads_there_unchanged(places, &staged, resolved) {
                edit.arguments.push((argument.path, Argument::Bytes(real_text(places, &staged, resolved))));
            }
        }
        if matches!(&mount_points[..], [old, new] if old != new) {
            return Ok(Errno::EXDEV.into());
        }
        Ok(edit.into())
    }

    fn note_use(&mut self, resolved: &ResolvedPath, is_opened: bool) {
        let path = &resolved.path;
        if self.command.watches_shared_memory() && path.under(temporary::SHARED_MEMORY).is_some() {
            self.recorder.note(&temporary::in_view(&ViewPath::new(temporary::SHARED_MEMORY)), Ask::Content);
        }
        if is_opened {
            self.has_opened_a_device |= self.command.device_files.contains(path);
            if self.command.watches_processor_files {
                self.processor.note_read(path.as_bytes());
            }
        }
    }

    /// Copies a process's list of mapped files, with the paths that it knows, and gives the copy's real path. Sanitizers
    /// and HIP open the files that they find there.
    fn translated_maps(&self, thread: i32, maps: &ResolvedPath) -> Result<Vec<u8>, CallError> {
        let places = &self.layout.places;
        let mut text = Vec::new();
        for line in std::fs::read(places.locate(thread, &maps.path))?.lines() {
            let (start, path) = line.split_at(line.find_byte(b'/').unwrap_or(line.len()));
            text.extend([start, &places.target_in_proc(path.into()), b"\n"].concat());
        }
        let copy = self.layout.small_files.join(format!("maps-{thread}"));
        // The thread may still have an earlier copy open.
        std::fs::remove_file(&copy).ok();
        fs_err::write(&copy, text).map_err(Error::from)?;
        Ok(OsString::from(copy).into_vec())
    }
}

/// The error of a call on `resolved`, if that is known without making it.
fn refusal(
    places: &Places,
    call: &StoppedCall<'_, '_>,
    argument: PathArgument,
    resolved: &ResolvedPath,
    opens: bool,
) -> Option<Errno> {
    let is_absent = resolved.kind.is_none();
    if is_absent && !argument.creates {
        return Some(Errno::ENOENT);
    }
    let place = places.holding(&resolved.path)?;
    let takes_the_name = match argument.purpose {
        PathUse::Remove | PathUse::Move => true,
        PathUse::Replace => !opens,
        _ => false,
    };
    if takes_the_name && place.at == resolved.path {
        let is_in_a_writable_folder = places.holding(&resolved.path.join(".."))?.is_writable;
        return Some(if is_in_a_writable_folder { Errno::EBUSY } else { Errno::EROFS });
    }
    let is_access =
        matches!(call.request.number as i64, x86_64::SYS_ACCESS | libc::SYS_faccessat | libc::SYS_faccessat2);
    let asks_to_write = is_access && call.request.arguments[argument.path + 1] as i32 & libc::W_OK != 0;
    let is_a_link_source =
        matches!(call.request.number as i64, x86_64::SYS_LINK | libc::SYS_linkat) && !argument.creates;
    let changes = matches!(argument.purpose, PathUse::Change | PathUse::Replace) && !is_a_link_source;
    if place.is_writable || !(is_absent || takes_the_name || changes || asks_to_write) {
        return None;
    }
    let writes_to_a_device = (opens || asks_to_write) && is_a_device(places.real(&resolved.path).as_path());
    if writes_to_a_device { None } else { Some(Errno::EROFS) }
}

/// Whether the kernel gets to the same file by the command's own text, as it does with most relative paths.
fn leads_there_unchanged(places: &Places, staged: &StagedPath, resolved: &ResolvedPath) -> bool {
    if staged.text.is_empty() {
        return true;
    }
    let is_straight = !resolved.is_behind_a_link && !staged.text.split_str("/").any(|name| name == b"..");
    is_straight && places.real(&staged.start).join(&staged.text) == places.real(&resolved.path)
}

/// The real path, with any ending of the command's text that demands a folder.
fn real_text(places: &Places, staged: &StagedPath, resolved: &ResolvedPath) -> Vec<u8> {
    let ending: &[u8] = match staged.text.rsplit_str("/").next() {
        Some(b"") => b"/",
        Some(b"." | b"..") => b"/.",
        _ => b"",
    };
    [places.real(&resolved.path).as_bytes(), ending].concat()
}

/// The answer to a `readlink`, unless it is left to the kernel.
fn read_link(
    call: &StoppedCall<'_, '_>,
    argument: PathArgument,
    link: &ResolvedPath,
) -> Result<Option<Reply>, CallError> {
    let places = &call.stage.places;
    match (link.path.under("/proc").is_some(), link.kind == Some(Kind::Link)) {
        (false, false) => Ok(Some(Errno::EINVAL.into())),
        (true, true) => {
            let real = std::fs::read_link(places.locate(call.thread, &link.path))?;
            let mut target = places.target_in_proc(real.into_os_string().into_vec().into());
            let [buffer, capacity] = [1, 2].map(|offset| call.request.arguments[argument.path + offset]);
            target.truncate(capacity as u32 as usize);
            write_bytes(call.thread, buffer, &target)?;
            Ok(Some(Reply::Answer(target.len() as i64)))
        }
        _ => Ok(None),
    }
}

/// Answers `getcwd`.
pub(super) fn working_folder(call: &StoppedCall<'_, '_>) -> Result<Reply, CallError> {
    let [buffer, capacity, ..] = call.request.arguments;
    let folder = call.stage.places.path_of(call.thread, libc::AT_FDCWD)?;
    let Some(folder) = folder.filter(|folder| !folder.as_bytes().ends_with(b" (deleted)")) else {
        return Ok(Errno::ENOENT.into());
    };
    let text = BString::from([folder.as_bytes(), b"\0"].concat());
    if text.len() as u64 > capacity {
        return Ok(Errno::ERANGE.into());
    }
    write_bytes(call.thread, buffer, &text)?;
    Ok(Reply::Answer(text.len() as i64))
}

/// Refuses `fchmod` and its like on a file that a mount would make read-only. Landlock does not cover those.
pub(super) fn change_through_descriptor(call: &StoppedCall<'_, '_>) -> Reply {
    let places = &call.stage.places;
    match places.path_of(call.thread, call.request.arguments[0] as i32) {
        Ok(Some(file)) if places.is_read_only(&file) => Errno::EROFS.into(),
        _ => Reply::Proceed,
    }
}
