//! The targets as their BUILD files declare them, for questions that need nothing analysed or built.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use forge_cache::Key;
use forge_engine::{Problem, World};
use serde::Serialize;

use crate::label::Selection;
use crate::label::covers;
use crate::loading::{AttributeValue, Loader, Reference, Target};
use crate::plan::{is_subtracted, targets_beneath};
use crate::{Label, Request, suggest};

/// A rule searches these folders itself, and so reads only a part of them.
const SEARCHED: [(&str, &str); 4] =
    [("cmake_project", "src"), ("pytest", "srcs"), ("tensile_library", "logic"), ("tensile_library", "tensile")];

#[derive(Clone, Serialize)]
pub struct Declared {
    pub label: String,
    /// The name of its rule.
    pub kind: String,
    pub tags: Vec<String>,
    pub is_test: bool,
    pub deps: BTreeSet<String>,
    /// The files and folders that it names, from the workspace's root.
    pub sources: BTreeSet<String>,
    /// Those of them that count whole.
    #[serde(skip)]
    pub whole_sources: BTreeSet<String>,
    /// Of all its attributes.
    #[serde(skip)]
    pub fingerprint: Key,
    #[serde(skip)]
    pub is_stamped: bool,
    /// For a `cmake_target`, CMake's name for it.
    #[serde(skip)]
    pub own_name: String,
}

pub struct Catalogue {
    loader: Loader,
    known: BTreeMap<String, Declared>,
}

impl Catalogue {
    pub fn new(world: &Arc<World>, request: &Request) -> Result<Self, Problem> {
        Ok(Self { loader: crate::analysis::new_loader(world, request), known: BTreeMap::new() })
    }

    /// The labels that the request's patterns and tags cover, `manual` ones too.
    pub fn select(&mut self, request: &Request) -> Result<BTreeSet<String>, Problem> {
        let mut labels = BTreeSet::new();
        for pattern in request.patterns.iter().filter(|pattern| !pattern.subtracts) {
            let package_of = |name: &str| self.loader.package(name)?.ok_or_else(|| self.loader.no_such_package(name));
            let mut targets = match &pattern.selects {
                Selection::Beneath(top) => targets_beneath(&self.loader, top)?,
                Selection::Package(name) => package_of(name)?.targets.values().cloned().collect(),
                Selection::One(label) => {
                    let package = package_of(label.package())?;
                    let unknown = Problem::input(format!("no target `{}` in //{}", label.name(), label.package()));
                    let unknown = || suggest::among(unknown, label.name(), package.targets.keys().map(String::as_str));
                    vec![package.targets.get(label.name()).cloned().ok_or_else(unknown)?]
                }
            };
            targets.retain(|it| covers(&pattern.selects, &it.label) && !is_subtracted(&it.label, &request.patterns));
            labels.extend(
                targets.iter().filter(|it| request.tags.admits(|tag| it.has_tag(tag))).map(|it| it.label.to_string()),
            );
        }
        Ok(labels)
    }

    pub fn everything(&self) -> Result<BTreeSet<String>, Problem> {
        Ok(targets_beneath(&self.loader, "")?.iter().map(|target| target.label.to_string()).collect())
    }

    pub fn get(&mut self, label: &str) -> Result<&Declared, Problem> {
        if !self.known.contains_key(label) {
            let parsed = Label::parse(label, "")?;
            let target = self.loader.package(parsed.package())?.and_then(|it| it.targets.get(parsed.name()).cloned());
            let declared = self.describe(&*target.ok_or_else(|| Problem::input(format!("no target {label}")))?)?;
            self.known.insert(label.to_owned(), declared);
        }
        Ok(&self.known[label])
    }

    /// The targets, with all that they depend on.
    pub fn closure(&mut self, labels: impl IntoIterator<Item = String>) -> Result<BTreeSet<String>, Problem> {
        let (mut found, mut to_visit) = (BTreeSet::new(), Vec::from_iter(labels));
        while let Some(label) = to_visit.pop() {
            if found.insert(label.clone()) {
                to_visit.extend(self.get(&label)?.deps.iter().cloned());
            }
        }
        Ok(found)
    }

    fn describe(&self, target: &Target) -> Result<Declared, Problem> {
        let kind = target.rule.map_or_else(|| "rule".to_owned(), |rule| self.loader.name_of(rule.to_value()));
        let (mut deps, mut sources, mut whole_sources) = (BTreeSet::new(), BTreeSet::new(), BTreeSet::new());
        for (attribute, value) in &target.attributes {
            for item in value.items().iter().chain(target.entries(attribute).iter().map(|(_, item)| item)) {
                let AttributeValue::Label(Reference { label, is_source }) = item else { continue };
                let package = if *is_source { None } else { self.loader.package(label.package())? };
                let own = package.as_ref().and_then(|it| {
                    it.targets.get(label.name()).or_else(|| it.targets.get(it.outputs.get(label.name())?))
                });
                if let Some(own) = own {
                    deps.insert(own.label.to_string());
                    continue;
                }
                let path = forge_engine::ViewPath::new(label.path()).to_string()[1..].to_owned();
                whole_sources.extend((!SEARCHED.contains(&(&kind, attribute))).then(|| path.clone()));
                sources.insert(path);
            }
        }
        Ok(Declared {
            label: target.label.to_string(),
            tags: target.texts("tags").map(Into::into).collect(),
            is_test: target.is_test,
            fingerprint: Key::of(&(&kind, format!("{:?}", target.attributes))),
            is_stamped: target.is_stamped(),
            own_name: target.texts("target").find(|name| !name.is_empty()).unwrap_or(target.label.name()).to_owned(),
            kind,
            deps,
            sources,
            whole_sources,
        })
    }
}
