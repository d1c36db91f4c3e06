//! Watches a command for what no filesystem sees: the programs that it starts, its counting of cores, its search for
//! a GPU, and the renaming of a folder.

use std::io::Read;
use std::os::unix::ffi::OsStrExt;

use super::calls::{self, Call, PathArgument, PathUse};
use super::system_calls::Request;
use super::tracer::{CallError, read_pointers, read_text};
use crate::places::Places;
use crate::processor::ProcessorUse;
use crate::{Item, View, ViewPath, devices, temporary};

/// `rename`, `renameat` and `renameat2`.
const RENAMING_CALLS: [u32; 3] = [82, 264, 316];
/// `execve` and `execveat`.
const STARTING_CALLS: [u32; 2] = [59, 322];
/// CMake's `if(EXISTS)` makes this call.
const ACCESS: u32 = 21;
const SCHED_GETAFFINITY: u32 = 204;
/// In bytes. glibc's `pthread_getattr_np` asks for a thread's mask of this size, for callers that want only its stack.
const MASK_OF_THREAD_ATTRIBUTES: u64 = 32;
/// In bytes: Linux's limit for one argument.
const LONGEST_ARGUMENT: usize = 128 << 10;

/// The calls at which a process must stop for a [`ProgramWatch`].
pub(super) fn watched_calls() -> impl Iterator<Item = u32> {
    RENAMING_CALLS.into_iter().chain(STARTING_CALLS).chain([ACCESS, SCHED_GETAFFINITY])
}

pub(super) struct ProgramWatch<'a> {
    view: &'a dyn View,
    pub places: &'a Places,
    /// An overlay in a user namespace cannot rename a folder of the view.
    is_on_an_overlay: bool,
    pub processor: ProcessorUse,
    pub has_looked_for_a_device: bool,
    pub has_run_a_compilers_finder: bool,
}

impl<'a> ProgramWatch<'a> {
    pub fn new(view: &'a dyn View, places: &'a Places, is_on_an_overlay: bool) -> Self {
        Self {
            view,
            places,
            is_on_an_overlay,
            processor: ProcessorUse::default(),
            has_looked_for_a_device: false,
            has_run_a_compilers_finder: false,
        }
    }

    pub fn note_call(&mut self, thread: i32, request: &Request) -> Result<(), CallError> {
        if request.number == u64::from(SCHED_GETAFFINITY) {
            return self.note_affinity_call(thread, request);
        }
        match calls::describe(request.number) {
            Some(Call::One(program)) if program.purpose == PathUse::Run => self.note_start(thread, request, program),
            Some(Call::Two(old, _) | Call::Rename(old, _)) if old.purpose == PathUse::Move && self.is_on_an_overlay => {
                let path = temporary::in_view(&self.path_in(thread, request, old)?);
                if path.under_forge().is_some() && matches!(self.view.look_up(&path), Ok(Some(Item::Folder(_)))) {
                    return Err(CallError::Untraceable(calls::RENAMES_A_FOLDER));
                }
                Ok(())
            }
            Some(Call::One(path)) if request.number == u64::from(ACCESS) => {
                let path = read_text(thread, request.arguments[path.path], libc::PATH_MAX as usize)?;
                self.has_looked_for_a_device |= devices::is_a_search(&ViewPath::new(path));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn note_affinity_call(&mut self, thread: i32, request: &Request) -> Result<(), CallError> {
        let [target, mask_size, ..] = request.arguments;
        if target == 0 || mask_size != MASK_OF_THREAD_ATTRIBUTES {
            let program = std::fs::read_link(format!("/proc/{thread}/exe"))?;
            self.processor.note_affinity_call(program.file_name().unwrap_or_default().as_bytes());
        }
        Ok(())
    }

    fn note_start(&mut self, thread: i32, request: &Request, program: PathArgument) -> Result<(), CallError> {
        let mut arguments = Vec::new();
        for argument in read_pointers(thread, request.arguments[program.path + 1])? {
            arguments.push(read_text(thread, argument, LONGEST_ARGUMENT)?);
        }
        let path = self.path_in(thread, request, program)?;
        self.has_looked_for_a_device |= devices::is_a_search(&path);
        self.has_run_a_compilers_finder |= devices::COMPILERS_FINDERS.iter().any(|name| path.name() == name);
        self.processor.note_program(path.name(), &arguments);

        // A program that the command has just compiled, as for `try_run`, is there to find out what works here.
        let in_view = temporary::in_view(&path);
        if in_view.under_forge().is_some()
            && matches!(self.view.look_up(&in_view), Ok(None))
            && self.is_elf(thread, &path)
        {
            self.processor.has_asked_for_features = true;
        }
        Ok(())
    }

    /// The absolute path that one argument of a call names.
    fn path_in(&self, thread: i32, request: &Request, argument: PathArgument) -> Result<ViewPath, CallError> {
        let path = read_text(thread, request.arguments[argument.path], libc::PATH_MAX as usize)?;
        if path.starts_with(b"/") {
            return Ok(ViewPath::new(path));
        }
        let folder = argument.folder.map_or(libc::AT_FDCWD, |position| request.arguments[position] as i32);
        Ok(self.places.path_of(thread, folder)?.ok_or(CallError::NothingToDo)?.join(path))
    }

    fn is_elf(&self, thread: i32, program: &ViewPath) -> bool {
        let mut magic = [0; 4];
        let file = std::fs::File::open(self.places.locate(thread, program));
        file.and_then(|mut file| file.read_exact(&mut magic)).is_ok() && magic == *b"\x7fELF"
    }
}
