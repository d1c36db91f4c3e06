//! forge as the program that a farm's worker runs.

use forge_engine::Problem;
use forge_farm::Worker;

use crate::interrupt::{self, INTERRUPTED};
use crate::origin;
use crate::settings::of_this_worker;

/// Gives the exit status. Any but 0 is a fault of the worker, whose reason the client finds in standard error.
pub fn main() -> u8 {
    match serve() {
        Ok(()) => 0,
        Err(problem) => {
            eprintln!("{problem}");
            1
        }
    }
}

fn serve() -> Result<(), Problem> {
    interrupt::watch()?;
    let (gpu, sandbox, cache_dir) = of_this_worker()?;
    let default_scratch = || std::env::temp_dir().join(format!("forge-runner-{}", nix::unistd::geteuid()));
    let worker = Worker {
        host: origin::host(),
        sandbox,
        scratch: cache_dir.unwrap_or_else(default_scratch),
        decode_device: &|description| forge_rules::gpu_request_from(description, &gpu),
        stop: &INTERRUPTED,
    };
    Ok(worker.serve()?)
}
