//! How targets choose a toolchain, and how toolchains are built on each other.

use crate::tiny_root;
use crate::workspace::Workspace;

#[test]
fn a_pinned_toolchain_is_all_that_an_action_finds_and_cannot_be_written() {
    let workspace = tiny_root::workspace(
        "genrule(name = 'g', toolchain = ':tiny', outs = ['out'], cmd = '(touch /usr/x || ls /usr/bin/[a-c]*; id -un; echo $$FROM_IMAGE) > $@')",
        &[],
    );
    assert_eq!(workspace.made(), "/usr/bin/bash\n/usr/bin/cat\n/usr/bin/cp\nforge\nyes\n");
    workspace.replace("BUILD.forge", "id -un", "cmake");
    workspace.forge("build :g").exits(1).says("only the tools of its toolchain");
}

/// Damages every copy of `cat` in a cache.
const SPOIL_CAT: &str = "for file in $(find . -type f -size $(stat -c %s /usr/bin/cat)c); do chmod u+w $file; echo > $file; done; [ $file ]";

#[test]
fn a_lost_or_damaged_toolchain_is_made_again() {
    let workspace = tiny_root::workspace(
        "genrule(name = 'g', toolchain = ':tiny', tags = ['no-cache'], outs = ['out'], cmd = 'echo x | cat > $@')",
        &[],
    );
    for damage in [SPOIL_CAT, "rm -rf roots blobs", "rm index*"] {
        workspace.made();
        workspace.shell(&format!("cd ../the*/v1; {damage}"));
        assert_eq!(workspace.made(), "x\n", "{damage}");
    }
}

#[test]
fn a_test_takes_its_own_toolchain_then_its_binarys_then_its_packages() {
    let workspace = tiny_root::workspace("", &[]);
    workspace.write(
        "p/defs.star",
        "
def _check(ctx):
    out = ctx.actions.declare_file('out')
    ctx.actions.run_shell(command = 'echo $WHICH > $1', arguments = [out], outputs = [out])
    return [DefaultInfo(files = depset([out]))]
which = rule(_check, attrs = {'binary': attr.label(gives_toolchain = True)})",
    );
    workspace.write(
        "p/BUILD.forge",
        "load(':defs.star', 'which')
package(default_toolchain = ':package')
[toolchain(name = name, base = '//:tiny', env = {'WHICH': name}) for name in ['package', 'binary', 'own']]
which(name = 'a')
which(name = 'b', toolchain = ':binary')
alias(name = 'alias', actual = ':b')
which(name = 'c', binary = ':alias')
which(name = 'd', binary = ':b', toolchain = ':own')
which(name = 'e', toolchain = 'host')",
    );
    workspace.forge("build //p:all").exits(0);
    let chosen = ["a", "b", "c", "d", "e"].map(|name| workspace.read(&format!("forge-out/p/{name}/out")));
    assert_eq!(chosen.concat(), "package\nbinary\nbinary\nown\n\n");
    workspace.replace("p/BUILD.forge", "= ':own'", "= ':a'");
    workspace.forge("build //p:d").exits(2).says("`toolchain` cannot take //p:a");
}

