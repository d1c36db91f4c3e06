//! Starts a command's programs.
//!
//! The kernel looks for a script's interpreter, and for a program's loader, in the machine's own root. So a script is
//! started as the kernel would start it, by its interpreter. A program whose loader is not the machine's is started as a
//! copy that names the real place of its loader. Its arguments, its name and its memory are then as the original's.

use std::ffi::OsStr;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use forge_cache::{Key, Signature};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use rustc_hash::FxHashMap;

use super::layout::Layout;
use crate::ptrace::calls::{MAKES_32_BIT_CALLS, PathArgument, PathUse};
use crate::ptrace::edits::{Argument, Edit, Reply};
use crate::ptrace::tracer::{CallError, read_pointers, read_text, write_bytes};
use crate::trace::interceptor::StoppedCall;
use crate::trace::interpreter::{self, Interpreter, MOST_INTERPRETERS, NamedBy};
use crate::trace::mirror;
use crate::trace::stage::Walk;
use crate::{Error, Kind, ViewPath};

// Offsets in an `Elf64_Phdr`.
const P_OFFSET: u64 = 8;
const P_FILESZ: u64 = 32;

pub(super) struct Programs<'a> {
    layout: &'a Layout,
    /// The link that has been made for each name and real program.
    links: FxHashMap<(Vec<u8>, PathBuf), PathBuf>,
    /// The answers of [`Self::is_the_machines`].
    machines_loaders: FxHashMap<Vec<u8>, bool>,
}

/// A file that the command may run.
struct Program {
    path: ViewPath,
    on_disk: PathBuf,
}

impl<'a> Programs<'a> {
    pub fn new(layout: &'a Layout) -> Self {
        Self { layout, links: FxHashMap::default(), machines_loaders: FxHashMap::default() }
    }

    /// Handles `execve` and `execveat`, whose program is `argument`.
    pub fn start(&mut self, call: &mut StoppedCall<'_, '_>, argument: PathArgument) -> Result<Reply, CallError> {
        let staged = call.stage_argument(argument)?.ok_or(CallError::NothingToDo)?;
        // What the kernel calls the program: see `alloc_bprm` in Linux's fs/exec.c.
        let name = match call.folder_of(argument) {
            libc::AT_FDCWD if staged.text.is_empty() => return Ok(Errno::ENOENT.into()),
            folder if folder == libc::AT_FDCWD || staged.text.starts_with(b"/") => staged.text,
            folder => ViewPath::new(format!("/dev/fd/{folder}")).join(&staged.text).as_bytes().to_vec(),
        };
        let mut new_arguments = Vec::new();
        let mut walk = staged.walk;
        if let Some(other) = stand_in_for_ldd(call, argument, &name)? {
            walk = call.stage_path(libc::AT_FDCWD, other.as_bytes(), PathUse::Run, true)?.walk;
        }
        let real = self.find_binary(call, walk, &name, &mut new_arguments)?;

        let link = self.link_named(ViewPath::new(&name).name(), real).map_err(Error::from)?;
        let mut edit = Edit::default();
        edit.arguments.push((argument.path, Argument::Bytes(link.as_os_str().as_bytes().to_vec())));
        if argument.folder.is_some() {
            // Its flags may forbid the link.
            edit.arguments.push((4, Argument::Number(0)));
        }
        if !new_arguments.is_empty() {
            let old = read_pointers(call.thread, call.request.arguments[argument.path + 1])?;
            let old = old.into_iter().skip(1).chain([0]).map(Argument::Number);
            let all = new_arguments.into_iter().map(Argument::Bytes).chain(old);
            edit.arguments.push((argument.path + 1, Argument::Array(all.collect())));
        }
        edit.afterwards = Some(Box::new(move |thread, result| {
            if result == 0 {
                restore_name(thread, &name)?;
            }
            Ok(result)
        }));
        Ok(edit.into())
    }

    /// Follows `#!` lines to the file that the kernel can start. `new_arguments` gets what takes the place of the first
    /// argument, if the program is a script.
    fn find_binary(
        &mut self,
        call: &mut StoppedCall<'_, '_>,
        mut walk: Walk,
        name: &[u8],
        new_arguments: &mut Vec<Vec<u8>>,
    ) -> Result<PathBuf, CallError> {
        for _ in 0..MOST_INTERPRETERS {
            let program = self.runnable(call.thread, walk).map_err(CallError::Refused)?;
            let Some(Interpreter { path, named_by }) = interpreter::of(&program.on_disk)? else {
                return Ok(program.on_disk);
            };
            walk = call.stage_path(libc::AT_FDCWD, &path, PathUse::Run, true)?.walk;
            match named_by {
                NamedBy::Script { argument } => {
                    if new_arguments.is_empty() {
                        new_arguments.push(name.to_vec());
                    }
                    new_arguments.splice(..0, [path].into_iter().chain(argument));
                }
                NamedBy::Elf { is_64_bit: false, .. } => return Err(CallError::Untraceable(MAKES_32_BIT_CALLS)),
                NamedBy::Elf { header, .. } => {
                    let loader = self.runnable(call.thread, walk).map_err(CallError::Refused)?;
                    if self.is_the_machines(&path, &loader) {
                        return Ok(program.on_disk);
                    }
                    return Ok(self.copy_with_loader(&program, header, &loader).map_err(Error::from)?);
                }
            }
        }
        Err(CallError::Refused(Errno::ELOOP))
    }

    fn runnable(&self, thread: i32, walk: Walk) -> Result<Program, Errno> {
        let resolved = walk?;
        let on_disk = self.layout.places.locate(thread, &resolved.path);
        match resolved.kind {
            None => Err(Errno::ENOENT),
            Some(Kind::Link) => Err(Errno::ELOOP),
            Some(Kind::Folder) => Err(Errno::EACCES),
            Some(Kind::File) => access(&on_disk, AccessFlags::X_OK).map(|()| Program { path: resolved.path, on_disk }),
        }
    }

