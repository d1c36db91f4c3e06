//! The functions of `ctx.actions` that give a step for `TestInfo`.
#![allow(clippy::too_many_arguments, reason = "they are the named arguments of Starlark functions")]

use std::collections::BTreeMap;
use std::sync::Arc;

use forge_cache::Entry;
use forge_engine::{Dependency, Expanded, GraphContext, Item, Layer, NodeId, Problem, View, ViewPath, Work};
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::Value;
use starlark::values::list::UnpackList;
use starlark::values::list_or_tuple::UnpackListOrTuple as List;
use starlark::values::none::NoneOr;

use super::artifact::Origin;
use super::expanders::step;
use super::values::{FileValue, NinjaValue, StepValue};
use super::{Analysing, analysing};
use crate::loading::glob_set;
use crate::testing::coverage::CoverageCollector;
use crate::testing::{Select, Tester, ctest, each_source, gtest, pytest, script};

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    /// A GoogleTest binary if it is given `gtest_shards`, else a program whose exit status and JUnit XML decide.
    fn _test<'v>(
        #[starlark(require = named)] executable: &'v FileValue,
        #[starlark(require = named, default = List::default())] arguments: List<Value<'v>>,
        #[starlark(require = named, default = List::default())] data: List<&'v FileValue>,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        #[starlark(require = named, default = 0)] retries: u32,
        #[starlark(require = named, default = 1)] shards: u32,
        #[starlark(require = named)] gtest_shards: Option<u32>,
        #[starlark(require = named, default = "files")] select: &str,
        #[starlark(require = named, default = NoneOr::None)] group_size: NoneOr<u32>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<StepValue> {
        let analysing = analysing(eval)?;
        let (binary, location) =
            (analysing.registry.borrow().artifact(executable), analysing.target.location_of("binary"));
        let home = binary.in_place.as_ref().map(|in_place| (in_place.project, vec![in_place.node]));
        let select = analysing.select(select, group_size, home.as_ref().map(|(project, _)| *project));
        let also = Vec::from_iter(binary.node().filter(|_| home.is_none()));
        let tester = analysing.tester(CommonArguments { arguments, data, env, retries }, home, also)?;
        Ok(analysing.when_ready(tester, move |mut tester, context, node| {
            let view = tester.view(context);
            let program = view.resolve(binary.in_place.as_ref().map_or(&binary.path, |in_place| &in_place.link))?;
            let found = program.as_ref().map(|program| view.look_up(program)).transpose()?.flatten();
            let (program, interpreter) = match (program, found) {
                (Some(program), Some(Item::File { mode, .. })) if mode.is_executable() => (program, None),
                (Some(program), Some(Item::File { .. })) if program.name().ends_with(b".sh") => {
                    (program, Some("/bin/bash"))
                }
                _ => {
                    let problem = Problem::input(format!("{} has no program to run", tester.label()));
                    return Err(problem.at(&location).hint(match binary.origin {
                        Origin::Toolchain => format!("its toolchain has no program {}", binary.path),
                        _ => "a test's program is one executable file".into(),
                    }));
                }
            };
            // Some programs of a toolchain act on the name of the link that they are started by.
            let program = if let Origin::Toolchain = binary.origin { binary.path } else { program };
            let test = &mut tester.template;
            test.info.name = program.name().to_string();
            test.arguments.splice(..0, interpreter.map(Into::into).into_iter().chain([program.as_bytes().into()]));
            test.inputs.push(program);
            Ok(match gtest_shards {
                Some(shards) => gtest::run(tester, context, node, shards as usize, select),
                None => script::run(tester, context, node, shards as usize),
            })
        }))
    }

    /// Whether a `ctest` may leave the build of its targets to `_ctest`, which then builds only what its tests need.
    fn _may_build_on_demand(eval: &mut Evaluator) -> anyhow::Result<bool> {
        let analysing = analysing(eval)?;
        let options = analysing.test_options;
        // Each of these needs the whole build, or has no footprint to show what it lacks.
        let needs_all = options.coverage
            || options.partition.is_some()
            || options.run_under.is_some()
            || analysing.target.has_tag("no-sandbox");
        Ok(options.filter.is_some() && !needs_all)
    }

    /// The tests that CTest lists once the steps in `built` are done. It builds what they need of the targets in `on_demand`.
    fn _ctest<'v>(
        ninja: &NinjaValue,
        built: List<&'v StepValue>,
        #[starlark(require = named, default = List::default())] arguments: List<Value<'v>>,
        #[starlark(require = named, default = List::default())] data: List<&'v FileValue>,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        #[starlark(require = named, default = 0)] retries: u32,
        #[starlark(require = named, default = 0)] shards: u32,
        #[starlark(require = named, default = false)] batch: bool,
        #[starlark(require = named, default = List::default())] on_demand: List<String>,
        #[starlark(require = named, default = "files")] select: &str,
        #[starlark(require = named, default = NoneOr::None)] group_size: NoneOr<u32>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<StepValue> {
        let analysing = analysing(eval)?;
        let project = analysing.registry.borrow().projects[ninja.0 as usize].clone();
        let home = Some((ninja.0, built.items.iter().map(|step| step.0.into()).collect()));
        let tester = analysing.tester(CommonArguments { arguments, data, env, retries }, home, vec![project.node])?;
        let blame = |problem: Problem| problem.about(tester.label()).at(&analysing.target.location_of("args"));
        let arguments = ctest::Arguments::sort(&tester.template.arguments).map_err(blame)?;
        let settings = ctest::Settings {
            project,
            arguments,
            batches: shards as usize,
            shares_processes: batch,
            unbuilt_targets: on_demand.items,
            select: analysing.select(select, group_size, Some(ninja.0)),
        };
        Ok(analysing.when_ready(tester, move |tester, context, node| ctest::run(tester, context, node, settings)))
    }

    fn _pytest<'v>(
        sources: List<&'v FileValue>,
        #[starlark(require = named, default = List::default())] include: List<&str>,
        #[starlark(require = named, default = List::default())] exclude: List<&str>,
        #[starlark(require = named, default = List::default())] arguments: List<Value<'v>>,
        #[starlark(require = named, default = List::default())] data: List<&'v FileValue>,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        #[starlark(require = named, default = 0)] retries: u32,
        #[starlark(require = named, default = 1)] shards: u32,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<StepValue> {
        let analysing = analysing(eval)?;
        let tester =
            analysing.tester(CommonArguments { arguments, data, env, retries }, None, analysing.nodes_of(&sources))?;
        let files = pytest::Files {
            sources: paths_of(&sources),
            include: if include.items.is_empty() { None } else { Some(glob_set(include.items)?) },
            exclude: glob_set(exclude.items)?,
        };
        Ok(analysing.when_ready(tester, move |tester, context, node| {
            pytest::run(tester, context, node, files, shards as usize)
        }))
    }

    /// Runs `command` for each file, which is its `$<`. With `ninja` it also has `$(FLAGS)`.
    fn _test_each<'v>(
        command: &str,
        sources: List<&'v FileValue>,
        ninja: NoneOr<&NinjaValue>,
        #[starlark(require = named, default = SmallMap::new())] locations: SmallMap<String, UnpackList<String>>,
        #[starlark(require = named, default = List::default())] data: List<&'v FileValue>,
        #[starlark(require = named, default = SmallMap::new())] env: SmallMap<String, String>,
        #[starlark(require = named, default = 0)] retries: u32,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<StepValue> {
        let analysing = analysing(eval)?;
        let project = ninja.into_option().map(|ninja| analysing.registry.borrow().projects[ninja.0 as usize].clone());
        let mut also = analysing.nodes_of(&sources);
        also.extend(project.as_ref().map(|project| project.node));
        let tester =
            analysing.tester(CommonArguments { arguments: List::default(), data, env, retries }, None, also)?;
        let (expander, text) = (analysing.expander(locations, true)?, command.to_owned());
        let has_flags = project.is_some();
        let command = Box::new(move |file: &ViewPath, flags: &[String]| {
            let mut expander = expander.clone();
            expander.variables.insert("<".into(), vec![file.to_string()]);
            expander.variables.extend(has_flags.then(|| ("FLAGS".into(), flags.to_vec())));
            expander.expand(&text)
        });
        // A mistake in the command shows now, with its location.
        command(&ViewPath::sources(), &[])?;
        let check = each_source::Check { files: paths_of(&sources), project, command };
        Ok(analysing.when_ready(tester, move |tester, context, node| each_source::run(tester, context, node, &check)))
    }
}

