//! A throwaway checkout with a cache of its own, and what a run of forge in it says.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
pub const PATH: &str = "/usr/sbin:/usr/bin:/sbin:/bin";

pub const FORGE: &str = env!("CARGO_BIN_EXE_forge");

/// All three, unless FORGE_SANDBOX names the one that the whole suite is about.
pub fn sandboxes() -> Vec<String> {
    std::env::var("FORGE_SANDBOX")
        .map_or_else(|_| ["fuse", "trace", "rewrite"].map(String::from).into(), |name| vec![name])
}

pub struct Workspace {
    pub home: TempDir,
    pub root: PathBuf,
    pub cache: PathBuf,
}

impl Workspace {
    pub fn new(files: &[(&str, &str)]) -> Self {
        let home = tempfile::tempdir().unwrap();
        // Every test thus also checks that a checkout's path may hold a space and an accent.
        let root = home.path().canonicalize().unwrap().join("my café");
        let workspace = Self { root, cache: home.path().join("the, cache"), home };
        workspace.write("forge.toml", "");
        files.iter().for_each(|(path, text)| workspace.write(path, text));
        workspace
    }

    /// A project `:p` with a program `:app`, whose CMakeLists.txt goes on with `lists`.
    pub fn c_project(lists: &str, files: &[(&str, &str)]) -> Self {
        let workspace = Self::new(&[
            ("BUILD.forge", "cmake_project(name = 'p')\ncmake_target(name = 'app', project = ':p')\n"),
            ("CMakeLists.txt", &format!("cmake_minimum_required(VERSION 3.20)\nproject(p C)\n{lists}\n")),
        ]);
        files.iter().for_each(|(path, text)| workspace.write(path, text));
        workspace
    }

    /// One genrule `:g` with the output `out`.
    pub fn genrule(attributes: &str, files: &[(&str, &str)]) -> Self {
        let workspace = Self::new(files);
        workspace.write("BUILD.forge", &format!("genrule(name = 'g', outs = ['out'], {attributes})\n"));
        workspace
    }

    /// A copy of `examples/kernels`.
    pub fn kernels() -> Self {
        let workspace = Self::new(&[]);
        workspace.shell(&format!("cp -rT '{REPOSITORY}/examples/kernels' . && rm -rf forge-out"));
        workspace
    }

    pub fn commit(&self) {
        self.shell("git init -q; git add -A; git -c user.name=t -c user.email=t@localhost commit -qm . --allow-empty");
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.root.join(path)
    }

    pub fn write(&self, path: &str, text: &str) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), text).unwrap();
        if text.starts_with("#!") {
            self.set_mode(path, 0o755);
        }
    }

    pub fn set_mode(&self, path: &str, mode: u32) {
        fs::set_permissions(self.path(path), fs::Permissions::from_mode(mode)).unwrap();
    }

    pub fn read(&self, path: &str) -> String {
        fs::read_to_string(self.path(path)).unwrap()
    }

    pub fn append(&self, path: &str, text: &str) {
        self.write(path, &(self.read(path) + text));
    }

    pub fn replace(&self, path: &str, old: &str, new: &str) {
        assert!(self.read(path).contains(old), "{path} has no {old}");
        self.write(path, &self.read(path).replace(old, new));
    }

    pub fn user_settings(&self, text: &str) {
        self.write("../.config/forge/config.toml", text);
    }

    /// Runs a script in the checkout, with nothing of the real user's, and gives what it printed.
    #[track_caller]
    pub fn shell(&self, script: &str) -> String {
        let mut bash = Command::new("bash");
        bash.args(["-euo", "pipefail", "-c", script]).current_dir(&self.root).env_clear();
        let output = bash.env("HOME", self.home.path()).env("PATH", PATH).output().unwrap();
        let said = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
        assert!(output.status.success(), "{script}\n{}", said.concat());
        String::from_utf8(output.stdout).unwrap()
    }

    /// Runs a script that may run `forge`, and gives the outcome of that.
    pub fn in_a_shell(&self, script: &str) -> Outcome {
        self.run_script(&mut Command::new("bash"), script)
    }

    /// As [`Self::in_a_shell`], as root of new user and mount namespaces, where the script may change the machine.
    pub fn on_a_changed_machine(&self, script: &str) -> Outcome {
        self.run_script(Command::new("unshare").args(["--map-root-user", "--mount", "bash"]), script)
    }

    fn run_script(&self, bash: &mut Command, script: &str) -> Outcome {
        bash.args(["-euc", &format!("forge() {{ '{FORGE}' \"$@\"; }}\n{script}")]).env_clear();
        let like = self.command("build");
        self.run(bash.envs(like.get_envs().filter_map(|(name, value)| Some((name, value?)))).current_dir(&self.root))
    }

    /// The processes that have a mount or their working folder in this checkout's cache, and the mounts there.
    pub fn leftovers(&self) -> Vec<String> {
        let own = format!("{}/the,", self.home.path().file_name().unwrap().display());
        let has_to_do_with_it = |process: &PathBuf| {
            fs::read_to_string(process.join("mountinfo")).is_ok_and(|mounts| mounts.contains(&own))
                || fs::read_link(process.join("cwd")).is_ok_and(|folder| folder.to_string_lossy().contains(&own))
        };
        let processes = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.path()).filter(has_to_do_with_it);
        processes.map(|process| fs::read_to_string(process.join("cmdline")).unwrap_or_default()).collect()
    }

    /// Builds the genrule `:g`, and gives its output.
    #[track_caller]
    pub fn made(&self) -> String {
        self.forge("build :g").exits(0);
        self.read("forge-out/g/out")
    }

    /// The paths of all that is under `folder`.
    pub fn listing(&self, folder: &str) -> Vec<String> {
        let entries = walkdir::WalkDir::new(self.path(folder)).min_depth(1).sort_by_file_name().into_iter();
        entries
            .map(|entry| entry.unwrap().path().strip_prefix(self.path(folder)).unwrap().display().to_string())
            .collect()
    }

    pub fn command(&self, arguments: &str) -> Command {
        let mut command = Command::new(FORGE);
        let mut words = shlex::split(arguments).unwrap().into_iter();
        command.args(words.next());
        command.args(arguments.starts_with("cache").then(|| words.next()).flatten());
        if ["build", "test", "run", "coverage", "compdb", "report", "cache export"]
            .iter()
            .any(|start| arguments.starts_with(start))
        {
            command.arg("--summary-json").arg(self.home.path().join("summary.json"));
        }
        command.args(words).current_dir(&self.root).env_clear().env("HOME", self.home.path());
        command.env("FORGE_CACHE_DIR", &self.cache).env("PATH", PATH);
        command.envs(std::env::var_os("FORGE_SANDBOX").map(|name| ("FORGE_SANDBOX", name)));
        command
    }

    pub fn forge(&self, arguments: &str) -> Outcome {
        self.run(&mut self.command(arguments))
    }

    /// Builds the checkout with plain CMake and Ninja, in `../plain`, with the one definition that forge adds.
    pub fn build_plainly(&self) {
        self.shell("LC_ALL=C.UTF-8 cmake -G Ninja -B ../plain -DCMAKE_BUILD_RPATH_USE_ORIGIN=ON; ninja -C ../plain");
    }

    pub fn run(&self, command: &mut Command) -> Outcome {
        fs::remove_file(self.home.path().join("summary.json")).ok();
        self.outcome(command.output().unwrap())
    }

    pub fn outcome(&self, output: std::process::Output) -> Outcome {
        let summary = fs::read(self.home.path().join("summary.json"));
        Outcome {
            status: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into(),
            stderr: String::from_utf8_lossy(&output.stderr).into(),
            summary: summary.map_or(Value::Null, |bytes| serde_json::from_slice(&bytes).unwrap()),
        }
    }
}

