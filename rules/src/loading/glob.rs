//! `glob()`: the files of a package that match some patterns.

use bstr::ByteSlice;
use forge_engine::{Kind, Problem, World};
use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::BUILD_FILE;
use crate::label::{is_plain_path, join};

/// `*` stays within a name, and `**` spans folders.
pub(crate) fn glob_set<'a>(patterns: impl IntoIterator<Item = &'a str>) -> Result<GlobSet, Problem> {
    let mut set = GlobSetBuilder::new();
    for pattern in patterns {
        let invalid = |why: String| {
            Problem::input(format!("`{pattern}` is not a glob: {why}")).hint("globs look like `src/**/*.cpp`")
        };
        if !is_plain_path(pattern) {
            return Err(invalid("it must be a relative path with no `.` or `..`".into()));
        }
        set.add(
            GlobBuilder::new(pattern)
                .literal_separator(true)
                .build()
                .map_err(|error| invalid(error.kind().to_string()))?,
        );
    }
    set.build().map_err(|error| Problem::input(error.to_string()))
}

/// Sorted, and relative to the package. As in Bazel, other packages are not entered.
pub(super) fn files(world: &World, package: &str, include: &[&str], exclude: &[&str]) -> Result<Vec<String>, Problem> {
    let (wanted, unwanted) = (glob_set(include.iter().copied())?, glob_set(exclude.iter().copied())?);
    // Only folders that could hold a match are listed, so that a new file elsewhere changes nothing.
    let to_enter = glob_set(include.iter().flat_map(|pattern| {
        let above = pattern.match_indices('/').map(|(slash, _)| &pattern[..slash]);
        above
            .flat_map(|folder| [folder, folder.trim_end_matches("/**")])
            .chain(pattern.ends_with("**").then_some(*pattern))
    }))?;
    let (disk, top) = (world.disk(), world.workspace.root.join(package));
    let (mut files, mut folders) = (Vec::new(), vec![(String::new(), Vec::new())]);
    while let Some((folder, mut trail)) = folders.pop() {
        // The trail ends a link that leads back up.
        let Some(seen) = disk.resolve(&top.join(&folder))?.filter(|seen| !trail.contains(&seen.path)) else { continue };
        trail.push(seen.path.clone());
        let listing = disk.list(&seen)?;
        if !folder.is_empty() && listing.iter().any(|(name, _)| name == BUILD_FILE) {
            continue;
        }
        for (name, kind) in listing {
            let (path, real) = (join(&folder, &name.to_str_lossy()), top.join(&folder).join(name));
            let is_folder = match kind {
                _ if world.workspace.excludes(&real) => continue,
                Kind::Link => match disk.resolve(&real)? {
                    Some(target) => target.signature.is_folder(),
                    None => continue,
                },
                _ => *kind == Kind::Folder,
            };
            let matches =
                if is_folder { to_enter.is_match(&path) } else { wanted.is_match(&path) && !unwanted.is_match(&path) };
            if matches && !name.is_utf8() {
                return Err(Problem::input(format!("the name of {real} is not UTF-8"))
                    .hint("rename it, or name its folder instead of a glob"));
            } else if matches && is_folder {
                folders.push((path, trail.clone()));
            } else if matches {
                files.push(path);
            }
        }
    }
    files.sort();
    Ok(files)
}
