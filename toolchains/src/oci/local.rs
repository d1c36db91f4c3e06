//! An image in files: an OCI layout, as a folder or a tar archive, or what `docker save` writes.

use forge_cache::{Digest, Entry, Root, Store, Tree};
use serde::Deserialize;

use super::manifest::{self, Config, Descriptor, malformed};
use super::packed::{PackedImage, Part};
use super::{Image, assemble, read_layer};
use crate::archive::{self, Exclude};
use crate::source::this_architecture;
use crate::{Fault, Result};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

/// The root filesystem of the image in `files`, which is the folder, or holds the archive alone.
pub fn local_image(store: &Store, files: &Tree, name: &str, exclude: &[String]) -> Result<Image> {
    let image = PackedImage::from_files(store, files, name)?;
    let config = Config::parse(&store.read_blob(&image.config.blob)?, name)?;
    let exclude = Exclude::new(exclude)?;
    let layers = image.layers.iter().map(|layer| read_layer(store, &layer.blob, name, &exclude));
    assemble(config, layers.collect::<Result<_>>()?, name)
}

/// See [`PackedImage::from_files`].
pub(super) fn read(store: &Store, files: &Tree, name: &str) -> Result<PackedImage> {
    let unpacked = match files.iter().take(2).collect::<Vec<_>>().as_slice() {
        [(_, Entry::File { digest, .. })] => archive::unpack(store, digest, name)?,
        _ => files.clone(),
    };
    // `docker save` writes a link for a layer that comes twice.
    let mut layout = Root::default();
    for (path, entry) in unpacked.iter() {
        layout.insert(path, entry.clone());
    }
    let file = |path: &str| match layout.follow(path.as_bytes()) {
        Some(Entry::File { digest, .. }) => Ok(*digest),
        _ => Err(malformed(name, format!("it has no {path}"))),
    };
    if let Ok(saved) = file("manifest.json") {
        let images: Vec<Saved> = manifest::parse(&store.read_blob(&saved)?, name)?;
        let [Saved { config, layers }] = images.as_slice() else {
            return Err(malformed(name, format!("it holds {} images, and must hold one", images.len())));
        };
        let layers = layers.iter().map(|path| Part::layer(store, file(path)?)).collect::<Result<_>>()?;
        return PackedImage::new(store, Part::config(store, file(config)?)?, layers);
    }

    let checked = |descriptor: &Descriptor, read: fn(&Store, Digest) -> Result<Part>| {
        let path = format!("blobs/sha256/{}", descriptor.sha256(name)?);
        let part = read(store, file(&path)?)?;
        if !path.ends_with(&part.sha256) {
            return Err(Fault::Content.error(format!("{path} of {name} has another SHA-256"), "copy the image again"));
        }
        Ok(part)
    };
    let get = |reference: &str| Ok(store.read_blob(&file(&reference.replace("sha256:", "blobs/sha256/"))?)?);
    let (sha256, manifest) = manifest::choose("index.json", &this_architecture(), name, get)?;
    Ok(PackedImage {
        manifest: Part::manifest(store, file(&format!("blobs/sha256/{sha256}"))?)?,
        config: checked(&manifest.config.unwrap_or_default(), Part::config)?,
        layers: manifest.layers.iter().map(|layer| checked(layer, Part::layer)).collect::<Result<_>>()?,
        pulled_as: None,
        index: None,
    })
}
