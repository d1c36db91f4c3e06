//! A change to a pinned toolchain reruns only the actions that have looked at what changed.

use crate::servers::CacheServer;
use crate::tiny_root;
use crate::workspace::{Workspace, sandboxes};

const RULES: &str = "toolchain(name = 't', base = ':tiny', layers = ['layer'])
[genrule(name = name, toolchain = ':t', outs = [name + '.txt'], cmd = '(%s) > $@' % cmd) for name, cmd in {
    'reads': 'cat /usr/include/link.h',
    'seeks': 'test -e /usr/include/new.h && echo found || echo missing',
    'lists': 'ls /opt/plugins',
    'measures': 'find /usr/include/sized.h -printf %s',
    'idles': 'find /usr/include/other.h -printf %T@',
}.items()]";

fn workspace() -> Workspace {
    let files = ["usr/include/read.h", "usr/include/sized.h", "usr/include/other.h", "opt/plugins/one"];
    let workspace = tiny_root::workspace(RULES, &[]);
    files.iter().for_each(|file| workspace.write(&format!("layer/{file}"), "old"));
    workspace.shell("ln -s read.h layer/usr/include/link.h");
    workspace
}

/// Each change, the target that it reruns, and what that then writes.
const CHANGES: [(&str, &str, &str); 4] = [
    ("printf new > layer/usr/include/read.h", "reads", "new"),
    ("touch layer/usr/include/new.h", "seeks", "found\n"),
    ("touch layer/opt/plugins/two", "lists", "one\ntwo\n"),
    ("printf longer > layer/usr/include/sized.h", "measures", "6"),
];

#[test]
fn only_those_who_looked_at_a_changed_file_run_again() {
    for sandbox in sandboxes() {
        let workspace = workspace();
        let build = || workspace.forge(&format!("build --sandbox {sandbox}"));
        build().exits(0);
        workspace.write("layer/usr/include/unrelated.h", "");
        build().exits(0).ran(&["setup layers"]);
        for (change, target, expected) in CHANGES {
            workspace.shell(change);
            build().exits(0).ran(&["setup layers", &format!("genrule {target}.txt")]);
            assert_eq!(workspace.read(&format!("forge-out/{target}/{target}.txt")), expected, "{sandbox}");
            if target == "reads" {
                workspace.forge("explain :reads").exits(0).shows("/usr/include/read.h changed");
            }
        }
        assert_eq!(workspace.read("forge-out/idles/idles.txt"), "946684800.0000000000");
    }
}

#[test]
fn a_setup_that_writes_other_bytes_each_time_reruns_nothing_else() {
    let workspace = workspace();
    workspace.replace("BUILD.forge", "layers =", "setup = 'cat /proc/sys/kernel/random/uuid > /built', layers =");
    workspace.forge("build").exits(0);
    workspace.forge("build --rerun=command").exits(0).ran(&["setup command 1"]);
}

#[test]
fn a_new_library_reruns_only_the_programs_that_now_load_it() {
    let workspace = workspace();
    workspace.append("BUILD.forge", "\ngenrule(name = 'g', toolchain = ':t', outs = ['out'], cmd = 'which > $@')");
    workspace.write("layer/etc/ld.so.conf", "/opt/first\n/opt/second\n");
    workspace.shell(
        "install -D $(ls /sbin/ldconfig* | tail -1) layer/sbin/ldconfig; mkdir layer/opt/{first,second} layer/usr/bin
        for place in first second; do echo 'const char *place = \"'$place'\";' | cc -xc - -shared -fPIC -Wl,-soname,libplace.so.1 -o ../$place.so; done
        echo 'int puts(const char *); extern char *place; int main() { puts(place); }' | cc -xc - -xnone ../second.so -o layer/usr/bin/which
        cp ../second.so layer/opt/second/libplace.so.1",
    );
    assert_eq!(workspace.made(), "second\n");
    workspace.shell("echo | cc -xc - -shared -o layer/opt/first/libunrelated.so.1");
    workspace.forge("build :g").exits(0).ran(&["setup layers"]);
    workspace.shell("cp ../first.so layer/opt/first/libplace.so.1");
    assert_eq!(workspace.made(), "first\n");
    workspace.forge("explain :g").shows("the entry for libplace.so.1 in /etc/ld.so.cache changed");
}

