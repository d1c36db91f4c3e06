//! The `forge` program.
//!
//! `commands` has a file for each command. Those that build start a `session`, which takes the command line's patterns to
//! a graph, hands that to the `driver`, and fills `forge-out`. All that is shown or written about a build is in `report`.

mod arguments;
mod caches;
mod case_history;
mod commands;
mod debug_log;
mod driver;
mod environment;
mod exit_status;
mod git;
mod history;
mod interrupt;
mod origin;
mod paths_in_text;
mod remotes;
mod report;
mod request;
mod secrets;
mod session;
mod settings;
mod shell_variables;
mod tested;
mod worker;

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: forge_sandbox::Allocator = forge_sandbox::Allocator;

fn main() -> ExitCode {
    // The sandbox starts this same program under other names.
    match std::env::args_os().next() {
        Some(name) if name == forge_sandbox::HELPER_NAME => forge_sandbox::helper_main(),
        Some(name) if name == forge_sandbox::ENTER_NAME => forge_sandbox::enter_main(),
        _ => {}
    }
    ALLOCATOR.tune();
    if std::env::args_os().skip(1).eq([forge_farm::WORKER_ARGUMENT]) {
        return worker::main().into();
    }
    commands::dispatch().into()
}
