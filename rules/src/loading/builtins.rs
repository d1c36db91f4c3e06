//! The functions of BUILD files that Starlark cannot write itself.
#![allow(unsafe_code, reason = "deriving `ProvidesStaticType` writes an unsafe impl")]

use std::cell::{RefCell, RefMut};
use std::collections::BTreeMap;

use forge_engine::Problem;
use starlark::any::ProvidesStaticType;
use starlark::collections::SmallMap;
use starlark::environment::GlobalsBuilder;
use starlark::eval::Evaluator;
use starlark::starlark_module;
use starlark::values::Value;
use starlark::values::list_or_tuple::UnpackListOrTuple;
use starlark::values::none::{NoneOr, NoneType};

use super::attribute::Attribute;
use super::package::argument_location;
use super::{Loader, Package, Target, glob};
use crate::{Label, suggest};

#[derive(ProvidesStaticType)]
pub(super) struct Loading<'a> {
    pub loader: &'a Loader,
    /// Set while a BUILD file runs.
    pub package: Option<RefCell<Package>>,
}

fn loading<'a, 'e>(eval: &Evaluator<'_, 'a, 'e>) -> Result<&'a Loading<'e>, Problem> {
    let loading = eval.extra.and_then(|extra| extra.downcast_ref());
    loading.ok_or_else(|| {
        Problem::input("a rule's implementation cannot call this").hint("pass the value in an attribute")
    })
}

impl Loading<'_> {
    fn package(&self) -> Result<RefMut<'_, Package>, Problem> {
        let outside = || {
            Problem::input("only a BUILD file can call this")
                .hint("put it in a function, and call that from the BUILD file")
        };
        self.package.as_ref().map(RefCell::borrow_mut).ok_or_else(outside)
    }
}

#[starlark_module]
pub(super) fn register(builder: &mut GlobalsBuilder) {
    fn glob(
        include: UnpackListOrTuple<&str>,
        #[starlark(default = UnpackListOrTuple::default())] exclude: UnpackListOrTuple<&str>,
        #[starlark(require = named, default = true)] allow_empty: bool,
        eval: &mut Evaluator,
    ) -> anyhow::Result<Vec<String>> {
        let loading = loading(eval)?;
        let files = glob::files(&loading.loader.world, &loading.package()?.name, &include.items, &exclude.items)?;
        if files.is_empty() && !allow_empty {
            return Err(Problem::input("the glob matches no file").hint("check its patterns").into());
        }
        Ok(files)
    }

    /// The value has the type of the default.
    fn param<'v>(
        name: &str,
        default: Option<Value<'v>>,
        #[starlark(default = NoneOr::None)] values: NoneOr<UnpackListOrTuple<Value<'v>>>,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<Value<'v>> {
        let given = loading(eval)?.loader.parameters.declare(name);
        let wrong = |text: &str| Problem::input(format!("the parameter `{name}` cannot be `{text}`"));
        let value = match (given, default.map(Value::get_type)) {
            (None, _) => default.ok_or_else(|| {
                Problem::input(format!("the parameter `{name}` has no default"))
                    .hint(format!("pass `--param {name}=VALUE`"))
            })?,
            (Some(text), Some("bool")) => Value::new_bool(match text.to_lowercase().as_str() {
                "true" | "on" | "1" => true,
                "false" | "off" | "0" => false,
                _ => return Err(wrong(text).hint("it is `true` or `false`").into()),
            }),
            (Some(text), Some("int")) => {
                eval.heap().alloc(text.parse::<i64>().map_err(|_| wrong(text).hint("it is a whole number"))?)
            }
            (Some(text), _) => eval.heap().alloc(text),
        };
        if let Some(values) = values.into_option().filter(|values| !values.items.contains(&value)) {
            let (text, allowed): (_, Vec<_>) =
                (value.to_str(), values.items.iter().map(|value| value.to_str()).collect());
            return Err(suggest::among(wrong(&text), &text, allowed.iter().map(String::as_str)).into());
        }
        Ok(value)
    }

    fn package_name(eval: &mut Evaluator) -> anyhow::Result<String> {
        Ok(loading(eval)?.package()?.name.clone())
    }

    /// Gives the package's `default_toolchain`, after setting it if a value is given.
    fn _default_toolchain(value: Option<String>, eval: &mut Evaluator) -> anyhow::Result<String> {
        let mut package = loading(eval)?.package()?;
        if value.is_some() && !package.targets.is_empty() {
            return Err(Problem::input("`package()` comes after a target")
                .hint("move it to the top of the file")
                .into());
        }
        package.default_toolchain = value.unwrap_or_else(|| package.default_toolchain.clone());
        Ok(package.default_toolchain.clone())
    }

    fn _declare_target<'v>(
        rule: Value<'v>,
        analyse: Value<'v>,
        attributes: SmallMap<&'v str, Value<'v>>,
        given: SmallMap<&'v str, Value<'v>>,
        is_test: bool,
        env_is_of_actions: bool,
        eval: &mut Evaluator<'v, '_, '_>,
    ) -> anyhow::Result<NoneType> {
        let loading = loading(eval)?;
        let (mut package, loader) = (loading.package()?, loading.loader);
        let call = eval.call_stack().frames.into_iter().find_map(|frame| frame.location);
        let at = |problem: Problem, argument: &str| problem.at(&argument_location(call.as_ref(), argument));
        let in_build_file =
            || Problem::input("a BUILD file cannot define a rule").hint("move it to a `.star` file, and `load` it");
        let analyse = analyse.unpack_frozen().ok_or_else(in_build_file)?;

        if let Some(unknown) = given.keys().find(|name| !attributes.contains_key(*name)) {
            let problem = Problem::input(format!("`{}` has no attribute `{unknown}`", loader.name_of(rule)));
            return Err(at(
                suggest::among(problem, unknown, attributes.keys().copied().filter(|name| !name.starts_with('_'))),
                unknown,
            )
            .into());
        }
        let label = label(given.get("name").and_then(|name| name.unpack_str()), &package.name)
            .map_err(|problem| at(problem, "name"))?;
        let mut values = BTreeMap::new();
        for (name, description) in attributes {
            let value =
                Attribute { description, owner: &label, world: &loader.world }.convert(given.get(name).copied());
            let named = |problem: Problem| Problem { message: format!("{label}: `{name}` {problem}"), ..problem };
            values.insert(name.to_owned(), value.map_err(|problem| at(named(problem), name))?);
        }
        package
            .add(Target {
                label,
                rule: rule.unpack_frozen(),
                is_test,
                env_is_of_actions,
                analyse,
                attributes: values,
                call: call.clone(),
            })
            .map_err(|problem| at(problem, "name"))?;
        Ok(NoneType)
    }
}

fn label(name: Option<&str>, package: &str) -> Result<Label, Problem> {
    let name = name.ok_or_else(|| Problem::input("a target needs a name").hint("add `name = \"...\"`"))?;
    if name.contains(['/', ':']) || matches!(name, "." | ".." | "..." | "*" | ".gitignore") {
        return Err(Problem::input(format!("`{name}` cannot be the name of a target"))
            .hint("it names a folder in forge-out, so it has no `/` or `:`"));
    }
    Label::parse(&format!(":{name}"), package)
}