#[test]
fn a_package_and_an_install_tree_that_were_just_built_are_layers_of_the_next_toolchain() {
    let workspace = tiny_root::workspace(
        "genrule(name = 'deb', srcs = ['package'], outs = ['a.deb'], cmd = 'dpkg-deb -b $< $@')
cmake_project(name = 'p')
cmake_install(name = 'install', project = ':p')
cmake_install(name = 'opt', project = ':p', prefix = '/opt/vendor')
toolchain(
    name = 'next', base = ':tiny', layers = [':deb', ':install', ':opt', 'overlay'], env = {'PATH': '$PATH:/opt/vendor/bin'},
    setup = ['id -u > /etc/who; rm /usr/bin/ls', 'from-deb > /etc/said'],
)
genrule(name = 'g', toolchain = ':next', outs = ['out'], cmd = '(cat /etc/who /etc/said /etc/laid; type -ap tool ls || true) > $@')",
        &[
            ("package/DEBIAN/control", "Package: a\nVersion: 1\nArchitecture: all\nMaintainer: n\nDescription: d\n"),
            ("package/bin/from-deb", "#!/bin/sh\necho one\n"),
            ("CMakeLists.txt", "cmake_minimum_required(VERSION 3.20)\nproject(p NONE)\ninstall(PROGRAMS tool DESTINATION bin)"),
            ("overlay/etc/laid", "laid\n"),
            ("tool", "#!/bin/sh\n"),
        ],
    );
    assert_eq!(workspace.made(), "0\none\nlaid\n/usr/local/bin/tool\n/opt/vendor/bin/tool\n");
    workspace.replace("BUILD.forge", "from-deb >", "from-deb  >");
    workspace.forge("build :g").exits(0).ran(&["setup command 2"]);
    workspace.replace("package/bin/from-deb", "one", "two");
    assert!(workspace.made().contains("two"));
    workspace.replace("BUILD.forge", "from-deb  >", "false >");
    workspace.forge("build :next").exits(1).says("//:next setup command 2 exited with status 1");
    workspace.replace("BUILD.forge", "base = ':tiny'", "base = 'host'");
    workspace.forge("build :next").exits(2).says("cannot change the machine's own toolchain");
}

#[test]
fn a_host_toolchain_shows_more_of_the_machine_and_observes_it() {
    let workspace = Workspace::new(&[("../sdk-1/bin/tool", "#!/bin/sh\necho one"), ("../secret", "")]);
    workspace.shell("ln -s sdk-1 ../sdk");
    let home = workspace.home.path().display();
    workspace.write(
        "BUILD.forge",
        &format!(
            "host_toolchain(name = 't', paths = ['{home}/sdk'], env = {{'PATH': '{home}/sdk/bin:$PATH'}})
genrule(name = 'g', toolchain = ':t', outs = ['out'], cmd = 'test ! -e {home}/secret; tool > $@')"
        ),
    );
    assert_eq!(workspace.made(), "one\n");
    workspace.replace("../sdk-1/bin/tool", "one", "two");
    assert_eq!(workspace.made(), "two\n");
    workspace.shell("rm ../sdk");
    workspace.forge("build :g").exits(5).says(&format!("this machine has no {home}/sdk"));
}

#[test]
fn a_gtest_binary_may_come_from_a_toolchain() {
    let workspace = crate::gtest::workspace("");
    workspace.shell("mkdir ../sdk; mv program ../sdk");
    let sdk = workspace.home.path().join("sdk").display().to_string();
    let rules = format!(
        "host_toolchain(name = 'sdk', paths = ['{sdk}'])\ngtest(name = 't', toolchain = ':sdk', binary = '{sdk}/program')"
    );
    workspace.write("BUILD.forge", &rules);
    workspace.forge("test :t").exits(0).cases([3, 0, 2, 0]);
    workspace.shell("echo >> ../sdk/program");
    workspace.forge("test :t").exits(0).ran(&["list program", "test program"]);
    workspace.replace("BUILD.forge", "/program", "/other");
    workspace.forge("test :t").exits(2).says("its toolchain has no program");
}

#[test]
fn a_program_is_run_on_the_libraries_of_its_toolchain_and_the_files_of_the_machine() {
    let workspace = tiny_root::workspace(
        "genrule(name = 'g', toolchain = ':tiny', srcs = ['script'], outs = ['out'], executable = True, cmd = 'cp $< $@')",
        &[("script", "#!/bin/sh\ncat \"$1\"; ls /usr/bin/c*; echo $FROM_IMAGE; exit 7"), ("mine", "mine\n")],
    );
    let outcome = workspace.forge("run :g -- mine");
    assert_eq!(outcome.exits(7).stdout, "mine\n/usr/bin/cat\n/usr/bin/cp\nyes\n");
}
