//! Looks for an action's result: nearest cache first, and on each device that would serve.

use std::sync::Arc;

use forge_cache::{Key, Reach};
use forge_sandbox::{Ask, Error, ViewPath};

use crate::failures::Failures;
use crate::keys::{Chunk, Recipe, devices_of, on_device};
use crate::results::Hit;
use crate::runner::{Lookup, Place, Runner, Success};
use crate::{Action, ActionView, CachingRunner, DeviceRequest, Show, Tests, Trace};

impl CachingRunner<'_> {
    pub(crate) fn must_run_again(&self, action: &Action) -> bool {
        let gives_verdicts = || action.judge.as_ref().is_some_and(|judge| judge.test_identity().is_some());
        (self.policy.tests == Tests::RunAlways && gives_verdicts())
            || self.policy.rerun.as_ref().is_some_and(|part| action.info.matches(part))
    }

    pub(crate) fn look_up_in(
        &self,
        action: &Action,
        view: &ActionView,
        reaches: &[Reach<'_>],
    ) -> Result<Lookup, Error> {
        let recipe = Recipe::of(action, view)?.key();
        if view.toolchain.root.is_none() && action.cacheable && action.shareable {
            self.world.note_host_toolchain();
        }
        if !action.cacheable || self.must_run_again(action) || self.chosen.is_some_and(|it| it.wants_a_shell(action)) {
            self.world.forbid_replay();
            return Ok(Lookup::Miss { recipe });
        }
        let search = Search { runner: self, action, view, reaches };
        let hit = match &action.resources.device {
            Some(device) => {
                // No file that a snapshot checks would show another card or driver.
                self.world.forbid_replay();
                search.on_devices(&recipe, &**device)?
            }
            None => search.among(|_| Ok(vec![recipe]))?,
        };
        let Some(hit) = hit else { return Ok(Lookup::Miss { recipe }) };
        if let Some(failures) = Failures::of(action, view, self.results)
            && failures.contradict(&hit.outcome.details.cases)?
        {
            return Ok(Lookup::Miss { recipe });
        }
        let farm = self.farm.filter(|_| !action.likely_reads.is_empty());
        let footprint = (!action.regenerated.is_empty() || farm.is_some()).then(|| self.results.footprint_of(&hit));
        let footprint = footprint.transpose()?.unwrap_or_default();
        farm.iter().for_each(|farm| farm.note_reads(footprint.iter().flat_map(|chunk| &chunk.questions), view));
        let regenerated = regenerated_reads(action, &footprint);
        let outcome = hit.outcome;
        if !outcome.details.needs.is_empty() {
            return Ok(Lookup::Needs { recipe, paths: outcome.details.needs.clone() });
        }
        let shown = outcome.details.output.filter(|_| action.show == Show::Always);
        let shown = shown.map(|output| self.world.store.read_blob(&output)).transpose()?.unwrap_or_default().into();
        let trace =
            Trace { account: outcome.details.account, seconds_saved: outcome.details.seconds, ..Trace::of(action) };
        let (exhibits, memory) = Default::default();
        Ok(Lookup::Hit(Success { outcome, seconds: None, shown, regenerated, exhibits, memory, trace: trace.into() }))
    }
}

struct Search<'a> {
    runner: &'a CachingRunner<'a>,
    action: &'a Action,
    view: &'a ActionView,
    reaches: &'a [Reach<'a>],
}

impl Search<'_> {
    fn among(&self, recipes: impl Fn(Reach<'_>) -> Result<Vec<Key>, Error>) -> Result<Option<Hit>, Error> {
        // The timeout is in no key, so that raising it reruns nothing. Lowering it must not keep a slow success.
        let limit = self.action.timeout.map_or(f64::INFINITY, |limit| limit.as_secs_f64());
        for &reach in self.reaches {
            for recipe in recipes(reach)? {
                let hit = self.runner.results.find(reach, &recipe, self.view)?;
                if let Some(hit) = hit.filter(|hit| hit.outcome.details.seconds <= limit) {
                    return Ok(Some(hit));
                }
            }
        }
        Ok(None)
    }

    /// A machine that has the device tests its own. One that has none, or a farm, takes the word of one that has.
    fn on_devices(&self, recipe: &Key, device: &dyn DeviceRequest) -> Result<Option<Hit>, Error> {
        let recipes = |identities: &[String]| Vec::from_iter(identities.iter().map(|it| on_device(recipe, it)));
        let goes_to_the_farm = matches!(self.runner.place(self.action), Place::Farm);
        let own = if goes_to_the_farm { Vec::new() } else { device.identities() };
        if !own.is_empty() {
            return self.among(|_| Ok(recipes(&own)));
        }
        let elsewhere = self.among(|reach| {
            let mut others: Vec<String> = self.runner.world.store.list(reach, &devices_of(recipe))?;
            others.retain(|identity| device.is_served_by(identity));
            Ok(recipes(&others))
        })?;
        let stand_in = device.stand_in().filter(|_| !goes_to_the_farm);
        elsewhere.map_or_else(|| self.among(|_| Ok(recipes(stand_in.as_slice()))), |hit| Ok(Some(hit)))
    }
}

pub(crate) fn regenerated_reads(action: &Action, footprint: &[Arc<Chunk>]) -> Vec<ViewPath> {
    let read = footprint.iter().flat_map(|chunk| &chunk.questions).filter(|question| question.ask == Ask::Content);
    read.map(|question| &question.path).filter(|path| action.regenerated.contains(path)).cloned().collect()
}
