//! `forge lock`.

use forge_engine::{Expansion, Limits, LocalRunner, Problem, Results, World, schedule};
use forge_rules::LockPlan;
use forge_sandbox::FuseSandbox;

use crate::arguments::Common;
use crate::interrupt::INTERRUPTED;
use crate::report::Report;
use crate::session::{open_store, request, with_restarts};
use crate::settings::Settings;

pub fn lock(update: &[String], common: &Common, settings: &Settings) -> u8 {
    let mut report = Report::new(Some(&settings.root));
    let outcome = with_restarts(&mut report, |report, is_restart| pin(update, common, settings, report, is_restart));
    report.close(None, outcome)
}

fn pin(
    update: &[String],
    common: &Common,
    settings: &Settings,
    report: &mut Report,
    is_restart: bool,
) -> Result<(), Problem> {
    let world = &World::new(open_store(settings, common, is_restart)?, settings.workspace(), None);
    let mut plan = LockPlan::new(world, &request(settings, common, update)?)?;
    let runner = LocalRunner { world, results: &Results::new(world.store.clone(), None), sandbox: &FuseSandbox };
    let context = Expansion { graph: &mut plan.graph, world, events: &mut |event| report.take(event) };
    schedule(context, &plan.pins, &runner, &Limits::of_this_machine(settings.jobs, true), &INTERRUPTED)?;
    plan.prune()
}
