//! `forge install`: builds an install tree for a prefix, and puts its files there.

use std::ffi::OsStr;
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use forge_cache::{Entry, Store, Tree};
use forge_engine::{Event, GraphContext, Problem, World};
use forge_rules::{Plan, Request};

use crate::arguments::Options;
use crate::report::Report;
use crate::session::{Goal, Session};
use crate::settings::Settings;

pub fn install(label: &str, prefix: Option<&Path>, options: &Options, settings: &Settings) -> u8 {
    let patterns = [label.to_owned()];
    let mut report = Report::of_build(&settings.root, options);
    let outcome = Session::new(Goal::Build, &patterns, options, settings).and_then(|session| {
        session.caches.with_store(&mut report, |store, report| {
            let Some(files) = staged_files(&session, prefix, store, report)? else { return Ok(()) };
            let top = std::env::var_os("DESTDIR").filter(|top| !top.is_empty()).map_or("/".into(), PathBuf::from);
            check_for_conflicts(&files, &top)?;
            write_all(&files, &top, store)?;
            let count = files.iter().filter(|(_, entry)| !entry.is_folder()).count();
            report.take(Event::Note(format!("installed {count} file{}", if count == 1 { "" } else { "s" })));
            Ok(())
        })
    });
    report.close(Some(&options.reports), outcome)
}

/// What `cmake --install` has written, by paths from the root. `None` if the build has failed.
fn staged_files(
    session: &Session<'_>,
    prefix: Option<&Path>,
    store: &Arc<Store>,
    report: &mut Report,
) -> Result<Option<Tree>, Problem> {
    let world = &World::new(store.clone(), session.settings.workspace());
    let install_prefix = prefix.map(absolute_prefix).transpose()?;
    let mut plan = Plan::new(world, &Request { install_prefix, ..session.request()? })?;
    let [target] = &plan.targets[..] else {
        return Err(Problem::input("`forge install` needs exactly one target").hint("name it, as in `:install`"));
    };
    let Some((action, stage)) = target.install.clone() else {
        return Err(Problem::input(format!("{} installs nothing", target.label)).hint("name a `cmake_install`"));
    };
    if !session.build_nodes(&mut plan.graph, world, &[action], report)? {
        return Ok(None);
    }
    let context = GraphContext { graph: &mut plan.graph, world, events: &mut |_| {} };
    let stage = stage.under_forge().unwrap_or_default();
    let mut files = Tree::default();
    for (path, entry) in context.layer(action).into_iter().flat_map(|layer| layer.written.inside(stage)) {
        files.insert(&path[stage.len() + 1..], entry.clone());
    }
    store.fetch_lazy_blobs(&mut files)?;
    store.fetch_blobs(&Vec::from_iter(files.blobs().copied()))?;
    Ok(Some(files))
}

/// `prefix` from the root and without `..`, which could lead out of the stage.
fn absolute_prefix(prefix: &Path) -> Result<String, Problem> {
    let prefix = std::path::absolute(prefix)?;
    let mut resolved = PathBuf::new();
    for part in prefix.components() {
        if part == std::path::Component::ParentDir {
            resolved = fs_err::canonicalize(resolved.join(part))?;
        } else {
            resolved.push(part);
        }
    }
    resolved
        .into_os_string()
        .into_string()
        .map_err(|_| Problem::input("the prefix is not UTF-8").hint("choose another"))
}

/// Fails before anything is written, if a file is where a folder belongs, or the reverse.
fn check_for_conflicts(files: &Tree, top: &Path) -> Result<(), Problem> {
    for (path, entry) in files.iter() {
        let path = top.join(OsStr::from_bytes(path));
        let Ok(found) = path.symlink_metadata() else { continue };
        // A link to a folder serves as that folder.
        let is_in_the_way = if entry.is_folder() { !path.is_dir() } else { found.is_dir() };
        if is_in_the_way {
            let kind = if entry.is_folder() { "folder" } else { "file" };
            return Err(Problem::input(format!("{} is in the way of a {kind} to install", path.display()))
                .hint("move it away, or choose another `--prefix`"));
        }
    }
    Ok(())
}

fn write_all(files: &Tree, top: &Path, store: &Store) -> Result<(), Problem> {
    fs_err::create_dir_all(top)?;
    let mut new_folders = Vec::new();
    for (path, entry) in files.iter() {
        let path = top.join(OsStr::from_bytes(path));
        let folder = path.parent().unwrap_or(top);
        let cannot = |error: io::Error| {
            Problem::from(error)
                .about(format!("cannot install {}", path.display()))
                .hint("choose a `--prefix` or a DESTDIR that you may write to")
        };
        // A file comes under its name whole, and a running program keeps its old one.
        match entry {
            Entry::Folder(_) if path.is_dir() => {}
            Entry::Folder(mode) => {
                std::fs::create_dir(&path).map_err(cannot)?;
                new_folders.push((path, mode));
            }
            Entry::File { digest, mode } => {
                let mut file = tempfile::NamedTempFile::new_in(folder).map_err(cannot)?;
                io::copy(&mut store.open_blob(digest)?, &mut file).map_err(cannot)?;
                file.as_file().set_permissions(mode.permissions()).map_err(cannot)?;
                file.persist(&path).map_err(|failure| cannot(failure.error))?;
            }
            Entry::Link(target) => {
                let make = |link: &Path| std::os::unix::fs::symlink(OsStr::from_bytes(target), link);
                let link = tempfile::Builder::new().make_in(folder, make).map_err(cannot)?;
                link.persist(&path).map_err(|failure| cannot(failure.error))?;
            }
        }
    }
    // Modes come last, and from the inside out, since a folder's may forbid writing in it.
    for (folder, mode) in new_folders.into_iter().rev() {
        fs_err::set_permissions(folder, mode.permissions())?;
    }
    Ok(())
}
