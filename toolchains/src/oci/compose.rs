//! Makes an image from a base and from what forge has added to it. The bytes depend on nothing else.

use std::collections::BTreeMap;

use forge_cache::{Entry, Root, RootId, Store, Tree};
use serde::Serialize;
use serde_json::{Value, json};

use super::attributes::Details;
use super::layer::{self, NewLayer};
use super::manifest;
use super::packed::{PackedImage, Part};
use crate::layers::{add_layer, archives_among};
use crate::source::this_architecture;
use crate::{Error, Result};

/// Raise it when the same composition gives other bytes.
const VERSION: u32 = 2;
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
    /// Those files, as [`add_layer`] takes them.
    pub added: Vec<(Tree, Option<String>)>,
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
        let mut layers = Vec::new();
        let base = self.base.as_ref().map(|(_, root)| *root);
        if base != Some(self.toolchain) {
            let recipe = ("a toolchain's layer", VERSION, of_the_base, base, self.toolchain);
            layers.push(store.remember_everywhere::<_, Error>(&recipe, || {
                let lower = base.map(|root| Root::load(store, root)).transpose()?.unwrap_or_default();
                let upper = Root::load(store, self.toolchain)?;
                layer::between(store, &lower, &upper, &Details::of_layers(store, of_the_base)?, &Details::default())
            })?);
        }
        if !self.added.is_empty() {
            let recipe = ("an added layer", VERSION, of_the_base, self.toolchain, self.with_layers, &self.added);
            layers.push(store.remember_everywhere(&recipe, || self.layer_of_added_files(store, of_the_base))?);
        }
        Ok(layers)
    }

    fn layer_of_added_files(&self, store: &Store, of_the_base: &[Part]) -> Result<NewLayer> {
        let lower = Root::load(store, self.toolchain)?;
        let mut upper = Root::load(store, self.with_layers)?;
        let mut base = Details::of_layers(store, of_the_base)?;
        // An added file is as its package has it, whatever it replaces.
        base.attributes.retain(|path, _| lower.tree().get(path).is_some_and(Entry::is_folder));

        let (mut as_added, mut archives) = (lower.clone(), Vec::new());
        for (files, prefix) in &self.added {
            add_layer(&mut as_added, store, files, prefix.as_deref())?;
            if prefix.is_none() {
                archives.extend(archives_among(files));
            }
        }
        for (path, entry) in as_added.tree().iter() {
            if may_be_replaced_for_the_sandbox(path) && lower.tree().get(path) != Some(entry) {
                upper.insert_dated(path, entry.clone(), as_added.time_of(path));
                base.accounts.remove(path);
            }
        }
        layer::between(store, &lower, &upper, &base, &Details::of_archives(store, &archives)?)
    }
}

/// A toolchain has empty mount points and its own `/etc/hosts` there, where an image has what was added.
fn may_be_replaced_for_the_sandbox(path: &[u8]) -> bool {
    const FOLDERS: [&str; 7] = ["dev/", "etc/", "forge/", "proc/", "run/", "sys/", "tmp/"];
    FOLDERS.iter().any(|folder| path.starts_with(folder.as_bytes())) && path != b"etc/ld.so.cache"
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
