//! The targets of one BUILD file.

use std::collections::BTreeMap;
use std::rc::Rc;

use forge_engine::{Location, Problem};
use starlark::codemap::FileSpan;
use starlark::values::FrozenValue;

use super::{AttributeValue, Reference};
use crate::Label;
use crate::starlark_error::location;

pub(crate) struct Package {
    pub name: String,
    pub targets: BTreeMap<String, Rc<Target>>,
    /// Each file that an attribute such as `outs` names, with the name of its target.
    pub outputs: BTreeMap<String, String>,
    pub default_toolchain: String,
}

#[derive(Clone)]
pub(crate) struct Target {
    pub label: Label,
    pub is_test: bool,
    /// The function that declared it.
    pub rule: Option<FrozenValue>,
    /// A toolchain's `env` is for those who use it.
    pub env_is_of_actions: bool,
    /// The Starlark function that analyses it.
    pub analyse: FrozenValue,
    pub attributes: BTreeMap<String, AttributeValue>,
    /// The call in the BUILD file.
    pub call: Option<FileSpan>,
}

/// The location of an argument within a call, or of the whole call if it is not written there.
pub(super) fn argument_location(call: Option<&FileSpan>, name: &str) -> Location {
    let Some(call) = call else { return Location::new("", "", 0..0) };
    let (text, start) = (call.source_span(), call.span.begin().get() as usize);
    let is_argument = |&(offset, _): &(usize, &str)| {
        text[..offset].ends_with([' ', '\t', '\n', '(', ','])
            && text[offset + name.len()..].trim_start().starts_with('=')
    };
    match text.match_indices(name).find(is_argument).filter(|_| !name.is_empty()) {
        Some((offset, _)) => {
            Location::new(call.filename(), call.file.source(), start + offset..start + offset + name.len())
        }
        None => location(call),
    }
}

impl Target {
    pub fn location(&self) -> Location {
        self.location_of("")
    }

    pub fn location_of(&self, attribute: &str) -> Location {
        argument_location(self.call.as_ref(), attribute)
    }

    pub fn is_a_suite(&self) -> bool {
        !self.is_test && matches!(self.attributes.get("tests"), Some(AttributeValue::List(_)))
    }

    pub fn has_flag(&self, attribute: &str) -> bool {
        matches!(self.attributes.get(attribute), Some(AttributeValue::Bool(true)))
    }

    /// Whether it gets the commit. The `tags` of an `oci_push` are those of its image, and may name the commit.
    pub fn is_stamped(&self) -> bool {
        self.has_flag("stamp") || self.texts("tags").any(|tag| tag.contains("$(GIT_COMMIT)"))
    }

    pub fn has_tag(&self, tag: &str) -> bool {
        self.texts("tags").any(|other| other == tag)
    }

    /// The strings in a list.
    pub fn texts(&self, attribute: &str) -> impl Iterator<Item = &str> {
        let items = self.attributes.get(attribute).into_iter().flat_map(AttributeValue::items);
        items.filter_map(|item| if let AttributeValue::Text(text) = item { Some(text.as_str()) } else { None })
    }

    /// The target that a label attribute names.
    fn named_by(&self, attribute: &str) -> Option<&Label> {
        if let Some(AttributeValue::Label(reference)) = self.attributes.get(attribute) {
            Some(&reference.label)
        } else {
            None
        }
    }

    /// The entries of a dict.
    pub fn entries(&self, attribute: &str) -> &[(String, AttributeValue)] {
        if let Some(AttributeValue::Dict(entries)) = self.attributes.get(attribute) { entries } else { &[] }
    }
}

impl Package {
    /// Whether one of its tests has `select = "functions"`, and runs a program of `project`.
    pub fn selects_functions_of(&self, project: &Label) -> bool {
        let tests = self.targets.values().filter(|target| target.is_test);
        tests.filter(|test| test.texts("select").any(|it| it == "functions")).any(|test| {
            let binary = test.named_by("binary").filter(|binary| binary.package() == self.name);
            let builder = binary.and_then(|binary| self.targets.get(binary.name())).unwrap_or(test);
            builder.named_by("project") == Some(project)
        })
    }

    pub(super) fn new(name: &str) -> Self {
        Self {
            name: name.to_owned(),
            targets: BTreeMap::new(),
            outputs: BTreeMap::new(),
            default_toolchain: "host".into(),
        }
    }

    pub(super) fn add(&mut self, target: Target) -> Result<(), Problem> {
        let name = target.label.name().to_owned();
        if let Some(earlier) = self.targets.get(&name) {
            return Err(Problem::input(format!("{} is defined twice", target.label))
                .hint(format!("the first is on line {}", earlier.location().line)));
        }
        for value in target.attributes.values().flat_map(AttributeValue::items) {
            if let AttributeValue::Output(file) = value {
                // Several targets may have an output of one name, each in its own folder. That name is then no label.
                self.outputs.entry(file.clone()).and_modify(String::clear).or_insert_with(|| name.clone());
            }
        }
        self.targets.insert(name, Rc::new(target));
        Ok(())
    }

    /// Fills in what only the whole package can tell.
    pub(super) fn finish(mut self) -> Self {
        let tests = self.targets.values().filter(|target| target.is_test && !target.has_tag("manual"));
        let tests: Vec<_> = tests
            .map(|test| AttributeValue::Label(Reference { label: test.label.clone(), is_source: false }))
            .collect();
        for target in self.targets.values_mut() {
            for value in Rc::make_mut(target).attributes.values_mut() {
                if matches!(value, AttributeValue::EveryTest) {
                    *value = AttributeValue::List(tests.clone());
                }
            }
        }
        self
    }
}
