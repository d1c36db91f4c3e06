//! The cache is only ever an optimisation.

use std::fs;

use crate::workspace::Workspace;

const CHAIN: &str = "genrule(name = 'a', outs = ['a'], cmd = 'echo a > $@; echo a warning')\n\
    genrule(name = 'b', srcs = [':a', 'in'], outs = ['b'], cmd = 'cat $(SRCS) > $@')";

#[test]
fn a_build_recovers_from_any_damaged_part_of_the_cache() {
    let truncate = |path: &std::path::Path| fs::write(path, &fs::read(path).unwrap()[..1]).unwrap();
    let garble = |path: &std::path::Path| {
        fs::write(path, fs::read(path).unwrap().iter().map(|byte| !byte).collect::<Vec<_>>()).unwrap()
    };
    let damages: [&dyn Fn(&std::path::Path); 3] = [&|path| fs::remove_file(path).unwrap(), &truncate, &garble];
    for (part, damage) in
        ["blobs", "index.sqlite", "snapshots"].iter().flat_map(|part| damages.map(|damage| (part, damage)))
    {
        let workspace = Workspace::new(&[("BUILD.forge", CHAIN), ("in", "1")]);
        workspace.forge("build :b").exits(0);
        for file in walkdir::WalkDir::new(workspace.cache.join("v1").join(part))
            .into_iter()
            .flatten()
            .filter(|entry| entry.file_type().is_file())
        {
            workspace.set_mode(file.path().to_str().unwrap(), 0o644);
            damage(file.path());
        }
        workspace.write("in", "2");
        workspace.forge("build :b").exits(0);
        assert_eq!(workspace.read("forge-out/b/b"), "a\n2", "{part}");
        workspace.forge("build :b").exits(0).ran(&[]);
    }
}

#[test]
fn a_build_with_nothing_to_do_opens_no_index() {
    let workspace = Workspace::new(&[("BUILD.forge", CHAIN), ("in", "1")]);
    workspace.forge("build :b").exits(0);
    fs::remove_file(workspace.cache.join("v1/index.sqlite")).unwrap();
    workspace.write("unrelated", "");
    workspace.forge("build :b").exits(0).ran(&[]);
    workspace.append("BUILD.forge", "\n# Untouched actions are answered by the snapshot too.");
    workspace.forge("build :b").exits(0).ran(&[]);
    assert!(!workspace.cache.join("v1/index.sqlite").exists());
}

#[test]
fn builds_in_several_checkouts_share_a_new_cache_at_once() {
    let build = "[genrule(name = 'g%d' % n, outs = ['o'], cmd = 'echo %d > $@' % n) for n in range(12)]";
    let mut checkouts: Vec<_> = (0..3).map(|_| Workspace::new(&[("BUILD.forge", build)])).collect();
    let cache = checkouts[0].cache.clone();
    checkouts.iter_mut().for_each(|checkout| checkout.cache.clone_from(&cache));
    std::thread::scope(|scope| {
        for checkout in checkouts.iter().chain(&checkouts[..1]) {
            scope.spawn(|| {
                let output = checkout.command("build").output().unwrap();
                assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
                assert_eq!(checkout.read("forge-out/g7/o"), "7\n");
            });
        }
    });
}

#[test]
fn no_cache_runs_every_time() {
    let workspace = Workspace::genrule("tags = ['no-cache'], cmd = 'touch $@'", &[]);
    for _ in 0..3 {
        workspace.forge("build").exits(0).ran(&["genrule out"]);
    }
}

#[test]
fn the_job_count_and_a_longer_timeout_are_in_no_key() {
    let workspace = Workspace::genrule("timeout = 50, cmd = 'sleep 1.2; echo $(JOBS) > $@'", &[]);
    workspace.forge("build -j 3").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "3\n");
    workspace.replace("BUILD.forge", "50", "60");
    workspace.forge("build -j 1").exits(0).ran(&[]);
    workspace.replace("BUILD.forge", "60", "1");
    workspace.forge("build").exits(1).says("timed out after 1 s");
}
