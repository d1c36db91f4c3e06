//! Finds the CMake projects behind the selected targets, and what is asked of each.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;

use forge_engine::{Action, Dependency, Graph, Info, NodeId, Problem, Show, Work, World};

use super::{ComparedInstall, ComparedProject, ComparedTest, ComparisonPlan, STAGE, Setting, attributes};
use crate::analysis::{self, Analyser};
use crate::label::Selection;
use crate::label::covers;
use crate::loading::{AttributeValue, Loader, Reference, Target};
use crate::ninja::{Project, build_edges};
use crate::plan::{is_subtracted, select};
use crate::{Configured, Label, Request, TOOL_CONVENTIONS};

const CMAKE_RULES: [&str; 4] = ["cmake_project", "cmake_target", "cmake_install", "ctest"];
const INSTALL: &str = r#"exec "$(sed -n s/^CMAKE_COMMAND:INTERNAL=//p CMakeCache.txt)" --install ."#;

struct Selector<'a> {
    loader: &'a Loader,
    request: &'a Request,
    analyser: Analyser<'a>,
    /// By label.
    projects: BTreeMap<String, ComparedProject>,
    visited: BTreeSet<Label>,
    /// The selected tests whose verdicts are compared.
    tests: BTreeMap<String, NodeId>,
}

pub(super) fn plan(world: &Arc<World>, request: &Request, with_tests: bool) -> Result<ComparisonPlan, Problem> {
    let loader = analysis::new_loader(world, request);
    let mut analyser = Analyser::new(&loader, request);
    let (targets, tests) = select(&loader, &mut analyser, request)?;
    let tests = tests.into_iter().filter(|_| with_tests).map(|test| (test.label, test.node)).collect();
    let mut selector =
        Selector { loader: &loader, request, analyser, projects: BTreeMap::new(), visited: BTreeSet::new(), tests };

    let mut left_out = Vec::new();
    for requested in &targets {
        let Some(target) = selector.target(&requested.label)? else { continue };
        selector.visit(&target)?;
        let rule = selector.rule_of(&target);
        if CMAKE_RULES.contains(&rule.as_str()) || target.is_a_suite() {
            continue;
        }
        if request.patterns.iter().any(|pattern| pattern.selects == Selection::One(target.label.clone())) {
            return Err(Problem::input(format!("{} cannot be compared: plain CMake has no `{rule}`", target.label))
                .hint("name a `cmake_project`, `cmake_target`, `cmake_install` or `ctest`"));
        }
        // A source or a toolchain is only an input of other targets.
        if target.attributes.contains_key("_default_toolchain") {
            left_out.push(format!("{} ({rule})", target.label));
        }
    }
    selector.visit_manual_installs()?;

    let Selector { analyser, mut projects, .. } = selector;
    let mut registry = analyser.registry.into_inner();
    let mut ordered = Vec::new();
    for project in &registry.projects {
        let Some(mut compared) = projects.remove(project.label()) else {
            return Err(Problem::input(format!("{} cannot be compared: it is no `cmake_project`", project.label()))
                .hint("leave out the targets that need it"));
        };
        // With those flags, no object would have the bytes of the plain build's.
        if project.has_link_maps.replace(false) {
            left_out.push(format!("the flags that `select = \"functions\"` adds to {}", project.label()));
        }
        if compared.targets.iter().any(|(name, _)| name == "all") {
            compared.staged = Some(staged_install(&mut registry.graph, project, compared.built));
        }
        ordered.push(compared);
    }
    Ok(ComparisonPlan { graph: registry.graph, projects: ordered, left_out })
}

