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
    for (part, damage) in ["blobs", "index.sqlite", "index.sqlite-wal", "snapshots"]
        .iter()
        .flat_map(|part| damages.map(|damage| (part, damage)))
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
    assert!(!workspace.cache.join("v1/index.sqlite").exists());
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

/// Each result takes a megabyte.
fn numbered() -> Workspace {
    let rules =
        "[genrule(name = 'g%d' % n, outs = ['o'], cmd = 'head -c 1M /dev/urandom > $@ # %d' % n) for n in range(9)]";
    Workspace::new(&[("BUILD.forge", rules)])
}

fn stats(workspace: &Workspace) -> serde_json::Value {
    serde_json::from_str(&workspace.run(workspace.command("cache stats --json").current_dir("/")).exits(0).stdout)
        .unwrap()
}

#[test]
fn gc_removes_what_was_used_longest_ago_and_a_build_with_nothing_to_do_is_a_use() {
    let workspace = numbered();
    for target in [":g0", ":g1", ":g2", ":g3", ":g0"] {
        workspace.forge(&format!("build {target}")).exits(0);
    }
    assert_eq!(stats(&workspace)["entries"]["count"], 4);
    workspace.forge("cache gc").exits(0);
    assert_eq!(stats(&workspace)["entries"]["count"], 4);
    workspace.forge("cache gc --max-size 2.7M").exits(0);
    assert!(stats(&workspace)["bytes"].as_u64().unwrap() < 2_800_000);
    workspace.forge("build :g0 :g3").exits(0).ran(&[]);
    workspace.forge("build :g1 :g2").exits(0).ran(&["genrule o", "genrule o"]);
}

#[test]
fn builds_keep_the_cache_to_its_size() {
    let workspace = numbered();
    workspace.user_settings("cache_size = '4M'");
    for number in 0..9 {
        workspace.forge(&format!("build :g{number}")).exits(0);
        assert!(stats(&workspace)["bytes"].as_u64().unwrap() <= 4 << 20);
    }
    workspace.forge("build :g8").exits(0).ran(&[]);
    // One that needs more than the limit still has all its results next time.
    workspace.forge("build").exits(0);
    workspace.forge("build").exits(0).ran(&[]);
}

#[test]
fn gc_beside_running_builds_breaks_none() {
    let steps = "[genrule(name = 's%d' % n, srcs = [':s%d' % (n - 1) if n else 'in'], outs = ['o'], toolchain = ':tiny', \
        cmd = 'cat $< > $@; echo %d >> $@' % n) for n in range(8)]";
    let workspace = crate::tiny_root::workspace(steps, &[]);
    std::thread::scope(|scope| {
        let builds = scope.spawn(|| {
            for round in ["a", "b", "a", "a", "c", "b"] {
                workspace.write("in", round);
                workspace.forge("build :s7").exits(0);
                assert_eq!(workspace.read("forge-out/s7/o").replace('\n', ""), format!("{round}01234567"));
            }
        });
        while !builds.is_finished() {
            let output = workspace.command("cache gc --max-size 0").output().unwrap();
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
    });
    workspace.forge("cache gc --max-size 0").exits(0);
    let stats = stats(&workspace);
    assert_eq!(["entries", "blobs", "toolchains"].map(|kind| stats[kind]["count"].as_u64().unwrap()), [0; 3]);
}

#[test]
fn verify_finds_and_removes_damage() {
    let workspace = numbered();
    workspace.forge("build :g0 :g1").exits(0);
    workspace.forge("cache verify").prints("checked 2 results and 2 files: 0 damaged\n");
    workspace.shell("blob=$(find ../the*/v1/blobs -type f | tail -1); chmod +w \"$blob\"; echo >> \"$blob\"");
    assert!(workspace.forge("cache verify").exits(1).stdout.contains("has other bytes"));
    workspace.forge("cache verify").exits(0);
    workspace.forge("build :g0 :g1").exits(0).ran(&["genrule o"]);
}

#[test]
fn the_random_name_under_which_clang_writes_its_output_is_in_no_key() {
    let keys = |draft: &str| {
        let lists = "add_custom_command(OUTPUT a.o COMMAND sh ${CMAKE_SOURCE_DIR}/write.sh)\nadd_custom_target(app DEPENDS a.o)";
        let script =
            format!("random=$(tr -d - < /proc/sys/kernel/random/uuid | head -c 8); : > {draft}; mv {draft} a.o");
        let workspace = Workspace::c_project(lists, &[("write.sh", &script)]);
        [0, 1].map(|_| {
            fs::remove_dir_all(&workspace.cache).ok();
            workspace.forge("cache export :app -o ../bundle").exits(0);
            let bundle = zstd::decode_all(fs::File::open(workspace.path("../bundle")).unwrap()).unwrap();
            let mut bundle = tar::Archive::new(bundle.as_slice());
            let names = bundle.entries().unwrap().map(|member| member.unwrap().path().unwrap().into_owned());
            Vec::from_iter(names.filter(|name| name.starts_with("entries")))
        })
    };
    let [first, second] = keys("a-$random.o.tmp");
    assert!(first.len() == 2 && first == second);
    let [first, second] = keys("other-$random.o.tmp");
    assert_ne!(first, second);
}
