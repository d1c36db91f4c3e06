//! Machines that are less free than a developer's own.

use crate::workspace::{FORGE, Workspace, sandboxes};

/// It removes and remakes a folder, which asks the most of an overlay's upper filesystem.
fn project() -> Workspace {
    let command = "cat d/f > $@; rm -r d; mkdir d; ls d >> $@";
    Workspace::genrule(&format!("srcs = ['d'], cmd = '{command}'"), &[("d/f", "right")])
}

const NO_FUSE: &str = "mkdir ../dev; cd ../dev; for name in null zero full random urandom tty; do
    touch $name; mount --bind /dev/$name $name; done; mount --rbind . /dev; cd -";

#[test]
fn without_fuse_auto_traces_and_says_so() {
    let workspace = project();
    let script = format!(
        "{NO_FUSE}; forge build --sandbox fuse || echo \"exit $?\"; forge doctor --offline --sandbox auto || true
        forge build --sandbox auto --summary-json ../summary.json"
    );
    let outcome = workspace.on_a_changed_machine(&script);
    outcome.exits(0).shows("exit 5").says("--device /dev/fuse").shows("sandbox: `trace`");
    outcome.says("ran in the `trace` sandbox, since forge cannot open /dev/fuse");
    assert_eq!(outcome.summary["ran"][0]["sandbox"], "trace");
    assert_eq!(workspace.read("forge-out/g/out"), "right");
}

#[test]
fn without_user_namespaces_auto_rewrites_and_the_others_name_each_platforms_setting() {
    let build = |sandbox: &str| {
        project().on_a_changed_machine(&format!(
            "echo 0 > /proc/sys/user/max_user_namespaces; forge build --sandbox {sandbox}"
        ))
    };
    build("auto").exits(0).says("ran in the `rewrite` sandbox, since forge cannot enter new namespaces");
    for sandbox in ["fuse", "trace"] {
        let outcome = build(sandbox);
        outcome.exits(5).says("--security-opt seccomp=unconfined").says("seccompProfile: {type: Unconfined}");
        outcome.says("kernel.apparmor_restrict_unprivileged_userns=0").says("user.max_user_namespaces");
    }
}

#[test]
fn a_container_that_masks_proc_still_builds_and_leaves_no_process() {
    let command =
        "test /proc/$$$$ -ef /proc/self/../$$$$; cat /proc/$$$$/comm > $@; setsid sleep 600 & sleep $${WAIT:-0}";
    for sandbox in sandboxes() {
        let workspace = Workspace::genrule(&format!("timeout = 60, cmd = '{command}'"), &[]);
        let script = format!("mount --bind /dev/null /proc/uptime; forge build --sandbox {sandbox}");
        workspace.on_a_changed_machine(&script).exits(0);
        assert_eq!((workspace.read("forge-out/g/out"), workspace.leftovers()), ("bash\n".into(), vec![]));
        workspace.replace("BUILD.forge", "timeout = 60", "timeout = 1, env = {'WAIT': '600'}");
        workspace.on_a_changed_machine(&script).exits(1).says("timed out");
        assert_eq!(workspace.leftovers(), [""; 0]);
    }
}

#[test]
fn where_proc_is_masked_a_program_that_the_cache_has_lost_is_made_again() {
    let rule = "def body(ctx):
    out = ctx.actions.declare_file('out')
    ctx.actions.run(executable = ctx.file.tool.path, arguments = [out.path], inputs = [ctx.file.tool, ctx.file.src], outputs = [out])
    return [DefaultInfo(files = depset([out]))]
r = rule(body, attrs = {name: attr.label(allow_single_file = True) for name in ['tool', 'src']})";
    let build = "load(':r.star', 'r')\nr(name = 'g', tool = ':tool', src = 'in')
genrule(name = 'tool', srcs = ['t.sh'], outs = ['t'], cmd = 'cp $< $@')";
    for sandbox in sandboxes() {
        let workspace = Workspace::new(&[("BUILD.forge", build), ("r.star", rule), ("in", "1")]);
        workspace.write("t.sh", "#!/bin/sh\ncat /forge/src/in > $1");
        let build = format!("timeout 100 '{FORGE}' build :g --sandbox {sandbox}");
        let script =
            format!("mount --bind /dev/null /proc/uptime; {build}; rm -r ../the*cache/v1/blobs; echo 2 > in; {build}");
        workspace.on_a_changed_machine(&script).exits(0).says("starting again");
        assert_eq!(workspace.read("forge-out/g/out"), "2\n");
    }
}

