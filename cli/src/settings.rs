//! Finds the workspace, and reads its settings and the user's.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use etcetera::BaseStrategy;
use forge_cache::Key;
use forge_engine::{Location, OUTPUT_FOLDER, Problem, RealPath, SandboxChoice, ViewPath, Workspace};
use forge_gpu::GpuSettings;
use forge_network::Credentials;
use forge_remote::Address;
use forge_rules::{suggest, text_file};
use forge_toolchains::{Mirrors, Site};
use nix::unistd::{AccessFlags, access};
use serde::Deserialize;
use serde::de::{DeserializeOwned, Error};

use crate::arguments::{CacheFolderFlag, DigestChoice, SandboxName, is_a_flag_with_a_value, size};

pub const WORKSPACE_FILE: &str = "forge.toml";
/// A shorter word is more likely a misspelt key, which an error should name.
const SHORTEST_SECRET: usize = 16;
const DEFAULT_CACHE_SIZE: u64 = 50 << 30;
const DEFAULT_REMOTE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SettingsFile {
    cache_dir: Option<PathBuf>,
    cache_size: Option<Size>,
    remote_cache: Option<RemoteCache>,
    remote_ca: Option<PathBuf>,
    /// In seconds.
    remote_timeout: Option<NonZero<u16>>,
    remote_executor: Option<Executor>,
    remote_jobs: Option<NonZero<u16>>,
    /// In seconds.
    remote_wait: Option<NonZero<u32>>,
    remote_properties: BTreeMap<Property, String>,
    remote_platform: BTreeMap<String, String>,
    digest: Option<DigestChoice>,
    sandbox: Option<SandboxName>,
    allow_no_sandbox: Option<bool>,
    jobs: Option<NonZero<usize>>,
    exclude: Vec<PathBuf>,
    mirrors: Mirrors,
    credentials: Option<BTreeMap<String, Credentials>>,
    aws_instance_role: Option<bool>,
    gpu: Option<GpuSettings>,
    config: BTreeMap<String, FlagSet>,
}

impl SettingsFile {
    /// The paths that start at the file's own folder, or at `~`.
    fn paths(&mut self) -> Vec<&mut PathBuf> {
        let mut paths = Vec::from_iter(self.cache_dir.iter_mut().chain(&mut self.remote_ca));
        paths.extend(self.mirrors.debian_keyring.iter_mut().chain(&mut self.mirrors.ubuntu_keyring));
        if let Some(gpu) = &mut self.gpu {
            paths.extend(gpu.root.iter_mut().chain(&mut gpu.leases));
        }
        for credentials in self.credentials.iter_mut().flat_map(BTreeMap::values_mut) {
            paths.extend(&mut credentials.certificate_files);
        }
        paths
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FlagSet {
    flags: Vec<String>,
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Size(u64);

impl TryFrom<String> for Size {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        size(&text).map(Self)
    }
}

/// The empty text names none, which is how a user turns that of the workspace off.
struct RemoteCache(Option<Address>);

impl<'de> Deserialize<'de> for RemoteCache {
    fn deserialize<D: serde::Deserializer<'de>>(source: D) -> Result<Self, D::Error> {
        remote_address(&String::deserialize(source)?).map(Self).map_err(D::Error::custom)
    }
}

pub fn remote_address(text: &str) -> Result<Option<Address>, String> {
    let address = Some(text).filter(|text| !text.is_empty()).map(str::parse).transpose();
    address.map_err(|why| format!("the remote cache's address is wrong: {why}"))
}

#[derive(Deserialize)]
#[serde(try_from = "String")]
struct Executor(Option<Address>);

impl TryFrom<String> for Executor {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        executor_address(&text).map(Self)
    }
}

pub fn executor_address(text: &str) -> Result<Option<Address>, String> {
    match Some(text).filter(|text| !text.is_empty()).map(str::parse::<Address>).transpose() {
        Ok(address) if !address.as_ref().is_some_and(Address::is_s3) => Ok(address),
        _ => Err("the farm's address is wrong: it is grpc://HOST:PORT or grpcs://HOST:PORT, with no user".into()),
    }
}

/// One that forge sets itself.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Property(String);

