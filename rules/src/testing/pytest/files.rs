//! Finds the test files of a `pytest` target: as pytest itself would in a folder, or by the target's `include`.

use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_engine::{Action, ActionView, Blame, Item, Problem, View, ViewPath};
use globset::GlobSet;
use serde::Deserialize;
use serde_json::json;

use super::ORDERS;
use crate::gpu::IfPresent;
use crate::testing::gtest::ListingRunner;

const LISTING: &str = "/forge/test/files.json";

pub(crate) struct Files {
    /// Files, and folders.
    pub sources: Vec<ViewPath>,
    /// What counts in a folder. Without it, the project's own settings decide.
    pub include: Option<GlobSet>,
    pub exclude: GlobSet,
}

#[derive(Default, Deserialize)]
pub(super) struct Found {
    /// Each test file, with the kinds of pytest's collectors that take it. Any takes one that has none.
    pub files: BTreeMap<String, Vec<String>>,
    /// The options that give a shard the settings of the whole, whichever files it has.
    pub options: Vec<String>,
}

fn is_a_folder(path: &ViewPath, view: &ActionView) -> Result<bool, Problem> {
    let Some(path) = view.resolve(path)? else { return Ok(false) };
    Ok(matches!(view.look_up(&path)?, Some(Item::Folder(_))))
}

impl Files {
    /// The action that has pytest name its files, if the target leaves that to it. `template` runs the driver.
    pub(super) fn listing_action(&self, template: &Action, view: &ActionView) -> Result<Option<Action>, Problem> {
        let mut has_a_folder = false;
        let mut sources = Vec::new();
        for source in &self.sources {
            let is_a_folder = is_a_folder(source, view)?;
            has_a_folder |= is_a_folder;
            if is_a_folder || may_be_a_test(source) {
                sources.push(source.to_string());
            }
        }
        if self.include.is_some() || !has_a_folder {
            return Ok(None);
        }
        let mut action = template.clone();
        action.info.kind = "list".into();
        action.info.name = "pytest".into();
        action.files.push((ViewPath::new(ORDERS), json!({"list": sources}).to_string().into()));
        // A `conftest.py` may leave files out if it finds no GPU.
        action.resources.device = action.resources.device.map(IfPresent::of);
        action.test_runner = Some(Arc::new(ListingRunner));
        Ok(Some(action))
    }

    /// `view` has the files of [`Self::listing_action`].
    pub(super) fn read_listing(&self, view: &ActionView) -> Result<Found, Problem> {
        let mut found: Found = serde_json::from_slice(&view.read(&ViewPath::new(LISTING))?.unwrap_or_default())
            .map_err(|error| Problem::new(Blame::Test, format!("pytest's list of files cannot be read: {error}")))?;
        found.files.retain(|file, _| !self.is_excluded(&ViewPath::new(file)));
        Ok(found)
    }

    /// Whether `exclude` matches `file`, or a folder on the way to it.
    fn is_excluded(&self, file: &ViewPath) -> bool {
        let mut paths = std::iter::successors(Some(file.clone()), ViewPath::parent);
        paths.any(|path| {
            let mut inside = self.sources.iter().filter_map(|top| path.under(top)).filter(|rest| !rest.is_empty());
            inside.any(|relative| self.exclude.is_match(relative.to_path_lossy()))
        })
    }

    /// The files that the target names, and those in its folders that `include` matches.
    pub(super) fn find(&self, view: &ActionView) -> Result<Found, Problem> {
        let mut found = Found::default();
        for top in &self.sources {
            if is_a_folder(top, view)? {
                self.find_in(top, top, &mut Vec::new(), view, &mut found)?;
            } else if may_be_a_test(top) {
                found.files.insert(top.to_string(), Vec::new());
            }
        }
        Ok(found)
    }

    /// `above` has the real paths of the folders on the way from `top`, since a link may lead back to one.
    fn find_in(
        &self,
        folder: &ViewPath,
        top: &ViewPath,
        above: &mut Vec<ViewPath>,
        view: &ActionView,
        found: &mut Found,
    ) -> Result<(), Problem> {
        let Some(real) = view.resolve(folder)?.filter(|real| !above.contains(real)) else { return Ok(()) };
        above.push(real.clone());
        for (name, _) in view.list(&real)? {
            let path = folder.join(&name);
            let relative = path.relative_to(top);
            if name.starts_with(b".") || self.exclude.is_match(relative.to_path_lossy()) {
                continue;
            }
            if is_a_folder(&path, view)? {
                self.find_in(&path, top, above, view, found)?;
            } else if self.include.as_ref().is_some_and(|include| include.is_match(relative.to_path_lossy())) {
                found.files.insert(path.to_string(), Vec::new());
            }
        }
        above.pop();
        Ok(())
    }
}

/// A `glob` in `srcs` also brings files that only serve the tests.
fn may_be_a_test(file: &ViewPath) -> bool {
    file.name().ends_with(b".py") && file.name() != "conftest.py" && file.name() != "__init__.py"
}
