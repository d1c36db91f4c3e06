//! Runs CMake, Ninja and CTest on the copy, with the user's own variables and what the BUILD file says.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::io::{Read, Seek, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::atomic::Ordering;
use std::time::Duration;

use bstr::ByteSlice;
use forge_engine::variables::{EARLIER, resolve};
use forge_engine::{Blame, Problem, Toolchain};
use forge_rules::Setting;
use forge_rules::cmake_cache::CMakeCache;
use forge_sandbox::command_in;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::checkout::{copy_tree, copy_workspace};
use super::forge_side::ForgeResult;
use super::places::Places;
use super::repository::LOCATING_VARIABLES;
use crate::interrupt::INTERRUPTED;
use crate::settings::Settings;

const CHECK_INTERVAL: Duration = Duration::from_millis(10);
const MAKEFILES: &str = "Unix Makefiles";
const LINES_OF_A_FAILURE: usize = 20;

type Variables = BTreeMap<OsString, OsString>;

/// The plain build of one project.
pub struct PlainBuild<'a> {
    result: &'a ForgeResult,
    pub places: Places,
    log: PathBuf,
}

/// Why the plain build has not gone on.
pub enum Stop {
    /// One of its steps has failed. That is a finding, and this is the end of what the step printed.
    Failed(String),
    /// The comparison itself cannot go on.
    Problem(Problem),
}

impl From<Problem> for Stop {
    fn from(problem: Problem) -> Self {
        Self::Problem(problem)
    }
}

impl From<std::io::Error> for Stop {
    fn from(error: std::io::Error) -> Self {
        Self::Problem(error.into())
    }
}

impl<'a> PlainBuild<'a> {
    /// Copies the workspace, and puts in place what other targets have made for the project.
    pub fn prepare(result: &'a ForgeResult, settings: &Settings) -> Result<Self, Problem> {
        let plain = result.folder.join("plain");
        let sources = copy_workspace(settings, &plain.join("copy"), !result.project.hides_git)?;
        let mut build =
            Self { result, places: Places::new(plain, sources, None), log: result.folder.join("plain.log") };
        let git = build.find_git();
        build.places = Places::new(build.places.plain, build.places.sources, git);
        fs_err::create_dir(build.places.build())?;

        for entry in fs_err::read_dir(result.path("inputs"))? {
            let entry = entry?;
            if entry.file_name() == "src" {
                copy_tree(&entry.path(), &build.places.sources, &|_| true)?;
            } else {
                let destination = build.places.plain.join(entry.file_name());
                copy_tree(&entry.path(), &destination, &|_| true)?;
                build.relocate(&destination)?;
            }
        }
        Ok(build)
    }

    fn find_git(&self) -> Option<PathBuf> {
        let setting = &self.result.project.setting;
        let root = self.root_of(setting).map_or(Path::new("/"), PathBuf::as_path);
        let path = self.variables(setting).remove(OsStr::new("PATH"))?;
        let mut candidates = std::env::split_paths(&path).map(|folder| folder.join("git"));
        candidates.find(|git| git.strip_prefix("/").is_ok_and(|relative| root.join(relative).is_file()))
    }

    /// Makes the links and the text files under `folder` name the plain build's folders, where they name the sandbox's.
    fn relocate(&self, folder: &Path) -> std::io::Result<()> {
        for entry in walkdir::WalkDir::new(folder) {
            let entry = entry?;
            let path = entry.path();
            if entry.path_is_symlink() {
                let target = self.places.for_the_plain_build(fs_err::read_link(path)?.as_os_str().as_bytes());
                fs_err::remove_file(path)?;
                fs_err::os::unix::fs::symlink(target, path)?;
            } else if entry.file_type().is_file()
                && let Some(text) = super::contents::read_if_text(path)?
                && text.contains_str("/forge/")
            {
                let permissions = entry.metadata()?.permissions();
                fs_err::remove_file(path)?;
                fs_err::write(path, self.places.for_the_plain_build(&text).as_bytes())?;
                fs_err::set_permissions(path, permissions)?;
            }
        }
        Ok(())
    }

