//! `forge lock`.

use forge_engine::{BuildPolicy, Policy, Problem, World};
use forge_rules::LockPlan;

use crate::arguments::Common;
use crate::caches::Caches;
use crate::driver::Driver;
use crate::report::Report;
use crate::request::request;
use crate::settings::Settings;

pub fn lock(update: &[String], common: &Common, settings: &Settings) -> u8 {
    let mut report = Report::new(Some(&settings.root));
    let outcome = pin(update, common, settings, &mut report);
    report.close(None, outcome)
}

fn pin(update: &[String], common: &Common, settings: &Settings, report: &mut Report) -> Result<(), Problem> {
    Caches::new(settings, common)?.with_store(report, |store, report| {
        let world = &World::new(store.clone(), settings.workspace());
        let mut plan = LockPlan::new(world, &request(settings, common, update)?)?;
        let mut driver = Driver::new(world, settings, Policy::without_tests(BuildPolicy::Run));
        driver.limits.keep_going = true;
        driver.run(&mut plan.graph, &plan.pins, &mut |event| report.take(event))?;
        plan.prune()
    })
}
