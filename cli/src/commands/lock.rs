//! `forge lock`.

use forge_engine::{Problem, World};

use crate::arguments::Common;
use crate::report::Report;
use crate::session::{open_store, request};
use crate::settings::Settings;

pub fn lock(common: &Common, settings: &Settings) -> u8 {
    let mut report = Report::new(Some(&settings.root));
    let outcome = pin_everything(common, settings, &mut report);
    report.close(None, outcome)
}

fn pin_everything(common: &Common, settings: &Settings, report: &mut Report) -> Result<(), Problem> {
    let world = World::new(open_store(settings, common)?, settings.workspace(), None);
    forge_rules::lock(&world, &request(settings, common, &[], false)?, &mut |event| report.take(event))
}
