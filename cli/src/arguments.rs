//! The command line.

use std::ffi::OsString;
use std::num::NonZero;
use std::path::PathBuf;

use clap::{Args, Parser, Subcommand};

/// Takes the place of the `-` in `-//slow/...`, which the parser would take for a flag.
const MINUS: &str = "\u{2212}";

/// Builds and tests CMake projects in a sandbox, and reruns only what an edit affects.
#[derive(Parser)]
#[command(name = "forge", version, args_override_self = true)]
pub struct CommandLine {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Build targets, and put their outputs in forge-out
    Build(Selected),
    /// Build targets, and run the tests among them
    Test(Selected),
    /// Build a target, and start its program outside the sandbox
    Run {
        /// The target, such as //tools:viewer
        label: String,
        #[command(flatten)]
        options: Options,
        /// The program's own arguments
        #[arg(last = true)]
        arguments: Vec<OsString>,
    },
    /// Pin every outside source and toolchain in forge.lock
    Lock {
        /// Pin this target anew, to what its server has now [default: all]
        #[arg(long, value_name = "LABEL", num_args = 0.., default_missing_value = "//...", conflicts_with = "locked")]
        update: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(Args)]
pub struct Selected {
    /// Labels and patterns: //miopen:gtest, :all, //..., or -//slow/... to leave some out
    #[arg(default_value = "...", value_parser = restore_minus)]
    pub patterns: Vec<String>,
    #[command(flatten)]
    pub options: Options,
}

#[derive(Args)]
pub struct Options {
    /// Cores to use [default: all]
    #[arg(short, long, value_name = "N")]
    pub jobs: Option<NonZero<usize>>,
    /// After a failure, go on with all that does not depend on it
    #[arg(short, long)]
    pub keep_going: bool,
    /// Write what ran and what was cached as JSON, on failure too
    #[arg(long, value_name = "FILE")]
    pub summary_json: Option<PathBuf>,
    /// Write the verdict of each case as JUnit XML
    #[arg(long, value_name = "FILE")]
    pub junit: Option<PathBuf>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Common {
    /// Give a value to a `param()` of the BUILD files
    #[arg(long = "param", value_name = "NAME=VALUE", value_parser = name_and_value)]
    pub parameters: Vec<(String, String)>,
    /// Add the flags of [config.NAME] in the settings
    #[arg(long = "config", value_name = "NAME")]
    pub configs: Vec<String>,
    /// Where results are kept [default: forge in the XDG cache folder]
    #[arg(long, value_name = "DIR", env = "FORGE_CACHE_DIR")]
    pub cache_dir: Option<OsString>,
    /// Download nothing
    #[arg(long)]
    pub offline: bool,
    /// Fail rather than add to forge.lock
    #[arg(long)]
    pub locked: bool,
}

impl Command {
    pub fn options(&self) -> Option<&Options> {
        match self {
            Self::Build(Selected { options, .. })
            | Self::Test(Selected { options, .. })
            | Self::Run { options, .. } => Some(options),
            Self::Lock { .. } => None,
        }
    }

    pub fn common(&self) -> &Common {
        match self {
            Self::Build(Selected { options, .. })
            | Self::Test(Selected { options, .. })
            | Self::Run { options, .. } => &options.common,
            Self::Lock { common, .. } => common,
        }
    }
}

/// `extra` flags go right after the command, so that those typed by the user win.
pub fn parse(extra: &[String]) -> Result<Command, clap::Error> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let after_command = words.len().min(2);
    words.splice(after_command..after_command, extra.iter().map(OsString::from));
    for word in words.iter_mut().take_while(|word| *word != "--") {
        let subtracted =
            word.to_str().and_then(|word| word.strip_prefix('-')).filter(|rest| rest.starts_with(['/', ':', '.']));
        if let Some(rest) = subtracted {
            *word = format!("{MINUS}{rest}").into();
        }
    }
    Ok(CommandLine::try_parse_from(words)?.command)
}

fn restore_minus(pattern: &str) -> Result<String, String> {
    Ok(pattern.strip_prefix(MINUS).map_or_else(|| pattern.to_owned(), |rest| format!("-{rest}")))
}

fn name_and_value(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("it must be NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}