    fn root_of(&self, setting: &Setting) -> Option<&PathBuf> {
        self.result.roots.get(&setting.toolchain.get().root?)
    }

    /// The user's variables, changed as the toolchain and the `env` attributes say.
    fn variables(&self, setting: &Setting) -> Variables {
        let mut variables = Variables::from_iter(std::env::vars_os());
        for name in LOCATING_VARIABLES {
            variables.remove(OsStr::new(name));
        }
        // The folder of the comparison may itself be in somebody's repository.
        variables.insert("GIT_CEILING_DIRECTORIES".into(), self.places.plain.clone().into());

        let toolchain = setting.toolchain.get();
        let fixed_path = Toolchain::default().variable("PATH").unwrap_or_default().to_owned();
        if toolchain.root.is_some() {
            // The user's PATH is about this machine's programs, which a pinned toolchain replaces.
            variables.insert("PATH".into(), fixed_path.clone().into());
        }
        for (name, value) in &toolchain.environment {
            // A toolchain has put forge's PATH where its BUILD file says `$PATH`.
            let value = if name == "PATH" { value.replace(&fixed_path, EARLIER) } else { value.clone() };
            self.set(&mut variables, name, &value);
        }
        for (name, value) in &setting.variables {
            self.set(&mut variables, name, value);
        }
        if self.result.project.has_deps {
            self.set(&mut variables, "CMAKE_PREFIX_PATH", &format!("/forge/deps:{EARLIER}"));
            let libraries = "/forge/deps/lib:/forge/deps/lib64:/forge/deps/lib/x86_64-linux-gnu";
            self.set(&mut variables, "LD_LIBRARY_PATH", &format!("{libraries}:{EARLIER}"));
        }
        variables
    }

    fn set(&self, variables: &mut Variables, name: &str, value: &str) {
        let value = self.places.for_the_plain_build(value.as_bytes());
        let earlier = variables.get(OsStr::new(name)).map(|earlier| earlier.to_string_lossy());
        match resolve(&value.to_string_lossy(), earlier.as_deref()) {
            Some(value) => variables.insert(name.into(), value.into()),
            None => variables.remove(OsStr::new(name)),
        };
    }

    /// A command that starts `program` in the build folder.
    pub fn command(&self, program: impl AsRef<Path>, setting: &Setting) -> Command {
        let mut command = command_in(self.root_of(setting).map(AsRef::as_ref), None, program.as_ref());
        let build = self.places.build();
        command.env_clear().envs(self.variables(setting)).env("PWD", &build).current_dir(build);
        command
    }

    /// A command for the program that the variable `name` of `CMakeCache.txt` holds, such as the project's own Ninja.
    pub fn tool(&self, name: &str, setting: &Setting) -> Result<Command, Problem> {
        Ok(self.command(self.cached(name)?, setting))
    }

    /// The value of a variable of `CMakeCache.txt`.
    pub fn cached(&self, name: &str) -> Result<OsString, Problem> {
        let cache = fs_err::read(self.places.build().join("CMakeCache.txt"))?;
        match CMakeCache::parse(&cache.to_str_lossy()).value(name) {
            Some(value) => Ok(value.into()),
            None => Err(Problem::new(Blame::Action, format!("the plain build's CMakeCache.txt has no {name}"))),
        }
    }

    /// The prefix under which `cmake --install` installs, which need not be the one in `CMakeCache.txt`.
    pub fn install_prefix(&self) -> Result<Vec<u8>, Problem> {
        let script = fs_err::read(self.places.build().join("cmake_install.cmake"))?;
        let line = script.lines().find_map(|line| line.strip_prefix(b"  set(CMAKE_INSTALL_PREFIX \""));
        Ok(line.and_then(|line| line.strip_suffix(b"\")")).unwrap_or_default().to_vec())
    }

    /// Replaces the build with one that has Makefiles, unless that has been done.
    pub fn build_again_with_make(&self, jobs: Option<usize>) -> Result<(), Stop> {
        if self.cached("CMAKE_GENERATOR")? == MAKEFILES {
            return Ok(());
        }
        fs_err::rename(self.places.build(), self.places.build().with_extension("ninja"))?;
        fs_err::create_dir(self.places.build())?;
        self.configure(MAKEFILES)?;
        self.build(jobs)
    }

