//! Looks for an action's result: in the nearest tier of the cache first, and on each device that would do.

use forge_cache::{Key, Tier};
use forge_sandbox::Error;

use super::keys::{Recipe, device_list_of, processor_list_of, recipe_on_device};
use super::{ActionCache, Failures, Hit};
use crate::model::{Action, DeviceRequest};
use crate::view::{ActionView, Processor};

/// One lookup.
pub(crate) struct Search<'a> {
    pub cache: &'a ActionCache,
    pub action: &'a Action,
    pub view: &'a ActionView,
    /// Nearest first.
    pub tiers: &'a [Tier<'a>],
    /// Whether a miss would run on a farm, so that this machine's own devices do not matter.
    pub runs_remotely: bool,
}

impl Search<'_> {
    pub fn find(&self, recipe: Key) -> Result<Option<Hit>, Error> {
        let hit = match &self.action.resources.device {
            Some(device) => {
                // No file that a snapshot checks would show that the device or its driver has changed.
                self.view.world.forbid_replay();
                self.on_devices(&recipe, &**device)?
            }
            None => self.among(|_| Ok(vec![recipe]))?,
        };
        if let Some(hit) = &hit
            && let Some(failures) = Failures::of(self.action, self.view, self.cache)
            && failures.contradict(&hit.result.cases)?
        {
            return Ok(None);
        }
        Ok(hit)
    }

    /// Finds a result that holds for another machine's processor, and in every other way for this view.
    pub fn find_for_another_processor(&self) -> Result<Option<Hit>, Error> {
        let list = processor_list_of(self.action, self.view)?;
        let mut hit = None;
        for &tier in self.tiers {
            for processor in self.view.world.store.list::<Processor>(tier, &list)? {
                if hit.is_none() {
                    *self.view.other_processor.lock() = Some(processor);
                    hit = self.find(Recipe::of(self.action, self.view)?.key())?;
                }
            }
        }
        *self.view.other_processor.lock() = None;
        Ok(hit)
    }

    /// `recipes` gives the recipe keys to try in a tier.
    fn among(&self, recipes: impl Fn(Tier<'_>) -> Result<Vec<Key>, Error>) -> Result<Option<Hit>, Error> {
        // The timeout is in no key, so that raising it reruns nothing. Lowering it must not keep a slow success.
        let limit = self.action.timeout.map_or(f64::INFINITY, |limit| limit.as_secs_f64());
        for &tier in self.tiers {
            for recipe in recipes(tier)? {
                if let Some(hit) = self.cache.find(tier, &recipe, self.view)?
                    && hit.result.seconds <= limit
                {
                    return Ok(Some(hit));
                }
            }
        }
        Ok(None)
    }

    /// A machine that has the device takes only results from its own model. One that has none, or that would send the
    /// action to a farm, takes a result from any device that would do.
    fn on_devices(&self, recipe: &Key, device: &dyn DeviceRequest) -> Result<Option<Hit>, Error> {
        let recipes_on =
            |identities: &[String]| Vec::from_iter(identities.iter().map(|it| recipe_on_device(recipe, it)));
        let own = if self.runs_remotely { Vec::new() } else { device.identities() };
        if !own.is_empty() {
            return self.among(|_| Ok(recipes_on(&own)));
        }
        let from_elsewhere = self.among(|tier| {
            let mut others: Vec<String> = self.view.world.store.list(tier, &device_list_of(recipe))?;
            others.retain(|identity| device.accepts(identity));
            Ok(recipes_on(&others))
        })?;
        if from_elsewhere.is_some() || self.runs_remotely {
            return Ok(from_elsewhere);
        }
        let fallback = device.fallback_identity();
        self.among(|_| Ok(recipes_on(fallback.as_slice())))
    }
}
