//! Tells the links that need only the interface of a shared library from those that may use more of it.

use std::sync::LazyLock;

use bstr::ByteSlice;
use forge_engine::{Action, ViewPath};
use regex::bytes::{Regex, RegexBuilder};

const RULES: [&str; 3] = ["_EXECUTABLE_LINKER", "_SHARED_LIBRARY_LINKER", "_MODULE_LIBRARY_LINKER"];

/// The name of a compiler, perhaps with a target before it and a version after.
const COMPILER: &str = r"(^|-)(cc|c\+\+|gcc|g\+\+|gfortran|(amd)?clang(\+\+)?|hipcc)(-[0-9.]+)?$";

/// What may bring more of a library into the output than its interface.
const SIGNS_OF_MORE: [&str; 5] = [
    // Another command of the shell.
    r"[;&|<>`\n]|\$\(",
    // A file that is linked as raw data, or for its addresses.
    r"[ ,=\x22'](-b)?binary\b|[ ,\x22']-R|just-symbols",
    // Code is assembled during the link, and may hold an `.incbin`.
    r"-flto",
    // The linker runs a library, or another program.
    r"-plugin|-fplugin|-wrapper|-load",
    // Flags come from a file that nothing here has seen.
    r"-specs|--config|[ ,\x22']@",
];

/// Whether `edge_rule` links a program or a library.
pub(super) fn is_a_link(edge_rule: &[u8]) -> bool {
    RULES.iter().any(|end| edge_rule.ends_with_str(end))
}

/// See [`Action::is_a_plain_link`]. `action` runs `command` by the `rule`, and has its response file if it needs one.
pub(super) fn is_plain(action: &Action, rule: &[u8], command: &[u8], response_file: &[u8]) -> bool {
    static IS_A_COMPILER: LazyLock<Regex> = LazyLock::new(|| Regex::new(COMPILER).expect("the pattern is valid"));
    static MAY_USE_MORE: LazyLock<Regex> = LazyLock::new(|| {
        RegexBuilder::new(&SIGNS_OF_MORE.join("|")).unicode(false).build().expect("the patterns are valid")
    });
    if !is_a_link(rule) || action.environment.contains_key("LD_PRELOAD") {
        return false;
    }
    // CMake puts `:` where the target has no `PRE_LINK` and no `POST_BUILD` command.
    let Some(link) = command.strip_prefix(b": && ").and_then(|rest| rest.strip_suffix(b" && :")) else { return false };
    let Some((compiler, arguments)) = link.split_once_str(" ") else { return false };
    let mut arguments = [b" ", arguments].concat();
    if let Some((_, content)) = action.files.first() {
        arguments = arguments.replace([b" @", response_file].concat(), [b" ", content.as_slice()].concat());
    }
    compiler.starts_with(b"/")
        && IS_A_COMPILER.is_match(ViewPath::new(compiler).name())
        && !MAY_USE_MORE.is_match(&arguments)
}
