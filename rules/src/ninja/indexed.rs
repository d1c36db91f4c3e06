//! A Ninja file with the indexes that a build needs. It is kept between builds, so that an edit does not parse it again.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use bstr::BString;
use forge_cache::{Digest, Key, Signature};
use forge_engine::{ActionView, Problem, StateValue, ViewPath, World, load_state, read_state, write_state};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::compiles::kind_of;
use super::import::in_build_folder;
use super::manifest::Manifest;
use super::parser::parse;

const FIRST_FILE: &[u8] = b"build.ninja";

#[derive(Serialize, Deserialize)]
pub(super) struct IndexedFile {
    pub manifest: Manifest,
    /// The edge that makes each output. Paths are absolute, so that two spellings of one file find the same edge.
    pub producers: FxHashMap<ViewPath, usize>,
    pub summary: Summary,
}

/// What would otherwise take a look at every edge.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Summary {
    /// The name and the blob of each file that the manifest was read from.
    pub files: Vec<(BString, Digest)>,
    /// For each edge, the edges that make its declared inputs.
    pub declared: Vec<Vec<usize>>,
    /// For each edge, whether it compiles one source.
    pub is_compile: Vec<bool>,
    /// The outputs of the custom commands.
    pub generated: Vec<ViewPath>,
    /// The files that edges name in their `dyndep` variable.
    pub dyndep_files: BTreeSet<ViewPath>,
    pub has_validations: bool,
}

impl StateValue for IndexedFile {
    fn read(path: &Path) -> Option<Self> {
        let (written_by, earlier) = read_state::<(Signature, Self)>(path)?;
        // Another build of forge may lay these types out in another way.
        (written_by == Signature::of_this_program().ok()?).then_some(earlier)
    }
}

impl IndexedFile {
    /// The one that the last build has left for the project `label`. It may be out of date.
    pub fn load(world: &World, label: &str) -> Option<Self> {
        load_state(&path_of(world, label))
    }

    /// That of the build folder of `view`, which belongs to the project `label`. That is `earlier` if its files
    /// are unchanged. Otherwise they are parsed, and the result is saved.
    pub fn of(view: &ActionView, label: &str, earlier: Option<Self>) -> Result<Self, Problem> {
        let world = view.world();
        let is_there = |(name, blob): &(BString, Digest)| blob_of(name, view).is_ok_and(|found| found == Some(*blob));
        if let Some(earlier) = earlier
            && earlier.summary.files.iter().all(is_there)
        {
            return Ok(earlier);
        }
        let parsed = Self::parse(view)?;
        write_state(&world.store, &path_of(world, label), &(Signature::of_this_program()?, &parsed))?;
        Ok(parsed)
    }

    fn parse(view: &ActionView) -> Result<Self, Problem> {
        let files = RefCell::new(Vec::new());
        let manifest = parse(FIRST_FILE, &|name| {
            let Some(blob) = blob_of(name, view)? else { return Ok(None) };
            files.borrow_mut().push((name.into(), blob));
            Ok(Some(view.world().store.read_blob(&blob)?))
        })?;
        let producers = index_producers(&manifest);
        let mut summary = Summary { files: files.into_inner(), ..Summary::default() };
        for (index, edge) in manifest.edges.iter().enumerate() {
            let makers = edge.all_inputs().filter_map(|input| producers.get(&in_build_folder(input)).copied());
            summary.declared.push(makers.filter(|&maker| maker != index).collect());
            let kind = kind_of(&manifest, edge);
            summary.is_compile.push(kind == "compile");
            if edge.rule.is_some() && kind == "custom" {
                let outputs = edge.all_outputs().map(|output| in_build_folder(output));
                summary.generated.extend(outputs.filter(|output| producers[output] == index));
            }
            if let Some(file) = manifest.variable(edge, "dyndep").ok().filter(|file| !file.is_empty()) {
                summary.dyndep_files.insert(in_build_folder(&file));
            }
            summary.has_validations |= !edge.validations.is_empty();
        }
        Ok(Self { manifest, producers, summary })
    }
}

fn path_of(world: &World, label: &str) -> PathBuf {
    world.store.snapshot_path(&Key::of(&(&world.workspace.root, label))).with_extension("ninja")
}

fn blob_of(name: &[u8], view: &ActionView) -> Result<Option<Digest>, Problem> {
    let Some(path) = view.resolve(&in_build_folder(name))? else { return Ok(None) };
    Ok(view.entry(&path)?.and_then(|entry| entry.blob().copied()))
}

/// The edge that makes each output. An edge with a command wins over a phony edge for the same file.
fn index_producers(manifest: &Manifest) -> FxHashMap<ViewPath, usize> {
    let mut producers = FxHashMap::default();
    for (index, edge) in manifest.edges.iter().enumerate() {
        for output in edge.all_outputs() {
            let producer = producers.entry(in_build_folder(output)).or_insert(index);
            if edge.rule.is_some() {
                *producer = index;
            }
        }
    }
    producers
}
