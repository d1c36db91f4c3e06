//! `forge clean`.

use forge_cache::Store;
use forge_engine::{Event, Manifest, Problem};

use super::compdb;
use crate::arguments::CacheFolderFlag;
use crate::report::Report;
use crate::settings::Settings;

const MOST_NAMED: usize = 5;

pub fn clean(with_cache: bool, cache_folder: &CacheFolderFlag, settings: &Settings) -> Result<(), Problem> {
    // The cache tells which files of a forge-out without a manifest are forge's. Without it they stay.
    let stores = settings.cache_directory(cache_folder).and_then(|folder| Ok(Store::open_all(folder)?));
    let left = Manifest::clean(&settings.outputs, stores.as_deref().unwrap_or_default())?;
    if !left.is_empty() {
        let names = Vec::from_iter(left.iter().take(MOST_NAMED).map(ToString::to_string)).join(", ");
        let more = if left.len() > MOST_NAMED { ", and more" } else { "" };
        let note = format!("what forge did not make stays in {}: {names}{more}", settings.outputs);
        Report::new(None).take(Event::Note(note));
    }
    let link = settings.root.join(compdb::DATABASE);
    if compdb::is_forges_link(&link) {
        fs_err::remove_file(link.as_path())?;
    }
    if with_cache {
        for store in stores? {
            store.collect(0)?;
        }
    }
    Ok(())
}
