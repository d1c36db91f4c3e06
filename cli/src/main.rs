//! The `forge` program.

mod affected;
mod arguments;
mod caches;
mod commands;
mod exhibits;
mod farm;
mod history;
mod interrupt;
mod objects;
mod origin;
mod report;
mod request;
mod secrets;
mod session;
mod settings;
mod tested;

use std::process::ExitCode;

fn main() -> ExitCode {
    match std::env::args_os().next() {
        Some(name) if name == forge_sandbox::HELPER_NAME => forge_sandbox::helper_main(),
        Some(name) if name == forge_sandbox::ENTER_NAME => forge_sandbox::enter_main(),
        _ => {}
    }
    forge_sandbox::tune_allocator();
    if std::env::args_os().skip(1).eq([forge_engine::RUNNER_ARGUMENT]) {
        return farm::run_the_order().into();
    }
    commands::dispatch().into()
}
