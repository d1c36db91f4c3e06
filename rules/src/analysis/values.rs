//! The values that rules pass around. Each is a handle: what it stands for is kept in [`super::Registry`].
#![allow(unsafe_code, reason = "deriving `ProvidesStaticType` writes an unsafe impl")]

use std::fmt;
use std::hash::Hash;

use allocative::Allocative;
use starlark::any::ProvidesStaticType;
use starlark::collections::StarlarkHasher;
use starlark::values::list::{AllocList, ListRef};
use starlark::values::{FrozenValue, Heap, NoSerialize, StarlarkValue, Value, ValueLike, starlark_value};
use starlark::{StarlarkPagable, starlark_simple_value};

use crate::loading::field;

#[derive(Clone, Debug, PartialEq, Hash, ProvidesStaticType, NoSerialize, StarlarkPagable, Allocative)]
pub(crate) struct LabelValue {
    pub package: String,
    pub name: String,
}

#[derive(Clone, Debug, ProvidesStaticType, NoSerialize, StarlarkPagable, Allocative)]
pub(crate) struct FileValue {
    pub index: u32,
    pub path: String,
    /// As if it lay in the workspace.
    pub short_path: String,
    pub is_source: bool,
}

/// A node of the graph, for later actions to see.
#[derive(Debug, ProvidesStaticType, NoSerialize, StarlarkPagable, Allocative)]
pub(crate) struct StepValue(pub u32);

#[derive(Debug, ProvidesStaticType, NoSerialize, StarlarkPagable, Allocative)]
pub(crate) struct NinjaValue(pub u32);

#[derive(Debug, ProvidesStaticType, NoSerialize, StarlarkPagable, Allocative)]
pub(crate) struct ToolchainValue(pub u32);

/// An analysed dependency.
#[derive(Debug, ProvidesStaticType, NoSerialize, StarlarkPagable, Allocative)]
pub(crate) struct TargetValue {
    pub label: LabelValue,
    /// A list that starts with its `DefaultInfo`.
    pub providers: FrozenValue,
}

starlark_simple_value!(LabelValue);
starlark_simple_value!(FileValue);
starlark_simple_value!(StepValue);
starlark_simple_value!(NinjaValue);
starlark_simple_value!(ToolchainValue);
starlark_simple_value!(TargetValue);

macro_rules! display {
    ($type:ty, |$value:ident| $($format:tt)*) => {
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let $value = self;
                write!(f, $($format)*)
            }
        }
    };
}

display!(LabelValue, |label| "//{}:{}", label.package, label.name);
display!(FileValue, |file| "<file {}>", file.short_path);
display!(StepValue, |step| "<step {}>", step.0);
display!(NinjaValue, |ninja| "<ninja {}>", ninja.0);
display!(ToolchainValue, |toolchain| "<toolchain {}>", toolchain.0);
display!(TargetValue, |target| "<target {}>", target.label);

impl From<&crate::Label> for LabelValue {
    fn from(label: &crate::Label) -> Self {
        Self { package: label.package().to_owned(), name: label.name().to_owned() }
    }
}

#[starlark_value(type = "Label")]
impl<'v> StarlarkValue<'v> for LabelValue {
    fn get_attr(&self, attribute: &str, heap: Heap<'v>) -> Option<Value<'v>> {
        match attribute {
            "name" => Some(heap.alloc(&self.name)),
            "package" => Some(heap.alloc(&self.package)),
            _ => None,
        }
    }

    fn equals(&self, other: Value<'v>) -> starlark::Result<bool> {
        Ok(other.downcast_ref() == Some(self))
    }

    fn write_hash(&self, hasher: &mut StarlarkHasher) -> starlark::Result<()> {
        self.hash(hasher);
        Ok(())
    }
}

#[starlark_value(type = "File")]
impl<'v> StarlarkValue<'v> for FileValue {
    fn get_attr(&self, attribute: &str, heap: Heap<'v>) -> Option<Value<'v>> {
        let (folder, name) = self.path.rsplit_once('/')?;
        Some(match attribute {
            "path" => heap.alloc(&self.path),
            "short_path" => heap.alloc(&self.short_path),
            "dirname" => heap.alloc(folder),
            "basename" => heap.alloc(name),
            "extension" => heap.alloc(name.rsplit_once('.').map_or("", |(_, extension)| extension)),
            "is_source" => Value::new_bool(self.is_source),
            _ => return None,
        })
    }

    fn equals(&self, other: Value<'v>) -> starlark::Result<bool> {
        Ok(other.downcast_ref::<Self>().is_some_and(|other| other.path == self.path))
    }

    fn write_hash(&self, hasher: &mut StarlarkHasher) -> starlark::Result<()> {
        self.path.hash(hasher);
        Ok(())
    }
}

#[starlark_value(type = "Step")]
impl<'v> StarlarkValue<'v> for StepValue {}

#[starlark_value(type = "Ninja")]
impl<'v> StarlarkValue<'v> for NinjaValue {}

#[starlark_value(type = "Toolchain")]
impl<'v> StarlarkValue<'v> for ToolchainValue {}

impl TargetValue {
    fn infos<'v>(&self) -> &'v [Value<'v>] {
        ListRef::from_value(self.providers.to_value()).map_or(&[], ListRef::content)
    }

    fn info<'v>(&self, provider: Value<'v>) -> Option<Value<'v>> {
        self.infos().iter().copied().find(|info| field(*info, "_provider").is_some_and(|own| own.ptr_eq(provider)))
    }
}

#[starlark_value(type = "Target")]
impl<'v> StarlarkValue<'v> for TargetValue {
    fn get_attr(&self, attribute: &str, heap: Heap<'v>) -> Option<Value<'v>> {
        match attribute {
            "label" => Some(heap.alloc(self.label.clone())),
            "files" => field(*self.infos().first()?, "files"),
            "providers" => Some(heap.alloc(AllocList(self.infos().iter().copied()))),
            _ => None,
        }
    }

    fn at(&self, provider: Value<'v>, _: Heap<'v>) -> starlark::Result<Value<'v>> {
        self.info(provider).ok_or_else(|| anyhow::anyhow!("{} does not return that provider", self.label).into())
    }

    fn is_in(&self, provider: Value<'v>) -> starlark::Result<bool> {
        Ok(self.info(provider).is_some())
    }
}
