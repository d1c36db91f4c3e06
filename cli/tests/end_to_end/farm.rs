//! Remote execution, on `buildbox-casd`.

use crate::gpus::{GFX90A, GFX942, add_amd_cards};
use crate::servers::CacheServer;
use crate::tiny_root;
use crate::workspace::{Workspace, sandboxes};

/// One whose targets run in the toolchain `:tiny`.
pub fn workspace(lines: &str, files: &[(&str, &str)]) -> Workspace {
    let workspace = tiny_root::workspace(lines, files);
    workspace.replace("BUILD.forge", "oci_toolchain", "package(default_toolchain = ':tiny')\noci_toolchain");
    workspace
}

pub fn files_on(farm: &CacheServer) -> Vec<std::path::PathBuf> {
    let items = walkdir::WalkDir::new(farm.folder.path().join("data/cas/objects")).into_iter().flatten();
    items.filter(|item| item.file_type().is_file()).map(walkdir::DirEntry::into_path).collect()
}

pub fn find_on(farm: &CacheServer, text: &str) -> Option<std::path::PathBuf> {
    let has_it = |file: &std::path::PathBuf| file.metadata().unwrap().len() == text.len() as u64;
    files_on(farm).into_iter().filter(has_it).find(|file| std::fs::read(file).unwrap() == text.as_bytes())
}

#[test]
fn the_example_passes_on_a_farm_with_the_bytes_and_the_entries_of_a_local_build() {
    let (farm, there, mut here) = (CacheServer::executor(), Workspace::kernels(), Workspace::kernels());
    let command = "test //gpu:gtest_cpu //gpu:tests_cpu --locked";
    let outcome = farm.on_farm(&there, command);
    assert_eq!(Vec::from_iter(outcome.exits(0).kinds_run("local")), ["setup"]);
    assert_eq!(
        Vec::from_iter(outcome.kinds_run("remote")),
        ["compile", "configure", "custom", "link", "list", "symlink", "test"]
    );
    there.forge(command).exits(0).ran(&[]);

    here.cache = there.home.path().join("another cache");
    here.forge("build //gpu:tests_cpu --locked").exits(0);
    here.shell(&format!("diff -r forge-out/gpu/tests_cpu '{}'", there.path("forge-out/gpu/tests_cpu").display()));

    there.replace("src/tensor.cpp", "#include", "// Edited.\n#include");
    let outcome = farm.on_farm(&there, command);
    outcome.exits(0).ran(&["compile src/tensor.cpp"]);
    assert!(outcome.summary["remote_executor"]["bytes_uploaded"].as_u64().unwrap() < 100_000);
}

#[test]
fn a_worker_shows_what_this_machine_would_in_either_sandbox() {
    let script = "find /forge/src /etc -printf '%p %y %m %l\\n' | sort; find /forge/src -type f -printf '%s %T@\\n' | sort
        find /usr/bin/cat -printf '%T@\\n'; cat data/link data/\\$$'\\\\xe9' || true; env | sort; id; echo x > ~/kept/file";
    let rule = format!(
        "genrule(name = 'g', srcs = ['data'], outs = ['out'], caches = {{'kept': '~/kept'}}, tags = ['no-cache'], cmd = '''({script}) > $@ 2>&1''')"
    );
    let (farm, workspace) = (CacheServer::executor(), workspace(&rule, &[("data/tool", "#!"), ("data/a b", "")]));
    workspace.shell("mkdir data/empty; ln -s tool data/link; ln -s /nowhere data/dangling; echo odd > data/$'\\xe9'");
    let made = || std::fs::read(workspace.path("forge-out/g/out")).unwrap();
    workspace.forge("build :g").exits(0);
    let expected = made();
    for sandbox in sandboxes() {
        std::fs::write(farm.folder.path().join("worker.toml"), format!("sandbox = '{sandbox}'")).unwrap();
        let outcome = farm.on_farm(&workspace, "build :g");
        let ran = &outcome.exits(0).summary["ran"][0];
        assert_eq!([&ran["where"], &ran["sandbox"]], ["remote", &sandbox]);
        assert_eq!(String::from_utf8_lossy(&made()), String::from_utf8_lossy(&expected));
    }
}