impl TryFrom<String> for Property {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        let known = ["ISA", "OSFamily", "cpu", "gpu", "gpu-share", "memory"];
        let unknown = format!("forge sets no property `{name}`, only {}", known.join(", "));
        known.contains(&&*name).then_some(Self(name)).ok_or(unknown)
    }
}

pub struct FarmSettings {
    pub address: Option<Address>,
    pub jobs: Option<NonZero<u16>>,
    pub wait: Option<NonZero<u32>>,
    pub renamed: BTreeMap<String, String>,
    pub added: BTreeMap<String, String>,
}

/// A worker has no workspace, and often no home. Its `cache_dir` is where the runner works.
pub fn of_this_worker() -> Result<(GpuSettings, SandboxChoice, Option<PathBuf>), Problem> {
    let path = std::env::var_os("FORGE_WORKER_SETTINGS").map_or_else(|| "/etc/forge/worker.toml".into(), PathBuf::from);
    let file = read(&path, &path.to_string_lossy())?;
    Ok((file.gpu.unwrap_or_default(), choice_of(file.sandbox), file.cache_dir))
}

fn choice_of(name: Option<SandboxName>) -> SandboxChoice {
    match name {
        None | Some(SandboxName::Auto) => SandboxChoice::Auto,
        Some(SandboxName::Fuse) => SandboxChoice::Fuse,
        Some(SandboxName::Trace) => SandboxChoice::Trace,
        Some(SandboxName::Rewrite) => SandboxChoice::Rewrite,
    }
}

#[derive(Default)]
pub struct Typed {
    pub parameters: Vec<(String, String)>,
    pub test_env: Vec<String>,
    pub allow_no_sandbox: bool,
}

pub struct Settings {
    pub root: RealPath,
    /// The working folder, as a path from the root.
    pub folder: String,
    /// See [`Workspace::outputs`].
    pub outputs: RealPath,
    pub excluded: Vec<RealPath>,
    pub jobs: Option<NonZero<usize>>,
    pub site: Site,
    pub gpu: GpuSettings,
    pub cache_size: u64,
    pub remote_cache: Option<Address>,
    pub farm: FarmSettings,
    /// The servers that the user has named, and the checkout has had no say in.
    pub own_remotes: Vec<Address>,
    /// The values of `--test-env` that the user's own settings give.
    pub private_test_env: Vec<String>,
    /// The flags that were typed, without those that `--config` adds.
    pub typed: Typed,
    pub remote_ca: Option<PathBuf>,
    pub remote_timeout: Duration,
    pub digest: Option<DigestChoice>,
    pub sandbox: Option<SandboxName>,
    pub allow_no_sandbox: bool,
    cache_dir: Option<PathBuf>,
    own_configs: Vec<String>,
    configs: BTreeMap<String, FlagSet>,
}

impl Settings {
    pub fn load(needs_workspace: bool) -> Result<Self, Problem> {
        let here = std::env::current_dir()?;
        let root = here.ancestors().find(|folder| folder.join(WORKSPACE_FILE).is_file());
        let root = root.or((!needs_workspace).then_some(&here)).ok_or_else(|| {
            Problem::input(format!("{} is not in a workspace", here.display())).hint(format!(
                "run `forge init` in the top folder of a CMake project, or put an empty {WORKSPACE_FILE} there"
            ))
        })?;
        Self::of_workspace(root, &here)
    }

