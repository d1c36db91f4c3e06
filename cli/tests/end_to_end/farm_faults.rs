//! A farm that breaks. None of it may pass for an action's failure, or stay in a cache.

use std::process::{Child, Stdio};

use crate::farm::{find_on, workspace};
use crate::processes::signal;
use crate::relay::Relay;
use crate::servers::{CacheServer, wait_until};
use crate::workspace::{Outcome, Workspace};

/// A test that sleeps, under a name that no other process has.
struct Sleeper {
    workspace: Workspace,
    seconds: String,
}

impl Sleeper {
    fn new(whole_seconds: u32) -> Self {
        let seconds = format!("{whole_seconds}.000{}", uuid::Uuid::new_v4().as_u64_pair().1);
        let script = format!("#!/bin/sh\nsleep {seconds}");
        Self { workspace: workspace("sh_test(name = 't', src = 't.sh')", &[("t.sh", &script)]), seconds }
    }

    fn process(&self) -> Option<String> {
        let is_it = |id: &String| {
            std::fs::read(format!("/proc/{id}/cmdline"))
                .is_ok_and(|it| it == format!("sleep\0{}\0", self.seconds).as_bytes())
        };
        std::fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name().into_string().unwrap()).find(is_it)
    }

    fn start(&self, url: &str) -> Child {
        let mut command = self.workspace.command(&format!("test :t --remote-executor {url}"));
        let mut forge = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        wait_until(|| self.process().is_some() || forge.try_wait().unwrap().is_some());
        assert!(forge.try_wait().unwrap().is_none(), "{}", self.end_of(forge).stderr);
        forge
    }

    fn end_of(&self, forge: Child) -> Outcome {
        self.workspace.outcome(forge.wait_with_output().unwrap())
    }

    /// The sleeping process, its shell, the sandbox's two, and the runner.
    fn ancestor(&self, generations: usize) -> String {
        let parent = |id: String| self.workspace.shell(&format!("ps -o ppid= -p {id}")).trim().to_owned();
        (0..generations).fold(self.process().unwrap(), |id, _| parent(id))
    }
}

#[test]
fn a_killed_command_or_runner_is_no_failed_test() {
    let farm = CacheServer::executor();
    // A test that was killed has failed once. A runner that was killed has given no verdict.
    for (generations, verdict) in [(1, "flaky"), (4, "passed")] {
        let sleeper = Sleeper::new(2);
        let forge = sleeper.start(&farm.url);
        signal("KILL", &sleeper.ancestor(generations));
        sleeper.end_of(forge).exits(0).judges(&[("t.sh", verdict)]);
    }
}

#[test]
fn a_command_that_is_killed_each_time_is_exit_5() {
    let (farm, sleeper) = (CacheServer::executor(), Sleeper::new(0));
    sleeper.workspace.write("t.sh", "#!/bin/sh\nkill -KILL $$");
    farm.on_farm(&sleeper.workspace, "test :t").exits(5).says("killed twice on the farm").cases([0, 0, 0, 1]);
}

#[test]
fn a_broken_stream_and_a_restarted_server_are_outlasted() {
    let mut farm = CacheServer::executor();
    let (relay, sleeper) = (Relay::to(&farm.address, None), Sleeper::new(3));
    let forge = sleeper.start(&relay.url);
    relay.cut();
    sleeper.end_of(forge).exits(0).cases([1, 0, 0, 0]);

    let sleeper = Sleeper::new(3);
    let forge = sleeper.start(&farm.url);
    farm.kill();
    wait_until(|| sleeper.process().is_none());
    farm.start_executor_again();
    sleeper.end_of(forge).exits(0).cases([1, 0, 0, 0]);
}

#[test]
fn a_connection_that_dies_in_silence_during_a_command_is_replaced() {
    let farm = CacheServer::executor();
    let (relay, sleeper) = (Relay::to(&farm.address, None), Sleeper::new(3));
    let forge = sleeper.start(&relay.url);
    relay.strand();
    sleeper.end_of(forge).exits(0).cases([1, 0, 0, 0]);
}

#[test]
fn a_connection_that_dies_in_silence_during_an_upload_is_replaced() {
    let farm = CacheServer::executor();
    let (relay, sleeper) = (Relay::to(&farm.address, Some(100_000)), Sleeper::new(0));
    let outcome = std::thread::scope(|scope| {
        scope.spawn(|| {
            wait_until(|| relay.is_frozen());
            relay.strand();
        });
        sleeper.workspace.forge(&format!("test :t --remote-executor {}", relay.url))
    });
    outcome.exits(0).cases([1, 0, 0, 0]);
}

#[test]
fn ctrl_c_ends_the_command_on_the_worker() {
    let (farm, sleeper) = (CacheServer::executor(), Sleeper::new(500));
    let forge = sleeper.start(&farm.url);
    sleeper.workspace.shell(&format!("kill -INT {}", forge.id()));
    sleeper.end_of(forge).exits(130);
    wait_until(|| sleeper.process().is_none());
}

