//! Properties of random clusters. A failure prints its seed. Set `ALLOT_SEEDS=FROM..TO` to run other seeds.

use std::collections::BTreeMap;
use std::ops::Range;

use allot_model::{Event, JobId, QueuePoolView, QueueView, Resource, Resources, Weight};
use allot_policy::Planner;
use allot_state::{Decision, State, device_indexes};

use crate::generator::Generator;
use crate::oracle::unmet_guarantee;
use crate::reference::Reference;
use crate::script::Cluster;

const DISTURBANCES: usize = 8;
const ARRIVALS: usize = 12;
/// The seeds of rare clusters in which three valid claims form a cycle.
const CYCLES: [u64; 3] = [14_271, 23_405, 26_609];
/// Far more than these clusters need, and far fewer than a loop would take.
const MOST_PREEMPTIONS: usize = 150;
const MOST_ROUNDS: usize = 5000;

pub fn seeds() -> Range<u64> {
    let range = std::env::var("ALLOT_SEEDS").unwrap_or("0..1000".into());
    let (from, to) = range.split_once("..").unwrap();
    from.parse().unwrap()..to.parse().unwrap()
}

/// Prints the seed if anything panics.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("in the cluster of seed {}", self.0);
        }
    }
}

#[test]
fn random_clusters_come_to_a_fair_rest_and_kill_nothing_in_vain() {
    let (preemptions, _) = come_to_a_fair_rest(seeds().chain(CYCLES), Generator::new);
    assert!(
        preemptions > seeds().count() / 2,
        "only {preemptions} preemptions: the clusters are too peaceful"
    );
}

#[test]
fn so_do_those_with_pools_gpus_gangs_and_dependencies() {
    let (_, gangs) = come_to_a_fair_rest(seeds(), Generator::rich);
    assert!(
        gangs.iter().all(|tasks| *tasks > seeds().count() / 50),
        "gangs lost and won only {gangs:?} tasks"
    );
}

/// Returns the number of preemptions, and how many of them had a gang as victim and as claimant.
fn come_to_a_fair_rest(
    chosen: impl Iterator<Item = u64>,
    generator: fn(u64) -> Generator,
) -> (usize, [usize; 2]) {
    let mut preemptions = 0;
    let mut gangs = [0; 2];
    for (seed, mut generator) in chosen.map(|seed| (seed, generator(seed))) {
        let _seed = Seed(seed);
        let mut cluster = generator.cluster();
        for _ in 0..DISTURBANCES {
            generator.disturb(&mut cluster);
            // Only some seeds do this, so that the clusters of `CYCLES` stay unchanged.
            if seed % 5 == 2 && generator.pick(&[true, false]) {
                generator.maintain(&mut cluster);
            }
            // Every other time, the next disturbance comes while victims may still be stopping.
            if let Some(time) = generator.pick(&[None, None, Some("0s"), Some("2s")]) {
                cluster.run_for(time);
                continue;
            }
            preemptions += come_to_rest(&mut cluster);
            check_no_resources_idle(&mut cluster);
            let views = cluster.0.queues();
            let state = cluster.0.state();
            check_shares(state, &views);
            assert_eq!(unmet_guarantee(state, &views), None, "{}", describe(state, &views));
            assert_eq!(
                Planner::default().round(state, cluster.0.now()).decisions,
                [],
                "a new leader would act\n{}",
                describe(state, &views)
            );
        }
        // In a busy cluster jobs keep arriving, and each arrival ends the protection of recent claimants.
        // That must not restart a loop.
        let mut arrivals = (0..ARRIVALS).map(|_| {
            cluster.enqueue("q1 1x cpu=999");
            come_to_rest(&mut cluster)
        });
        assert!(arrivals.any(|preemptions| preemptions == 0), "each arrival sets preemption off again");
        for (_, event) in cluster.0.take_events() {
            if let Event::TaskPreempted(record) = event
                && !record.observed
            {
                for (tasks, job) in gangs.iter_mut().zip([record.job, record.by_job]) {
                    *tasks += usize::from(cluster.job(job).spec.gang);
                }
            }
        }
    }
    (preemptions, gangs)
}

