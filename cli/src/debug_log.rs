//! The log that `FORGE_LOG=debug` writes to standard error.
//!
//! Code adds to it with `tracing::debug!`, and marks a phase with `tracing::debug_span!`. Neither may be given a command
//! line, a variable's value, a header or a whole URL, since any of those can hold a secret.

use forge_engine::Problem;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::fmt::format::FmtSpan;
use tracing_subscriber::fmt::time::uptime;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use crate::environment::variable;

pub fn start() -> Result<(), Problem> {
    let Some(level) = variable("FORGE_LOG") else { return Ok(()) };
    let level: LevelFilter = level
        .parse()
        .map_err(|_| Problem::input("FORGE_LOG names no log level").hint("set it to `debug`, or to `off`"))?;
    // Libraries log too, and an HTTP library logs headers with tokens in them.
    let forge_alone = Targets::new().with_target("forge", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_timer(uptime())
        .with_span_events(FmtSpan::CLOSE);
    tracing_subscriber::registry().with(lines).with(forge_alone).init();
    Ok(())
}
