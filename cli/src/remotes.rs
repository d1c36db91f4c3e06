//! The remote cache and the farm that the flags, the environment and the settings choose, and their credentials.

use std::num::NonZero;
use std::time::Duration;

use forge_engine::Problem;
use forge_network::{BucketOptions, Credentials, Login};
use forge_remote::{Address, Farm, FarmOptions, Remote, RemoteOptions};

use crate::arguments::{Common, FarmFlags};
use crate::environment::variable;
use crate::settings::{Settings, executor_address, remote_address};

const TOKEN_VARIABLE: &str = "FORGE_REMOTE_TOKEN";
const HEADER_VARIABLE: &str = "FORGE_REMOTE_HEADER";
const DEFAULT_FARM_JOBS: usize = 64;
const DEFAULT_FARM_WAIT_SECONDS: u32 = 600;
/// Enough for a server's restart.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);

/// Unless another is named, the farm's server is the remote cache too.
pub fn remote_cache(common: &Common, settings: &Settings) -> Result<Option<Remote>, Problem> {
    let address = match &common.remote_cache {
        Some(text) => remote_address(text).map_err(Problem::input)?,
        None => settings.remote_cache.clone().or(farm_address(&common.farm, settings)?),
    };
    let Some(address) = address else {
        if common.remote_upload {
            return Err(Problem::input("`--remote-upload` needs a remote cache")
                .hint("name one with `--remote-cache`, FORGE_REMOTE_CACHE or `remote_cache` in the settings"));
        }
        return Ok(None);
    };
    Ok(Some(Remote::new(RemoteOptions { uploads: common.remote_upload, ..remote_options(address, settings)? })))
}

pub fn farm(flags: &FarmFlags, settings: &Settings) -> Result<Option<Farm>, Problem> {
    let Some(address) = farm_address(flags, settings)? else { return Ok(None) };
    let wait_seconds = flags.remote_wait.or(settings.farm.wait).map_or(DEFAULT_FARM_WAIT_SECONDS, NonZero::get);
    let options = FarmOptions {
        jobs: flags.remote_jobs.or(settings.farm.jobs).map_or(DEFAULT_FARM_JOBS, |jobs| jobs.get().into()),
        wait: Duration::from_secs(wait_seconds.into()),
        renamed: settings.farm.renamed.clone(),
        added: settings.farm.added.clone(),
    };
    let retry_window = options.wait.min(LONGEST_OUTAGE);
    let remote = Remote::new(RemoteOptions { retry_window, ..remote_options(address, settings)? });
    Ok(Some(Farm::new(remote, options)))
}

fn farm_address(flags: &FarmFlags, settings: &Settings) -> Result<Option<Address>, Problem> {
    match &flags.remote_executor {
        Some(text) => executor_address(text).map_err(Problem::input),
        None => Ok(settings.farm.address.clone()),
    }
}

fn remote_options(address: Address, settings: &Settings) -> Result<RemoteOptions, Problem> {
    let authority = settings.remote_ca.as_ref().map(fs_err::read).transpose();
    let authority = authority.map_err(|error| Problem::input(format!("`remote_ca` of the settings: {error}")))?;
    let (credentials, login_hint) = login_for(&address, settings)?;
    Ok(RemoteOptions {
        credentials,
        login_hint,
        address,
        bucket: BucketOptions { uses_instance_role: settings.site.aws_instance_role, authority: authority.clone() },
        authority,
        idle_timeout: settings.remote_timeout,
        uploads: false,
        retry_window: Duration::ZERO,
    })
}

/// The credentials for a gRPC server, and what to tell the user if it refuses them.
fn login_for(address: &Address, settings: &Settings) -> Result<(Credentials, String), Problem> {
    let is_own = settings.own_remotes.iter().any(|own| own.is_same_server(address));
    let mut hint = format!(
        "set {TOKEN_VARIABLE}, {HEADER_VARIABLE}, or `[credentials.\"{}\"]` in ~/.config/forge/config.toml",
        address.host()
    );
    let mut credentials = match settings.site.credentials.get(address.host()) {
        // The checkout must not get them sent in the clear by writing `grpc` for `grpcs`.
        Some(credentials) if is_own || address.is_private() => credentials.clone(),
        Some(_) => {
            hint =
                "`[credentials]` go without TLS only to a host that you name: name it in FORGE_REMOTE_CACHE too".into();
            Credentials::default()
        }
        None => Credentials::default(),
    };
    for name in [TOKEN_VARIABLE, HEADER_VARIABLE] {
        let Some(value) = variable(name) else { continue };
        if !is_own {
            hint =
                format!("{name} is not sent to a host that only forge.toml names: name it in FORGE_REMOTE_CACHE too");
        } else if name == TOKEN_VARIABLE {
            credentials.login = Some(Login::Token(value));
        } else {
            let added = value
                .split_once('=')
                .ok_or("it is NAME=VALUE")
                .and_then(|(header, value)| credentials.add_header(header, value));
            added.map_err(|why| Problem::input(format!("{name} is wrong: {why}")))?;
        }
    }
    Ok((credentials, hint))
}
