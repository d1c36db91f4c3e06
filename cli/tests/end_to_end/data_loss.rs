//! forge removes or overwrites only what it can tell that it made.

use crate::servers::CacheServer;
use crate::workspace::Workspace;

/// Its output is named by the parameter `name`.
fn workspace() -> Workspace {
    Workspace::new(&[("BUILD.forge", "genrule(name = 'g', outs = [param('name', 'out')], cmd = 'echo made > $@')")])
}

#[test]
fn a_build_and_a_clean_keep_the_users_files_on_a_linked_disk() {
    let workspace = workspace();
    let own = ["../disk/g/notes", "../disk/g/deep/notes", "../disk/thesis"];
    own.iter().for_each(|path| workspace.write(path, "precious"));
    workspace.shell("ln -s ../disk forge-out");
    workspace.forge("build --param name=earlier").exits(0);
    assert_eq!(workspace.made(), "made\n");
    assert_eq!(workspace.listing("../disk/g"), ["deep", "deep/notes", "notes", "out"]);

    workspace.replace("BUILD.forge", "echo made", "false");
    workspace.forge("build").exits(1);
    assert!(!workspace.path("../disk/g/out").exists());
    workspace.replace("BUILD.forge", "false", "echo made");
    workspace.made();
    workspace.forge("clean").exits(0).says("what forge did not make stays");
    assert_eq!(workspace.listing("../disk"), [".forge-files", "g", "g/deep", "g/deep/notes", "g/notes", "thesis"]);
    assert!(own.iter().all(|path| workspace.read(path) == "precious"));
}

#[test]
fn a_file_saved_beside_an_output_outlives_builds_and_cleans() {
    let workspace = workspace();
    workspace.made();
    workspace.write("forge-out/g/results.csv", "precious");
    workspace.forge("build --param name=other --junit forge-out/reports/junit.xml").exits(0);
    workspace.forge("report").exits(0);
    workspace.forge("clean").exits(0);
    assert_eq!(workspace.listing("forge-out"), [".forge-files", ".gitignore", "g", "g/results.csv"]);
    workspace.shell("rm forge-out/g/results.csv");
    workspace.forge("clean").exits(0);
    assert!(!workspace.path("forge-out").exists());
}

#[test]
fn what_is_in_the_way_of_an_output_stops_the_build() {
    for obstacle in ["g/out", "g", "g/out/inside"] {
        let workspace = workspace();
        workspace.write(&format!("../disk/{obstacle}"), "precious");
        workspace.shell("ln -s ../disk forge-out");
        workspace.forge("build").exits(2).says("is in the way of an output, and forge did not make it");
        workspace.forge("clean").exits(0);
        assert_eq!(workspace.read(&format!("../disk/{obstacle}")), "precious");
    }
}

#[test]
fn a_forge_out_that_was_restored_without_its_list_is_built_over_and_loses_nothing() {
    let workspace = workspace();
    workspace.made();
    workspace.shell("rm forge-out/.forge-files forge-out/.gitignore");
    workspace.replace("BUILD.forge", "echo made", "echo again");
    assert_eq!(workspace.made(), "again\n");
    assert_eq!(workspace.listing("forge-out/g"), ["out"]);

    workspace
        .shell("rm forge-out/.forge-files forge-out/.gitignore; rm forge-out/g/out; echo precious > forge-out/g/out");
    workspace.forge("build").exits(0).says("out.kept");
    workspace.forge("clean").exits(0);
    assert_eq!(workspace.read("forge-out/g/out.kept"), "precious\n");
}

#[test]
fn a_list_of_outputs_leads_neither_out_of_its_folder_nor_through_a_link() {
    let workspace = workspace();
    workspace.write("../home/file", "precious");
    workspace.write("forge-out/.forge-files", "forge outputs 1\n../../home/file\0link/file\0");
    workspace.shell("ln -s ../../home forge-out/link");
    workspace.forge("clean").exits(0);
    assert_eq!(workspace.read("../home/file"), "precious");
}

#[test]
fn links_that_a_checkout_has_put_at_forges_own_names_are_not_followed() {
    let workspace = Workspace::c_project("add_executable(app main.c)", &[("main.c", "int main() {}")]);
    workspace.write("../precious", "precious");
    workspace.shell(
        "mkdir -p forge-out/.compdb; ln -s ../../../precious forge-out/.compdb/compile_commands.json
        for name in report.html coverage.info .forge-unfinished; do ln -s ../../precious forge-out/$name; done
        ln -s ../../absent forge-out/.gitignore; ln -s forge-out/mine.json compile_commands.json",
    );
    workspace.forge("build").exits(0);
    for command in ["report", "coverage"] {
        workspace.forge(command).exits(2);
    }
    workspace.forge("compdb").exits(0);
    workspace.forge("clean").exits(0);
    assert_eq!(workspace.read("../precious"), "precious");
    assert!(!workspace.path("../absent").exists() && workspace.path("compile_commands.json").is_symlink());
}

#[test]
fn a_report_replaces_only_an_earlier_one_of_its_format() {
    let workspace = workspace();
    workspace.made();
    let commands = [
        "build --junit",
        "build --summary-json",
        "build --memory-svg",
        "report -o",
        "report --trace",
        "cache export -o",
    ];
    for command in commands {
        workspace.write("../notes", "precious");
        workspace.forge(&format!("{command} ../notes")).exits(2).says("so forge does not replace it");
        assert_eq!(workspace.read("../notes"), "precious");
        workspace.write("../notes", "");
        for _ in 0..2 {
            workspace.forge(&format!("{command} ../notes")).exits(0);
        }
    }
    workspace.write("../log", "earlier lines\n");
    workspace.in_a_shell("forge build --junit /dev/stdout >> ../log").exits(0);
    assert!(workspace.read("../log").starts_with("earlier lines\n<?xml"));
}

#[test]
fn a_folder_that_is_named_as_the_cache_keeps_what_else_is_in_it() {
    let workspace = workspace();
    let hash = "0".repeat(64);
    let own =
        ["v1/scratch/Photos/a", "v1/snapshots/a.jpg", &format!("v1/blobs/sha256/{hash}"), "v1/roots/files/a", "b"];
    own.iter().for_each(|path| workspace.write(&format!("../data/{path}"), "precious"));
    for command in ["build", "cache verify", "cache gc --max-size 1K", "clean --cache"] {
        workspace.forge(&format!("{command} --cache-dir ../data")).exits(0);
    }
    assert!(own.iter().all(|path| workspace.read(&format!("../data/{path}")) == "precious"));

    workspace.write("../api/v1/users.json", "precious");
    for command in ["build", "clean --cache"] {
        workspace.forge(&format!("{command} --cache-dir ../api")).exits(5).says("is no cache of forge's");
    }
    assert_eq!(workspace.listing("../api"), ["v1", "v1/users.json"]);
}

#[test]
fn a_server_removes_only_its_own_unfinished_uploads() {
    let mut server = CacheServer::forge("", &[]);
    server.kill();
    let [own, users] =
        [".tmpAb12Cd", "letter"].map(|name| server.folder.path().join("data/server-1/incoming").join(name));
    [&own, &users].iter().for_each(|path| std::fs::write(path, "bytes").unwrap());
    server.start_again();
    assert!(!own.exists() && users.exists());
}
