//! An image in files: an OCI layout, as a folder or a tar archive, or what `docker save` writes.

use forge_cache::{Digest, Entry, Root, Store, Tree};
use serde::Deserialize;

use super::manifest::{self, Config, Descriptor, malformed};
use super::{Image, assemble, read_layer};
use crate::archive::{self, Exclude};
use crate::download::sha256_of;
use crate::source::this_architecture;
use crate::{Fault, Result};

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: String,
    layers: Vec<String>,
}

/// `files` is the folder, or holds the archive alone.
pub fn local_image(store: &Store, files: &Tree, name: &str, exclude: &[String]) -> Result<Image> {
    let unpacked = match files.iter().take(2).collect::<Vec<_>>().as_slice() {
        [(_, Entry::File { digest, .. })] => archive::unpack(store, digest, name)?,
        _ => files.clone(),
    };
    // `docker save` writes a link for a layer that comes twice.
    let mut layout = Root::default();
    unpacked.iter().for_each(|(path, entry)| layout.insert(path, entry.clone()));
    let file = |path: &str| match layout.follow(path.as_bytes()) {
        Some(Entry::File { digest, .. }) => Ok(*digest),
        _ => Err(malformed(name, format!("it has no {path}"))),
    };
    let blob = |descriptor: &Descriptor| -> Result<Digest> {
        let path = format!("blobs/sha256/{}", descriptor.sha256(name)?);
        let blob = file(&path)?;
        if !path.ends_with(&sha256_of(std::io::BufReader::new(store.open_blob(&blob)?))?) {
            return Err(Fault::Content.error(format!("{path} of {name} has another SHA-256"), "copy the image again"));
        }
        Ok(blob)
    };
    let (config, layers) = if let Ok(saved) = file("manifest.json") {
        match manifest::parse::<Vec<Saved>>(&store.read_blob(&saved)?, name)?.as_slice() {
            [Saved { config, layers }] => {
                (file(config)?, layers.iter().map(|path| file(path)).collect::<Result<Vec<_>>>()?)
            }
            images => return Err(malformed(name, format!("it holds {} images, and must hold one", images.len()))),
        }
    } else {
        let get = |reference: &str| Ok(store.read_blob(&file(&reference.replace("sha256:", "blobs/sha256/"))?)?);
        let (_, manifest) = manifest::choose("index.json", &this_architecture(), name, get)?;
        (blob(&manifest.config.unwrap_or_default())?, manifest.layers.iter().map(blob).collect::<Result<_>>()?)
    };
    let (config, exclude) = (Config::parse(&store.read_blob(&config)?, name)?, Exclude::new(exclude)?);
    assemble(config, layers.iter().map(|layer| read_layer(store, layer, name, &exclude)).collect::<Result<_>>()?, name)
}
