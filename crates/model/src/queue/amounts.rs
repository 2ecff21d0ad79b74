//! Weights, caps, guarantees and thresholds.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use crate::name::require;
use crate::quantity::Decimal;
use crate::{Invalid, Resource, format_amount, parse_amount};

/// A queue's weight among its siblings, in millionths.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(transparent)]
pub struct Weight(pub u64);

impl Weight {
    pub const ONE: Self = Self(1_000_000);
    pub const MAX: Self = Self(1_000_000 * Self::ONE.0);

    pub fn as_f64(self) -> f64 {
        self.0 as f64 / Self::ONE.0 as f64
    }
}

impl FromStr for Weight {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (number, unit) =
            Decimal::parse(text.trim()).map_err(|error| Invalid(format!("weight: {error}")))?;
        require!(unit.is_empty(), "weight: {text:?} is not a number");
        let weight = number.times(Self::ONE.0.into()).map(|(millionths, _)| Self(millionths));
        weight
            .filter(|weight| *weight <= Self::MAX)
            .ok_or_else(|| Invalid(format!("weight: {text} is over the limit of {}", Self::MAX)))
    }
}

impl fmt::Display for Weight {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_f64().fmt(f)
    }
}

impl Serialize for Weight {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            self.as_f64().serialize(serializer)
        } else {
            self.0.serialize(serializer)
        }
    }
}

/// A cap or a guarantee on one resource.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Bound {
    Amount(u64),
    /// A fraction of the pool, in millionths.
    Part(u32),
}

impl Bound {
    const WHOLE: u32 = 1_000_000;

    /// Reads an amount, or a percentage of the pool.
    pub fn parse(resource: &Resource, text: &str) -> Result<Self, Invalid> {
        let Some(percent) = text.trim().strip_suffix('%') else {
            return parse_amount(resource, text).map(Self::Amount);
        };
        let (number, unit) = Decimal::parse(percent.trim())?;
        match number.times((Self::WHOLE / 100).into()) {
            Some((part, _)) if unit.is_empty() && part <= Self::WHOLE.into() => Ok(Self::Part(part as u32)),
            _ => Err(Invalid(format!("{resource}: {text:?} is not a percentage from 0 to 100"))),
        }
    }

    /// The amount, in a pool that has `total` of the resource.
    pub fn of(self, total: u64) -> u64 {
        match self {
            Self::Amount(amount) => amount,
            Self::Part(part) => {
                (u128::from(total) * u128::from(part.min(Self::WHOLE)) / u128::from(Self::WHOLE)) as u64
            }
        }
    }

    pub fn format(self, resource: &Resource) -> String {
        match self {
            Self::Amount(amount) => format_amount(resource, amount),
            Self::Part(part) => format!("{}%", f64::from(part) / f64::from(Self::WHOLE / 100)),
        }
    }
}

/// Only the resources in the map are bounded, so a bound of zero differs from no entry.
pub type Bounds = BTreeMap<Resource, Bound>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PoolBounds {
    pub guaranteed: Bounds,
    pub max: Bounds,
}

/// A fraction of a fair share, from 0 to 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Threshold(pub Weight);

impl Threshold {
    /// The smallest usage that is not under this fraction of `share`.
    pub fn of(self, share: u64) -> u64 {
        (u128::from(share) * u128::from(self.0.min(Weight::ONE).0)).div_ceil(Weight::ONE.0.into()) as u64
    }
}

impl FromStr for Threshold {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let part = match text.trim().strip_suffix('%') {
            Some(percent) => percent.parse().map(|Weight(hundredths)| Weight(hundredths / 100)),
            None => text.parse(),
        };
        let part = part.ok().filter(|part| *part <= Weight::ONE).map(Self);
        part.ok_or_else(|| Invalid(format!("the threshold {text:?} is not a part of the share, from 0 to 1")))
    }
}
