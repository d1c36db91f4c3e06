//! What the engine needs to know about CMake and other configure tools.

use forge_engine::ToolConventions;

/// They hold for every action, since any script may run CMake.
pub const TOOL_CONVENTIONS: ToolConventions = ToolConventions {
    // `cmake --install` skips a file whose time has not changed, and in a sandbox no time ever does.
    environment: &[("CMAKE_INSTALL_ALWAYS", "1")],
    logs_of_checks: &["CMakeConfigureLog.yaml", "CMakeError.log", "config.log", "meson-log.txt"],
    unstable_files: &["CMakeConfigureLog.yaml", "CMakeOutput.log", "CMakeError.log"],
    private_folders: &["/CMakeFiles/"],
    signs_of_a_kill: &["Subprocess killed"],
};
