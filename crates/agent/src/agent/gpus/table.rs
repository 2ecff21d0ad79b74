//! The position of each GPU. The servers assign GPUs by position, so a GPU keeps its own while a task may have it,
//! whatever happens to the driver's numbers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use allot_model::limits;
use anyhow::ensure;
use serde::{Deserialize, Serialize};

use super::VISIBLE_DEVICES;
use super::listing::{Gpu, Listing, abbreviates, device_file, is_driver_loaded};

/// Which of the machine's GPUs the operator wants offered.
pub struct Selection {
    /// Indexes or UUIDs. None means every GPU.
    names: Option<Vec<String>>,
    declared: Option<usize>,
}

impl Selection {
    pub fn new(visible: Option<&str>, declared: Option<usize>) -> anyhow::Result<Self> {
        let listed = visible.map(|names| names.split(',').map(str::trim).filter(|name| !name.is_empty()));
        let names: Option<Vec<String>> = match listed {
            Some(listed) => Some(listed.take(declared.unwrap_or(usize::MAX)).map(Into::into).collect()),
            None => declared.map(|count| (0..count).map(|index| index.to_string()).collect()),
        };
        let has_enough = declared <= names.as_ref().map(Vec::len);
        ensure!(has_enough, "more GPUs are declared than the agent's {VISIBLE_DEVICES} names");
        Ok(Self { names, declared })
    }

    pub fn is_empty(&self) -> bool {
        self.names.as_ref().is_some_and(Vec::is_empty)
    }

    pub fn is_declared(&self) -> bool {
        self.declared.is_some()
    }
}

/// What the servers count as one GPU. This is a stored type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    /// The name for CUDA: the UUID of the GPU or MIG instance if that is known, and otherwise the operator's name.
    pub id: String,
    /// The UUID of the physical GPU, if that is known.
    gpu: Option<String>,
    model: Option<String>,
    pub devices: Vec<PathBuf>,
    pub fault: Option<String>,
    /// The slot offers nothing, and stays only so that the later ones keep their positions.
    is_vacant: bool,
}

impl Slot {
    /// A GPU that is declared, and that the driver does not list.
    fn unidentified(name: &str) -> Self {
        Self {
            id: name.into(),
            devices: Vec::from_iter(name.parse().ok().map(device_file)),
            ..Self::default()
        }
    }

    fn all_of(gpu: &Gpu) -> Vec<Self> {
        let slot = |id: &str, name: &str, capabilities: &[PathBuf]| Self {
            id: id.into(),
            gpu: Some(gpu.uuid.clone()),
            model: model(name),
            devices: [device_file(gpu.minor)].into_iter().chain(capabilities.iter().cloned()).collect(),
            fault: gpu.fault.clone(),
            is_vacant: false,
        };
        match &gpu.instances {
            _ if gpu.uuid.is_empty() => Vec::new(),
            Some(instances) => {
                instances.iter().map(|it| slot(&it.uuid, &it.name, &it.capabilities)).collect()
            }
            None => vec![slot(&gpu.uuid, &gpu.name, &[])],
        }
    }

    fn vacate(&mut self) {
        self.is_vacant = true;
        self.fault = Some("no longer offered".into());
    }

    pub fn describe_fault(&self) -> Option<String> {
        let prefix = if self.id.parse::<u32>().is_ok() { "GPU " } else { "" };
        Some(format!("{prefix}{}: {}", self.id, self.fault.as_ref()?))
    }
}

/// This is a stored type.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Table {
    pub slots: Vec<Slot>,
    /// The UUID that each name of the selection first meant. An index may later be that of another agent's GPU.
    meanings: BTreeMap<String, String>,
}

impl Table {
    /// No position in the mask `in_use` passes to another GPU. Returns how many GPUs exceed a node's limit.
    pub fn update(&mut self, listing: &Listing, selection: &Selection, in_use: u64) -> usize {
        let found = listing.as_deref().unwrap_or_default();
        let failure = listing.as_ref().err();
        let mut wanted = self.wanted(found, selection);
        // With its other devices closed to it, CUDA would find a real GPU under another index.
        if let Some(why) = failure.filter(|_| is_driver_loaded()) {
            for slot in &mut wanted {
                slot.fault = Some(why.clone());
            }
        }
        if self.slots.is_empty() {
            self.slots = wanted;
        } else {
            self.merge(wanted, found, failure.map_or("lost", String::as_str));
        }
        let fixed = (u64::BITS - in_use.leading_zeros()) as usize;
        let movable = self.slots.split_off(fixed.min(self.slots.len()));
        self.slots.extend(movable.into_iter().filter(|slot| !slot.is_vacant));
        let excess = self.slots.len().saturating_sub(limits::GPUS_PER_NODE as usize);
        self.slots.truncate(limits::GPUS_PER_NODE as usize);
        excess
    }

