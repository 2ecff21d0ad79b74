//! Which CPUs share a core or a NUMA node, and which are near each GPU. Every function here blocks.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use rustix::thread::CpuSet;

use crate::agent::gpus::{DRIVER, device_file, parse_information};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cpu {
    pub numa_node: u32,
    /// The lowest number among the threads of its core.
    pub core: u32,
    pub number: u32,
}

/// The CPUs near each GPU, by the GPU's device file.
pub type Nearby = BTreeMap<PathBuf, BTreeSet<u32>>;

/// The CPUs on which this process may run.
pub fn allowed() -> std::io::Result<Vec<u32>> {
    let set = rustix::thread::sched_getaffinity(None)?;
    Ok((0..CpuSet::MAX_CPU).filter(|cpu| set.is_set(*cpu)).map(|cpu| cpu as u32).collect())
}

/// Returns the CPUs in order, so that the threads of a core are adjacent. `root` is `/`, except in tests.
pub fn cpus(root: &Path, allowed: &[u32]) -> Vec<Cpu> {
    let system = root.join("sys/devices/system");
    let mut numa_nodes = BTreeMap::new();
    for entry in fs::read_dir(system.join("node")).into_iter().flatten().flatten() {
        if let Some(node) = entry.file_name().to_str().and_then(|it| it.strip_prefix("node")?.parse().ok()) {
            numa_nodes.extend(read_list(&entry.path().join("cpulist")).into_iter().map(|cpu| (cpu, node)));
        }
    }
    let mut cpus = Vec::from_iter(allowed.iter().map(|&number| {
        let threads = read_list(&system.join(format!("cpu/cpu{number}/topology/thread_siblings_list")));
        let numa_node = numa_nodes.get(&number).copied().unwrap_or(0);
        Cpu { numa_node, core: threads.first().copied().unwrap_or(number), number }
    }));
    cpus.sort();
    cpus
}

/// The driver has a folder for each GPU, named by its PCI address.
pub fn near_gpus(root: &Path) -> Nearby {
    let gpus = fs::read_dir(root.join(DRIVER.trim_start_matches('/')).join("gpus"));
    let nearby = |entry: fs::DirEntry| {
        let gpu = parse_information(&fs::read_to_string(entry.path().join("information")).ok()?)?;
        let device = root.join("sys/bus/pci/devices").join(entry.file_name().to_ascii_lowercase());
        Some((device_file(gpu.minor), read_list(&device.join("local_cpulist"))))
    };
    gpus.into_iter().flatten().flatten().filter_map(nearby).collect()
}

/// Reads a list such as `0-3,8`.
fn read_list(path: &Path) -> BTreeSet<u32> {
    let range = |part: &str| {
        let (first, last) = part.split_once('-').unwrap_or((part, part));
        Some(first.parse().ok()?..=last.parse::<u32>().ok()?.min(CpuSet::MAX_CPU as u32))
    };
    fs::read_to_string(path).unwrap_or_default().trim().split(',').filter_map(range).flatten().collect()
}