#[test]
fn an_evicted_input_is_sent_again_and_an_evicted_output_made_again() {
    let rules = "genrule(name = 'a', srcs = ['in'], outs = ['a.txt'], cmd = 'cat $< $< > $@')
genrule(name = 'b', srcs = [':a', 'more'], outs = ['b.txt'], cmd = 'cat $(SRCS) > $@')";
    let (farm, workspace) = (CacheServer::executor(), workspace(rules, &[("in", "input\n"), ("more", "1\n")]));
    farm.on_farm(&workspace, "build :b").exits(0);
    for text in ["input\n", "input\ninput\n"] {
        std::fs::remove_file(find_on(&farm, text).unwrap()).unwrap();
    }
    workspace.write("more", "2\n");
    farm.on_farm(&workspace, "build :b").exits(0).ran(&["genrule a.txt", "genrule b.txt"]);
    assert_eq!(workspace.read("forge-out/b/b.txt"), "input\ninput\n2\n");
}

#[test]
fn a_fault_of_the_worker_is_exit_5_and_is_not_remembered() {
    let (farm, sleeper) = (CacheServer::executor(), Sleeper::new(0));
    let settings = farm.folder.path().join("worker.toml");
    std::fs::write(&settings, "no_such_setting = 1").unwrap();
    let outcome = farm.on_farm(&sleeper.workspace, "test :t");
    outcome.exits(5).says("//:t could not run on grpc://").says("no_such_setting").cases([0, 0, 0, 1]);
    std::fs::remove_file(settings).unwrap();
    farm.on_farm(&sleeper.workspace, "test :t").exits(0).ran(&["test t.sh"]);
}

#[test]
fn what_a_worker_says_of_a_fault_cannot_command_the_terminal() {
    let (farm, sleeper) = (CacheServer::executor(), Sleeper::new(0));
    std::fs::write(farm.folder.path().join("worker.toml"), r#""out\u001b[2Jof order" = 1"#).unwrap();
    let outcome = farm.on_farm(&sleeper.workspace, "test :t");
    assert!(!outcome.exits(5).says("[2Jof order").stderr.contains('\x1b'), "{:?}", outcome.stderr);
}

#[test]
fn a_real_failure_is_one_and_runs_again_each_time() {
    let (farm, sleeper) = (CacheServer::executor(), Sleeper::new(0));
    sleeper.workspace.write("t.sh", "#!/bin/sh\ncat /proc/sys/kernel/random/uuid; exit 1");
    let logs = [(); 2].map(|()| {
        farm.on_farm(&sleeper.workspace, "test :t").exits(3).cases([0, 1, 0, 0]);
        sleeper.workspace.shell("cat $(find forge-out -name test.log)")
    });
    assert_ne!(logs[0], logs[1]);
}

#[test]
fn a_worker_without_namespaces_rewrites_and_one_that_may_not_leaves_the_action_to_this_machine() {
    let (farm, sleeper) = (CacheServer::executor(), Sleeper::new(0));
    let deny = farm.folder.path().join("deny");
    std::fs::write(&deny, "echo 0 > /proc/sys/user/max_user_namespaces; exec \"$@\"").unwrap();
    let under = format!("under='unshare --map-root-user sh {}'", deny.display());
    std::fs::write(farm.folder.path().join("before"), under).unwrap();
    assert!(farm.on_farm(&sleeper.workspace, "test :t").exits(0).kinds_run("remote").contains("test"));

    std::fs::write(farm.folder.path().join("worker.toml"), "sandbox = 'trace'").unwrap();
    let outcome = farm.on_farm(&sleeper.workspace, "test :t --no-cache-tests");
    outcome.exits(0).says("//:t runs on this machine: it met a worker that cannot sandbox");
    assert!(outcome.kinds_run("local").contains("test"));
}

#[test]
fn a_server_that_only_caches_is_exit_5() {
    let (cache, sleeper) = (CacheServer::forge("", &[]), Sleeper::new(0));
    cache.on_farm(&sleeper.workspace, "test :t").exits(5).says("runs no commands").cases([0, 0, 0, 1]);
    cache.on_farm(&sleeper.workspace, "doctor").exits(5).shows("it is a cache, and runs no commands");
    CacheServer::executor().on_farm(&sleeper.workspace, "doctor").exits(0).shows("runs commands");
}

#[test]
fn a_worker_that_has_no_libc_for_the_runner_asks_for_the_static_release() {
    let farm = CacheServer::executor();
    // Without the loader, a dynamic program fails to start just as it does where the input root is `/`.
    let hide_the_loader = "mount -t tmpfs none /lib64/; runner=$1; shift; . \"$runner\"";
    let folder = farm.folder.path();
    std::fs::write(folder.join("hide"), hide_the_loader).unwrap();
    std::fs::write(folder.join("before"), format!("under='unshare -Urm sh {}/hide'", folder.display())).unwrap();
    let workspace = workspace("genrule(name = 'g', outs = ['out'], cmd = 'echo a > $@')", &[]);
    farm.on_farm(&workspace, "build :g").exits(5).says("needs the static release");
}
