//! The GPUs that the node offers, their health, and the names by which its tasks are given them.
//!
//! `discovery` asks the driver again and again, through `nvml` or `smi`. `table` gives each GPU the position by which
//! the servers know it.

mod discovery;
mod listing;
mod nvml;
mod smi;
mod table;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::{fs, io};

use allot_api::proto;
use allot_model::{GPU_MODEL, Resource, Resources, check_text, limits};
use anyhow::Context;

use self::discovery::Discovery;
pub use self::listing::{DRIVER, device_file};
pub use self::smi::parse_information;
use self::table::{Selection, Slot, Table};
use crate::config::Config;
use crate::directory::Directory;
use crate::protocol::one_line;
use crate::records;

pub const VISIBLE_DEVICES: &str = "CUDA_VISIBLE_DEVICES";
const FILE: &str = "gpus";
const MAGIC: &[u8] = b"allot-gpus";

pub struct Gpus {
    selection: Selection,
    discovery: Discovery,
    table: Table,
    /// The table's file, and the boot to which the table belongs.
    stored: Option<(PathBuf, String)>,
    is_unsaved: bool,
    /// The node's other resources.
    capacity: Resources,
    /// Whether the operator has given the label for the model.
    has_label: bool,
    /// Below cluster version 2, the servers would go on placing tasks on a faulty GPU.
    servers_know_faults: bool,
    /// Why the keeper cannot keep tasks from each other's GPUs.
    unfenced: Option<String>,
    has_warned_unfenced: bool,
    /// Whether the last hello no longer describes the GPUs.
    pub needs_new_hello: bool,
}

impl Gpus {
    /// Starts the discovery, and waits a few seconds for its first result.
    pub async fn discover(config: &Config, capacity: &Resources) -> anyhow::Result<Self> {
        let declared = config.resources.get(&Resource::Gpu).map(|amount| amount / Resource::Gpu.scale());
        let visible = std::env::var(VISIBLE_DEVICES).ok();
        let selection = Selection::new(visible.as_deref(), declared.map(|count| count as usize))?;
        Ok(Self {
            discovery: Discovery::start(&selection).await,
            selection,
            table: Table::default(),
            stored: None,
            is_unsaved: false,
            capacity: capacity.clone(),
            has_label: config.labels.contains_key(GPU_MODEL),
            servers_know_faults: true,
            unfenced: None,
            has_warned_unfenced: false,
            needs_new_hello: false,
        })
    }

    /// Numbers the GPUs. If attempts have outlived the previous agent, its numbers are kept.
    pub fn open(&mut self, directory: &Directory, has_live_attempts: bool) -> anyhow::Result<()> {
        let (path, boot) = (directory.root().join(FILE), directory.boot()?);
        if has_live_attempts {
            self.table = load(&path, &boot).with_context(|| {
                format!("cannot read {}, which says what GPUs the running tasks have", path.display())
            })?;
        } else if let Err(error) = fs::remove_file(&path)
            && error.kind() != ErrorKind::NotFound
        {
            return Err(error).with_context(|| format!("cannot remove {}", path.display()));
        }
        self.stored = Some((path, boot));
        self.update(|| if has_live_attempts { u64::MAX } else { 0 });
        Ok(())
    }

    /// Resolves when [`Self::update`] is due. It is safe to cancel.
    pub async fn checked(&mut self) {
        self.discovery.changed().await;
    }

    /// Applies the newest listing. `in_use` returns a mask of the positions that live attempts may have.
    pub fn update(&mut self, in_use: impl FnOnce() -> u64) {
        let listing = self.discovery.latest();
        let in_use = if self.table.slots.is_empty() && listing.as_ref().is_ok_and(Vec::is_empty) {
            0
        } else {
            in_use()
        };
        let mut next = self.table.clone();
        let left_out = next.update(&listing, &self.selection, in_use);
        if next == self.table {
            return;
        }
        // The next agent must find the numbers under which tasks have started, so they are saved first.
        let saved = self.stored.as_ref().map_or(Ok(()), |(path, boot)| save(path, boot, &next));
        if let Err(error) = &saved
            && !self.is_unsaved
        {
            tracing::warn!("cannot save the list of GPUs, so no new one is offered for now: {error}");
        }
        self.is_unsaved = saved.is_err();
        if self.is_unsaved && !next.is_numbered_like(&self.table) {
            let before = self.table.clone();
            self.table.take_faults_from(&next);
            self.needs_new_hello |= self.table != before;
            return;
        }
        if left_out > 0 {
            tracing::warn!(
                "{left_out} GPUs are not offered, since a node has at most {}",
                limits::GPUS_PER_NODE
            );
        }
        log_changes(&self.table, &next);
        self.table = next;
        self.needs_new_hello = true;
    }

