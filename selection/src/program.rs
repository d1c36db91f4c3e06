//! A program with those of its shared libraries that are understood, as one graph of sections.

use std::collections::BTreeMap;

use bstr::ByteSlice;
use object::read::archive::ArchiveFile;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::arrays::Array;
use crate::hashing::{Hash, Hasher};
use crate::link_map::{self, MapEntry};
use crate::linked::{Linked, dynamic_symbols};
use crate::object_file::ObjectFile;
use crate::record::Landmarks;
use crate::sections::{self, Collected, Definition, Function, Input, Name, Names, Reference, Section, Target};
use crate::{NotUnderstood, Result, placement, symbols};

/// The files of a link, by their paths in its map.
pub trait Files {
    /// Says which files are about to be read, since some may have to be downloaded.
    fn expect(&self, paths: &[&[u8]]);

    /// `None` if there is no such file.
    fn read(&self, path: &[u8]) -> Option<Vec<u8>>;

    fn is_of_the_toolchain(&self, path: &[u8]) -> bool;
}

#[derive(Default)]
pub struct Program {
    pub(crate) names: Names,
    pub(crate) sections: Vec<Section>,
    /// By their modules, and then by their addresses.
    pub(crate) functions: Vec<Function>,
    pub(crate) arrays: Vec<Array>,
    /// The functions that the loader calls before `main` or after it, by their positions in `functions`.
    pub(crate) initialisers: FxHashSet<u32>,
    pub(crate) modules: Vec<Landmarks>,
    /// A hash of what the modules tell the loader.
    pub(crate) settings: Hash,
    /// What each exported symbol is bound to.
    pub(crate) exports: FxHashMap<Name, Definition>,
    /// A made-up section that refers to all of `exports`.
    pub(crate) list_of_exports: u32,
    /// A made-up section that stands for GoogleTest's list of all cases.
    pub(crate) registry: u32,
}

/// What resolving the references of one module takes.
struct Scope {
    sections: std::ops::Range<usize>,
    definitions: FxHashMap<Name, Definition>,
    bound_by_the_loader: FxHashSet<Name>,
    /// The made-up section that stands for each symbol which the linker has defined.
    from_the_linker: FxHashMap<Name, u32>,
    function_lists: Vec<u32>,
}

#[derive(Default)]
pub struct ProgramBuilder {
    program: Program,
    scopes: Vec<Scope>,
}

impl ProgramBuilder {
    /// Adds the program, and then each library in the order in which it is loaded. `name` is what the loader knows a library
    /// by, and is empty for the program. After an error the module is left out, and others can still be added.
    pub fn add(&mut self, name: &[u8], file: &[u8], map: &[u8], files: &dyn Files) -> Result<()> {
        let linked = Linked::parse(file)?;
        if name.is_empty() && !linked.has_an_interpreter() {
            return Err(NotUnderstood::new("it is linked statically"));
        }
        let program = &mut self.program;
        let first_section = program.sections.len() as u32;
        let mut collected = Collected { first_section, module: program.modules.len() as u32, ..Collected::default() };
        collect_objects(name, &linked, map, files, &mut program.names, &mut collected)?;
        collected.functions.sort_by_key(|function| function.address);
        collected.functions.dedup_by_key(|function| function.address);
        let landmarks = Landmarks::of(name, &linked, &collected.functions)?;
        let settings = linked.hash_of_settings()?;
        let bound_by_the_loader =
            linked.bound_by_the_loader()?.iter().filter_map(|it| program.names.find(it)).collect();

        let definitions = choose_definitions(&collected.definitions, &linked, &program.names);
        for (symbol, is_defined) in dynamic_symbols(file).unwrap_or_default() {
            if let Some(symbol) = program.names.find(symbol).filter(|_| is_defined)
                && let Some(definition) = definitions.get(&symbol)
            {
                program.exports.entry(symbol).or_insert(*definition);
            }
        }
        program.settings = Hasher::default().hash(program.settings).bytes(name).hash(settings).finish();
        program.modules.push(landmarks);
        program.functions.append(&mut collected.functions);
        program.arrays.append(&mut collected.arrays);
        program.sections.append(&mut collected.sections);
        let sections = collected.first_section as usize..program.sections.len();
        let function_lists = std::mem::take(&mut collected.function_lists);
        let from_the_linker = FxHashMap::default();
        let mut scope = Scope { sections, definitions, bound_by_the_loader, from_the_linker, function_lists };
        program.add_symbols_of_the_linker(&linked, &mut collected, &mut scope);
        self.scopes.push(scope);
        Ok(())
    }

