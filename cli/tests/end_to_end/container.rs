//! A default container, which allows no namespace and no mount. `scripts/unprivileged --container` runs most other tests
//! there too.

use std::process::Command;

use crate::workspace::{FORGE, Outcome, REPOSITORY, Workspace};

/// Runs forge under what Docker's default seccomp profile denies.
fn in_a_container(workspace: &Workspace, arguments: &str) -> Outcome {
    workspace.shell(&format!("[ -e ../like_docker ] || gcc -o ../like_docker '{REPOSITORY}/scripts/like_docker.c'"));
    let forge = workspace.command(arguments);
    let mut command = Command::new(workspace.path("../like_docker"));
    command.arg(forge.get_program()).args(forge.get_args()).current_dir(&workspace.root).env_clear();
    command.envs(forge.get_envs().filter_map(|(name, value)| Some((name, value?)))).env_remove("FORGE_SANDBOX");
    workspace.run(&mut command)
}

/// Checks that `script` prints the same in a container as with mounts, and gives that.
#[track_caller]
fn prints_as_with_mounts(workspace: &Workspace, script: &str) -> String {
    workspace.write("run.sh", script);
    workspace.forge("build :g --sandbox trace --cache-dir ../other").exits(0);
    let expected = workspace.read("forge-out/g/out");
    let outcome = in_a_container(workspace, "build :g");
    assert_eq!(outcome.exits(0).summary["ran"].as_array().unwrap().last().unwrap()["sandbox"], "rewrite");
    assert_eq!(workspace.read("forge-out/g/out"), expected);
    expected
}

const RUN_THE_SCRIPT: &str = "srcs = glob(['*.sh', '*.py']), cmd = 'bash run.sh > $@ 2>&1'";

#[test]
fn paths_owners_and_errors_are_those_of_the_other_sandboxes() {
    let script = r#"
        cd /tmp; pwd -P; readlink /proc/self/exe /proc/self/cwd /proc/self/root; readlink /proc/self/fd/5 5< /forge/src/run.sh
        grep -o '/.*' /proc/self/maps | sort -u; cat /proc/self/comm; LD_SHOW_AUXV=1 /bin/true | grep EXECFN
        echo $(id -u) $(id -g) $(hostname); stat -c '%u %g %a' /forge/src/run.sh /usr/bin/ls /tmp ~ - < /forge/src/run.sh
        touch own; chown forge: own; chown 5 own; tar -cf - own | tar --numeric-owner -tvf - | cut -c1-20
        touch /usr/new; mkdir /usr /new; chmod +x /dev/null; rm /usr/bin/ls; test -w /usr || echo read-only
        ln own /forge/build/link; ln /usr/bin/ls link; rmdir /forge /dev/shm; python3 -c 'import os; os.rename("own", "/forge/own")'
        python3 -c 'import os; os.fchmod(os.open("/usr/bin/ls", os.O_RDONLY), 0o777)'
        ln -s loop loop; cat loop own/ own/x absent/x ../../tmp/own; mkdir gone; rmdir gone/.; (cd gone; rmdir ../gone; /bin/pwd)
        printf '#!/bin/echo  one  two \n' > a; printf '#!./a three\n' > b; echo '#!/absent' > c; echo 'echo plain' > d
        ./a; chmod +x a b c d; ./b four; ./c; ./d; /tmp; echo piped > /dev/stdout | cat; cat <(echo substituted)
        mkdir real; ln -s real link; ln -s absent dangling; mv link/ moved; rmdir link/; mkdir dangling/; rm -rf link/; ls
        cat /proc/sys/kernel/hostname; valgrind -q /bin/echo under valgrind
        mkdir locked; touch locked/f; chmod 0 locked; cat locked/f; ls /dev; ls /"#;
    let seen = prints_as_with_mounts(&Workspace::genrule(RUN_THE_SCRIPT, &[]), script);
    assert!(seen.contains("1000 1000 forge") && seen.contains("one  two ./a three ./b four"), "{seen}");
}

const SOCKETS: &str = r#"import multiprocessing.connection as connection, os, socket, sys
def attempt(what):
    try: what(); print("done")
    except OSError as error: print(error.strerror)
server = socket.create_server(("127.0.0.1", 0))
attempt(lambda: socket.create_connection(server.getsockname()))
attempt(lambda: socket.create_connection(("127.0.0.1", int(sys.argv[1]))))
for address, kind in [("127.0.0.1", socket.SOCK_DGRAM), ("127.0.0.2", socket.SOCK_STREAM)]:
    socket.socket(type=kind).bind((address, int(sys.argv[1])))
attempt(lambda: socket.create_connection(("127.0.0.1", int(sys.argv[1]))))
datagrams = socket.socket(type=socket.SOCK_DGRAM)
attempt(lambda: datagrams.connect(("192.0.2.1", 9)))
with connection.Listener("/tmp/" + "s" * 60) as listener:
    print(listener.address, connection.Client(listener.address).writable)
os.chdir("/forge/build")
first, second = [socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) for _ in range(2)]
first.bind("first"); second.bind("second")
first.sendmsg([b"there"], [], 0, "/forge/build/second")
second.sendto(*second.recvfrom(9))
print(first.recv(9), first.getsockname())
"#;

#[test]
fn an_action_reaches_its_own_servers_and_no_other() {
    let outside = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let workspace = Workspace::genrule(RUN_THE_SCRIPT, &[("sockets.py", SOCKETS)]);
    let seen =
        prints_as_with_mounts(&workspace, &format!("python3 sockets.py {}", outside.local_addr().unwrap().port()));
    assert!(seen.starts_with("done\nConnection refused\nConnection refused\nNetwork is unreachable\n"), "{seen}");
}