/// Runs until nothing more happens, checks that every claimant started, and returns the number of
/// preemptions.
fn come_to_rest(cluster: &mut Cluster) -> usize {
    // A nomination from before the disturbance may rightly have been released.
    let earlier = cluster
        .0
        .state()
        .nodes()
        .all()
        .values()
        .flat_map(|node| &node.nominations)
        .map(|nomination| nomination.id)
        .max();
    let mut claims = BTreeMap::<JobId, usize>::new();
    let mut starts = BTreeMap::<JobId, usize>::new();
    for round in 0.. {
        let decisions = cluster.0.step();
        assert!(
            round < MOST_ROUNDS,
            "it never rests: {decisions:?}\n{}",
            describe(&cluster.0.state().clone(), &cluster.0.queues())
        );
        check_what_runs(cluster.0.state());
        for decision in &decisions {
            match decision {
                Decision::Preempt(preemptions) => {
                    for preemption in preemptions.iter().filter(|preemption| !preemption.observed) {
                        *claims.entry(preemption.job).or_default() += 1;
                    }
                }
                Decision::Plan(placements) => {
                    for placement in placements.iter().filter(|placement| placement.nomination > earlier) {
                        *starts.entry(placement.job).or_default() += 1;
                    }
                }
                _ => {}
            }
        }
        assert!(claims.values().sum::<usize>() <= MOST_PREEMPTIONS, "preemption does not end");
        match cluster.0.next_event() {
            _ if !decisions.is_empty() => {}
            Some(time) => cluster.0.skip_to(time),
            None => break,
        }
    }
    assert_eq!(claims, starts, "victims were killed for a task that did not start");
    assert!(
        cluster.0.state().nodes().all().values().all(|node| node.nominations.is_empty()),
        "a nomination is left"
    );
    claims.values().sum()
}

fn describe(state: &State, views: &[QueueView]) -> String {
    let pools =
        views.iter().flat_map(|queue| queue.pools.iter().map(move |(name, pool)| (queue, name, pool)));
    let queues = pools.filter(|(.., pool)| !pool.demand.is_zero()).map(|(queue, name, pool)| {
        let QueuePoolView { usage, share, guaranteed, max, clocks, .. } = pool;
        let path = &queue.path;
        format!("{path} in {name}: {usage} of {share}, {guaranteed:?} to {max:?}, {} clocks\n", clocks.len())
    });
    let jobs = state.jobs().live().map(|job| {
        let nodes: Vec<_> = job.live_attempts().map(|(_, attempt)| (attempt.node.0, attempt.claim)).collect();
        let request = &job.spec.groups[0].request;
        let waiting = job.counts().waiting;
        let gang = if job.spec.gang { " as a gang" } else { "" };
        format!(
            "job {} of {} in {}: {request}, {waiting} waiting{gang}, on {nodes:?}\n",
            job.id, job.user, job.queue_path
        )
    });
    let nodes = state.nodes().all().values().map(|node| format!("{:?}\n", node.view(state)));
    queues.chain(jobs).chain(nodes).collect()
}

/// Checks that no task waits although it fits, unless `why` says that the resources are reserved for another.
fn check_no_resources_idle(cluster: &mut Cluster) {
    let state = &cluster.0.state().clone();
    let views = cluster.0.queues();
    for (pool, capacity) in state.nodes().pools() {
        let reference = Reference { state, pool, capacity };
        for job in state.jobs().live().filter(|job| job.awaits.is_empty() && reference.waiting(job).1 > 0) {
            let is_stopped = !reference.caps_allow(job)
                || !job.admitted
                    && state.admission().limit_reached(state.queues(), job.queue, &job.user).is_some();
            if !is_stopped && reference.fits(job, false) {
                let reasons = cluster.0.explain(job.id).unwrap().reasons;
                let is_reserved = reasons
                    .iter()
                    .any(|reason| reason.kind == "kept_for_another" && reason.pool.as_ref() == Some(pool));
                assert!(is_reserved, "job {} could start\n{}{reasons:#?}", job.id, describe(state, &views));
            }
        }
    }
}

fn check_what_runs(state: &State) {
    let mut gpus = BTreeMap::<_, u64>::new();
    for job in state.jobs().live() {
        let counts = job.counts();
        let asked = job.spec.groups[0].request.get(&Resource::Gpu);
        assert!(
            !job.spec.gang || [0, counts.total()].contains(&counts.running),
            "part of gang {} runs",
            job.id
        );
        for dependency in job.spec.after.iter().filter(|_| counts.running > 0) {
            let progress = state.jobs().find(&dependency.on, &job.user).unwrap().progress();
            assert_eq!(dependency.condition.is_met_by(progress), Some(true), "job {} did not wait", job.id);
        }
        for (_, attempt) in job.live_attempts() {
            assert_eq!(u64::from(attempt.devices.count_ones()), asked.div_ceil(1000));
            for gpu in device_indexes(attempt.devices) {
                *gpus.entry((attempt.node, gpu)).or_default() += asked.min(1000);
            }
        }
    }
    assert!(gpus.values().all(|used| *used <= 1000), "a GPU is overfull: {gpus:?}");
}

