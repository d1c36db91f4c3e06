//! One build, from the patterns of a command line to `forge-out`. [`Session::build_once`] lists its phases.

pub mod affected;
mod execution;
pub mod objects;
mod phases;
mod test_logs;

use std::path::PathBuf;
use std::sync::Arc;

use forge_engine::{
    Blame, BuildPolicy, Event, Graph, NodeId, OUTPUT_FOLDER, Policy, Problem, Program, TestPolicy, World,
};
use forge_rules::{Coverage, Request};
use serde::Serialize;

use crate::arguments::Options;
use crate::caches::Caches;
use crate::driver::Driver;
use crate::report::Report;
use crate::report::summary::Summary;
use crate::request::{request, test_options};
use crate::settings::Settings;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
pub enum Goal {
    Build,
    Test,
    Coverage,
    Run,
    /// As `Test`, but the patterns need not match a test.
    Watch,
    /// Builds, and looks the tests up without running any.
    Export,
}

pub struct Session<'a> {
    pub goal: Goal,
    pub patterns: &'a [String],
    pub options: &'a Options,
    pub settings: &'a Settings,
    pub caches: Caches<'a>,
    pub watcher: Option<&'a dyn Watcher>,
}

/// Lets `forge watch` follow a build while [`Session::run`] is still going.
pub trait Watcher {
    /// Gets the world of each attempt at the build, which knows the files that the build depends on.
    fn take_world(&self, world: Arc<World>);

    /// The report is complete. All that is left to do is to save what makes the next build quicker.
    fn show_result(&self, report: &mut Report);
}

/// What a build gives beside its events and `forge-out`.
#[derive(Default)]
pub struct Product {
    pub program: Option<Program>,
    /// The folder of the program's toolchain, if that is pinned.
    pub toolchain_folder: Option<PathBuf>,
    pub coverage: Coverage,
}

impl<'a> Session<'a> {
    pub fn new(
        goal: Goal,
        patterns: &'a [String],
        options: &'a Options,
        settings: &'a Settings,
    ) -> Result<Self, Problem> {
        Ok(Self { goal, patterns, options, settings, caches: Caches::new(settings, &options.common)?, watcher: None })
    }

    pub fn run(&self, report: &mut Report) -> Result<Product, Problem> {
        let Settings { root, outputs, .. } = self.settings;
        if *outputs != root.join(OUTPUT_FOLDER) {
            report.take(Event::Note(format!("the checkout cannot be written, so the outputs are in {outputs}")));
        }
        self.caches.with_store(report, |store, report| {
            let mut product = self.build_once(store, report)?;
            if let Some(root) = product.program.as_ref().and_then(|program| program.toolchain.root) {
                product.toolchain_folder = Some(store.root_folder(root)?);
                store.hold_roots_for_good()?;
            }
            Ok(product)
        })
    }

    pub fn request(&self) -> Result<Request, Problem> {
        let mut tests = test_options(&self.options.tests, self.settings, self.goal == Goal::Coverage);
        if let Some(path) = &self.options.tests.timings {
            for part in Summary::read(path)?.test_targets {
                tests.timings.add(&part.target, &part.cases);
            }
        }
        // With a filter, a `ctest` builds only as its tests run.
        if self.goal == Goal::Build {
            tests.filter = None;
        }
        Ok(Request {
            tags: self.options.tags.clone().unwrap_or_default(),
            tests,
            ..request(self.settings, &self.options.common, self.patterns)?
        })
    }

    fn runs_tests(&self) -> bool {
        matches!(self.goal, Goal::Test | Goal::Coverage | Goal::Run | Goal::Watch)
    }

    fn policy(&self) -> Policy {
        let flags = &self.options.tests;
        let tests = match self.goal {
            Goal::Export => TestPolicy::RunNever,
            _ if flags.no_cache_tests || flags.runs_per_test.get() > 1 => TestPolicy::RunAlways,
            _ if flags.audit_selection => TestPolicy::Audit,
            _ => TestPolicy::RunOnMiss,
        };
        let builds = if self.options.no_build { BuildPolicy::Fail } else { BuildPolicy::Run };
        Policy { builds, tests, rerun: self.options.rerun.clone() }
    }

    /// A driver that does as the command line says.
    pub fn driver<'b>(&'b self, world: &'b Arc<World>) -> Driver<'b> {
        let mut driver = Driver::new(world, self.settings, self.policy());
        driver.farm = self.caches.farm.as_deref();
        driver.watches_memory = self.options.reports.memory_svg.is_some();
        driver.limits.keep_going = self.options.keep_going;
        if let Some(jobs) = self.options.jobs {
            driver.limits.cores = jobs.get();
        }
        driver
    }

    /// Brings some nodes up to date, with no snapshot, no tests and no history. Says whether all are done.
    pub fn build_nodes(
        &self,
        graph: &mut Graph,
        world: &Arc<World>,
        roots: &[NodeId],
        report: &mut Report,
    ) -> Result<bool, Problem> {
        self.driver(world).run(graph, roots, &mut |event| report.take(event))?;
        Ok(roots.iter().all(|root| graph.is_done(*root)))
    }

    fn no_test_matches(&self) -> Problem {
        let with_tags = if self.options.tags.is_some() { " with those tags" } else { "" };
        Problem::new(Blame::NoTests, format!("no test matches {}{with_tags}", self.patterns.join(" ")))
            .hint("`forge build` builds targets that are not tests")
    }
}