    pub fn set_cluster_version(&mut self, version: u32) {
        let has_faults = self.table.slots.iter().any(|slot| slot.fault.is_some());
        self.needs_new_hello |= has_faults && self.servers_know_faults != (version >= 2);
        self.servers_know_faults = version >= 2;
    }

    pub fn set_unfenced(&mut self, why: Option<String>) {
        self.needs_new_hello |= !self.table.slots.is_empty() && self.unfenced.is_some() != why.is_some();
        self.unfenced = why;
    }

    /// The GPUs in a mask, or None if one of them cannot take a task.
    fn healthy(&self, mask: u64) -> Option<Vec<&Slot>> {
        let positions = (0..u64::BITS as usize).filter(|at| (mask >> at) & 1 == 1);
        positions.map(|at| self.table.slots.get(at).filter(|slot| slot.fault.is_none())).collect()
    }

    /// The servers may have assigned a GPU just before they heard that it is faulty or gone.
    pub fn can_give(&self, mask: u64) -> bool {
        mask == 0 || self.healthy(mask).is_some()
    }

    /// The value of [`VISIBLE_DEVICES`] for an attempt.
    pub fn ids(&self, mask: u64) -> String {
        Vec::from_iter(self.healthy(mask).into_iter().flatten().map(|slot| slot.id.as_str())).join(",")
    }

    /// The device files that an attempt may open.
    pub fn devices(&self, mask: u64) -> Vec<PathBuf> {
        self.healthy(mask).into_iter().flatten().flat_map(|slot| slot.devices.iter().cloned()).collect()
    }

    /// Adds the GPUs to a hello that has none.
    pub fn describe(&mut self, hello: &mut proto::Hello) {
        self.needs_new_hello = false;
        let slots = &self.table.slots;
        let usable = slots.iter().take_while(|slot| self.servers_know_faults || slot.fault.is_none());
        let count = usable.count();
        let mut capacity = self.capacity.clone();
        capacity.set(&Resource::Gpu, count as u64 * Resource::Gpu.scale());
        hello.capacity = Some((&capacity).into());
        let fault = |(at, slot): (u32, &Slot)| Some((at, one_line(&slot.describe_fault()?)));
        hello.gpu_faults = (0..).zip(&slots[..count]).filter_map(fault).collect();
        if let [model] = self.table.models()[..]
            && !self.has_label
            && check_text("the model", model).is_ok()
        {
            hello.labels.insert(GPU_MODEL.to_owned(), model.to_owned());
        }
        if let Some(why) = self.unfenced.as_ref().filter(|_| !slots.is_empty()) {
            hello.unenforced.push("gpu".into());
            if !std::mem::replace(&mut self.has_warned_unfenced, true) {
                tracing::warn!("tasks here can open GPUs that are not theirs: {why}");
            }
        }
    }
}

fn log_changes(old: &Table, new: &Table) {
    let before: BTreeMap<_, _> = old.slots.iter().map(|slot| (&slot.id, &slot.fault)).collect();
    for slot in new.slots.iter().filter(|slot| before.get(&slot.id) != Some(&&slot.fault)) {
        match slot.describe_fault() {
            Some(fault) => tracing::warn!("a GPU takes no new task: {fault}"),
            None => tracing::info!(gpu = slot.id.as_str(), "a GPU is offered"),
        }
    }
    let models = new.models();
    if models.len() > 1 && models != old.models() {
        tracing::warn!(?models, "the GPUs differ, so the node has no gpu_model; run an agent for each model");
    }
}

/// Release 0.1 has no such file. It numbered the GPUs as a new table does.
fn load(path: &Path, boot: &str) -> anyhow::Result<Table> {
    let bytes = match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Table::default()),
        bytes => bytes?,
    };
    let stored = records::decode_file::<(String, Table)>(MAGIC, &bytes)?.and_then(|mut all| all.pop());
    Ok(stored.filter(|(of, _)| of == boot).map(|(_, table)| table).unwrap_or_default())
}

/// The file is not flushed, since it means nothing after a reboot.
fn save(path: &Path, boot: &str, table: &Table) -> io::Result<()> {
    let (_, bytes) = records::encode_file(MAGIC, &[(boot, table)])?;
    let temporary = path.with_extension("new");
    fs::write(&temporary, bytes)?;
    fs::rename(&temporary, path)
}
