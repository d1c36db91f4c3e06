//! The parser, against the real Ninja wherever that can say what it understood.

use std::process::Command;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::manifest::Manifest;
use super::parser::parse;

fn parse_files(files: &[(&str, &str)]) -> Result<Manifest, String> {
    let read = |name: &[u8]| {
        Ok(files.iter().find(|(file, _)| file.as_bytes() == name).map(|(_, text)| text.as_bytes().to_vec()))
    };
    parse(b"build.ninja", &read).map_err(|problem| problem.message)
}

fn assert_same_commands_as_ninja(files: &[(&str, &str)]) {
    let folder = tempfile::tempdir().unwrap();
    files.iter().for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
    let manifest = parse_files(files).unwrap();
    assert!(manifest.edges.iter().any(|edge| edge.rule.is_some()));
    for edge in manifest.edges.iter().filter(|edge| edge.rule.is_some()) {
        let output = edge.all_outputs().next().unwrap().to_string();
        let ninja =
            Command::new("ninja").args(["-t", "commands", "-s", &output]).current_dir(&folder).output().unwrap();
        let expected = String::from_utf8(ninja.stdout).unwrap();
        assert_eq!(format!("{}\n", manifest.variable(edge, "command").unwrap()), expected, "for {output}");
    }
}

#[test]
fn variables_have_ninjas_scopes() {
    let top = "x = top\ny = $x-1\nrule r\n  description = d$x\n  command = $x $y $z $description $in > $out\n\
        build a: r s\nbuild b: r\n  x = edge\n  z = $x\nbuild $z.c: r\n  z = own\n\
        subninja sub.ninja\ninclude same.ninja\nx = late\n";
    let sub = "y = sub\nrule r\n  command = inner $x $y\nbuild d: r\n";
    assert_same_commands_as_ninja(&[
        ("build.ninja", top),
        ("sub.ninja", sub),
        ("same.ninja", "z = included\nbuild e: r\n"),
    ]);
}

#[test]
fn escapes_comments_and_line_ends_are_ninjas() {
    let text = "a.b = dotted\na = plain\n\n  \nrule r\n  # comment\n  command = ${a.b} $a.b $$HOME #text $\n     more$ $: $in $out\n\
        # comment\nbuild with$ space c$:d it's é: r $\n    ./x//y ../up a/../b /abs/./p | implicit || order |@ check\n\
        build | only_implicit: r\ndefault c$:d\n";
    assert_same_commands_as_ninja(&[("build.ninja", text)]);
    assert_same_commands_as_ninja(&[("build.ninja", &text.replace('\n', "\r\n"))]);
}

#[test]
fn each_kind_of_path_is_kept_apart() {
    let text = "pool two\n  depth = 2\nrule r\n  command = c\n  rspfile = $out.rsp\n  rspfile_content = $in_newline\n\
        build o$ 1 | o2: r i1 i$ 2 | i3 || i4 |@ v\n";
    let manifest = parse_files(&[("build.ninja", text)]).unwrap();
    let edge = &manifest.edges[0];
    assert_eq!(
        [&edge.implicit_outputs, &edge.implicit_inputs, &edge.order_only_inputs, &edge.validations],
        [&["o2"], &["i3"], &["i4"], &["v"]]
    );
    assert_eq!(manifest.variable(edge, "rspfile").unwrap(), "o 1.rsp");
    assert_eq!(manifest.variable(edge, "rspfile_content").unwrap(), "i1\n'i 2'");
    assert_eq!(manifest.pools[bstr::BStr::new("two")], 2);
}

#[test]
fn mistakes_name_their_line() {
    for (text, expected) in [
        ("\nbuild a: missing\n", "build.ninja:2: there is no rule `missing`"),
        ("x = $!\n", "build.ninja:1: bad $-escape (a literal $ is written $$)"),
        ("build a: phony\nbuild ./a: phony\n", "build.ninja:2: two edges make `a`"),
        ("x = 1\n  y = 2\n", "build.ninja:2: unexpected indent"),
        ("include gone\n", "gone: there is no such file"),
        ("include build.ninja\n", "build.ninja: files include each other more than 64 deep"),
    ] {
        assert_eq!(parse_files(&[("build.ninja", text)]).err().unwrap(), expected);
    }
    let manifest =
        parse_files(&[("build.ninja", "rule r\n  command = $depfile\n  depfile = $command\nbuild a: r\n")]).unwrap();
    assert!(manifest.variable(&manifest.edges[0], "command").unwrap_err().contains("depends on itself"));
}

proptest! {
    #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..Config::default() })]

    #[test]
    fn no_jumble_of_tokens_panics_or_hangs(tokens in prop::collection::vec(prop::sample::select(vec![
        "build ", "rule r\n command = $in$x\n", "pool ", "default ", "r ", "phony ", "x", "é", "=", ":", "|", "||", "|@",
        "$", "${", "}", "\n", "\r", " ", "#", "\0", "..", "/",
    ]), 0..24)) {
        match parse_files(&[("build.ninja", &tokens.concat())]) {
            Ok(manifest) => prop_assert!(manifest.edges.iter().all(|edge| manifest.variable(edge, "command").is_ok())),
            Err(message) => prop_assert!(message.starts_with("build.ninja:")),
        }
    }
}

#[test]
fn what_doubles_again_and_again_is_refused() {
    let doubling = "a = 0123456789\n".to_owned() + &"a = $a$a\n".repeat(60);
    assert!(parse_files(&[("build.ninja", &doubling)]).err().unwrap().contains("longer than 64 MiB"));

    let texts = Vec::from_iter((0..60).map(|n| (n.to_string(), format!("include {0}\ninclude {0}\n", n + 1))));
    let mut files = Vec::from_iter(texts.iter().map(|(name, text)| (name.as_str(), text.as_str())));
    files.extend([("build.ninja", "include 0\n"), ("60", "")]);
    assert!(parse_files(&files).err().unwrap().contains("more than 1024 MiB"));

    let variables = String::from_iter((0..60).map(|n| format!("  v{n} = $v{0}$v{0}\n", n + 1)));
    let manifest =
        parse_files(&[("build.ninja", &format!("rule r\n  command = $v0\n{variables}build o: r\n"))]).unwrap();
    assert!(manifest.variable(&manifest.edges[0], "command").unwrap_err().contains("grows without bounds"));
}
