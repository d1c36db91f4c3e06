//! Runs the rule of each needed target, dependencies first.
#![allow(unsafe_code, reason = "deriving `ProvidesStaticType` writes an unsafe impl")]

mod actions;
mod artifact;
mod command;
mod dockerfile;
mod downloads;
mod expand;
mod expanders;
mod folder_name;
mod images;
mod installs;
mod mounts;
mod packaging;
mod relocation;
mod sccache;
mod sources;
mod template;
mod test_actions;
mod toolchains;
mod values;

use std::cell::RefCell;
use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::{Arc, LazyLock};

use bstr::ByteSlice;
use forge_engine::{Action, FutureToolchain, Graph, NodeId, Problem, ViewPath, World};
use forge_gpu::Gpus;
use starlark::any::ProvidesStaticType;
use starlark::environment::{FrozenModule, GlobalsBuilder, Module};
use starlark::eval::Evaluator;
use starlark::values::dict::AllocDict;
use starlark::values::list::{AllocList, ListRef};
use starlark::values::none::NoneOr;
use starlark::values::{FrozenValue, Heap, Value, ValueLike};

pub(crate) use self::artifact::{Artifact, InPlace, gather};
use self::artifact::{Origin, output_folder};
pub(crate) use self::command::Command;
pub use self::installs::Install;
use self::mounts::Mounts;
use self::values::{FileValue, LabelValue, StepValue, TargetValue, ToolchainValue};
use crate::evaluation::{evaluator, watched};
use crate::fetch::Fetcher;
use crate::loading::{AttributeValue, Loader, Package, Prelude, Reference, Target, field};
use crate::ninja::Project;
use crate::starlark_error::explain;
use crate::testing::coverage::Reports;
use crate::{Label, Request, TestOptions, suggest};

const LONGEST_CHAIN: usize = 5000;

fn register(builder: &mut GlobalsBuilder) {
    actions::register(builder);
    command::register(builder);
    dockerfile::register(builder);
    downloads::register(builder);
    images::register(builder);
    installs::register(builder);
    expanders::register(builder);
    folder_name::register(builder);
    packaging::register(builder);
    expand::register(builder);
    sources::register(builder);
    test_actions::register(builder);
    toolchains::register(builder);
}

/// What the handles in Starlark stand for.
#[derive(Default)]
pub(crate) struct Registry {
    pub graph: Graph,
    /// The node that pins each external source, by its target.
    pub pins: Vec<(Label, NodeId)>,
    pub coverage: Reports,
    pub installs: HashMap<Label, Install>,
    commands: Vec<Command>,
    artifacts: Vec<Artifact>,
    pub projects: Vec<Rc<Project>>,
    toolchains: Vec<FutureToolchain>,
}

impl Registry {
    fn add(&mut self, artifact: Artifact, short_path: String) -> FileValue {
        let (index, is_source) = (self.artifacts.len() as u32, artifact.node().is_none());
        let file = FileValue { index, path: artifact.path.to_string(), short_path, is_source };
        self.artifacts.push(artifact);
        file
    }

    fn artifact(&self, file: &FileValue) -> Artifact {
        self.artifacts[file.index as usize].clone()
    }

    fn add_toolchain(&mut self, toolchain: FutureToolchain) -> ToolchainValue {
        self.toolchains.push(toolchain);
        ToolchainValue(self.toolchains.len() as u32 - 1)
    }

    fn toolchain(&self, handle: NoneOr<&ToolchainValue>) -> FutureToolchain {
        handle.into_option().map(|handle| self.toolchains[handle.0 as usize].clone()).unwrap_or_default()
    }
}

/// What the functions of `ctx` work on.
#[derive(ProvidesStaticType)]
struct Analysing<'a> {
    target: &'a Target,
    package: Option<Rc<Package>>,
    /// What each action of the target starts from.
    template: RefCell<Action>,
    mounts: Mounts,
    registry: &'a RefCell<Registry>,
    fetcher: &'a Arc<Fetcher>,
    world: &'a Arc<World>,
    test_options: &'a Arc<TestOptions>,
    /// If the target has `stamp`.
    commit: Option<String>,
    declared: RefCell<Vec<DeclaredOutput>>,
}

