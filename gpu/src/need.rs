//! What the `gpu` attribute of a target asks for, and which cards match it.

use std::fmt;

use super::card::{Access, Card, Vendor};
use crate::{Fault, Result};

const MOST_CARDS: f64 = 1024.0;

/// An action's requirement for GPUs: which kinds of card it accepts, and how many it takes.
pub struct Need {
    /// The kinds of card that are accepted. Any one of them will do.
    specs: Vec<CardSpec>,
    /// A share of one card, or a number of whole ones.
    amount: f64,
}

/// One kind of card: AMD's target ID, such as `gfx90a:xnack+`, NVIDIA's `sm_90`, or `any`.
struct CardSpec {
    text: String,
    /// `None` for `any`.
    architecture: Option<String>,
    /// The features that must be on, or off.
    features: Vec<(String, bool)>,
}

impl CardSpec {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(':');
        let name = parts.next()?;
        let feature = |part: &str| {
            let (feature, sign) = part.split_at_checked(part.len().checked_sub(1)?)?;
            let is_known = name.starts_with("gfx") && matches!((feature, sign), ("xnack" | "sramecc", "+" | "-"));
            if is_known { Some((feature.to_owned(), sign == "+")) } else { None }
        };
        let is_number =
            |digits: &str, radix| digits.len() >= 2 && digits.chars().all(|c| c.is_digit(radix) && !c.is_uppercase());
        // `sm_90a` is code that runs on an `sm_90` and nothing later.
        let nvidia = name.strip_suffix(['a', 'f']).unwrap_or(name);
        let architecture = match (name.strip_prefix("gfx"), nvidia.strip_prefix("sm_")) {
            (Some(digits), _) if is_number(digits, 16) => Some(name.to_owned()),
            (_, Some(digits)) if is_number(digits, 10) => Some(nvidia.to_owned()),
            _ if name == "any" => None,
            _ => return None,
        };
        Some(Self { text: text.to_owned(), architecture, features: parts.map(feature).collect::<Option<_>>()? })
    }

    fn is_met_by(&self, card: &Card) -> bool {
        let has = |(name, on): &(String, bool)| match card.features.get(name.as_str()) {
            // A card that lacks the feature has it off.
            None => !on,
            Some(None) => true,
            Some(Some(fixed)) => fixed == on,
        };
        self.architecture.as_ref().is_none_or(|architecture| *architecture == card.architecture)
            && self.features.iter().all(has)
    }

    /// Whether this asks for `feature` on or off. `None` if it does not say.
    fn chooses(&self, feature: &str) -> Option<bool> {
        self.features.iter().find(|(name, _)| name == feature).map(|(_, on)| *on)
    }
}

impl Need {
    /// Parses the `gpu` attribute. With no `specs`, any card will do.
    pub fn new(specs: &[&str], amount: f64) -> Result<Self> {
        if !(amount > 0.0 && amount <= MOST_CARDS && (amount < 1.0 || amount.fract() == 0.0)) {
            return Err(Fault::Request.error(
                format!("{amount} is no amount of `gpu`"),
                "it is a share of one card, such as 0.25, or a number of whole cards",
            ));
        }
        let wrong = |text| {
            Fault::Request.error(
                format!("`{text}` names no GPU"),
                "write \"any\", \"gfx942\", \"gfx90a:xnack+\" or \"sm_90\", or a list of them",
            )
        };
        let specs = if specs.is_empty() { &["any"] } else { specs };
        Ok(Self {
            specs: specs.iter().map(|text| CardSpec::parse(text).ok_or_else(|| wrong(text))).collect::<Result<_>>()?,
            amount,
        })
    }

    /// Fails if a target that sets `HSA_XNACK` to `value` asks for a card with the opposite.
    pub fn check_xnack_variable(&self, value: &str) -> Result<()> {
        match self.specs.iter().find(|spec| spec.chooses("xnack").is_some_and(|is_on| is_on != (value == "1"))) {
            Some(spec) => Err(Fault::Request.error(
                format!("its HSA_XNACK contradicts `{}` in `gpu`", spec.text),
                "remove the variable: forge sets it as `gpu` says",
            )),
            None => Ok(()),
        }
    }

    /// The arguments from which [`Self::new`] makes this need again.
    pub fn parts(&self) -> (Vec<&str>, f64) {
        (self.specs.iter().map(|spec| spec.text.as_str()).collect(), self.amount)
    }

    /// How many cards are needed.
    pub(super) fn count(&self) -> usize {
        self.amount.ceil() as usize
    }

    /// How much of each card is needed, up to 1.
    pub(super) fn share(&self) -> f64 {
        self.amount.min(1.0)
    }

    fn spec_for(&self, card: &Card) -> Option<&CardSpec> {
        self.specs.iter().find(|spec| spec.is_met_by(card))
    }

    /// The identity of a run on cards like `card`, with their number. `None` if the card does not match.
    pub(super) fn identity_on(&self, card: &Card) -> Option<String> {
        let spec = self.spec_for(card)?;
        Some(format!("{} × {}", self.count(), card.identity(|feature| spec.chooses(feature))))
    }

    /// Whether a run with this `identity` meets the need. It works from the text alone, since the card may be in
    /// another machine.
    pub fn is_met_by(&self, identity: &str) -> bool {
        let Some(card) = identity.strip_prefix(&format!("{} × ", self.count())) else { return false };
        let target_id = Vec::from_iter(card.split(',').next().unwrap_or_default().split(':'));
        let has = |(name, on): &(String, bool)| target_id.contains(&&*format!("{name}{}", if *on { '+' } else { '-' }));
        let is_met = |spec: &CardSpec| {
            spec.architecture.as_ref().is_none_or(|it| it == target_id[0]) && spec.features.iter().all(has)
        };
        self.specs.iter().any(is_met)
    }

    /// What a sandbox needs in order to use `cards`, which must be identical and at least one.
    pub(super) fn access_to(&self, cards: &[&Card]) -> Access {
        let mut access = cards[0].access.clone();
        let mut uuids = Vec::new();
        for card in cards {
            access.files.extend(card.access.files.clone());
            access.devices.extend(card.access.devices.clone());
            if let Vendor::Nvidia { uuid, .. } = &card.vendor {
                uuids.push(uuid.as_str());
            }
        }
        // ROCm needs no such list: it passes over a card whose device file is missing.
        if !uuids.is_empty() {
            access.variables.insert("CUDA_VISIBLE_DEVICES", uuids.join(","));
        }
        // The kernel's default may be on where the identity says off, and it always lets a process turn xnack off.
        let off = cards[0].features.get("xnack").copied().flatten().filter(|on| !on);
        let xnack = self.spec_for(cards[0]).and_then(|spec| spec.chooses("xnack")).or(off);
        if let Some(is_on) = xnack {
            access.variables.insert("HSA_XNACK", u8::from(is_on).to_string());
        }
        access
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = self.specs.iter().map(|spec| spec.text.as_str()).collect::<Vec<_>>().join(" or ") + " ";
        if self.specs.iter().any(|spec| spec.architecture.is_none()) {
            kinds.clear();
        }
        match self.count() {
            1 => write!(f, "a{} {kinds}GPU", if kinds.starts_with("sm") { "n" } else { "" }),
            count => write!(f, "{count} identical {kinds}GPUs"),
        }
    }
}
