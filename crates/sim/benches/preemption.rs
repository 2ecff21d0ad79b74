//! Times the policy on 10,000 full nodes and 1,000 queues: `cargo bench -p allot-sim --bench preemption`.

#![allow(clippy::unwrap_used, clippy::print_stdout)]

use std::fmt::Write;
use std::time::{Duration, Instant};

use allot_model::file::{GroupDraft, JobDraft};
use allot_model::{DEFAULT_POOL, End, Resource, Resources};
use allot_policy::Planner;
use allot_sim::{Behaviour, World};
use allot_state::{Command, Decision, Exit};

const NODES: u32 = 10_000;
const CPUS_PER_NODE: u32 = 16;
const LEAVES: u32 = 1_000;
const TIMEOUT: Duration = Duration::from_secs(30);

/// There are twenty parents, each with fifty leaves. With `Apart`, the odd leaves have separate parents.
#[derive(Clone, Copy)]
enum Tree {
    Apart,
    Siblings,
}

impl Tree {
    fn leaf(self, number: u32) -> String {
        let parent = match self {
            Self::Apart => number / 100 * 2 + number % 2,
            Self::Siblings => number / 50,
        };
        format!("p{parent}.q{number}")
    }
}

/// Every clock is on. The even leaves fill the cluster with tasks of the given numbers of CPUs, and have more waiting.
fn full_cluster(tree: Tree, sizes: &[u32]) -> World {
    let mut file = String::from(
        "[queue.root.preemption]\nfair_share_timeout = '30s'\nfair_share_threshold = 1.0\nwithin_queue = true\n",
    );
    (0..LEAVES).for_each(|number| writeln!(file, "[queue.{}]", tree.leaf(number)).unwrap());
    let mut world = World::default();
    world.apply_queues(&file).unwrap();
    let capacity: Resources = format!("cpu={CPUS_PER_NODE},memory=64Gi").parse().unwrap();
    (0..NODES).for_each(|number| {
        _ = world.add_node(&format!("n{number}"), DEFAULT_POOL, capacity.clone()).unwrap()
    });
    for (number, cpus) in (0..LEAVES).step_by(2).zip(sizes.iter().cycle()) {
        submit(&mut world, &tree.leaf(number), "ana", 1000, *cpus);
    }
    world.run_for(TIMEOUT * 4);
    assert!(world.state().nodes().all().values().all(|node| node.free().get(&Resource::Cpu) == 0));
    world
}

fn submit(world: &mut World, leaf: &str, user: &str, count: u32, cpus: u32) {
    let resources = [(Resource::Cpu, u64::from(cpus) * 1000), (Resource::Memory, 1 << 30)].into();
    let common = GroupDraft {
        count: Some(count),
        command: Some(vec!["true".into()]),
        resources,
        ..Default::default()
    };
    let draft = JobDraft { queue: Some(leaf.parse().unwrap()), common, ..Default::default() };
    world.submit(user, draft.resolve().unwrap(), Behaviour::default()).unwrap();
}

/// 500 jobs of 20 tasks arrive, in the idle leaves or, for another user, in the busy ones. Times the
/// rounds from their clocks' firing until every claim is decided.
fn claims(name: &str, tree: Tree, sizes: &[u32], first_leaf: u32, cpus: u32) {
    let mut world = full_cluster(tree, sizes);
    (first_leaf..LEAVES).step_by(2).for_each(|number| submit(&mut world, &tree.leaf(number), "bo", 20, cpus));
    world.settle();
    let mut planner = Planner::default();
    planner.round(world.state(), world.now());
    world.skip_to(world.now() + TIMEOUT);
    let mut planning = Duration::ZERO;
    let mut applying = Duration::ZERO;
    let mut longest = Duration::ZERO;
    let mut claims = 0;
    let mut victims = 0;
    loop {
        let began = Instant::now();
        let round = planner.round(world.state(), world.now());
        planning += began.elapsed();
        longest = longest.max(began.elapsed());
        let began = Instant::now();
        for decision in round.decisions {
            if let Decision::Preempt(all) = &decision {
                claims += all.len();
                victims += all.iter().flat_map(|preemption| preemption.attempts()).count();
            }
            world.decide(decision);
        }
        applying += began.elapsed();
        if round.wake != Some(world.now()) {
            break;
        }
    }
    println!(
        "{name:<46} {claims:>6} claims {victims:>6} victims: planned in {planning:>8.1?} (longest round {longest:.1?}), applied in {applying:.1?}"
    );
}

/// In each round one task has ended, and the round reuses its resources.
fn quiet_rounds(mut world: World) {
    let mut planner = Planner::default();
    planner.round(world.state(), world.now());
    let nodes: Vec<_> = world.state().nodes().all().values().step_by(10).cloned().collect();
    let mut times = Vec::new();
    for node in nodes {
        let exits = vec![Exit::unmeasured(*node.attempts.keys().next().unwrap(), End::Exited(0))];
        world.apply(Command::exits(node.id, exits)).unwrap();
        let began = Instant::now();
        let round = planner.round(world.state(), world.now());
        times.push(began.elapsed());
        assert!(matches!(round.decisions[..], [Decision::Plan(_)]));
        round.decisions.into_iter().for_each(|decision| world.decide(decision));
    }
    times.sort();
    let at = |percent: usize| times[(times.len() - 1) * percent / 100];
    println!("{:<46} median {:.1?}, 99th percentile {:.1?}", "a round with nothing starved", at(50), at(99));
}

fn main() {
    quiet_rounds(full_cluster(Tree::Apart, &[1]));
    claims("across queues, one victim each", Tree::Apart, &[1], 1, 1);
    claims("within queues, one victim each", Tree::Apart, &[1], 0, 1);
    claims("four victims each", Tree::Apart, &[1], 1, 4);
    claims("mixed sizes", Tree::Apart, &[1, 1, 2, 1, 4], 1, 3);
    // Every parent has its share, so only a sibling's tasks may be taken, and few of those share a node.
    claims("mixed sizes, few nodes with enough", Tree::Siblings, &[1, 1, 2, 1, 4], 1, 3);
    claims("no node with enough", Tree::Siblings, &[1], 1, 4);
}
