//! Container images, by the OCI image specification and Docker's older names for the same.
//!
//! An image is a [`PackedImage`] as registries hold it, and an [`Image`] once it is unpacked. `registry.rs` pulls one,
//! `local.rs` reads one from files, `builder.rs` has one built from a Dockerfile, `compose.rs` adds layers to one, and
//! `push.rs` publishes one.

mod attributes;
mod builder;
mod compose;
mod credentials;
mod dockerfile;
mod layer;
mod local;
mod manifest;
mod packed;
mod push;
mod registry;
mod secrets;

use std::collections::BTreeMap;

use bstr::ByteSlice;
use forge_cache::{Digest, Root, Store};

pub use self::builder::Build;
pub use self::compose::{Composition, Settings};
pub use self::dockerfile::{ContextFilter, IGNORE_FILES, Wish};
pub use self::local::local_image;
use self::manifest::{Config, Manifest};
pub use self::packed::PackedImage;
use self::packed::Part;
pub use self::push::check_destination;
use self::registry::Registry;
use crate::archive::{self, Exclude, Member};
use crate::download::sha256_of;
use crate::source::is_hex;
use crate::{Fault, FetchContext, File, Result, merge};

pub struct Image {
    pub root: Root,
    pub environment: BTreeMap<String, String>,
}

/// The manifest, the configuration, and then each layer. If the name is that of an index, the manifest's `version` is the
/// SHA-256 of that.
pub(crate) fn pin(context: &FetchContext<'_>, image: &str, architecture: &str) -> Result<Vec<File>> {
    let registry = Registry::of(context, image)?;
    let named = registry.manifest(registry.reference())?;
    let get = |reference: &str| {
        if reference == registry.reference() { Ok(named.clone()) } else { registry.manifest(reference) }
    };
    let (sha256, manifest) = manifest::choose(registry.reference(), architecture, image, get)?;
    let index = Some(sha256_of(named.as_slice())?).filter(|named| *named != sha256).unwrap_or_default();
    let Manifest { config, layers, .. } = manifest;
    let file = |name: String, sha256: &str| File { name, sha256: sha256.to_owned(), ..File::default() };
    let mut files = vec![
        File { version: index, ..file("manifest".into(), &sha256) },
        file("config".into(), config.unwrap_or_default().sha256(image)?),
    ];
    for (number, layer) in layers.iter().enumerate() {
        files.push(file(format!("layer {}", number + 1), layer.sha256(image)?));
    }
    Ok(files)
}

/// The root filesystem of the image.
pub(crate) fn pull(context: &FetchContext<'_>, image: &str, files: &[File], exclude: &Exclude) -> Result<Image> {
    let registry = Registry::of(context, image)?;
    let (_, config, layers) = split_pin(context, image, files)?;
    let config = Config::parse(&context.store.read_blob(&registry.blob(config)?)?, image)?;
    let layers =
        context.in_parallel(layers, |layer| read_layer(context.store, &registry.blob(layer)?, image, exclude))?;
    assemble(config, layers, image)
}

/// The image as the registry has it.
pub(crate) fn pull_packed(context: &FetchContext<'_>, image: &str, files: &[File]) -> Result<PackedImage> {
    let registry = Registry::of(context, image)?;
    let store = context.store;
    let (manifest, config, layers) = split_pin(context, image, files)?;
    let mut index = None;
    if is_hex(&manifest.version, 64) {
        let pin = File { name: "index".into(), sha256: manifest.version.clone(), ..File::default() };
        index = Some(Part::manifest(store, registry.pinned_manifest(&pin)?)?);
    }
    Ok(PackedImage {
        index,
        manifest: Part::manifest(store, registry.pinned_manifest(manifest)?)?,
        config: Part::config(store, registry.blob(config)?)?,
        layers: context.in_parallel(layers, |layer| Part::layer(store, registry.blob(layer)?))?,
        pulled_as: Some(image.to_owned()),
    })
}

/// See [`pin`].
fn split_pin<'a>(
    context: &FetchContext<'_>,
    image: &str,
    files: &'a [File],
) -> Result<(&'a File, &'a File, &'a [File])> {
    match files {
        [manifest, config, layers @ ..] => Ok((manifest, config, layers)),
        _ => Err(Fault::Request.error(format!("the pin of {image} is incomplete"), context.update_hint())),
    }
}

fn read_layer(store: &Store, blob: &Digest, image: &str, exclude: &Exclude) -> Result<Vec<Member>> {
    let read = || archive::layer_members(store, blob, &format!("a layer of {image}"), exclude);
    store.remember(&("layer", archive::VERSION, blob, &exclude.patterns), read)
}

fn assemble(config: Config, layers: Vec<Vec<Member>>, image: &str) -> Result<Image> {
    let mut root = Root::default();
    for members in layers {
        // A whiteout hides only what lower layers hold, wherever it stands in its own.
        let mut kept = Vec::new();
        for member in members {
            let (folder, name) = member.path.rsplit_once_str("/").unwrap_or((b"", &member.path));
            match name.strip_prefix(b".wh.") {
                None => kept.push(member),
                Some(b".wh..opq") => {
                    let hidden: Vec<_> =
                        root.tree().inside(&root.place_of(folder)).map(|(path, _)| path.clone()).collect();
                    // Innermost first, so that no path is followed through a link that is still there.
                    hidden.iter().rev().for_each(|path| root.remove(path));
                }
                Some(b"" | b"." | b"..") => {}
                Some(hidden) => root.remove(&[folder, b"/", hidden].concat()),
            }
        }
        kept.into_iter().try_for_each(|member| merge::put(&mut root, image, member))?;
    }
    Ok(Image { root, environment: config.environment() })
}
