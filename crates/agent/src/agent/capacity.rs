//! The resources that the node offers.

use std::collections::BTreeMap;

use allot_model::{Resource, Resources};
use anyhow::Context;
use rustix::process::{Resource as Limit, getrlimit, setrlimit};
use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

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
        capacity.set(&Resource::Memory, memory.context("cannot measure the memory; declare it")?);
    }
    capacity.check_node()?;
    Ok(capacity)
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
