//! What a command line asks of the rules.

use std::collections::BTreeMap;
use std::path::Path;

use forge_gpu::GpuSettings;

use crate::{FetchOptions, Pattern, TagFilter, TestOptions};

pub struct Request {
    pub patterns: Vec<Pattern>,
    pub parameters: BTreeMap<String, String>,
    pub fetch: FetchOptions,
    pub gpu: GpuSettings,
    /// Gives the commit of the workspace at that path.
    pub find_commit: fn(&Path) -> Option<String>,
    pub tags: TagFilter,
    pub tests: TestOptions,
}
