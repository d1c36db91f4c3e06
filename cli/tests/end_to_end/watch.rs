//! `forge watch`.

use std::io::{BufRead, BufReader, Lines};
use std::process::{Child, ChildStderr, Stdio};
use std::time::Duration;

use crate::servers::wait_until;
use crate::workspace::Workspace;

struct Watch {
    forge: Child,
    lines: Lines<BufReader<ChildStderr>>,
}

impl Watch {
    fn start(workspace: &Workspace, arguments: &str) -> Self {
        let mut forge = workspace.command(&format!("watch {arguments}")).stderr(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(forge.stderr.take().unwrap()).lines(), forge }
    }

    /// Waits for the end of the next build, which must have that `verdict`. Gives all that it has printed.
    #[track_caller]
    fn next(&mut self, verdict: &str) -> String {
        let mut said = String::new();
        while !said.contains("watching for changes") {
            said += &(self.lines.next().unwrap_or_else(|| panic!("forge has ended:\n{said}")).unwrap() + "\n");
        }
        assert!(said.lines().last().unwrap().contains(verdict), "{said}");
        said
    }

    /// How often the kernel has run one of its threads.
    fn wakings(&self) -> String {
        let threads = std::fs::read_dir(format!("/proc/{}/task", self.forge.id())).unwrap().flatten();
        let statuses =
            String::from_iter(threads.filter_map(|it| std::fs::read_to_string(it.path().join("status")).ok()));
        String::from_iter(statuses.lines().filter(|line| line.contains("ctxt_switches")))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.forge.kill().ok();
        self.forge.wait().ok();
    }
}

fn project() -> Workspace {
    let rules = "genrule(name = 'g', srcs = glob(['in/**']), outs = ['out'], cmd = 'cat $(SRCS) | sh > $@')
sh_test(name = 't', src = 'check.sh', args = ['$(location :g)'], data = [':g'])";
    Workspace::new(&[("BUILD.forge", rules), ("in/a", "echo good\n"), ("check.sh", "#!/bin/sh\n! grep bad $1")])
}

#[test]
fn each_save_builds_and_tests_again_and_nothing_else_does() {
    let workspace = project();
    let mut watch = Watch::start(&workspace, "--junit report.xml");
    assert!(watch.next("OK").contains("PASSED"));
    workspace.shell("echo 'echo bad' > ../saved; mv ../saved in/a");
    watch.next("FAILED");
    workspace.forge("explain :g").shows("in/a");
    wait_until(|| {
        let before = watch.wakings();
        std::thread::sleep(Duration::from_millis(300));
        watch.wakings() == before
    });

    workspace.write("in/a", "echo better\n");
    watch.next("OK");
    workspace.shell("mkdir -p ../new/deep; echo 'echo new' > ../new/deep/b; mv ../new in/");
    watch.next("OK");
    workspace.write("in/new/deep/b", "echo newer\n");
    watch.next("OK");
    assert_eq!(workspace.read("forge-out/g/out"), "better\nnewer\n");

    workspace.shell("echo 'oops(' >> BUILD.forge");
    assert!(watch.next("FAILED").contains("BUILD.forge"));
    workspace.shell("sed -i '$ s/oops(//' BUILD.forge");
    watch.next("OK");
    workspace.write("forge.toml", "exclude = [");
    assert!(watch.next("FAILED").contains("forge.toml"));
    workspace.write("forge.toml", "exclude = ['in/new']");
    watch.next("OK");
    assert_eq!(workspace.read("forge-out/g/out"), "better\n");

    workspace.shell(&format!("kill -INT {}", watch.forge.id()));
    assert_eq!(watch.forge.wait().unwrap().code(), Some(130));
}

#[test]
fn a_newer_save_cancels_the_work_on_the_older_one() {
    let workspace = project();
    workspace.write("in/a", "sleep 100000\n");
    let mut watch = Watch::start(&workspace, ":g");
    wait_until(|| workspace.leftovers().iter().any(|command| command.contains("100000")));
    workspace.write("in/a", "echo quick\n");
    assert!(!watch.next("OK").contains("interrupted"));
    assert_eq!(workspace.read("forge-out/g/out"), "quick\n");
    wait_until(|| workspace.leftovers().is_empty());
}