struct DeclaredOutput {
    file: FileValue,
    is_folder: bool,
    is_made: bool,
}

fn analysing<'a, 'e>(eval: &Evaluator<'_, 'a, 'e>) -> Result<&'a Analysing<'e>, Problem> {
    eval.extra
        .and_then(|extra| extra.downcast_ref())
        .ok_or_else(|| Problem::input("only a rule's implementation can call this"))
}

/// What a label stands for.
pub(crate) struct Analysed {
    pub files: Vec<Artifact>,
    pub executable: Option<Artifact>,
    /// The one that it is, or else the one that it runs in.
    pub toolchain: FutureToolchain,
    /// Each test's label, and the node that runs it.
    pub tests: Vec<(String, NodeId)>,
    pub command: Option<Command>,
    providers: FrozenValue,
    declared: Vec<FileValue>,
    /// Owns `providers`.
    _module: FrozenModule,
}

pub(crate) struct Analyser<'a> {
    pub registry: RefCell<Registry>,
    pub fetcher: Arc<Fetcher>,
    loader: &'a Loader,
    gpus: Arc<Gpus>,
    test_options: Arc<TestOptions>,
    find_commit: fn(&Path) -> Option<String>,
    /// By label, and whether the source of that name is meant.
    done: HashMap<(Label, bool), Rc<Analysed>>,
    chain: Vec<Label>,
}

impl<'a> Analyser<'a> {
    pub fn new(loader: &'a Loader, request: &Request) -> Self {
        let fetcher = Arc::new(Fetcher::new(&loader.world, &request.fetch, &request.parameters));
        let gpus = Gpus::new(&request.gpu);
        loader.world.use_devices(crate::gpu::any_card(&gpus));
        Self {
            registry: RefCell::default(),
            loader,
            fetcher,
            gpus,
            test_options: Arc::new(request.tests.clone()),
            find_commit: request.find_commit,
            done: HashMap::new(),
            chain: Vec::new(),
        }
    }

    pub fn analyse(&mut self, label: &Label, is_source: bool) -> Result<Rc<Analysed>, Problem> {
        if let Some(analysed) = self.done.get(&(label.clone(), is_source)) {
            return Ok(analysed.clone());
        }
        let package = if is_source { None } else { self.loader.package(label.package())? };
        let analysed = match package
            .as_ref()
            .map(|package| (package.targets.get(label.name()), package.outputs.get(label.name())))
        {
            Some((Some(target), _)) => self.target(target)?,
            Some((None, Some(owner))) => self.output(label, owner)?,
            _ => self.source(label, package.as_deref())?,
        };
        Ok(self.done.entry((label.clone(), is_source)).or_insert(Rc::new(analysed)).clone())
    }

    fn target(&mut self, target: &Target) -> Result<Analysed, Problem> {
        self.analyse_dependencies(target)?;
        let files_of =
            |Reference { label, is_source }: &Reference| self.done[&(label.clone(), *is_source)].files.clone();
        let commit = target.is_stamped().then(|| self.commit_for(target)).transpose()?;
        let context = Analysing {
            target,
            package: self.loader.package(target.label.package())?,
            template: RefCell::new(template::of(target, &self.gpus, commit.as_deref())?),
            commit,
            mounts: Mounts::of(target, files_of)?,
            registry: &self.registry,
            fetcher: &self.fetcher,
            world: &self.loader.world,
            test_options: &self.test_options,
            declared: RefCell::default(),
        };
        let about = |problem: Problem| problem.about(&target.label).at(&target.location());
        let analyse = || {
            self.call(target.analyse, Some(&context), |heap| {
                let values =
                    target.attributes.iter().map(|(name, value)| (name.as_str(), self.to_starlark(value, heap)));
                vec![heap.alloc(LabelValue::from(&target.label)), heap.alloc(AllocDict(values))]
            })
        };
        let analysed = watched(&format!("the rule of {}", target.label), analyse);
        let mut analysed = analysed.map_err(about)?;
        for DeclaredOutput { file, is_made, .. } in context.declared.into_inner() {
            if !is_made {
                return Err(about(
                    Problem::input(format!("no action makes {}", file.short_path))
                        .hint("list it in the `outputs` of one"),
                ));
            }
            analysed.declared.push(file);
        }
        Ok(analysed)
    }