    pub fn finish(self) -> Result<Program> {
        let Self { mut program, scopes } = self;
        program.add_list_of_exports();
        program.registry = program.add_made_up_section(0, Vec::new());
        let mut meanings = FxHashMap::default();
        for scope in &scopes {
            for number in scope.sections.clone() {
                program.resolve(number, scope, &mut meanings);
            }
        }
        program.find_initialisers(scopes.iter().flat_map(|scope| &scope.function_lists))?;
        // The loader may give the program, which is the first module, a copy of a library's data.
        let imports = scopes.iter().take(1).flat_map(|scope| &scope.bound_by_the_loader);
        let copied = Vec::from_iter(imports.filter_map(|symbol| Some(program.exports.get(symbol)?.section)));
        program.watch_arrays(&copied);
        program.tell_namesakes_apart();
        Ok(program)
    }
}

/// Reads each object that the map names.
fn collect_objects(
    module: &[u8],
    linked: &Linked<'_>,
    map: &[u8],
    files: &dyn Files,
    names: &mut Names,
    collected: &mut Collected,
) -> Result<()> {
    let mut by_file: FxHashMap<&[u8], Vec<MapEntry<'_>>> = FxHashMap::default();
    for entry in link_map::parse(map)? {
        by_file.entry(entry.file).or_default().push(entry);
    }
    let mut by_path: BTreeMap<&[u8], BTreeMap<&[u8], &[MapEntry<'_>]>> = BTreeMap::new();
    for (file, entries) in &by_file {
        let (path, member) = file.strip_suffix(b")").and_then(|it| it.rsplit_once_str("(")).unwrap_or((file, b""));
        by_path.entry(path).or_default().insert(member, entries);
    }

    files.expect(&Vec::from_iter(by_path.keys().copied()));
    for (path, wanted) in by_path {
        let gone = || NotUnderstood(format!("its link has used {}, which is gone, as with LTO", path.as_bstr()));
        let data = files.read(path).ok_or_else(gone)?;
        // GoogleTest holds no signals back, and most cases use little of it.
        let is_watched =
            !files.is_of_the_toolchain(path) || path.contains_str("/libgtest") || path.contains_str("/libgmock");
        let members = members_of(&data)?;
        for (member, entries) in wanted {
            let objects = members.get(member).ok_or_else(gone)?.iter().map(|data| ObjectFile::parse(data));
            let objects = objects.collect::<Result<Vec<_>>>()?;
            for (object, addresses) in objects.iter().zip(placement::place(&objects, entries, linked)?) {
                if addresses.iter().any(Option::is_some) || objects.len() == 1 {
                    let input = Input { object, module, file: entries[0].file, is_watched, addresses: &addresses };
                    sections::collect(&input, names, collected)?;
                }
            }
        }
    }
    Ok(())
}

/// The members of an archive by their names. Any other file is one member without a name.
fn members_of(file: &[u8]) -> Result<FxHashMap<&[u8], Vec<&[u8]>>> {
    let mut members: FxHashMap<_, Vec<_>> = FxHashMap::default();
    let Ok(archive) = ArchiveFile::parse(file) else { return Ok(FxHashMap::from_iter([(&b""[..], vec![file])])) };
    for member in archive.members() {
        let member = member?;
        members.entry(member.name()).or_default().push(member.data(file)?);
    }
    Ok(members)
}

/// A strong definition wins over a weak one. Among weak ones, the module's own symbols say which has won.
fn choose_definitions(all: &[(Name, Definition)], linked: &Linked<'_>, names: &Names) -> FxHashMap<Name, Definition> {
    let mut chosen: FxHashMap<Name, Definition> = FxHashMap::default();
    let mut rivals: FxHashMap<(&[u8], u64), (Name, Definition)> = FxHashMap::default();
    for &(name, definition) in all {
        let earlier = chosen.entry(name).or_insert(definition);
        if earlier.is_weak && !definition.is_weak {
            *earlier = definition;
        } else if earlier.section != definition.section {
            rivals.insert((names.text(name), definition.address), (name, definition));
        }
    }
    if !rivals.is_empty() {
        chosen.extend(linked.definitions().filter_map(|symbol| rivals.get(&symbol).copied()));
    }
    chosen
}

/// What a symbol's name says about a section that uses it.
#[derive(Clone, Copy)]
struct Meaning {
    is_pure: bool,
    changes_googletest: bool,
    registers_device_code: bool,
    searches_the_exports: bool,
    reads_the_registry: bool,
    is_the_error_stream: bool,
    logs_for_googletest: bool,
}

impl Program {
    fn add_made_up_section(&mut self, own: Hash, references: Vec<Reference>) -> u32 {
        self.sections.push(Section { own, references, is_watched: true, ..Section::default() });
        self.sections.len() as u32 - 1
    }

    /// `__start_NAME` and `__stop_NAME` stand for the sections of that name, and a symbol such as `_end` for the whole module.
    fn add_symbols_of_the_linker(&mut self, linked: &Linked<'_>, collected: &mut Collected, scope: &mut Scope) {
        collected.enumerable.sort_by_key(|(_, address, _)| *address);
        let mut whole_module = None;
        for (text, _) in linked.definitions() {
            let Some(symbol) = self.names.find(text).filter(|symbol| !scope.definitions.contains_key(symbol)) else {
                continue;
            };
            if let Some(name) = text.strip_prefix(b"__start_").or(text.strip_prefix(b"__stop_")) {
                let members = collected.enumerable.iter().filter(|(other, ..)| self.names.text(*other) == name);
                let references = members.map(|(.., member)| Reference::content_of(*member)).collect();
                let section = self.add_made_up_section(Hasher::default().bytes(text).finish(), references);
                scope.from_the_linker.insert(symbol, section);
            } else if !scope.bound_by_the_loader.contains(&symbol) && !symbols::is_harmless_from_the_linker(text) {
                let section = *whole_module.get_or_insert_with(|| {
                    let hash = blake3::hash(linked.data);
                    self.add_made_up_section(Hasher::default().bytes(hash.as_bytes()).finish(), Vec::new())
                });
                scope.from_the_linker.insert(symbol, section);
            }
        }
    }

    fn add_list_of_exports(&mut self) {
        let mut exports = Vec::from_iter(self.exports.iter().map(|(symbol, definition)| (*symbol, *definition)));
        exports.sort_unstable_by_key(|(symbol, _)| self.names.text(*symbol));
        let mut hasher = Hasher::default();
        for (symbol, _) in &exports {
            hasher.bytes(self.names.text(*symbol));
        }
        let references = exports.into_iter().map(|(symbol, definition)| definition.reference(symbol, true)).collect();
        self.list_of_exports = self.add_made_up_section(hasher.finish(), references);
    }

    /// Binds each symbol that a section uses, and notes what those symbols say about it.
    fn resolve(&mut self, number: usize, scope: &Scope, meanings: &mut FxHashMap<Name, Meaning>) {
        let mut references = std::mem::take(&mut self.sections[number].references);
        let Section { is_watched, is_framework, .. } = self.sections[number];
        let mut registers_device_code = false;
        let mut searches_the_exports = false;
        let mut reads_the_registry = false;
        let mut error_stream = None;
        let mut logs_for_googletest = false;
        for reference in &mut references {
            let Reference { target: Target::Symbol { is_exact }, symbol: Some(symbol), .. } = *reference else {
                continue;
            };
            let exported = self.exports.get(&symbol).filter(|_| scope.bound_by_the_loader.contains(&symbol));
            let definition = exported.or(scope.definitions.get(&symbol));
            if let Some(definition) = definition {
                *reference = definition.reference(symbol, is_exact);
            } else if let Some(section) = scope.from_the_linker.get(&symbol).filter(|_| is_watched) {
                *reference = Reference::content_of(*section);
                continue;
            }
            if !is_watched || is_framework {
                continue;
            }
            let meaning = *meanings.entry(symbol).or_insert_with(|| Meaning::of(self.names.text(symbol)));
            let is_outside = definition.is_none_or(|definition| !self.sections[definition.section as usize].is_watched);
            if meaning.changes_googletest || (is_outside && !meaning.is_pure) {
                self.sections[number].impurity = Some(symbol);
            }
            registers_device_code |= meaning.registers_device_code;
            searches_the_exports |= meaning.searches_the_exports;
            reads_the_registry |= meaning.reads_the_registry;
            logs_for_googletest |= meaning.logs_for_googletest;
            if meaning.is_the_error_stream {
                error_stream = Some(symbol);
            }
        }
        // GoogleTest's checks are inlined into most initialisers, and must not make them all impure.
        if error_stream.is_some() && !logs_for_googletest {
            self.sections[number].impurity = error_stream;
        }
        if reads_the_registry {
            references.push(Reference::content_of(self.registry));
        }
        if registers_device_code {
            for section in references.iter().filter_map(Reference::section).chain([number as u32]) {
                let section = &mut self.sections[section as usize];
                section.is_shared = section.is_watched;
            }
        }
        if searches_the_exports {
            references.push(Reference::content_of(self.list_of_exports));
        }
        self.sections[number].references = references;
    }

    /// Sections may share an id, as in two members of one name, or two weak definitions. Only its content then says which of
    /// them a reference leads to.
    fn tell_namesakes_apart(&mut self) {
        let mut counts: FxHashMap<Hash, u32> = FxHashMap::default();
        for section in &self.sections {
            *counts.entry(section.id).or_default() += 1;
        }
        let has_a_namesake = Vec::from_iter(self.sections.iter().map(|section| counts[&section.id] > 1));
        for (number, section) in self.sections.iter_mut().enumerate() {
            section.has_a_namesake = has_a_namesake[number];
            for reference in &mut section.references {
                if let Target::Entry(target) = reference.target
                    && has_a_namesake[target as usize]
                {
                    reference.target = Target::Content(target);
                }
            }
        }
    }

    fn find_initialisers<'a>(&mut self, lists: impl Iterator<Item = &'a u32>) -> Result<()> {
        let mut listed = FxHashSet::default();
        for list in lists {
            let list = &self.sections[*list as usize];
            for reference in &list.references {
                let Target::Entry(section) = reference.target else {
                    let file = self.names.text(list.file).as_bstr();
                    return Err(NotUnderstood(format!("{file} has an initialiser that is none of its functions")));
                };
                listed.insert((section, reference.offset));
            }
        }
        for (position, function) in self.functions.iter().enumerate() {
            if listed.contains(&(function.section, function.offset)) {
                self.initialisers.insert(position as u32);
            }
        }
        Ok(())
    }
}

impl Meaning {
    fn of(name: &[u8]) -> Self {
        Self {
            is_pure: symbols::is_pure(name),
            changes_googletest: symbols::changes_googletest(name),
            registers_device_code: symbols::registers_device_code(name),
            searches_the_exports: symbols::searches_the_exports(name),
            reads_the_registry: symbols::reads_the_registry(name),
            is_the_error_stream: symbols::is_the_error_stream(name),
            logs_for_googletest: symbols::logs_for_googletest(name),
        }
    }
}
