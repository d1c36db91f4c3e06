//! This machine's GPUs: discovery, leases and health checks.
//!
//! | Module          | Job                                                                  |
//! |-----------------|----------------------------------------------------------------------|
//! | `amd`, `nvidia` | Find each vendor's cards                                             |
//! | `card`          | One card, and what a sandbox needs in order to use it                |
//! | `visible`       | Leaves out the cards that a scheduler has given to other jobs        |
//! | `need`          | What an action asks for, and which cards match that                  |
//! | `lease`         | File locks by which all forge processes of a machine share the cards |
//! | `health`        | Probes cards, and quarantines those that fail                        |
//!
//! A card's *identity* is a text with all that may change a result: its architecture, model, size and driver.

mod amd;
mod card;
mod error;
mod health;
mod lease;
mod need;
mod nvidia;
mod visible;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::Deserialize;

pub use self::card::Access;
use self::card::Card;
pub use self::error::{Error, Fault, Result};
use self::health::Health;
use self::lease::{Ledger, Offer};
pub use self::need::Need;
pub use self::nvidia::{COMPAT_FOLDER, is_newer_driver};

const ACCESS_HINT: &str = "if that is for want of permission, add this user to the group that owns the file, such as \
    `render` or `video`. No other user's forge is affected";

/// The `[gpu]` table of the settings.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GpuSettings {
    /// Where `/sys`, `/dev`, `/proc` and the driver's libraries are, if not at `/`.
    pub root: Option<PathBuf>,
    /// The folder for lease files, which every forge process that uses these cards must share.
    pub leases: Option<PathBuf>,
    /// The user's own health check: a command that fails if the card is unhealthy.
    probe: Vec<String>,
}

/// The GPUs of this machine. They are not looked for until an action needs one.
pub struct Gpus {
    root: PathBuf,
    ledger: Ledger,
    probe: Vec<String>,
    discovered: OnceLock<Discovered>,
}

/// The result of looking for cards.
#[derive(Default)]
struct Discovered {
    cards: Vec<(Card, Health)>,
    /// For each card that is present but cannot be used, the reason.
    unusable: Vec<String>,
    /// A description of each card that the caller's variables leave out.
    of_other_jobs: Vec<String>,
}

/// The right to use one card, a share of one, or several identical ones. Dropping it gives them back.
pub struct Lease {
    gpus: Arc<Gpus>,
    /// Positions in [`Discovered::cards`].
    cards: Vec<usize>,
    /// The number and the identity of the cards, as in [`Gpus::identities`].
    pub identity: String,
    pub access: Access,
    _locks: Vec<std::fs::File>,
}

/// A card that matches a [`Need`].
#[derive(Clone)]
struct Candidate {
    /// Its position in [`Discovered::cards`].
    position: usize,
    /// The identity that a run on this card would have.
    identity: String,
}

impl Gpus {
    pub fn new(settings: &GpuSettings) -> Arc<Self> {
        let root = settings.root.clone().unwrap_or_else(|| "/".into());
        // The default is in /dev/shm, since every user may write there and a reboot empties it.
        let ledger = Ledger(settings.leases.clone().unwrap_or_else(|| root.join("dev/shm/forge-gpus")));
        Arc::new(Self { root, ledger, probe: settings.probe.clone(), discovered: OnceLock::new() })
    }

    fn discovered(&self) -> &Discovered {
        self.discovered.get_or_init(|| {
            let mut discovered = Discovered::default();
            for found in [amd::cards(&self.root), nvidia::cards(&self.root)] {
                let mut cards = Vec::new();
                for card in found {
                    match card {
                        Ok(card) => cards.push(card),
                        Err(why) => discovered.unusable.push(why),
                    }
                }
                discovered.of_other_jobs.extend(visible::keep_the_callers(&mut cards));
                discovered.cards.extend(cards.into_iter().map(|card| (card, Health::default())));
            }
            discovered
        })
    }

    /// Probes every card. Gives a description of each one that can be used, and for each other one the reason.
    pub fn survey(&self) -> Vec<Result<String, String>> {
        let Discovered { cards, unusable, .. } = self.discovered();
        let checked = cards
            .iter()
            .map(|(card, health)| health.check(card, &self.ledger, &self.probe, false).map(|()| card.to_string()));
        checked.chain(unusable.iter().cloned().map(Err)).collect()
    }

    /// The cards that match `need`, of each identity that the machine has enough of.
    fn candidates(&self, need: &Need) -> Vec<Candidate> {
        let mut candidates = Vec::new();
        for (position, (card, _)) in self.discovered().cards.iter().enumerate() {
            if let Some(identity) = need.identity_on(card) {
                candidates.push(Candidate { position, identity });
            }
        }
        with_enough_identical(&candidates, need.count())
    }

