//! `ctx.actions.command`: a side effect, which is no action and runs outside the sandbox.

use std::collections::BTreeMap;

use forge_engine::{Gatherer, GraphContext, NodeId, Problem, Push, RealPath, Script, SideEffect, ViewPath};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::list::UnpackList;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;

use super::artifact::{Artifact, Origin, gather_fetched};
use super::expand::Expander;
use super::values::{FileValue, StepValue};
use super::{Analysing, analysing};

#[derive(Clone)]
pub(crate) struct Command {
    /// A script and its variables are yet to be expanded, and a push has yet to get its image.
    pub effect: SideEffect,
    expander: Expander,
    files: Vec<Artifact>,
    /// What must be built first.
    pub needs: Vec<NodeId>,
    /// What must pass first, by label.
    pub tests: Vec<(String, NodeId)>,
}

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// Gives a handle. `files` must be the target's outputs, unless they are sources.
    fn _command<'v>(
        script: String,
        #[starlark(require = named)] files: List<&'v FileValue>,
        #[starlark(require = named)] locations: SmallMap<String, UnpackList<String>>,
        #[starlark(require = named)] needs: List<&'v FileValue>,
        #[starlark(require = named)] tests: SmallMap<String, &'v StepValue>,
        #[starlark(require = named)] secrets: List<String>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<u32> {
        let context = analysing(eval)?;
        let template = context.template.borrow();
        let script = Script {
            script,
            environment: (*template.environment).clone(),
            secrets: secrets.items,
            timeout: template.timeout,
        };
        Ok(context.add_command(SideEffect::Script(script), &files.items, locations, &needs.items, tests)?)
    }
}

impl Analysing<'_> {
    /// Gives the command's handle.
    pub(super) fn add_command(
        &self,
        effect: SideEffect,
        files: &[&FileValue],
        locations: SmallMap<String, UnpackList<String>>,
        needs: &[&FileValue],
        tests: SmallMap<String, &StepValue>,
    ) -> Result<u32, Problem> {
        let registry = &mut *self.registry.borrow_mut();
        let command = Command {
            effect,
            expander: self.expander(locations, true)?,
            files: files.iter().map(|file| registry.artifact(file)).collect(),
            needs: needs.iter().filter_map(|file| registry.artifact(file).node()).collect(),
            tests: tests.into_iter().map(|(label, step)| (label, step.0.into())).collect(),
        };
        // A mistake shows now, with its location.
        if let SideEffect::Script(script) = &command.effect {
            command.expanded(script, &BTreeMap::new())?;
        }
        registry.commands.push(command);
        Ok(registry.commands.len() as u32 - 1)
    }
}

impl Command {
    /// With each file's path on this machine. `folder` is the target's in `forge-out`.
    pub fn ready_to_run(&self, context: &GraphContext<'_>, folder: &RealPath) -> Result<SideEffect, Problem> {
        let script = match &self.effect {
            SideEffect::Script(script) => script,
            SideEffect::Push(push) => {
                return Ok(SideEffect::Push(Push { layout: gather_fetched(&self.files, context)?, ..push.clone() }));
            }
        };
        let mut real = BTreeMap::new();
        for artifact in &self.files {
            let view = artifact.view(context);
            let published = |path: ViewPath| folder.join(Gatherer::new(&view, artifact.root.clone()).place_of(&path));
            let path = match &artifact.origin {
                Origin::Source(path) => path.clone(),
                _ => published(view.resolve(&artifact.path)?.unwrap_or_else(|| artifact.path.clone())),
            };
            real.insert(artifact.path.to_string(), path.to_string());
        }
        self.expanded(script, &real).map(SideEffect::Script)
    }

    fn expanded(&self, script: &Script, real: &BTreeMap<String, String>) -> Result<Script, Problem> {
        let (mut expander, mut effect) = (self.expander.clone(), script.clone());
        for path in expander.locations.values_mut().flatten() {
            real.get(path).into_iter().for_each(|real| path.clone_from(real));
        }
        effect.script = expander.expand(&effect.script)?;
        expander.shell = false;
        effect.environment.values_mut().try_for_each(|value| expander.expand(value).map(|it| *value = it))?;
        Ok(effect)
    }
}
