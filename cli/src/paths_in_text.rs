//! Finds and replaces the paths in a text, such as the flags in a variable.

use std::path::PathBuf;

use forge_engine::RealPath;

/// `value` with `/forge/src` for the checkout's path, so that it holds in every checkout.
pub fn as_actions_see(value: &str, root: &RealPath) -> String {
    let mut value = replace_folder(value, &root.to_string(), "/forge/src");
    // A shell spells the working folder as it was entered, which may be through a link.
    let working_folder = PathBuf::from(std::env::var_os("PWD").unwrap_or_default());
    for folder in working_folder.ancestors() {
        if folder.is_absolute() && folder.canonicalize().is_ok_and(|real| real == root.as_path()) {
            value = replace_folder(&value, &folder.to_string_lossy(), "/forge/src");
        }
    }
    value
}

/// Replaces the path `folder` in `text`, but not where it is a part of another name, as `/src/a` is of `/src/a-sdk`.
pub fn replace_folder(text: &str, folder: &str, replacement: &str) -> String {
    let is_in_a_name = |c: char| c.is_alphanumeric() || "-_.+~@".contains(c);
    let mut replaced = String::new();
    let mut copied = 0;
    for (start, _) in text.match_indices(folder) {
        let end = start + folder.len();
        if starts_a_path(text, start) && !text[end..].starts_with(is_in_a_name) {
            replaced += &text[copied..start];
            replaced += replacement;
            copied = end;
        }
    }
    replaced + &text[copied..]
}

/// Whether the slash at `offset` starts an absolute path: it starts a word, or follows a flag such as `-I`.
pub fn starts_a_path(text: &str, offset: usize) -> bool {
    let is_a_separator = |c: char| c.is_whitespace() || "\"'=:;,([<>|&".contains(c);
    let before = text[..offset].rsplit(is_a_separator).next().unwrap_or_default();
    match before.strip_prefix('-') {
        Some(flag) => flag.chars().all(|c| c.is_ascii_alphabetic()),
        None => before.is_empty() || text[..offset].ends_with("file://"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_folder_is_replaced_only_where_it_is_a_whole_path() {
        let replaced = replace_folder("-I/src/a/x /src/a:/src/a-sdk;/old/src/a --root=/src/a", "/src/a", "/new");
        assert_eq!(replaced, "-I/new/x /new:/src/a-sdk;/old/src/a --root=/new");
    }
}
