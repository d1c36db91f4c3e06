//! GPU machines as schedulers, containers and drivers leave them.

use super::{GFX90A, GFX942, add_amd_cards};
use crate::workspace::{FORGE, Outcome, PATH, Workspace};

const NVIDIA_SMI: &str = r#"#!/bin/sh
case "$1 $2" in
  '--query ') printf 'GPU 00000000:%s:00.0\n    Minor Number  : %s\n    PCI\n        Bus Id  : 00000000:%s:00.0\n' 18 0 18 2A 1 2A;;
  *18:00*uuid*) echo 'GPU-a1, 8.0, 580.1, 0x20B210DE, 81920 MiB, Disabled, NVIDIA A100';;
  *uuid*) echo 'GPU-b2, 9.0, 580.1, 0x233010DE, 81559 MiB, Disabled, NVIDIA H100';;
  *) echo '0 MiB, 30, 0 %';;
esac"#;

/// A genrule on a machine with an sm_80 and an sm_90.
fn on_nvidia_cards(attributes: &str) -> Workspace {
    let files = [("../machine/usr/lib/libcuda.so.580.1", "driver"), ("../bin/nvidia-smi", NVIDIA_SMI)];
    let workspace = Workspace::genrule(attributes, &files);
    workspace.user_settings("[gpu]\nroot = '~/machine'");
    workspace
        .shell("cd ../machine; ln -s libcuda.so.580.1 usr/lib/libcuda.so.1; mkdir dev; touch dev/nvidia{0,1,ctl,-uvm}");
    for (minor, bus) in ["0000:18:00.0", "0000:2a:00.0"].iter().enumerate() {
        let information =
            format!("Model: \t\t NVIDIA\nIRQ:   \t\t 18\nBus Location: \t {bus}\nDevice Minor: \t {minor}\n");
        workspace.write(&format!("../machine/proc/driver/nvidia/gpus/{bus}/information"), &information);
    }
    workspace
}

fn build_with(workspace: &Workspace, variables: &[(&str, &str)]) -> Outcome {
    let path = format!("{}/bin:{PATH}", workspace.home.path().display());
    workspace.run(workspace.command("build :g").env("PATH", path).envs(variables.iter().copied()))
}

#[test]
fn an_nvidia_card_brings_its_drivers_libraries() {
    let show =
        "cmd = '(echo /dev/nvidia* $$CUDA_VISIBLE_DEVICES; cd $$LD_LIBRARY_PATH; echo *; cat libcuda.so.1) > $@'";
    let workspace = on_nvidia_cards(&format!("gpu = 'sm_90', {show}"));
    workspace.shell("cd ../machine/usr/lib; touch libnvidia-nvvm70.so.4 libnvidia-ml.so.535.2 libcudart.so.12");
    build_with(&workspace, &[]).exits(0);
    let libraries = "libcuda.so.1 libcuda.so.580.1 libnvidia-nvvm70.so.4";
    let expected = format!("/dev/nvidia-uvm /dev/nvidia1 /dev/nvidiactl GPU-b2\n{libraries}\ndriver");
    assert_eq!(workspace.read("forge-out/g/out"), expected);
    build_with(&workspace, &[]).exits(0).ran(&[]);
    workspace.replace("../bin/nvidia-smi", "H100", "H200");
    workspace.replace("../bin/nvidia-smi", "30,", "[GPU requires reset],");
    build_with(&workspace, &[]).exits(5).says("nvidia-smi says [GPU requires reset]").ran(&[]);
}

#[test]
fn nvidias_cards_are_found_after_a_boot_and_where_proc_hides_them() {
    let workspace = on_nvidia_cards("gpu = 'sm_90', tags = ['no-cache'], cmd = 'echo /dev/nvidia* > $@'");
    workspace.shell("cd ../machine; rm -r proc dev/nvidia-uvm");
    build_with(&workspace, &[]).exits(5).says("run `nvidia-modprobe -u -c=0`");
    workspace.write("../bin/nvidia-modprobe", "#!/bin/sh\n[ \"$*\" = '-u -c=0' ] && touch ~/machine/dev/nvidia-uvm");
    build_with(&workspace, &[]).exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "/dev/nvidia-uvm /dev/nvidia1 /dev/nvidiactl\n");
}

#[test]
fn only_the_cards_that_the_caller_was_given_are_used() {
    let rule = "gpu = 'any', tags = ['no-cache'], cmd = 'echo /dev/dri/* /dev/nvidia? > $@'";
    let nvidia = on_nvidia_cards(rule);
    let amd = Workspace::genrule(rule, &[]);
    add_amd_cards(&amd, &[GFX942, GFX942, GFX942]);
    amd.append("../machine/sys/class/kfd/kfd/topology/nodes/2/properties", "unique_id 255\n");
    let [rocr, hip, cuda] = ["ROCR", "HIP", "CUDA"].map(|start| format!("{start}_VISIBLE_DEVICES"));
    for (workspace, variables, card) in [
        (&nvidia, &[(&*cuda, "1")][..], Some("nvidia1")),
        (&nvidia, &[(&cuda, "GPU-b")], Some("nvidia1")),
        (&nvidia, &[(&cuda, "-1,1")], None),
        (&nvidia, &[(&rocr, "")], Some("nvidia0")),
        (&amd, &[(&rocr, "2")], Some("renderD130")),
        (&amd, &[(&rocr, "GPU-00000000000000ff")], Some("renderD129")),
        (&amd, &[(&rocr, "2,1"), (&hip, "1")], Some("renderD129")),
        (&amd, &[(&cuda, "1")], Some("renderD129")),
        (&amd, &[(&rocr, "")], None),
    ] {
        let outcome = build_with(workspace, variables);
        match card {
            Some(card) => {
                assert!(outcome.exits(0).stdout.is_empty() && workspace.read("forge-out/g/out").contains(card))
            }
            None => _ = outcome.exits(5).says("_VISIBLE_DEVICES=").says("leaves out"),
        }
    }
}

