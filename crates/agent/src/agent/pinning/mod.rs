//! Chooses CPUs of their own for the attempts that ask for whole ones, under the setting `pin_cpus`.

mod topology;

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use allot_model::{AttemptId, Resource};
use anyhow::Context;
use parking_lot::Mutex;

use self::topology::{Cpu, Nearby};
use crate::config::Config;

/// How long the agent's start waits for a GPU driver that may hang.
const DRIVER_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Pinning {
    /// This is empty if pinning is off.
    cpus: Vec<Cpu>,
    near_gpus: Arc<Mutex<Nearby>>,
    held: BTreeMap<AttemptId, Vec<u32>>,
}

impl Pinning {
    /// `millicores` is what the node offers.
    pub async fn new(config: &Config, millicores: u64) -> anyhow::Result<Self> {
        if !config.pin_cpus {
            return Ok(Self::default());
        }
        let allowed = topology::allowed().context("pin_cpus: cannot tell which CPUs the agent may use")?;
        if millicores / Resource::Cpu.scale() > allowed.len() as u64 {
            tracing::warn!(
                "the node offers more than the agent's {} CPUs, so a task that finds too few free is not pinned",
                allowed.len()
            );
        }
        let pinning = Self { cpus: topology::cpus(Path::new("/"), &allowed), ..Self::default() };
        let _ = tokio::time::timeout(DRIVER_TIMEOUT, pinning.locate_gpus()).await;
        Ok(pinning)
    }

    /// Finds out anew which CPUs are near which GPU. That happens whether or not the result is awaited.
    pub fn locate_gpus(&self) -> tokio::sync::oneshot::Receiver<()> {
        let (done, finished) = tokio::sync::oneshot::channel();
        // While an earlier thread hangs in the driver, another would too.
        if !self.cpus.is_empty() && Arc::strong_count(&self.near_gpus) == 1 {
            let near_gpus = self.near_gpus.clone();
            // The runtime would wait for one of its own threads when the agent exits.
            let _ = std::thread::Builder::new().spawn(move || {
                let found = topology::near_gpus(Path::new("/"));
                *near_gpus.lock() = found;
                let _ = done.send(());
            });
        }
        finished
    }

    /// Returns the attempt's CPUs, or none if it is not to be pinned. `gpus` are the device files of its GPUs.
    pub fn pick(&mut self, id: AttemptId, millicores: u64, gpus: &[PathBuf]) -> Vec<u32> {
        let count = (millicores / Resource::Cpu.scale()) as usize;
        if count == 0 || count > self.cpus.len() || !millicores.is_multiple_of(Resource::Cpu.scale()) {
            return Vec::new();
        }
        let taken = BTreeSet::from_iter(self.held.values().flatten().copied());
        let mut free = Vec::from_iter(self.cpus.iter().copied().filter(|cpu| !taken.contains(&cpu.number)));
        if free.len() < count {
            return Vec::new();
        }
        let near_gpus = self.near_gpus.lock();
        let nearby = Vec::from_iter(gpus.iter().filter_map(|gpu| near_gpus.get(gpu)));
        let mut chosen = Vec::new();
        // Each GPU gets its part of the CPUs, and what cannot be near its own GPU is near another if possible.
        for (at, near) in nearby.iter().enumerate() {
            let part = (count * (at + 1)).div_ceil(nearby.len()) - chosen.len();
            chosen.extend(take(&mut free, part, |cpu| near.contains(&cpu.number)));
        }
        chosen.extend(take(&mut free, count - chosen.len(), |cpu| {
            nearby.iter().any(|it| it.contains(&cpu.number))
        }));
        chosen.extend(take(&mut free, count - chosen.len(), |_| true));
        chosen.sort_unstable();
        self.held.insert(id, chosen.clone());
        chosen
    }

    /// Replaces what is held with what the keeper reports.
    pub fn set_held(&mut self, held: impl Iterator<Item = (AttemptId, Vec<u32>)>) {
        self.held = held.filter(|(_, cpus)| !cpus.is_empty()).collect();
    }

    pub fn release(&mut self, id: AttemptId) {
        self.held.remove(&id);
    }
}

