//! Chooses the command, and gives its exit status.

mod build;
mod cache;
mod clean;
mod compare;
mod compdb;
mod completions;
mod coverage;
mod doctor;
mod explain;
mod includes;
mod init;
mod install;
mod lock;
mod merge;
mod page;
mod push;
mod query;
mod run;
mod serve;
mod shell;
mod watch;

use std::sync::mpsc;
use std::time::Duration;

use forge_engine::Problem;
use forge_rules::{STACK_SIZE, Watchdog};

use crate::arguments::{self, CacheCommand, Command};
use crate::report::Report;
use crate::session::Goal;
use crate::settings::{Settings, Typed, remote_address};
use crate::{debug_log, interrupt};

const WATCH_INTERVAL: Duration = Duration::from_millis(20);

pub fn dispatch() -> u8 {
    let typed = arguments::parse(&[]).unwrap_or_else(|error| error.exit());
    if let Err(problem) = debug_log::start() {
        return close(Err(problem));
    }
    // A server has no use for a user's settings, and stops in its own way.
    if let Command::Cache(CacheCommand::Serve(options)) = &typed {
        return Report::new(None).close(None, serve::serve(options));
    }
    let (settings, with_configs) = match configure(&typed) {
        Ok(configured) => configured,
        Err(problem) => return Report::new(None).close(typed.options().map(|options| &options.reports), Err(problem)),
    };
    let command = with_configs.as_ref().unwrap_or(&typed);
    let refuse = |problem| Report::new(None).close(command.options().map(|options| &options.reports), Err(problem));
    std::thread::scope(|scope| {
        let ((tell, told), mut watchdog) = (mpsc::channel(), Watchdog::default());
        // Starlark and the walk over targets both recurse as deep as their input.
        let (worker, work) = (std::thread::Builder::new().stack_size(STACK_SIZE), (command, &settings));
        if let Err(error) = worker.spawn_scoped(scope, move || tell.send(execute(work.0, work.1))) {
            return refuse(Problem::from(error).about("cannot start a thread"));
        }
        loop {
            match told.recv_timeout(WATCH_INTERVAL).map_err(|why| (why, watchdog.check())) {
                Ok(status) => return status,
                Err((mpsc::RecvTimeoutError::Disconnected, _)) => std::process::exit(1),
                Err((_, Err(problem))) => std::process::exit(refuse(problem).into()),
                Err((_, Ok(()))) => drop(watch::IDLE.lock()),
            }
        }
    })
}

fn execute(command: &Command, settings: &Settings) -> u8 {
    match command {
        Command::Build(selected) => build::build(Goal::Build, selected, settings),
        Command::Test(selected) => build::build(Goal::Test, selected, settings),
        Command::Watch(selected) => watch::watch(selected, settings),
        Command::Run { label, options, arguments } => run::run(label, options, arguments, settings),
        Command::Install { label, prefix, options } => install::install(label, prefix.as_deref(), options, settings),
        Command::Coverage { output, selected } => coverage::coverage(output.as_deref(), selected, settings),
        Command::Report { merge, reports, .. } if !merge.is_empty() => merge::merge(merge, reports),
        Command::Report { output, trace, common, .. } => {
            close(page::page(output.as_deref(), trace.as_deref(), common, settings))
        }
        Command::Init { configuration, cache_folder, .. } => init::init(configuration, cache_folder, settings),
        Command::Explain { label, common } => close(explain::explain(label, common, settings)),
        Command::Affected { since, selected } => query::affected(since, selected, settings),
        Command::Query(asked) => close(query::query(asked, settings)),
        Command::Graph { format, targets } => close(query::graph(*format, targets, settings)),
        Command::Compare(asked) => compare::compare(asked, settings),
        Command::Compdb(selected) => compdb::compdb(selected, settings),
        Command::Shell { label, action, options, command } => {
            shell::shell(label, action.as_deref(), command, options, settings)
        }
        Command::Doctor(common) => doctor::doctor(common, settings),
        Command::Clean { cache, cache_folder } => close(clean::clean(*cache, cache_folder, settings)),
        Command::Completions { shell } => close(completions::completions(*shell)),
        Command::Man { folder } => close(completions::manual(folder)),
        Command::Lock { update, common } => lock::lock(update, common, settings),
        Command::Cache(command) => cache::cache(command, settings),
    }
}

fn close(outcome: Result<(), Problem>) -> u8 {
    Report::new(None).close(None, outcome)
}

/// A reader that has seen enough, such as `head`, is no failure.
fn answer(text: impl std::fmt::Display) {
    use std::io::Write;
    writeln!(std::io::stdout(), "{text}").ok();
}

/// Loads the settings. With `--config`, also gives the command as parsed again with those configs' flags.
fn configure(typed: &Command) -> Result<(Settings, Option<Command>), Problem> {
    interrupt::watch()?;
    let mut settings = Settings::load(typed.needs_workspace())?;
    let configs_of = |command: &Command| command.common().map(|common| common.configs.clone()).unwrap_or_default();
    let configs = configs_of(typed);
    let in_settings =
        |why: &str| Problem::input(format!("in [config.{}] of the settings: {why}", configs.join("] or [config.")));
    let with = |configs: &[String]| {
        arguments::parse(&settings.flags_of(configs)?).map_err(|error| {
            let text = error.to_string();
            in_settings(text.lines().next().unwrap_or_default().trim_start_matches("error: "))
                .hint("`forge help build` lists the flags")
        })
    };
    let mut with_configs = None;
    let mut users_alone = None;
    if !configs.is_empty() {
        with_configs = Some(with(&configs)?);
        users_alone = Some(with(&settings.own_among(&configs))?);
    }
    let command = with_configs.as_ref().unwrap_or(typed);
    if configs_of(command).len() != configs.len() {
        return Err(in_settings("`--config` cannot be nested").hint("pass both on the command line"));
    }
    let named = [typed].into_iter().chain(&users_alone).filter_map(Command::common);
    let named = named.flat_map(|common| common.remote_cache.iter().chain(&common.farm.remote_executor));
    settings.own_remotes.extend(named.filter_map(|text| remote_address(text).ok().flatten()));
    let test_env = |command: &Command| command.options().map(|it| it.tests.test_env.clone()).unwrap_or_default();
    let parameters = typed.common().map(|common| common.parameters.clone()).unwrap_or_default();
    let allow_no_sandbox = typed.options().is_some_and(|options| options.tests.allow_no_sandbox);
    settings.typed = Typed { parameters, test_env: test_env(typed), allow_no_sandbox };
    settings.private_test_env = users_alone.as_ref().map(test_env).unwrap_or_default();
    settings.private_test_env.retain(|variable| !settings.typed.test_env.contains(variable));
    if let Some(options) = command.options() {
        options.reports.check_paths()?;
    }
    settings.sandbox = command.sandbox().or(settings.sandbox);
    command.cache_folder().map(|cache_folder| settings.place_outputs(cache_folder)).transpose()?;
    Ok((settings, with_configs))
}
