//! Builds that are interrupted, and files that change under them.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use crate::servers::wait_until;
use crate::workspace::{Workspace, sandboxes};

pub fn processes_named(name: &str) -> Vec<String> {
    let is_named = |id: &String| {
        std::fs::read(format!("/proc/{id}/cmdline")).is_ok_and(|line| line.starts_with(format!("{name}\0").as_bytes()))
    };
    std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .map(|entry| entry.file_name().to_string_lossy().into_owned())
        .filter(is_named)
        .collect()
}

/// A name for the processes of one test.
pub fn marker(word: &str) -> String {
    format!("forge-test-{}-{word}", std::process::id())
}

fn start(workspace: &Workspace, marker: &str, sandbox: &str) -> Child {
    let forge = workspace.command(&format!("build --sandbox {sandbox}")).stderr(Stdio::piped()).spawn().unwrap();
    wait_until(|| !processes_named(marker).is_empty());
    forge
}

pub fn signal(name: &str, process: &str) {
    assert!(Command::new("sh").args(["-c", &format!("kill -{name} {process}")]).status().unwrap().success());
}

fn hiding_sleeper(marker: &str) -> Workspace {
    Workspace::genrule(
        &format!("cmd = '''touch $@; trap '' INT TERM; setsid bash -c 'exec -a {marker} sleep 600' & wait'''"),
        &[],
    )
}

#[test]
fn ctrl_c_leaves_no_process_and_no_result() {
    let marker = marker("interrupt");
    let workspace = hiding_sleeper(&marker);
    for (sandbox, name) in sandboxes().iter().flat_map(|sandbox| [(sandbox, "INT"), (sandbox, "TERM")]) {
        let forge = start(&workspace, &marker, sandbox);
        signal(name, &forge.id().to_string());
        let (asked, outcome) = (Instant::now(), workspace.outcome(forge.wait_with_output().unwrap()));
        assert!(asked.elapsed() < Duration::from_secs(2));
        assert_eq!(outcome.exits(130).summary["exit"], 130);
        assert_eq!(processes_named(&marker), [""; 0]);
        assert!(!workspace.path("forge-out/g").exists());
    }
}

#[test]
fn killing_forge_ends_its_actions_and_the_next_build_clears_up() {
    let marker = marker("kill");
    let workspace = hiding_sleeper(&marker);
    for sandbox in sandboxes() {
        let mut forge = start(&workspace, &marker, &sandbox);
        forge.kill().unwrap();
        forge.wait().unwrap();
        wait_until(|| processes_named(&marker).is_empty() && workspace.leftovers().is_empty());
    }
    workspace.replace("BUILD.forge", "& wait", "&");
    workspace.forge("build").exits(0);
    assert_eq!(processes_named(&marker), [""; 0], "what an action leaves running ends with it");
    assert_eq!(std::fs::read_dir(workspace.cache.join("v1/scratch")).unwrap().count(), 0);
}

#[test]
fn a_source_that_changes_under_an_action_voids_the_run() {
    let marker = marker("edit");
    let command = format!("cat $< > $@; if grep -q old $@; then (exec -a {marker} sleep 600) || true; fi");
    for sandbox in sandboxes() {
        let workspace = Workspace::genrule(&format!("srcs = ['in'], cmd = '{command}'"), &[("in", "old")]);
        let forge = start(&workspace, &marker, &sandbox);
        workspace.write("in", "new");
        signal("TERM", &processes_named(&marker)[0]);
        workspace.outcome(forge.wait_with_output().unwrap()).exits(0).ran(&["genrule out"]);
        assert_eq!(workspace.read("forge-out/g/out"), "new");
    }
}

#[test]
fn a_source_that_is_edited_and_edited_back_under_an_action_is_not_kept_as_edited() {
    let [before, after] = ["before", "after"].map(marker);
    let pause = |name: &str| format!("(exec -a {name} sleep 600) || true");
    // The file is open when it changes, and its end is read only then.
    let command = format!(
        "exec 5< $<; if mkdir /tmp/runs/first; then head -c 1 <&5; {}; (printf o; cat <&5) > $@; {}; else cat <&5 > $@; fi",
        pause(&before),
        pause(&after)
    );
    for sandbox in sandboxes() {
        let attributes = format!("srcs = ['in'], caches = {{'runs': '/tmp/runs'}}, cmd = '{command}'");
        let workspace = Workspace::genrule(&attributes, &[("in", "old")]);
        workspace.shell("truncate -s 9M in; echo old >> in");
        let forge = start(&workspace, &before, &sandbox);
        workspace.shell("cp -p in ../kept; printf new | dd of=in bs=1M seek=9 conv=notrunc; touch -r ../kept in");
        signal("TERM", &processes_named(&before)[0]);
        wait_until(|| !processes_named(&after).is_empty());
        workspace.shell("cat ../kept > in; touch -r ../kept in");
        processes_named(&after).iter().for_each(|process| signal("TERM", process));
        workspace.outcome(forge.wait_with_output().unwrap()).exits(0);
        assert!(workspace.read("forge-out/g/out") == workspace.read("in"), "{sandbox}");
    }
}
