//! Amounts of CPU, memory, GPUs and any other resource that a node declares.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use serde::ser::SerializeMap;
use serde::{Deserialize, Serialize, Serializer};

use crate::name::{at_most, require};
use crate::{Invalid, Name, Resource, format_amount, limits, parse_amount, parse_request, round_amount};

/// An amount of each resource. A resource that is not named is zero. CPU, memory and GPUs need no allocation.
///
/// The derived order exists only so that amounts can be the keys of a map. Compare with [`Self::fits_in`].
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
pub struct Resources {
    cpu: u64,
    memory: u64,
    gpu: u64,
    named: Named,
}

/// The list is sorted by name, has no zeros and is never empty, so that equal amounts compare equal.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize)]
#[serde(from = "Vec<(Name, u64)>")]
struct Named(Option<Arc<Vec<(Name, u64)>>>);

impl From<Vec<(Name, u64)>> for Named {
    fn from(amounts: Vec<(Name, u64)>) -> Self {
        Self((!amounts.is_empty()).then(|| amounts.into()))
    }
}

impl std::ops::Deref for Named {
    type Target = [(Name, u64)];

    #[inline]
    fn deref(&self) -> &Self::Target {
        self.0.as_deref().map_or(&[], Vec::as_slice)
    }
}

impl Resources {
    pub const ZERO: Self = Self { cpu: 0, memory: 0, gpu: 0, named: Named(None) };

    #[inline]
    pub fn get(&self, resource: &Resource) -> u64 {
        match resource {
            Resource::Cpu => self.cpu,
            Resource::Memory => self.memory,
            Resource::Gpu => self.gpu,
            Resource::Named(name) => self.named(name),
        }
    }

    #[inline]
    pub fn set(&mut self, resource: &Resource, amount: u64) {
        match resource {
            Resource::Cpu => self.cpu = amount,
            Resource::Memory => self.memory = amount,
            Resource::Gpu => self.gpu = amount,
            Resource::Named(name) => self.set_named(name, amount),
        }
    }