#[test]
fn an_action_may_serve_on_the_machines_own_interface_as_nccl_does() {
    let script = "import socket
for host in ['192.0.2.1', '']:
    port = (server := socket.create_server((host, 0))).getsockname()[1]
    print([socket.socket().connect_ex((peer, port)) for peer in ['192.0.2.1', '192.0.2.2']])";
    let workspace = Workspace::genrule("srcs = ['s.py'], cmd = 'python3 s.py > $@'", &[("s.py", script)]);
    let network =
        "ip link set lo up; ip link add own type veth; ip address add 192.0.2.1/24 dev own; ip link set own up";
    workspace
        .in_a_shell(&format!("unshare -Urn sh -ec '{network}; \"$0\" build --sandbox rewrite' '{FORGE}'"))
        .exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), format!("[0, {}]\n", nix::libc::ENETUNREACH).repeat(2));
}

#[test]
fn tests_that_choose_the_same_port_take_turns() {
    let port = crate::servers::free_address().replace("127.0.0.1:", "");
    let script = format!(
        "#!/usr/bin/python3\nimport socket, time\nheld = socket.create_server(('127.0.0.1', {port}))\ntime.sleep(1)"
    );
    let workspace =
        Workspace::new(&[("BUILD.forge", "sh_test(name = 't', src = 't.py', shards = 2)"), ("t.py", &script)]);
    in_a_container(&workspace, "test -j 2").exits(0).cases([2, 0, 0, 0]);
}

#[test]
fn a_leaking_test_fails_and_one_that_needs_a_debugger_is_told_the_line_to_add() {
    let lists = "add_executable(app main.c)\ntarget_link_options(app PRIVATE -fsanitize=address)";
    let leaker = "void *malloc(unsigned long);\nint main(void) { for (int i = 0; i < 99; i++) malloc(7); }";
    let workspace =
        Workspace::c_project(lists, &[("main.c", leaker), ("debug.sh", "gdb -batch -ex run true | grep normally")]);
    workspace
        .append("BUILD.forge", "sh_test(name = 'leaks', src = ':app')\nsh_test(name = 'debugs', src = 'debug.sh')");
    in_a_container(&workspace, "test :leaks").exits(3).says("LeakSanitizer: detected memory leaks");

    let outcome = in_a_container(&workspace, "test :debugs");
    let line = outcome.exits(1).cases([0, 0, 0, 1]).after("add `").split('`').next().unwrap();
    workspace.replace("BUILD.forge", "'debug.sh'", &format!("'debug.sh', {line}"));
    in_a_container(&workspace, "test :debugs --allow-no-sandbox").exits(0).cases([1, 0, 0, 0]);
}

#[test]
fn a_pinned_toolchain_is_set_up_and_run_with_its_own_loader() {
    let rules = format!(
        "toolchain(name = 'changed', base = ':tiny', setup = 'echo set up > /usr/mark; rm /usr/bin/sleep')
        \ngenrule(name = 'g', toolchain = ':changed', outs = ['out'], {RUN_THE_SCRIPT})
        \ngenrule(name = 'r', toolchain = ':changed', srcs = ['run.sh'], outs = ['r'], cmd = 'cp $< $@', executable = True)"
    );
    let workspace = crate::tiny_root::workspace(&rules, &[]);
    let script = "#!/bin/bash\ncat /usr/mark /proc/self/comm; ls /usr/bin; ls -l /proc/self/exe | { read -a words; echo ${words[-1]}; }";
    let seen = prints_as_with_mounts(&workspace, script);
    assert!(seen.starts_with("set up\ncat\n") && seen.ends_with("/usr/bin/ls\n") && !seen.contains("sleep"), "{seen}");
    in_a_container(&workspace, "build :g --cache-dir ../other").exits(0).ran(&[]);
    in_a_container(&workspace, "run :r").prints(&seen);
    workspace.write("run.sh", "#!/bin/bash\necho $PWD; exit 7");
    in_a_container(&workspace, "run :r").exits(7).shows("my café");
}

#[test]
fn ldd_lists_a_64_bit_programs_libraries_though_the_machine_has_a_32_bit_loader() {
    assert!(std::path::Path::new("/lib/ld-linux.so.2").exists(), "libc6-i386 is not installed");
    let workspace = Workspace::genrule("cmd = 'ldd /bin/ls > $@'", &[]);
    in_a_container(&workspace, "build").exits(0);
    assert!(workspace.read("forge-out/g/out").contains("libc.so.6 => "));
}

#[test]
fn an_action_finds_its_own_processes_and_terminals_and_no_others() {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let name = nix::unistd::ttyname(&terminal.slave).unwrap();
    let script = format!(
        "cat /proc/{0}/environ; ls /proc/{0}/cwd; ls {1}; python3 -c 'import os; open(os.ttyname(os.openpty()[1])); print(1)'",
        std::process::id(),
        name.display()
    );
    let workspace = Workspace::genrule(RUN_THE_SCRIPT, &[("run.sh", &script)]);
    in_a_container(&workspace, "build").exits(0);
    let seen = workspace.read("forge-out/g/out");
    assert!(seen.matches("No such file or directory").count() == 3, "{seen}");
    assert!(seen.ends_with("\n1\n"), "{seen}");
}

#[test]
fn a_program_finds_its_build_folder_without_namespaces() {
    in_a_container(&crate::run_and_install::workspace(), "run :app -- mine.txt").prints("source built mine plugin\n");
}
