//! libFuzzer on one of forge's parsers. `scripts/fuzz` builds and starts it, in a folder where it may write.
#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use forge_cache::{DigestFunction, Store};
use forge_rules::fuzzing;

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("FUZZ_TARGET").unwrap_or_default());
static STORE: LazyLock<Store> =
    LazyLock::new(|| Store::open(Path::new("store"), DigestFunction::Blake3).expect("a cache"));

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match TARGET.as_str() {
    "bundles" => forge_remote::bundle::fuzz(bytes, &STORE).expect("the cache stays sound"),
    "gtest" => fuzzing::gtest(bytes),
    "labels" => fuzzing::labels(bytes),
    "ninja" => fuzzing::ninja(bytes),
    "snapshots" => forge_engine::fuzz_snapshot(bytes),
    other => panic!("FUZZ_TARGET names no parser: `{other}`"),
});
