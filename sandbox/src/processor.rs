//! What a command learns about the machine's processor, which is in no file of its view.

use std::fs::{File, FileTimes};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use bstr::ByteSlice;
use forge_cache::Key;
use serde::{Deserialize, Serialize};

const CPUINFO_PATH: &str = "/proc/cpuinfo";

/// This machine's `/proc/cpuinfo` as a command sees it: without the clock rates, which change all the time.
pub static CPUINFO: LazyLock<String> = LazyLock::new(|| {
    let real = std::fs::read_to_string(CPUINFO_PATH).unwrap_or_default();
    let is_a_rate = |line: &str| ["cpu MHz", "bogomips", "BogoMIPS"].iter().any(|name| line.starts_with(name));
    real.split_inclusive('\n').filter(|line| !is_a_rate(line)).collect()
});

/// The lines of `/proc/cpuinfo` that decide what `-march=native` means.
const MODEL_FIELDS: [&str; 8] =
    ["vendor_id", "cpu family", "model", "cache size", "flags", "Features", "CPU implementer", "CPU part"];

/// The features that the levels 2, 3 and 4 of the x86-64 psABI add, by their names in `/proc/cpuinfo`.
const LEVELS: [&str; 3] = [
    "cx16 lahf_lm popcnt pni sse4_1 sse4_2 ssse3",
    "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave",
    "avx512f avx512bw avx512cd avx512dq avx512vl",
];

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessorModel {
    /// A hash of its model and all its features.
    pub features: Key,
    /// From 1 to 4. Any other architecture has 1.
    pub level: u8,
}

pub static PROCESSOR_MODEL: LazyLock<ProcessorModel> = LazyLock::new(|| {
    let first_core = CPUINFO.lines().take_while(|line| !line.is_empty());
    let model = Vec::from_iter(first_core.filter(|line| MODEL_FIELDS.iter().any(|field| line.starts_with(field))));
    let flags = model.iter().find(|line| line.starts_with("flags")).copied().unwrap_or_default();
    let has = |feature: &str| flags.split(' ').any(|flag| flag == feature);
    let levels_met = LEVELS.iter().take_while(|features| features.split(' ').all(has)).count();
    ProcessorModel { features: Key::of(&model), level: 1 + levels_met as u8 }
});

/// Parts of the names of programs that take flags from a file, as in `@flags.txt`, where no tracer sees them.
const COMPILERS: [&str; 6] = ["cc", "++", "clang", "fortran", "flang", "icx"];

/// The kernel's lists of cores, from which glibc answers `sysconf`.
const CORE_LISTS: [&str; 2] = ["/sys/devices/system/cpu/online", "/sys/devices/system/cpu/possible"];

/// Programs that count the cores only to size a pool of threads or processes, and give the same output with any number.
/// A name may go on with a version, and may follow that of a target, as in `x86_64-linux-gnu-ld.gold`.
const ONLY_SIZE_A_POOL: [&str; 22] = [
    "clang",
    "clang++",
    "cmake",
    "ctest",
    "doxygen",
    "dpkg-deb",
    "git",
    "gmake",
    "ld",
    "ld.gold",
    "ld.lld",
    "ld.mold",
    "lld",
    "lto-wrapper",
    "lto",
    "make",
    "mold",
    "ninja",
    "pigz",
    "sort",
    "xz",
    "zstd",
];

/// The questions about the processor that a command was seen to ask.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ProcessorUse {
    pub has_read_cpuinfo: bool,
    /// Whether it ran a program whose job is to print the number of cores.
    pub has_counted_cores: bool,
    /// Whether a program has had that number from the kernel, and is not known to only size a pool with it.
    pub has_asked_the_kernel_for_cores: bool,
    /// Whether it ran something that asks the processor itself what it can do.
    pub has_asked_for_features: bool,
    /// The processor that it ran on, if that is a farm's.
    pub remote_model: Option<ProcessorModel>,
}

impl ProcessorUse {
    pub fn add(&mut self, other: Self) {
        self.has_read_cpuinfo |= other.has_read_cpuinfo;
        self.has_counted_cores |= other.has_counted_cores;
        self.has_asked_the_kernel_for_cores |= other.has_asked_the_kernel_for_cores;
        self.has_asked_for_features |= other.has_asked_for_features;
        self.remote_model = other.remote_model.or(self.remote_model);
    }

    /// Which of the [`watched_files`] the command has read. Call it inside the sandbox, after the command.
    pub(crate) fn shown_by_files() -> io::Result<Self> {
        let mut asked = Self::default();
        for path in watched_files() {
            if std::fs::metadata(path)?.atime() != 0 {
                asked.note_read(path.as_bytes());
            }
        }
        Ok(asked)
    }

    /// Notes that the command has read the file at `path`, which may be one of the [`watched_files`].
    pub(crate) fn note_read(&mut self, path: &[u8]) {
        self.has_read_cpuinfo |= path == CPUINFO_PATH.as_bytes();
        self.has_asked_the_kernel_for_cores |= CORE_LISTS.iter().any(|list| path == list.as_bytes());
    }

    /// Notes that the program with this file name has asked on which cores it may run.
    pub(crate) fn note_affinity_call(&mut self, name: &[u8]) {
        let name = name.trim_end_with(|c| c.is_ascii_digit() || c == '.' || c == '-');
        let is_named =
            |known: &&str| name.strip_suffix(known.as_bytes()).is_some_and(|it| matches!(it, [] | [.., b'-']));
        self.has_asked_the_kernel_for_cores |= !ONLY_SIZE_A_POOL.iter().any(is_named);
    }

    /// Notes that the command has started the program with this file name.
    pub fn note_program(&mut self, name: &[u8], arguments: &[Vec<u8>]) {
        let mentions = |text: &str| arguments.iter().any(|argument| argument.contains_str(text));
        let is_a_compiler = COMPILERS.iter().any(|part| name.contains_str(part));
        let has_hidden_flags = is_a_compiler && arguments.iter().any(|argument| argument.starts_with(b"@"));
        self.has_counted_cores |= name == b"nproc" || (name == b"getconf" && (mentions("NPROC") || mentions("-a")));
        self.has_asked_for_features |= mentions("=native") || has_hidden_flags;
    }
}

/// The files about the processor over which a command has a copy mounted, so that a read shows.
pub(crate) fn watched_files() -> impl Iterator<Item = &'static str> {
    CORE_LISTS.into_iter().filter(|path| Path::new(path).exists()).chain([CPUINFO_PATH])
}

/// Writes the `copy` of one of the [`watched_files`]. Its time of access starts at 0, and the first read changes that.
pub(crate) fn write_copy(watched: &str, copy: &Path) -> io::Result<()> {
    let mut file = File::create(copy)?;
    if watched == CPUINFO_PATH {
        file.write_all(CPUINFO.as_bytes())?;
    } else {
        file.write_all(&std::fs::read(watched)?)?;
    }
    file.set_times(FileTimes::new().set_accessed(UNIX_EPOCH))
}
