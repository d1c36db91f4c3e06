//! What the engine needs to know about CMake and other configure tools.

use forge_engine::{ScriptRunner, ToolConventions};

/// They hold for every action, since any script may run CMake.
pub const TOOL_CONVENTIONS: ToolConventions = ToolConventions {
    // `cmake --install` skips a file that is within a second of the installed one. The steps of a plain build take
    // real time, and in a sandbox they may seem closer than that.
    environment: &[("CMAKE_INSTALL_ALWAYS", "1")],
    logs_of_checks: &["CMakeConfigureLog.yaml", "CMakeError.log", "config.log", "meson-log.txt"],
    unstable_files: &["CMakeConfigureLog.yaml", "CMakeOutput.log", "CMakeError.log"],
    private_folders: &["/CMakeFiles/"],
    signs_of_a_kill: &["Subprocess killed"],
    chatter: &[],
    script_runner: Some(&ScriptRunner {
        program: "cmake",
        own_scripts: r"(?x) /share/cmake(-[0-9.]+)?/Modules/ | /cmake_install\.cmake$ | \]_include\.cmake$
            | -populate-gitclone\.cmake$ | /extract-[^/]*-populate\.cmake$ | /build\.ninja$",
        // After a BOM and white space comes a comment or a command.
        start_of_a_script: r"(?-u)\A(\xEF\xBB\xBF)?\s*(#|\w+\s*\()",
        // A variable may stand for the mode of `file`, or for any part of what `cmake_language` runs. A string that ends in
        // `file(` is a piece of a script.
        asks_for_sizes: r#"(?x-u) IS_NEWER_THAN
            | (?i:file) \s*\( \s* (\#.*\s*)* ("|\[=*\[)? (SIZE|TIMESTAMP)\b
            | (\b|\\[nrt])_*(?i:file) \s*\( \s* (\#.*\s*)* "? [A-Z_]*[$@;\\]
            | (?i:file) \s*\( \s* "\s*\)
            | \bCALL \s+ "? (_*(?i:file)\b|[$@])
            | \bEVAL \s+ CODE"#,
        copies: r#"(?x-u) (?i:file) \s*\( \s* (\#.*\s*)* ("|\[=*\[)? (COPY|INSTALL)\b"#,
        unpacks: r#"(?x-u) \bARCHIVE_EXTRACT\b | \bCOMMAND\b [^)]* [\s"/] (tar|unzip) [\s"]"#,
        removes: r#"(?x-u) (?i:file) \s*\( \s* "? REMOVE | \bCOMMAND\b [^)]* [\s"/] (rm|remove(_directory)?) [\s"]"#,
    }),
};