    fn commit_for(&self, target: &Target) -> Result<String, Problem> {
        // No snapshot sees what Git does.
        self.loader.world.forbid_replay();
        (self.find_commit)(self.loader.world.workspace.root.as_path()).ok_or_else(|| {
            let problem = Problem::input(format!("{} needs the commit, and the workspace has none", target.label));
            problem.at(&target.location_of("stamp")).hint("build in a Git checkout, or set GIT_COMMIT")
        })
    }

    fn analyse_dependencies(&mut self, target: &Target) -> Result<(), Problem> {
        if let Some(start) = self.chain.iter().position(|label| *label == target.label) {
            let cycle: Vec<_> = self.chain[start..].iter().chain([&target.label]).map(Label::to_string).collect();
            return Err(Problem::input(format!("targets form a cycle: {}", cycle.join(" → ")))
                .hint("remove one of these dependencies"));
        }
        if self.chain.len() == LONGEST_CHAIN {
            return Err(Problem::input(format!("targets depend on each other more than {LONGEST_CHAIN} deep")));
        }
        self.chain.push(target.label.clone());
        for (name, value) in &target.attributes {
            let in_dict = if let AttributeValue::Dict(entries) = value { entries.as_slice() } else { &[] };
            for item in value.items().iter().chain(in_dict.iter().map(|(_, item)| item)) {
                if let AttributeValue::Label(Reference { label, is_source }) = item {
                    self.analyse(label, *is_source).map_err(|problem| problem.at(&target.location_of(name)))?;
                }
            }
        }
        self.chain.pop();
        Ok(())
    }

    fn output(&mut self, label: &Label, owner: &str) -> Result<Analysed, Problem> {
        if owner.is_empty() {
            return Err(
                Problem::input(format!("several targets make {label}")).hint("name the target instead of its file")
            );
        }
        let owner = Label::parse(&format!(":{owner}"), label.package())?;
        let path = output_folder(&owner).join(label.name()).to_string();
        let file = self.analyse(&owner, false)?.declared.iter().find(|file| file.path == path).cloned();
        self.one_file(file.ok_or_else(|| Problem::input(format!("{owner} does not make {label}")))?)
    }

    fn source(&mut self, label: &Label, package: Option<&Package>) -> Result<Analysed, Problem> {
        let (disk, workspace) = (self.loader.world.disk(), &self.loader.world.workspace);
        let (path, real) = (ViewPath::sources().join(label.path()), workspace.root.join(label.path()));
        let Some(short_path) = path.under(ViewPath::sources()).filter(|_| !workspace.excludes(&real)) else {
            return Err(Problem::input(format!("{label} is outside the workspace, or excluded from it"))
                .hint("a build sees only the workspace and its toolchain"));
        };
        let Some(seen) = disk.resolve(&real)? else {
            let Some(package) = package else { return Err(self.loader.no_such_package(label.package())) };
            let folder = disk.resolve(&real.join(".."))?.filter(|folder| folder.signature.is_folder());
            let start = label.name().trim_end_matches(|character| character != '/');
            let beside = folder.as_ref().map(|folder| disk.list(folder)).transpose()?.unwrap_or_default();
            // Files are offered only for what looks like one.
            let beside = beside.iter().filter(|_| label.name().contains(['.', '/']) || !self.chain.is_empty());
            let files: Vec<_> = beside.map(|(name, _)| format!("{start}{}", name.to_str_lossy())).collect();
            let known = package.targets.keys().chain(package.outputs.keys()).chain(&files).map(String::as_str);
            let what = if label.name().contains(['.', '/']) { "file or target" } else { "target" };
            let problem = Problem::input(format!("no {what} `{}` in //{}", label.name(), label.package()));
            return Err(suggest::among(problem, label.name(), known));
        };
        let artifact =
            Artifact::new(path.clone(), Origin::Source(seen.path.clone()), ViewPath::sources().join(label.package()));
        let file = self.registry.borrow_mut().add(artifact, short_path.to_string());
        self.one_file(file)
    }

