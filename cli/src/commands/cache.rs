//! `forge cache stats`, `gc`, `verify`, `export` and `import`.

use std::fs::Permissions;
use std::io::{self, BufWriter};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use forge_cache::{Amount, Namespace, Stats, Store};
use forge_engine::{Blame, Event, Problem};
use forge_remote::bundle::{self, BundleError, Contents};
use indicatif::HumanBytes;
use serde::Serialize;

use super::answer;
use crate::arguments::{CacheCommand, CacheFolderFlag, Selected};
use crate::report::Report;
use crate::report::files::{self, Format};
use crate::session::{Goal, Session};
use crate::settings::Settings;

pub fn cache(command: &CacheCommand, settings: &Settings) -> u8 {
    let stores =
        |cache_folder: &CacheFolderFlag| Ok::<_, Problem>(Store::open_all(settings.cache_directory(cache_folder)?)?);
    let mut report = Report::new(Some(&settings.root));
    let outcome = match command {
        CacheCommand::Stats { json, cache_folder } => stats(cache_folder, *json, settings),
        CacheCommand::Gc { max_size, cache_folder } => {
            stores(cache_folder).and_then(|stores| collect(&stores, max_size.unwrap_or(settings.cache_size)))
        }
        CacheCommand::Verify(cache_folder) => stores(cache_folder).and_then(|stores| verify(&stores)),
        CacheCommand::Import { file, cache_namespace, cache_folder } => {
            import(file, &cache_namespace.clone().unwrap_or_default(), cache_folder, settings)
        }
        CacheCommand::Export { output, selected } => {
            let outcome = export(output, selected, settings, &mut report);
            return report.close(Some(&selected.options.reports), outcome);
        }
        CacheCommand::Serve(options) => super::serve::serve(options),
    };
    report.close(None, outcome)
}

/// Version 1. Scripts read it, so fields may be added but never changed.
#[derive(Serialize)]
struct StatsJson {
    version: u32,
    directory: String,
    bytes: u64,
    limit: u64,
    #[serde(flatten)]
    stats: Stats,
}

fn stats(cache_folder: &CacheFolderFlag, as_json: bool, settings: &Settings) -> Result<(), Problem> {
    let (directory, mut stats) = (settings.cache_directory(cache_folder)?, Stats::default());
    for store in Store::open_all(directory)? {
        stats += store.stats()?;
    }
    let (bytes, limit, directory) = (stats.limited_bytes(), settings.cache_size, directory.display().to_string());
    if as_json {
        let json = serde_json::to_string_pretty(&StatsJson { version: 1, directory, bytes, limit, stats });
        return Ok(json.map(answer).map_err(io::Error::from)?);
    }
    answer(format_args!("{directory}: {} of {}", HumanBytes(bytes), HumanBytes(limit)));
    let Stats { entries, blobs, toolchains, caches } = stats;
    let kinds = [
        (entries, "results and downloads"),
        (blobs, "files"),
        (toolchains, "unpacked toolchains"),
        (caches, "`caches` folders, outside the limit"),
    ];
    for (Amount { count, bytes }, kind) in kinds {
        answer(format_args!("{:>12}  {count:>8} {kind}", HumanBytes(bytes).to_string()));
    }
    Ok(())
}

fn collect(stores: &[Store], limit: u64) -> Result<(), Problem> {
    let (mut entries, mut before, mut after) = (0, 0, 0);
    for store in stores {
        let collected = store.collect(limit)?;
        entries += collected.entries;
        (before, after) = (before + collected.bytes_before, after + collected.bytes_after);
    }
    answer(format_args!("removed {entries} results: {} is now {}", HumanBytes(before), HumanBytes(after)));
    Ok(())
}

fn verify(stores: &[Store]) -> Result<(), Problem> {
    let (mut entries, mut blobs, mut damaged) = (0, 0, 0);
    for store in stores {
        let verified = store.verify()?;
        verified.damage.iter().for_each(|damage| answer(format_args!("removed: {damage}")));
        (entries, blobs, damaged) =
            (entries + verified.entries, blobs + verified.blobs, damaged + verified.damage.len());
    }
    answer(format_args!("checked {entries} results and {blobs} files: {damaged} damaged"));
    match damaged {
        0 => Ok(()),
        _ => Err(Problem::new(Blame::Action, "the cache was damaged")
            .hint("it is sound now, and builds make again what was removed; if this happens often, check the disk")),
    }
}

fn export(output: &Path, selected: &Selected, settings: &Settings, report: &mut Report) -> Result<(), Problem> {
    if output.is_dir() {
        return Err(
            Problem::input(format!("{} is a folder", output.display())).hint("name a file, such as results.tar.zst")
        );
    }
    files::check_replaceable(output, Format::Bundle)?;
    let session = Session::new(Goal::Export, &selected.patterns, &selected.options, settings)?;
    session.caches.with_store(report, |store, report| {
        session.build_once(store, report)?;
        if !report.tally.blames.is_empty() {
            return Ok(());
        }
        // Whoever waits for the file finds all of it or none.
        let folder = std::path::absolute(output)?.with_file_name("");
        fs_err::create_dir_all(&folder)?;
        let file = tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
        let Contents { entries, blobs } = bundle::export(store, BufWriter::new(file.as_file()))?;
        let size = HumanBytes(file.as_file().metadata()?.len());
        fs_err::rename(file.into_temp_path(), output)?;
        report.take(Event::Note(format!("wrote {entries} results and {blobs} files to {} ({size})", output.display())));
        Ok(())
    })
}

fn import(
    path: &Path,
    namespace: &Namespace,
    cache_folder: &CacheFolderFlag,
    settings: &Settings,
) -> Result<(), Problem> {
    let file = fs_err::File::open(path).map_err(|error| Problem::input(error.to_string()))?;
    let (store, Contents { entries, blobs }) =
        match bundle::import(file, settings.cache_directory(cache_folder)?, namespace) {
            Ok(imported) => imported,
            Err(BundleError::Cache(error)) => return Err(error.into()),
            Err(BundleError::Unusable(why)) => {
                let problem = Problem::input(format!("{} {why}", path.display()));
                return Err(problem.hint("no result was imported; `forge cache export` writes a bundle"));
            }
        };
    // It counts towards the size, but is not collected before a build has had the chance to use it.
    store.is_too_big(settings.cache_size)?;
    answer(format_args!("imported {entries} results and {blobs} files, for `--digest {}`", store.function.name()));
    Ok(())
}
