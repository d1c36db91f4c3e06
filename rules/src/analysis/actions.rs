//! The functions of `ctx.actions` that declare files and run commands.

use std::cell::RefMut;
use std::collections::BTreeMap;
use std::sync::Arc;

use bstr::BString;
use forge_cache::{Entry, Mode};
use forge_engine::{
    Action, ActionView, Dependency, Expanded, Gatherer, Graph, Layer, NodeId, Problem, Show, Sources, Stamp, View,
    ViewPath, Work,
};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::{NoneOr, NoneType};
use starlark::values::{Value, ValueLike};

use super::artifact::{Artifact, Origin, only_sources, output_folder};
use super::values::{FileValue, StepValue, ToolchainValue};
use super::{Analysing, DeclaredOutput, analysing, sccache};
use crate::label::{is_plain_path, join};
use crate::suggest;

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    fn _output_folder(eval: &mut Evaluator) -> anyhow::Result<String> {
        Ok(output_folder(&analysing(eval)?.target.label).to_string())
    }

    fn _tensile_driver() -> anyhow::Result<&'static str> {
        Ok(include_str!("../prelude/tensile.py"))
    }

    fn _declare(name: &str, is_folder: bool, eval: &mut Evaluator) -> anyhow::Result<FileValue> {
        Ok(analysing(eval)?.declare(name, is_folder)?)
    }

    fn _write(
        output: &FileValue,
        content: &str,
        #[starlark(default = false)] is_executable: bool,
        eval: &mut Evaluator,
    ) -> anyhow::Result<NoneType> {
        let context = analysing(eval)?;
        let (content, path, name) = (content.to_owned(), ViewPath::new(&output.path), context.target.label.to_string());
        let write = Work::expand(move |context, _| {
            let mut layer = Layer::default();
            layer.insert(
                &path,
                Entry::File {
                    digest: context.world.store.add_bytes(content.as_bytes())?,
                    mode: Mode::usual(is_executable),
                },
            );
            Ok(Expanded::Layer { name, layer })
        });
        let node = context.registry.borrow_mut().graph.add(write);
        context.make(output, node)?;
        Ok(NoneType)
    }

    #[allow(clippy::too_many_arguments, reason = "they are the named arguments of a Starlark function")]
    fn _run_action<'v>(
        #[starlark(require = named)] executable: Value<'v>,
        #[starlark(require = named, default = List::default())] arguments: List<Value<'v>>,
        #[starlark(require = named, default = List::default())] inputs: List<&'v FileValue>,
        #[starlark(require = named, default = List::default())] may_read: List<&'v FileValue>,
        #[starlark(require = named, default = List::default())] outputs: List<&'v FileValue>,
        #[starlark(require = named, default = List::default())] after: List<&'v StepValue>,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        #[starlark(require = named, default = SmallMap::new())] files: SmallMap<String, String>,
        #[starlark(require = named, default = "action")] mnemonic: &str,
        #[starlark(require = named)] progress_message: Option<&str>,
        #[starlark(require = named, default = "/forge/src")] working_folder: &str,
        #[starlark(require = named, default = "always")] show_output: &str,
        #[starlark(require = named, default = false)] whole_workspace: bool,
        #[starlark(require = named, default = false)] exact_sizes: bool,
        #[starlark(require = named, default = false)] every_core: bool,
        #[starlark(require = named, default = false)] any_core_count: bool,
        #[starlark(require = named, default = SmallMap::new())] hints: SmallMap<String, String>,
        #[starlark(require = named, default = true)] allow_sccache: bool,
        #[starlark(require = named, default = true)] git: bool,
        #[starlark(require = named)] for_each_in: Option<&str>,
        #[starlark(require = named)] toolchain: Option<NoneOr<&'v ToolchainValue>>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<StepValue> {
        let context = analysing(eval)?;
        let named = inputs.items.into_iter().chain(executable.downcast_ref());
        let mut inputs: Vec<_> = named.map(|file| context.registry.borrow().artifact(file)).collect();
        let in_recipe = inputs.iter().map(|input| input.path.clone()).collect();
        inputs.extend(may_read.items.iter().map(|file| context.registry.borrow().artifact(file)));
        let mut action = context.action([executable].into_iter().chain(arguments.items), env)?;
        action.outputs = outputs.items.iter().map(|output| ViewPath::new(&output.path)).collect();
        action.outputs_required = true;
        action.folders = context.folders_among(&outputs.items);
        action.working_folder = ViewPath::new(working_folder);
        action.exact_sizes = exact_sizes;
        action.sees_git &= git;
        action.holds_for_any_core_count |= any_core_count;
        action.leaves_temporary_files = whole_workspace;
        action.files = files.into_iter().map(|(path, text)| (ViewPath::new(path), text.into())).collect();
        if let Some((path, _)) = action.files.iter().find(|(path, _)| path.under_forge().is_none()) {
            return Err(Problem::input(format!("nothing can be written at {path}"))
                .hint("choose a path under /forge")
                .into());
        }
        action.failure_hints = hints.into_iter().collect();
        if let Some(toolchain) = toolchain {
            action.toolchain = context.template_in(toolchain).toolchain;
        }
        action.show = show(show_output)?;
        if whole_workspace {
            action.project_paths = inputs.iter().map(|input| input.path.clone()).collect();
        } else {
            action.sources = only_sources(&inputs);
            action.inputs = in_recipe;
        }
        if allow_sccache && context.target.has_flag("sccache") {
            sccache::wrap(&mut action);
        }
        action.resources.is_exclusive |= every_core && action.resources.cores.is_none();
        let root = output_folder(&context.target.label);
        let first_output = action.outputs.first().map(|output| output.relative_to(&root).to_string());
        action.info.name = progress_message.map(str::to_owned).or(first_output).unwrap_or_default();
        action.info.kind = mnemonic.to_owned();

        let sources = action.sources.clone();
        let dependencies =
            inputs.iter().filter_map(Artifact::node).chain(after.items.iter().map(|step| NodeId::from(step.0)));
        let graph = || RefMut::map(context.registry.borrow_mut(), |registry| &mut registry.graph);
        let node = match for_each_in {
            Some(folder) => fan_out(&mut graph(), action, ViewPath::new(folder), dependencies),
            None => graph().add_with(Work::Run(Arc::new(action)), Dependency::Input, dependencies),
        };
        for output in outputs.items {
            let lifted = context.lift(output, node, sources.clone());
            context.make(output, lifted)?;
        }
        Ok(StepValue(node.index() as u32))
    }

    /// A generated file or folder as an action has changed it, at the same path.
    fn _take(action: &StepValue, file: &FileValue, eval: &mut Evaluator) -> anyhow::Result<FileValue> {
        let context = analysing(eval)?;
        let node = context.lift(file, action.0.into(), Sources::Only(Arc::default()));
        let registry = &mut *context.registry.borrow_mut();
        let Artifact { path, root, .. } = registry.artifact(file);
        Ok(registry.add(Artifact::new(path, Origin::Made(node), root), file.short_path.clone()))
    }
}

