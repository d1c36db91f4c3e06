//! Finding, leasing and setting aside GPUs, on `/sys`, `/proc` and `/dev` trees such as the drivers document.

mod machines;
mod truth;

use std::process::Stdio;

use crate::servers::wait_until;
use crate::workspace::Workspace;

pub const GFX90A: u32 = 90010;
pub const GFX942: u32 = 90402;
const NODES: &str = "../machine/sys/class/kfd/kfd/topology/nodes";

/// A card is sick while its name is a file in the cache `shared`, which actions can write too.
pub fn add_amd_cards(workspace: &Workspace, versions: &[u32]) {
    let probe =
        format!("['sh', '-c', 'test ! -e \"$0/$FORGE_GPU\"', '{}/v1/lasting/shared']", workspace.cache.display());
    workspace.user_settings(&format!("[gpu]\nroot = '~/machine'\nprobe = {probe}"));
    workspace.write("../machine/dev/kfd", "");
    workspace.write("../machine/sys/module/amdgpu/version", "6.10.5\n");
    workspace.write(&format!("{NODES}/0/properties"), "cpu_cores_count 64\nsimd_count 0\ngfx_target_version 0\n");
    for (index, version) in versions.iter().enumerate() {
        let minor = 128 + index;
        let properties = format!(
            "cpu_cores_count 0\nsimd_count 1216\nsimd_per_cu 4\ngfx_target_version {version}\nvendor_id 4098\n\
             device_id 29857\ndrm_render_minor {minor}\nfw_version 150\ncapability 746037888\n"
        );
        workspace.write(&format!("{NODES}/{}/properties", index + 1), &properties);
        workspace.write(&format!("../machine/dev/dri/renderD{minor}"), "");
    }
}

#[test]
fn without_its_card_a_test_builds_counts_as_not_run_and_stops_nothing_else() {
    let workspace = crate::gtest::workspace("gpu = 'gfx942', shards = 2");
    workspace.append("BUILD.forge", "gtest(name = 'cpu', binary = 'program')");
    add_amd_cards(&workspace, &[GFX90A]);
    workspace.forge("build :t").exits(0);
    for _ in 0..2 {
        let outcome = workspace.forge("test :all --junit junit.xml");
        outcome
            .exits(5)
            .says("//:t needs a gfx942 GPU, and this machine has none (4 cases not run)")
            .cases([3, 0, 3, 4]);
        outcome.says("this machine has renderD128 (gfx90a:sramecc+, AMD [74a1], 304 compute units, driver 6.10.5");
        assert_eq!(workspace.read("junit.xml").matches("<error").count(), 4);
    }
    workspace.replace("BUILD.forge", "shards = 2", "env = {'MODE': 'crash_at_start'}");
    workspace.forge("test :t").exits(5).says("needs a gfx942 GPU").cases([0, 0, 0, 1]);
}

#[test]
fn a_pass_holds_only_for_the_same_model_features_size_and_driver() {
    let workspace = crate::gtest::workspace("gpu = ['sm_90', 'gfx942']");
    add_amd_cards(&workspace, &[GFX942]);
    let (properties, everything) = (format!("{NODES}/1/properties"), ["list program", "test program"]);
    workspace.forge("test :t").exits(0).ran(&everything);
    for (file, old, new) in [
        (properties.as_str(), "29857", "29856"),
        (&properties, "1216", "912"),
        (&properties, "746037888", "678929024"),
        ("../machine/sys/module/amdgpu/version", "6.10", "6.12"),
    ] {
        workspace.replace(file, old, new);
        workspace.forge("test :t").exits(0).ran(&everything);
        workspace.replace(file, new, old);
        workspace.forge("test :t").exits(0).ran(&[]);
    }
    add_amd_cards(&workspace, &[GFX90A, GFX942]);
    workspace.forge("test :t").exits(0).ran(&[]);
    add_amd_cards(&workspace, &[GFX90A, GFX90A]);
    workspace.forge("test :t --no-cache-tests").exits(5).cases([0, 0, 1, 4]);
}

#[test]
fn an_action_sees_its_own_cards_and_no_others() {
    for (attributes, seen) in [
        ("", "/dev/dri/* /dev/kfd*"),
        ("gpu = 'gfx90a:xnack+',", "/dev/dri/renderD129 /dev/kfd 1"),
        ("gpu = 'any', resources = {'gpu': 2},", "/dev/dri/renderD128 /dev/dri/renderD130 /dev/kfd"),
    ] {
        let workspace =
            Workspace::genrule(&format!("{attributes} cmd = 'echo /dev/dri/* /dev/kfd* $${{HSA_XNACK-}} > $@'"), &[]);
        add_amd_cards(&workspace, &[GFX942, GFX90A, GFX942]);
        assert_eq!(workspace.made().trim(), seen);
    }
    for (attributes, complaint) in
        [("gpu = 'mi300'", "`mi300` names no GPU"), ("resources = {'gpu': 1.5}", "1.5 is no amount")]
    {
        Workspace::genrule(&format!("cmd = '', {attributes}"), &[]).forge("build").exits(2).says(complaint);
    }
}