    /// The slots that a new table would have. Each GPU has the position that release 0.1 gave it, so its second and
    /// later MIG instances go last.
    fn wanted(&mut self, found: &[Gpu], selection: &Selection) -> Vec<Slot> {
        let groups: Vec<(String, Vec<Slot>)> = match &selection.names {
            None => found.iter().map(|gpu| (gpu.index.to_string(), Slot::all_of(gpu))).collect(),
            Some(names) => (names.iter())
                .filter_map(|name| Some((name.clone(), self.resolve(name, found, selection)?)))
                .collect(),
        };
        let (mut wanted, mut further) = (Vec::new(), Vec::new());
        let mut seen = BTreeSet::new();
        for (name, mut slots) in groups {
            slots.retain(|slot| seen.insert(slot.id.clone()));
            let mut slots = slots.into_iter();
            wanted.push(slots.next().unwrap_or_else(|| {
                let mut slot = Slot::unidentified(&name);
                slot.vacate();
                slot
            }));
            further.extend(slots);
        }
        // A declared number counts MIG instances.
        let mut further = further.into_iter();
        for (slot, instance) in
            wanted.iter_mut().filter(|slot| slot.gpu.is_none() && !slot.is_vacant).zip(&mut further)
        {
            *slot = instance;
        }
        if !selection.is_declared() {
            wanted.extend(further);
        }
        wanted
    }

    /// Returns None if the name means nothing.
    fn resolve(&mut self, name: &str, found: &[Gpu], selection: &Selection) -> Option<Vec<Slot>> {
        if let Some(uuid) = self.meanings.get(name) {
            return Some(found.iter().filter(|gpu| gpu.uuid == *uuid).flat_map(Slot::all_of).collect());
        }
        let is_listed = |gpu: &&Gpu| !gpu.uuid.is_empty() || gpu.fault.is_some();
        if let Some(gpu) = found.iter().filter(is_listed).find(|gpu| gpu.is_named(name)) {
            self.meanings.extend((!gpu.uuid.is_empty()).then(|| (name.to_owned(), gpu.uuid.clone())));
            return Some(Slot::all_of(gpu));
        }
        let instance = found.iter().flat_map(Slot::all_of).find(|slot| abbreviates(name, &slot.id));
        instance.or_else(|| selection.is_declared().then(|| Slot::unidentified(name))).map(|slot| vec![slot])
    }

    /// `missing` is the fault of a GPU that is no longer listed.
    fn merge(&mut self, mut wanted: Vec<Slot>, found: &[Gpu], missing: &str) {
        // Without a listing, a declared index could be one of the GPUs that are known by UUID.
        let is_ambiguous = found.is_empty() && self.slots.iter().any(|slot| slot.gpu.is_some());
        let known: BTreeSet<String> = self.slots.iter().map(|slot| slot.id.clone()).collect();
        wanted.retain(|slot| !slot.is_vacant && (!is_ambiguous || known.contains(&slot.id)));
        for slot in &mut self.slots {
            let named = found.iter().find(|gpu| gpu.is_named(&slot.id));
            let identifies = |new: &Slot| {
                abbreviates(&slot.id, &new.id) || named.is_some_and(|gpu| new.gpu.as_ref() == Some(&gpu.uuid))
            };
            let is_same = |new: &Slot| {
                new.id == slot.id || slot.gpu.is_none() && !known.contains(&new.id) && identifies(new)
            };
            if let Some(at) = wanted.iter().position(is_same) {
                *slot = wanted.remove(at);
                continue;
            }
            let fault_of = |uuid: &String| match found.iter().find(|gpu| gpu.uuid == *uuid) {
                Some(gpu) => gpu.fault.clone(),
                None => Some(missing.to_owned()),
            };
            match slot.gpu.as_ref().filter(|_| !slot.is_vacant).and_then(fault_of) {
                Some(fault) => slot.fault = Some(fault),
                None => slot.vacate(),
            }
        }
        self.slots.extend(wanted);
    }

    pub fn is_numbered_like(&self, other: &Self) -> bool {
        self.slots.iter().map(|slot| &slot.id).eq(other.slots.iter().map(|slot| &slot.id))
    }

    /// Follows a newer table as far as is possible without changing any position.
    pub fn take_faults_from(&mut self, newer: &Self) {
        for slot in &mut self.slots {
            match newer.slots.iter().find(|new| new.id == slot.id) {
                Some(new) => slot.clone_from(new),
                None => slot.vacate(),
            }
        }
    }

    pub fn models(&self) -> Vec<&str> {
        let offered = self.slots.iter().filter(|slot| !slot.is_vacant);
        Vec::from_iter(BTreeSet::from_iter(offered.filter_map(|slot| slot.model.as_deref())))
    }
}

fn model(name: &str) -> Option<String> {
    let words = name.split_whitespace().skip_while(|word| ["NVIDIA", "Tesla"].contains(word));
    Some(Vec::from_iter(words).join("-")).filter(|model| !model.is_empty())
}
