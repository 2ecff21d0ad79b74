//! The queues, nodes and jobs of a large synthetic cluster. They are the same in every run.

use std::fmt::Write;

use allot_model::file::{GroupDraft, JobDraft};
use allot_model::{Identity, Invalid, JobSpec, Resource, Resources, Role};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

/// Each node size is in cores and GiB.
const NODE_SIZES: [(u64, u64); 4] = [(16, 64), (32, 128), (32, 256), (64, 256)];
/// Each task size is in thousandths of a core and MiB.
const TASK_SIZES: [(u64, u64); 8] = [
    (500, 1024),
    (500, 4096),
    (1000, 2048),
    (1000, 4096),
    (1000, 8192),
    (2000, 4096),
    (2000, 16_384),
    (4000, 16_384),
];
const CHILDREN: u32 = 10;
const USERS_IN_A_LEAF: usize = 5;

pub struct Workload {
    pub nodes: u32,
    mean_tasks: u32,
    leaves: Vec<String>,
    rng: StdRng,
}

impl Workload {
    pub fn new(nodes: u32, queues: u32, mean_tasks: u32) -> Self {
        let leaf = |n: u32| {
            format!("root.d{}.t{}.q{}", n / CHILDREN / CHILDREN, n / CHILDREN % CHILDREN, n % CHILDREN)
        };
        Self { nodes, mean_tasks, leaves: (0..queues).map(leaf).collect(), rng: StdRng::seed_from_u64(1) }
    }

    /// A queue file of three levels, with unequal weights and every kind of preemption.
    pub fn queue_file(&self) -> String {
        format!("[queue.root.preemption]\nfair_share_timeout = '30s'\nwithin_queue = true\n{}", self.leaves())
    }

    /// The same queues, with the default settings for preemption.
    pub(crate) fn leaves(&self) -> String {
        let mut file = String::new();
        for (leaf, weight) in self.leaves.iter().zip((1..=3).cycle()) {
            let _ = writeln!(file, "[queue.'{leaf}']\nweight = {weight}");
        }
        file
    }

    pub fn node(number: u32) -> Resources {
        let (cores, gib) = NODE_SIZES[number as usize % NODE_SIZES.len()];
        [(Resource::Cpu, cores * 1000), (Resource::Memory, gib << 30)].into_iter().collect()
    }

    /// How many tasks it takes to fill the nodes' CPUs.
    pub fn capacity_in_tasks(&self) -> u64 {
        let cpu: u64 = (0..self.nodes).map(|number| Self::node(number).get(&Resource::Cpu)).sum();
        cpu * TASK_SIZES.len() as u64 / TASK_SIZES.iter().map(|(cpu, _)| cpu).sum::<u64>()
    }

    /// The next job and its owner.
    pub fn job(&mut self) -> Result<(Identity, JobSpec), Invalid> {
        let (cpu, mib) = TASK_SIZES[self.rng.random_range(..TASK_SIZES.len())];
        let common = GroupDraft {
            command: Some(vec!["work".into()]),
            count: Some(self.rng.random_range(1..2 * self.mean_tasks)),
            resources: [(Resource::Cpu, cpu), (Resource::Memory, mib << 20)].into(),
            ..GroupDraft::default()
        };
        let user = self.rng.random_range(..self.leaves.len() * USERS_IN_A_LEAF);
        let queue = Some(self.leaves[user / USERS_IN_A_LEAF].parse()?);
        let owner = Identity { user: format!("u{user}").into(), groups: Vec::new(), role: Role::User };
        Ok((owner, JobDraft { queue, common, ..JobDraft::default() }.resolve()?))
    }
}
