//! The machine's GPUs: which there are, who holds them, and whether they are well.

mod amd;
mod card;
mod health;
mod lease;
mod need;
mod nvidia;

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use serde::Deserialize;

pub use self::card::Access;
use self::card::Card;
use self::health::Health;
use self::lease::Ledger;
pub use self::need::Need;
use crate::{Fault, Result};

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct GpuSettings {
    /// Where `/sys`, `/dev`, `/proc` and the driver's libraries are, if not at `/`.
    pub root: Option<PathBuf>,
    /// A folder that every forge process with these cards shares.
    pub leases: Option<PathBuf>,
    /// A command that fails if the card is sick.
    probe: Vec<String>,
}

/// Nothing is looked at until an action needs a card.
pub struct Gpus {
    root: PathBuf,
    ledger: Ledger,
    probe: Vec<String>,
    found: OnceLock<Found>,
}

#[derive(Default)]
struct Found {
    cards: Vec<(Card, Health)>,
    /// Why a card that is there cannot be used.
    unusable: Vec<String>,
}

/// One card, a share of one, or several alike. Dropping it gives them back.
pub struct Lease {
    gpus: Arc<Gpus>,
    cards: Vec<usize>,
    pub identity: String,
    pub access: Access,
    _locks: Vec<std::fs::File>,
}

impl Gpus {
    pub fn new(settings: &GpuSettings) -> Arc<Self> {
        let root = settings.root.clone().unwrap_or_else(|| "/".into());
        // Everyone may write there, and a reboot empties it.
        let ledger = Ledger(settings.leases.clone().unwrap_or_else(|| root.join("dev/shm/forge-gpus")));
        Arc::new(Self { root, ledger, probe: settings.probe.clone(), found: OnceLock::new() })
    }

    fn found(&self) -> &Found {
        self.found.get_or_init(|| {
            let mut found = Found::default();
            for card in amd::cards(&self.root).into_iter().chain(nvidia::cards(&self.root)) {
                match card {
                    Ok(card) => found.cards.push((card, Health::default())),
                    Err(why) => found.unusable.push(why),
                }
            }
            found
        })
    }

    /// Each card that can be used, or why one that is there cannot.
    pub fn survey(&self) -> Vec<Result<String, String>> {
        let Found { cards, unusable } = self.found();
        let checked = cards
            .iter()
            .map(|(card, health)| health.check(card, &self.ledger, &self.probe, false).map(|()| card.to_string()));
        checked.chain(unusable.iter().cloned().map(Err)).collect()
    }

    /// Each card that fits, by its position, with the identity that a run on it would have.
    fn fitting(&self, need: &Need) -> Vec<(usize, String)> {
        let cards = self.found().cards.iter().enumerate();
        let fitting: Vec<_> =
            cards.filter_map(|(position, (card, _))| Some((position, need.identity_on(card)?))).collect();
        with_enough_alike(fitting, need.count())
    }

    /// Of the cards that fit, sick or well: what one has passed, it has passed.
    pub fn identities(&self, need: &Need) -> Vec<String> {
        let mut identities: Vec<_> = self.fitting(need).into_iter().map(|(_, identity)| identity).collect();
        identities.sort();
        identities.dedup();
        identities
    }

    /// `None` if all are busy. The message of an error is the end of a sentence about who asks.
    pub fn try_lease(self: &Arc<Self>, need: &Need) -> Result<Option<Lease>> {
        let (Found { cards, unusable }, fitting) = (self.found(), self.fitting(need));
        if fitting.is_empty() {
            let others: Vec<_> =
                cards.iter().map(|(card, _)| card.to_string()).chain(unusable.iter().cloned()).collect();
            let what_it_has =
                if others.is_empty() { String::new() } else { format!("this machine has {}", others.join("; ")) };
            let lack = if need.count() == 1 { "none" } else { "too few" };
            return Err(Fault::Machine.error(format!("needs {need}, and this machine has {lack}"), what_it_has));
        }
        let sickness = |position: usize| cards[position].1.known_sickness(&cards[position].0, &self.ledger);
        let well = with_enough_alike(
            fitting.iter().filter(|(position, _)| sickness(*position).is_none()).cloned().collect(),
            need.count(),
        );
        if well.is_empty() {
            let reasons: Vec<_> = fitting.iter().filter_map(|(position, _)| sickness(*position)).collect();
            let hint = format!(
                "reset the card or reboot; to probe it again at once, remove its `.sick` file in {}",
                self.ledger.0.display()
            );
            return Err(
                Fault::Machine.error(format!("needs {need}, and no healthy one is left: {}", reasons.join("; ")), hint)
            );
        }
        let offers: Vec<_> =
            well.iter().map(|(position, identity)| (cards[*position].0.name.as_str(), identity.as_str())).collect();
        let taken = self.ledger.take(&offers, need.count(), need.share()).map_err(|error| {
            Fault::Machine.error(
                format!("cannot lease a GPU: {error}"),
                "set `leases` under `[gpu]` to a folder that all users can write",
            )
        })?;
        let Some(&(first, _)) = taken.first() else { return Ok(None) };
        let (positions, locks): (Vec<_>, _) = taken.into_iter().map(|(offer, lock)| (well[offer].0, lock)).unzip();
        let access = need.access_to(&positions.iter().map(|&position| &cards[position].0).collect::<Vec<_>>());
        Ok(Some(Lease { gpus: self.clone(), cards: positions, identity: well[first].1.clone(), access, _locks: locks }))
    }
}

fn with_enough_alike(cards: Vec<(usize, String)>, count: usize) -> Vec<(usize, String)> {
    let alike = |identity: &String| cards.iter().filter(|(_, other)| other == identity).count();
    cards.iter().filter(|(_, identity)| alike(identity) >= count).cloned().collect()
}

impl Lease {
    /// Probes each card that is new to this process, or every one `after_trouble`. A sick one is set aside.
    pub fn check_health(&self, after_trouble: bool) -> Result<(), String> {
        self.cards.iter().try_for_each(|&position| {
            let (card, health) = &self.gpus.found().cards[position];
            health.check(card, &self.gpus.ledger, &self.gpus.probe, after_trouble)
        })
    }
}