    /// The resources whose amounts are not zero.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = (Resource, u64)> + '_ {
        [(Resource::Cpu, self.cpu), (Resource::Memory, self.memory), (Resource::Gpu, self.gpu)]
            .into_iter()
            .filter(|(_, amount)| *amount > 0)
            .chain(self.named.iter().map(|(name, amount)| (Resource::Named(name.clone()), *amount)))
    }

    #[inline]
    pub fn is_zero(&self) -> bool {
        *self == Self::ZERO
    }

    #[inline]
    pub fn fits_in(&self, available: &Self) -> bool {
        self.cpu <= available.cpu
            && self.memory <= available.memory
            && self.gpu <= available.gpu
            && self.named.iter().all(|(name, amount)| *amount <= available.named(name))
    }

    /// The sum saturates. Only a sum of demand can be that large: see [`limits::AMOUNT`].
    #[inline]
    pub fn add(&mut self, other: &Self) {
        self.combine(other, u64::saturating_add);
    }

    /// Adds `other` `count` times. The sum saturates.
    #[inline]
    pub fn add_times(&mut self, other: &Self, count: u64) {
        self.combine(other, |own, amount| own.saturating_add(amount.saturating_mul(count)));
    }

    /// Stops at zero, so that an overcommitted node simply has nothing free.
    #[inline]
    pub fn subtract(&mut self, other: &Self) {
        self.combine(other, u64::saturating_sub);
    }

    #[inline]
    pub fn minus(&self, other: &Self) -> Self {
        let mut rest = self.clone();
        rest.subtract(other);
        rest
    }

    #[inline]
    pub fn plus(&self, other: &Self) -> Self {
        let mut sum = self.clone();
        sum.add(other);
        sum
    }

    /// Raises each amount to at least the other's.
    #[inline]
    pub fn raise_to(&mut self, other: &Self) {
        self.combine(other, u64::max);
    }

    /// Lowers each amount to at most the other's.
    #[inline]
    pub fn lower_to(&mut self, other: &Self) {
        self.subtract(&self.minus(other));
    }

    /// Whether exactly the same resources are non-zero in both.
    #[inline]
    pub fn names_the_same_as(&self, other: &Self) -> bool {
        let common = |of: &Self| [of.cpu, of.memory, of.gpu].map(|amount| amount > 0);
        common(self) == common(other)
            && self.named.iter().map(|(name, _)| name).eq(other.named.iter().map(|(name, _)| name))
    }

    /// Whether any resource is non-zero in both.
    pub fn overlaps(&self, other: &Self) -> bool {
        self.iter().any(|(resource, _)| other.get(&resource) > 0)
    }

    /// Keeps only the resources that `request` asks for.
    pub fn of_those_in(&self, request: &Self) -> Self {
        request.iter().map(|(resource, _)| (resource.clone(), self.get(&resource))).collect()
    }

    /// Formats the amounts for people, with memory to one decimal place.
    pub fn rounded(&self) -> String {
        self.rounded_for(self)
    }

    /// Like [`Self::rounded`], for each resource that `request` asks for, including zeros.
    pub fn rounded_for(&self, request: &Self) -> String {
        let amount = |(resource, _)| format!("{resource}={}", round_amount(&resource, self.get(&resource)));
        let parts: Vec<_> = request.iter().map(amount).collect();
        if parts.is_empty() { "nothing".into() } else { parts.join(",") }
    }

    /// Whether the amounts are valid for one node or task, and so safe to sum. Decoding does not check them.
    pub fn is_valid(&self) -> bool {
        self.named.len() <= limits::NAMED_RESOURCES
            && self.named.is_sorted_by(|a, b| a.0 < b.0)
            && self.named.iter().all(|(_, amount)| *amount > 0)
            && self.iter().all(|(_, amount)| amount <= limits::AMOUNT)
    }

    /// Checks the size of one node or one task.
    pub fn check(&self) -> Result<(), Invalid> {
        at_most(self.named.len(), limits::NAMED_RESOURCES, "named resources")?;
        for (resource, amount) in self.iter() {
            require!(
                amount <= limits::AMOUNT,
                "{resource}={} is too large: the limit is {}",
                format_amount(&resource, amount),
                format_amount(&resource, limits::AMOUNT)
            );
        }
        Ok(())
    }

    pub fn check_node(&self) -> Result<(), Invalid> {
        require!(self.gpu.is_multiple_of(1000), "a node's GPUs must be a whole number");
        at_most(self.gpu / 1000, limits::GPUS_PER_NODE, "GPUs on a node")?;
        self.check()
    }

    /// Whether the request is for whole GPUs, or for part of one GPU.
    pub fn has_valid_gpus(&self) -> bool {
        self.gpu < 1000 || self.gpu.is_multiple_of(1000)
    }

    /// How many times `request` fits in these amounts.
    pub fn count_fitting(&self, request: &Self) -> u64 {
        request.iter().map(|(resource, amount)| self.get(&resource) / amount).min().unwrap_or(u64::MAX)
    }

    /// Reads `NAME=AMOUNT`, as someone typed it.
    pub fn parse_one(text: &str) -> Result<(Resource, u64), Invalid> {
        let (resource, amount) = split_amount(text)?;
        parse_request(&resource, amount).map(|amount| (resource, amount))
    }

    #[inline]
    fn combine(&mut self, other: &Self, operation: impl Fn(u64, u64) -> u64) {
        self.cpu = operation(self.cpu, other.cpu);
        self.memory = operation(self.memory, other.memory);
        self.gpu = operation(self.gpu, other.gpu);
        if other.named.0.is_some() {
            self.combine_named(other, &operation);
        }
    }

    #[cold]
    fn combine_named(&mut self, other: &Self, operation: &dyn Fn(u64, u64) -> u64) {
        for (name, amount) in other.named.iter() {
            self.set_named(name, operation(self.named(name), *amount));
        }
    }

    fn position(&self, name: &Name) -> Result<usize, usize> {
        self.named.binary_search_by(|(other, _)| other.cmp(name))
    }

    fn named(&self, name: &Name) -> u64 {
        self.position(name).map_or(0, |at| self.named[at].1)
    }

    fn set_named(&mut self, name: &Name, amount: u64) {
        let position = self.position(name);
        let named = Arc::make_mut(self.named.0.get_or_insert_default());
        match (position, amount) {
            (Ok(at), 0) => drop(named.remove(at)),
            (Ok(at), _) => named[at].1 = amount,
            (Err(_), 0) => {}
            (Err(at), _) => named.insert(at, (name.clone(), amount)),
        }
        self.named.0.take_if(|named| named.is_empty());
    }
}

