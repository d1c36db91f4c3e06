//! Chooses the command, and gives its exit status.

mod build;
mod lock;
mod run;

use forge_engine::Problem;

use crate::arguments::{self, Command};
use crate::interrupt;
use crate::report::Report;
use crate::session::Goal;
use crate::settings::Settings;

pub fn dispatch() -> u8 {
    let typed = arguments::parse(&[]).unwrap_or_else(|error| error.exit());
    let (settings, command) = match configure(&typed) {
        Ok(configured) => configured,
        Err(problem) => return Report::new(None).close(typed.options(), Err(problem)),
    };
    match &command {
        Command::Build(selected) => build::build(Goal::Build, selected, &settings),
        Command::Test(selected) => build::build(Goal::Test, selected, &settings),
        Command::Run { label, options, arguments } => run::run(label, options, arguments, &settings),
        Command::Lock { update, common } => lock::lock(update, common, &settings),
    }
}

fn configure(typed: &Command) -> Result<(Settings, Command), Problem> {
    interrupt::watch()?;
    let (settings, configs) = (Settings::load()?, &typed.common().configs);
    let in_settings =
        |why: &str| Problem::input(format!("in [config.{}] of the settings: {why}", configs.join("] or [config.")));
    let command = arguments::parse(&settings.flags_of(configs)?).map_err(|error| {
        let text = error.to_string();
        in_settings(text.lines().next().unwrap_or_default().trim_start_matches("error: "))
            .hint("`forge help build` lists the flags")
    })?;
    if command.common().configs.len() != configs.len() {
        return Err(in_settings("`--config` cannot be nested").hint("pass both on the command line"));
    }
    Ok((settings, command))
}
