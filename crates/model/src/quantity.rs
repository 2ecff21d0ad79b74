//! Resource names, and quantities and durations as people write them. The arithmetic is exact, with no
//! floats.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::name::require;
use crate::{Invalid, Name, limits};

const PREFIXES: &str = "kmgtpe";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Resource {
    /// Counted in thousandths of a core.
    Cpu,
    /// Counted in bytes.
    Memory,
    /// Counted in thousandths of a device.
    Gpu,
    /// Counted in whole units.
    Named(Name),
}

impl Resource {
    pub fn name(&self) -> &str {
        match self {
            Self::Cpu => "cpu",
            Self::Memory => "memory",
            Self::Gpu => "gpu",
            Self::Named(name) => name,
        }
    }

    /// Whether the amount is so little memory that another unit was probably meant.
    pub fn is_implausible(&self, amount: u64) -> bool {
        *self == Self::Memory && (1..1 << 20).contains(&amount)
    }

    /// How many stored units make one core, byte or device.
    pub fn scale(&self) -> u64 {
        match self {
            Self::Cpu | Self::Gpu => 1000,
            Self::Memory | Self::Named(_) => 1,
        }
    }
}

impl FromStr for Resource {
    type Err = Invalid;

    fn from_str(name: &str) -> Result<Self, Invalid> {
        let name = name.trim().to_ascii_lowercase();
        // Any name can be a resource, so a job with a misspelt name would otherwise wait for ever for a node.
        let meant = match name.as_str() {
            "cpu" => return Ok(Self::Cpu),
            "memory" => return Ok(Self::Memory),
            "gpu" => return Ok(Self::Gpu),
            "cpus" | "core" | "cores" | "vcores" | "vcpu" | "vcpus" | "cup" => Some("cpu"),
            "mem" | "ram" => Some("memory"),
            "gpus" => Some("gpu"),
            other => {
                (other.len() < 9 && strsim::damerau_levenshtein(other, "memory") == 1).then_some("memory")
            }
        };
        if let Some(meant) = meant {
            return Err(Invalid(format!("unknown resource `{name}`; did you mean `{meant}`?")));
        }
        crate::check_text("a resource's name", &name)?;
        require!(
            name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_./".contains(c)),
            "resource {name:?} must start with a letter, and hold only letters, digits and - _ . /"
        );
        Ok(Self::Named(name.into()))
    }
}

impl fmt::Display for Resource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A decimal number, as `digits / 10^places`.
pub(crate) struct Decimal {
    digits: u128,
    places: u32,
}

impl Decimal {
    /// Splits `1.5Gi` into its number and `Gi`. Takes exponents too, as in `12e6`.
    pub(crate) fn parse(text: &str) -> Result<(Self, &str), Invalid> {
        require!(text.len() <= 64, "a number is longer than 64 characters");
        require!(!text.starts_with('-'), "{text:?} is negative");
        let unsigned = text.strip_prefix('+').unwrap_or(text);
        let (number, mut rest) = unsigned
            .split_at(unsigned.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(unsigned.len()));
        require!(
            !rest.starts_with(','),
            "{text:?} has a comma; write a point for decimals, and nothing for thousands"
        );
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = format!("{whole}{fraction}");
        require!(!digits.is_empty() && !fraction.contains('.'), "{text:?} is not a number");
        let mut exponent = -(fraction.len() as i32);
        if let Some(power) = rest.strip_prefix(['e', 'E']).and_then(|power| power.parse::<i16>().ok()) {
            exponent += i32::from(power);
            rest = "";
        }
        let digits = digits
            .parse::<u128>()
            .ok()
            .and_then(|digits| digits.checked_mul(10u128.checked_pow(exponent.max(0).unsigned_abs())?))
            .ok_or_else(|| Invalid(format!("{text} is too large")))?;
        Ok((Self { digits, places: exponent.min(0).unsigned_abs() }, rest.trim()))
    }

    /// The number times `factor`, rounded up, and whether that was exact. `None` if it is too large.
    pub(crate) fn times(&self, factor: u128) -> Option<(u64, bool)> {
        let product = self.digits.checked_mul(factor)?;
        let divisor = 10u128.checked_pow(self.places).unwrap_or(u128::MAX);
        Some((product.div_ceil(divisor).try_into().ok()?, product % divisor == 0))
    }
}