impl FromIterator<(Resource, u64)> for Resources {
    fn from_iter<I: IntoIterator<Item = (Resource, u64)>>(amounts: I) -> Self {
        let mut resources = Self::ZERO;
        for (resource, amount) in amounts {
            resources.set(&resource, amount);
        }
        resources
    }
}

fn split_amount(text: &str) -> Result<(Resource, &str), Invalid> {
    let (name, amount) = text
        .split_once('=')
        .ok_or_else(|| Invalid(format!("{text:?} is not written NAME=AMOUNT, as in cpu=8")))?;
    Ok((name.parse()?, amount))
}

/// Reads what `Display` writes, such as `cpu=8,memory=16Gi`. Any number of bytes is allowed.
impl FromStr for Resources {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let parts = text.split(',').filter(|part| !part.trim().is_empty());
        let parse = |part| {
            let (resource, amount) = split_amount(part)?;
            parse_amount(&resource, amount).map(|amount| (resource, amount))
        };
        let resources: Self = parts.map(parse).collect::<Result<_, _>>()?;
        resources.check()?;
        Ok(resources)
    }
}

/// Writes `cpu=8,memory=16Gi`, which reads back exactly.
impl fmt::Display for Resources {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let part = |(resource, amount)| format!("{resource}={}", format_amount(&resource, amount));
        let parts: Vec<_> = self.iter().map(part).collect();
        f.pad(&if parts.is_empty() { "cpu=0".to_owned() } else { parts.join(",") })
    }
}

/// In JSON, amounts are an object in cores, bytes and devices.
impl Serialize for Resources {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if !serializer.is_human_readable() {
            return (self.cpu, self.memory, self.gpu, &*self.named).serialize(serializer);
        }
        let always = [(Resource::Cpu, self.cpu), (Resource::Memory, self.memory)];
        let others = self.iter().filter(|(resource, _)| *resource > Resource::Memory);
        let mut map = serializer.serialize_map(None)?;
        for (resource, amount) in always.into_iter().chain(others) {
            match resource.scale() {
                scale if amount % scale == 0 => map.serialize_entry(resource.name(), &(amount / scale))?,
                scale => map.serialize_entry(resource.name(), &(amount as f64 / scale as f64))?,
            }
        }
        map.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resources(text: &str) -> Resources {
        text.parse().unwrap()
    }

    #[test]
    fn a_named_resource_that_is_used_up_leaves_no_trace() {
        let mut usage = resources("cpu=1");
        usage.add(&resources("licence=2,fpga=1"));
        assert!(resources("fpga=1").fits_in(&usage) && !resources("fpga=2").fits_in(&usage));
        usage.subtract(&resources("fpga=1,licence=2"));
        assert_eq!(usage, resources("CPU=1"));
    }

    #[test]
    fn near_misses_of_the_built_in_names_are_refused() {
        for (text, meant) in [("cpus=1", "`cpu`"), ("mem=1Gi", "`memory`"), ("memroy=1Gi", "`memory`")] {
            assert!(text.parse::<Resources>().unwrap_err().0.contains(meant), "{text}");
        }
        assert_eq!(resources("tpu=1").to_string(), "tpu=1");
    }

    #[test]
    fn json_is_in_cores_and_bytes() {
        let json = serde_json::to_string(&resources("cpu=1500m,gpu=2,licence=3")).unwrap();
        assert_eq!(json, r#"{"cpu":1.5,"memory":0,"gpu":2,"licence":3}"#);
    }
}