    /// The settings for the working folder `here`, if `root` is the top of the workspace.
    pub fn of_workspace(root: &Path, here: &Path) -> Result<Self, Problem> {
        let shared = read(&root.join(WORKSPACE_FILE), WORKSPACE_FILE)?;
        // A checkout is shared, and must neither hold secrets nor choose commands that run outside the sandbox.
        let personal = [
            ("[credentials]", shared.credentials.is_some()),
            ("`aws_instance_role`", shared.aws_instance_role.is_some()),
            ("[gpu]", shared.gpu.is_some()),
            ("`remote_ca`", shared.remote_ca.is_some()),
            ("`allow_no_sandbox`", shared.allow_no_sandbox.is_some()),
        ];
        if let Some((table, _)) = personal.iter().find(|(_, is_set)| *is_set) {
            return Err(Problem::input(format!("{WORKSPACE_FILE} cannot hold {table}"))
                .hint("move it to ~/.config/forge/config.toml"));
        }
        let homes = etcetera::choose_base_strategy().ok();
        let own_path = homes.as_ref().map(|homes| homes.config_dir().join("forge/config.toml"));
        let own = own_path.map(|path| read(&path, &path.to_string_lossy())).transpose()?.unwrap_or_default();
        let folder = here.strip_prefix(root).unwrap_or(here).to_string_lossy().into_owned();
        let root = RealPath::from(root);
        Ok(Self {
            excluded: shared
                .exclude
                .iter()
                .chain(&own.exclude)
                .map(|path| root.join(path.as_os_str().as_bytes()))
                .collect(),
            outputs: root.join(OUTPUT_FOLDER),
            root,
            folder,
            jobs: own.jobs.or(shared.jobs),
            site: Site {
                mirrors: Mirrors::merged(own.mirrors, shared.mirrors),
                credentials: own.credentials.unwrap_or_default(),
                aws_instance_role: own.aws_instance_role.unwrap_or(false),
            },
            gpu: own.gpu.unwrap_or_default(),
            cache_size: own.cache_size.or(shared.cache_size).map_or(DEFAULT_CACHE_SIZE, |size| size.0),
            own_remotes: (own.remote_cache.iter().map(|it| &it.0).chain(own.remote_executor.iter().map(|it| &it.0)))
                .flatten()
                .cloned()
                .collect(),
            farm: FarmSettings {
                address: own.remote_executor.or(shared.remote_executor).and_then(|executor| executor.0),
                jobs: own.remote_jobs.or(shared.remote_jobs),
                wait: own.remote_wait.or(shared.remote_wait),
                renamed: shared
                    .remote_properties
                    .into_iter()
                    .chain(own.remote_properties)
                    .map(|(ours, theirs)| (ours.0, theirs))
                    .collect(),
                added: shared.remote_platform.into_iter().chain(own.remote_platform).collect(),
            },
            remote_cache: own.remote_cache.or(shared.remote_cache).and_then(|remote| remote.0),
            private_test_env: Vec::new(),
            typed: Typed::default(),
            remote_ca: own.remote_ca,
            remote_timeout: (own.remote_timeout.or(shared.remote_timeout))
                .map_or(DEFAULT_REMOTE_TIMEOUT, |seconds| Duration::from_secs(seconds.get().into())),
            digest: own.digest.or(shared.digest),
            sandbox: own.sandbox.or(shared.sandbox),
            allow_no_sandbox: own.allow_no_sandbox.unwrap_or(false),
            own_configs: own.config.keys().cloned().collect(),
            cache_dir: own.cache_dir.or(shared.cache_dir).or_else(|| Some(homes?.cache_dir().join("forge"))),
            configs: shared.config.into_iter().chain(own.config).collect(),
        })
    }

    /// Of a file that the user has named from the working folder.
    pub fn path_in_view(&self, typed: &Path) -> ViewPath {
        let path = self.root.join(&self.folder).join(typed.as_os_str().as_bytes());
        path.under(&self.root).map_or(path.clone(), |relative| ViewPath::sources().join(relative))
    }

    pub fn sandbox_choice(&self) -> SandboxChoice {
        choice_of(self.sandbox)
    }

    pub fn workspace(&self) -> Workspace {
        let mut workspace = Workspace::new(self.root.clone(), self.excluded.clone());
        workspace.outputs = self.outputs.clone();
        workspace
    }

    /// Moves the outputs into the cache's folder, if the checkout cannot hold them.
    pub fn place_outputs(&mut self, cache_folder: &CacheFolderFlag) -> Result<(), Problem> {
        let nearest = if self.outputs.as_path().exists() { &self.outputs } else { &self.root };
        if access(nearest.as_path(), AccessFlags::W_OK).is_err() {
            let cache = RealPath::from(std::path::absolute(self.cache_directory(cache_folder)?)?.as_path());
            self.outputs = cache.join(format!("outputs/{:.16}", Key::of(&self.root).to_string()));
        }
        Ok(())
    }

