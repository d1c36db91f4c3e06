//! Makes an image from a base and from what forge has added to it. The bytes depend on nothing else.

use std::collections::BTreeMap;

use forge_cache::{Entry, Root, RootId, Store, Tree};
use serde::Serialize;
use serde_json::{Value, json};

use super::attributes::Details;
use super::layer::{self, NewLayer};
use super::manifest;
use super::packed::{PackedImage, Part};
use crate::layers::archives_among;
use crate::source::this_architecture;
use crate::{Error, Result};

/// Raise it when the same composition gives other bytes.
const VERSION: u32 = 1;
/// [`forge_cache::FIXED_TIME`], as images write a time.
const FIXED_DATE: &str = "2000-01-01T00:00:00Z";

#[derive(Serialize)]
pub struct Composition {
    /// The image that the toolchain started from, if it did, with its root.
    pub base: Option<(PackedImage, RootId)>,
    /// The root of the toolchain. How it differs from the base is one layer.
    pub toolchain: RootId,
    /// That root with the files that are added, which are another layer.
    pub with_layers: RootId,
    /// The added files that may be packages or archives.
    pub added: Vec<Tree>,
    pub settings: Settings,
}

/// What a container of the image starts with.
#[derive(Default, Serialize)]
pub struct Settings {
    /// `None` removes a variable of the base.
    pub variables: BTreeMap<String, Option<String>>,
    /// `None` keeps that of the base.
    pub entrypoint: Option<Vec<String>>,
    pub labels: BTreeMap<String, String>,
}

impl Composition {
    /// Calls `on_start` unless a cache has the image.
    pub fn pack(&self, store: &Store, on_start: impl FnOnce()) -> Result<PackedImage> {
        store.remember_everywhere(&("composed image", VERSION, self), || {
            on_start();
            let base = self.base.as_ref().map(|(image, _)| image);
            let mut layers = base.map(|base| base.layers.clone()).unwrap_or_default();
            let mut config = match base {
                Some(base) => manifest::parse(&store.read_blob(&base.config.blob)?, "the base")?,
                None => {
                    json!({"architecture": this_architecture(), "os": "linux", "created": FIXED_DATE, "history": []})
                }
            };
            for NewLayer { part, diff_id } in self.new_layers(store, &layers)? {
                layers.push(part);
                add_to_list(field(field(&mut config, "rootfs"), "diff_ids"), diff_id.into());
                // A history must have an entry for every layer, or be left out.
                if config["history"].is_array() {
                    add_to_list(field(&mut config, "history"), json!({"created": FIXED_DATE, "created_by": "forge"}));
                }
            }
            *field(field(&mut config, "rootfs"), "type") = "layers".into();
            self.settings.apply_to(field(&mut config, "config"));
            let config = Part::config(store, store.add_bytes(config.to_string().as_bytes())?)?;
            let pulled_as = base.and_then(|base| base.pulled_as.clone());
            Ok(PackedImage { pulled_as, ..PackedImage::new(store, config, layers)? })
        })
    }

    fn new_layers(&self, store: &Store, of_the_base: &[Part]) -> Result<Vec<NewLayer>> {
        let root_of_the_base = self.base.as_ref().map(|(_, root)| *root);
        let added = Vec::from_iter(self.added.iter().flat_map(archives_among));
        let mut layers = Vec::new();
        for (lower, upper, archives) in
            [(root_of_the_base, self.toolchain, &[][..]), (Some(self.toolchain), self.with_layers, &added)]
        {
            if lower == Some(upper) {
                continue;
            }
            let pack = || {
                let lower = lower.map(|root| Root::load(store, root)).transpose()?.unwrap_or_default();
                let mut base = Details::of_layers(store, of_the_base)?;
                // An added file is as its package has it, whatever it replaces.
                if upper != self.toolchain {
                    base.unusual.retain(|path, _| lower.tree().get(path).is_some_and(Entry::is_folder));
                }
                layer::between(
                    store,
                    &lower,
                    &Root::load(store, upper)?,
                    &base,
                    &Details::of_archives(store, archives)?,
                )
            };
            let recipe = ("layer of an image", VERSION, of_the_base, lower, upper, upper == self.toolchain, archives);
            layers.push(store.remember_everywhere::<_, Error>(&recipe, pack)?);
        }
        Ok(layers)
    }
}

impl Settings {
    /// `process` is the part of a configuration that is itself called `config`.
    fn apply_to(&self, process: &mut Value) {
        let mut variables = process["Env"].as_array().cloned().unwrap_or_default();
        for (name, value) in &self.variables {
            let start = format!("{name}=");
            variables.retain(|variable| !variable.as_str().is_some_and(|text| text.starts_with(&start)));
            variables.extend(value.iter().map(|value| Value::from(format!("{start}{value}"))));
        }
        *field(process, "Env") = variables.into();
        if let Some(entrypoint) = &self.entrypoint {
            *field(process, "Entrypoint") = entrypoint.clone().into();
            // As in a Dockerfile: the base's command would become the arguments of another program.
            *field(process, "Cmd") = Value::Null;
        }
        for (name, value) in &self.labels {
            *field(field(process, "Labels"), name) = value.as_str().into();
        }
    }
}

/// A field of `object`, which becomes an object if the base has anything else there.
fn field<'a>(object: &'a mut Value, name: &str) -> &'a mut Value {
    if !object.is_object() {
        *object = json!({});
    }
    &mut object[name]
}

fn add_to_list(list: &mut Value, item: Value) {
    match list.as_array_mut() {
        Some(items) => items.push(item),
        None => *list = json!([item]),
    }
}