/// One action for each entry of a folder that the dependencies make, with that entry as its last argument.
fn fan_out(graph: &mut Graph, action: Action, folder: ViewPath, dependencies: impl Iterator<Item = NodeId>) -> NodeId {
    let ready = graph.add_with(Work::Join, Dependency::Input, dependencies);
    let add_each = Work::expand(move |context, node| {
        for (name, _) in context.view_after(Some(ready), action.sources.clone()).list(&folder)? {
            let mut own = action.clone();
            own.arguments.push(folder.join(&name).as_bytes().into());
            own.inputs.push(folder.join(&name));
            own.info.name = format!("{} {name}", own.info.name);
            let own = context.graph.add_with(Work::Run(Arc::new(own)), Dependency::Input, [ready]);
            context.graph.depend(node, Dependency::Input, own);
        }
        Ok(Expanded::Then(Work::Join))
    });
    graph.add_with(add_each, Dependency::Input, [ready])
}

/// Gives the files of `layer` the order of times that they have in `view`, so that `make` still knows a patched file.
fn keep_order_of_times(layer: &mut Layer, view: &ActionView) -> Result<(), Problem> {
    let mut files_by_time: BTreeMap<i64, Vec<ViewPath>> = BTreeMap::new();
    for (path, _) in layer.written.iter().filter(|(_, entry)| entry.blob().is_some()) {
        let path = ViewPath::forge().join(path);
        files_by_time.entry(view.modified(&path)?).or_default().push(path);
    }
    for (rank, files) in (0..).zip(files_by_time.into_values()).skip(1) {
        layer.times.extend(files.into_iter().map(|file| (file, Stamp::Written(rank))));
    }
    Ok(())
}

