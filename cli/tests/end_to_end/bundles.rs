//! `forge cache export` and `import`.

use crate::workspace::Workspace;

fn machine() -> Workspace {
    let rules = "genrule(name = 'a', outs = ['a'], cmd = 'seq 100000 > $@')\n\
        genrule(name = 'b', srcs = [':a', 'in'], outs = ['b'], cmd = 'cat $(SRCS) | tail -1 > $@')\n\
        genrule(name = 'other', outs = ['other'], cmd = 'touch $@')\n\
        gtest(name = 'ran', binary = 'program', data = [':b'])\n\
        gtest(name = 'never', binary = 'program', env = {'MODE': 'never'})";
    let workspace = crate::gtest::workspace("");
    workspace.write("BUILD.forge", rules);
    workspace.write("in", "1");
    workspace
}

#[test]
fn a_bundle_holds_its_targets_whole_and_nothing_else() {
    let (first, second) = (machine(), machine());
    first.forge("test :ran :other").exits(0);
    first.forge("cache export :ran :never -o ../out/é.tar.zst").exits(0).ran(&[]).says("wrote 4 results");
    let import = format!("cache import '{}'", first.path("../out/é.tar.zst").display());

    second.forge(&format!("{import} --cache-namespace pr-1")).exits(0);
    second.forge("build :b --no-build").exits(1);
    second.forge("build :b --no-build --cache-namespace pr-1").exits(0);
    second.run(second.command(&import).current_dir("/")).exits(0);
    second.forge("test :all").exits(0).ran(&["genrule other", "list program", "test program"]);
    second.write("in", "2");
    second.forge("build :b").exits(0).ran(&["genrule b"]);
}

#[test]
fn export_builds_what_is_missing_and_writes_nothing_if_that_fails() {
    let workspace = machine();
    workspace.forge("cache export :b -o bundle --no-build").exits(1);
    assert!(!workspace.path("bundle").exists());
    workspace.forge("cache export :b -o bundle").exits(0).ran(&["genrule a", "genrule b"]);
    assert!(workspace.path("bundle").exists());
}

#[test]
fn a_bundle_that_is_not_whole_adds_no_result() {
    let (first, second) = (machine(), machine());
    first.forge("cache export :b -o bundle").exits(0);
    let whole = std::fs::read(first.path("bundle")).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for bytes in [&whole[..whole.len() - 40], &whole[..whole.len() / 2], &flipped, b"", b"some text"] {
        std::fs::write(second.path("bundle"), bytes).unwrap();
        second.forge("cache import bundle").exits(2).says("no result was imported");
        second.forge("build :a --no-build").exits(1);
    }
    second.forge("cache import absent").exits(2).says("absent");
}
