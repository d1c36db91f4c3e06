//! What an action cannot see or do.

use std::net::TcpListener;

use crate::workspace::{Workspace, sandboxes};

fn output_of(command: &str) -> String {
    let workspace = Workspace::genrule(&format!("cmd = '''({command}) > $@'''"), &[]);
    workspace.forge("build").exits(0);
    workspace.read("forge-out/g/out")
}

#[test]
fn a_genrule_cannot_read_an_undeclared_source_and_is_told_which() {
    for secret in ["secret.txt", "deep/er/secret.txt"] {
        let workspace =
            Workspace::genrule(&format!("srcs = ['in'], cmd = 'cat $< {secret} > $@'"), &[("in", ""), (secret, "s")]);
        workspace.forge("build").exits(1).says(&format!("it looked for `{secret}`")).says("command: cat /forge/src/in");
        workspace.replace("BUILD.forge", "['in'], cmd = 'cat $<", &format!("['{secret}'], cmd = 'cat"));
        workspace.forge("build").exits(0);
    }
}

#[test]
fn a_genrule_sees_only_the_declared_outputs_of_its_dependencies() {
    let workspace = Workspace::new(&[(
        "BUILD.forge",
        "genrule(name = 'a', outs = ['a'], cmd = 'touch $@ $(RULEDIR)/litter')\n\
        genrule(name = 'b', srcs = [':a'], outs = ['b'], cmd = 'touch $@')\n\
        genrule(name = 'c', srcs = [':b'], outs = ['c'], cmd = 'found=$$(find /forge -type f); echo $$found > $@')",
    )]);
    workspace.forge("build :c").exits(0);
    assert_eq!(workspace.read("forge-out/c/c"), "/forge/out/b/b\n");
}

#[test]
fn nothing_of_the_caller_reaches_an_action() {
    let workspace = Workspace::genrule(
        "env = {'GIVEN': 'yes'}, cmd = '(env; umask; cat /proc/*/environ || true; ls /proc/self/fd) > $@'",
        &[],
    );
    let forge = workspace.command("build");
    let mut shell = std::process::Command::new("/bin/sh");
    shell.args(["-c", "umask 077; exec \"$@\" 7</dev/null", "sh"]).arg(forge.get_program()).args(forge.get_args());
    shell
        .current_dir(&workspace.root)
        .env("FORGE_CACHE_DIR", &workspace.cache)
        .env("HOME", workspace.home.path())
        .env("LEAK", "1");
    workspace.run(&mut shell).exits(0);
    let seen = workspace.read("forge-out/g/out");
    assert!(seen.contains("GIVEN=yes") && seen.contains("\n0022\n") && seen.ends_with("0\n1\n2\n3\n"), "{seen}");
    assert!(!seen.contains("LEAK") && !seen.contains("café") && !seen.contains("the, cache"), "{seen}");
}

#[test]
fn the_user_the_host_and_the_times_are_fixed() {
    assert_eq!(output_of("id -un; hostname; date -r /bin/sh +%F; ls -A $$HOME"), "forge\nforge\n2000-01-01\n");
}

#[test]
fn the_network_is_there_only_when_asked_for() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let connect = format!("cmd = ': <> /dev/tcp/127.0.0.1/{}; touch $@'", server.local_addr().unwrap().port());
    Workspace::genrule(&connect, &[]).forge("build").exits(1).says("Connection refused");
    Workspace::genrule(&format!("tags = ['requires-network'], {connect}"), &[]).forge("build").exits(0);
}

#[test]
fn an_action_cannot_change_the_checkout() {
    let damage = "echo changed > kept; rm -r folder; touch new; chmod 0 kept; touch $@";
    let workspace = Workspace::genrule(
        &format!("srcs = ['kept', 'folder'], cmd = '{damage}'"),
        &[("kept", "kept"), ("folder/file", "")],
    );
    workspace.forge("build").exits(0);
    assert_eq!(workspace.read("kept"), "kept");
    assert!(workspace.path("folder/file").exists() && !workspace.path("new").exists());
}

#[test]
fn the_machine_is_read_only_and_mostly_absent() {
    let workspace = Workspace::new(&[]);
    let probes = format!(
        "for path in /usr/probe /etc/probe /probe; do touch $$path 2>/dev/null && echo wrote $$path; done; \
         for path in \"{}\" /root /home /etc/shadow; do test -e \"$$path\" && echo saw $$path; done; true",
        workspace.root.display()
    );
    workspace.write("BUILD.forge", &format!("genrule(name = 'g', outs = ['out'], cmd = '({probes}) > $@')"));
    workspace.forge("build").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "");
}

#[test]
fn an_action_never_sees_its_own_old_output() {
    let workspace = Workspace::genrule("srcs = ['in'], cmd = 'cat $< >> $@'", &[("in", "1")]);
    workspace.forge("build").exits(0);
    workspace.write("in", "2");
    workspace.forge("build").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "2");
}

fn build_after(workspace: &Workspace, setup: &str) -> crate::workspace::Outcome {
    workspace.on_a_changed_machine(&format!("{setup}; forge build --summary-json ../summary.json"))
}

