//! The farm that the flags, the environment and the settings choose, and forge as the runner on one of its workers.

use std::num::NonZero;
use std::time::Duration;

use clap::Args;
use forge_cache::{Address, Farm, FarmOptions, Remote, RemoteOptions};
use forge_engine::{Problem, Worker};

use crate::caches::remote_options;
use crate::interrupt::{self, INTERRUPTED};
use crate::origin;
use crate::settings::{Settings, executor_address, of_this_worker};

const DEFAULT_JOBS: usize = 64;
const DEFAULT_WAIT: u32 = 600;
/// Enough for a server's restart.
const LONGEST_OUTAGE: Duration = Duration::from_secs(120);

#[derive(Args)]
pub struct FarmFlags {
    /// A farm to run actions on: grpc://HOST:PORT or grpcs://HOST:PORT
    #[arg(long, value_name = "URL", env = "FORGE_REMOTE_EXECUTOR", hide_env_values = true)]
    pub remote_executor: Option<String>,
    /// Actions to have on the farm or in its queue [default: 64]
    #[arg(long, value_name = "N")]
    remote_jobs: Option<NonZero<u16>>,
    /// Give up on an action that is queued while nothing runs for so long [default: 600]
    #[arg(long, value_name = "SECONDS")]
    remote_wait: Option<NonZero<u32>>,
}

impl FarmFlags {
    pub fn address(&self, settings: &Settings) -> Result<Option<Address>, Problem> {
        let given = self.remote_executor.as_deref().map(executor_address).transpose().map_err(Problem::input)?;
        Ok(given.unwrap_or_else(|| settings.farm.address.clone()))
    }

    pub fn farm_at(&self, address: Address, settings: &Settings) -> Result<Farm, Problem> {
        let own = &settings.farm;
        let wait = Duration::from_secs(self.remote_wait.or(own.wait).map_or(DEFAULT_WAIT, NonZero::get).into());
        let remote = RemoteOptions { persistence: wait.min(LONGEST_OUTAGE), ..remote_options(address, settings)? };
        let jobs = self.remote_jobs.or(own.jobs).map_or(DEFAULT_JOBS, |jobs| jobs.get().into());
        Ok(Farm::new(
            Remote::new(remote),
            FarmOptions { jobs, wait, renamed: own.renamed.clone(), added: own.added.clone() },
        ))
    }
}

/// Gives the exit status. Any but 0 is a fault of the worker, whose reason forge finds in standard error.
pub fn run_the_order() -> u8 {
    let serve = || {
        interrupt::watch()?;
        let (gpu, sandbox, cache_dir) = of_this_worker()?;
        let usual = || std::env::temp_dir().join(format!("forge-runner-{}", nix::unistd::geteuid()));
        let device_of = &|description: &[u8]| forge_rules::gpu_request_from(description, &gpu);
        let worker = Worker {
            host: origin::host(),
            sandbox,
            scratch: cache_dir.unwrap_or_else(usual),
            device_of,
            stop: &INTERRUPTED,
        };
        Ok::<_, Problem>(worker.serve()?)
    };
    u8::from(serve().inspect_err(|problem| eprintln!("{problem}")).is_err())
}
