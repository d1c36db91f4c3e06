//! `select = "functions"`: gets a program ready, so that a pass can be keyed by the functions that it has run.
//!
//! That takes three steps. The program's files are analysed, a run that lists its cases is recorded, and that record shows
//! what the program's start-up does. If any step fails, the program counts as a whole file, and a note says why.

use std::sync::{Arc, OnceLock};

use bstr::ByteSlice;
use forge_engine::{
    Action, ActionView, Background, Dependency, Event, Expanded, GraphContext, Layer, NodeId, Problem, ViewPath, Work,
    loaded_libraries,
};
use forge_selection::{Files, NotUnderstood, Program, ProgramBuilder, Selector};
use parking_lot::Mutex;

use super::Tester;
use super::recording::{StartUpRunner, record_in};
use super::selected_program::SelectedProgram;
use crate::gpu::IfPresent;
use crate::ninja::{is_as_linked, map_of};

const NO_MAP: &str = "forge has no map of its link";

/// What a target with `select = "functions"` says.
#[derive(Clone, Copy)]
pub(crate) struct Select {
    pub group_size: Option<usize>,
}

/// A program that is being got ready.
pub(super) struct Pending {
    pub node: NodeId,
    program: Arc<OnceLock<Arc<SelectedProgram>>>,
}

impl Pending {
    /// Call it once the node is done. `None` if the program counts as a whole file.
    pub fn program(&self) -> Option<Arc<SelectedProgram>> {
        self.program.get().cloned()
    }
}

/// Says that a file of the target `label` counts whole.
pub(super) fn whole_file_note(label: &str, file: &ViewPath, why: impl std::fmt::Display) -> Event {
    Event::Note(format!("{label}: {} counts as a whole file, since {why}", file.name()))
}

/// Adds the nodes that get a GoogleTest program ready. `launch` runs it, with the program as its first argument.
pub(super) fn prepare(tester: &Tester, mut launch: Action, context: &mut GraphContext<'_>) -> Pending {
    let selected = Arc::new(OnceLock::new());
    let label = tester.label().to_owned();
    let view = tester.view(context);
    let named = launch.working_folder.join(&launch.arguments[0]);
    let path = view.resolve(&named).ok().flatten().unwrap_or(named);
    if let Some(why) = obstacle(tester) {
        (context.events)(whole_file_note(&label, &path, why));
        return Pending { node: context.graph.add(Work::Join), program: selected };
    }

    let analysed = Arc::new(Mutex::new(None));
    let library_path = launch.variable("LD_LIBRARY_PATH").unwrap_or_default();
    let library_path = Vec::from_iter(library_path.split_terminator(':').map(|it| launch.working_folder.join(it)));
    let analysis = Work::background(label.clone(), {
        let analysed = analysed.clone();
        let label = label.clone();
        let path = path.clone();
        move |background| {
            *analysed.lock() = analyse(&path, &library_path, &view, &label, background)?;
            Ok(Layer::default())
        }
    });
    let analysis = context.graph.add(analysis);

    let ready = tester.ready;
    let result = selected.clone();
    let record_the_start_up = Work::expand(move |context, node| {
        let Some((program, modules)) = analysed.lock().take() else { return Ok(Expanded::Then(Work::Join)) };
        launch.info.kind = "record".into();
        launch.arguments.push("--gtest_list_tests".into());
        launch.resources.device = launch.resources.device.map(IfPresent::of);
        launch.test_runner = Some(Arc::new(StartUpRunner { table: program.table_for_a_listing() }));
        let listing = context.graph.add_with(Work::Run(Arc::new(launch)), Dependency::Input, [ready]);
        context.graph.depend(node, Dependency::OrderOnly, listing);

        Ok(Expanded::Then(Work::expand(move |context, _| {
            let record = context.layer(listing).map(|layer| record_in(layer, &context.world.store)).transpose()?;
            Ok(Expanded::Then(Work::background(label.clone(), move |background| {
                let _phase = tracing::debug_span!("hash the functions").entered();
                match Selector::new(program, &record.unwrap_or_default()) {
                    Ok(selector) => _ = result.set(Arc::new(SelectedProgram::new(selector, modules))),
                    Err(why) => (background.events)(whole_file_note(&label, &path, why)),
                }
                Ok(Layer::default())
            })))
        })))
    });
    Pending { node: context.graph.add_with(record_the_start_up, Dependency::OrderOnly, [analysis]), program: selected }
}

/// What in a target rules selection out.
fn obstacle(tester: &Tester) -> Option<&'static str> {
    if tester.template.toolchain.get().has_caches() {
        return Some("one case's work in a folder of `caches` may hide what another depends on");
    }
    tester.is_unconfined.then_some("its target has the tag `no-sandbox`")
}

/// The program at `path`, with those of its libraries that are understood, and the paths of them all.
fn analyse(
    path: &ViewPath,
    library_path: &[ViewPath],
    view: &ActionView,
    label: &str,
    background: &Background<'_>,
) -> Result<Option<(Program, Vec<ViewPath>)>, Problem> {
    let _phase = tracing::debug_span!("read the objects").entered();
    let note = |file: &ViewPath, why: NotUnderstood| (background.events)(whole_file_note(label, file, why));
    let files = FilesOfALink { view, first_error: Mutex::default() };
    let mut builder = ProgramBuilder::default();
    let mut add = |name: &[u8], module: &ViewPath| -> Result<bool, Problem> {
        let added = match view.read(&map_of(module))? {
            Some(_) if !is_as_linked(module, view)? => Err(NotUnderstood::new("it is changed after its link")),
            Some(map) => builder.add(name, &view.read(module)?.unwrap_or_default(), &map, &files),
            None => Err(NotUnderstood::new(NO_MAP)),
        };
        if let Some(error) = files.first_error.lock().take() {
            return Err(error);
        }
        Ok(added.map_err(|why| note(module, why)).is_ok())
    };
    if !add(b"", path)? {
        return Ok(None);
    }
    let mut modules = vec![path.clone()];
    for (name, library) in loaded_libraries(path, library_path, view)? {
        if !modules.contains(&library) && add(name.rsplit_str("/").next().unwrap_or_default(), &library)? {
            modules.push(library);
        }
    }
    Ok(builder.finish().map_err(|why| note(path, why)).ok().map(|program| (program, modules)))
}

/// A map names files by their paths from the build folder.
struct FilesOfALink<'a> {
    view: &'a ActionView,
    /// An error of the cache or of the disk, which is no reason to give selection up.
    first_error: Mutex<Option<Problem>>,
}

impl Files for FilesOfALink<'_> {
    fn expect(&self, paths: &[&[u8]]) {
        if let Err(error) = self.view.fetch(&Vec::from_iter(paths.iter().map(|path| ViewPath::build().join(path)))) {
            self.first_error.lock().get_or_insert(error.into());
        }
    }

    fn read(&self, path: &[u8]) -> Option<Vec<u8>> {
        self.view.read(&ViewPath::build().join(path)).unwrap_or_else(|error| {
            self.first_error.lock().get_or_insert(error.into());
            None
        })
    }

    fn is_of_the_toolchain(&self, path: &[u8]) -> bool {
        ViewPath::build().join(path).under_forge().is_none()
    }
}
