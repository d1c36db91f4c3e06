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
    /// The text of BUILD files that are not on the disk, by package. `forge init` tries a file out before it writes it.
    pub drafts: BTreeMap<String, String>,
}
