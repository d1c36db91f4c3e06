//! Finds the test files of a `pytest` target: as pytest itself would in a folder, or by the target's `include`.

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

/// A path, and the kinds of pytest's collectors that take the file. An empty list allows every kind.
pub(super) type TestFile = (String, Vec<String>);

#[derive(Default, Deserialize)]
pub(super) struct Found {
    /// In the order in which pytest is to run them.
    pub files: Vec<TestFile>,
    /// The arguments that give a shard the settings and the `conftest.py` files of the whole, whichever files it has.
    pub options: Vec<String>,
    /// The files and folders that `exclude` has matched.
    #[serde(skip)]
    excluded: Vec<ViewPath>,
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
        // Even the `conftest.py` of an excluded folder must not be imported.
        if !self.exclude.is_empty() {
            action.arguments.extend(self.find(view)?.excluded.iter().map(|path| format!("--ignore={path}").into()));
        }
        action.files.push((ViewPath::new(ORDERS), json!({"list": sources}).to_string().into()));
        // A `conftest.py` may leave files out if it finds no GPU.
        action.resources.device = action.resources.device.map(IfPresent::of);
        action.test_runner = Some(Arc::new(ListingRunner));
        Ok(Some(action))
    }

    /// `view` has the files of [`Self::listing_action`].
    pub(super) fn read_listing(view: &ActionView) -> Result<Found, Problem> {
        serde_json::from_slice(&view.read(&ViewPath::new(LISTING))?.unwrap_or_default())
            .map_err(|error| Problem::new(Blame::Test, format!("pytest's list of files cannot be read: {error}")))
    }

    /// The files that the target names, and those in its folders that `include` matches.
    pub(super) fn find(&self, view: &ActionView) -> Result<Found, Problem> {
        let mut found = Found::default();
        for top in &self.sources {
            if is_a_folder(top, view)? {
                self.find_in(top, top, &mut Vec::new(), view, &mut found)?;
            } else if may_be_a_test(top) {
                found.files.push((top.to_string(), Vec::new()));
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
            if name.starts_with(b".") {
                continue;
            }
            if self.exclude.is_match(relative.to_path_lossy()) {
                found.excluded.push(path);
            } else if is_a_folder(&path, view)? {
                self.find_in(&path, top, above, view, found)?;
            } else if self.include.as_ref().is_some_and(|include| include.is_match(relative.to_path_lossy())) {
                found.files.push((path.to_string(), Vec::new()));
            }
        }
        above.pop();
        Ok(())
    }
}

/// A `glob` in `srcs` also brings files that only serve the tests.
fn may_be_a_test(file: &ViewPath) -> bool {
    // pytest takes a text file that it is given for doctests.
    [".py", ".rst", ".txt"].iter().any(|ending| file.name().ends_with_str(ending))
        && file.name() != "conftest.py"
        && file.name() != "__init__.py"
}