/// Reads `500m`, `1.5`, `4Gi` or `4 GB` as an amount of `resource`, in its smallest unit.
pub fn parse_amount(resource: &Resource, text: &str) -> Result<u64, Invalid> {
    let text = text.trim();
    let (mut number, unit) = Decimal::parse(text).map_err(|error| Invalid(format!("{resource}: {error}")))?;
    let in_thousandths = resource.scale() > 1;
    let factor = match unit {
        "m" if *resource == Resource::Memory => {
            let number = text.trim_end_matches('m').trim();
            return Err(Invalid(format!(
                "memory: {text} is thousandths of a byte; write {number}Mi or {number}M"
            )));
        }
        "m" => {
            number.places += 3;
            1
        }
        "M" if in_thousandths => {
            return Err(Invalid(format!("{resource}: {text} is millions; for thousandths write a small m")));
        }
        _ if in_thousandths && unit.contains(['b', 'B', 'i', 'I']) => {
            return Err(Invalid(format!(
                "{resource}: {text} is a size in bytes; write a count, such as 2 or 500m"
            )));
        }
        _ => unit_factor(unit).ok_or_else(|| {
            let examples =
                if *resource == Resource::Memory { "512Mi, 4Gi or 4 GB" } else { "2, 1.5 or 500m" };
            Invalid(format!("{resource}: unknown unit in {text:?}; write an amount such as {examples}"))
        })?,
    };
    let (amount, exact) = number
        .times(factor * u128::from(resource.scale()))
        .ok_or_else(|| Invalid(format!("{resource}: {text} is too large")))?;
    match resource {
        // 0.1Gi is not a whole number of bytes, so an amount with a unit is rounded up.
        Resource::Memory => {
            require!(exact || factor > 1, "memory: {text} is not a whole number of bytes; add a unit")
        }
        Resource::Named(_) => require!(exact, "{resource}: {text} is not a whole number"),
        Resource::Cpu | Resource::Gpu => require!(exact, "{resource}: {text} is finer than 0.001"),
    }
    Ok(amount)
}

/// Like [`parse_amount`], for an amount that someone asks for, offers or sets as a bound. Slurm and YARN count
/// memory in megabytes, so a small number with no unit is refused.
pub fn parse_request(resource: &Resource, text: &str) -> Result<u64, Invalid> {
    let amount = parse_amount(resource, text)?;
    let is_bare = Decimal::parse(text.trim()).is_ok_and(|(_, unit)| unit.is_empty());
    if is_bare && resource.is_implausible(amount) {
        let gibibytes = if amount < 1024 { format!(" or {amount}Gi") } else { String::new() };
        return Err(Invalid(format!(
            "memory: {amount} with no unit is bytes; did you mean {amount}Mi{gibibytes}? For bytes, write {amount}B"
        )));
    }
    Ok(amount)
}

fn unit_factor(unit: &str) -> Option<u128> {
    let unit = unit.to_ascii_lowercase();
    let unit = unit.strip_suffix('b').unwrap_or(&unit);
    let (prefix, base) = unit.strip_suffix('i').map_or((unit, 1000u128), |prefix| (prefix, 1024));
    match prefix.len() {
        0 if base == 1000 => Some(1),
        1 => Some(base.pow(PREFIXES.find(prefix)? as u32 + 1)),
        _ => None,
    }
}

/// The shortest spelling that [`parse_amount`] reads back exactly.
pub fn format_amount(resource: &Resource, amount: u64) -> String {
    if resource.scale() > 1 {
        let text = format!("{}.{:03}", amount / 1000, amount % 1000);
        return text.trim_end_matches('0').trim_end_matches('.').to_owned();
    }
    let smallest = if *resource == Resource::Memory { 1 } else { 1 << 20 };
    let binary =
        ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..).map(|(unit, n)| (unit, 1024u64.pow(n)));
    let decimal = ["k", "M", "G", "T", "P", "E"].into_iter().zip(1..).map(|(unit, n)| (unit, 1000u64.pow(n)));
    binary
        .chain(decimal)
        .filter(|(_, size)| amount >= smallest && amount.is_multiple_of(*size))
        .max_by_key(|(_, size)| *size)
        .map_or_else(|| amount.to_string(), |(unit, size)| format!("{}{unit}", amount / size))
}

