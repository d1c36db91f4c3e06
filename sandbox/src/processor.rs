//! What a command learns about the machine's processor, which is in no file of its view.

use std::fs::{File, FileTimes};
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::UNIX_EPOCH;

use bstr::ByteSlice;
use serde::{Deserialize, Serialize};

pub(crate) const CPUINFO_PATH: &str = "/proc/cpuinfo";

/// This machine's `/proc/cpuinfo` as a command sees it: without the clock rates, which change all the time.
pub static CPUINFO: LazyLock<String> = LazyLock::new(|| {
    let real = std::fs::read_to_string(CPUINFO_PATH).unwrap_or_default();
    let is_a_rate = |line: &str| ["cpu MHz", "bogomips", "BogoMIPS"].iter().any(|name| line.starts_with(name));
    real.split_inclusive('\n').filter(|line| !is_a_rate(line)).collect()
});

/// Parts of the names of programs that take flags from a file, as in `@flags.txt`, where no tracer sees them.
const COMPILERS: [&str; 6] = ["cc", "++", "clang", "fortran", "flang", "icx"];

/// The questions about the processor that a command was seen to ask.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct ProcessorUse {
    pub has_read_cpuinfo: bool,
    pub has_counted_cores: bool,
    /// Whether it ran something that asks the processor itself what it can do.
    pub has_asked_for_features: bool,
}

impl ProcessorUse {
    pub fn add(&mut self, other: Self) {
        self.has_read_cpuinfo |= other.has_read_cpuinfo;
        self.has_counted_cores |= other.has_counted_cores;
        self.has_asked_for_features |= other.has_asked_for_features;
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

/// Writes the file that is mounted at [`CPUINFO_PATH`]. Its time of access starts at 0, and the first read changes that.
pub(crate) fn write_cpuinfo(path: &Path) -> io::Result<()> {
    let mut file = File::create(path)?;
    file.write_all(CPUINFO.as_bytes())?;
    file.set_times(FileTimes::new().set_accessed(UNIX_EPOCH))
}

/// Call it inside the sandbox, after [`write_cpuinfo`] and the command.
pub(crate) fn was_cpuinfo_read() -> io::Result<bool> {
    Ok(std::fs::metadata(CPUINFO_PATH)?.atime() != 0)
}
