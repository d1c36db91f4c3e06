//! What all sandboxes must do alike: see every way to learn of a file, and catch every way to write one.

use crate::workspace::{Outcome, Workspace, sandboxes};

/// Each prints 1 and then 2, as `fill` leaves `$D`. A folder among the sources is in no key, but for its own names.
const WAYS: [(&str, &str); 35] = [
    ("cat", "cat $D/f"),
    ("dots", "cat $D/sub/../../in/f"),
    ("link", "cat $D/link"),
    ("link_in_tmp", "ln -s $PWD/$D /tmp/l; cat /tmp/l/f"),
    ("link_to_folder", "cat $D/down/../f"),
    ("proc_cwd", "cd $D; cat /proc/self/cwd/f"),
    ("proc_root", "cat /proc/self/root/$PWD/$D/f"),
    ("proc_of_another", "cd $D; p=$$; cd /; (cd /forge/src; exec 5< $D; cat /proc/$BASHPID/fd/5/f; true)"),
    ("dev_fd", "cat /dev/fd/5/f 5< $D"),
    ("shebang", "$D/script"),
    ("loader", "$D/loaded"),
    ("size", "stat -c %s $D/sized"),
    ("absent", "test -e $D/late && echo 2 || echo 1"),
    ("mode", "test -x $D/moded && echo 2 || echo 1"),
    ("target", "readlink $D/dangling"),
    ("listing", "ls $D/listed | wc -l"),
    ("rmdir", "rm $D/listed/1; rmdir $D/listed 2>/dev/null && echo 1 || echo 2"),
    ("append", "echo >> $D/f; head -1 $D/f"),
    ("moved_file", "mv $D/f /forge/build/g; cat /forge/build/g"),
    ("moved_folder", "mv $D /forge/build/g; cat /forge/build/g/f"),
    ("hard_link", "ln $D/f $D/g; cat $D/g"),
    ("locked", "chmod 0 d; ! test -e $D/f; chmod 755 d; cat $D/f"),
    ("host_mode", "test -x /bin/sh -a ! -x /usr/include/stdio.h && cat $D/f"),
    ("link_count", "n=$(stat -c %h d); [ $n = 1 -o $n = 4 ]; cat $D/f"),
    ("tar", "tar -C $D -cf - . | tar -xOf - ./f"),
    (
        "suspended",
        "sh -c 'kill -STOP $$; cat $D/f' & until grep -q '^State:.[Tt]' /proc/$!/status; do :; done; while kill -CONT $! 2>/dev/null; do sleep 0.01; done",
    ),
    ("openat", "$PROBE openat $D"),
    ("openat2", "$PROBE openat2 $D"),
    ("fchdir", "$PROBE fchdir $D"),
    ("reopen", "$PROBE reopen $D"),
    ("thread", "$PROBE thread $D"),
    ("signals", "$PROBE signals $D"),
    ("ring", "$PROBE ring $D"),
    ("fexecve", "$PROBE fexecve $D"),
    ("leak_check", "gcc -fsanitize=address -o /tmp/p probe.c && /tmp/p plain $D"),
];

/// A tracer cannot follow these, or would break them.
const UNOBSERVED_WAYS: [(&str, &str); 2] =
    [("int80", "$PROBE int80 $D"), ("debugger", "gdb -q -batch -ex run --args $PROBE plain $D 2>&1 | grep -x '[12]'")];

fn project(ways: &[(&str, &str)]) -> Workspace {
    let mut build =
        "genrule(name = 'probe', srcs = ['probe.c'], outs = ['p'], cmd = 'gcc -o $@ $< -pthread')\n".to_owned();
    let workspace = Workspace::new(&[("probe.c", include_str!("probe.c"))]);
    for (name, script) in ways {
        workspace.write(&format!("{name}.sh"), script);
        build += &format!(
            "genrule(name = '{name}', srcs = ['{name}.sh', 'probe.c', 'd'], tools = [':probe'], outs = ['{name}'], \
             cmd = 'D=d/in PROBE=$(location :probe) bash -e {name}.sh > $@')\n"
        );
    }
    workspace.write("BUILD.forge", &build);
    workspace
}