fn paths_of(files: &List<&FileValue>) -> Vec<ViewPath> {
    files.items.iter().map(|file| ViewPath::new(&file.path)).collect()
}

/// What tests of every kind take.
struct CommonArguments<'v> {
    arguments: List<Value<'v>>,
    data: List<&'v FileValue>,
    env: SmallMap<String, String>,
    retries: u32,
}

impl Analysing<'_> {
    /// `None` unless the test selects by functions. Its `project` then gets the flags for that.
    fn select(&self, select: &str, group_size: NoneOr<u32>, project: Option<u32>) -> Option<Select> {
        if select != "functions" || self.test_options.coverage {
            return None;
        }
        if let Some(project) = project {
            self.registry.borrow().projects[project as usize].has_link_maps.set(true);
        }
        let group_size = group_size.into_option().map(|size| size.max(1) as usize);
        // A debugger needs the breakpoints for itself.
        self.test_options.run_under.is_none().then_some(Select { group_size })
    }

    fn nodes_of(&self, files: &List<&FileValue>) -> Vec<NodeId> {
        files.items.iter().filter_map(|file| self.registry.borrow().artifact(file).node()).collect()
    }

    /// `home` is the project in whose build folder the test runs, with the nodes that build it there.
    fn tester(
        &self,
        common: CommonArguments<'_>,
        home: Option<(u32, Vec<NodeId>)>,
        mut nodes: Vec<NodeId>,
    ) -> Result<Tester, Problem> {
        let mut template = self.action(common.arguments.items.into_iter(), SmallMap::new())?;
        // A test rule passes the target's own `env` again, expanded, so that must replace and not extend.
        Arc::make_mut(&mut template.environment).extend(common.env);
        let own_timeout = template.timeout;
        Tester::prepare(&mut template, self.test_options);
        let registry = &mut *self.registry.borrow_mut();
        let (own, mut layer) = (home.as_ref().map(|(project, _)| *project), Layer::default());
        if let Some(own) = own {
            let project = &registry.projects[own as usize];
            template.change_variables(&project.run_variables);
            template.sees_git = project.sees_git();
        }
        let mut builds = BTreeMap::from_iter(home);
        for (file, artifact) in common.data.items.iter().map(|file| (file, registry.artifact(file))) {
            nodes.extend(artifact.node());
            artifact
                .in_place
                .iter()
                .for_each(|in_place| builds.entry(in_place.project).or_default().push(in_place.node));
            // As in Bazel's runfiles, a generated file also seems to lie in its package.
            if artifact.path.under(&artifact.root).is_some_and(|rest| !rest.is_empty()) && !file.is_source {
                layer.insert(&ViewPath::sources().join(&file.short_path), Entry::Link(file.path.as_str().into()));
            }
        }
        nodes.extend(own.into_iter().flat_map(|own| &builds[&own]).chain(&template.toolchain.node));
        let name = template.info.target.clone();
        let ready =
            registry.graph.add_with(Work::expand(|_, _| Ok(Expanded::Layer { name, layer })), Dependency::Input, nodes);
        builds.retain(|_, _| self.test_options.coverage);
        builds.values().flatten().for_each(|built| registry.graph.depend(ready, Dependency::OrderOnly, *built));
        let builds = builds.into_iter().map(|(project, built)| (registry.projects[project as usize].clone(), built));
        let coverage = CoverageCollector { builds: builds.collect(), reports: registry.coverage.clone() };
        let identity = Tester::identity_of(&template);
        Ok(Tester {
            template,
            ready,
            retries: common.retries,
            options: self.test_options.clone(),
            coverage,
            identity,
            own_timeout,
            is_unconfined: self.target.has_tag("no-sandbox"),
            may_repeat_cases: false,
        })
    }

    fn when_ready(
        &self,
        tester: Tester,
        run: impl FnOnce(Tester, &mut GraphContext<'_>, NodeId) -> Result<Expanded, Problem> + 'static,
    ) -> StepValue {
        let ready = tester.ready;
        let run = Work::expand(move |context, node| run(tester, context, node));
        step(self.registry.borrow_mut().graph.add_with(run, Dependency::OrderOnly, [ready]))
    }
}
