//! Runs BUILD files and the Starlark files that they load.

mod attribute;
mod builtins;
mod glob;
mod package;
mod parameters;
mod prelude;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;

use bstr::ByteSlice;
use forge_engine::{Kind, Problem, World};
use starlark::environment::FrozenModule;
use starlark::eval::ReturnFileLoader;
use starlark::values::{FrozenValue, Value};

pub(crate) use self::attribute::{AttributeValue, Reference, field};
use self::builtins::Loading;
pub(crate) use self::glob::glob_set;
pub(crate) use self::package::{Package, Target};
pub(crate) use self::parameters::Parameters;
pub(crate) use self::prelude::Prelude;
use self::prelude::parse;
use crate::evaluation::watched;
use crate::label::join;
use crate::starlark_error::location;
use crate::{Label, suggest, text_file};

pub(crate) const BUILD_FILE: &str = "BUILD.forge";

pub(crate) struct Loader {
    pub world: Arc<World>,
    pub parameters: Parameters,
    /// See [`crate::Request::drafts`].
    pub drafts: BTreeMap<String, String>,
    prelude: &'static Prelude,
    /// Never dropped before the loader, since targets point into them.
    modules: RefCell<HashMap<String, FrozenModule>>,
    being_loaded: RefCell<Vec<String>>,
    packages: RefCell<HashMap<String, Option<Rc<Package>>>>,
}

impl Loader {
    pub fn new(world: Arc<World>, parameters: BTreeMap<String, String>, prelude: &'static Prelude) -> Self {
        let parameters = Parameters::new(parameters);
        let (drafts, modules, being_loaded, packages) = Default::default();
        Self { world, parameters, drafts, prelude, modules, being_loaded, packages }
    }

    /// `None` if the folder has no BUILD file.
    pub fn package(&self, name: &str) -> Result<Option<Rc<Package>>, Problem> {
        if let Some(package) = self.packages.borrow().get(name) {
            return Ok(package.clone());
        }
        let (file, workspace) = (join(name, BUILD_FILE), &self.world.workspace);
        let text = match self.drafts.get(name) {
            Some(draft) => Some(draft.clone()),
            None => text_file::read(&self.world, &file)?.filter(|_| !workspace.excludes(&workspace.root.join(name))),
        };
        let evaluated = text.map(|text| watched(&file, || self.evaluate(&file, text, name, true))).transpose()?;
        let package = evaluated.and_then(|(_, package)| package).map(|package| Rc::new(package.finish()));
        self.packages.borrow_mut().insert(name.to_owned(), package.clone());
        Ok(package)
    }

    /// The folders at or under `top` that have a BUILD file. Links to folders are not followed.
    pub fn packages_beneath(&self, top: &str) -> Result<Vec<String>, Problem> {
        let (disk, workspace) = (self.world.disk(), &self.world.workspace);
        let (mut found, mut folders) = (Vec::new(), vec![top.to_owned()]);
        while let Some(folder) = folders.pop() {
            let path = workspace.root.join(&folder);
            let Some(seen) =
                disk.resolve(&path)?.filter(|seen| seen.signature.is_folder() && !workspace.excludes(&path))
            else {
                continue;
            };
            for (name, kind) in disk.list(&seen)? {
                match (name.to_str(), kind) {
                    (Ok(name), Kind::Folder) => folders.push(join(&folder, name)),
                    (Ok(BUILD_FILE), _) => found.push(folder.clone()),
                    _ => {}
                }
            }
        }
        found.sort();
        Ok(found)
    }

    pub fn no_such_package(&self, name: &str) -> Problem {
        let problem = Problem::input(format!("no package //{name}: there is no {}", join(name, BUILD_FILE)));
        let known: Vec<_> =
            self.packages_beneath("").unwrap_or_default().iter().map(|name| format!("//{name}")).collect();
        suggest::among(problem, &format!("//{name}"), known.iter().map(String::as_str))
    }

    /// The prelude's function that makes a target of one file.
    pub fn describe_file(&self) -> FrozenValue {
        let core = self.prelude.file(0).ok();
        let function = core.and_then(|core| core.get("file_target").ok()?.value().unpack_frozen());
        function.expect("core.star defines it")
    }

    /// The name under which a rule was defined.
    pub fn name_of(&self, rule: Value<'_>) -> String {
        let modules = self.modules.borrow();
        let prelude = self.prelude.files_run();
        let mut names =
            prelude.iter().chain(modules.values()).flat_map(|module| module.names().map(move |name| (module, name)));
        let found = names
            .find(|(module, name)| module.get(name).is_ok_and(|value| value.value().identity() == rule.identity()));
        found.map_or_else(|| "rule".to_owned(), |(_, name)| name.as_str().to_owned())
    }

    fn load(&self, text: &str, package: &str) -> Result<FrozenModule, Problem> {
        let label = Label::parse(text, package)?;
        let file = label.path();
        if let Some(module) = self.modules.borrow().get(&file) {
            return Ok(module.clone());
        }
        if let Some(start) = self.being_loaded.borrow().iter().position(|other| *other == file) {
            let cycle = self.being_loaded.borrow()[start..].join(" → ");
            return Err(Problem::input(format!("files load each other in a cycle: {cycle} → {file}"))
                .hint("move what they share into a third file"));
        }
        let missing = || {
            Problem::input(format!("cannot load {label}: there is no file {file}"))
                .hint("write its label as `//folder:file.star`")
        };
        let text = text_file::read(&self.world, &file)?.ok_or_else(missing)?;
        self.being_loaded.borrow_mut().push(file.clone());
        let evaluated = watched(&file, || self.evaluate(&file, text, label.package(), false));
        self.being_loaded.borrow_mut().pop();
        Ok(self.modules.borrow_mut().entry(file).or_insert(evaluated?.0).clone())
    }

    fn evaluate(
        &self,
        file: &str,
        text: String,
        package: &str,
        is_build_file: bool,
    ) -> Result<(FrozenModule, Option<Package>), Problem> {
        match self.evaluate_with(&prelude::mentioned_in(&text), file, text.clone(), package, is_build_file) {
            // Starlark finds an unknown name before it runs the file. Its suggestion should come from the whole prelude.
            Err(problem) if problem.message.starts_with("Variable `") => {
                self.evaluate_with(&Vec::from_iter(0..prelude::FILES.len()), file, text, package, is_build_file)
            }
            evaluated => evaluated,
        }
    }

    /// `prelude` has the positions of the prelude's files whose names the text can use.
    fn evaluate_with(
        &self,
        prelude: &[usize],
        file: &str,
        text: String,
        package: &str,
        is_build_file: bool,
    ) -> Result<(FrozenModule, Option<Package>), Problem> {
        let syntax = parse(file, text)?;
        let mut loaded = Vec::new();
        for load in syntax.loads() {
            let module = self.load(load.module_id, package).map_err(|problem| problem.at(&location(&load.span)))?;
            loaded.push((load.module_id.to_owned(), module));
        }
        let modules = loaded.iter().map(|(name, module)| (name.as_str(), module)).collect();
        let file_loader = ReturnFileLoader { modules: &modules };
        let loading = Loading { loader: self, package: is_build_file.then(|| RefCell::new(Package::new(package))) };
        let module = self.prelude.run(syntax, prelude, Some((&file_loader, &loading)))?;
        Ok((module, loading.package.map(RefCell::into_inner)))
    }
}
