//! The helper's part of the `rewrite` sandbox. The tracer there keeps each path inside the sandbox, and what is here
//! holds even if it should miss one.

use std::io;
use std::path::Path;

use landlock::{
    ABI, Access, AccessFs, CompatLevel, Compatible, Ruleset, RulesetAttr, RulesetCreatedAttr, RulesetError, Scope,
    path_beneath_rules,
};

use super::unavailable;
use crate::protocol::{MEMORY_FOLDER, Ready, SetupError};
use crate::{ViewPath, system_calls, temporary};

/// Makes [`MEMORY_FOLDER`] lead to real memory, if the machine lets this user have a folder there.
pub(super) fn prepare() -> Result<Ready, SetupError> {
    if let Ok(outside) = tempfile::Builder::new().prefix("forge-").tempdir_in(temporary::SHARED_MEMORY) {
        let link =
            std::fs::remove_dir(MEMORY_FOLDER).and_then(|()| std::os::unix::fs::symlink(&outside, MEMORY_FOLDER));
        link.map_err(unavailable("make a link in the cache's folder", "choose another with `--cache-dir`"))?;
        _ = outside.keep();
    }
    Ok(Ready { may_use_the_disk: true })
}

/// Removes what [`prepare`] has made outside the scratch folder. forge may have been killed, and then cannot.
pub(super) fn clean_up() {
    if let Ok(outside) = Path::new(MEMORY_FOLDER).read_link() {
        forge_cache::remove_tree(&outside).ok();
    }
}

/// Takes root's capabilities from this process and all that it starts, and lets them write only to `writable`.
pub(super) fn confine(writable: &[ViewPath]) -> Result<(), SetupError> {
    let cure = "the container's seccomp profile must allow `capset` and Landlock, as Docker's default one does";
    system_calls::drop_capabilities().map_err(unavailable("drop root's capabilities", cure))?;
    restrict_with_landlock(writable).map_err(io::Error::other).map_err(unavailable("use Landlock", cure))
}

fn restrict_with_landlock(writable: &[ViewPath]) -> Result<(), RulesetError> {
    // Before Linux 5.19, Landlock would refuse every rename from one folder to another.
    let required = Ruleset::default().set_compatibility(CompatLevel::HardRequirement).handle_access(AccessFs::Refer);
    let Ok(rules) = required else { return Ok(()) };
    let writing = AccessFs::from_write(ABI::V3);
    // The scopes keep signals and abstract sockets among the command's own processes.
    let rules =
        rules.set_compatibility(CompatLevel::BestEffort).handle_access(writing)?.scope(Scope::from_all(ABI::V6))?;
    rules.create()?.add_rules(path_beneath_rules(writable.iter().map(ViewPath::as_path), writing))?.restrict_self()?;
    Ok(())
}