#[test]
fn a_replaced_host_tool_is_seen() {
    let workspace = Workspace::genrule("cmd = '/opt/tool > $@'", &[]);
    for version in ["1", "2"] {
        workspace.write("machine/tool", &format!("#!/bin/sh\necho {version}"));
        build_after(&workspace, "mount --bind machine /opt").exits(0).ran(&["genrule out"]);
        assert_eq!(workspace.read("forge-out/g/out").trim(), version);
    }
}

#[test]
fn an_action_cannot_reach_the_cache_the_home_or_a_server_through_any_path() {
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    for sandbox in sandboxes() {
        let workspace = Workspace::new(&[("../.netrc", "secret"), ("d/kept", "kept"), ("other", "other")]);
        let home = workspace.home.path().display();
        workspace.shell("ln -s \"$PWD/d/kept\" d/own");
        let script = format!(
            r#"ln -s '{home}' mine; ln -s / top; ln -s '{home}/.netrc' d/secret; ln -s ../../.netrc d/up
            for folder in '{home}' mine 'top{home}' '/proc/1/root{home}' '/proc/self/root/../..{home}'; do
              for name in .netrc 'the, cache' 'my café/other'; do ! test -e "$folder/$name" || echo "saw $folder/$name"; done
              ! touch "$folder/new" || echo "wrote $folder"
            done
            for link in d/secret d/up; do ! cat $link || echo "read $link"; done
            for file in top/usr/new top/etc/passwd /proc/sys/kernel/hostname; do ! echo >> $file || echo "wrote $file"; done
            echo changed > d/own; echo changed > d/secret
            ! (: <> /dev/tcp/127.0.0.1/{}) || echo connected
            cat d/kept"#,
            server.local_addr().unwrap().port()
        );
        workspace.write("try.sh", &script);
        workspace.write(
            "BUILD.forge",
            "genrule(name = 'g', srcs = ['try.sh', 'd'], outs = ['out'], cmd = 'bash try.sh > $@')",
        );
        workspace.forge(&format!("build --sandbox {sandbox}")).exits(0);
        assert_eq!(workspace.read("forge-out/g/out"), "changed\n", "{sandbox}");
        assert_eq!([workspace.read("d/kept"), workspace.read("../.netrc")], ["kept", "secret"]);
        assert!(!workspace.path("../new").exists());

        workspace.write("try.sh", "cat d/secret >&2; echo changed > d/secret");
        for target in ["~/.netrc", "../../.netrc"] {
            workspace.shell(&format!("echo hunter2 > ~/.netrc; ln -sf {target} d/secret"));
            let outcome = workspace.forge(&format!("build --sandbox {sandbox}"));
            assert!(!outcome.exits(1).says("the link d/secret leads out of the workspace").stderr.contains("hunter2"));
            assert_eq!(workspace.read("../.netrc"), "hunter2\n");
        }
    }
}

#[test]
fn an_action_finds_nothing_of_the_one_before_it() {
    let leave = "import socket; server = socket.create_server(('127.0.0.1', 5000), reuse_port = False); \
        client = socket.create_connection(('127.0.0.1', 5000)); server.accept()[0].close()";
    let workspace = Workspace::new(&[
        ("leave.py", leave),
        ("bind.py", "import socket; socket.socket().bind(('127.0.0.1', 5000))"),
        (
            "BUILD.forge",
            "genrule(name = 'a', outs = ['a'], cmd = 'touch $@ /tmp/x ~/x /dev/shm/x /dev/x /forge/build/x; ipcmk -Q')
genrule(name = 'b', srcs = ['leave.py', ':a'], outs = ['b'],
    cmd = '(find /tmp /dev /forge/build -name x; tail -n +2 /proc/sysvipc/msg) > $@; python3 leave.py')
genrule(name = 'c', srcs = ['bind.py', ':b'], outs = ['c'], cmd = 'python3 bind.py; touch $@')",
        ),
    ]);
    workspace.forge("build -j 1").exits(0);
    assert_eq!(workspace.read("forge-out/b/b"), "");
}

#[test]
fn an_action_may_hold_more_files_open_than_forge_can() {
    let hold_open = "ulimit -n 400; for file in d/*; do exec {held}< $$file; read -u $$held; done; touch $@";
    let workspace = Workspace::genrule(&format!("srcs = ['d'], cmd = '{hold_open}'"), &[]);
    (0..300).for_each(|number| workspace.write(&format!("d/{number}"), "line\n"));
    workspace.in_a_shell("ulimit -Sn 100; forge build").exits(0);
}

#[test]
fn a_missing_tool_is_explained() {
    Workspace::genrule("cmd = 'only-on-my-path'", &[]).forge("build").exits(1).says("does not get your PATH");
}

#[test]
fn sys_shows_the_processors_and_no_device() {
    let workspace = Workspace::genrule("cmd = 'test -d /sys/devices/system/cpu/cpu0; echo /sys/* /sys/*/* > $@'", &[]);
    assert_eq!(workspace.made(), "/sys/devices /sys/devices/system\n");
}
