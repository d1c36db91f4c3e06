//! What `select = "functions"` adds to a project: a section for each function and variable, pages of their own for
//! embedded kernels, and a map of each link.

use std::sync::LazyLock;

use bstr::ByteSlice;
use forge_cache::Key;
use forge_engine::{ActionView, OutputEdit, Problem, View, ViewPath};
use regex::bytes::Regex;
use rustc_hash::FxHashMap;

use super::compiles::rule_of;
use super::edges::Edge;
use super::for_tests::only_lists_tests;
use super::import::in_build_folder;
use super::links::is_a_link;
use super::manifest::Manifest;

/// The compiles of other languages are left alone. Each of their objects then counts as one function.
const LANGUAGES: [&str; 3] = ["C", "CXX", "HIP"];
/// With these, a symbol may stand for other code than the objects say.
const REBINDS: &str = r#"(?-u)-icf|[-,]wrap\b|defsym|[ ,"']@"#;
/// A linker script can do the same.
const SCRIPT: &str = r#"(?-u)[ ,"']-T|--script\b"#;

static OWN_PAGES: OutputEdit = OutputEdit {
    name: "its arrays get pages of their own",
    version: forge_selection::VERSION,
    apply: forge_selection::give_arrays_their_own_pages,
};

/// The change to the object of `source`. A project embeds its kernels in sources that it generates. CMake's own, for a
/// unity build or a precompiled header, are under `CMakeFiles`, and what FetchContent unpacks is under `_deps`.
pub(super) fn edit_for_the_object_of(source: &ViewPath) -> Option<&'static OutputEdit> {
    let path = source.under(ViewPath::build())?;
    (!path.contains_str("CMakeFiles/") && !path.starts_with(b"_deps/")).then_some(&OWN_PAGES)
}

/// Whether any link names a linker script. That may gather arrays into one table, which padding would tear apart.
pub(super) fn has_a_linker_script(manifest: &Manifest) -> bool {
    static NAMES_A_SCRIPT: LazyLock<Regex> = LazyLock::new(|| Regex::new(SCRIPT).expect("the pattern is valid"));
    let mut links = manifest.edges.iter().filter(|edge| is_a_link(rule_of(manifest, edge)));
    links.any(|link| has_in_its_flags(link, &NAMES_A_SCRIPT))
}

fn has_in_its_flags(link: &Edge, pattern: &Regex) -> bool {
    ["FLAGS", "LINK_FLAGS", "LINK_LIBRARIES"].iter().any(|name| pattern.is_match(&[b" ", own(link, name)].concat()))
}

/// Where the link of `module` writes its map. The folder is CMake's own, so no install and no test takes the file along.
pub(crate) fn map_of(module: &ViewPath) -> ViewPath {
    ViewPath::build().join(format!("CMakeFiles/{:.16}.map", Key::of(module).to_string()))
}

/// Where the link of `module` copies that, if the target's own commands follow.
fn copy_of(module: &ViewPath) -> ViewPath {
    ViewPath::new(format!("{}.linked", map_of(module)))
}

/// Whether a module that has a map still has the bytes that the linker gave it.
pub(crate) fn is_as_linked(module: &ViewPath, view: &ActionView) -> Result<bool, Problem> {
    let blob_of = |path: &ViewPath| view.entry(path).map(|entry| entry.and_then(|entry| entry.blob().copied()));
    let copy = blob_of(&copy_of(module))?;
    Ok(view.have_one_writer(module, &map_of(module)) && (copy.is_none() || copy == blob_of(module)?))
}

/// The flags go into the parsed file, so that configure is the same without them. `view` has the files of configure.
pub(super) fn add_flags(manifest: &mut Manifest, view: &ActionView) -> Result<(), Problem> {
    let mut flags_by_rule = FxHashMap::default();
    for language in LANGUAGES {
        // Unless it optimises, GCC otherwise puts all the strings of a file in one section. Clang refuses the flag.
        let for_strings = if is_gcc(language, view)? { "-fmerge-constants " } else { "" };
        let flags = format!("-ffunction-sections -fdata-sections {for_strings}");
        flags_by_rule.insert(format!("{language}_COMPILER").into_bytes(), flags);
    }
    for index in 0..manifest.edges.len() {
        let edge = &manifest.edges[index];
        let rule = rule_of(manifest, edge);
        let additions = match flags_by_rule.get(rule) {
            Some(flags) => vec![("FLAGS", flags.clone().into_bytes())],
            None if is_a_link(rule) => additions_to_a_link(edge),
            None => continue,
        };
        // Each addition comes first, so that the project's own flags win.
        for (name, addition) in additions {
            let value = [&addition, own(&manifest.edges[index], name)].concat();
            manifest.edges.add_variable(index, name.into(), value.into());
        }
    }
    Ok(())
}

fn own<'a>(edge: &'a Edge, variable: &str) -> &'a [u8] {
    edge.own_variable(variable.as_bytes()).map_or(&[], |value| value)
}

/// The text to put before each variable of a link.
fn additions_to_a_link(edge: &Edge) -> Vec<(&'static str, Vec<u8>)> {
    static MAY_REBIND: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(&[REBINDS, SCRIPT].join("|")).expect("the pattern is valid"));
    let Some(module) = edge.all_outputs().next().map(|output| in_build_folder(output)) else { return Vec::new() };
    if has_in_its_flags(edge, &MAY_REBIND) {
        return Vec::new();
    }
    let mut additions = vec![("LINK_FLAGS", format!("-Wl,-Map={} ", map_of(&module)).into_bytes())];
    if !matches!(own(edge, "POST_BUILD"), b"" | b":") && !only_lists_tests(edge) {
        let quoted = shlex::bytes::try_quote(module.as_bytes()).unwrap_or_default();
        additions.push(("POST_BUILD", [b"cp ", &*quoted, format!(" {} && ", copy_of(&module)).as_bytes()].concat()));
    }
    additions
}

/// CMake notes each language's compiler in a folder that is named after its own version.
fn is_gcc(language: &str, view: &ActionView) -> Result<bool, Problem> {
    let folder = ViewPath::build().join("CMakeFiles");
    for (version, _) in view.list(&folder)?.iter().filter(|(name, _)| name[0].is_ascii_digit()) {
        if let Some(text) = view.read(&folder.join(version).join(format!("CMake{language}Compiler.cmake")))? {
            return Ok(text.contains_str(format!("set(CMAKE_{language}_COMPILER_ID \"GNU\")")));
        }
    }
    Ok(false)
}
