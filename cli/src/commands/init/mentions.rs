//! Finds the paths of this machine that a text names, such as a variable's value or a line of `build.ninja`.

use std::path::Path;

use forge_engine::RealPath;

use crate::paths_in_text::starts_a_path;

/// A name may hold any character, so a path may go on past one of these. The disk decides.
const ENDS_OF_A_PATH: [char; 13] = [' ', '\t', '"', '\'', ':', ';', ',', ')', ']', '\\', '|', '&', '='];
/// How many of those one path may hold.
const MOST_ENDS: usize = 6;

/// The absolute paths in `text` that exist. Those under `/forge` are left out, since they are not the machine's.
pub fn paths_in(text: &str) -> Vec<RealPath> {
    let mut paths = Vec::new();
    for line in text.lines() {
        let mut searched = 0;
        while let Some(offset) = line[searched..].find('/') {
            let start = searched + offset;
            let rest = &line[start..];
            searched = start + rest.find(ENDS_OF_A_PATH).unwrap_or(rest.len());
            if !rest.starts_with("/forge/")
                && starts_a_path(line, start)
                && let Some(path) = longest_path_at_the_start(rest)
            {
                paths.push(RealPath::new(path));
                searched = start + path.len();
            }
        }
    }
    paths
}

fn longest_path_at_the_start(text: &str) -> Option<&str> {
    let ends = text.match_indices(ENDS_OF_A_PATH).map(|(end, _)| end).chain([text.len()]);
    let candidates = ends.take(MOST_ENDS).map(|end| &text[..end]);
    candidates.filter(|path| path.len() > 1 && Path::new(path).exists()).last()
}
