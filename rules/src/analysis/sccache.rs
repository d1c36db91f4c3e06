//! The attribute `sccache`, which sends the compiles of a foreign build through the toolchain's own sccache.

use forge_engine::Action;

pub(super) const CACHE_NAME: &str = "sccache";
pub(super) const CACHE_FOLDER: &str = "/tmp/sccache/cache";

/// In its direct mode sccache runs no preprocessor, and so neither it nor forge would see a new header earlier on the
/// path. The server is stopped in good order, since it writes its cache after it has answered.
const SCRIPT: &str = r#"
command -v sccache >/dev/null || { echo 'sccache: command not found'; exit 127; }
export SCCACHE_DIR=/tmp/sccache/cache SCCACHE_SERVER_UDS=/tmp/sccache/socket SCCACHE_DIRECT=false SCCACHE_IDLE_TIMEOUT=0
export FORGE_PLAIN_PATH="$PATH" RUSTC_WRAPPER=sccache
mkdir /tmp/sccache/bin
for name in cc c++ gcc g++ clang clang++ hipcc nvcc; do
  compiler=$(command -v $name) || continue
  printf '#!/bin/sh\nPATH=${FORGE_PLAIN_PATH:-%s} exec sccache %s "$@"\n' "$PATH" "$compiler" > /tmp/sccache/bin/$name
  chmod +x /tmp/sccache/bin/$name
done
sccache --start-server >/dev/null 2>/tmp/sccache/said || { cat /tmp/sccache/said; exit 1; }
PATH=/tmp/sccache/bin:$PATH "$@"
status=$?
sccache --stop-server >/dev/null
exit $status"#;

pub(super) fn wrap(action: &mut Action) {
    // A failure shows the last script of a command line, which should be the user's.
    action.files.push((forge_engine::ViewPath::new("/forge/sccache.sh"), SCRIPT.into()));
    action.arguments.splice(..0, ["/bin/sh", "/forge/sccache.sh"].map(Into::into));
}