#[test]
fn a_second_machine_hits_with_a_changed_toolchain_and_downloads_none_of_its_files() {
    let (server, first) = (CacheServer::forge("", &[]), workspace());
    server.run(&first, "build --remote-upload").exits(0);
    first.write("layer/usr/include/unrelated.h", "");
    server.run(&first, "build :t --remote-upload").exits(0);

    let mut second = first;
    second.cache = second.home.path().join("second cache");
    second.shell("rm -r forge-out");
    let outcome = server.run(&second, "build");
    let downloaded = outcome.exits(0).ran(&[]).summary["remote_cache"]["bytes_downloaded"].as_u64().unwrap();
    assert!(downloaded < 50_000, "{downloaded}");
    second.shell(CHANGES[0].0);
    server.run(&second, "build").exits(0).ran(&["setup layers", "genrule reads.txt"]);
}

#[test]
fn a_farm_observes_the_toolchain_as_this_machine_does() {
    let (farm, workspace) = (CacheServer::executor(), workspace());
    farm.on_farm(&workspace, "build").exits(0);
    for (change, target, expected) in CHANGES {
        workspace.shell(change);
        let outcome = farm.on_farm(&workspace, "build");
        outcome.exits(0).ran(&["setup layers", &format!("genrule {target}.txt")]);
        assert_eq!(Vec::from_iter(outcome.kinds_run("remote")), ["genrule"]);
        assert_eq!(workspace.read(&format!("forge-out/{target}/{target}.txt")), expected);
    }
}

#[test]
fn an_unobserved_action_depends_on_the_whole_toolchain() {
    let workspace = workspace();
    workspace.append("BUILD.forge", "\ngenrule(name = 'g', toolchain = ':t', outs = ['out'], cmd = 'unshare -Urm true || true; cat /usr/include/read.h > $@')");
    workspace.shell("install -D /usr/bin/unshare layer/usr/bin/unshare");
    workspace.forge("build :g --sandbox trace").says("unobserved");
    workspace.shell(CHANGES[0].0);
    workspace.forge("build :g --sandbox trace").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "new");
}

#[test]
fn a_python_source_that_is_only_examined_counts_with_its_content() {
    let workspace = workspace();
    workspace.replace("BUILD.forge", "sized.h", "module.py");
    workspace.write("layer/usr/include/module.py", "True");
    workspace.forge("build").exits(0);
    workspace.write("layer/usr/include/module.py", "None");
    workspace.forge("build").exits(0).ran(&["setup layers", "genrule measures.txt"]);
}

#[test]
fn a_library_with_an_odd_name_and_a_reader_of_the_loaders_cache_see_it_change() {
    let workspace = workspace();
    workspace.append("BUILD.forge", "\ngenrule(name = 'g', toolchain = ':t', outs = ['out'], cmd = 'finds > $@')");
    workspace.append(
        "BUILD.forge",
        "\ngenrule(name = 'copy', toolchain = ':t', outs = ['copy'], cmd = 'cat /etc/ld.so.cache > $@')",
    );
    workspace.write("layer/etc/ld.so.conf", "/opt/odd\n");
    workspace.shell(
        "install -D $(ls /sbin/ldconfig* | tail -1) layer/sbin/ldconfig; mkdir layer/opt/odd layer/usr/bin
        echo 'int puts(const char *); void *dlopen(); int main() { puts(dlopen(\"odd\", 1) ? \"yes\" : \"no\"); }' |
            cc -xc - -o layer/usr/bin/finds",
    );
    assert_eq!(workspace.made(), "no\n");
    workspace.forge("build :copy").exits(0);
    workspace.shell("echo | cc -xc - -shared -Wl,-soname,odd -o layer/opt/odd/libodd.so.1");
    assert_eq!(workspace.made(), "yes\n");
    workspace.forge("build :copy").exits(0).ran(&["genrule copy"]);
}
