//! `forge lock`.

use forge_engine::{Builds, Expansion, Limits, Policy, Problem, Results, World};
use forge_rules::LockPlan;

use crate::arguments::Common;
use crate::caches::Caches;
use crate::report::Report;
use crate::request::request;
use crate::session::bring_up_to_date;
use crate::settings::Settings;

pub fn lock(update: &[String], common: &Common, settings: &Settings) -> u8 {
    let mut report = Report::new(Some(&settings.root));
    let outcome = pin(update, common, settings, &mut report);
    report.close(None, outcome)
}

fn pin(update: &[String], common: &Common, settings: &Settings, report: &mut Report) -> Result<(), Problem> {
    Caches::new(settings, common)?.with_store(report, |store, report| {
        let world = &World::new(store.clone(), settings.workspace(), None);
        let mut plan = LockPlan::new(world, &request(settings, common, update)?)?;
        let context = Expansion { graph: &mut plan.graph, world, events: &mut |event| report.take(event) };
        let (results, policy) =
            (Results::new(store.clone(), None), Policy::without_tests(Builds::Run, settings.sandbox_choice()));
        bring_up_to_date(
            context,
            &plan.pins,
            &results,
            policy,
            None,
            &Limits::of_this_machine(store, settings.jobs, true),
        )?;
        plan.prune()
    })
}
