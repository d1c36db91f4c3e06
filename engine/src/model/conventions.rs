//! The habits of the tools that an action runs. The engine knows no build system, so the rules describe those here.
//!
//! What the engine does know is common to all builds on Linux: the temporary names of compilers and linkers
//! (`action_cache/footprint.rs`), `=native` (`action_cache/keys.rs`), and what in `/etc` and `/usr` belongs to a toolchain
//! (`view/host.rs`).

/// None of it is in a key. So a change to `environment` needs a new behaviour version in `action_cache/keys.rs`.
pub struct ToolConventions {
    /// Variables that the tools need in order to work in a sandbox. An action and its toolchain may override them.
    pub environment: &'static [(&'static str, &'static str)],
    /// The names of the logs in which a configure tool keeps the output of its checks. They are searched for signs of a
    /// fault of the machine.
    pub logs_of_checks: &'static [&'static str],
    /// The names of files that differ from run to run, and that nothing reads. A check of determinism passes over them.
    pub unstable_files: &'static [&'static str],
    /// A path that holds one of these texts is in a tool's own folder, which other actions seldom read.
    pub private_folders: &'static [&'static str],
    /// What a tool prints when SIGKILL has ended one of its children, whoever sent it.
    pub signs_of_a_kill: &'static [&'static str],
    /// A line of output that starts with one of these says nothing to the user, and is left out of the log.
    pub chatter: &'static [&'static str],
    pub script_runner: Option<&'static ScriptRunner>,
}

/// A program that calls `stat` on the files that it passes, and uses their sizes and times only if a script tells it to.
pub struct ScriptRunner {
    pub program: &'static str,
    /// A script of the toolchain's, or one that the run writes, is the program's own if its path matches this. It uses no size
    /// or time of a source.
    pub own_scripts: &'static str,
    /// A regular expression that matches the start of every script, up to a NUL in it.
    pub start_of_a_script: &'static str,
    /// A regular expression for all text by which a script may get the size or the time of a file.
    pub asks_for_sizes: &'static str,
    /// The same for a copy that is skipped if its destination has the name and the time of the file.
    pub copies: &'static str,
    /// The same for unpacking an archive, and for removing a file.
    pub unpacks: &'static str,
    pub removes: &'static str,
}

impl ToolConventions {
    pub const NONE: Self = Self {
        environment: &[],
        logs_of_checks: &[],
        unstable_files: &[],
        private_folders: &[],
        signs_of_a_kill: &[],
        chatter: &[],
        script_runner: None,
    };
}
