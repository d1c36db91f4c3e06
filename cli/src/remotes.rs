//! The remote cache and the farm that the flags, the environment and the settings choose, and their credentials.

use std::num::NonZero;
use std::time::Duration;

use forge_engine::Problem;
use forge_remote::{Address, Farm, FarmOptions, Remote, RemoteOptions, S3Access};
use forge_toolchains::Credentials;

use crate::arguments::{Common, FarmFlags};
use crate::environment::variable;
use crate::settings::{Settings, executor_address, remote_address};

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
    let is_own = settings.own_remotes.iter().any(|own| own.is_same_server(&address));
    let given = variable("FORGE_REMOTE_TOKEN");
    let kept = match settings.credentials.get(address.host()) {
        // The checkout must not get it sent in the clear by writing `grpc` for `grpcs`.
        Some(Credentials::Token { token }) if is_own || address.is_private() => Some(token.clone()),
        _ => None,
    };
    let token_hint = match (is_own, &given) {
        (false, Some(_)) => {
            "FORGE_REMOTE_TOKEN is not sent to a host that only forge.toml names: name it in FORGE_REMOTE_CACHE too"
        }
        _ => "set FORGE_REMOTE_TOKEN",
    };
    let authority = settings.remote_ca.as_ref().map(fs_err::read).transpose();
    Ok(RemoteOptions {
        token: given.filter(|_| is_own).or(kept),
        token_hint: token_hint.into(),
        address,
        authority: authority.map_err(|error| Problem::input(format!("`remote_ca` of the settings: {error}")))?,
        s3: S3Access {
            endpoint: variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL")),
            region: variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION")),
            key_id: variable("AWS_ACCESS_KEY_ID"),
            secret_key: variable("AWS_SECRET_ACCESS_KEY"),
            session_token: variable("AWS_SESSION_TOKEN"),
        },
        idle_timeout: settings.remote_timeout,
        uploads: false,
        retry_window: Duration::ZERO,
    })
}