pub struct Outcome {
    status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub summary: Value,
}

impl Outcome {
    #[track_caller]
    pub fn exits(&self, status: i32) -> &Self {
        assert_eq!(self.status, Some(status), "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.stderr.contains(text), "no `{text}` in:\n{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn warns_of_the_remote(&self, times: usize) -> &Self {
        let warnings = self.stderr.lines().filter(|line| line.starts_with("warning") && line.contains("remote cache"));
        assert_eq!(warnings.count(), times, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn prints(&self, text: &str) -> &Self {
        assert_eq!(self.exits(0).stdout, text, "{}", self.stderr);
        self
    }

    #[track_caller]
    pub fn shows(&self, text: &str) -> &Self {
        assert!(self.stdout.contains(text), "no `{text}` in:\n{}{}", self.stdout, self.stderr);
        self
    }

    /// Exactly these actions ran, each given as its kind and name.
    #[track_caller]
    pub fn ran(&self, expected: &[&str]) -> &Self {
        let text = |action: &Value, field: &str| action[field].as_str().unwrap().to_owned();
        let actions = self.summary["ran"].as_array().unwrap().iter();
        let mut ran: Vec<_> =
            actions.map(|action| format!("{} {}", text(action, "kind"), text(action, "name"))).collect();
        let mut expected = expected.to_vec();
        ran.sort();
        expected.sort_unstable();
        assert_eq!(ran, expected, "{}", self.stderr);
        self
    }

    /// The kinds of the actions that ran at `place`.
    pub fn kinds_run(&self, place: &str) -> std::collections::BTreeSet<&str> {
        let actions = self.summary["ran"].as_array().unwrap().iter();
        actions.filter(|action| action["where"] == place).map(|action| action["kind"].as_str().unwrap()).collect()
    }

    /// Each case's verdict, by its full name.
    pub fn verdicts(&self) -> BTreeMap<String, String> {
        let cases =
            self.summary["test_targets"].as_array().unwrap().iter().flat_map(|it| it["cases"].as_array().unwrap());
        let text = |case: &Value, field: &str| case[field].as_str().unwrap().to_owned();
        let name = |case| format!("{}.{}", text(case, "suite"), text(case, "name")).trim_start_matches('.').to_owned();
        cases.map(|case| (name(case), text(case, "verdict"))).collect()
    }

    #[track_caller]
    pub fn judges(&self, expected: &[(&str, &str)]) -> &Self {
        let expected = expected.iter().map(|(name, verdict)| (name.to_string(), verdict.to_string()));
        assert_eq!(self.verdicts(), expected.collect(), "{}", self.stderr);
        self
    }

    /// The rest of the first line that holds `start`.
    #[track_caller]
    pub fn after(&self, start: &str) -> &str {
        self.says(start).stderr.split_once(start).unwrap().1.lines().next().unwrap()
    }

    /// Passed, failed, skipped and not run.
    #[track_caller]
    pub fn cases(&self, expected: [u64; 4]) -> &Self {
        let found =
            ["passed", "failed", "skipped", "not_run"].map(|verdict| self.summary["tests"][verdict].as_u64().unwrap());
        assert_eq!(found, expected, "{}", self.stderr);
        self
    }
}
