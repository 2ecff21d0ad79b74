//! The resources that the node offers.

use std::collections::BTreeMap;

use allot_model::{Resource, Resources};
use anyhow::Context;
use rustix::process::{Resource as Limit, getrlimit, setrlimit};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

const MIB: u64 = 1 << 20;

/// Returns the declared resources, and detects CPU and memory if they are not declared.
pub fn capacity(declared: &BTreeMap<Resource, u64>) -> anyhow::Result<Resources> {
    let mut capacity: Resources = declared.clone().into_iter().collect();
    if !declared.contains_key(&Resource::Cpu) {
        let cores = std::thread::available_parallelism().context("cannot count the CPUs; declare them")?;
        capacity.set(&Resource::Cpu, cores.get() as u64 * Resource::Cpu.scale());
    }
    if !declared.contains_key(&Resource::Memory) {
        // sysinfo may raise this limit, which tasks would inherit.
        let open_files = getrlimit(Limit::Nofile);
        let memory = memory();
        let _ = setrlimit(Limit::Nofile, open_files);
        let memory = memory.context("cannot measure the memory; declare it")?;
        capacity.set(&Resource::Memory, memory - reserve(memory));
    }
    capacity.check_node()?;
    Ok(capacity)
}

/// The memory that is left for the kernel, the agent and the machine's other programs. Without it, tasks that are
/// within their requests would meet the machine's OOM killer.
fn reserve(total: u64) -> u64 {
    (256 * MIB + total / 32).min(8192 * MIB).min(total / 4)
}

/// Returns the machine's memory, or the limit of this process's cgroup if that is less.
fn memory() -> Option<u64> {
    let mut system = System::new().ok()?;
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok()?;
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
    let limits = system.process(own).and_then(|process| process.cgroup_limits());
    let allowed = limits.map_or(u64::MAX, |limits| limits.total_memory);
    Some(system.total_memory().min(allowed)).filter(|bytes| *bytes > 0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn detected_memory_has_a_reserve_and_declared_memory_has_none() {
        assert_eq!(
            [512, 1973, 64 << 10, 1 << 20].map(|mib| reserve(mib * MIB) / MIB),
            [128, 317, 2304, 8192]
        );
        let offered = |declared: BTreeMap<_, _>| capacity(&declared).unwrap().get(&Resource::Memory);
        assert!(offered(BTreeMap::new()) < memory().unwrap());
        assert_eq!(offered([(Resource::Memory, 1973 * MIB)].into()), 1973 * MIB);
    }
}