#[test]
fn a_user_without_permission_quarantines_nothing() {
    for device in ["kfd", "dri/renderD128"] {
        let workspace = Workspace::genrule("gpu = 'any', cmd = 'touch $@'", &[]);
        add_amd_cards(&workspace, &[GFX942]);
        workspace.set_mode(&format!("../machine/dev/{device}"), 0o000);
        // As user 1 it has no capability that would override the mode.
        let outcome = workspace.on_a_changed_machine(&format!("unshare --map-user=1 --map-group=1 '{FORGE}' build"));
        outcome.exits(5).says("Permission denied").says("`render`");
        workspace.set_mode(&format!("../machine/dev/{device}"), 0o666);
        workspace.forge("build").exits(0);
    }
}

/// `/dev/kfd` is a folder for a second, and so refuses to be opened.
#[test]
fn another_cards_reset_neither_fails_a_test_nor_quarantines_its_card() {
    let script =
        "#!/bin/sh\ncat /dev/kfd; if mkdir /s/first; then until [ -e /s/locked ]; do sleep 0.05; done; exit 1; fi";
    let rule = "sh_test(name = 't', src = 't.sh', gpu = 'any', caches = {'shared': '/s'})";
    let workspace = Workspace::new(&[("BUILD.forge", rule), ("t.sh", script)]);
    add_amd_cards(&workspace, &[GFX942]);
    let forge = workspace.command("test").stderr(std::process::Stdio::piped()).spawn().unwrap();
    let shared = workspace.cache.join("v1/lasting/shared");
    crate::servers::wait_until(|| shared.join("first").exists());
    let lock = format!("cd ../machine/dev; mv kfd real; mkdir kfd; touch '{}/locked'", shared.display());
    workspace.shell(&format!("{lock}; sleep 2; rmdir kfd; mv real kfd"));
    let outcome = workspace.outcome(forge.wait_with_output().unwrap());
    outcome.exits(0).says("was resetting a card").judges(&[("t.sh", "flaky")]);
    assert!(!workspace.listing("../machine/dev/shm").iter().any(|name| name.ends_with(".sick")));
}

#[test]
fn the_topology_names_only_the_leased_architecture_and_no_action_sees_the_pci_bus() {
    let show =
        "grep -h \"target_version [1-9]\" /sys/class/kfd/kfd/topology/nodes/*/properties; ls /proc/bus/pci/* || true";
    let workspace = Workspace::genrule(&format!("gpu = 'gfx90a', cmd = '({show}) > $@'"), &[]);
    add_amd_cards(&workspace, &[GFX942, GFX90A]);
    assert_eq!(workspace.made(), "gfx_target_version 90010\n");
}

#[test]
fn a_targets_own_xnack_is_kept_or_refused() {
    let rule = |gpu: &str| format!("gpu = '{gpu}', env = {{'HSA_XNACK': '1'}}, cmd = 'echo $$HSA_XNACK > $@'");
    let workspace = Workspace::genrule(&rule("gfx942"), &[]);
    // The second card turns xnack off for all.
    add_amd_cards(&workspace, &[GFX942, 100_300]);
    assert_eq!(workspace.made(), "1\n");
    Workspace::genrule(&rule("gfx942:xnack-"), &[]).forge("build").exits(2).says("HSA_XNACK contradicts");
}

#[test]
fn a_pinned_toolchains_compat_libraries_serve_only_an_older_driver() {
    let workspace = on_nvidia_cards("gpu = 'sm_90', toolchain = ':t', cmd = 'echo $$LD_LIBRARY_PATH > $@'");
    let image = crate::tiny_root::workspace("toolchain(name = 't', base = ':tiny', layers = ['layer'])", &[]);
    workspace.append("BUILD.forge", &image.read("BUILD.forge"));
    std::fs::copy(image.path("saved.tar"), workspace.path("saved.tar")).unwrap();
    workspace.shell("mkdir -p layer/usr/local/cuda-13/compat; ln -s cuda-13 layer/usr/local/cuda");
    for (version, expected) in [("580.9", "/run/gpu/lib\n"), ("590.1", "/usr/local/cuda/compat:/run/gpu/lib\n")] {
        workspace.write(&format!("layer/usr/local/cuda-13/compat/libcuda.so.{version}"), "");
        build_with(&workspace, &[]).exits(0);
        assert_eq!(workspace.read("forge-out/g/out"), expected);
    }
}
