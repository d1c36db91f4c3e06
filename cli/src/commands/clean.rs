//! `forge clean`.

use forge_cache::{Store, remove_tree};
use forge_engine::{OUTPUT_FOLDER, Problem};

use crate::arguments::Place;
use crate::settings::Settings;

pub fn clean(with_cache: bool, place: &Place, settings: &Settings) -> Result<(), Problem> {
    let (outputs, database) = (settings.outputs.as_path(), settings.root.as_path().join("compile_commands.json"));
    // A link to a bigger disk stays, and so does the file with which that folder ignores itself.
    for item in std::fs::read_dir(outputs).into_iter().flatten() {
        match item?.path() {
            path if path.ends_with(".gitignore") && outputs.is_symlink() => {}
            path if path.symlink_metadata()?.is_dir() => remove_tree(&path)?,
            path => fs_err::remove_file(path)?,
        }
    }
    if outputs.is_dir() && !outputs.is_symlink() {
        fs_err::remove_dir(outputs)?;
    }
    if database.read_link().is_ok_and(|target| target.starts_with(OUTPUT_FOLDER)) {
        fs_err::remove_file(database)?;
    }
    for store in Store::open_all(settings.cache_directory(place)?)?.iter().filter(|_| with_cache) {
        store.collect(0)?;
    }
    Ok(())
}
