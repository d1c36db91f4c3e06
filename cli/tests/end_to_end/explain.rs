//! Why things ran, and whether they give the same again.

use crate::servers::CacheServer;
use crate::workspace::Workspace;

#[test]
fn an_edit_is_traced_to_the_test_that_it_reran() {
    let lists = "add_executable(app main.c other.c)\nenable_testing()\nadd_test(runs app)";
    let files = [("main.c", "#include \"a.h\"\nint main() { return A > 5; }"), ("a.h", "#define A 1"), ("other.c", "")];
    let workspace = Workspace::c_project(lists, &files);
    workspace.append("BUILD.forge", "ctest(name = 't', project = ':p')");
    workspace.forge("explain :t").exits(0).shows("has not been built");
    workspace.forge("test :t").exits(0);
    workspace.forge("explain :t").exits(0).shows("had never built it");
    workspace.write("a.h", "#define A 9 / 3\nint more;");
    workspace.forge("test :t").exits(0);
    let told = workspace.forge("explain :t");
    let chain = "a.h changed\n  → compile main.c in //:p\n  → link app in //:p\n  → test runs in //:t\n";
    assert_eq!(told.exits(0).stdout.split_once("\n\n").unwrap().1, chain);
    workspace.forge("query --reads a.h").prints("//:p compile main.c\n");
}

#[test]
fn a_remote_miss_is_put_down_to_the_first_difference() {
    let server = CacheServer::forge("", &[]);
    let machine = |flag: &str, text: &str| {
        Workspace::genrule(&format!("srcs = ['in'], cmd = 'cat in > $@', env = {{'LEVEL': '{flag}'}}"), &[("in", text)])
    };
    server.run(&machine("1", "a"), "build --remote-upload").exits(0);
    for (laptop, difference) in [(machine("2", "a"), "LEVEL"), (machine("1", "b"), "in changed")] {
        server.run(&laptop, "build").exits(0).ran(&["genrule out"]);
        let told = server.run(&laptop, "explain :g");
        assert!(told.exits(0).stdout.lines().last().unwrap().contains(difference), "{}", told.stdout);
    }
}

#[test]
fn the_check_of_determinism_names_the_files_that_differ() {
    let rules = "genrule(name = 'steady', outs = ['same'], cmd = 'echo > $@')\n\
        genrule(name = 'random', outs = ['noise'], cmd = 'head -c 9 /dev/urandom > $@')";
    let workspace = Workspace::new(&[("BUILD.forge", rules)]);
    workspace.forge("build").exits(0);
    let kept = workspace.shell("od forge-out/random/noise");
    workspace.forge("build --check-determinism=same").exits(0).ran(&["genrule same"]);
    workspace.forge("build -k --check-determinism").exits(1).says("/noise");
    workspace.forge("build").exits(0).ran(&[]);
    assert_eq!(workspace.shell("od forge-out/random/noise"), kept);
}
