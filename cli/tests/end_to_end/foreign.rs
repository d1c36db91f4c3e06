//! Builds that are one action, and what they take.

use crate::servers::PEERS;
use crate::workspace::{PATH, Workspace};

fn with_peers(workspace: &Workspace) {
    let peers = PEERS.parent().unwrap().display();
    let env = format!("{{'PATH': '{PATH}:{peers}/bin', 'PEERS': '{peers}'}}");
    workspace.append("BUILD.forge", &format!("host_toolchain(name = 'peers', paths = ['{peers}'], env = {env})"));
}

#[test]
fn sccache_spares_the_compiles_that_an_edit_leaves_alone() {
    let cmd = "make -s -C project; project/app > $@; sccache --show-stats | grep -E \"^Cache (hits|misses)  \" | tr -s \" \" >> $@";
    let workspace = Workspace::genrule(
        &format!("srcs = ['project'], sccache = True, toolchain = ':peers', cmd = '{cmd}'"),
        &[
            ("project/Makefile", "CFLAGS = -Ifirst -Isecond\napp: app.o other.o"),
            ("project/app.c", "#include <stdio.h>\n#include <word.h>\nint main() { puts(WORD); }"),
            ("project/other.c", "int other;"),
            ("project/second/word.h", "#define WORD \"second\""),
        ],
    );
    with_peers(&workspace);
    assert_eq!(workspace.made(), "second\nCache hits 0\nCache misses 2\n");
    workspace.write("project/first/word.h", "#define WORD \"first\"");
    assert_eq!(workspace.made(), "first\nCache hits 1\nCache misses 1\n");
    workspace.replace("BUILD.forge", "toolchain = ':peers', ", "");
    workspace.forge("build :g").exits(1).says("sccache: command not found");
}

#[test]
fn a_bazel_build_is_one_action() {
    let rule = "def _impl(ctx):\n    out = ctx.actions.declare_file('out')\n    ctx.actions.write(out, 'from bazel')\n    \
        return [DefaultInfo(files = depset([out]))]\nmade = rule(_impl)";
    let cmd = "cd project; JAVA_HOME=$$PEERS/lib/jvm bazel-real --batch build :made --noenable_bzlmod --repository_disable_download \
        --host_platform=:here --platforms=:here 2>&1; cp bazel-bin/out $@";
    let workspace = Workspace::genrule(
        &format!("srcs = ['project'], toolchain = ':peers', cmd = '{cmd}'"),
        &[
            ("project/WORKSPACE", ""),
            ("project/a.bzl", rule),
            ("project/BUILD", "load(':a.bzl', 'made')\nmade(name = 'made')\nplatform(name = 'here')"),
        ],
    );
    with_peers(&workspace);
    assert_eq!(workspace.made(), "from bazel");
    workspace.forge("build :g").exits(0).ran(&[]);
}

#[test]
fn memory_is_recorded_and_drawn_over_time() {
    let hog = "python3 -c \"import time; time.sleep(0.3); held = b\\'x\\' * (80 << 20); time.sleep(1)\"";
    let workspace = Workspace::genrule(&format!("cmd = '{hog} & {hog}; wait; touch $@'"), &[]);
    let outcome = workspace.forge("build --memory-svg memory.svg");
    assert!((160 << 20..220 << 20).contains(&outcome.exits(0).summary["ran"][0]["peak_memory"].as_u64().unwrap()));
    let text = workspace.read("memory.svg");
    let document = roxmltree::Document::parse(&text).unwrap();
    let points = document.descendants().find_map(|node| node.attribute("points")).unwrap().split_whitespace();
    let heights = Vec::from_iter(points.map(|point| point.split_once(',').unwrap().1.parse::<f64>().unwrap()));
    assert!(heights[0] > 300.0 && heights.iter().any(|height| *height < 130.0), "{heights:?}");
    workspace.forge("build --memory-svg memory.svg").exits(0).says("tag the target `no-cache`");
    workspace.replace("BUILD.forge", "touch", "touch ");
    assert!(workspace.forge("build").exits(0).summary["ran"][0]["peak_memory"].as_u64().unwrap() > 80 << 20);
}
