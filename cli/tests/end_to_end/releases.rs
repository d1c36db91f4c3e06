//! `archive`, `stamp` and `command`.

use crate::workspace::Workspace;

#[test]
fn an_archive_is_the_same_bytes_wherever_it_is_made() {
    for format in ["tar.zst", "tar.gz"] {
        let rules = format!(
            "genrule(name = 'g', out_dirs = ['d'], cmd = 'cd $@; mkdir empty; echo x > {}; chmod +x n*; ln -s n* link')\n\
             archive(name = 'a', srcs = [':g', 'é a.txt'], format = '{format}', prefix = 'top')",
            "n".repeat(150)
        );
        let [first, second] = [0, 1].map(|_| Workspace::new(&[("BUILD.forge", &rules), ("é a.txt", "text")]));
        second.shell("chmod -R go= .; touch -d 1999-01-01 é*");
        let bytes = [&first, &second].map(|workspace| {
            workspace.forge("build :a").exits(0).ran(&["genrule d", &format!("archive a.{format}")]);
            std::fs::read(workspace.path(&format!("forge-out/a/a.{format}"))).unwrap()
        });
        assert_eq!(bytes[0], bytes[1]);
        first.append("BUILD.forge", "\n");
        first.forge("build :a").exits(0).ran(&[]);
        let tar = if format == "tar.zst" { zstd::decode_all(&*bytes[0]).unwrap() } else { bytes[0].clone() };
        std::fs::write(first.path("../a"), tar).unwrap();
        assert_eq!(
            first.shell("cd ..; tar -xf a; cd top; test -d d/empty -a -x d/link -a -L d/link; cat d/link é*"),
            "x\ntext"
        );
    }
}

#[test]
fn a_commit_reruns_only_what_is_stamped() {
    let workspace = Workspace::genrule("srcs = [':plain'], stamp = True, cmd = 'echo $(GIT_COMMIT) > $@'", &[]);
    workspace.append("BUILD.forge", "genrule(name = 'plain', outs = ['plain'], cmd = 'touch $@')");
    workspace.forge("build :g").exits(2).says("needs the commit");
    workspace.forge("build :plain").exits(0);
    for _ in 0..2 {
        let commit = workspace.shell("git init -q; git -c user.name=a -c user.email=a@example.com commit -q --allow-empty -m a; git rev-parse HEAD");
        workspace.forge("build :g").exits(0).ran(&["genrule out"]);
        assert_eq!(workspace.made(), commit);
    }
    workspace.replace("BUILD.forge", "stamp = True,", "");
    workspace.forge("build :g").exits(2).says("needs `stamp = True`");
}

fn publisher(test: &str, cmd: &str) -> Workspace {
    let workspace = crate::gtest::workspace(test);
    workspace.append(
        "BUILD.forge",
        &format!(
            "genrule(name = 'g', outs = ['out'], cmd = 'echo built > $@')\ntest_suite(name = 'suite')\n\
             command(name = 'c', data = [':g', 'forge.toml'], after = [':suite'], secrets = ['TOKEN'], cmd = '{cmd}')"
        ),
    );
    workspace
}

const SECRET: &str = "very-secret-word";

#[test]
fn a_command_runs_each_time_through_run_alone_and_shows_no_secret() {
    let cmd =
        "cat $(location :g) $(location forge.toml) >> ../published; echo \"$$1 $$TOKEN\"; echo $$TOKEN >&2; exit $$2";
    let workspace = publisher("", cmd);
    workspace.forge("test //...").exits(0);
    workspace.forge("run :c").exits(2).says("the secret TOKEN is not set");
    assert!(!workspace.path("../published").exists());
    for status in [0, 0, 7] {
        let outcome = workspace.run(workspace.command(&format!("run :c -- 'a b' {status}")).env("TOKEN", SECRET));
        assert_eq!(
            (&*outcome.exits(status).ran(&[]).stdout, outcome.stderr.lines().last()),
            ("a b ***\n", Some("***"))
        );
    }
    assert_eq!(workspace.read("../published"), "built\n".repeat(3));
    workspace.forge("run :c").exits(2).says("the secret TOKEN is not set");
    workspace.shell(&format!("! grep -rq {SECRET} .."));
}

#[test]
fn a_test_that_has_not_passed_stops_a_command_with_its_status() {
    for (test, flags, status) in [
        ("env = {'MODE': 'fail'}", "", 3),
        ("gpu = 'gfx942'", "", 5),
        ("filter = 'None'", "", 4),
        ("env = {'MODE': 'fail'}", "--test-filter A.First", 2),
        ("env = {'MODE': 'fail'}, tags = ['slow']", "--tags -slow", 3),
    ] {
        let workspace = publisher(test, "touch ../published");
        workspace.user_settings("[gpu]\nroot = '~/no cards'");
        workspace.run(workspace.command(&format!("run :c {flags}")).env("TOKEN", SECRET)).exits(status);
        assert!(!workspace.path("../published").exists());
    }
}
