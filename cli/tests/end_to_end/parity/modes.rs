//! Permission bits are kept wherever a file goes.

use super::project;
use crate::servers::CacheServer;
use crate::workspace::Workspace;

const MAKE_FILES: &str = "mkdir -m 700 private; mkdir -m 2775 shared; cd private; touch key open frozen; \
    chmod 600 key; chmod 777 open; chmod 444 frozen; cd ..";
const LIST_MODES: &str = "stat -c '%a %n' private shared private/*";
const MODES: &str = "700 private\n2775 shared\n444 private/frozen\n600 private/key\n777 private/open\n";

fn rule() -> String {
    format!("genrule(name = 'g', out_dirs = ['d'], cmd = 'mkdir -p $(RULEDIR)/d; cd $(RULEDIR)/d; {MAKE_FILES}')\n")
}

#[track_caller]
fn assert_modes_in(workspace: &Workspace, folder: &str) {
    assert_eq!(workspace.shell(&format!("cd {folder}; {LIST_MODES}")), MODES);
}

#[test]
fn a_later_step_sees_the_modes_that_an_earlier_one_has_set() {
    let files = [("make.sh", MAKE_FILES), ("list.sh", &format!("{LIST_MODES} > result"))];
    project("step(make)\nstep(list make)", &files).gives_as_plain(MODES);
}

#[test]
fn a_change_of_mode_alone_reruns_the_step_that_looks() {
    let files = [("make.sh", "touch file; chmod 640 file"), ("list.sh", "stat -c %a file > result")];
    let workspace = project("step(make)\nstep(list make)", &files);
    workspace.builds("640\n");
    workspace.replace("make.sh", "640", "604");
    workspace.builds("604\n");
}

#[test]
fn a_source_keeps_a_mode_that_no_umask_has_given_it() {
    let workspace =
        project("step(list)", &[("list.sh", "cd \"$1\"; stat -c %a key tool > \"$OLDPWD/result\""), ("tool", "")]);
    workspace.commit();
    workspace.shell("touch key; chmod 600 key; chmod 744 tool");
    workspace.gives_as_plain("600\n744\n");
    workspace.shell("chmod -R go= .");
    workspace.builds("600\n755\n");
}

#[test]
fn forge_out_and_archives_have_the_modes_whatever_the_umask() {
    let rules = rule() + "archive(name = 'a', srcs = [':g'], format = 'tar.gz')";
    let workspace = Workspace::new(&[("BUILD.forge", &rules)]);
    workspace.in_a_shell("umask 077; forge build :g :a").exits(0);
    assert_modes_in(&workspace, "forge-out/g/d");
    workspace.shell("mkdir ../unpacked; tar -xpf forge-out/a/a.tar.gz -C ../unpacked");
    assert_modes_in(&workspace, "$(dirname $(find ../unpacked -name private))");

    workspace.set_mode("forge-out/g/d/private/key", 0o644);
    workspace.forge("build :g").exits(0).ran(&[]);
    assert_modes_in(&workspace, "forge-out/g/d");
}

#[test]
fn modes_come_back_from_each_kind_of_shared_cache_and_from_a_bundle() {
    let machine = || Workspace::new(&[("BUILD.forge", &rule())]);
    let first = machine();
    for server in [CacheServer::forge("", &[]), CacheServer::buildbox(), CacheServer::minio()] {
        server.run(&first, "build :g --remote-upload").exits(0);
        let second = machine();
        server.run(&second, "build :g --no-build").exits(0);
        assert_modes_in(&second, "forge-out/g/d");
    }
    first.forge("cache export :g -o bundle").exits(0);
    let second = machine();
    second.forge(&format!("cache import '{}'", first.path("bundle").display())).exits(0);
    second.forge("build :g --no-build").exits(0);
    assert_modes_in(&second, "forge-out/g/d");
}

#[test]
fn modes_go_to_a_farm_and_come_back() {
    let make = "umask 077; mkdir $@/private; touch $@/private/key; umask 0; touch $@/private/open";
    let rules = format!(
        "genrule(name = 'g', out_dirs = ['d'], cmd = '{make}')\n\
         genrule(name = 'copy', srcs = [':g'], out_dirs = ['d'], cmd = 'cp -a $</. $@')"
    );
    let farm = CacheServer::executor();
    let workspace = crate::farm::workspace(&rules, &[]);
    assert!(farm.on_farm(&workspace, "build :g :copy").exits(0).kinds_run("local").is_empty());
    for target in ["g", "copy"] {
        let modes = workspace.shell(&format!("cd forge-out/{target}/d; stat -c %a private private/*"));
        assert_eq!(modes, "700\n600\n666\n");
    }
}
