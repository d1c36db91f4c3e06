//! The `forge` program.

mod affected;
mod arguments;
mod caches;
mod commands;
mod exhibits;
mod history;
mod interrupt;
mod objects;
mod origin;
mod report;
mod request;
mod secrets;
mod session;
mod settings;

use std::process::ExitCode;

/// Starlark's parser and the walk over targets both recurse as deep as their input. Only the pages used are paid for.
const STACK_SIZE: usize = 512 << 20;

fn main() -> ExitCode {
    match std::env::args_os().next() {
        Some(name) if name == forge_sandbox::HELPER_NAME => forge_sandbox::helper_main(),
        Some(name) if name == forge_sandbox::ENTER_NAME => forge_sandbox::enter_main(),
        _ => {}
    }
    let command = std::thread::Builder::new().stack_size(STACK_SIZE).spawn(commands::dispatch);
    command.ok().and_then(|command| command.join().ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}
