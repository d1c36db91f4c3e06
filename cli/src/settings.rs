//! Finds the workspace, and reads its settings and the user's.

use std::collections::BTreeMap;
use std::io;
use std::num::NonZero;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use forge_engine::{Location, Problem, RealPath, Workspace};
use forge_rules::{suggest, text_file};
use forge_toolchains::gpu::GpuSettings;
use forge_toolchains::{Credentials, Mirrors};
use serde::Deserialize;

const WORKSPACE_FILE: &str = "forge.toml";

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct SettingsFile {
    cache_dir: Option<PathBuf>,
    jobs: Option<NonZero<usize>>,
    exclude: Vec<PathBuf>,
    mirrors: Mirrors,
    credentials: Option<BTreeMap<String, Credentials>>,
    gpu: Option<GpuSettings>,
    config: BTreeMap<String, FlagSet>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FlagSet {
    flags: Vec<String>,
}

pub struct Settings {
    pub root: RealPath,
    /// The working folder, as a path from the root.
    pub folder: String,
    pub excluded: Vec<RealPath>,
    pub jobs: Option<NonZero<usize>>,
    pub mirrors: Mirrors,
    pub credentials: BTreeMap<String, Credentials>,
    pub gpu: GpuSettings,
    cache_dir: Option<PathBuf>,
    configs: BTreeMap<String, FlagSet>,
}

impl Settings {
    pub fn load() -> Result<Self, Problem> {
        let here = std::env::current_dir()?;
        let root = here.ancestors().find(|folder| folder.join(WORKSPACE_FILE).is_file()).ok_or_else(|| {
            Problem::input(format!("{} is not in a workspace", here.display()))
                .hint(format!("put an empty {WORKSPACE_FILE} in the top folder of the project"))
        })?;
        let shared = read(&root.join(WORKSPACE_FILE), WORKSPACE_FILE)?;
        // A checkout is shared, and must neither hold secrets nor choose commands that run outside the sandbox.
        let personal = [("credentials", shared.credentials.is_some()), ("gpu", shared.gpu.is_some())];
        if let Some((table, _)) = personal.iter().find(|(_, is_set)| *is_set) {
            return Err(Problem::input(format!("{WORKSPACE_FILE} cannot hold [{table}]"))
                .hint("move it to ~/.config/forge/config.toml"));
        }
        let homes = etcetera::choose_base_strategy().ok();
        let own_path = homes.as_ref().map(|homes| homes.config_dir().join("forge/config.toml"));
        let own = own_path.map(|path| read(&path, &path.to_string_lossy())).transpose()?.unwrap_or_default();
        let folder = here.strip_prefix(root).unwrap_or(&here).to_string_lossy().into_owned();
        let root = RealPath::from(root);
        Ok(Self {
            excluded: shared
                .exclude
                .iter()
                .chain(&own.exclude)
                .map(|path| root.join(path.as_os_str().as_bytes()))
                .collect(),
            root,
            folder,
            jobs: own.jobs.or(shared.jobs),
            mirrors: own.mirrors.or(shared.mirrors),
            credentials: own.credentials.unwrap_or_default(),
            gpu: own.gpu.unwrap_or_default(),
            cache_dir: own.cache_dir.or(shared.cache_dir).or_else(|| Some(homes?.cache_dir().join("forge"))),
            configs: shared.config.into_iter().chain(own.config).collect(),
        })
    }

    pub fn workspace(&self) -> Workspace {
        Workspace::new(self.root.clone(), self.excluded.clone())
    }

    /// `given` comes from the flag or the environment.
    pub fn cache_directory<'a>(&'a self, given: Option<&'a std::ffi::OsStr>) -> Result<&'a Path, Problem> {
        let chosen = given.filter(|given| !given.is_empty()).map(Path::new).or(self.cache_dir.as_deref());
        chosen.ok_or_else(|| {
            Problem::input("there is no home folder to keep the cache in").hint("pass `--cache-dir DIR`")
        })
    }

    pub fn flags_of(&self, configs: &[String]) -> Result<Vec<String>, Problem> {
        let mut flags = Vec::new();
        for name in configs {
            let unknown = || {
                let problem = Problem::input(format!("the settings have no [config.{name}]"));
                suggest::among(problem, name, self.configs.keys().map(String::as_str))
            };
            flags.extend_from_slice(&self.configs.get(name).ok_or_else(unknown)?.flags);
        }
        Ok(flags)
    }
}

fn read(path: &Path, name: &str) -> Result<SettingsFile, Problem> {
    let text = match fs_err::read(path) {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::NotADirectory) => String::new(),
        bytes => text_file::decode(name, bytes.map_err(|error| Problem::input(error.to_string()))?)?,
    };
    let mut settings: SettingsFile = toml::from_str(&text).map_err(|error| {
        let mut location = Location::new(name, &text, error.span().unwrap_or_default());
        if ["password", "token"].iter().any(|word| location.text.contains(word)) {
            (location.text, location.span) = ("(a line that may hold a secret)".into(), 0..0);
        }
        Problem::input(error.message()).at(&location).hint("docs/reference.md in forge's source describes each setting")
    })?;
    let (root, leases) = settings.gpu.as_mut().map(|gpu| (gpu.root.as_mut(), gpu.leases.as_mut())).unwrap_or_default();
    for place in
        [settings.cache_dir.as_mut(), settings.mirrors.debian_keyring.as_mut(), root, leases].into_iter().flatten()
    {
        *place = match (place.strip_prefix("~"), std::env::home_dir()) {
            (Ok(rest), Some(home)) => home.join(rest),
            _ => path.with_file_name("").join(&*place),
        };
    }
    Ok(settings)
}
