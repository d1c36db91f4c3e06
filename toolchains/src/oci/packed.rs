//! An image as registries hold it: a manifest, a configuration and packed layers. In the graph it is an OCI layout.

use std::io::{BufReader, Read};

use forge_cache::{Digest, Entry, Mode, References, Store, Tree, Whole};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::local;
use crate::Result;
use crate::download::sha256_of;

const MANIFEST_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";
const INDEX_TYPE: &str = "application/vnd.oci.image.index.v1+json";
const CONFIG_TYPE: &str = "application/vnd.oci.image.config.v1+json";
const LAYER_TYPE: &str = "application/vnd.oci.image.layer.v1.tar";

/// One file of an image.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Part {
    pub media_type: String,
    pub sha256: String,
    pub blob: Digest,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct PackedImage {
    pub(super) manifest: Part,
    pub(super) config: Part,
    pub(super) layers: Vec<Part>,
    /// The image that it or its base was pulled as. A push to the same registry need not send those layers.
    pub(super) pulled_as: Option<String>,
    /// The index that it was chosen from in that registry, which may list it for other architectures too.
    pub(super) index: Option<Part>,
}

impl Whole for PackedImage {
    fn refer(&self, _: &Store, references: &mut References) -> forge_cache::Result<()> {
        references.blobs.extend(self.parts().map(|part| part.blob));
        Ok(())
    }
}

impl Whole for Part {
    fn refer(&self, store: &Store, references: &mut References) -> forge_cache::Result<()> {
        self.blob.refer(store, references)
    }
}

impl Part {
    fn new(store: &Store, media_type: &str, blob: Digest) -> Result<Self> {
        let sha256 = sha256_of(BufReader::new(store.open_blob(&blob)?))?;
        Ok(Self { media_type: media_type.into(), sha256, blob })
    }

    pub fn config(store: &Store, blob: Digest) -> Result<Self> {
        Self::new(store, CONFIG_TYPE, blob)
    }

    /// Its type is OCI's, also for a layer of a Docker image, whose bytes mean the same.
    pub fn layer(store: &Store, blob: Digest) -> Result<Self> {
        let mut start = Vec::new();
        store.open_blob(&blob)?.take(4).read_to_end(&mut start)?;
        let compression = match start.as_slice() {
            [0x1f, 0x8b, ..] => "+gzip",
            [0x28, 0xb5, 0x2f, 0xfd] => "+zstd",
            _ => "",
        };
        Self::new(store, &format!("{LAYER_TYPE}{compression}"), blob)
    }

    /// It may be an index.
    pub fn manifest(store: &Store, blob: Digest) -> Result<Self> {
        let json: Value = serde_json::from_slice(&store.read_blob(&blob)?).unwrap_or_default();
        let usual = if json["manifests"].is_array() { INDEX_TYPE } else { MANIFEST_TYPE };
        Self::new(store, json["mediaType"].as_str().unwrap_or(usual), blob)
    }

    /// The name by which a registry knows it.
    pub fn digest(&self) -> String {
        format!("sha256:{}", self.sha256)
    }

    fn descriptor(&self) -> Value {
        json!({"mediaType": self.media_type, "digest": self.digest(), "size": self.blob.size})
    }
}

impl PackedImage {
    /// Writes the manifest of an image with these parts.
    pub(super) fn new(store: &Store, config: Part, layers: Vec<Part>) -> Result<Self> {
        let manifest = json!({
            "schemaVersion": 2,
            "mediaType": MANIFEST_TYPE,
            "config": config.descriptor(),
            "layers": Vec::from_iter(layers.iter().map(Part::descriptor)),
        });
        let manifest = Part::manifest(store, store.add_bytes(manifest.to_string().as_bytes())?)?;
        Ok(Self { manifest, config, layers, pulled_as: None, index: None })
    }

    /// Reads an OCI layout, or what `docker save` wrote. `files` is the folder, or holds the archive alone.
    pub fn from_files(store: &Store, files: &Tree, name: &str) -> Result<Self> {
        store.remember_everywhere(&key_of(files), || local::read(store, files, name))
    }

    /// This image as an OCI layout.
    pub fn to_layout(&self, store: &Store) -> Result<Tree> {
        let index = json!({"schemaVersion": 2, "manifests": [self.manifest.descriptor()]});
        let mut layout = Tree::default();
        let mut add = |path: &str, digest| layout.insert(path.as_bytes(), Entry::File { digest, mode: Mode::FILE });
        add("oci-layout", store.add_bytes(br#"{"imageLayoutVersion":"1.0.0"}"#)?);
        add("index.json", store.add_bytes(index.to_string().as_bytes())?);
        for part in self.parts() {
            add(&format!("blobs/sha256/{}", part.sha256), part.blob);
        }
        // Reading the layout back would hash every layer again.
        store.remember_everywhere(&key_of(&layout), || Ok::<_, crate::Error>(self.clone()))?;
        Ok(layout)
    }

    fn parts(&self) -> impl Iterator<Item = &Part> {
        [&self.manifest, &self.config].into_iter().chain(&self.layers).chain(&self.index)
    }
}

fn key_of(files: &Tree) -> (&'static str, &Tree) {
    ("packed image", files)
}
