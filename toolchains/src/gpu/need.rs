//! What the `gpu` attribute asks for.

use std::fmt;

use super::card::{Access, Card, Vendor};
use crate::{Fault, Result};

const MOST_CARDS: f64 = 1024.0;

pub struct Need {
    /// Any one will do.
    wishes: Vec<Wish>,
    /// A share of one card, or a number of whole ones.
    amount: f64,
}

/// AMD's target ID, such as `gfx90a:xnack+`, NVIDIA's `sm_90`, or `any`.
struct Wish {
    text: String,
    architecture: Option<String>,
    features: Vec<(String, bool)>,
}

impl Wish {
    fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(':');
        let name = parts.next()?;
        let feature = |part: &str| {
            let (feature, sign) = part.split_at_checked(part.len().checked_sub(1)?)?;
            let is_known = name.starts_with("gfx") && matches!((feature, sign), ("xnack" | "sramecc", "+" | "-"));
            is_known.then(|| (feature.to_owned(), sign == "+"))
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
        let has = |(name, on): &(String, bool)| {
            card.features.get(name.as_str()).map_or(!on, |fixed| fixed.is_none_or(|fixed| fixed == *on))
        };
        self.architecture.as_ref().is_none_or(|architecture| *architecture == card.architecture)
            && self.features.iter().all(has)
    }

    fn chooses(&self, feature: &str) -> Option<bool> {
        self.features.iter().find(|(name, _)| name == feature).map(|(_, on)| *on)
    }
}

impl Need {
    pub fn new(wishes: &[&str], amount: f64) -> Result<Self> {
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
        let wishes = if wishes.is_empty() { &["any"] } else { wishes };
        Ok(Self {
            wishes: wishes.iter().map(|text| Wish::parse(text).ok_or_else(|| wrong(text))).collect::<Result<_>>()?,
            amount,
        })
    }

    /// What [`Self::new`] was given.
    pub fn parts(&self) -> (Vec<&str>, f64) {
        (self.wishes.iter().map(|wish| wish.text.as_str()).collect(), self.amount)
    }

    pub(super) fn count(&self) -> usize {
        self.amount.ceil() as usize
    }

    /// Of each card.
    pub(super) fn share(&self) -> f64 {
        self.amount.min(1.0)
    }

    fn wish_for(&self, card: &Card) -> Option<&Wish> {
        self.wishes.iter().find(|wish| wish.is_met_by(card))
    }

    pub(super) fn identity_on(&self, card: &Card) -> Option<String> {
        let wish = self.wish_for(card)?;
        Some(format!("{} × {}", self.count(), card.identity(|feature| wish.chooses(feature))))
    }

    /// Whether [`Self::identity_on`] may have said this of a card that is not here.
    pub fn is_met_by(&self, identity: &str) -> bool {
        let Some(card) = identity.strip_prefix(&format!("{} × ", self.count())) else { return false };
        let target_id = Vec::from_iter(card.split(',').next().unwrap_or_default().split(':'));
        let has = |(name, on): &(String, bool)| target_id.contains(&&*format!("{name}{}", if *on { '+' } else { '-' }));
        let is_met = |wish: &Wish| {
            wish.architecture.as_ref().is_none_or(|it| it == target_id[0]) && wish.features.iter().all(has)
        };
        self.wishes.iter().any(is_met)
    }

    /// The cards are alike.
    pub(super) fn access_to(&self, cards: &[&Card]) -> Access {
        let (mut access, mut uuids) = (cards[0].access.clone(), Vec::new());
        for card in cards {
            access.files.extend(card.access.files.clone());
            if let Vendor::Nvidia { uuid, .. } = &card.vendor {
                uuids.push(uuid.as_str());
            }
        }
        // ROCm needs no such list: it passes over a card whose device file is missing.
        access.variables.extend((!uuids.is_empty()).then(|| ("CUDA_VISIBLE_DEVICES", uuids.join(","))));
        // The kernel's default may be on where the identity says off, and it always lets a process turn xnack off.
        let off = cards[0].features.get("xnack").copied().flatten().filter(|on| !on);
        let xnack = self.wish_for(cards[0]).and_then(|wish| wish.chooses("xnack")).or(off);
        access.variables.extend(xnack.map(|on| ("HSA_XNACK", u8::from(on).to_string())));
        access
    }
}

impl fmt::Display for Need {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut kinds = self.wishes.iter().map(|wish| wish.text.as_str()).collect::<Vec<_>>().join(" or ") + " ";
        if self.wishes.iter().any(|wish| wish.architecture.is_none()) {
            kinds.clear();
        }
        match self.count() {
            1 => write!(f, "a{} {kinds}GPU", if kinds.starts_with("sm") { "n" } else { "" }),
            count => write!(f, "{count} identical {kinds}GPUs"),
        }
    }
}
