//! What one machine has built or tested, another gets from a remote cache.

use crate::gpus::{GFX90A, GFX942, add_amd_cards};
use crate::servers::CacheServer;
use crate::workspace::Workspace;

/// Each has an empty cache, and a path of its own.
fn machine() -> Workspace {
    let workspace = Workspace::c_project(
        "add_executable(app main.c one.c two.c)",
        &[
            ("main.c", "#include <stdio.h>\nint one(), two(); int main() { printf(\"%d\", one() + two()); }"),
            ("one.c", "#include \"one.h\"\nint one() { return ONE; }"),
            ("one.h", "#define ONE 1"),
            ("two.c", "int two() { return 2; }"),
        ],
    );
    workspace.append("BUILD.forge", "genrule(name = 'big', outs = ['big'], cmd = 'head -c 9000000 /dev/urandom > $@')");
    workspace
}

fn object_files_in(workspace: &Workspace) -> usize {
    let files = walkdir::WalkDir::new(&workspace.cache).into_iter().flatten().filter(|it| it.file_type().is_file());
    let is_relocatable = |bytes: &Vec<u8>| bytes.starts_with(b"\x7fELF") && bytes[16] == 1;
    files.map(|file| std::fs::read(file.path()).unwrap()).filter(is_relocatable).count()
}

fn a_second_machine_runs_only_what_it_edits(server: &CacheServer) {
    let (first, second, third) = (machine(), machine(), machine());
    let outcome = server.run(&first, "build :app :big --remote-upload");
    outcome.exits(0).says("the `host` toolchain seldom hits").warns_of_the_remote(0);
    assert!(object_files_in(&first) >= 3);

    server.run(&second, "build :big --no-build").exits(0).ran(&[]).warns_of_the_remote(0);
    first.shell(&format!("cmp forge-out/big/big '{}'", second.path("forge-out/big/big").display()));
    server.run(&second, "run :app").prints("3").ran(&[]);
    assert_eq!(object_files_in(&second), 0);

    for checkout in [&second, &third] {
        checkout.replace("one.h", "1", "5");
    }
    server.run(&second, "run :app").prints("7").ran(&["compile one.c", "link app"]).warns_of_the_remote(0);
    server.run(&third, "build :app --no-build").exits(1).says("compile one.c: it is not in the cache").ran(&[]);
    // What was built before it was asked to upload goes up too.
    server.run(&second, "build :app --remote-upload").exits(0).ran(&[]);
    server.run(&third, "run :app --no-build").prints("7");
}

fn a_namespace_is_read_before_the_trusted_one_and_never_flows_back(server: &CacheServer) {
    let machine = |name: &str| {
        let rules = "genrule(name = 'base', outs = ['base'], cmd = 'echo base > $@')\n\
            genrule(name = 'g', srcs = [':base', 'in'], outs = ['out'], cmd = 'cat $(SRCS) > $@')";
        Workspace::new(&[("BUILD.forge", rules), ("in", name)])
    };
    server.run(&machine("main"), "build --remote-upload").exits(0).ran(&["genrule base", "genrule out"]);
    let request = machine("changed");
    server.run(&request, "build --remote-upload --cache-namespace pr-1").exits(0).ran(&["genrule out"]);
    server.run(&machine("changed"), "build --cache-namespace pr-1").exits(0).ran(&[]).warns_of_the_remote(0);
    server.run(&machine("changed"), "build --cache-namespace pr-2").exits(0).ran(&["genrule out"]);
    server.run(&machine("changed"), "build").exits(0).ran(&["genrule out"]);
    // Nor through the disk of an agent that builds both.
    server.run(&request, "build --remote-upload").exits(0).ran(&["genrule out"]);
}

#[test]
fn machines_share_through_forges_server() {
    let server = CacheServer::forge("", &[]);
    a_second_machine_runs_only_what_it_edits(&server);
    a_namespace_is_read_before_the_trusted_one_and_never_flows_back(&server);
}

#[test]
fn machines_share_through_buildbox_which_takes_only_sha256() {
    let server = CacheServer::buildbox();
    a_second_machine_runs_only_what_it_edits(&server);
    a_namespace_is_read_before_the_trusted_one_and_never_flows_back(&server);
    let workspace = Workspace::genrule("cmd = 'touch $@'", &[]);
    server.run(&workspace, "build --digest blake3").exits(0).warns_of_the_remote(1).says("takes no blake3");
    server.run(&workspace, "build").exits(0).warns_of_the_remote(0);
    server.run(&workspace, "build --offline").exits(0).ran(&[]);
}

#[test]
fn machines_share_through_s3() {
    let server = CacheServer::minio();
    a_second_machine_runs_only_what_it_edits(&server);
    a_namespace_is_read_before_the_trusted_one_and_never_flows_back(&server);
}