/// The most actions that were on each card at once, when three processes each run four. The first `together` wait
/// for each other, so the run ends only if that many can hold a card at once.
fn peaks(share: &str, together: usize) -> Vec<usize> {
    let rule = format!(
        "[genrule(name = 'g%d' % i, outs = ['out'], resources = {{'gpu': {share}}}, caches = {{'shared': '/shared'}}, timeout = 100,
    cmd = 'echo + /dev/dri/* >> /shared/log; until [ $$(grep -c + /shared/log) -ge {together} ]; do sleep 0.05; done; ' +
        'sleep 0.2; echo - /dev/dri/* >> /shared/log; touch $@') for i in range(12)]"
    );
    let workspace = Workspace::new(&[("BUILD.forge", &rule)]);
    add_amd_cards(&workspace, &[GFX942, GFX942]);
    let start = |first: usize| {
        let targets: String = (first..first + 4).map(|index| format!(" :g{index}")).collect();
        workspace.command(&format!("build -j4 {targets}")).stderr(Stdio::piped()).spawn().unwrap()
    };
    for output in [0, 4, 8].map(start).map(|forge| forge.wait_with_output().unwrap()) {
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    }
    let log = std::fs::read_to_string(workspace.cache.join("v1/lasting/shared/log")).unwrap();
    let peak = |card| {
        let steps = log.lines().filter(|line| line.ends_with(card));
        let on_it = steps.scan(0, |now, line| {
            *now = if line.starts_with('+') { *now + 1 } else { *now - 1 };
            Some(*now)
        });
        on_it.max().unwrap()
    };
    ["128", "129"].map(peak).into()
}

#[test]
fn leases_hold_across_processes_and_shares_add_up_to_one_card() {
    assert_eq!(peaks("1", 2), [1, 1]);
    assert_eq!(peaks("0.25", 8), [4, 4]);
}

#[test]
fn a_lease_ends_with_its_process() {
    let workspace = Workspace::genrule(
        "gpu = 'any', caches = {'shared': '/s'}, cmd = 'if mkdir /s/first; then sleep 600; fi; touch $@'",
        &[],
    );
    add_amd_cards(&workspace, &[GFX942]);
    let mut holder = workspace.command("build").stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| workspace.cache.join("v1/lasting/shared/first").exists());
    let log = std::fs::File::create(workspace.path("../log")).unwrap();
    let mut waiter = workspace.command("build").stderr(log).spawn().unwrap();
    wait_until(|| workspace.read("../log").contains("waiting for a device"));
    holder.kill().and_then(|()| holder.wait()).unwrap();
    assert!(waiter.wait().unwrap().success());
}

#[test]
fn a_card_that_falls_sick_is_set_aside_for_all_and_no_test_is_blamed() {
    let script = "#!/bin/bash\ncard=$(basename /dev/dri/*)
        if [ $# = 0 ] && grep -q $card breaks; then touch /shared/$card; $(cat how); fi\nexec ./program \"$@\"";
    for how in ["kill -SEGV 0", "sleep 600"] {
        let workspace =
            crate::gtest::workspace("gpu = 'gfx942', shards = 3, timeout = 5, caches = {'shared': '/shared'}");
        workspace.replace("BUILD.forge", "'program'", "'wrapper'");
        [("wrapper", script), ("breaks", "renderD128"), ("how", how)]
            .iter()
            .for_each(|(name, text)| workspace.write(name, text));
        add_amd_cards(&workspace, &[GFX942, GFX942]);
        workspace.forge("test :t").exits(0).says("the GPU renderD128 (gfx942) is set aside").cases([3, 0, 2, 0]);

        // The next process takes the first one's word, and then has no card left.
        std::fs::remove_file(workspace.cache.join("v1/lasting/shared/renderD128")).unwrap();
        workspace.write("breaks", "renderD129");
        workspace
            .forge("test :t")
            .exits(5)
            .says("no healthy one is left")
            .says("(4 cases not run)")
            .cases([0, 0, 1, 4]);
    }
}

#[test]
fn a_card_is_probed_before_its_first_use_and_a_failure_on_a_healthy_one_is_the_tests() {
    let workspace = crate::gtest::workspace("gpu = 'gfx942', env = {'MODE': 'crash'}");
    add_amd_cards(&workspace, &[GFX942]);
    workspace.forge("test :t").exits(3);
    std::fs::create_dir_all(workspace.path("../machine/sys/class/drm/renderD128/device")).unwrap();
    std::fs::write(workspace.path("../machine/sys/class/drm/renderD128/device/config"), [0xff; 64]).unwrap();
    workspace.forge("test :t").exits(5).says("does not answer on the PCI bus").ran(&[]);
}