    /// Whether the kernel finds the same file at the same place as the command's `loader`, by the `text` that names it.
    fn is_the_machines(&mut self, text: &[u8], loader: &Program) -> bool {
        let is_the_same = || {
            let real =
                ViewPath::new(text).as_path().canonicalize().ok().filter(|real| real == loader.path.as_path())?;
            Some(std::fs::read(real).ok()? == std::fs::read(&loader.on_disk).ok()?)
        };
        self.layout.places.is_read_only(&loader.path)
            && text.starts_with(b"/")
            && *self.machines_loaders.entry(text.to_vec()).or_insert_with(|| is_the_same() == Some(true))
    }

    /// A copy of `program` whose program `header` names the real place of `loader`. The new name goes at the end of the
    /// file, where only the kernel looks, so the program's memory has the old one.
    fn copy_with_loader(&self, program: &Program, header: u64, loader: &Program) -> io::Result<PathBuf> {
        let places = &self.layout.places;
        let folder = if places.is_read_only(&program.path) && places.is_read_only(&loader.path) {
            &self.layout.shared_programs
        } else {
            &self.layout.own_programs
        };
        let metadata = fs_err::metadata(&program.on_disk)?;
        let signature = Signature::of(&metadata);
        let id = Key::of(&(program.on_disk.as_os_str().as_bytes(), signature, loader.on_disk.as_os_str().as_bytes()));
        let copy = folder.join(format!("{id:.32}")).join(&program.path.as_bytes()[1..]).as_path().to_owned();
        if copy.exists() {
            return Ok(copy);
        }
        signature.settle();

        let unfinished = tempfile::NamedTempFile::new_in(folder.as_path())?.into_temp_path();
        let mut file = fs_err::OpenOptions::new().write(true).open(&*unfinished)?;
        io::copy(fs_err::File::open(&program.on_disk)?.file_mut(), file.file_mut())?;
        let name = [loader.on_disk.as_os_str().as_bytes(), b"\0"].concat();
        let end = file.seek(SeekFrom::End(0))?;
        file.write_all(&name)?;
        file.file().write_all_at(&end.to_ne_bytes(), header + P_OFFSET)?;
        file.file().write_all_at(&(name.len() as u64).to_ne_bytes(), header + P_FILESZ)?;
        file.set_permissions(metadata.permissions())?;
        mirror::close(file, &unfinished, true)?;
        fs_err::create_dir_all(copy.parent().unwrap_or(&copy))?;
        // Another command may have made the same copy meanwhile, and be running it.
        match unfinished.persist_noclobber(&copy) {
            Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
            _ => Ok(copy),
        }
    }

    /// A link to `real` with this `name`, since a process is called after the last name of the path that started it.
    fn link_named(&mut self, name: &[u8], real: PathBuf) -> io::Result<PathBuf> {
        let key = (name.to_vec(), real);
        if let Some(link) = self.links.get(&key) {
            return Ok(link.clone());
        }
        // The number is padded, since `restore_name` can put only a shorter path in the place of this one.
        let folder = self.layout.small_files.join(format!("{:0200}", self.links.len()));
        let link = folder.join(OsStr::from_bytes(name));
        fs_err::create_dir(folder)?;
        fs_err::os::unix::fs::symlink(&key.1, &link)?;
        self.links.insert(key, link.clone());
        Ok(link)
    }
}

/// For every file, `ldd` first asks a 32-bit loader, which the tracer could not follow, for its version and whether it can
/// load the file. It uses only the exit status. This gives a program with the same status, unless the file has 32 bits.
fn stand_in_for_ldd(
    call: &mut StoppedCall<'_, '_>,
    program: PathArgument,
    name: &[u8],
) -> Result<Option<&'static str>, CallError> {
    if !name.ends_with(b"/ld-linux.so.2") || std::fs::read(format!("/proc/{}/comm", call.thread))? != b"ldd\n" {
        return Ok(None);
    }
    let text = |pointer| read_text(call.thread, pointer, libc::PATH_MAX as usize);
    match read_pointers(call.thread, call.request.arguments[program.path + 1])?[..] {
        [_, option] if text(option)? == b"--version" => Ok(Some("/bin/true")),
        [_, option, file] if text(option)? == b"--verify" => {
            let file = text(file)?;
            let file = call.stage_path(libc::AT_FDCWD, &file, PathUse::Read, true)?.walk.map_err(CallError::Refused)?;
            let mut start = [0; 5];
            std::fs::File::open(call.stage.places.locate(call.thread, &file.path))?.read_exact(&mut start).ok();
            Ok((start != *b"\x7fELF\x01").then_some("/bin/false"))
        }
        _ => Ok(None),
    }
}

/// Puts `name` where a new program finds the path that has started it, `AT_EXECFN`.
fn restore_name(thread: i32, name: &[u8]) -> Result<(), CallError> {
    let vector = std::fs::read(format!("/proc/{thread}/auxv"))?;
    let numbers = Vec::from_iter(vector.as_chunks().0.iter().map(|bytes| u64::from_ne_bytes(*bytes)));
    let entry = numbers.as_chunks().0.iter().find(|[kind, _]| *kind == libc::AT_EXECFN);
    let &[_, address] = entry.ok_or(CallError::NothingToDo)?;
    let mut text = read_text(thread, address, libc::PATH_MAX as usize)?;
    if name.len() <= text.len() {
        text.fill(0);
        text[..name.len()].copy_from_slice(name);
        write_bytes(thread, address, &text)?;
    }
    Ok(())
}
