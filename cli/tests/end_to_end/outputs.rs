//! `forge-out`.

use std::fs;

use crate::workspace::Workspace;

#[test]
fn an_output_changed_by_hand_is_restored_without_running_anything() {
    let workspace = Workspace::genrule("cmd = 'echo right > $@'", &[("precious/out", "precious")]);
    workspace.forge("build").exits(0);
    let out = workspace.path("forge-out/g/out");
    let damages: [&dyn Fn(); 5] = [
        &|| workspace.write("forge-out/g/out", "wrong\n"),
        &|| workspace.set_mode("forge-out/g/out", 0o755),
        &|| fs::remove_file(&out).unwrap(),
        &|| fs::remove_dir_all(workspace.path("forge-out")).unwrap(),
        &|| {
            fs::remove_dir_all(workspace.path("forge-out/g")).unwrap();
            std::os::unix::fs::symlink("../precious", workspace.path("forge-out/g")).unwrap();
        },
    ];
    for damage in damages {
        damage();
        workspace.forge("build").exits(0).ran(&[]);
        assert_eq!(workspace.listing("forge-out"), [".forge-files", ".gitignore", "g", "g/out"]);
        assert_eq!(workspace.read("forge-out/g/out"), "right\n");
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&out.metadata().unwrap()) & 0o111, 0);
    }
    assert_eq!(workspace.read("precious/out"), "precious");
}

#[test]
fn outputs_follow_the_parameters_back_and_forth() {
    let workspace = Workspace::genrule("cmd = 'echo %s > $@' % param('word', 'a')", &[]);
    for (flags, expected) in [("", "a\n"), ("--param word=b", "b\n"), ("", "a\n"), ("--param word=b", "b\n")] {
        workspace.forge(&format!("build {flags}")).exits(0);
        assert_eq!(workspace.read("forge-out/g/out"), expected);
    }
}

#[test]
fn a_folder_keeps_its_links_modes_empty_folders_and_odd_names() {
    let script = r##"cd $(location d); mkdir empty; printf "#!/bin/sh" > tool; chmod +x tool; ln -s $$PWD/tool link; touch $$(printf "\\377"); ln -s $< $(location out)"##;
    let workspace =
        Workspace::genrule(&format!("srcs = ['in'], out_dirs = ['d'], cmd = '{script}'"), &[("in", "source")]);
    for _from_the_sandbox_then_the_cache in 0..2 {
        fs::remove_dir_all(workspace.path("forge-out")).ok();
        fs::remove_dir_all(workspace.cache.join("v1/snapshots")).ok();
        workspace.forge("build").exits(0);
        assert_eq!(workspace.listing("forge-out/g"), ["d", "d/empty", "d/link", "d/tool", "d/\u{fffd}", "out"]);
        assert_eq!(fs::read_link(workspace.path("forge-out/g/d/link")).unwrap().as_os_str(), "tool");
        assert!(std::process::Command::new(workspace.path("forge-out/g/d/link")).status().unwrap().success());
        assert_eq!(workspace.read("forge-out/g/out"), "source");
    }
}

#[test]
fn a_missing_output_fails_and_is_not_cached() {
    let workspace = Workspace::genrule("cmd = 'true'", &[]);
    for _ in 0..2 {
        workspace.forge("build").exits(1).ran(&["genrule out"]).says("did not create its output");
    }
}

#[test]
fn targets_whose_folders_would_overlap_are_refused() {
    let workspace = Workspace::genrule("cmd = 'touch $@'", &[("g/BUILD.forge", "filegroup(name = 'inner')")]);
    workspace.forge("build //...").exits(2).says("//:g and //g:inner would share the folder forge-out/g");
}

#[test]
fn a_link_to_a_folder_of_the_sandbox_becomes_that_folder() {
    let workspace = Workspace::genrule("srcs = ['assets'], cmd = 'ln -s $< $@'", &[("assets/image", "pixels")]);
    std::os::unix::fs::symlink(".", workspace.path("assets/loop")).unwrap();
    workspace.forge("build").exits(0);
    assert_eq!(workspace.read("forge-out/g/out/image"), "pixels");
}

#[test]
fn both_names_of_a_hard_link_stay_executable() {
    let workspace = Workspace::genrule(
        "out_dirs = ['d'], cmd = 'cd $(RULEDIR); echo \"#!/bin/sh\" > out; chmod +x out; ln out d/twin'",
        &[],
    );
    workspace.forge("build").exits(0);
    for name in ["forge-out/g/out", "forge-out/g/d/twin"] {
        assert!(std::process::Command::new(workspace.path(name)).status().unwrap().success());
    }
}