/// Takes up to `count` CPUs that pass the test, from as few NUMA nodes and cores as possible.
fn take(free: &mut Vec<Cpu>, count: usize, test: impl Fn(&Cpu) -> bool) -> Vec<u32> {
    let mut taken = Vec::new();
    while taken.len() < count {
        let missing = count - taken.len();
        let eligible = Vec::from_iter(free.iter().copied().filter(&test));
        let Some(node) = best_fit(eligible.chunk_by(|a, b| a.numa_node == b.numa_node), missing) else {
            break;
        };
        let mut cores = Vec::from_iter(node.chunk_by(|a, b| a.core == b.core));
        while let Some(core) =
            best_fit(cores.iter().copied(), count - taken.len()).filter(|_| taken.len() < count)
        {
            cores.retain(|other| other[0] != core[0]);
            taken.extend(core.iter().take(count - taken.len()).map(|cpu| cpu.number));
        }
        free.retain(|cpu| !taken.contains(&cpu.number));
    }
    taken
}

/// The smallest group that has enough, which leaves the large ones whole, or else the largest.
fn best_fit<'a>(groups: impl Iterator<Item = &'a [Cpu]>, wanted: usize) -> Option<&'a [Cpu]> {
    groups.min_by_key(|group| (Reverse(group.len().min(wanted)), group.len()))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use allot_model::{JobId, TaskId};

    use super::*;

    fn id(job: u64) -> AttemptId {
        AttemptId { task: TaskId { job: JobId(job), group: 0, index: 0 }, number: 1 }
    }

    /// Two NUMA nodes, each with a GPU and four cores. CPUs N and N + 8 are the threads of one core.
    fn machine() -> Pinning {
        let root = tempfile::tempdir().unwrap();
        let write = |path: String, text: String| {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text + "\n").unwrap();
        };
        for (node, bus, list) in [(0, "3b", "0-3,8-11"), (1, "af", "4-7,12-15")] {
            write(format!("sys/devices/system/node/node{node}/cpulist"), list.into());
            write(format!("sys/bus/pci/devices/0000:{bus}:00.0/local_cpulist"), list.into());
            write(
                format!("proc/driver/nvidia/gpus/0000:{bus}:00.0/information"),
                format!("Device Minor: \t {node}"),
            );
        }
        for cpu in 0..16 {
            let path = format!("sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
            write(path, format!("{},{}", cpu % 8, cpu % 8 + 8));
        }
        Pinning {
            cpus: topology::cpus(root.path(), &Vec::from_iter(0..16)),
            near_gpus: Arc::new(Mutex::new(topology::near_gpus(root.path()))),
            held: BTreeMap::new(),
        }
    }

    #[test]
    fn tasks_get_whole_cores_of_one_numa_node_and_never_the_same_cpu() {
        let mut pinning = machine();
        let picked = [(1, 1), (2, 2), (3, 1), (4, 6), (5, 7), (6, 6)]
            .map(|(job, cpus)| pinning.pick(id(job), cpus * 1000, &[]));
        assert_eq!(picked, [&[0][..], &[1, 9], &[8], &[4, 5, 6, 12, 13, 14], &[], &[2, 3, 7, 10, 11, 15]]);
        pinning.release(id(2));
        assert!(pinning.pick(id(7), 1500, &[]).is_empty() && pinning.pick(id(7), 500, &[]).is_empty());
        assert_eq!(pinning.pick(id(7), 2000, &[]), [1, 9]);
    }

    #[test]
    fn cpus_are_near_each_of_a_tasks_gpus_as_far_as_they_go() {
        let mut pinning = machine();
        let gpus = ["/dev/nvidia0", "/dev/nvidia1"].map(PathBuf::from);
        assert_eq!(pinning.pick(id(1), 4000, &gpus[1..]), [4, 5, 12, 13]);
        assert_eq!(pinning.pick(id(2), 4000, &gpus), [0, 6, 8, 14]);
        assert_eq!(pinning.pick(id(3), 4000, &gpus[1..]), [1, 7, 9, 15]);
        assert_eq!(pinning.pick(id(4), 1000, &gpus), [2]);
    }
}