/// Checks that the shares maintained round by round equal those computed from scratch.
fn check_shares(state: &State, views: &[QueueView]) {
    for (pool, capacity) in state.nodes().pools() {
        for (resource, _) in capacity.iter() {
            let expected = Reference { state, pool, capacity }.shares(&resource);
            for view in views {
                let expected = expected[&state.queues().at(&view.path).unwrap().id];
                let share = view.pools[pool].share.get(&resource) as f64;
                assert!(
                    (share - expected).abs() <= 1.0,
                    "{} has {share} {resource}, not {expected}",
                    view.path
                );
            }
        }
    }
}

#[test]
fn a_planner_whose_decisions_are_all_lost_decides_as_a_new_one_does() {
    let outline = |decisions: Vec<Decision>| {
        // After these decisions, claims are deferred for a round, unless they were just deferred.
        let is_unsettled = decisions.iter().any(|decision| match decision {
            Decision::Plan(placements) => placements.iter().any(|placement| placement.nomination.is_some()),
            other => matches!(other, Decision::Clocks(_) | Decision::ReleaseNominations(_)),
        });
        let mut outline = BTreeMap::<_, usize>::new();
        for decision in decisions {
            match decision {
                Decision::Plan(placements) => placements.iter().for_each(|placement| {
                    *outline.entry(format!("run {}", placement.job)).or_default() += placement.count as usize
                }),
                Decision::Preempt(_) if is_unsettled => {}
                Decision::Preempt(all) => all.iter().for_each(|preemption| {
                    *outline.entry(format!("claim {}", preemption.job)).or_default() += 1
                }),
                other => drop(outline.insert(format!("{other:?}"), 1)),
            }
        }
        outline
    };
    for (seed, mut generator) in
        seeds().step_by(4).flat_map(|seed| [(seed, Generator::new(seed)), (seed, Generator::rich(seed))])
    {
        let _seed = Seed(seed);
        let mut long_lived = Planner::default();
        let mut cluster = generator.cluster();
        for _ in 0..DISTURBANCES {
            generator.disturb(&mut cluster);
            for _ in 0..3 {
                let views = cluster.0.queues();
                let state = cluster.0.state();
                let now = cluster.0.now();
                let [old, new] = [&mut long_lived, &mut Planner::default()]
                    .map(|planner| outline(planner.round(state, now).decisions));
                assert_eq!(old, new, "{}", describe(state, &views));
                if cluster.0.step().is_empty()
                    && let Some(time) = cluster.0.next_event()
                {
                    cluster.0.skip_to(time);
                }
            }
        }
    }
}

#[test]
fn leaves_under_one_parent_get_dominant_resource_fairness() {
    for seed in seeds() {
        let _seed = Seed(seed);
        let mut generator = Generator::new(seed);
        let node = format!("cpu={},memory={}", generator.pick(&[9, 24, 50]), generator.pick(&[18, 40, 100]));
        let leaves: Vec<(Weight, Resources)> = (0..generator.pick(&[2, 3, 5]))
            .map(|_| {
                let request =
                    format!("cpu={},memory={}", generator.pick(&[1, 2, 3]), generator.pick(&[1, 2, 4, 7]));
                (generator.pick(&["1", "1", "2", "0.5"]).parse().unwrap(), request.parse().unwrap())
            })
            .collect();
        let file: String = leaves
            .iter()
            .zip(0..)
            .map(|((weight, _), at)| format!("queue.p.q{at}.weight = {weight}\n"))
            .collect();
        let mut cluster = Cluster::new(&file, &[&node]);
        for (at, (_, request)) in leaves.iter().enumerate() {
            cluster.enqueue(&format!("p.q{at} 100x {request}"));
        }
        cluster.0.settle();
        assert_eq!(cluster.running(), progressive_filling(&node.parse().unwrap(), &leaves));
    }
}

/// Gives one task at a time to the leaf with the least weighted dominant share whose task still fits.
fn progressive_filling(capacity: &Resources, leaves: &[(Weight, Resources)]) -> Vec<u32> {
    let mut counts = vec![0u32; leaves.len()];
    let mut free = capacity.clone();
    let whole: u128 = capacity.iter().map(|(_, amount)| u128::from(amount)).product();
    loop {
        let dominant_share = |at: &usize| {
            let (weight, request) = &leaves[*at];
            let part = |(resource, amount)| u128::from(amount) * whole / u128::from(capacity.get(&resource));
            request.iter().map(part).max().unwrap()
                * u128::from(counts[*at])
                * u128::from(2 * Weight::ONE.0 / weight.0)
        };
        let Some(next) =
            (0..leaves.len()).filter(|at| leaves[*at].1.fits_in(&free)).min_by_key(dominant_share)
        else {
            return counts;
        };
        counts[next] += 1;
        free.subtract(&leaves[next].1);
    }
}
