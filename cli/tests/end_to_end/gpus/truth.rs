//! A GPU target passes only if its tests have used the card.

use super::{GFX942, add_amd_cards};
use crate::workspace::{FORGE, PATH, REPOSITORY, Workspace, sandboxes};

fn ctest_on_a_card(lists: &str, files: &[(&str, &str)]) -> Workspace {
    let workspace = Workspace::c_project(&format!("enable_testing()\n{lists}"), files);
    workspace.write("BUILD.forge", "cmake_project(name = 'p')\nctest(name = 't', project = ':p', gpu = 'gfx942')");
    add_amd_cards(&workspace, &[GFX942]);
    workspace
}

#[test]
fn a_project_that_configures_its_gpu_tests_away_is_not_green() {
    let lists = "add_test(host ls -l /dev/kfd)\nif(GPU_TARGETS OR EXISTS /sys/module/amdgpu)\n add_test(device cat /dev/kfd)\nendif()";
    let workspace = ctest_on_a_card(lists, &[]);
    for sandbox in sandboxes() {
        workspace.forge("clean --cache").exits(0);
        let first = workspace.forge(&format!("test :t --sandbox {sandbox} --junit junit.xml"));
        first.exits(5).says("configure . looked for a GPU").says("none of its processes opened the card");
        assert!(workspace.read("junit.xml").contains("<error"));
        workspace.forge("test :t").exits(5).says("configure saw no card").says("GPU_TARGETS").ran(&[]);
    }
    workspace.forge("test :t --partition 1/1").exits(0);
    workspace.shell("cp ../summary.json ../part.json");
    workspace.forge("report --merge ../part.json").exits(5).says("opened the card");

    workspace.replace("BUILD.forge", "name = 'p'", "name = 'p', defines = {'GPU_TARGETS': 'gfx942'}");
    for sandbox in sandboxes() {
        workspace.forge(&format!("test :t --no-cache-tests --sandbox {sandbox}")).exits(0).cases([2, 0, 0, 0]);
    }
    workspace.forge("test :t --partition 1/1").exits(0).ran(&[]);
    workspace.shell("cp ../summary.json ../part.json");
    workspace.forge("report --merge ../part.json").exits(0);
}

#[test]
fn another_targets_use_of_the_card_does_not_count() {
    let rules = "[sh_test(name = name, src = name + '.sh', resources = {'gpu': 0.5}, caches = {'shared': '/s'}) for name in ['uses', 'idle']]";
    let workspace = Workspace::new(&[
        ("BUILD.forge", rules),
        ("uses.sh", "until [ -e /s/started ]; do sleep 0.05; done; cat /dev/kfd; touch /s/used"),
        ("idle.sh", "touch /s/started; until [ -e /s/used ]; do sleep 0.05; done"),
    ]);
    add_amd_cards(&workspace, &[GFX942]);
    let outcome = workspace.forge("test -j2");
    assert_eq!(outcome.exits(5).says("//:idle needs a GPU, and none").stderr.matches("opened the card").count(), 1);
}

#[test]
fn a_configure_that_runs_a_finder_of_cards_gets_a_note_and_no_other_does() {
    let workspace = ctest_on_a_card("", &[("rocminfo", "#!/bin/sh\n")]);
    assert!(!workspace.forge("build :p").exits(0).stderr.contains("looked for a GPU"));
    workspace.append("CMakeLists.txt", "execute_process(COMMAND ./rocminfo)");
    workspace.forge("build :p").exits(0).says("looked for a GPU");
}

#[test]
fn cases_that_exist_for_each_card_are_listed_with_the_card() {
    let source = r#"#include <gtest/gtest.h>
        #include <fstream>
        static int cards() { return std::ifstream("/dev/kfd").is_open(); }
        TEST(Host, Fine) {}
        struct Device : testing::TestWithParam<int> {};
        TEST_P(Device, Kernel) { FAIL(); }
        INSTANTIATE_TEST_SUITE_P(EachCard, Device, testing::Range(0, cards()));
        GTEST_ALLOW_UNINSTANTIATED_PARAMETERIZED_TEST(Device);"#;
    let lists = "enable_language(CXX)\ninclude(GoogleTest)\nadd_executable(app t.cpp)\ntarget_link_libraries(app gtest gtest_main)\n\
        gtest_discover_tests(app DISCOVERY_MODE POST_BUILD DISCOVERY_TIMEOUT 60)";
    let workspace = ctest_on_a_card(lists, &[("t.cpp", source)]);
    workspace.forge("test :t").exits(3).cases([1, 1, 0, 0]);
    workspace.replace("CMakeLists.txt", "POST_BUILD", "PRE_TEST");
    workspace.forge("test :t").exits(3).cases([1, 1, 0, 0]);
}

/// The stand-in for the compiler makes a script that acts as the kernel's program would.
#[test]
fn gpu_check_passes_on_an_imitation_and_fails_without_a_working_kernel() {
    let compiler = r#"#!/bin/sh
        grep -q 'x + 100' "$2" && ending='echo right numbers' || ending='echo wrong number; exit 1'
        printf '#!/bin/sh\ncat /dev/kfd || { echo cannot reach a card; exit 1; }\n%s\n' "$ending" > "$4"; chmod +x "$4""#;
    let workspace = Workspace::new(&[("../rocm/bin/hipcc", compiler)]);
    add_amd_cards(&workspace, &[GFX942, GFX942]);
    let check = || {
        let mut script = std::process::Command::new(format!("{REPOSITORY}/scripts/gpu-check"));
        script.arg(FORGE).env_clear().env("HOME", workspace.home.path());
        workspace.run(script.env("PATH", format!("{}/rocm/bin:{PATH}", workspace.home.path().display())))
    };
    check().exits(0).shows("discovery: renderD128").shows("all is well on this gfx942");
    workspace.forge("doctor --offline").shows("scripts/gpu-check");
    workspace.replace("../rocm/bin/hipcc", "cat /dev/kfd", "true");
    check().exits(1).says("opened the card");
}

#[test]
fn a_compiler_that_asks_for_the_machines_card_stops_only_on_a_machine_with_one() {
    let files = [("amdgpu-arch", "#!/bin/sh\nls /dev/kfd || echo default")];
    let workspace = Workspace::genrule("tools = ['amdgpu-arch'], cmd = './amdgpu-arch > $@'", &files);
    workspace.forge("build :g").exits(0);
    add_amd_cards(&workspace, &[GFX942]);
    workspace.append("BUILD.forge", "\n");
    workspace.forge("build :g --no-build").exits(0).ran(&[]);
    workspace.append("BUILD.forge", "\n");
    workspace
        .forge("build :g")
        .exits(1)
        .says("ran `amdgpu-arch` to compile for this machine's GPU")
        .says("GPU_TARGETS");
    workspace.replace("BUILD.forge", "./amdgpu-arch", "cat amdgpu-arch");
    workspace.forge("build :g").exits(0);
}