#[test]
fn an_output_stays_on_the_farm_until_it_is_needed_here() {
    let rules = "genrule(name = 'a', outs = ['a.txt'], cmd = 'echo only-there > $@')
genrule(name = 'b', srcs = [':a'], outs = ['b.txt'], cmd = 'cat $< $< > $@')
genrule(name = 'c', srcs = [':a'], outs = ['c.txt'], cmd = 'cat $< $< $< > $@', tags = ['no-remote'])
genrule(name = 'e', outs = ['e.txt'], cmd = 'echo -march=native > $@')
genrule(name = 'd', outs = ['d.txt'], cmd = 'touch $@', toolchain = 'host')";
    let (farm, workspace) = (CacheServer::executor(), workspace(rules, &[]));
    let is_here = || {
        workspace.shell("grep -rlx only-there ../the*cache/*/blobs | xargs -r -d '\\n' wc -c || true").contains("11 ")
    };
    farm.on_farm(&workspace, "build :b").exits(0).says("Farm: 2 ran there").says("queued for");
    assert_eq!(workspace.read("forge-out/b/b.txt"), "only-there\n".repeat(2));
    assert!(!is_here());
    workspace.forge("explain :b").shows("2 ran on the farm").shows("//:a genrule a.txt on ");
    workspace.forge("report").exits(0);
    assert!(workspace.read("forge-out/report.html").contains(", queued for "));

    let outcome = farm.on_farm(&workspace, "build :c :d :e");
    outcome.exits(0).says("//:c runs on this machine: it is tagged `no-remote`");
    outcome.says("//:d runs on this machine: it uses the `host` toolchain");
    outcome.says("//:e runs on this machine: it says `=native`");
    assert!(is_here() && outcome.kinds_run("remote").is_empty());
}

#[test]
fn a_farm_and_another_server_as_the_cache_work_together() {
    let rules = "genrule(name = 'a', outs = ['a.txt'], cmd = 'echo a > $@')
genrule(name = 'b', srcs = [':a', 'in'], outs = ['b.txt'], cmd = 'cat $(SRCS) > $@')";
    let (cache, workspace) = (CacheServer::forge("", &[]), workspace(rules, &[("in", "1\n")]));
    let flags = format!("--remote-cache {} --remote-upload", cache.url);
    CacheServer::executor().on_farm(&workspace, &format!("build :b {flags}")).exits(0);
    workspace.shell("rm -r ../the*cache; echo 2 > in");
    CacheServer::executor().on_farm(&workspace, &format!("build :b {flags}")).exits(0).ran(&["genrule b.txt"]);
    assert_eq!(workspace.read("forge-out/b/b.txt"), "a\n2\n");
}

#[test]
fn only_the_project_is_sent_and_a_look_beyond_it_voids_the_run() {
    let rule = "def _look(ctx):
    out = ctx.actions.declare_file('out')
    script = 'for f in project/own other/deep/file top; do cat $f || echo none; done > $0; ls listed >> $0'
    ctx.actions.run(executable = 'sh', arguments = ['-c', script, out], inputs = [ctx.file.src], outputs = [out], whole_workspace = True)
    return [DefaultInfo(files = [out])]
look = rule(_look, attrs = {'src': attr.label(allow_single_file = True)})";
    let files = [("project/own", "own\n"), ("other/deep/file", "beyond\n"), ("top", "top\n"), ("listed/name", "")];
    let (farm, workspace) = (CacheServer::executor(), workspace("look(name = 'g', src = 'project')", &files));
    workspace.write("look.star", rule);
    workspace.replace("BUILD.forge", "package(", "load(':look.star', 'look')\npackage(");
    ["secret", "private/secret"].iter().for_each(|path| workspace.write(path, "never sent"));
    farm.on_farm(&workspace, "build :g").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "own\nbeyond\ntop\nname\n");
    assert!(find_on(&farm, "beyond\n").is_some() && find_on(&farm, "never sent").is_none());
    workspace.write("private/secret", "edited");
    farm.on_farm(&workspace, "build :g").exits(0).ran(&[]);
    workspace.write("other/deep/file", "edited\n");
    farm.on_farm(&workspace, "build :g").exits(0).ran(&["action out"]);
    assert_eq!(workspace.read("forge-out/g/out"), "own\nedited\ntop\nname\n");
}