    pub fn configure(&self, generator: &str) -> Result<(), Stop> {
        let project = &self.result.project;
        let mut cmake = self.command("cmake", &project.setting);
        let sources = self.places.for_the_plain_build(project.source_folder.as_bytes());
        cmake.args(["-G", generator, "-S"]).arg(&sources).env("PWD", &sources).current_dir(&sources);
        cmake.arg("-B").arg(self.places.build());
        for flag in &project.definitions {
            cmake.arg(self.places.for_the_plain_build(flag.as_bytes()));
        }
        self.run("cmake", &mut cmake)
    }

    /// Builds the project's targets, one after the other.
    pub fn build(&self, jobs: Option<usize>) -> Result<(), Stop> {
        for (target, setting) in &self.result.project.targets {
            let mut ninja = self.tool("CMAKE_MAKE_PROGRAM", setting)?;
            ninja.args(jobs.map(|jobs| format!("-j{jobs}"))).arg("--").arg(target);
            let program = Path::new(&self.cached("CMAKE_MAKE_PROGRAM")?).file_name().unwrap_or_default().to_owned();
            self.run(&format!("{} {target}", program.display()), &mut ninja)?;
        }
        Ok(())
    }

    /// Installs with `stage` as `DESTDIR`.
    pub fn install(&self, stage: &Path, prefix: Option<&str>, setting: &Setting) -> Result<(), Stop> {
        let mut cmake = self.tool("CMAKE_COMMAND", setting)?;
        cmake.args(["--install", "."]).env("DESTDIR", stage);
        if let Some(prefix) = prefix {
            cmake.args(["--prefix", prefix]);
        }
        self.run("cmake --install", &mut cmake)
    }

    /// Runs a step, and adds what it prints to the log.
    pub fn run(&self, name: &str, command: &mut Command) -> Result<(), Stop> {
        let mut log = std::fs::OpenOptions::new().create(true).append(true).read(true).open(&self.log)?;
        writeln!(log, "==== {name}")?;
        let start = log.stream_position()?;
        let status = wait(command.stdout(log.try_clone()?).stderr(log.try_clone()?))?;
        if status.success() {
            return Ok(());
        }
        let mut printed = Vec::new();
        log.seek(std::io::SeekFrom::Start(start))?;
        log.read_to_end(&mut printed)?;
        let printed = self.places.normalise_plain(&printed);
        let lines = Vec::from_iter(printed.lines().map(ByteSlice::to_str_lossy));
        let end = lines[lines.len().saturating_sub(LINES_OF_A_FAILURE)..].join("\n");
        Err(Stop::Failed(format!("`{name}` fails ({status})\n{end}")))
    }

    /// What a command prints that only looks at the build, and so should not fail.
    pub fn output_of(&self, command: &mut Command) -> Result<Vec<u8>, Problem> {
        let output = command.stdin(Stdio::null()).output()?;
        if !output.status.success() {
            let message = format!("the plain build cannot be examined: {}", output.stderr.trim().as_bstr());
            return Err(Problem::new(Blame::Action, message));
        }
        Ok(output.stdout)
    }
}

/// Runs `command` to its end, or until the user interrupts forge.
fn wait(command: &mut Command) -> Result<ExitStatus, Problem> {
    let mut child = command.stdin(Stdio::null()).spawn().map_err(|error| {
        Problem::new(Blame::Machine, format!("cannot start {}: {error}", command.get_program().display()))
            .hint("the plain build takes its programs from your PATH")
    })?;
    loop {
        if INTERRUPTED.load(Ordering::Relaxed) {
            kill(Pid::from_raw(child.id().cast_signed()), Signal::SIGTERM).ok();
            child.wait()?;
            return Err(Problem::new(Blame::Interrupt, "interrupted"));
        }
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        std::thread::sleep(CHECK_INTERVAL);
    }
}