impl Selector<'_> {
    fn target(&self, label: &Label) -> Result<Option<Rc<Target>>, Problem> {
        let Some(package) = self.loader.package(label.package())? else { return Ok(None) };
        let name = package.outputs.get(label.name()).map_or(label.name(), String::as_str);
        Ok(package.targets.get(label.name()).or_else(|| package.targets.get(name)).cloned())
    }

    fn rule_of(&self, target: &Target) -> String {
        target.rule.map_or_else(|| "rule".to_owned(), |rule| self.loader.name_of(rule.to_value()))
    }

    /// Notes what `target` asks of a project, and does the same for all that it depends on.
    fn visit(&mut self, target: &Target) -> Result<(), Problem> {
        if !self.visited.insert(target.label.clone()) {
            return Ok(());
        }
        self.analyser.analyse(&target.label, false)?;
        self.visit_dependencies(target)?;
        match self.rule_of(target).as_str() {
            "cmake_project" => self.add_target(target, "all"),
            "cmake_target" => {
                let name = attributes::text(target, "target").unwrap_or_else(|| target.label.name().to_owned());
                self.add_target(target, &name)
            }
            "cmake_install" => self.add_install(target),
            "ctest" => self.add_test(target),
            _ => Ok(()),
        }
    }

    fn visit_dependencies(&mut self, target: &Target) -> Result<(), Problem> {
        for attribute in target.attributes.keys() {
            for reference in references(target, attribute) {
                if reference.is_source {
                    continue;
                }
                let Some(dependency) = self.target(&reference.label)? else { continue };
                // A target that names its `project` needs that configured, and not all of it built.
                if attribute == "project" && self.rule_of(&dependency) == "cmake_project" {
                    self.project(&dependency)?;
                } else {
                    self.visit(&dependency)?;
                }
            }
        }
        Ok(())
    }

    /// `forge init` tags its `cmake_install` as `manual`, and a wildcard should still compare what that gives.
    fn visit_manual_installs(&mut self) -> Result<(), Problem> {
        let patterns = &self.request.patterns;
        let packages = BTreeSet::from_iter(self.visited.iter().map(|label| label.package().to_owned()));
        for package in packages {
            let Some(package) = self.loader.package(&package)? else { continue };
            for target in package.targets.values() {
                let is_covered = patterns.iter().any(|pattern| covers(&pattern.selects, &target.label))
                    && !is_subtracted(&target.label, patterns);
                let is_of_a_built_project =
                    references(target, "project").iter().any(|project| self.visited.contains(&project.label));
                if is_covered && is_of_a_built_project && self.rule_of(target) == "cmake_install" {
                    self.visit(target)?;
                }
            }
        }
        Ok(())
    }

    /// The entry of a `cmake_project`, or of the project that another target names.
    fn project(&mut self, target: &Target) -> Result<&mut ComparedProject, Problem> {
        if let Some(reference) = references(target, "project").first()
            && let Some(project) = self.target(&reference.label)?
        {
            return self.project(&project);
        }
        let label = target.label.to_string();
        if !self.projects.contains_key(&label) {
            let described = self.describe(target)?;
            self.projects.insert(label.clone(), described);
            self.visit_dependencies(target)?;
        }
        Ok(self.projects.get_mut(&label).expect("it was inserted above"))
    }

    fn describe(&mut self, target: &Target) -> Result<ComparedProject, Problem> {
        let label = target.label.to_string();
        let project = self.analyser.registry.borrow().projects.iter().find(|project| project.label() == label).cloned();
        let Some(project) = project.filter(|_| self.rule_of(target) == "cmake_project") else {
            return Err(Problem::input(format!("{label} cannot be compared: it is no `cmake_project`"))
                .hint("leave out the targets that need it"));
        };
        let mut inputs = Vec::new();
        for attribute in ["src", "fetch", "data"] {
            for reference in references(target, attribute) {
                inputs.extend(self.analyser.analyse(&reference.label, reference.is_source)?.files.clone());
            }
        }
        let mut fetched = Vec::new();
        for (name, value) in target.entries("fetch") {
            if let AttributeValue::Label(reference) = value
                && let Some(folder) = self.analyser.analyse(&reference.label, reference.is_source)?.files.first()
            {
                fetched.push((name.clone(), folder.path.to_string()));
            }
        }
        let built = self.analyser.registry.borrow_mut().graph.add_with(Work::Join, Dependency::Input, [project.node]);
        Ok(ComparedProject {
            source_folder: project.source_folder.clone(),
            configured: Configured(project),
            definitions: attributes::definitions(target, &fetched, self.commit_of(target).as_deref()),
            setting: self.setting(target)?,
            has_deps: !references(target, "deps").is_empty(),
            hides_git: matches!(target.attributes.get("git"), Some(AttributeValue::Bool(false))),
            targets: Vec::new(),
            installs: Vec::new(),
            tests: Vec::new(),
            built,
            staged: None,
            inputs,
        })
    }

    fn commit_of(&self, target: &Target) -> Option<String> {
        if !target.has_flag("stamp") {
            return None;
        }
        (self.request.find_commit)(self.loader.world.workspace.root.as_path())
    }

    /// A target has its project's variables and then its own, as one shell would.
    fn setting(&mut self, target: &Target) -> Result<Setting, Problem> {
        if !target.entries("mounts").is_empty() {
            return Err(Problem::input(format!("{} cannot be compared: a plain build has no `mounts`", target.label))
                .at(&target.location_of("mounts"))
                .hint("leave out the targets that need it"));
        }
        let mut variables = Vec::new();
        if !references(target, "project").is_empty() {
            variables.clone_from(&self.project(target)?.setting.variables);
        }
        variables.extend(attributes::variables(target, self.commit_of(target).as_deref())?);
        Ok(Setting { toolchain: self.analyser.analyse(&target.label, false)?.toolchain.clone(), variables })
    }

    /// Adds the Ninja target `name`, which a `cmake_project` or a `cmake_target` builds.
    fn add_target(&mut self, target: &Target, name: &str) -> Result<(), Problem> {
        let setting = self.setting(target)?;
        let analysed = self.analyser.analyse(&target.label, false)?;
        let project = self.project(target)?;
        project.targets.push((name.to_owned(), setting));
        let built = project.built;
        for in_place in analysed.files.iter().filter_map(|file| file.in_place.as_ref()) {
            self.analyser.registry.borrow_mut().graph.depend(built, Dependency::Input, in_place.node);
        }
        Ok(())
    }

    /// Adds the Ninja target `name`, which `target` needs built as the project would build it.
    fn add_prerequisite(&mut self, target: &Target, name: &str) -> Result<(), Problem> {
        let project = self.project(target)?;
        if project.targets.iter().any(|(known, _)| known == name) {
            return Ok(());
        }
        project.targets.push((name.to_owned(), project.setting.clone()));
        let built = project.built;
        let ninja = project.configured.0.clone();
        let graph = &mut self.analyser.registry.borrow_mut().graph;
        let edges = build_edges(graph, &ninja, name.to_owned(), None, target.location());
        graph.depend(built, Dependency::Input, edges);
        Ok(())
    }

    fn add_install(&mut self, target: &Target) -> Result<(), Problem> {
        self.add_prerequisite(target, "all")?;
        let install = ComparedInstall {
            folder: target.label.path(),
            prefix: attributes::text(target, "prefix"),
            setting: self.setting(target)?,
            files: self.analyser.analyse(&target.label, false)?.files.clone(),
        };
        self.project(target)?.installs.push(install);
        Ok(())
    }

    fn add_test(&mut self, target: &Target) -> Result<(), Problem> {
        let mut names = Vec::from_iter(target.texts("targets"));
        if names.is_empty() {
            names.push("all");
        }
        for name in names {
            self.add_prerequisite(target, name)?;
        }
        let label = target.label.to_string();
        let Some(&node) = self.tests.get(&label) else { return Ok(()) };
        let arguments = attributes::ctest_arguments(target, self.commit_of(target).as_deref())?;
        let test = ComparedTest { label, arguments, setting: self.setting(target)?, node };
        self.project(target)?.tests.push(test);
        Ok(())
    }
}

/// The labels in an attribute, whatever its shape.
fn references<'a>(target: &'a Target, attribute: &str) -> Vec<&'a Reference> {
    let items = target.attributes.get(attribute).into_iter().flat_map(AttributeValue::items);
    let mut references = Vec::new();
    for value in items.chain(target.entries(attribute).iter().map(|(_, value)| value)) {
        if let AttributeValue::Label(reference) = value {
            references.push(reference);
        }
    }
    references
}

/// Adds an action that installs the project under [`STAGE`], where each file has its whole path.
fn staged_install(graph: &mut Graph, project: &Project, built: NodeId) -> NodeId {
    let info = Info { target: project.label().to_owned(), kind: "install".into(), name: "for the comparison".into() };
    let mut action = Action::new(info, vec!["/bin/sh".into(), "-c".into(), INSTALL.into()]);
    action.conventions = &TOOL_CONVENTIONS;
    action.show = Show::Never;
    project.apply_toolchain(&mut action);
    Arc::make_mut(&mut action.environment).insert("DESTDIR".into(), STAGE.into());
    graph.add_with(Work::Run(Arc::new(action)), Dependency::Input, [built])
}
