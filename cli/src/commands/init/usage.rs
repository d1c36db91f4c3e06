//! What a trial has used of this machine, and what the build that it describes is going to use.

use std::collections::{BTreeMap, BTreeSet};

use bstr::ByteSlice;
use forge_engine::{Item, Knowledge, Problem, RealPath, View, ViewPath};

use super::build_file::BuildFile;
use super::mentions::paths_in;
use super::trial::{Trial, TrialRunner, read_text};
use super::variables::Variables;
use super::{programs, scripts};
use crate::report::Report;

/// The folders of an installation in which CMake looks, given its `bin` on PATH.
const SEARCHED_BESIDE_BIN: [&str; 5] = ["cmake", "include", "lib", "lib64", "share"];

/// No path in it has a link before its last part.
pub struct Usage<'a> {
    pub trial: &'a Trial,
    /// The files, and the links to files.
    pub files: BTreeSet<RealPath>,
    /// The folders that the build names, and those of which configure has only asked whether they exist.
    pub folders: BTreeSet<RealPath>,
    /// The links to folders that were followed, each with where it leads in the end.
    pub links: BTreeMap<RealPath, RealPath>,
    /// The folders that the user's definitions and variables name, whether used or not.
    pub named: BTreeSet<RealPath>,
}

impl<'a> Usage<'a> {
    /// `file` is the one that `trial` has configured.
    pub fn of(
        trial: &'a Trial,
        file: &BuildFile,
        variables: &Variables,
        runner: &TrialRunner,
        report: &mut Report,
    ) -> Result<Self, Problem> {
        let mut usage = Self {
            trial,
            files: BTreeSet::new(),
            folders: BTreeSet::new(),
            links: BTreeMap::new(),
            named: BTreeSet::new(),
        };
        usage.add_footprint(&trial.footprint)?;
        usage.add_mentions_by_the_build()?;

        let mut values = variables.deliberate_values();
        for (name, value) in &file.defines {
            // The project writes to these, and they are mentioned wherever it records where it is installed.
            if !name.starts_with("CMAKE_INSTALL_") {
                values.push(value.clone());
            }
        }
        usage.add_named(&Vec::from_iter(values.iter().flat_map(|value| paths_in(value))))?;

        let mut to_start = programs::started_by_the_build(trial, file, &scripts::of(trial)?);
        let found = trial.cache.entries.values().filter(|entry| entry.kind == "FILEPATH");
        to_start.extend(found.map(|entry| RealPath::new(&entry.value)));
        to_start.retain(
            |program| matches!(usage.item_behind(program), Some(Item::File { mode, .. }) if mode.is_executable()),
        );
        for program in &to_start {
            usage.add(program)?;
        }
        to_start.retain(|program| usage.is_hidden_from_actions(program) && !program.name().contains_str(".so"));
        if let Some(run) = programs::start_each(&to_start, file, runner, report)? {
            usage.add_footprint(&run.footprint)?;
        }

        if usage.has_python() {
            for folder in file.variables.get("PYTHONPATH").into_iter().flat_map(|value| paths_in(value)) {
                usage.add(&folder)?;
            }
        }
        Ok(usage)
    }

    fn add_footprint(&mut self, footprint: &BTreeMap<ViewPath, Knowledge>) -> Result<(), Problem> {
        let searched = BTreeSet::from_iter(footprint.keys().filter_map(ViewPath::parent));
        for (path, knowledge) in footprint {
            match self.trial.view.look_up(path)? {
                Some(Item::Folder(_)) if *knowledge == Knowledge::Content || searched.contains(path) => {}
                Some(item) => self.add_item(path, &item),
                None => {}
            }
        }
        Ok(())
    }

    fn add_mentions_by_the_build(&mut self) -> Result<(), Problem> {
        let mut mentioned = BTreeSet::new();
        for (name, text) in &self.trial.build_files {
            // Most lines come many times.
            for line in BTreeSet::from_iter(text.lines()) {
                // A folder in a macro or in an install script is where the program will be, and not an input.
                let names_destinations = name == "cmake_install.cmake" || line.trim_start().starts_with("DEFINES =");
                let is_the_source_of_an_install = line.contains("TYPE DIRECTORY FILES");
                let line =
                    if is_the_source_of_an_install { line.rsplit(" FILES ").next().unwrap_or(line) } else { line };
                for path in paths_in(&line.replace("$ ", " ")) {
                    if !names_destinations || is_the_source_of_an_install || path.as_path().is_file() {
                        mentioned.insert(path);
                    }
                }
            }
        }
        for path in mentioned {
            self.add(&path)?;
        }
        Ok(())
    }

