//! The Starlark files that define the built-in rules. Running them all takes longer than a small compile, so each is run
//! only once a file mentions one of its names, and only once in a process.

use std::sync::OnceLock;

use forge_engine::Problem;
use rustc_hash::FxHashSet;
use starlark::environment::{FrozenModule, Globals, GlobalsBuilder, LibraryExtension, Module};
use starlark::eval::ReturnFileLoader;
use starlark::syntax::{AstModule, Dialect};

use super::builtins::{self, Loading};
use crate::evaluation::evaluator;
use crate::starlark_error::{PRELUDE, explain};

/// In order: each may use those before it.
pub(super) const FILES: [(&str, &str); 9] = [
    ("core.star", include_str!("../prelude/core.star")),
    ("general.star", include_str!("../prelude/general.star")),
    ("cmake.star", include_str!("../prelude/cmake.star")),
    ("tests.star", include_str!("../prelude/tests.star")),
    ("sources.star", include_str!("../prelude/sources.star")),
    ("toolchains.star", include_str!("../prelude/toolchains.star")),
    ("release.star", include_str!("../prelude/release.star")),
    ("tensile.star", include_str!("../prelude/tensile.star")),
    ("native.star", include_str!("../prelude/native.star")),
];

pub(crate) struct Prelude {
    globals: Globals,
    /// Each of the [`FILES`], once it has been run.
    modules: [OnceLock<FrozenModule>; FILES.len()],
}

impl Prelude {
    /// `add_globals` adds the Starlark functions that rules call when they are analysed.
    pub fn new(add_globals: fn(&mut GlobalsBuilder)) -> Self {
        use LibraryExtension::{Filter, Json, Map, Partial, Print, StructType};
        let standard = GlobalsBuilder::extended_by(&[StructType, Json, Print, Partial, Map, Filter]);
        Self { globals: standard.with(builtins::register).with(add_globals).build(), modules: Default::default() }
    }

    /// Runs the files that a BUILD file with this `text` needs.
    pub fn get_ready_for(&self, text: &str) -> Result<(), Problem> {
        mentioned_in(text).into_iter().try_for_each(|position| self.file(position).map(drop))
    }

    pub(super) fn file(&self, position: usize) -> Result<&FrozenModule, Problem> {
        if let Some(module) = self.modules[position].get() {
            return Ok(module);
        }
        let (name, text) = FILES[position];
        let mut earlier = mentioned_in(text);
        earlier.retain(|other| *other < position);
        let module = self.run(parse(&format!("{PRELUDE}{name}"), text.to_owned())?, &earlier, None)?;
        Ok(self.modules[position].get_or_init(|| module))
    }

    pub(super) fn files_run(&self) -> Vec<FrozenModule> {
        self.modules.iter().filter_map(OnceLock::get).cloned().collect()
    }

    /// Runs a file that can use the names of the files at `positions`. Only one of the workspace has `surroundings`.
    pub(super) fn run(
        &self,
        syntax: AstModule,
        positions: &[usize],
        surroundings: Option<(&ReturnFileLoader<'_>, &Loading<'_>)>,
    ) -> Result<FrozenModule, Problem> {
        let files = positions.iter().map(|position| self.file(*position)).collect::<Result<Vec<_>, _>>()?;
        Module::with_temp_heap(|module| {
            for file in files {
                module.import_public_symbols(file);
            }
            let mut evaluator = evaluator(&module)?;
            if let Some((file_loader, loading)) = surroundings {
                evaluator.set_loader(file_loader);
                evaluator.extra = Some(loading);
            }
            evaluator.eval_module(syntax, &self.globals).map_err(|error| explain(&error))?;
            drop(evaluator);
            module.freeze().map_err(|error| explain(&error.into()))
        })
    }
}

pub(super) fn parse(file: &str, text: String) -> Result<AstModule, Problem> {
    let dialect = Dialect { enable_f_strings: true, ..Dialect::Extended };
    AstModule::parse(file, text, &dialect).map_err(|error| explain(&error))
}

/// The positions of the files that `text` may use. The first has what forge itself calls, so it is always among them.
pub(super) fn mentioned_in(text: &str) -> Vec<usize> {
    let words = FxHashSet::from_iter(text.split(|character| !is_in_a_name(character)));
    let is_needed = |position: &usize| *position == 0 || names_in(FILES[*position].1).any(|name| words.contains(name));
    (0..FILES.len()).filter(is_needed).collect()
}

fn is_in_a_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The public names that a file of the prelude defines, each by a `def` or an assignment at the start of a line.
fn names_in(text: &str) -> impl Iterator<Item = &str> {
    text.lines().filter_map(|line| {
        let definition = line.strip_prefix("def ").unwrap_or(line);
        let (name, rest) = definition.split_at(definition.find(|character| !is_in_a_name(character))?);
        let is_defined = rest.starts_with('(') || rest.starts_with(" =");
        (is_defined && !name.is_empty() && !name.starts_with('_')).then_some(name)
    })
}
