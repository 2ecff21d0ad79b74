//! Converts Kubernetes quantities and resource names to Allot's.

use std::collections::BTreeMap;

use allot_model::{Resource, Resources};
use k8s_openapi::apimachinery::pkg::api::resource::Quantity;

pub type ResourceList = BTreeMap<String, Quantity>;

/// Returns the quantity times `scale`, rounded up as Kubernetes rounds. The API server has validated the
/// syntax, so a quantity that cannot be parsed is taken to be too large.
pub fn parse(Quantity(text): &Quantity, scale: u64) -> u64 {
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let exact = || {
        let (binary, decimal) = match unit.strip_suffix('i') {
            Some(prefix) => ("KMGTPE".find(prefix)? as u32 + 1, 0),
            None if unit.is_empty() => (0, 0),
            None if unit.len() == 1 => (0, 3 * ("num kMGTPE".find(unit)? as i32 - 3)),
            None => (0, unit.strip_prefix(['e', 'E'])?.parse::<i16>().ok()?.into()),
        };
        let digits = format!("{whole}{fraction}").parse::<u128>().ok()?;
        let amount = digits.checked_mul(1024u128.pow(binary) * u128::from(scale))?;
        let exponent = decimal - fraction.len() as i32;
        let power = 10u128.checked_pow(exponent.unsigned_abs());
        if exponent < 0 { amount.div_ceil(power.unwrap_or(u128::MAX)) } else { amount.checked_mul(power?)? }
            .try_into()
            .ok()
    };
    exact().unwrap_or(u64::MAX)
}

/// Converts a resource list, without `pods` and without any name that is not valid in Allot.
pub fn resources(list: &ResourceList) -> Resources {
    let entry = |(name, quantity): (&String, _)| {
        let resource = resource(name)?;
        Some((resource.clone(), parse(quantity, resource.scale())))
    };
    list.iter().filter(|(name, _)| *name != "pods").filter_map(entry).collect()
}

pub fn resource(name: &str) -> Option<Resource> {
    if name == "nvidia.com/gpu" { Some(Resource::Gpu) } else { name.parse().ok() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_is_read_and_rounded_up() {
        let cases = [
            ("2", 1000, 2000),
            ("500m", 1000, 500),
            ("1.5", 1000, 1500),
            ("100u", 1000, 1),
            ("1408Mi", 1, 1408 << 20),
            ("1.5Gi", 1, 3 << 29),
            ("1288490188800m", 1, 1_288_490_189),
            ("12e6", 1, 12_000_000),
            ("1E3", 1, 1000),
            ("2k", 1, 2000),
            ("1E", 1, 1_000_000_000_000_000_000),
            ("9e99", 1, u64::MAX),
        ];
        for (text, scale, amount) in cases {
            assert_eq!(parse(&Quantity(text.into()), scale), amount, "{text}");
        }
    }
}