    fn one_file(&self, file: FileValue) -> Result<Analysed, Problem> {
        self.call(self.loader.describe_file(), None, |heap| vec![heap.alloc(file)])
    }

    /// `function` gives a struct as `analyse` in the prelude does.
    fn call(
        &self,
        function: FrozenValue,
        context: Option<&Analysing<'_>>,
        arguments: impl for<'v> FnOnce(Heap<'v>) -> Vec<Value<'v>>,
    ) -> Result<Analysed, Problem> {
        let module = Module::with_temp_heap(|module| {
            let mut evaluator = evaluator(&module)?;
            evaluator.extra = context.map(|context| context as _);
            let result = evaluator.eval_function(function.to_value(), &arguments(module.heap()), &[]);
            module.set("result", result.map_err(|error| explain(&error))?);
            drop(evaluator);
            module.freeze().map_err(|error| explain(&error.into()))
        })?;
        let malformed = || {
            Problem::input("its providers are malformed").hint("`DefaultInfo` holds files, and `TestInfo` holds steps")
        };
        self.read_result(module).ok_or_else(malformed)
    }

    fn read_result(&self, module: FrozenModule) -> Option<Analysed> {
        let (result, registry) = (module.get("result").ok()?, self.registry.borrow());
        let list = |name| Some(ListRef::from_value(field(result.value(), name)?)?.iter());
        let artifact = |file: Value<'_>| Some(registry.artifact(file.downcast_ref()?));
        let test = |test| {
            let node = NodeId::from(field(test, "step")?.downcast_ref::<StepValue>()?.0);
            Some((field(test, "label")?.to_str(), node))
        };
        let executable = field(result.value(), "executable").filter(|file| !file.is_none());
        Some(Analysed {
            files: list("files")?.map(artifact).collect::<Option<_>>()?,
            executable: if let Some(file) = executable { Some(artifact(file)?) } else { None },
            toolchain: registry.toolchain(NoneOr::from_option(field(result.value(), "toolchain")?.downcast_ref())),
            tests: list("tests")?.map(test).collect::<Option<_>>()?,
            command: field(result.value(), "command")?
                .unpack_i32()
                .and_then(|it| registry.commands.get(it as usize).cloned()),
            providers: field(result.value(), "providers")?.unpack_frozen()?,
            declared: Vec::new(),
            _module: module,
        })
    }

    fn to_starlark<'v>(&self, value: &AttributeValue, heap: Heap<'v>) -> Value<'v> {
        match value {
            AttributeValue::None | AttributeValue::EveryTest => Value::new_none(),
            AttributeValue::Bool(flag) => Value::new_bool(*flag),
            AttributeValue::Number(number) => heap.alloc(*number),
            AttributeValue::Fraction(number) => heap.alloc(*number),
            AttributeValue::Text(text) | AttributeValue::Output(text) => heap.alloc(text),
            AttributeValue::Label(Reference { label, is_source }) => heap.alloc(TargetValue {
                label: label.into(),
                providers: self.done[&(label.clone(), *is_source)].providers,
            }),
            AttributeValue::List(items) => heap.alloc(AllocList(items.iter().map(|item| self.to_starlark(item, heap)))),
            AttributeValue::Dict(entries) => {
                heap.alloc(AllocDict(entries.iter().map(|(key, item)| (key.as_str(), self.to_starlark(item, heap)))))
            }
        }
    }
}

static PRELUDE: LazyLock<Prelude> = LazyLock::new(|| Prelude::new(register));

/// Does the part of loading that nearly every workspace needs, and that needs no workspace.
pub fn get_ready_to_load() -> Result<(), Problem> {
    PRELUDE.get_ready_for("cmake_project")
}

pub(crate) fn new_loader(world: &Arc<World>, request: &Request) -> Loader {
    let mut loader = Loader::new(world.clone(), request.parameters.clone(), &PRELUDE);
    loader.drafts = request.drafts.clone();
    loader
}
