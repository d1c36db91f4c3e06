//! What users stored with a release opens whole. `tests/releases/make` made each sample with that release's program.

use crate::servers::CacheServer;
use crate::workspace::{REPOSITORY, Workspace};

/// The sample's checkout, with its lock file and its `forge-out`. The rest of the sample is in `../sample`.
fn released() -> Workspace {
    let workspace = Workspace::new(&[]);
    let sample = format!("{REPOSITORY}/cli/tests/releases/dab6499.tar.zst");
    workspace.shell(&format!("mkdir ../sample; tar -C ../sample -xf '{sample}'; cp -a ../sample/checkout/. ."));
    workspace
}

fn restore_cache(workspace: &Workspace) {
    workspace.shell("cp -a ../sample/cache '../the, cache'");
}

/// No mirror is set up, so the source and the toolchain must come from what was stored. The genrule's result was made
/// under rules that have changed since, and must miss.
#[track_caller]
fn builds_without_a_download(workspace: &Workspace, flags: &str) {
    let lock = workspace.read("forge.lock");
    workspace.forge(&format!("build //... --locked {flags}")).exits(0).ran(&["genrule out"]);
    assert_eq!(workspace.read("forge-out/g/out"), "from the source\n");
    assert_eq!(workspace.read("forge.lock"), lock);
}

#[test]
fn a_released_cache_and_lock_file_give_their_sources_and_toolchains() {
    let workspace = released();
    for target in [":source", ":image"] {
        workspace.forge(&format!("build {target} --offline --cache-dir ../empty")).exits(5);
    }
    restore_cache(&workspace);
    workspace.forge("cache verify").exits(0);
    builds_without_a_download(&workspace, "--offline");
    workspace.forge("clean --cache").exits(0);
    workspace.forge("cache stats --json").shows("\"entries\": {\n    \"count\": 0");
}

#[test]
fn a_released_history_explains_the_first_build_after_the_upgrade() {
    let workspace = released();
    restore_cache(&workspace);
    // A history is named by the path of its checkout.
    workspace.forge("build :source --offline");
    workspace
        .shell("cd '../the, cache/v1/histories'; old=$(ls ~/sample/cache/v1/histories); mv $old $(ls | grep -v $old)");
    workspace.forge("explain :g").exits(0).shows("1 action ran for :g");
    workspace.forge("build :g --offline").exits(0);
    workspace.forge("explain :g").exits(0).shows("forge's sandbox changed");
}

#[test]
fn a_released_servers_folder_serves_forge_and_other_clients() {
    let (workspace, mut server) = (released(), CacheServer::forge("", &[]));
    server.kill();
    workspace.shell(&format!("cp -a ../sample/server/. {}/data", server.folder.path().display()));
    server.start_again();
    assert_eq!(server.http("GET", "/ab/cdef", b""), (200, b"an object of ccache".into()));
    builds_without_a_download(&workspace, &format!("--remote-cache {}", server.url));
}

#[test]
fn a_released_bundle_is_imported() {
    let workspace = released();
    workspace.forge("cache import ../sample/bundle.tar.zst").exits(0);
    builds_without_a_download(&workspace, "--offline");
}

#[test]
fn released_summaries_merge() {
    released().forge("report --merge ../sample/part1.json ../sample/part2.json").exits(0).cases([2, 0, 0, 0]);
}

#[test]
fn a_released_forge_out_is_built_over_and_cleaned() {
    let workspace = released();
    restore_cache(&workspace);
    workspace.replace("BUILD.forge", "[\"out\"]", "[\"renamed\"]");
    workspace.forge("build :g --offline").exits(0);
    assert_eq!(workspace.listing("forge-out/g"), ["renamed"]);
    workspace.forge("clean").exits(0);
    assert!(!workspace.path("forge-out").exists());
}

#[test]
fn a_users_file_in_a_released_forge_out_outlives_the_upgrade() {
    for commands in [&["build :g --offline", "clean"][..], &["clean"]] {
        let workspace = released();
        restore_cache(&workspace);
        workspace.write("forge-out/g/results.csv", "precious");
        for command in commands {
            workspace.forge(command).exits(0);
        }
        assert_eq!(workspace.listing("forge-out/g"), ["results.csv"]);
    }
}

#[test]
fn a_released_forge_out_on_a_linked_disk_is_built_over_and_loses_nothing() {
    for is_in_the_cache in [true, false] {
        let workspace = released();
        restore_cache(&workspace);
        workspace.shell("mv forge-out ../disk; ln -s ../disk forge-out; echo precious > ../disk/g/notes");
        if !is_in_the_cache {
            workspace.write("../disk/g/out", "nobody knows whose");
        }
        workspace.replace("BUILD.forge", "cat $</data.txt", "echo new");
        assert_eq!(workspace.made(), "new\n");
        workspace.forge("clean").exits(0);
        assert_eq!(
            workspace.listing("../disk/g"),
            if is_in_the_cache { &["notes"][..] } else { &["notes", "out.kept"] }
        );
    }
}
