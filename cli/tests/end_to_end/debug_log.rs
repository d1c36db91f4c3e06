//! `FORGE_LOG`. That the log holds no secret is tested in `leaks.rs`.

use crate::servers::CacheServer;
use crate::workspace::Workspace;

#[test]
fn the_debug_log_shows_phases_lookups_and_remote_calls() {
    let server = CacheServer::forge("", &[]);
    let workspace = Workspace::genrule("cmd = 'echo made > $@'", &[]);
    let build =
        |level: &str| workspace.run(server.command(&workspace, "build --remote-upload").env("FORGE_LOG", level));

    let first = build("debug");
    first.exits(0).says("lookup: miss").says("remote call");
    for phase in ["load and analyse", "schedule", "write forge-out"] {
        let is_its_end = |line: &str| line.contains(phase) && line.contains("close time.busy=");
        assert!(first.stderr.lines().any(is_its_end), "{phase}: {}", first.stderr);
    }
    build("debug").exits(0).says("lookup: hit");
    assert!(!build("").exits(0).stderr.contains("DEBUG"));
    build("loud").exits(2).says("FORGE_LOG names no log level");
}