#[test]
fn a_worker_sees_what_earlier_actions_deleted_or_dispute() {
    let rule = "def _steps(ctx):
    def step(name, script, before):
        out = ctx.actions.declare_file(name)
        return out, ctx.actions.run(executable = 'bash', arguments = ['-c', script, out], inputs = [ctx.file.src], outputs = [out], after = [it[1] for it in before], whole_workspace = True)
    first = step('first', 'ls project/deep > $0', [])
    one = step('one', 'rm project/deep/gone; mkdir /forge/build/both; touch $0', [first])
    two = step('two', 'cp -s /usr/bin/ls /forge/build/both; touch $0', [first])
    return [DefaultInfo(files = [step('out', 'ls project/deep /forge/build > $0', [one, two])[0]])]
steps = rule(_steps, attrs = {'src': attr.label(allow_single_file = True)})";
    let files = [("project/deep/gone", ""), ("project/deep/kept", ""), ("steps.star", rule)];
    let workspace = workspace("steps(name = 'g', src = 'project')", &files);
    workspace.replace("BUILD.forge", "package(", "load(':steps.star', 'steps')\npackage(");
    let farm = CacheServer::executor();
    std::fs::write(farm.folder.path().join("worker.toml"), "sandbox = 'trace'").unwrap();
    farm.on_farm(&workspace, "build :g").exits(0);
    assert_eq!(workspace.read("forge-out/g/out"), "/forge/build:\nboth\n\nproject/deep:\nkept\n");
}

#[test]
fn a_pass_is_keyed_by_the_card_that_the_worker_really_has() {
    let rule = "sh_test(name = 't', src = 't.sh', gpu = 'gfx942')";
    let (farm, workspace) = (CacheServer::executor(), workspace(rule, &[("t.sh", "#!/bin/sh\ncat /dev/kfd")]));
    let settings = format!("[gpu]\nroot = '{}/machine'\nprobe = ['true']", workspace.home.path().display());
    std::fs::write(farm.folder.path().join("worker.toml"), settings).unwrap();
    workspace.forge("test :t").exits(5).says("`--remote-executor` runs it on a farm");
    add_amd_cards(&workspace, &[GFX90A]);
    let outcome = farm.on_farm(&workspace, "test :t");
    outcome.exits(5).says("//:t needs a gfx942 GPU, and the worker `").says("gfx90a").cases([0, 0, 0, 1]);

    add_amd_cards(&workspace, &[GFX942]);
    farm.on_farm(&workspace, "test :t").exits(0).ran(&["test t.sh"]);
    farm.on_farm(&workspace, "test :t").exits(0).ran(&[]);
    workspace.forge("test :t").exits(0).ran(&[]);
    workspace.replace("../machine/sys/module/amdgpu/version", "6.10", "6.12");
    workspace.forge("test :t").exits(0).ran(&["test t.sh"]);
}

#[test]
fn resources_become_properties_under_the_farms_own_names() {
    let rule = "genrule(name = 'g', outs = ['o'], cmd = 'touch $@', gpu = 'sm_90', resources = {'cpu': 3, 'memory': '1G', 'gpu': 0.5})";
    let workspace = workspace(rule, &[]);
    workspace.write("forge.toml", "[remote_properties]\ngpu = 'card'\nISA = ''\n[remote_platform]\npool = 'big'");
    let outcome = workspace.forge(&format!("build :g --remote-executor grpc://{}", crate::servers::free_address()));
    outcome.exits(5).says("with OSFamily=linux, card=sm_90, cpu=3, gpu-share=0.5, memory=1073741824, pool=big: ");
    workspace.write("forge.toml", "[remote_properties]\ngpus = 'card'");
    workspace.forge("build :g").exits(2).says("forge sets no property `gpus`");
    workspace.write("forge.toml", "");
    workspace.forge("build :g --remote-executor s3://bucket").exits(2).says("the farm's address is wrong");
}