    /// Each identity that a run with this `need` could have here. Unhealthy cards count too, since a test that has
    /// passed on a card stays passed.
    pub fn identities(&self, need: &Need) -> Vec<String> {
        let mut identities: Vec<_> = self.candidates(need).into_iter().map(|candidate| candidate.identity).collect();
        identities.sort();
        identities.dedup();
        identities
    }

    /// Leases cards for `need`, or returns `None` if all that match are busy. The message of an error is the end of a
    /// sentence that starts with the name of the target.
    pub fn try_lease(self: &Arc<Self>, need: &Need) -> Result<Option<Lease>> {
        let cards = &self.discovered().cards;
        let healthy = self.healthy_candidates(need)?;
        let offers: Vec<_> = healthy
            .iter()
            .map(|candidate| Offer { name: &cards[candidate.position].0.name, identity: &candidate.identity })
            .collect();
        let taken = self.ledger.take(&offers, need.count(), need.share()).map_err(|error| {
            Fault::Machine.error(
                format!("cannot lease a GPU: {error}"),
                "set `leases` under `[gpu]` to a folder that all users can write",
            )
        })?;
        let Some(&(first, _)) = taken.first() else { return Ok(None) };
        let mut positions = Vec::new();
        let mut locks = Vec::new();
        for (offer, lock) in taken {
            positions.push(healthy[offer].position);
            locks.push(lock);
        }
        let leased = Vec::from_iter(positions.iter().map(|&position| &cards[position].0));
        let access = Access { texts: amd::without_other_cards(&self.root, &leased), ..need.access_to(&leased) };
        let identity = healthy[first].identity.clone();
        Ok(Some(Lease { gpus: self.clone(), cards: positions, identity, access, _locks: locks }))
    }

    /// The candidates that are not in quarantine. Fails if too few are left to meet `need`.
    fn healthy_candidates(&self, need: &Need) -> Result<Vec<Candidate>> {
        let candidates = self.candidates(need);
        if candidates.is_empty() {
            return Err(self.no_match_error(need));
        }
        let failure_of = |candidate: &Candidate| {
            let (card, health) = &self.discovered().cards[candidate.position];
            health.known_failure(card, &self.ledger)
        };
        let healthy: Vec<_> = candidates.iter().filter(|candidate| failure_of(candidate).is_none()).cloned().collect();
        let healthy = with_enough_identical(&healthy, need.count());
        if healthy.is_empty() {
            let reasons: Vec<_> = candidates.iter().filter_map(failure_of).collect();
            let is_unreachable =
                |candidate: &Candidate| self.discovered().cards[candidate.position].1.is_out_of_reach();
            if candidates.iter().all(is_unreachable) {
                let message = format!("needs {need}, and cannot open one: {}", reasons.join("; "));
                return Err(Fault::Machine.error(message, ACCESS_HINT));
            }
            let message = format!("needs {need}, and no healthy one is left: {}", reasons.join("; "));
            let hint = format!(
                "reset the card or reboot; to probe it again at once, remove its `.sick` file in {}",
                self.ledger.0.display()
            );
            return Err(Fault::Machine.error(message, hint));
        }
        Ok(healthy)
    }

    /// The error for a need that no cards here match. Its hint lists the cards that there are.
    fn no_match_error(&self, need: &Need) -> Error {
        let Discovered { cards, unusable, of_other_jobs } = self.discovered();
        let mut others = Vec::from_iter(cards.iter().map(|(card, _)| card.to_string()));
        others.extend(unusable.iter().chain(of_other_jobs).cloned());
        let hint = if others.is_empty() { String::new() } else { format!("this machine has {}", others.join("; ")) };
        let lack = if need.count() == 1 { "none" } else { "too few" };
        Fault::Machine.error(format!("needs {need}, and this machine has {lack}"), hint)
    }
}

/// The candidates whose identity at least `count` of them have.
fn with_enough_identical(candidates: &[Candidate], count: usize) -> Vec<Candidate> {
    let count_of = |identity: &str| candidates.iter().filter(|other| other.identity == identity).count();
    candidates.iter().filter(|candidate| count_of(&candidate.identity) >= count).cloned().collect()
}

impl Lease {
    /// Probes each leased card that this process has not probed yet, or all of them `after_trouble`. After an error
    /// the action needs another lease.
    pub fn check_health(&self, after_trouble: bool) -> Result<(), String> {
        for &position in &self.cards {
            let (card, health) = &self.gpus.discovered().cards[position];
            health.check(card, &self.gpus.ledger, &self.gpus.probe, after_trouble)?;
        }
        Ok(())
    }
}
