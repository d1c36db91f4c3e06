//! The command line: the commands, and how it is parsed.

mod flags;

use std::ffi::OsString;
use std::path::PathBuf;

use clap::{Args, CommandFactory, Parser, Subcommand, ValueEnum};
use forge_cache::{Namespace, parse_size};
use forge_rules::TagFilter;

pub use self::flags::{
    CacheFolderFlag, Common, DigestChoice, FarmFlags, InitFlags, Options, OutputChoice, Reports, SandboxName, Selected,
    Tests, Watching,
};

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
    /// Build targets and run the tests among them, again after each save
    Watch(Selected),
    /// Run tests on code that counts its lines, and write the counts for lcov
    Coverage {
        /// [default: forge-out/coverage.info]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        #[command(flatten)]
        selected: Selected,
    },
    /// Write a page about the last build, or join the summaries of several machines
    Report {
        /// The page [default: forge-out/report.html]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Also write a trace that Perfetto opens
        #[arg(long, value_name = "FILE")]
        trace: Option<PathBuf>,
        /// Join these files of --summary-json, and fail unless they account for every case
        #[arg(long, value_name = "SUMMARY", num_args = 1.., conflicts_with_all = ["output", "trace"])]
        merge: Vec<PathBuf>,
        #[command(flatten)]
        reports: Reports,
        #[command(flatten)]
        common: Common,
    },
    /// Write forge.toml and a BUILD.forge for the CMake project in this folder
    Init {
        #[command(flatten)]
        configuration: InitFlags,
        #[command(flatten)]
        cache_folder: CacheFolderFlag,
        #[command(flatten)]
        watching: Watching,
    },
    /// Build a copy with plain CMake, Ninja and CTest, and list what differs from forge's result
    Compare(Compare),
    /// Say why the actions of a target last ran
    Explain {
        /// The target
        label: String,
        #[command(flatten)]
        common: Common,
    },
    /// List the targets that the changes since a commit may affect. It builds nothing
    Affected {
        /// A commit, a branch or a tag. Edits that are not committed count too
        #[arg(long, value_name = "REV")]
        since: String,
        #[command(flatten)]
        selected: Selected,
    },
    /// List targets
    Query(Query),
    /// Draw the targets and what they depend on
    Graph {
        #[arg(long, default_value = "dot")]
        format: GraphFormat,
        #[command(flatten)]
        targets: Targets,
    },
    /// Write compile_commands.json for clangd, and the headers that it names
    Compdb(Selected),
    /// Open a shell in the sandbox of an action
    Shell {
        /// The target
        label: String,
        /// A part of the name of one of its actions, such as src/conv.cpp
        action: Option<String>,
        #[command(flatten)]
        options: Options,
        /// A command to run in place of the shell
        #[arg(last = true)]
        command: Vec<String>,
    },
    /// Check the sandbox, the GPUs, the disk, the mirrors and the remote cache
    Doctor(Common),
    /// Remove what forge has put in forge-out
    Clean {
        /// Empty the cache too, for all checkouts
        #[arg(long)]
        cache: bool,
        #[command(flatten)]
        cache_folder: CacheFolderFlag,
    },
    /// Print the script that completes commands and labels in a shell
    Completions { shell: Shell },
    /// Write the manual pages to a folder
    #[command(hide = true)]
    Man { folder: PathBuf },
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
    /// Build a `cmake_install`, and put its files in a prefix, under $DESTDIR if that is set
    Install {
        /// The target, such as :install
        label: String,
        /// The folder to install in [default: the target's own prefix]
        #[arg(long, value_name = "DIR")]
        prefix: Option<PathBuf>,
        #[command(flatten)]
        options: Options,
    },
    /// Pin every outside source and toolchain in forge.lock
    Lock {
        /// Pin this target anew, to what its server has now [default: all]
        #[arg(long, value_name = "LABEL", num_args = 0.., default_missing_value = "//...", conflicts_with = "locked")]
        update: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
    /// Look after the cache, move results in a file, or serve a shared cache
    #[command(subcommand)]
    Cache(CacheCommand),
}

#[derive(Args)]
pub struct Compare {
    /// Run no tests, and compare all but their verdicts
    #[arg(long)]
    pub no_verdicts: bool,
    /// Build in this new folder, and leave both sides' files there
    #[arg(long, value_name = "DIR")]
    pub keep: Option<PathBuf>,
    #[command(flatten)]
    pub selected: Selected,
}

#[derive(Args)]
pub struct Targets {
    /// Labels and patterns. They cover `manual` targets too
    #[arg(default_value = "//...", value_parser = restore_minus)]
    pub patterns: Vec<String>,
    /// Only the targets with these tags
    #[arg(long, value_name = "TAGS", allow_hyphen_values = true)]
    pub tags: Option<TagFilter>,
    #[command(flatten)]
    pub common: Common,
}

