//! Checks the value that a BUILD file gives an attribute against what its rule declares.

use forge_engine::{Problem, World, variables};
use starlark::values::dict::DictRef;
use starlark::values::float::StarlarkFloat;
use starlark::values::list::ListRef;
use starlark::values::structs::StructRef;
use starlark::values::tuple::TupleRef;
use starlark::values::{UnpackValue, Value, ValueLike};

use crate::label::is_plain_path;
use crate::{Label, suggest};

#[derive(Clone, Debug)]
pub(crate) enum AttributeValue {
    None,
    Bool(bool),
    Number(i64),
    Fraction(f64),
    Text(String),
    Label(Reference),
    /// The name of a file that the target makes.
    Output(String),
    List(Vec<AttributeValue>),
    Dict(Vec<(String, AttributeValue)>),
    /// Stands for the tests of the package until all of them are known.
    EveryTest,
}

#[derive(Clone, Debug)]
pub(crate) struct Reference {
    pub label: Label,
    /// Whether it means the file or folder, although a target may have the same name.
    pub is_source: bool,
}

impl AttributeValue {
    /// The items of a list, or else the value itself.
    pub fn items(&self) -> &[Self] {
        if let Self::List(items) = self { items } else { std::slice::from_ref(self) }
    }
}

/// One field of a struct.
pub(crate) fn field<'v>(owner: Value<'v>, name: &str) -> Option<Value<'v>> {
    StructRef::from_value(owner)?.iter().find(|(key, _)| key.as_str() == name).map(|(_, value)| value)
}

/// An attribute as `attr.*` in the prelude describes it, for the target `owner`.
pub(super) struct Attribute<'a, 'v> {
    pub description: Value<'v>,
    pub owner: &'a Label,
    pub world: &'a World,
}