fn show(name: &str) -> Result<Show, Problem> {
    let choices = [("always", Show::Always), ("when_run", Show::WhenRun), ("never", Show::Never)];
    let unknown = || {
        suggest::among(Problem::input(format!("`show_output` cannot be `{name}`")), name, choices.map(|(name, _)| name))
    };
    choices.iter().find(|(known, _)| *known == name).map(|(_, show)| *show).ok_or_else(unknown)
}

impl Analysing<'_> {
    /// The target's template with a command, whose words are strings or files.
    pub(super) fn action<'v>(
        &self,
        words: impl Iterator<Item = Value<'v>>,
        env: SmallMap<String, String>,
    ) -> Result<Action, Problem> {
        let word = |word: Value<'v>| match word.unpack_str().or_else(|| Some(&word.downcast_ref::<FileValue>()?.path)) {
            Some(text) if !text.contains('\0') => Ok(BString::from(text)),
            _ => Err(Problem::input(format!("{} cannot be a word of a command", word.to_repr()))
                .hint("pass strings and files")),
        };
        let mut action =
            Action { arguments: words.map(word).collect::<Result<_, _>>()?, ..self.template.borrow().clone() };
        // A rule may pass the target's own `env` again, which must not extend a variable twice.
        let own = action.environment.clone();
        action.change_variables(env.iter().filter(|(name, value)| own.get(*name) != Some(*value)));
        Ok(action)
    }

    fn declare(&self, name: &str, is_folder: bool) -> Result<FileValue, Problem> {
        if !is_plain_path(name) {
            return Err(Problem::input(format!("`{name}` cannot be an output"))
                .hint("an output is a relative path with no `..`"));
        }
        let (label, registry) = (&self.target.label, &mut *self.registry.borrow_mut());
        let root = output_folder(label);
        let path = root.join(name);
        let overlaps = |other: &&DeclaredOutput| {
            path.under(&other.file.path).or(ViewPath::new(&other.file.path).under(&path)).is_some()
        };
        if let Some(other) = self.declared.borrow().iter().find(overlaps) {
            return Err(Problem::input(format!("the output `{name}` overlaps {}", other.file.short_path))
                .hint("name each output once"));
        }
        let node = registry.graph.add(Work::Join);
        let file = registry.add(Artifact::new(path, Origin::Made(node), root), join(label.package(), name));
        self.declared.borrow_mut().push(DeclaredOutput { file: file.clone(), is_folder, is_made: false });
        Ok(file)
    }

    fn folders_among(&self, outputs: &[&FileValue]) -> Vec<ViewPath> {
        let declared = self.declared.borrow();
        let folders = declared.iter().filter(|declared| declared.is_folder).map(|declared| &declared.file);
        folders
            .filter(|folder| outputs.iter().any(|output| output.index == folder.index))
            .map(|folder| ViewPath::new(&folder.path))
            .collect()
    }

    /// A node that holds one output of an action, and hides the rest of what that action saw and wrote.
    fn lift(&self, output: &FileValue, action: NodeId, sources: Sources) -> NodeId {
        let registry = &mut *self.registry.borrow_mut();
        let (Artifact { path, root, .. }, name) = (registry.artifact(output), self.target.label.to_string());
        let lift = Work::expand(move |context, _| {
            let view = context.view_after(Some(action), sources);
            let mut gatherer = Gatherer::new(&view, root.clone());
            gatherer.add(&path)?;
            let mut layer = Layer::placing(&gatherer.finish(), &root);
            keep_order_of_times(&mut layer, &view)?;
            Ok(Expanded::Layer { name, layer })
        });
        registry.graph.add_with(lift, Dependency::OrderOnly, [action])
    }

    /// Says that `node` holds a declared output.
    pub(super) fn make(&self, output: &FileValue, node: NodeId) -> Result<(), Problem> {
        let (registry, declared) = (&mut *self.registry.borrow_mut(), &mut *self.declared.borrow_mut());
        let unmade = declared.iter_mut().find(|declared| declared.file.index == output.index && !declared.is_made);
        let (Some(unmade), Some(holder)) = (unmade, registry.artifact(output).node()) else {
            return Err(Problem::input(format!("{} cannot be an output here", output.short_path))
                .hint("an output is declared by its own target, and made by one action"));
        };
        unmade.is_made = true;
        registry.graph.depend(holder, Dependency::Input, node);
        Ok(())
    }
}