#[test]
fn nothing_is_written_unasked_or_against_a_tag() {
    let server = CacheServer::forge("", &[]);
    server.run(&Workspace::genrule("cmd = 'echo a > $@'", &[]), "build").exits(0);
    let tagged = || Workspace::genrule("cmd = 'echo a > $@', tags = ['no-remote']", &[]);
    server.run(&tagged(), "build --remote-upload").exits(0);
    assert_eq!(server.metric(&["forge_cache_files"]), 0);
    server.run(&Workspace::genrule("cmd = 'echo a > $@'", &[]), "build --remote-upload --digest sha256").exits(0);
    server.run(&Workspace::genrule("cmd = 'echo a > $@'", &[]), "build --digest sha256").exits(0).ran(&[]);
    server.run(&tagged(), "build --digest sha256").exits(0).ran(&["genrule out"]);
    tagged().forge("build --remote-upload").exits(2).says("needs a remote cache");
}

#[test]
fn a_pinned_toolchain_is_fetched_only_when_something_runs_in_it() {
    let server = CacheServer::forge("", &[]);
    let rule = "genrule(name = 'g', srcs = ['in'], outs = ['out'], toolchain = ':tiny', cmd = 'cp $< $@')";
    let (first, second) = (crate::tiny_root::workspace(rule, &[("in", "1")]), Workspace::new(&[]));
    let outcome = server.run(&first, "build :g --remote-upload");
    assert!(!outcome.exits(0).stderr.contains("warning"), "{}", outcome.stderr);
    first.shell(&format!("cp BUILD.forge in saved.tar '{}'", second.root.display()));
    server.run(&second, "build :g").exits(0).ran(&[]);
    second.write("in", "2");
    server.run(&second, "build :g").exits(0).ran(&["genrule out"]);
    assert_eq!(second.read("forge-out/g/out"), "2");
}

#[test]
fn a_gpu_node_tests_what_a_cpu_node_built_and_a_laptop_sees_where_it_passed() {
    let server = CacheServer::forge("", &[]);
    let machine = |gpu: &str, cards: &[u32]| {
        let workspace = crate::gtest::workspace("");
        let rules = format!(
            "genrule(name = 'binary', srcs = ['program'], outs = ['copy'], cmd = 'cp $< $@')\n\
             gtest(name = 't', binary = ':binary', {gpu})"
        );
        workspace.write("BUILD.forge", &rules);
        add_amd_cards(&workspace, cards);
        workspace
    };
    let (node, laptop) = (machine("gpu = 'gfx942'", &[GFX942]), machine("gpu = 'gfx942'", &[GFX90A]));
    server.run(&node, "test :t --no-build").exits(1).says("`--no-build`").ran(&[]);
    server.run(&machine("gpu = 'gfx942'", &[]), "build :t --remote-upload").exits(0).ran(&["genrule copy"]);
    server.run(&laptop, "test :t").exits(5);

    let mut in_ci = server.command(&node, "test :t --no-build --remote-upload");
    in_ci.env("BUILD_URL", "https://ci.example/job/7/").env("GIT_COMMIT", "0123456789abcdef");
    node.run(&mut in_ci).exits(0).ran(&["list copy", "test copy"]);

    let outcome = server.run(&laptop, "test :t --junit junit.xml");
    outcome
        .exits(0)
        .ran(&[])
        .cases([3, 0, 2, 0])
        .says("with 1 × gfx942")
        .says("0123456789ab, in https://ci.example/job/7/");
    assert_eq!(outcome.summary["cached_tests"][0]["commit"], "0123456789abcdef");
    assert!(laptop.read("junit.xml").contains("https://ci.example/job/7/"));
    server.run(&laptop, "test :t --no-cache-tests").exits(5).says("needs a gfx942 GPU");

    server.run(&machine("gpu = 'any'", &[]), "test :t").exits(0).ran(&[]);
    for other in ["gpu = 'gfx90a'", "gpu = 'gfx942:xnack+'", "gpu = 'gfx942', resources = {'gpu': 2}"] {
        server.run(&machine(other, &[]), "test :t").exits(5);
    }
    // One that has the card, with another driver, tests it.
    let other = machine("gpu = 'gfx942'", &[GFX942]);
    other.replace("../machine/sys/module/amdgpu/version", "6.10", "6.12");
    server.run(&other, "test :t").exits(0).ran(&["list copy", "test copy"]);
}

#[test]
fn a_test_that_fails_when_run_again_is_no_longer_a_cached_pass() {
    let server = CacheServer::forge("", &[]);
    let machine = || {
        let workspace = crate::gtest::workspace("caches = {'state': '/state'}, env = {'DATA': '/state/word'}");
        workspace.write(WORD, "good");
        workspace
    };
    const WORD: &str = "../the, cache/v1/lasting/state/word";
    let (first, second) = (machine(), machine());
    server.run(&first, "test --remote-upload").exits(0).ran(&["list program", "test program"]);
    server.run(&first, "test --no-cache-tests").exits(0).ran(&["test program"]);
    for workspace in [first, second] {
        workspace.write(WORD, "bad");
        server.run(&workspace, "test :t").exits(0).ran(&[]);
        server.run(&workspace, "test --no-cache-tests").exits(3);
        for _ in 0..2 {
            server.run(&workspace, "test :t").exits(3);
            server.run(&workspace, "test").exits(3);
        }
    }
}