    /// A path that the user has named is used too if a generated file holds it, such as a header that tells a test
    /// where its data is.
    fn add_named(&mut self, named: &[RealPath]) -> Result<(), Problem> {
        let mut hidden = Vec::new();
        for path in named {
            if let Some(real) = self.trial.view.resolve(path)?
                && self.is_hidden_from_actions(&real)
            {
                hidden.push(path);
                self.named.insert(real);
            }
        }
        if hidden.is_empty() {
            return Ok(());
        }
        for generated in self.trial.written.iter().filter(|path| !is_a_record_of_cmake(path)) {
            let text = read_text(&self.trial.view, generated)?;
            for path in &hidden {
                let spelling = path.to_string();
                let lines = BTreeSet::from_iter(text.lines().filter(|line| line.contains(&spelling)));
                for mentioned in lines.into_iter().flat_map(paths_in) {
                    if mentioned.under(path).is_some() {
                        self.add(&mentioned)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds what is at `path`, with each link on the way there.
    fn add(&mut self, path: &RealPath) -> Result<(), Problem> {
        let steps = match path.under_forge() {
            Some(_) => vec![path.clone()],
            None => self.trial.view.world().disk().trail(path)?,
        };
        for step in steps {
            if let Some(item) = self.trial.view.look_up(&step)? {
                self.add_item(&step, &item);
            }
        }
        Ok(())
    }

    fn add_item(&mut self, path: &RealPath, item: &Item) {
        match (item, self.item_behind(path)) {
            (Item::Folder(_), _) => _ = self.folders.insert(path.clone()),
            (_, Some(Item::File { .. })) => _ = self.files.insert(path.clone()),
            (_, Some(_)) => self.links.extend(self.resolve(path).map(|target| (path.clone(), target))),
            (_, None) => {}
        }
    }

    fn resolve(&self, path: &RealPath) -> Option<RealPath> {
        self.trial.view.resolve(path).ok()?
    }

    fn item_behind(&self, path: &RealPath) -> Option<Item> {
        self.trial.view.look_up(&self.resolve(path)?).ok()?
    }

    /// Whether an action sees `path` only if it is declared.
    pub fn is_hidden_from_actions(&self, path: &RealPath) -> bool {
        path.under_forge().is_none() && matches!(self.trial.plain_view.look_up(path), Ok(None))
    }

    pub fn has_a_file_in(&self, folder: &str) -> bool {
        let Some(folder) = self.resolve(&RealPath::new(folder)) else { return false };
        self.files.iter().any(|file| file.under(&folder).is_some())
    }

    /// Whether a search through `folder` may have found something: in it, or in the installation that it is a part of.
    pub fn has_searched(&self, folder: &str) -> bool {
        let folder = folder.trim_end_matches('/');
        let installation = ["/bin", "/sbin", "/lib", "/lib64"].iter().find_map(|ending| folder.strip_suffix(ending));
        let is_used = |prefix| SEARCHED_BESIDE_BIN.iter().any(|name| self.has_a_file_in(&format!("{prefix}/{name}")));
        self.has_a_file_in(folder) || installation.is_some_and(is_used)
    }

    /// The names of the used files that lie in a folder for programs.
    pub fn program_names(&self) -> impl Iterator<Item = &[u8]> {
        let is_a_program = |file: &&RealPath| file.parent().is_some_and(|folder| folder.name().ends_with(b"bin"));
        self.files.iter().filter(is_a_program).map(|file| file.name().as_bytes())
    }

    pub fn has_python(&self) -> bool {
        self.program_names().any(|name| name.starts_with(b"python"))
    }
}

/// Whether CMake keeps the file for itself. Such a file holds each definition, used or not.
fn is_a_record_of_cmake(path: &ViewPath) -> bool {
    let is_in_its_folder = ["/CMakeFiles/", "/.cmake/"].iter().any(|folder| path.as_bytes().contains_str(folder));
    (is_in_its_folder && path.name() != "rules.ninja") || path.name() == "CMakeCache.txt"
}