#[derive(Args)]
pub struct Query {
    /// In their place, all that they depend on
    #[arg(long, conflicts_with = "rdeps")]
    pub deps: bool,
    /// In their place, all that depends on them
    #[arg(long)]
    pub rdeps: bool,
    /// Only those of this rule, or with `test` all tests
    #[arg(long, value_name = "RULE")]
    pub kind: Option<String>,
    /// List their actions that read this file in this checkout's builds
    #[arg(long, value_name = "FILE")]
    pub reads: Option<PathBuf>,
    /// With each one's kind, tags, dependencies and sources
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    pub targets: Targets,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum GraphFormat {
    Dot,
    Mermaid,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

#[derive(Subcommand)]
pub enum CacheCommand {
    /// Say what the cache holds
    Stats {
        #[arg(long)]
        json: bool,
        #[command(flatten)]
        cache_folder: CacheFolderFlag,
    },
    /// Remove the results used longest ago, until the cache fits its size
    Gc {
        /// Such as 20G [default: `cache_size` of the settings, or 50G]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        max_size: Option<u64>,
        #[command(flatten)]
        cache_folder: CacheFolderFlag,
    },
    /// Check every byte of the cache, and remove what is damaged
    Verify(CacheFolderFlag),
    /// Build targets, and write their results and those of their passed tests to one tar.zst
    Export {
        #[arg(short, long, value_name = "FILE")]
        output: PathBuf,
        #[command(flatten)]
        selected: Box<Selected>,
    },
    /// Add the results of an exported file to the cache
    Import {
        file: PathBuf,
        /// Let only the builds in this namespace use them
        #[arg(long, value_name = "NAME")]
        cache_namespace: Option<Namespace>,
        #[command(flatten)]
        cache_folder: CacheFolderFlag,
    },
    /// Serve a shared cache to forge, Bazel, sccache and ccache
    Serve(Serve),
}

#[derive(Args)]
pub struct Serve {
    /// Where the server keeps its data
    #[arg(long, value_name = "DIR")]
    pub dir: PathBuf,
    /// One port for gRPC and HTTP. Anything but loopback needs --tokens
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:9092")]
    pub listen: String,
    /// Past this, what was used longest ago is removed
    #[arg(long, value_name = "SIZE", value_parser = size, default_value = "100G")]
    pub max_size: u64,
    /// Who may read and write which namespaces, in TOML
    #[arg(long, value_name = "FILE")]
    pub tokens: Option<PathBuf>,
    /// The certificate chain, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// Its private key, in PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

impl Command {
    pub fn options(&self) -> Option<&Options> {
        match self {
            Self::Build(Selected { options, .. })
            | Self::Test(Selected { options, .. })
            | Self::Watch(Selected { options, .. })
            | Self::Coverage { selected: Selected { options, .. }, .. }
            | Self::Affected { selected: Selected { options, .. }, .. }
            | Self::Compare(Compare { selected: Selected { options, .. }, .. })
            | Self::Compdb(Selected { options, .. })
            | Self::Shell { options, .. }
            | Self::Install { options, .. }
            | Self::Run { options, .. } => Some(options),
            Self::Cache(CacheCommand::Export { selected, .. }) => Some(&selected.options),
            _ => None,
        }
    }

    pub fn common(&self) -> Option<&Common> {
        match self {
            Self::Lock { common, .. }
            | Self::Report { common, .. }
            | Self::Explain { common, .. }
            | Self::Doctor(common) => Some(common),
            Self::Query(Query { targets, .. }) | Self::Graph { targets, .. } => Some(&targets.common),
            _ => self.options().map(|options| &options.common),
        }
    }

    /// Of a command that may write or remove outputs.
    pub fn cache_folder(&self) -> Option<&CacheFolderFlag> {
        if let Self::Clean { cache_folder, .. } = self {
            Some(cache_folder)
        } else {
            Some(&self.common()?.cache_folder)
        }
    }

    pub fn sandbox(&self) -> Option<SandboxName> {
        if let Self::Init { watching, .. } = self { watching.sandbox } else { self.common()?.watching.sandbox }
    }

    pub fn needs_workspace(&self) -> bool {
        match self {
            Self::Report { merge, .. } => merge.is_empty(),
            Self::Doctor(_) => false,
            _ => self.common().is_some() || matches!(self, Self::Clean { .. }),
        }
    }
}

/// `extra` flags go right after the command, so that those typed by the user win.
pub fn parse(extra: &[String]) -> Result<Command, clap::Error> {
    let mut words: Vec<OsString> = std::env::args_os().collect();
    let after_command = words.len().min(if words.get(1).is_some_and(|word| word == "cache") { 3 } else { 2 });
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

/// Whether the word after this one on a command line is this flag's value.
pub fn is_a_flag_with_a_value(word: &str) -> bool {
    let is_its_name = |flag: &clap::Arg| {
        flag.get_long().is_some_and(|long| word == format!("--{long}"))
            || flag.get_short().is_some_and(|short| word == format!("-{short}"))
    };
    let program = CommandLine::command();
    let mut flags = program.get_subcommands().flat_map(clap::Command::get_arguments);
    flags.any(|flag| flag.get_action().takes_values() && is_its_name(flag))
}

fn restore_minus(pattern: &str) -> Result<String, String> {
    Ok(pattern.strip_prefix(MINUS).map_or_else(|| pattern.to_owned(), |rest| format!("-{rest}")))
}

fn name_and_value(text: &str) -> Result<(String, String), String> {
    let (name, value) = text.split_once('=').ok_or("it must be NAME=VALUE")?;
    Ok((name.to_owned(), value.to_owned()))
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    parse_size(text).ok_or("a size is a number and a unit, such as 500M or 20G")
}