#[test]
fn the_cache_may_be_on_another_filesystem_or_on_an_overlay() {
    let overlay = "mkdir low up work; mount -t overlay -o lowerdir=low,upperdir=up,workdir=work,userxattr none cache";
    for (sandbox, mount) in sandboxes().iter().flat_map(|it| [(it, "mount -t tmpfs none cache"), (it, overlay)]) {
        let workspace = crate::tiny_root::workspace(
            "toolchain(name = 'changed', base = ':tiny', setup = 'echo set up > /usr/mark')
genrule(name = 'pinned', toolchain = ':changed', outs = ['out'], cmd = 'cat /usr/mark > $@')",
            &[("d/f", "right")],
        );
        workspace.append("BUILD.forge", &format!("\n{}", project().read("BUILD.forge")));
        let build =
            format!("forge build :g :pinned --sandbox {sandbox} --cache-dir ../cache --summary-json ../summary.json");
        let script = format!("(cd ..; mkdir cache; {mount}); {build}; rm -r forge-out; {build}");
        workspace.on_a_changed_machine(&script).exits(0).ran(&[]);
        assert_eq!(["g", "pinned"].map(|name| workspace.read(&format!("forge-out/{name}/out"))), ["right", "set up\n"]);
    }
}

#[test]
fn a_read_only_checkout_builds_and_tests_and_says_where_its_outputs_are() {
    let workspace = project();
    workspace.append(
        "BUILD.forge",
        "sh_test(name = 't', src = 't.sh')\ngenrule(name = 'r', outs = ['r'], cmd = 'cp t.sh $@', srcs = ['t.sh'])",
    );
    workspace.write("t.sh", "#!/bin/sh\necho it ran; test -z \"$FAIL\"");
    let read_only = "mount --bind -o ro . \"$PWD\"; cd \"$PWD\"";
    let outcome = workspace.on_a_changed_machine(&format!("{read_only}; forge test; forge run :r; forge build :g"));
    let folder = outcome.prints("it ran\n").after("cannot be written, so the outputs are in ");
    assert_eq!(workspace.read(&format!("{folder}/g/out")), "right");
    let failed = workspace.on_a_changed_machine(&format!("{read_only}; forge test --test-env FAIL=1"));
    assert!(workspace.read(failed.exits(3).after("log: ")).contains("it ran"));
    assert!(!workspace.path("forge-out").exists());
}

#[test]
fn a_checkout_reached_through_a_link_has_the_same_keys() {
    let workspace = project();
    workspace.forge("build").exits(0);
    let script = "ln -s \"$PWD\" ../link; cd ../link/d; forge build //:g --summary-json ~/summary.json";
    workspace.in_a_shell(script).exits(0).ran(&[]);
    workspace.write("d/f", "edited");
    workspace.in_a_shell(&script.replace("ln -s", "ln -sfn")).exits(0).ran(&["genrule out"]);
    assert_eq!(workspace.read("forge-out/g/out"), "edited");
}

#[test]
fn a_user_who_is_not_root_builds_and_removes_what_an_action_locked() {
    let command = "cat d/f > $@; mkdir -p /tmp/a/b /forge/build/a/b; chmod 0 /tmp/a /forge/build/a d/f d";
    let workspace = Workspace::genrule(&format!("srcs = ['d'], cmd = '{command}'"), &[("d/f", "right")]);
    // `nobody` may not be allowed into the folder where forge was built.
    workspace.shell(&format!(
        "cp '{FORGE}' ~/forge; run=; [ $(id -u) != 0 ] || {{ chown -R nobody ~; run='setpriv --reuid=nobody --regid=nogroup --clear-groups'; }}
        $run ~/forge build; rmdir ~/.cache/forge/v1/scratch"
    ));
    assert_eq!(workspace.read("forge-out/g/out"), "right");
}