    pub fn cache_directory<'a>(&'a self, cache_folder: &'a CacheFolderFlag) -> Result<&'a Path, Problem> {
        let chosen = cache_folder
            .cache_dir
            .as_deref()
            .filter(|given| !given.is_empty())
            .map(Path::new)
            .or(self.cache_dir.as_deref());
        chosen.ok_or_else(|| {
            Problem::input("there is no home folder to keep the cache in").hint("pass `--cache-dir DIR`")
        })
    }

    /// Those of `configs` that the user's own settings define.
    pub fn own_among(&self, configs: &[String]) -> Vec<String> {
        configs.iter().filter(|name| self.own_configs.contains(name)).cloned().collect()
    }

    pub fn flags_of(&self, configs: &[String]) -> Result<Vec<String>, Problem> {
        let mut flags = Vec::new();
        for name in configs {
            let unknown = || {
                let problem = Problem::input(format!("the settings have no [config.{name}]"));
                suggest::among(problem, name, self.configs.keys().map(String::as_str))
            };
            let words = &self.configs.get(name).ok_or_else(unknown)?.flags;
            check_for_stray_variables(name, words)?;
            flags.extend_from_slice(words);
        }
        Ok(flags)
    }
}

/// A `NAME=VALUE` that lacks its flag would be taken for a target, and the error about that would show the value.
fn check_for_stray_variables(config: &str, words: &[String]) -> Result<(), Problem> {
    let mut previous = "";
    for word in words {
        if let Some(name) = variable_set_by(word)
            && !is_a_flag_with_a_value(previous)
        {
            return Err(Problem::input(format!(
                "in [config.{config}] of the settings: `{name}=…` has no flag before it"
            ))
            .hint("each variable needs a `--test-env` of its own, and each parameter a `--param`"));
        }
        previous = word;
    }
    Ok(())
}

/// The `NAME` of a text that starts with `NAME=`.
fn variable_set_by(text: &str) -> Option<&str> {
    let (name, _) = text.split_once('=')?;
    let is_a_name = !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_');
    is_a_name.then_some(name)
}

fn may_hold_a_secret(line: &str) -> bool {
    let has_a_quoted_variable = line.split(['"', '\'']).skip(1).any(|text| variable_set_by(text).is_some());
    has_a_quoted_variable || ["password", "token", "@", "--test-env", "flags"].iter().any(|sign| line.contains(sign))
}

fn read(path: &Path, name: &str) -> Result<SettingsFile, Problem> {
    let text = match fs_err::read(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => String::new(),
        bytes => text_file::decode(name, bytes.map_err(|error| Problem::input(error.to_string()))?)?,
    };
    // A header may have any name, so no line of such a file is known to be harmless.
    let has_headers = text.contains("headers");
    let mut settings: SettingsFile = parse_toml(name, &text, |line| has_headers || may_hold_a_secret(line))
        .map_err(|problem| problem.hint("docs/reference.md in forge's source describes each setting"))?;
    for named in settings.paths() {
        *named = match (named.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.with_file_name("").join(&*named),
        };
    }
    Ok(settings)
}

/// An error shows neither a line that `may_hold_a_secret`, nor the parser's quotation from it.
pub fn parse_toml<T: DeserializeOwned>(
    name: &str,
    text: &str,
    may_hold_a_secret: impl Fn(&str) -> bool,
) -> Result<T, Problem> {
    toml::from_str(text).map_err(|error| {
        let (mut location, mut message) =
            (Location::new(name, text, error.span().unwrap_or_default()), error.message().to_owned());
        if may_hold_a_secret(&location.text) {
            let quoted = location.text[location.span.clone()].trim_matches(['"', '\'']);
            if quoted.len() >= SHORTEST_SECRET {
                message = message.replace(quoted, "…");
            }
            (location.text, location.span) = ("(a line that may hold a secret)".into(), 0..0);
        }
        // serde says "unknown field `a`, expected one of `b`, `c`".
        match Vec::from_iter(message.split('`').skip(1).step_by(2)).split_first() {
            Some((key, known)) if message.starts_with("unknown field") => forge_rules::suggest::among(
                Problem::input(format!("unknown field `{key}`")),
                key,
                known.iter().copied(),
            )
            .at(&location),
            _ => Problem::input(&*message).at(&location),
        }
    })
}