/// Formats an amount for people, with memory to one decimal place.
pub fn round_amount(resource: &Resource, amount: u64) -> String {
    let units =
        ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..7).map(|(unit, n)| (unit, 1u64 << (10 * n)));
    match units.rev().find(|(_, size)| amount >= *size) {
        _ if *resource != Resource::Memory => format_amount(resource, amount),
        Some((unit, size)) => {
            format!("{:.1}", amount as f64 / size as f64).trim_end_matches(".0").to_owned() + unit
        }
        None => amount.to_string(),
    }
}

/// Reads `30s`, `1h 30m` or `2 Days`.
pub fn parse_duration(text: &str) -> Result<Duration, Invalid> {
    // The text is put in lower case, because humantime would read `5M` as five months.
    let duration = humantime::parse_duration(&text.trim().to_lowercase()).map_err(|_| {
        Invalid(format!("{text:?} is not a duration; write it with a unit, as in 30s, 5m or 2h"))
    })?;
    check_duration("a duration", duration)?;
    Ok(duration)
}

/// Writes what [`parse_duration`] reads.
pub fn format_duration(duration: Duration) -> String {
    humantime::format_duration(duration).to_string()
}

pub(crate) fn check_duration(what: &str, duration: Duration) -> Result<(), Invalid> {
    require!(duration.as_secs() <= limits::DURATION_SECS, "{what} is longer than the limit of ten years");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use Resource::{Cpu, Memory};

    #[test]
    fn amounts_are_read_as_kubernetes_and_people_write_them() {
        let cases = [
            (Cpu, "500m", 500),
            (Cpu, "1.5", 1500),
            (Cpu, ".25", 250),
            (Cpu, "2k", 2_000_000),
            (Memory, "4Gi", 4 << 30),
            (Memory, "4gib", 4 << 30),
            (Memory, " 4 GB ", 4_000_000_000),
            (Memory, "512mb", 512_000_000),
            (Memory, "0.1Ki", 103),
            (Memory, "129e6", 129_000_000),
            (Memory, "1E", 1_000_000_000_000_000_000),
            (Memory, "0", 0),
        ];
        for (resource, text, amount) in cases {
            assert_eq!(parse_amount(&resource, text), Ok(amount), "{text}");
            assert_eq!(parse_amount(&resource, &format_amount(&resource, amount)), Ok(amount), "{text}");
        }
    }

    #[test]
    fn a_wrong_amount_names_its_cause() {
        let cases = [
            (Memory, "512m", "write 512Mi"),
            (Memory, "4 gigs", "unknown unit"),
            (Memory, "1.5", "add a unit"),
            (Memory, "1e9999", "too large"),
            (Cpu, "1E", "too large"),
            (Cpu, "500M", "small m"),
            (Cpu, "4Gi", "size in bytes"),
            (Cpu, "1,5", "comma"),
            (Cpu, "-1", "negative"),
            (Cpu, "0.0001", "finer"),
            (Cpu, "1e-9999", "finer"),
            (Cpu, "1.2.3", "not a number"),
            (Cpu, "", "not a number"),
            (Resource::Named("fpga".into()), "0.5", "whole number"),
        ];
        for (resource, text, cause) in cases {
            let error = parse_amount(&resource, text).unwrap_err().0;
            assert!(error.contains(cause), "{text}: {error}");
        }
    }

    #[test]
    fn a_little_memory_needs_its_unit() {
        for text in ["4000", " 4e3", "4000.0"] {
            assert!(parse_request(&Memory, text).unwrap_err().0.contains("did you mean 4000Mi?"), "{text}");
        }
        for (text, amount) in [("0", 0), ("4000B", 4000), ("4Ki", 4096), ("1048576", 1 << 20)] {
            assert_eq!(parse_request(&Memory, text), Ok(amount), "{text}");
        }
        assert_eq!(parse_request(&Cpu, "4"), Ok(4000));
    }

    #[test]
    fn durations_ignore_case_and_need_a_unit() {
        assert_eq!(parse_duration("5M"), Ok(Duration::from_secs(300)));
        assert!(parse_duration("30").unwrap_err().0.contains("unit"));
    }
}