impl<'v> Attribute<'_, 'v> {
    fn text(&self, name: &str) -> &'v str {
        field(self.description, name).and_then(Value::unpack_str).unwrap_or_default()
    }

    fn flag(&self, name: &str) -> bool {
        field(self.description, name).is_some_and(Value::to_bool)
    }

    /// The messages of its errors go after the attribute's name.
    pub fn convert(&self, given: Option<Value<'v>>) -> Result<AttributeValue, Problem> {
        let given = given.filter(|value| !value.is_none());
        if given.is_none() && self.flag("mandatory") {
            return Err(Problem::input("is missing").hint("the rule cannot do without it"));
        }
        let Some(value) = given.or_else(|| field(self.description, "default")).filter(|value| !value.is_none()) else {
            return Ok(AttributeValue::None);
        };
        match self.text("shape") {
            "one or list" if value.unpack_str().is_some() => Ok(AttributeValue::List(vec![self.item(value)?])),
            "list" | "one or list" => {
                let items = ListRef::from_value(value)
                    .map(ListRef::content)
                    .or_else(|| Some(TupleRef::from_value(value)?.content()));
                let items = items
                    .ok_or_else(|| mismatch("a list", value).hint(format!("write it as [{}]", value.to_repr())))?;
                if items.is_empty() && self.flag("every_test_if_empty") {
                    return Ok(AttributeValue::EveryTest);
                }
                items.iter().map(|item| self.item(*item)).collect::<Result<_, _>>().map(AttributeValue::List)
            }
            "dict" => {
                let entries = DictRef::from_value(value)
                    .ok_or_else(|| mismatch("a dict", value).hint("write it as {\"NAME\": value}"))?;
                let entry = |(key, item): (Value<'v>, Value<'v>)| {
                    let key = key.unpack_str().ok_or_else(|| mismatch("strings as keys", key))?;
                    let value = if self.text("kind") == "variable" { variable(key, item)? } else { self.item(item)? };
                    Ok((key.to_owned(), value))
                };
                entries.iter().map(entry).collect::<Result<_, _>>().map(AttributeValue::Dict)
            }
            _ => self.item(value),
        }
    }

    fn item(&self, value: Value<'v>) -> Result<AttributeValue, Problem> {
        let allowed = field(self.description, "values").and_then(ListRef::from_value).map_or(&[][..], ListRef::content);
        if !allowed.is_empty() && !allowed.contains(&value) {
            let allowed: Vec<_> = allowed.iter().map(|value| value.to_str()).collect();
            let problem = Problem::input(format!("cannot be {}", value.to_repr()));
            return Err(suggest::among(problem, &value.to_str(), allowed.iter().map(String::as_str)));
        }
        let number = i64::unpack_value(value).ok().flatten();
        if let Some(StarlarkFloat(fraction)) = value.downcast_ref().filter(|_| self.text("kind") == "amount") {
            return Ok(AttributeValue::Fraction(*fraction));
        }
        Ok(match (self.text("kind"), value.unpack_str(), value.unpack_bool(), number) {
            ("string" | "scalar" | "amount", Some(text), ..) => AttributeValue::Text(text.to_owned()),
            ("bool" | "scalar", _, Some(flag), _) => AttributeValue::Bool(flag),
            ("bool", _, _, Some(number @ (0 | 1))) => AttributeValue::Bool(number == 1),
            ("int" | "scalar" | "amount", _, _, Some(number)) => AttributeValue::Number(number),
            ("label", Some(text), ..) if self.is_no_label(text) => AttributeValue::Text(text.to_owned()),
            ("label", Some(text), ..) if self.text("or_string") == "host" && !text.contains([':', '/']) => {
                let problem = Problem::input(format!("is \"host\" or a label such as `:{text}`, not `{text}`"));
                return Err(suggest::among(problem, text, ["host"]));
            }
            ("label", Some(text), ..) => AttributeValue::Label(self.reference(text)?),
            ("output", Some(text), ..) if is_plain_path(text) => AttributeValue::Output(text.to_owned()),
            ("output", Some(text), ..) => {
                return Err(
                    Problem::input(format!("cannot hold `{text}`")).hint("an output is a relative path with no `..`")
                );
            }
            ("bool", ..) => return Err(mismatch("True or False", value)),
            ("int", ..) => return Err(mismatch("a whole number", value)),
            ("amount", ..) => return Err(mismatch("a number or a string", value)),
            ("scalar", ..) => return Err(mismatch("a string, a whole number, True or False", value)),
            _ => return Err(mismatch("a string", value).hint("put it in quotes")),
        })
    }

    /// Some attributes take a label or, in one of these forms, a string.
    fn is_no_label(&self, text: &str) -> bool {
        match self.text("or_string") {
            _ if text.starts_with("//") || text.starts_with(':') => false,
            "host" => text == "host",
            "absolute_path" => text.starts_with('/'),
            "unless_a_file" => !text.starts_with('/') && !self.reference(text).is_ok_and(|found| found.is_source),
            _ => false,
        }
    }

    fn reference(&self, text: &str) -> Result<Reference, Problem> {
        let label = Label::parse(text, self.owner.package()).map_err(|problem| problem.about("is wrong"))?;
        let may_be_source = !text.starts_with([':', '/']) && (self.flag("prefer_files") || label == *self.owner);
        let path = self.world.workspace.root.join(label.path());
        Ok(Reference { is_source: may_be_source && self.world.disk().resolve(&path)?.is_some(), label })
    }
}

/// The value of one entry of `env`.
fn variable(name: &str, value: Value<'_>) -> Result<AttributeValue, Problem> {
    match value.unpack_str() {
        Some(text) => Ok(AttributeValue::Text(variables::parse(name, text))),
        None if value.is_none() => Ok(AttributeValue::Text(variables::UNSET.to_owned())),
        None => Err(mismatch("a string", value).hint("put it in quotes, or write None to unset the variable")),
    }
}

fn mismatch(expected: &str, value: Value<'_>) -> Problem {
    Problem::input(format!("needs {expected}, not the {} {}", value.get_type(), value.to_repr()))
}