fn fill(workspace: &Workspace, number: u8) {
    workspace.shell(&format!(
        r#"mkdir -p d/in/sub d/in/listed d/other; cd d/in; n={number}
        echo $n > f; ln -sfn f link; ln -sfn ../in/sub down; ln -sfn $n dangling; truncate -s $n sized; touch listed/$n moded
        [ $n = 1 ] || (touch late; chmod +x moded)
        echo "int puts(char *); int main(void) {{ puts(\"$n\"); return 0; }}" | gcc -w -o f.elf -x c -
        echo "void _start(void) {{ __asm__(\"syscall\" :: \"a\"(1), \"D\"(1), \"S\"(\"$n\\n\"), \"d\"(2) : \"rcx\");
            __asm__(\"syscall\" :: \"a\"(60), \"D\"(0)); }}" | gcc -nostdlib -static-pie -o own-loader -x c -
        echo 'int main(void) {{}}' | gcc -o loaded -Wl,--dynamic-linker=/forge/src/d/in/own-loader -x c -
        printf '#! /forge/src/d/in/f.elf -x\n' > script; chmod +x script"#
    ));
}

#[track_caller]
fn build_and_expect(workspace: &Workspace, sandbox: &str, ways: &[(&str, &str)], number: u8) -> Outcome {
    let outcome = workspace.forge(&format!("build -k --sandbox {sandbox}"));
    outcome.exits(0);
    for (name, _) in ways {
        assert_eq!(workspace.read(&format!("forge-out/{name}/{name}")), format!("{number}\n"), "{name} in {sandbox}");
    }
    outcome
}

#[test]
fn each_way_to_learn_of_a_file_is_seen_and_the_entries_are_shared() {
    let ways = [&WAYS[..], &[("undumpable", "$PROBE undumpable $D")]].concat();
    for sandbox in sandboxes() {
        let workspace = project(&ways);
        fill(&workspace, 1);
        let outcome = build_and_expect(&workspace, &sandbox, &ways, 1);
        for action in outcome.summary["ran"].as_array().unwrap() {
            // An overlay cannot rename a folder of the view.
            let expected = if action["name"] == "moved_folder" && sandbox == "fuse" { "trace" } else { &sandbox };
            assert_eq!(action["sandbox"], expected, "{action}");
        }
        workspace.write("d/other/unread", "");
        for other in sandboxes() {
            std::fs::remove_dir_all(workspace.cache.join("v1/snapshots")).unwrap();
            build_and_expect(&workspace, &other, &ways, 1).ran(&[]);
        }
        fill(&workspace, 2);
        build_and_expect(&workspace, &sandbox, &ways, 2);
    }
}

#[test]
fn what_cannot_be_traced_runs_unobserved_or_is_refused() {
    for sandbox in sandboxes() {
        let workspace = project(&UNOBSERVED_WAYS);
        fill(&workspace, 1);
        if sandbox == "rewrite" {
            let outcome = workspace.forge("build -k --sandbox rewrite");
            outcome.exits(1).says("it uses ptrace").says("it makes 32-bit system calls").says("no-sandbox");
            assert!(UNOBSERVED_WAYS.iter().all(|(name, _)| !workspace.path(&format!("forge-out/{name}")).exists()));
            continue;
        }
        let outcome = build_and_expect(&workspace, &sandbox, &UNOBSERVED_WAYS, 1);
        build_and_expect(&workspace, &sandbox, &UNOBSERVED_WAYS, 1).ran(&[]);
        if sandbox == "trace" {
            outcome.says("uses ptrace").says("makes 32-bit system calls").says("counts as read");
            workspace.write("d/unread", "");
            workspace.forge("build :int80 --sandbox trace").exits(0).ran(&["genrule int80"]);
        }
        fill(&workspace, 2);
        build_and_expect(&workspace, &sandbox, &UNOBSERVED_WAYS, 2);
    }
}

/// With an argument it leaks. Its threads each keep the only pointer to a block: on a stack, or in a register.
const LEAKER: &str = r#"#include <pthread.h>
#include <stdlib.h>
#include <unistd.h>
static volatile int started;
static void *sleeps(void *_) { void *volatile block = malloc(1); __sync_fetch_and_add(&started, 1); pause(); return block; }
static void *calls(void *_) { void *volatile block = malloc(2); __sync_fetch_and_add(&started, 1); while (block) access("/tmp", 0); }
static void *spins(void *hidden) { __asm__ volatile("not %0; lock incl %1; 1: jmp 1b" : "+r"(hidden), "+m"(started)); return 0; }
static void *hides(void *_) { return (void *)~(long)malloc(3); }
int main(int count, char **_) {
  pthread_t thread;
  void *hidden;
  pthread_create(&thread, 0, hides, 0);
  pthread_join(thread, &hidden);
  pthread_create(&thread, 0, sleeps, 0);
  pthread_create(&thread, 0, calls, 0);
  if (count == 1) pthread_create(&thread, 0, spins, hidden);
  while (started < (count == 1 ? 3 : 2)) {}
}"#;

#[test]
fn a_leak_check_gives_its_plain_verdict_and_stays_observed() {
    let script = "for compiler in gcc clang; do $compiler -w -fsanitize=address -o $TMPDIR/leaker leaker.c
        for round in 1 2 3; do $TMPDIR/leaker; echo $?; $TMPDIR/leaker leak 2>&1 | grep -o 'Direct leak of 3 byte'; done; done";
    let workspace = Workspace::genrule(
        "srcs = ['run.sh', 'leaker.c'], cmd = 'bash run.sh > $@'",
        &[("run.sh", script), ("leaker.c", LEAKER)],
    );
    let plain = workspace.shell("TMPDIR=.. bash run.sh");
    assert_eq!(plain, "0\nDirect leak of 3 byte\n".repeat(6));
    for sandbox in sandboxes() {
        let outcome = workspace.forge(&format!("build --rerun --sandbox {sandbox}"));
        assert_eq!(outcome.exits(0).summary["ran"][0]["sandbox"], sandbox);
        assert_eq!(workspace.read("forge-out/g/out"), plain);
    }
}

#[test]
fn an_unobserved_action_gets_a_folder_of_the_checkout_only_if_it_goes_there() {
    // The traced attempt ends at `gdb`, so it shows none of the folders that are read after that.
    let script =
        "test -d d; gdb -q -batch -ex run /bin/true > /dev/null; cat d/a/f; ! grep -q 2 d/a/f || cat d/b/deep/f";
    let workspace = Workspace::genrule("srcs = ['run.sh', 'd'], cmd = 'bash run.sh > $@'", &[("run.sh", script)]);
    workspace.shell("mkdir -p d/a d/b/deep d/old-build; echo 1 > d/a/f; echo 3 > d/b/deep/f; echo 1 > d/old-build/f");
    let build = |ran: &[&str], out: &str| {
        workspace.forge("build --sandbox trace").exits(0).ran(ran);
        assert_eq!(workspace.read("forge-out/g/out"), out);
    };
    build(&["genrule out"], "1\n");
    workspace.shell("echo 2 > d/old-build/f; echo 4 > d/b/deep/f");
    build(&[], "1\n");
    workspace.write("d/a/f", "2\n");
    build(&["genrule out"], "2\n4\n");
}

#[test]
fn an_unobserved_action_depends_on_all_the_hosts_tools() {
    let workspace = Workspace::genrule("cmd = 'unshare -Urm true || true; /opt/tool > $@'", &[]);
    for version in ["1", "2"] {
        workspace.write("../machine/tool", &format!("#!/bin/sh\necho {version}"));
        workspace
            .on_a_changed_machine("mount --bind ../machine /opt; forge build --sandbox trace")
            .exits(0)
            .says("unobserved");
        assert_eq!(workspace.read("forge-out/g/out").trim(), version);
    }
}

#[test]
fn a_host_file_that_an_earlier_action_read_counts_for_a_later_one() {
    let rules = "[genrule(name = n, outs = [n], cmd = 'cat /opt/shared > $@') for n in ['a', 'b', 'c']]
genrule(name = 'apart', outs = ['apart'], cmd = 'cat /opt/other > $@')";
    for sandbox in sandboxes() {
        let workspace = Workspace::new(&[("BUILD.forge", rules), ("../machine/shared", "1"), ("../machine/other", "")]);
        let script = format!(
            "mount --bind ../machine /opt; forge build -j 1 --sandbox {sandbox} --summary-json ../summary.json"
        );
        workspace.on_a_changed_machine(&script).exits(0);
        workspace.write("../machine/shared", "2");
        workspace.on_a_changed_machine(&script).exits(0).ran(&["genrule a", "genrule b", "genrule c"]);
        assert_eq!(workspace.read("forge-out/c/c"), "2");
    }
}

#[test]
fn a_large_tool_that_is_mounted_counts_as_read_if_and_only_if_it_is_used() {
    let after_link = "if grep -q use ../src/in; then
        /opt/tool; stat -c %Y /opt/tool; grep -c ' /opt/tool ' /proc/self/mountinfo; ! echo >> /opt/tool
    fi > out";
    let lists = "add_executable(app main.c)\nadd_custom_command(TARGET app POST_BUILD COMMAND sh ../src/post.sh BYPRODUCTS out)";
    for sandbox in sandboxes().into_iter().filter(|name| name != "rewrite") {
        let workspace = Workspace::c_project(lists, &[("main.c", "int main(void) {}"), ("post.sh", after_link)]);
        workspace.replace("BUILD.forge", "project = ':p'", "project = ':p', outs = ['out']");
        let script = format!(
            "mount --bind ../machine /opt; forge build :app --sandbox {sandbox} --summary-json ../summary.json"
        );
        let install = |version: u8| {
            workspace.write("../machine/tool", &format!("#!/bin/sh\necho {version}; exit\n{}", "#".repeat(300_000)));
            workspace.shell("touch -d @7 ../machine/tool");
        };
        let build = |ran: &[&str], out: &str| {
            workspace.on_a_changed_machine(&script).exits(0).ran(ran);
            assert_eq!(workspace.read("forge-out/app/out"), out, "{sandbox}");
        };
        install(1);
        workspace.write("in", "use");
        build(&["configure .", "compile main.c", "link app"], "1\n946684800\n0\n");
        workspace.write("in", "use again");
        build(&["link app"], "1\n946684800\n1\n");
        install(2);
        build(&["link app"], "2\n946684800\n1\n");
        workspace.write("in", "do without");
        build(&["link app"], "");
        install(3);
        build(&[], "");
    }
}

const WRITES: &str = r#"set -e; cd "$1/d"
echo new > new; mkdir -p made/empty; ln -s new new-link
echo more >> appended; echo other > truncated; chmod +x moded; truncate -s 2 cut
cp -p same-size overwritten; cp -p same-size tmp; mv tmp renamed-over
rm removed link; rm -r gone; rm -r remade; mkdir remade; echo again > remade/b
rm became-folder; mkdir became-folder; rm -r became-file; echo file > became-file
mv moved moved2; mv folder folder2; ln linked linked2; echo both >> linked2
(set -C; echo refused > kept) 2>/dev/null || true; mv -n new kept || true; cat untouched > /dev/null
mkdir temporary; touch temporary/x; rm -r temporary
python3 -c 'import os, socket; os.fchmod(os.open("fchmoded", os.O_RDONLY), 0o755)
socket.socket(socket.AF_UNIX).bind("deep/er/socket"); os.remove("deep/er/socket")'
"#;
const DUMP: &str = r#"cd "$1/d"; find . -mindepth 1 -printf '%p %y %l\n' | sort; find . -type f -perm -u+x | sort
find . -type f | sort | xargs tail -n +1"#;

#[test]
fn each_way_to_write_reaches_the_next_action_as_on_a_plain_disk() {
    let lists = "add_custom_command(OUTPUT first COMMAND sh ${CMAKE_SOURCE_DIR}/write.sh ${CMAKE_SOURCE_DIR})
        add_custom_command(OUTPUT dump DEPENDS first COMMAND sh ${CMAKE_SOURCE_DIR}/dump.sh ${CMAKE_SOURCE_DIR} > dump)
        add_custom_target(app DEPENDS dump)";
    for sandbox in sandboxes() {
        let workspace =
            Workspace::c_project(lists, &[("write.sh", WRITES), ("dump.sh", DUMP), ("d/same-size", "12345678901234")]);
        let names = "appended truncated moded cut overwritten renamed-over removed gone/a gone/b/c remade/a remade/b \
            became-folder became-file/a moved folder/a folder/b/c linked kept untouched fchmoded deep/er/a";
        names.split(' ').for_each(|name| workspace.write(&format!("d/{name}"), &format!("{name:14.14}")));
        workspace.shell("ln -s kept d/link");
        workspace.forge(&format!("build :app --sandbox {sandbox}")).exits(0);
        assert_eq!(workspace.read("forge-out/app/dump"), workspace.shell("sh write.sh .; sh dump.sh ."), "{sandbox}");
    }
}

#[test]
fn listings_are_sorted_and_folders_and_tools_have_a_fixed_time_and_a_long_listing_survives_removals() {
    let command = "(ls -U d | md5sum; ls d | md5sum; stat -c %Y d /usr/bin/ls | uniq; rm -r d; ls) > $@";
    for sandbox in sandboxes() {
        let workspace = Workspace::genrule(&format!("srcs = ['d'], cmd = '{command}'"), &[]);
        workspace.shell("mkdir d; cd d; touch $(seq 3000)");
        workspace.forge(&format!("build --sandbox {sandbox}")).exits(0);
        let out = workspace.read("forge-out/g/out");
        let lines = Vec::from_iter(out.lines());
        assert_eq!(lines[1..], [lines[0], "946684800"], "{sandbox}");
    }
}
